// The steps that feed the draft layer: DraftWindow and DraftInput (steps.h). Both are too small to share out, so they
// run on the leader. The rules for a draft window are in draft_window.h, which the GPU uses too.
#include "draft_window.h"

EXPORT void step_draft_window(Pool* pool, const DraftWindow* step) {
  i32 chosen[MAX_ROWS];
  float logprobs[MAX_ROWS];
  for (int output = 0; output < step->window->outputs; output++) {
    const Choice* choice = &step->host_choices[step->window->output[output].choice];
    chosen[output] = choice->token;
    logprobs[output] = choice->logprob;
  }
  if (step->depth == 0)
    first_draft_window(step, chosen);
  else
    next_draft_window(step, chosen, logprobs);
}

static void add_to_draft_vocabulary(const DraftInput* step, i32 token) {
  if (may_draw(step->seen, step->common, step->vocabulary, token)) return;
  i32* count = step->seen;
  i32* list = step->seen + 1;
  i32* is_listed = list + step->vocabulary;
  list[*count] = token;
  *count += 1;
  is_listed[token] = true;
}

EXPORT void step_draft_input(Pool* pool, const DraftInput* step) {
  int width = step->width;
  for (int r = 0; r < step->window->rows; r++) {
    Row row = step->window->row[r];
    add_to_draft_vocabulary(step, row.token);
    for (int stream = 0; stream < step->streams; stream++) {
      float* x = step->x + (r * step->streams + stream) * 2 * width;  // the embedding, then the residual
      const float* residual = step->residual + (row.source * step->streams + stream) * width;
      normalise(x, step->embedding + r * width, step->embedding_norm, width, step->eps);
      normalise(x + width, residual, step->residual_norm + stream * width, width, step->eps);
    }
  }
}
