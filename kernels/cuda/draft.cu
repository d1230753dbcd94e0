// DraftWindow and DraftInput (steps.h): the steps that set up each depth of the draft layer. Both are bound by latency.
#include "collectives.cuh"
#include "draft_vocabulary.cuh"
#include "draft_window.h"

#ifdef BUILD_DRAFT_WINDOW
// One block makes the next window. The logic (draft_window.h) is serial and runs in one thread, so all threads first
// bring what it reads into shared memory: the window from VRAM, and the choices from RAM.
KERNEL void draft_window(const DraftWindow& a) {
  __shared__ i32 chosen[MAX_ROWS];
  __shared__ float logprobs[MAX_ROWS];
  __shared__ Window window;
  await_inputs();
  FOR_THREADS (i, sizeof(Window) / sizeof(u64)) {
    ((u64*)&window)[i] = ((const u64*)a.window)[i];
  }
  FOR_THREADS (output, a.window->outputs) {
    const Choice* choice = a.host_choices + a.window->output[output].choice;
    chosen[output] = load_fresh(&choice->token);
    logprobs[output] = load_fresh(&choice->logprob);
  }
  // This tells the host that the choices before this depth are in RAM.
  if (threadIdx.x == THREADS - 1) {
    *(volatile u64*)&a.mailbox->progress = stamp(a.window, a.depth);
  }
  __syncthreads();

  DraftWindow step = a;
  step.window = &window;
  if (threadIdx.x == 0) {
    if (a.depth > 0) {
      next_draft_window(&step, chosen, logprobs);
    } else {
      first_draft_window(&step, chosen);
    }
  }
}
#endif

#ifdef BUILD_DRAFT_INPUT
// x is float[row][STREAMS][2][WIDTH]: the normalised embedding, and then the normalised stream of the source row.
// blockIdx.y is the row, and a block takes one half of one stream.
KERNEL void draft_input(const DraftInput& a) {
  await_inputs();
  int row = blockIdx.y;
  int stream = blockIdx.x / 2;
  bool is_residual = blockIdx.x % 2;
  if (row >= a.window->rows) {
    return;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    note_seen(a.seen, COMMON, VOCABULARY, a.window->row[row].token);
  }

  const float* source =
      is_residual ? a.residual + (a.window->row[row].source * STREAMS + stream) * WIDTH : a.embedding + row * WIDTH;
  float* out = a.x + (row * 2 * STREAMS + blockIdx.x) * WIDTH;
  const float* weight = is_residual ? a.residual_norm + stream * WIDTH : a.embedding_norm;
  normalise<WIDTH>(out, source, weight, a.eps);
}
#endif
