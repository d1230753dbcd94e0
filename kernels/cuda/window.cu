// Begin, Embed, Norm and Finish (steps.h): the small steps around the layers. All are bound by latency.
#include "dot.cuh"

#ifdef BUILD_BEGIN
constexpr int SAMPLING_WORDS = sizeof(Sampling) / 4 - 2 * MAX_BIASES;

KERNEL void begin(const Begin& a) {
  int thread = blockIdx.x * THREADS + threadIdx.x;
  if (thread < PLACEMENT_WORDS / 4) ((uint4*)a.placement)[thread] = load_fresh((const uint4*)a.host_placement + thread);
  if (blockIdx.x) return;
  FOR_THREADS(i, sizeof(Window) / 8)((u64*)a.window)[i] = load_fresh((const u64*)a.host_window + i);
  __syncthreads();
  if (int run = WARPS - 1 - WARP; run < a.window->runs && LANE < SAMPLING_WORDS) {
    int slot = a.window->row[a.window->run[run].first].slot;
    ((u32*)(a.sampling + slot))[LANE] = load_fresh((const u32*)(a.host_sampling + slot) + LANE);
  }
  FOR_THREADS(i, a.window->rows) {
    Row row = a.window->row[i];
    a.history[row.slot * PAGES * PAGE_TOKENS + row.position] = a.window->row[i].token = token_of(row, a.host_earlier);
    a.page_table[row.slot * PAGES + row.position / PAGE_TOKENS] = row.page;
  }
}
#endif

#ifdef BUILD_EMBED
// A block to a row.
KERNEL void embed(const Embed& a) {
  await_inputs();
  if (blockIdx.x >= a.window->rows) return;
  each_quad<TABLE_TYPE, WIDTH>(a.table, a.window->row[blockIdx.x].token, [&](int quad, float4 v) {
    v = {v.x * a.scale, v.y * a.scale, v.z * a.scale, v.w * a.scale};
    UNROLLED(s, STREAMS)((float4*)a.residual)[(blockIdx.x * STREAMS + s) * (WIDTH / 4) + quad] = v;
  });
}
#endif

#ifdef BUILD_RMS_NORM
// A block to a row.
KERNEL void rms_norm(const Norm& a) {
  await_inputs();
  if (blockIdx.x >= a.window->rows) return;
  normalise<WIDTH>(a.x + blockIdx.x * WIDTH, a.residual + blockIdx.x * WIDTH, a.weight, a.eps);
}
#endif

#ifdef BUILD_FINISH
KERNEL void finish(const Finish& a) {
  await_inputs();
  FOR_THREADS(i, DRAFT_PICKS + a.window->rows * ROW_PICKS)((uint4*)a.host_picks)[i] = ((const uint4*)a.picks)[i];
  ring_bell(a.mailbox, stamp(a.window, TICKET_END));
}
#endif
