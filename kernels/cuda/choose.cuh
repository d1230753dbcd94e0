// The choice of experts, for windows and for prompt passes.
#pragma once
#include "collectives.cuh"

// One warp takes a row's best experts, in order, and their softmax.
template <int SUBSTITUTES_FROM>  // as in Moe
INLINE void choose(const float* logits, const u32* table, float margin, int* experts, float* weights) {
  u32 keys[CEIL_DIV(EXPERTS, 32)];
  UNROLLED(i, CEIL_DIV(EXPERTS, 32)) keys[i] = 32 * i + LANE < EXPERTS ? MAX(ordered(logits[32 * i + LANE]), 1u) : 0;
  auto best_left = [&](u32 least_place) {
    u32 key = 0, expert = 0;
    UNROLLED(i, CEIL_DIV(EXPERTS, 32)) {
      if (keys[i] > key && (!least_place || table[32 * i + LANE] >= least_place)) key = keys[i], expert = 32 * i + LANE;
    }
    return warp_max((u64)key << 32 | ~expert);
  };
  u64 own = 0;
  auto take = [&](u64 best, int rank) {
    UNROLLED(i, CEIL_DIV(EXPERTS, 32)) if (32 * i + LANE == ranked_index(best)) keys[i] = 0;
    if (LANE == rank) own = best;
  };
  for (int rank = 0; rank < USED; rank++) take(best_left(AT_DRIVE), rank);
  for (int rank = SUBSTITUTES_FROM; SUBSTITUTES_FROM && rank < USED; rank++) {
    u64 pick = warp_max(LANE == rank ? own : 0), cached = best_left(AT_VRAM);
    if (table[ranked_index(pick)] < AT_VRAM && ranked_value(pick) - ranked_value(cached) <= margin) take(cached, rank);
  }
  float top = ranked_value(warp_max(own));
  float share = LANE < USED ? exact_exp(ranked_value(own) - top) : 0.f, total = lane_sum(share);
  if (LANE < USED) experts[LANE] = ranked_index(own), weights[LANE] = share / total;
}
