// DraftWindow and DraftInput (steps.h). Both are bound by latency.
#include "collectives.cuh"
#include "draft_window.h"

#ifdef BUILD_DRAFT_WINDOW
// A thread fetches each choice from RAM, and then one thread does the rest.
KERNEL void draft_window(const DraftWindow& a) {
  __shared__ i32 chosen[MAX_ROWS];
  __shared__ float logprobs[MAX_ROWS];
  __shared__ Window window;
  await_inputs();
  FOR_THREADS(i, sizeof(Window) / 8)((u64*)&window)[i] = ((const u64*)a.window)[i];
  FOR_THREADS(o, a.window->outputs) {
    const Choice* choice = a.host_choices + a.window->output[o].choice;
    chosen[o] = load_fresh(&choice->token), logprobs[o] = load_fresh(&choice->logprob);
  }
  if (threadIdx.x == THREADS - 1) *(volatile u64*)&a.mailbox->progress = stamp(a.window, a.depth);
  __syncthreads();
  DraftWindow local = a;
  local.window = &window;
  if (threadIdx.x == 0) a.depth ? next_draft_window(&local, chosen, logprobs) : first_draft_window(&local, chosen);
}
#endif

#ifdef BUILD_DRAFT_INPUT
// A block to each half of a stream of row blockIdx.y.
KERNEL void draft_input(const DraftInput& a) {
  await_inputs();
  int row = blockIdx.y, stream = blockIdx.x / 2, half = blockIdx.x % 2;
  if (row >= a.window->rows) return;
  if (blockIdx.x + threadIdx.x == 0) note_seen(a.seen, COMMON, VOCABULARY, a.window->row[row].token);
  const float* from =
      half ? a.residual + (a.window->row[row].source * STREAMS + stream) * WIDTH : a.embedding + row * WIDTH;
  normalise<WIDTH>(a.x + (row * 2 * STREAMS + blockIdx.x) * WIDTH, from,
                   half ? a.residual_norm + stream * WIDTH : a.embedding_norm, a.eps);
}
#endif
