// Stands in for kernels/cuda/intrinsics_nvidia.cuh, which says what each function does.
//
// probe.cu compares these with the hardware's.
#pragma once

using namespace emulator;

#define IS_AMD 0
#define INLINE static inline
#define METHOD inline
#define CONSTANT constexpr
#define KERNEL INLINE

constexpr int CACHE_LINE_BYTES = 128;

// ---- Conversions and arithmetic ----

INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }
INLINE u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
INLINE u32 pack_halves(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  // The product is exact in a double, so it is not rounded before the addition.
  auto half_at_bit = [&](int shift) {
    double sum = (double)half_to_float(a >> shift) * half_to_float(b >> shift) + half_to_float(c >> shift);
    return (u32) __builtin_bit_cast(u16, (_Float16)sum) << shift;
  };
  return half_at_bit(0) | half_at_bit(16);
}

INLINE i32 dot4(u32 a, u32 b, i32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
  return sum;
}

INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  // With the top bit of a selector's nibble set, the hardware spreads the byte's sign. No kernel should ask for that.
  if (selector & 0x8888) __builtin_trap();
  u64 bytes = (u64)high << 32 | low;
  u32 picked = 0;
  for (int i = 0; i < 4; i++) {
    u32 index = selector >> 4 * i & 7;
    picked |= (u8)(bytes >> 8 * index) << 8 * i;
  }
  return picked;
}

INLINE u32 reversed_sign_masks(u32 bytes) { return __builtin_bswap32(bytes >> 7 & 0x01010101) * 0xff; }
INLINE int count_bits(u32 x) { return __builtin_popcount(x); }
INLINE u32 funnel_right(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }

// The hardware's are approximations, so these differ from them in the last bits.
INLINE float quick_exp(float x) { return expf(x); }
INLINE float quick_divide(float a, float b) { return a / b; }
INLINE float quick_rsqrt(float x) { return 1 / sqrtf(x); }

// ---- Warp operations ----

INLINE u32 shuffle(u32 x, int lane) { return exchange(x)[lane]; }
INLINE u32 shuffle_xor(u32 x, int mask) { return exchange(x)[(threadIdx.x % WARP_SIZE) ^ mask]; }
INLINE void sync_warp() { exchange(0); }

INLINE u32 warp_max(u32 x) {
  const u32* values = exchange(x);
  for (int lane = 0; lane < WARP_SIZE; lane++) x = MAX(x, values[lane]);
  return x;
}

// Each lane writes its parts of a and b into a table of the warp, and then computes its own four sums from the table.
INLINE void tensor_multiply(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  constexpr int DEPTH_OF_PRODUCT = 16;
  constexpr int FIRST_OF_B = 16;  // a table has a's 16 rows, and then b's 8 columns
  // A warp takes turns with two tables, since a lane may start the next product before another has finished this one.
  static float tables[MAX_BLOCK_THREADS / WARP_SIZE][2][FIRST_OF_B + 8][DEPTH_OF_PRODUCT];
  static u32 turns[MAX_BLOCK_THREADS];
  auto& table = tables[threadIdx.x / WARP_SIZE][turns[threadIdx.x]++ % 2];
  u32 line = threadIdx.x % WARP_SIZE / 4;
  u32 first = 2 * (threadIdx.x % 4);

  auto put = [&](float* vector, u32 early_pair, u32 late_pair) {
    vector[first] = half_to_float(early_pair);
    vector[first + 1] = half_to_float(early_pair >> 16);
    vector[first + 8] = half_to_float(late_pair);
    vector[first + 9] = half_to_float(late_pair >> 16);
  };
  put(table[line], a0, a2);
  put(table[line + 8], a1, a3);
  put(table[FIRST_OF_B + line], b0, b1);
  sync_warp();

  for (int i = 0; i < 4; i++) {
    const float* row = table[i / 2 * 8 + line];
    const float* column = table[FIRST_OF_B + first + i % 2];
    for (int k = 0; k < DEPTH_OF_PRODUCT; k++) sums[i] += row[k] * column[k];
  }
}

INLINE void tensor_multiply_bytes(u32* sums, u32 top, u32 bottom, u32 b) {
  const uint4* lanes = exchange_whole(uint4{top, bottom, b, 0});
  const uint4* rows = lanes + threadIdx.x % WARP_SIZE / 4 * 4;
  for (int i = 0; i < 4; i++) {
    const uint4* column = lanes + 4 * (2 * (threadIdx.x % 4) + i % 2);
    for (int c = 0; c < 4; c++) sums[i] = dot4(i < 2 ? rows[c].x : rows[c].y, column[c].z, sums[i]);
  }
}

INLINE void tensor_multiply_bytes(u32* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  tensor_multiply_bytes(sums, a0, a1, b0);
  tensor_multiply_bytes(sums, a2, a3, b1);
}

INLINE void load_fragments(u32* words, const uint4* piece) {
  const uint4* pieces = exchange_whole(*piece);
  for (int i = 0; i < 4; i++) words[i] = ((const u32*)(pieces + 8 * i))[threadIdx.x % WARP_SIZE];
}

// ---- Memory. Fibers never run at the same time, so only what the host shares needs to be atomic. ----

template <class T>
INLINE T load_fresh(const T* p) {
  return *p;
}

template <int LATEST>
INLINE void wait_for_batches() {
  wait_for_batches_but(LATEST);
}

INLINE uint4 load_once(const uint4* p) { return *p; }
INLINE u64 load_from_host(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
INLINE u32 load_from_block(const u32* flag) { return *flag; }
INLINE u64 load_from_block(const u64* flag) { return *flag; }
INLINE void prefetch(const void*) {}
INLINE void limit_reordering() {}
INLINE void fence() {}
