// DraftWindow and DraftInput (steps.h).
#include "draft_window.h"

EXPORT void step_draft_window(Pool* pool, const DraftWindow* a) {
  i32 chosen[MAX_ROWS];
  float logprobs[MAX_ROWS];
  FOR(o, a->window->outputs) {
    const Choice* choice = a->host_choices + a->window->output[o].choice;
    chosen[o] = choice->token, logprobs[o] = choice->logprob;
  }
  a->depth ? next_draft_window(a, chosen, logprobs) : first_draft_window(a, chosen);
}

EXPORT void step_draft_input(Pool* pool, const DraftInput* a) {
  int width = a->width;
  FOR(row, a->window->rows) {
    i32 token = a->window->row[row].token;
    if (!may_draw(a->seen, a->common, a->vocabulary, token))
      a->seen[++*a->seen] = token, a->seen[1 + a->vocabulary + token] = 1;
  }
  FOR(row, a->window->rows) FOR(s, a->streams) {
    float* x = a->x + (row * a->streams + s) * 2 * width;
    const float* residual = a->residual + (a->window->row[row].source * a->streams + s) * width;
    normalise(x, a->embedding + row * width, a->embedding_norm, width, a->eps);
    normalise(x + width, residual, a->residual_norm + s * width, width, a->eps);
  }
}
