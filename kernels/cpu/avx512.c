// The library for CPUs with AVX-512 (BW, DQ, VL, VNNI, VBMI) and GFNI: Ice Lake, Zen 4 and later.
//
// An octet is four vectors, and vector k holds values 4j + k. So 32-bit lane n of each belongs to the nth half of a
// group, and four chained dot products leave the sixteen sums with no shuffle. VNNI wants one side unsigned, so the
// weights are kept with 128 added.
#include "x86.h"

#define HALF(g, h) (2 * (g) + (h))

typedef u8 Lanes __attribute__((vector_size(64)));

// clang-format off
#define EIGHT(n) n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7
#define LANE ((Lanes){EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)})
// clang-format on

INLINE Bytes spread_bits(u32 bits) { return _mm256_maskz_set1_epi8(bits, 1); }
INLINE Bytes negate(Bytes bytes, u32 bits) { return _mm256_mask_sub_epi8(bytes, bits, _mm256_setzero_si256(), bytes); }

INLINE void store_octet(i8 (*out)[32], const Bytes* groups, int offset) {
  __m512i pair[4], *vector = (__m512i*)out;
  FOR(i, 4) pair[i] = _mm512_inserti64x4(_mm512_castsi256_si512(groups[2 * i]), groups[2 * i + 1], 1);
  FOR(k, 2) {
    __m512i two = (__m512i)(LANE % 32 * 4 + LANE / 32 + (u8)(2 * k));
    __m512i low = _mm512_permutex2var_epi8(pair[0], two, pair[1]),
            high = _mm512_permutex2var_epi8(pair[2], two, pair[3]);
    vector[2 * k] = _mm512_add_epi8(_mm512_shuffle_i64x2(low, high, 0x44), _mm512_set1_epi8(offset));
    vector[2 * k + 1] = _mm512_add_epi8(_mm512_shuffle_i64x2(low, high, 0xee), _mm512_set1_epi8(offset));
  }
}

enum { WEIGHT_OFFSET = 128 };

INLINE __m256 weighted(const i32* weights, __m512i halves) {
  __m512i products = _mm512_mullo_epi32(_mm512_load_si512(weights), halves);
  return _mm256_cvtepi32_ps(_mm512_cvtepi64_epi32(_mm512_add_epi32(products, _mm512_srli_epi64(products, 32))));
}

INLINE float dot_octets(const WeightOctet* w, const InputOctet* x, int octets, int minima) {
  __m256 sum = _mm256_setzero_ps();
  for (; octets--; w++, x++) {
    __m512i input_sums = _mm512_load_si512(x->sum), halves = _mm512_setzero_si512();
    FOR(k, 4) halves = _mm512_dpbusd_epi32(halves, _mm512_load_si512(w->q[2 * k]), _mm512_load_si512(x->q[2 * k]));
    halves = _mm512_sub_epi32(halves, _mm512_slli_epi32(input_sums, 7));
    __m256 step = _mm256_load_ps(x->d);
    sum = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_load_ps(w->d), step), weighted(w->scale, halves), sum);
    if (minima) sum = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_load_ps(w->dmin), step), weighted(w->min, input_sums), sum);
  }
  return pairwise_lanes(sum);
}

#include "avx512_octets.h"
#include "library.h"
