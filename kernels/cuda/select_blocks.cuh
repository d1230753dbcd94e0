// The indexer's choice of the key blocks that a row attends to, shared by decode windows and prefill passes.
//
// A long context has tens of thousands of scores, and a radix selection reads its items four times. So a first sweep
// finds a bound that few scores reach, and the selection then reads only the quads that hold those.
#pragma once
#include "quads.cuh"
#include "radix_select.cuh"

// The whole block lists the BUDGET best of `count` scores by ascending index. Among equals the earlier is kept.
// `count` must exceed BUDGET.
template <int BUDGET>
INLINE void select_blocks(const float* scores, int count, i32* selected) {
  // A warp owns a range of the scores, and goes through it in passes of a quad for each lane.
  constexpr int PASS_SCORES = QUAD * WARP_SIZE;
  int warp_scores = ROUND_UP(CEIL_DIV(count, WARPS), PASS_SCORES);
  int start = WARP * warp_scores + QUAD * LANE;
  int end = MIN((int)(WARP + 1) * warp_scores, count);

  // A key of 0 means that there is no score.
  auto load_keys = [&](int at, u32* keys) {
    float4 quad = at < end ? quad_at(scores + at) : float4{};
    UNROLLED (i, QUAD) {
      keys[i] = at + i < end ? MAX(ordered((&quad.x)[i]), 1u) : 0;
    }
  };
  // A thread notes its passes in the bits of a word. Passes that lie 32 apart share a bit.
  auto bit_of_pass = [&](int at) { return (at - start) / PASS_SCORES % WORD_BITS; };
  // Calls visit(best key, bit) for each of this thread's quads.
  auto each_quad_best = [&](auto visit) {
#pragma unroll 4
    for (int at = start; at < end; at += PASS_SCORES) {
      u32 keys[QUAD];
      load_keys(at, keys);
      visit(MAX(MAX(keys[0], keys[1]), MAX(keys[2], keys[3])), 1u << bit_of_pass(at));
    }
  };

  // 1. If BUDGET threads each have a score that reaches the bound, no score below the bound is selected.
  u32 thread_best = 0;
  each_quad_best([&](u32 key, u32) { thread_best = MAX(thread_best, key); });
  u32 bound = 0;
  if (THREADS > BUDGET) {
    bound = radix_select(BUDGET, [&](auto visit) { visit(thread_best, 1); });
  }
  u32 candidate_passes = 0;
  if (thread_best >= bound) {
    each_quad_best([&](u32 key, u32 bit) { candidate_passes |= key >= bound ? bit : 0; });
  }

  // 2. The cut-off is found among the candidates. All keys above it are selected, and as many equal ones as fit.
  auto each_candidate = [&](auto visit) {
    for (u32 left = candidate_passes; left; left &= left - 1) {
      int lowest_bit = count_bits(~left & (left - 1));
      for (int at = start + PASS_SCORES * lowest_bit; at < end; at += PASS_SCORES * WORD_BITS) {
        u32 keys[QUAD];
        load_keys(at, keys);
        UNROLLED (i, QUAD) {
          if (keys[i] >= MAX(bound, 1u)) {
            visit(keys[i], 1);
          }
        }
      }
    }
  };
  u32 cutoff = radix_select(BUDGET, each_candidate);
  u32 thread_above = 0;
  u32 thread_equal = 0;
  each_candidate([&](u32 key, u32) {
    thread_above += key > cutoff ? 1 : 0;
    thread_equal += key == cutoff ? 1 : 0;
  });
  u32 room_for_equal = BUDGET - (u32)block_sum(thread_above);

  // 3. A selected score's place in the list is the number of those before it. A tally counts the keys above the cut-off
  // in its low half and the equal ones in its high half, so that one prefix sum serves both.
  constexpr u32 ONE_ABOVE = 1;
  constexpr u32 ONE_EQUAL = 1 << 16;
  auto tally_of = [&](u32 key) { return (key > cutoff ? ONE_ABOVE : 0) + (key == cutoff ? ONE_EQUAL : 0); };
  u32 above_before_pass = shuffle(block_offset(thread_above), 0);
  u32 equal_before_pass = shuffle(block_offset(thread_equal), 0);
#pragma unroll 2
  for (int at = start; at - QUAD * (int)LANE < end; at += PASS_SCORES) {
    bool has_candidates = candidate_passes >> bit_of_pass(at) & 1;
    u32 keys[QUAD];
    load_keys(has_candidates ? at : end, keys);
    u32 lane_tally = 0;
    UNROLLED (i, QUAD) {
      lane_tally += tally_of(keys[i]);
    }
    if (warp_max(lane_tally) == 0) {
      continue;
    }
    u32 tally_through_lane = warp_prefix(lane_tally);
    u32 pass_tally = shuffle(tally_through_lane, WARP_SIZE - 1);
    u32 tally = tally_through_lane - lane_tally;
    UNROLLED (i, QUAD) {
      u32 equal_before = equal_before_pass + tally / ONE_EQUAL;
      if (keys[i] > cutoff || (keys[i] == cutoff && equal_before < room_for_equal)) {
        selected[above_before_pass + tally % ONE_EQUAL + MIN(equal_before, room_for_equal)] = at + i;
      }
      tally += tally_of(keys[i]);
    }
    above_before_pass += pass_tally % ONE_EQUAL;
    equal_before_pass += pass_tally / ONE_EQUAL;
  }
}
