// Reductions and selection over lanes, warps and blocks. Each has a fixed order, and gives every thread the result.
#pragma once
#include <intrinsics.cuh>

#include "formulas.h"

#define LANE (threadIdx.x % 32)
#define WARP (threadIdx.x / 32)
#define WARPS (THREADS / 32)
#define FOR_THREADS(i, count) for (int i = threadIdx.x; i < (count); i += THREADS)
#define FOR_LANES(i, count) for (int i = LANE; i < (count); i += 32)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

INLINE float quick_sigmoid(float x) { return quick_divide(1.f, 1.f + quick_exp(-x)); }
INLINE float quick_silu(float x) { return x * quick_sigmoid(x); }

// Pairwise, over each aligned run of LANES lanes.
template <int LANES = 32>
INLINE float lane_sum(float x) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) x += bits_float(shuffle_xor(float_bits(x), mask));
  return x;
}

// Sums each of COUNT values over lanes FROM apart up to LANES, in lane_sum's order. The values share their shuffles:
// with n = LANES / FROM, sum i ends in sums[i / n] of the lanes whose number in their run of LANES, over FROM, is i %
// n.
template <int COUNT, int LANES, int FROM = 1>
INLINE void spread_sums(float* sums) {
  if constexpr (FROM < LANES) {
    UNROLLED(i, CEIL_DIV(COUNT, 2)) {
      bool odd = COUNT > 1 && LANE & FROM;
      float a = sums[2 * i], b = sums[MIN(2 * i + 1, COUNT - 1)];
      sums[i] = (odd ? b : a) + bits_float(shuffle_xor(float_bits(odd ? a : b), FROM));
    }
    spread_sums<CEIL_DIV(COUNT, 2), LANES, 2 * FROM>(sums);
  }
}

INLINE u64 warp_max(u64 key) {
  u32 high = warp_max((u32)(key >> 32));
  return (u64)high << 32 | warp_max(key >> 32 == high ? (u32)key : 0u);
}

INLINE float warp_max(float x) { return unordered(warp_max(ordered(x))); }

// The sum over this lane and those below it.
INLINE u32 warp_prefix(u32 x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    u32 below = shuffle(x, (LANE - step) % 32);
    if (LANE >= step) x += below;
  }
  return x;
}

// Lane w of every warp gets warp w's value, and the lanes beyond the last warp get `rest`.
template <class T>
INLINE T across_warps(T x, T rest) {
  __shared__ T values[WARPS];
  if (LANE == 31) values[WARP] = x;
  __syncthreads();
  x = LANE < WARPS ? values[LANE] : rest;
  __syncthreads();
  return x;
}

INLINE float block_sum(float x) { return lane_sum(across_warps(lane_sum(x), 0.f)); }
INLINE u64 block_max(u64 key) { return warp_max(across_warps(warp_max(key), (u64)0)); }
INLINE float block_max(float x) { return unordered(warp_max(across_warps(warp_max(ordered(x)), 0u))); }

// out = weight * rms(x)
template <int COUNT>
INLINE void normalise(float* out, const float* x, const float* weight, float eps) {
  float squares = 0;
  FOR_THREADS(i, COUNT) squares = fmaf(x[i], x[i], squares);
  float factor = inverse_rms(block_sum(squares), COUNT, eps);
  FOR_THREADS(i, COUNT) out[i] = x[i] * factor * weight[i];
}

// The sum over the threads below this one.
INLINE u32 block_offset(u32 x) {
  u32 in_warp = warp_prefix(x), total = across_warps(in_warp, 0u);
  return shuffle(warp_prefix(total) - total, WARP) + in_warp - x;
}

// The largest key such that the keys from it upwards weigh `target` or more; 0 if they never do.
// each(visit) calls visit(key, weight) on this thread's share of the items.
template <class Each>
INLINE u32 threshold(u32 target, Each each) {
  __shared__ u32 bins[256], found[2];
  u32 prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    FOR_THREADS(i, 256) bins[i] = 0;
    __syncthreads();
    each([&](u32 key, u32 weight) {
      if ((key ^ prefix) >> shift < 256) atomicAdd(&bins[key >> shift & 255], weight);
    });
    __syncthreads();
    if (WARP == 0) {
      u32 own = 0;
      UNROLLED(i, 8) own += bins[255 - 8 * LANE - i];
      u32 above = warp_prefix(own) - own;
      UNROLLED(i, 8) {
        u32 bin = 255 - 8 * LANE - i;
        if (above < target && (above + bins[bin] >= target || bin == 0)) found[0] = bin, found[1] = target - above;
        above += bins[bin];
      }
    }
    __syncthreads();
    prefix |= found[0] << shift, target = found[1];
  }
  return prefix;
}

// The whole block waits for the pool's answer to a ticket (window.h). Reads of one address in RAM take turns, at about
// 2 us each, and stall the multiprocessor's other loads. So few blocks may do this.
INLINE void await_answer(Mailbox* mailbox, u64 wanted) {
  if (threadIdx.x == 0) {
    u64 deadline = now_ns() + DEADLINE_S * 1000000000ull;
    for (u32 spin = 1; load_from_host(&mailbox->answer) < wanted; spin++) {
      if (spin % 256) continue;
      if (*(volatile u32*)&mailbox->fault) break;
      if (now_ns() > deadline) *(volatile u32*)&mailbox->fault = FAULT_POOL_LATE;
    }
  }
  __syncthreads();
}

// Adds a token to the draft vocabulary (DraftInput).
INLINE void note_seen(i32* seen, int common, int vocabulary, i32 token) {
  if (common && token >= common && !atomicOr(seen + 1 + vocabulary + token, 1)) seen[1 + atomicAdd(seen, 1)] = token;
}

// Counts one more piece of work as done, after everything that this thread wrote or waited for.
INLINE void raise(u32* counter) { fence(), atomicAdd(counter, 1u); }

// The whole block waits for work of earlier blocks.
INLINE void await_count(const u32* counter, u32 wanted, Mailbox* mailbox) {
  if (threadIdx.x == 0) {
    u64 deadline = 0;
    for (u32 spin = 1; load_from_block(counter) < wanted; spin++) {
      if (spin % 1024) continue;
      deadline = deadline ? deadline : now_ns() + DEADLINE_S * 1000000000ull;
      if (now_ns() < deadline) continue;
      *(volatile u32*)&mailbox->fault = FAULT_GPU_LATE;
      break;
    }
  }
  __syncthreads();
}

// The whole block rings, after everything that it wrote.
INLINE void ring_bell(Mailbox* mailbox, u64 stamp) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    *(volatile u64*)&mailbox->bell = stamp;
  }
}
