// PromptRoute (prompt.h): picks each row's experts, and orders the picks by expert. Both kernels are bound by latency.
#include "choose.cuh"
#include "prompt.h"

#ifdef BUILD_PROMPT_CHOOSE
// A warp takes a row. Prefill never substitutes experts.
KERNEL void prompt_choose(const PromptRoute& a) {
  int row = blockIdx.y * WARPS + WARP;
  if (row < a.span.count) {
    choose_experts</*SUBSTITUTES_FROM=*/0>(a, a.logits + (u64)row * EXPERTS, /*places=*/nullptr, /*margin=*/0,
                                           a.picks + row * USED, a.weights + row * USED);
  }
}
#endif

#ifdef BUILD_PROMPT_ORDER
INLINE int tiles_for(int picks) { return picks > MOST_EXACT_PICKS ? CEIL_DIV(picks, TILE) : 0; }

// One block sorts the picks by counting, and cuts each expert's picks into tiles. It also sends the picks to the host.
// The order among one expert's picks depends on timing, and cannot change a result.
KERNEL void prompt_order(const PromptRoute& a) {
  constexpr int THREAD_EXPERTS = CEIL_DIV(EXPERTS, THREADS);
  // At first the number of each expert's picks, and later the next free place for one of them in `order`.
  __shared__ u32 counters[THREAD_EXPERTS * THREADS];
  int picks = a.span.count * USED;
  FOR_THREADS (expert, THREAD_EXPERTS * THREADS) {
    counters[expert] = 0;
  }
  __syncthreads();
#pragma unroll 4
  FOR_THREADS (pick, picks) {
    i32 expert = a.picks[pick];
    a.host_picks[pick] = expert;
    atomicAdd(counters + expert, 1u);
  }
  __syncthreads();

  u32* thread_counters = counters + threadIdx.x * THREAD_EXPERTS;
  u32 thread_picks = 0;
  u32 thread_tiles = 0;
  UNROLLED (i, THREAD_EXPERTS) {
    thread_picks += thread_counters[i];
    thread_tiles += tiles_for(thread_counters[i]);
  }
  u32 picks_before = block_offset(thread_picks);
  u32 tiles_before = block_offset(thread_tiles);
  UNROLLED (i, THREAD_EXPERTS) {
    int expert = threadIdx.x * THREAD_EXPERTS + i;
    int count = thread_counters[i];
    if (expert < EXPERTS) {
      a.by_expert[expert] = {.expert = expert, .first = (i32)picks_before, .count = count};
    }
    for (int done = 0; done < tiles_for(count) * TILE; done += TILE) {
      tiles_before++;  // tile 0 only holds the number of the others
      a.tiles[tiles_before] = {.expert = expert, .first = (i32)picks_before + done, .count = MIN(TILE, count - done)};
    }
    thread_counters[i] = picks_before;
    picks_before += count;
  }
  if (threadIdx.x == THREADS - 1) {
    a.tiles[0].count = tiles_before;
  }
  __syncthreads();

#pragma unroll 4
  FOR_THREADS (pick, picks) {
    a.order[atomicAdd(counters + a.picks[pick], 1u)] = pick;
  }
}
#endif
