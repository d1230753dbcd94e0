// Sums, maxima and prefix sums over the lanes of a warp and over the threads of a block.
//
// Each has a fixed order of operations, so its bits do not depend on timing. Every thread of the warp or of the block
// must make the call, and every thread gets a result.
#pragma once
#include "kernel.cuh"

// ---- Over a warp ----

INLINE float shuffle_float(float x, int lane) { return bits_float(shuffle(float_bits(x), lane)); }
INLINE float shuffle_xor_float(float x, int mask) { return bits_float(shuffle_xor(float_bits(x), mask)); }

// Returns the pairwise sum of x over each aligned set of LANES neighbouring lanes.
template <int LANES = WARP_SIZE>
INLINE float lane_sum(float x) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) {
    x += shuffle_xor_float(x, mask);
  }
  return x;
}

// Sums each of COUNT values over the lanes that lie STRIDE apart in an aligned set of LANES, in lane_sum's order.
//
// The values share their shuffles: in each round a lane keeps one value of a pair and hands over the other. So the
// results end up spread over the lanes. With n = LANES / STRIDE, the total of value i is in sums[i / n] of the lanes
// for which LANE % LANES / STRIDE is i % n.
template <int COUNT, int LANES, int STRIDE = 1>
INLINE void spread_sums(float* sums) {
  if constexpr (STRIDE < LANES) {
    UNROLLED (pair, CEIL_DIV(COUNT, 2)) {
      bool keeps_second = COUNT > 1 && (LANE & STRIDE);
      float first = sums[2 * pair];
      float second = sums[MIN(2 * pair + 1, COUNT - 1)];
      float kept = keeps_second ? second : first;
      float handed_over = keeps_second ? first : second;
      sums[pair] = kept + shuffle_xor_float(handed_over, STRIDE);
    }
    spread_sums<CEIL_DIV(COUNT, 2), LANES, 2 * STRIDE>(sums);
  }
}

INLINE u64 warp_max(u64 key) {
  u32 high = warp_max((u32)(key >> WORD_BITS));
  u32 low_if_best = key >> WORD_BITS == high ? (u32)key : 0u;
  return (u64)high << WORD_BITS | warp_max(low_if_best);
}

INLINE float warp_max(float x) { return unordered(warp_max(ordered(x))); }

// Returns the sum of x over this lane and the lanes below it.
INLINE u32 warp_prefix(u32 x) {
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    u32 below = shuffle(x, (LANE - distance) % WARP_SIZE);
    if (LANE >= distance) {
      x += below;
    }
  }
  return x;
}

// ---- Over a block ----

// Lane w of every warp gets the x of warp w's last lane. The lanes beyond the last warp get `neutral`.
template <class T>
INLINE T across_warps(T x, T neutral) {
  __shared__ T values[WARPS];
  if (LANE == WARP_SIZE - 1) {
    values[WARP] = x;
  }
  __syncthreads();
  x = LANE < WARPS ? values[LANE] : neutral;
  __syncthreads();
  return x;
}

INLINE float block_sum(float x) { return lane_sum(across_warps(lane_sum(x), 0.f)); }
INLINE u64 block_max(u64 key) { return warp_max(across_warps(warp_max(key), (u64)0)); }
INLINE float block_max(float x) { return unordered(warp_max(across_warps(warp_max(ordered(x)), 0u))); }

// Returns the sum of x over the threads below this thread.
INLINE u32 block_offset(u32 x) {
  u32 through_this_lane = warp_prefix(x);
  u32 warp_total = across_warps(through_this_lane, 0u);
  u32 earlier_warps = shuffle(warp_prefix(warp_total) - warp_total, WARP);
  return earlier_warps + through_this_lane - x;
}

// The block computes RMSNorm over COUNT values: out = weight * x / rms(x).
template <int COUNT>
INLINE void normalise(float* out, const float* x, const float* weight, float eps) {
  float squares = 0;
  FOR_THREADS (i, COUNT) {
    squares = fmaf(x[i], x[i], squares);
  }
  float factor = inverse_rms(block_sum(squares), COUNT, eps);
  FOR_THREADS (i, COUNT) {
    out[i] = x[i] * factor * weight[i];
  }
}
