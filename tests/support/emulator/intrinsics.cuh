// Stands in for kernels/cuda/intrinsics.cuh and for CUDA's built-ins, so that the host compiler can build a kernel.
// A block's threads are fibers (fibers.cpp).
#pragma once
#include <math.h>
#include <string.h>

#include "fibers.h"

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define INLINE static inline
#define CONSTANT constexpr
#define KERNEL INLINE
#define ENTRY(name, Arguments) \
  extern "C" __attribute__((visibility("default"))) void entry(const Arguments* a) { name(*a); }

// The emulated kernels are built with the alignment sanitizer, which catches what would fault on a GPU.
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }
INLINE u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }

INLINE i32 dot4(u32 a, u32 b, i32 sum) {
  for (int i = 0; i < 32; i += 8) sum += (i8)(a >> i) * (i8)(b >> i);
  return sum;
}

INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked = 0;
  if (selector & 0x8888) __builtin_trap();
  for (int i = 0; i < 4; i++) picked |= (u8)(((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return picked;
}

INLINE int count_bits(u32 x) { return __builtin_popcount(x); }
INLINE u32 funnel_right(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
INLINE u32 shuffle(u32 x, int lane) { return exchange(x)[lane]; }
INLINE u32 shuffle_xor(u32 x, int mask) { return exchange(x)[threadIdx.x % 32 ^ mask]; }
INLINE void sync_warp() { exchange(0); }

INLINE u32 pack_halves(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  auto one = [&](int at) {
    double exact = (double)half_to_float(a >> at) * half_to_float(b >> at) + half_to_float(c >> at);
    return (u32) __builtin_bit_cast(u16, (_Float16)exact) << at;
  };
  return one(0) | one(16);
}

INLINE void tensor_multiply(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  static float tiles[32][2][24][16];  // by warp and turn: a's rows, then b's columns
  static u32 turns[1024];
  auto& tile = tiles[threadIdx.x / 32][turns[threadIdx.x]++ % 2];
  u32 words[6] = {a0, a2, a1, a3, b0, b1}, r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  for (int i = 0; i < 12; i++)
    tile[i / 4 * 8 + r][i / 2 % 2 * 8 + 2 * c + i % 2] = half_to_float(words[i / 2] >> i % 2 * 16);
  sync_warp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) sums[i] += tile[i / 2 * 8 + r][k] * tile[16 + 2 * c + i % 2][k];
}

INLINE u32 warp_max(u32 x) {
  const u32* all = exchange(x);
  for (int lane = 0; lane < 32; lane++) x = MAX(x, all[lane]);
  return x;
}

template <class T>
INLINE T load_fresh(const T* p) {
  return *p;
}

template <class T, class U>
INLINE T atomicAdd(T* p, U value) {
  return (*p += value) - value;
}

INLINE uint4 load_once(const uint4* p) { return *p; }
INLINE u64 load_from_host(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
INLINE u32 load_from_block(const u32* flag) { return *flag; }
INLINE void fence() {}
INLINE void prefetch(const void*) {}
INLINE float quick_exp(float x) { return expf(x); }
INLINE float quick_divide(float a, float b) { return a / b; }
INLINE float quick_rsqrt(float x) { return 1 / sqrtf(x); }

template <class T>
INLINE T atomicOr(T* p, T bits) {
  T before = *p;
  return *p |= bits, before;
}

INLINE void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
