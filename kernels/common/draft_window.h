// DraftWindow (steps.h). The draft layer's row at position p reads the residual at p and token p + 1, and guesses
// token p + 2.
//
// Step 0 has the rows of the model's own window, since the layer's KV needs them all, and drafts from each sequence's
// last accepted row. Each later step has one row for each chain that goes on. Choice n of a step belongs to run n of
// the model's window.
#pragma once
#include "steps.h"

INLINE void note_token(const DraftWindow* a, Row row) {
  a->history[row.slot * a->pages * PAGE_TOKENS + row.position + 1] = row.token;
}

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
    note_token(a, a->next->row[last]);
    Output output = {last, n, 0, 0};
    a->next->output[outputs++] = output, a->next->run[n] = run;
  }
  a->next->serial = window->serial, a->next->rows = window->rows, a->next->outputs = outputs;
}

// `chosen` and `logprobs` hold each output's draft.
INLINE void next_draft_window(const DraftWindow* a, const i32* chosen, const float* logprobs) {
  const Window* window = a->window;
  int rows = 0;
  for (int o = 0; o < window->outputs; o++) {
    Output output = window->output[o];
    Run run = window->run[output.choice];
    if ((u32)run.drafts <= a->depth || logprobs[o] < a->least_logprob) continue;
    Row row = window->row[output.row];
    row.token = chosen[o], row.position++, row.earlier = 0, row.source = output.row;
    row.page = a->page_table[row.slot * a->pages + row.position / PAGE_TOKENS];
    note_token(a, row);
    output.row = rows;
    a->next->row[rows] = row, a->next->output[rows++] = output, a->next->run[output.choice] = run;
  }
  a->next->serial = window->serial, a->next->rows = a->next->outputs = rows;
}
