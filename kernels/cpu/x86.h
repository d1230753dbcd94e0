// The vector operations that the AVX2 and AVX-512 libraries share. portable.c says in plain C what each does.
#pragma once
#include <immintrin.h>

#include "target.h"
#include "octet.h"

// One group of 32 values.
typedef __m256i Bytes;

// Selectors for a shuffle of 32-bit lanes. A shuffle of two vectors takes its first two lanes from the first vector.
enum {
  EVEN_LANES = _MM_SHUFFLE(2, 0, 2, 0),
  ODD_LANES = _MM_SHUFFLE(3, 1, 3, 1),
  SWAP_NEIGHBOURS = _MM_SHUFFLE(2, 3, 0, 1),
  SWAP_PAIRS = _MM_SHUFFLE(1, 0, 3, 2),
};

// None of these loads needs alignment.
INLINE __m128i load_8_bytes(const void* source) { return _mm_loadl_epi64(source); }
INLINE __m128i load_16_bytes(const void* source) { return _mm_loadu_si128(source); }
INLINE Bytes load_32_bytes(const void* source) { return _mm256_loadu_si256(source); }

INLINE Bytes masked(Bytes bytes, int mask) { return _mm256_and_si256(bytes, _mm256_set1_epi8(mask)); }

// exact.h's pairwise() of a vector's eight floats.
INLINE float pairwise_lanes(__m256 sums) {
  __m256 twos = sums + _mm256_permute_ps(sums, SWAP_NEIGHBOURS);
  __m256 fours = twos + _mm256_permute_ps(twos, SWAP_PAIRS);
  return _mm_cvtss_f32(_mm_add_ss(_mm256_castps256_ps128(fours), _mm256_extractf128_ps(fours, 1)));
}

// ---- Half floats

INLINE float half_to_float(u16 half) { return _cvtsh_ss(half); }
INLINE u16 float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE void halves_to_floats(float* out, const u8* halves, int count) {
  const int per_vector = sizeof(__m256) / sizeof(float);
  int i = 0;
  for (; i + per_vector <= count; i += per_vector)
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load_16_bytes(halves + i * sizeof(u16))));
  for (; i < count; i++) out[i] = half_to_float(u16_at(halves + i * sizeof(u16)));
}

// ---- The operations of decode.h. x86 cannot shift single bytes, so these shift wider lanes and then mask.

INLINE Bytes load_fields(const u8* source, int alignment, u32 shift, u32 mask) {
  if (mask == 0xff) return load_32_bytes(source);
  return masked(_mm256_srli_epi16(load_32_bytes(source), shift), mask);
}

INLINE Bytes load_nibbles(const u8* source, int alignment) {
  Bytes twice = _mm256_broadcastsi128_si256(load_16_bytes(source));
  return masked(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)), 0xf);
}

INLINE Bytes lookup_nibbles(const u8* source, int alignment, u64 table_low, u64 table_high) {
  Bytes table = _mm256_setr_epi64x(table_low, table_high, table_low, table_high);
  return _mm256_shuffle_epi8(table, load_nibbles(source, alignment));
}

// Each source byte gets a 32-bit lane. Its high nibble moves up to the third byte, and then the high half of each
// nibble moves up to the next byte.
INLINE Bytes load_crumbs(const u8* source) {
  Bytes lanes = _mm256_cvtepu8_epi32(load_8_bytes(source));
  Bytes nibbles = lanes | _mm256_slli_epi32(lanes, 16 - 4);
  return masked(nibbles | _mm256_slli_epi32(nibbles, 8 - 2), 3);
}

INLINE Bytes join(Bytes low, Bytes high, int shift) { return low | _mm256_slli_epi16(high, shift); }

// The gathers load each entry into every lane, and blend the vectors. Gather instructions are slow on many CPUs, and
// inserts all compete for one port. A blend's mask has a bit for each 32-bit lane that comes from the second vector.
INLINE Bytes broadcast_entry8(const u8* codebook, u32 index) {
  return (Bytes)_mm256_broadcast_sd((const double*)codebook + index);
}

INLINE Bytes broadcast_entry4(const u8* codebook, u32 index) {
  return (Bytes)_mm256_broadcast_ss((const float*)codebook + index);
}

// Returns a vector whose 64-bit lane i comes from quarters[i].
INLINE Bytes blend_quarters(const Bytes quarters[4]) {
  Bytes low = _mm256_blend_epi32(quarters[0], quarters[1], 0b00001100);
  Bytes high = _mm256_blend_epi32(quarters[2], quarters[3], 0b11000000);
  return _mm256_blend_epi32(low, high, 0b11110000);
}

INLINE Bytes gather8(const u8* codebook, const u32* indices) {
  Bytes quarters[4];
  UNROLL
  for (int i = 0; i < 4; i++) quarters[i] = broadcast_entry8(codebook, indices[i]);
  return blend_quarters(quarters);
}

INLINE Bytes gather4(const u8* codebook, const u32* indices) {
  Bytes quarters[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    Bytes even = broadcast_entry4(codebook, indices[2 * i]);
    Bytes odd = broadcast_entry4(codebook, indices[2 * i + 1]);
    quarters[i] = _mm256_blend_epi32(even, odd, 0b10101010);
  }
  return blend_quarters(quarters);
}
