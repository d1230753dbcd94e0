// The library for CPUs with AVX2, FMA, F16C and BMI2. portable.c says in plain C what each operation does.
//
// An octet is eight vectors in lane order: 32-bit lane g of vector k holds values 4k to 4k + 3 of group g. So the
// products of the eight vectors add up to the sums of the eight groups with no shuffle. The first four vectors hold the
// first halves of the groups.
#define HAS_FUSED_PRODUCTS
#include "x86.h"

// ---- The operations of decode.h

// Byte i is 0xff if bit i is set, and otherwise 0.
INLINE Bytes bits_to_byte_masks(u32 bits) {
  const u64 every_byte = 0x0101010101010101;
  Bytes source_byte = _mm256_setr_epi64x(0, every_byte, 2 * every_byte, 3 * every_byte);
  Bytes own_bit = _mm256_set1_epi64x(0x8040201008040201);
  Bytes spread = _mm256_shuffle_epi8(_mm256_set1_epi32(bits), source_byte);
  return _mm256_cmpeq_epi8(spread & own_bit, own_bit);
}

INLINE Bytes spread_bits(u32 bits) { return masked(bits_to_byte_masks(bits), 1); }

INLINE Bytes negate(Bytes bytes, u32 bits) {
  Bytes minus_one = bits_to_byte_masks(bits);
  return _mm256_sub_epi8(bytes ^ minus_one, minus_one);  // -x is ~x + 1
}

// ---- Lane order

enum { OCTET_VECTORS = OCTET_VALUES / sizeof(Bytes), HALF_VECTORS = OCTET_VECTORS / 2 };

// Puts 16 bytes of each group into lane order. Vector g of `rows` has those of group g, and then those of group g + 4.
INLINE void transpose_half(Bytes out[HALF_VECTORS], const Bytes rows[HALF_VECTORS]) {
  Bytes low_of_first = _mm256_unpacklo_epi32(rows[0], rows[1]);
  Bytes high_of_first = _mm256_unpackhi_epi32(rows[0], rows[1]);
  Bytes low_of_last = _mm256_unpacklo_epi32(rows[2], rows[3]);
  Bytes high_of_last = _mm256_unpackhi_epi32(rows[2], rows[3]);
  out[0] = _mm256_unpacklo_epi64(low_of_first, low_of_last);
  out[1] = _mm256_unpackhi_epi64(low_of_first, low_of_last);
  out[2] = _mm256_unpacklo_epi64(high_of_first, high_of_last);
  out[3] = _mm256_unpackhi_epi64(high_of_first, high_of_last);
}

// Puts eight groups, each of which is one vector, into lane order.
INLINE void transpose_groups(Bytes out[OCTET_VECTORS], const Bytes groups[OCTET_GROUPS]) {
  enum { LOW_128_OF_BOTH = 0x20, HIGH_128_OF_BOTH = 0x31 };
  Bytes first_halves[HALF_VECTORS];
  Bytes second_halves[HALF_VECTORS];
  for (int g = 0; g < HALF_VECTORS; g++) {
    first_halves[g] = _mm256_permute2x128_si256(groups[g], groups[g + 4], LOW_128_OF_BOTH);
    second_halves[g] = _mm256_permute2x128_si256(groups[g], groups[g + 4], HIGH_128_OF_BOTH);
  }
  transpose_half(out, first_halves);
  transpose_half(out + HALF_VECTORS, second_halves);
}

// ---- The operations of inputs.c

// A byte of Q2_0 holds four neighbouring weights, which shifts take to the same byte of four vectors. So for that type
// vector k of a half has values k, k + 4, k + 8 and k + 12.
INLINE void store_inputs(InputOctet* out, const Bytes* groups) {
  Bytes every_fourth = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  Bytes for_crumbs[OCTET_GROUPS];
  for (int group = 0; group < OCTET_GROUPS; group++)
    for_crumbs[group] = _mm256_shuffle_epi8(groups[group], every_fourth);
  transpose_groups((Bytes*)out->q, groups);
  transpose_groups((Bytes*)out->q_for_crumbs, for_crumbs);
}

// ---- The operations of attention.c

// A patch takes eight of the sixteen registers.
typedef __m256 Floats;
enum { PATCH_VECTORS = 2 };

INLINE Floats multiply_add(float a, Floats b, Floats c) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c); }

#include "library.h"
