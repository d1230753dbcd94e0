// The built-ins of AMD's compiler, as the RDNA3 and RDNA4 instruction sets define them, and then the real intrinsics.
#pragma once

#define __host__
#define __device__
#define __forceinline__ inline
#define HIP_DYNAMIC_SHARED(Type, name) Type* name = (Type*)emulator::dynamic_shared();

#define __hip_atomic_load(p, order, scope) __atomic_load_n(p, order)
#define __builtin_nontemporal_load(p) (*(p))
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_wave_barrier() emulator::exchange(0)
#define __builtin_amdgcn_s_sleep(cycles) emulator::nap()
#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_rsqf(x) (1 / sqrtf(x))

static inline u64 wall_clock64() { return emulator::now_ns() / 10; }

// Of halves. The product is exact in a double, so it is not rounded before the addition.
template <class Pair>
static inline Pair __builtin_elementwise_fma(Pair a, Pair b, Pair c) {
  auto fused = [&](int i) { return (_Float16)((double)a[i] * (double)b[i] + (double)c[i]); };
  return Pair{fused(0), fused(1)};
}

static inline i32 byte_value(u8 byte, bool is_signed) { return is_signed ? (i8)byte : byte; }

static inline i32 __builtin_amdgcn_sudot4(bool is_a_signed, u32 a, bool is_b_signed, u32 b, i32 sum, bool clamps) {
  if (clamps) emulator::fail("clamping is not emulated");
  for (int shift = 0; shift < 32; shift += 8) {
    sum += byte_value(a >> shift, is_a_signed) * byte_value(b >> shift, is_b_signed);
  }
  return sum;
}

static inline u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selector) {
  if (selector & 0xf8f8f8f8) emulator::fail("a selector asks for a sign or a constant");
  u64 bytes = (u64)high << 32 | low;
  u32 picked = 0;
  for (int shift = 0; shift < 32; shift += 8) picked |= (u8)(bytes >> 8 * (u8)(selector >> shift)) << shift;
  return picked;
}

static inline u32 __builtin_amdgcn_alignbit(u32 high, u32 low, u32 shift) {
  return ((u64)high << 32 | low) >> shift % 32;
}

static inline u32 __builtin_amdgcn_ds_bpermute(u32 byte_address, u32 x) {
  return emulator::exchange(x)[byte_address / 4 % emulator::WARP_SIZE];
}

// Each lane reads the lane of the other half of the wave that its nibble of the selectors names.
static inline u32 __builtin_amdgcn_permlanex16(u32, u32 x, u32 low_selectors, u32 high_selectors, bool, bool) {
  u32 place = ((u64)high_selectors << 32 | low_selectors) >> 4 * (threadIdx.x % 16) & 15;
  return emulator::exchange(x)[(~threadIdx.x & 16) + place];
}

// D = A B + C, for matrices of 16 by 16. Lanes l and l + 16 give row l of A and column l of B, and get column l of D.
template <class Value, class Sum, class Operand, class Sums>
static inline Sums emulated_wmma(Operand a, Operand b, Sums sums) {
  constexpr int VALUES = sizeof(Operand) / sizeof(Value);
  struct Given {
    Operand operands[2];
    Sum a[VALUES];
    Sum b[VALUES];
  };
  Given own = {.operands = {a, b}};
  for (int k = 0; k < VALUES; k++) {
    own.a[k] = ((const Value*)&a)[k];
    own.b[k] = ((const Value*)&b)[k];
  }
  const Given* lanes = exchange_whole(own);
  u32 column = threadIdx.x % 16;
  u32 half = threadIdx.x / 16 % 2;
  for (int i = 0; i < 8; i++) {
    Sum sum = sums[i];
#ifdef __GFX12__
    u32 row = 8 * half + i;
    for (int first = 0; first < 32; first += 16) {
      for (int k = 0; k < 8; k++) sum += lanes[first + row].a[k] * lanes[first + column].b[k];
    }
#else
    for (int k = 0; k < 16; k++) sum += lanes[2 * i + half].a[k] * lanes[column].b[k];
#endif
    sums[i] = sum;
  }
#ifdef __GFX11__
  if (memcmp(lanes[column].operands, lanes[column + 16].operands, sizeof own.operands) != 0) {
    emulator::fail("the two halves of a wave give different operands to WMMA");
  }
#endif
  return sums;
}

template <class Operand, class Totals>
static inline Totals emulated_byte_wmma(bool is_a_signed, Operand a, bool is_b_signed, Operand b, Totals totals,
                                        bool clamps) {
  if (!is_a_signed || !is_b_signed || clamps) emulator::fail("only signed bytes without clamping are emulated");
  return emulated_wmma<i8, u32>(a, b, totals);
}

#ifdef __GFX12__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 emulated_wmma<_Float16, float>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 emulated_byte_wmma
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 emulated_wmma<_Float16, float>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 emulated_byte_wmma
#endif

#include "intrinsics_amd.cuh"
