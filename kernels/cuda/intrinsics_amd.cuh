// The intrinsics for AMD's RDNA3 (gfx11) and RDNA4 (gfx12) cards, in waves of 32. intrinsics_nvidia.cuh describes them.
//
// These cards have no asynchronous copy, no prefetch into the L2 cache and no dependent launch. The tests' emulator
// builds this very file, with its own versions of the compiler's built-ins.
#pragma once
#include "base.h"

#if !defined(__GFX11__) && !defined(__GFX12__)
#error "only gfx11 and gfx12 are known"
#endif

#define IS_AMD 1

#define INLINE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define CONSTANT constexpr __host__ __device__
#define KERNEL INLINE

// The compiler gives a thread as many registers as the block's size allows. REGISTERS is tuned for NVIDIA's cards.
#define ENTRY(name, Arguments)                                                                         \
  extern "C" __global__ __launch_bounds__(THREADS) void strata_##name(const Arguments a, u64* ended) { \
    name(a);                                                                                           \
    if (ended && threadIdx.x == 0) {                                                                   \
      atomicMax(ended, now_ns());                                                                      \
    }                                                                                                  \
  }

constexpr int WARP_SIZE = 32;
constexpr int WIDE_BYTES = 16;
constexpr int CACHE_LINE_BYTES = 128;

// The compiler's own vectors, which its built-ins take.
typedef _Float16 Half2 __attribute__((vector_size(4)));
typedef _Float16 Half8 __attribute__((vector_size(16)));
typedef _Float16 Half16 __attribute__((vector_size(32)));
typedef float Float8 __attribute__((vector_size(32)));
typedef i32 Int2 __attribute__((vector_size(8)));
typedef i32 Int4 __attribute__((vector_size(16)));
typedef i32 Int8 __attribute__((vector_size(32)));

// ---- Conversions and arithmetic ----

INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }
INLINE u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }

// The instruction that packs two at once rounds towards zero, so each is rounded by itself.
INLINE u32 pack_halves(float low, float high) { return __builtin_bit_cast(u32, Half2{(_Float16)low, (_Float16)high}); }

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  auto halves = [](u32 pair) { return __builtin_bit_cast(Half2, pair); };
  return __builtin_bit_cast(u32, __builtin_elementwise_fma(halves(a), halves(b), halves(c)));
}

INLINE i32 dot4(u32 a, u32 b, i32 sum) {
  return __builtin_amdgcn_sudot4(/*signed=*/true, a, /*signed=*/true, b, sum, /*clamp=*/false);
}

// The instruction takes the high word first, and a byte of the selector where NVIDIA's takes a nibble.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  constexpr u32 INTERLEAVE = 0x05010400;  // the first bytes of two words, and then their second bytes
  constexpr u32 INDEX_BITS = 0x07070707;
  u32 byte_selector = __builtin_amdgcn_perm(selector >> 4, selector, INTERLEAVE) & INDEX_BITS;
  return __builtin_amdgcn_perm(high, low, byte_selector);
}

INLINE u32 reversed_sign_masks(u32 bytes) { return __builtin_bswap32(bytes >> 7 & 0x01010101) * 0xff; }
INLINE int count_bits(u32 x) { return __builtin_popcount(x); }
INLINE u32 funnel_right(u32 low, u32 high, u32 shift) { return __builtin_amdgcn_alignbit(high, low, shift); }

INLINE float quick_exp(float x) {
  constexpr float LOG2_OF_E = 1.44269504f;
  return __builtin_amdgcn_exp2f(x * LOG2_OF_E);
}

INLINE float quick_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
INLINE float quick_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

// ---- Warp operations ----

INLINE u32 shuffle(u32 x, int lane) { return __builtin_amdgcn_ds_bpermute(lane * sizeof(u32), x); }
INLINE u32 shuffle_xor(u32 x, int mask) { return shuffle(x, threadIdx.x % WARP_SIZE ^ mask); }

// A wave's lanes run in step, so this only keeps the compiler from moving accesses across it.
INLINE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

INLINE u32 warp_max(u32 x) {
#pragma unroll
  for (int mask = 1; mask < WARP_SIZE; mask *= 2) {
    u32 other = shuffle_xor(x, mask);
    x = MAX(x, other);
  }
  return x;
}

// ---- Memory ----

INLINE u8* dynamic_shared() {
  HIP_DYNAMIC_SHARED(uint4, pieces)
  return (u8*)pieces;
}

INLINE uint4 load_once(const uint4* p) { return __builtin_bit_cast(uint4, __builtin_nontemporal_load((const Int4*)p)); }

// A copy goes through registers, so there is nothing to wait for.
INLINE void copy_async(u8* shared, const u8* global) { *(Int4*)shared = *(const Int4*)global; }
INLINE void wait_for_copies() {}
INLINE void close_batch() {}

template <int LATEST>
INLINE void wait_for_batches() {}

// A volatile load passes the multiprocessor's caches. The L2 cache keeps nothing of RAM that is fine-grained.
template <class T>
INLINE T load_fresh(const T* p) {
  if constexpr (sizeof(T) == WIDE_BYTES) {
    Int4 words = *(const volatile Int4*)p;
    return __builtin_bit_cast(T, words);
  } else {
    return *(const volatile T*)p;
  }
}

INLINE void prefetch(const void*) {}

// ---- Ordering and time ----

INLINE void await_inputs() {}

INLINE u64 load_from_host(const u64* flag) {
  return __hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T>
INLINE T load_from_block(const T* flag) {
  return __hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

INLINE void limit_reordering() { __builtin_amdgcn_sched_barrier(0); }
INLINE void nap() { __builtin_amdgcn_s_sleep(4); }  // in units of 64 cycles
INLINE void fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

INLINE u64 now_ns() {
  constexpr u64 NS_PER_TICK = 10;  // The clock runs at 100 MHz.
  return wall_clock64() * NS_PER_TICK;
}
