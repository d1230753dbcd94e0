// DraftWindow (steps.h): makes the window of each depth of the draft chain from the window before it.
//
// The draft layer's row at position p reads the residual at p and token p + 1, and guesses token p + 2.
//
// Depth 0 has the rows of the model's own window, and only fills the draft layer's KV. Its outputs name each sequence's
// last accepted row, from which depth 1 drafts. Each depth from 1 on has one row for each chain that goes on, and its
// choice n belongs to run n of the model's window.
#pragma once
#include "steps.h"

// Gives each row of a run the token that follows it, and returns the last row that is accepted. That is the first row
// whose drawn token differs from the draft after it.
INLINE int copy_shifted_rows(const DraftWindow* a, const Window* window, Run run, const i32* chosen) {
  int end = run.first + run.count;
  int first_sampled = end - run.sampled;
  int last_accepted = end - 1;
  for (int r = end - 1; r >= run.first; r--) {
    Row row = window->row[r];
    i32 following = r + 1 < end ? window->row[r + 1].token : run.next_token;
    row.token = r >= first_sampled ? chosen[run.output + r - first_sampled] : following;
    row.source = r;
    if (row.token != following) last_accepted = r;
    a->next->row[r] = row;
  }
  return last_accepted;
}

// Makes the window of depth 0. `chosen` holds the token of each output of the model's window.
INLINE void first_draft_window(const DraftWindow* a, const i32* chosen) {
  const Window* window = a->window;
  int outputs = 0;
  for (int n = 0; n < window->runs; n++) {
    Run run = window->run[n];
    int last_accepted = copy_shifted_rows(a, window, run, chosen);
    if (run.drafts == 0) continue;

    // The drafts may run on into the next KV page.
    Row last_row = window->row[run.first + run.count - 1];
    int next_page_index = last_row.position / PAGE_TOKENS + 1;
    if (next_page_index < a->pages) a->page_table[last_row.slot * a->pages + next_page_index] = run.next_page;

    Output output = {.row = last_accepted, .choice = n};
    a->next->output[outputs] = output;
    a->next->run[n] = run;
    outputs++;
  }
  a->next->serial = window->serial;
  a->next->rows = window->rows;
  a->next->outputs = outputs;
}

// Makes the window of a depth from 1 on. Past depth 1, `chosen` and `logprobs` hold each output's draft.
INLINE void next_draft_window(const DraftWindow* a, const i32* chosen, const float* logprobs) {
  const Window* window = a->window;
  int rows = 0;
  for (int n = 0; n < window->outputs; n++) {
    Output output = window->output[n];
    Run run = window->run[output.choice];
    if ((u32)run.drafts < a->depth) continue;
    // An unlikely draft ends its chain, and so does a NaN.
    if (a->depth > 1 && !(logprobs[n] >= a->least_logprob)) continue;

    Row row = window->row[output.row];
    row.earlier = 0;
    row.source = output.row;
    if (a->depth > 1) {
      row.token = chosen[n];
      row.position++;
      row.page = a->page_table[row.slot * a->pages + row.position / PAGE_TOKENS];
    }
    a->history[row.slot * a->pages * PAGE_TOKENS + row.position + 1] = row.token;
    output.row = rows;
    a->next->row[rows] = row;
    a->next->output[rows] = output;
    a->next->run[output.choice] = run;
    rows++;
  }
  a->next->serial = window->serial;
  a->next->outputs = rows;
  a->next->rows = rows;
}
