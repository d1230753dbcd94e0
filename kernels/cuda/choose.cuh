// The router's choice of experts for one row, shared by decode windows and prefill passes.
#pragma once
#include "collectives.cuh"

// Returns the value by which an expert is ranked. Moe (steps.h) describes the two kinds of router.
INLINE float expert_merit(const float* logits, const float* bias, u32 expert) {
  return IS_BIASED ? router_score(logits[expert]) + bias[expert] : logits[expert];
}

// One warp picks a row's USED best experts, and writes them by rank with their weights. `a` is the step.
//
// If SUBSTITUTES_FROM is not 0, then from that rank on a pick that is not in VRAM gives way to the best expert that is,
// provided that its merit is within `margin`. `places` is the expert table, which is read only for that.
template <int SUBSTITUTES_FROM, class Step>
INLINE void choose_experts(const Step& a, const float* logits, const u32* places, float margin, int* experts,
                           float* weights) {
  // A lane holds the keys of every 32nd expert. A key of 0 means that the expert is taken, or does not exist.
  constexpr int LANE_EXPERTS = CEIL_DIV(EXPERTS, WARP_SIZE);
  u32 keys[LANE_EXPERTS];
  UNROLLED (i, LANE_EXPERTS) {
    u32 expert = WARP_SIZE * i + LANE;
    keys[i] = expert < EXPERTS ? MAX(ordered(expert_merit(logits, a.bias, expert)), 1u) : 0;
  }

  // Returns the best expert left among those whose place is at least this, as a ranked() key.
  auto best_left = [&](u32 least_place) {
    u32 best_key = 0;
    u32 best_expert = 0;
    UNROLLED (i, LANE_EXPERTS) {
      u32 expert = WARP_SIZE * i + LANE;
      if (keys[i] > best_key && (least_place == AT_DRIVE || places[expert] >= least_place)) {
        best_key = keys[i];
        best_expert = expert;
      }
    }
    return warp_max((u64)best_key << WORD_BITS | ~best_expert);
  };

  u64 lane_pick = 0;  // lane n holds the pick of rank n
  auto take = [&](u64 pick, int rank) {
    UNROLLED (i, LANE_EXPERTS) {
      if (WARP_SIZE * i + LANE == ranked_index(pick)) {
        keys[i] = 0;
      }
    }
    if (LANE == rank) {
      lane_pick = pick;
    }
  };

  for (int rank = 0; rank < USED; rank++) {
    take(best_left(AT_DRIVE), rank);
  }
  for (int rank = SUBSTITUTES_FROM; SUBSTITUTES_FROM != 0 && rank < USED; rank++) {
    u64 pick = warp_max(LANE == rank ? lane_pick : 0);
    u64 substitute = best_left(AT_VRAM);
    if (places[ranked_index(pick)] < AT_VRAM && ranked_value(pick) - ranked_value(substitute) <= margin) {
      take(substitute, rank);
    }
  }

  float share;
  if constexpr (IS_BIASED) {
    share = LANE < USED ? router_score(logits[ranked_index(lane_pick)]) : 0.f;
  } else {
    float top = ranked_value(warp_max(lane_pick));
    share = LANE < USED ? exact_exp(ranked_value(lane_pick) - top) : 0.f;
  }
  float total = lane_sum(share);
  if (LANE < USED) {
    experts[LANE] = ranked_index(lane_pick);
    weights[LANE] = IS_BIASED ? biased_weight(share, total, a.picks_scale) : share / total;
  }
}
