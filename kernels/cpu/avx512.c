// The library for CPUs with AVX-512 (F, BW, DQ, VL) and VNNI: masks apply the signs, and one instruction makes 64
// products.
#include "x86.h"

INLINE Bytes spread_bits(u32 bits) { return _mm256_maskz_set1_epi8(bits, 1); }
INLINE Bytes negate(Bytes bytes, u32 bits) { return _mm256_mask_sub_epi8(bytes, bits, _mm256_setzero_si256(), bytes); }

INLINE void store_unbiased(i8* out, Bytes bytes, int bias) {
  _mm256_store_si256((void*)out, _mm256_sub_epi8(bytes, _mm256_set1_epi8(bias)));
}

INLINE __m256 weighted(const i32 (*weights)[8], __m512i halves) {
  __m512i products = _mm512_mullo_epi32(_mm512_loadu_si512(weights), halves);
  return _mm256_cvtepi32_ps(_mm256_add_epi32(_mm512_castsi512_si256(products), _mm512_extracti64x4_epi64(products, 1)));
}

// VNNI wants one side unsigned. So 128 is added to each weight, and 128 times the inputs' sum is taken off.
INLINE void dot_octets(float* sums, const WeightOctet* w, const InputOctet* x, int octets, int minima) {
  __m512i by_half = _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15), p[4];
  __m256 sum = _mm256_setzero_ps();
  for (; octets--; w++, x++) {
    FOR(i, 4) {
      __m512i weights = _mm512_xor_si512(_mm512_load_si512(w->q[2 * i]), _mm512_set1_epi8(-128));
      p[i] = _mm512_dpbusd_epi32(_mm512_setzero_si512(), weights, _mm512_load_si512(x->q[2 * i]));
    }
    __m512i a = _mm512_add_epi32(_mm512_unpacklo_epi32(p[0], p[1]), _mm512_unpackhi_epi32(p[0], p[1]));
    __m512i b = _mm512_add_epi32(_mm512_unpacklo_epi32(p[2], p[3]), _mm512_unpackhi_epi32(p[2], p[3]));
    __m512i halves = _mm512_add_epi32(_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b));
    __m512i input_sums = _mm512_loadu_si512(x->sum);
    halves = _mm512_sub_epi32(_mm512_permutexvar_epi32(by_half, halves), _mm512_slli_epi32(input_sums, 7));
    __m256 step = _mm256_load_ps(x->d);
    sum = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_load_ps(w->d), step), weighted(w->scale, halves), sum);
    if (minima) sum = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_load_ps(w->dmin), step), weighted(w->min, input_sums), sum);
  }
  _mm256_storeu_ps(sums, sum);
}

#include "x86_octets.h"
#include "library.h"
