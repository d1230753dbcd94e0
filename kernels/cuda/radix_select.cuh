// Radix selection by a whole block: the cut-off for top-k and top-p sampling, and for the indexer's best key blocks.
//
// Keys are unsigned and sort as the floats do (`ordered` in exact.h). The search fixes one byte of the answer in each
// of four rounds, from the top. Weights are integers, so the order of the atomic additions cannot change the answer.
#pragma once
#include "collectives.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;

// The outcome of one round.
struct FoundDigit {
  u32 digit;
  u32 weight_left;  // of the target, after the keys with a higher digit
};

// One warp finds the highest digit such that the bins from that digit upwards weigh `target`, or else digit 0.
INLINE void find_digit(const u32* bins, u32 target, FoundDigit& found) {
  constexpr int LANE_BINS = DIGITS / WARP_SIZE;  // lane 0 has the highest
  u32 lane_weight = 0;
  UNROLLED (i, LANE_BINS) {
    lane_weight += bins[DIGITS - 1 - LANE_BINS * LANE - i];
  }
  u32 above = warp_prefix(lane_weight) - lane_weight;
  UNROLLED (i, LANE_BINS) {
    u32 digit = DIGITS - 1 - LANE_BINS * LANE - i;
    if (above < target && (above + bins[digit] >= target || digit == 0)) {
      found.digit = digit;
      found.weight_left = target - above;
    }
    above += bins[digit];
  }
}

// Returns the largest key such that the keys from it upwards weigh `target` or more, or 0 if they never do.
// each_item(visit) must call visit(key, weight) on this thread's share of the items. It is called in every round.
template <class EachItem>
INLINE u32 radix_select(u32 target, EachItem each_item) {
  __shared__ u32 bins[DIGITS];
  __shared__ FoundDigit found;
  u32 prefix = 0;
  for (int shift = WORD_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    FOR_THREADS (digit, DIGITS) {
      bins[digit] = 0;
    }
    __syncthreads();
    each_item([&](u32 key, u32 weight) {
      bool has_prefix = ((key ^ prefix) >> shift) < DIGITS;
      if (has_prefix) {
        atomicAdd(&bins[(key >> shift) % DIGITS], weight);
      }
    });
    __syncthreads();
    if (WARP == 0) {
      find_digit(bins, target, found);
    }
    __syncthreads();
    prefix |= found.digit << shift;
    target = found.weight_left;
  }
  return prefix;
}
