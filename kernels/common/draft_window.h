// DraftWindow (steps.h). The draft layer's row at position p reads the residual at p and token p + 1, and guesses
// token p + 2.
//
// Depth 0 has the rows of the model's own window, and only fills the layer's KV. Its outputs name each sequence's last
// accepted row, from which depth 1 drafts. Each depth from 1 on has one row for each chain that goes on, and its
// choice n belongs to run n of the model's window.
#pragma once
#include "steps.h"

// `chosen` holds the token of each output.
INLINE void first_draft_window(const DraftWindow* a, const i32* chosen) {
  const Window* window = a->window;
  int outputs = 0;
  for (int n = 0; n < window->runs; n++) {
    Run run = window->run[n];
    int end = run.first + run.count, first_sampled = end - run.sampled, last = end - 1;
    for (int r = end - 1; r >= run.first; r--) {
      Row row = window->row[r];
      i32 following = r + 1 < end ? window->row[r + 1].token : run.next_token;
      row.token = r >= first_sampled ? chosen[run.output + r - first_sampled] : following, row.source = r;
      if (row.token != following) last = r;
      a->next->row[r] = row;
    }
    if (!run.drafts) continue;
    Row end_row = window->row[end - 1];
    int after = end_row.position / PAGE_TOKENS + 1;
    if (after < a->pages) a->page_table[end_row.slot * a->pages + after] = run.next_page;
    Output output = {last, n, 0, 0, 0};
    a->next->output[outputs++] = output, a->next->run[n] = run;
  }
  a->next->serial = window->serial, a->next->rows = window->rows, a->next->outputs = outputs;
}

// Past depth 1, `chosen` and `logprobs` hold each output's draft.
INLINE void next_draft_window(const DraftWindow* a, const i32* chosen, const float* logprobs) {
  const Window* window = a->window;
  int rows = 0;
  for (int o = 0; o < window->outputs; o++) {
    Output output = window->output[o];
    Run run = window->run[output.choice];
    if ((u32)run.drafts < a->depth || (a->depth > 1 && !(logprobs[o] >= a->least_logprob))) continue;
    Row row = window->row[output.row];
    row.earlier = 0, row.source = output.row;
    if (a->depth > 1) {
      row.token = chosen[o], row.position++;
      row.page = a->page_table[row.slot * a->pages + row.position / PAGE_TOKENS];
    }
    a->history[row.slot * a->pages * PAGE_TOKENS + row.position + 1] = row.token;
    output.row = rows;
    a->next->row[rows] = row, a->next->output[rows++] = output, a->next->run[output.choice] = run;
  }
  a->next->serial = window->serial, a->next->rows = a->next->outputs = rows;
}
