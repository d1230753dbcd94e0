// PromptRoute (prompt.h). Both kernels are bound by latency.
#include "choose.cuh"
#include "prompt.h"

#ifdef BUILD_PROMPT_CHOOSE
// A warp to a row.
KERNEL void prompt_choose(const PromptRoute& a) {
  int row = blockIdx.y * WARPS + WARP;
  if (row < a.span.count) choose<0>(a.logits + (u64)row * EXPERTS, 0, 0, a.picks + row * USED, a.weights + row * USED);
}
#endif

#ifdef BUILD_PROMPT_ORDER
// One block. The order among an expert's picks varies from run to run, and cannot change a result.
KERNEL void prompt_order(const PromptRoute& a) {
  constexpr int OWN = CEIL_DIV(EXPERTS, THREADS);
  __shared__ u32 counts[OWN * THREADS];
  int picks = a.span.count * USED;
  FOR_THREADS(expert, OWN * THREADS) counts[expert] = 0;
  __syncthreads();
#pragma unroll 4
  FOR_THREADS(pick, picks) atomicAdd(counts + (a.host_picks[pick] = a.picks[pick]), 1u);
  __syncthreads();
  u32 *own = counts + threadIdx.x * OWN, first = 0, tile = 0;
  UNROLLED(i, OWN) first += own[i], tile += CEIL_DIV(own[i], TILE);
  first = block_offset(first), tile = block_offset(tile);
  UNROLLED(i, OWN) {
    int expert = threadIdx.x * OWN + i, count = own[i];
    for (int done = 0; done < count; done += TILE)
      a.tiles[++tile] = {expert, (i32)first + done, MIN(TILE, count - done)};
    own[i] = first, first += count;
  }
  if (threadIdx.x == THREADS - 1) a.tiles->count = tile;
  __syncthreads();
#pragma unroll 4
  FOR_THREADS(pick, picks) a.order[atomicAdd(counts + a.picks[pick], 1u)] = pick;
}
#endif
