// The library for CPUs with AVX-512 (BW, DQ, VL, VNNI, VBMI) and GFNI: Ice Lake, Zen 4 and later. portable.c says in
// plain C what each operation does.
//
// An octet is four vectors, and byte j of vector k is value 4j + k. So 32-bit lane n of every vector belongs to the nth
// half of a group, and four chained dot products leave the sums of the sixteen halves with no shuffle.
#include "x86.h"

enum { OCTET_VECTORS = OCTET_VALUES / sizeof(__m512i) };

typedef u8 U8x64 __attribute__((vector_size(64)));
typedef i32 I32x16 __attribute__((vector_size(64)));

// Each byte's own number. Permutations are written as arithmetic on this, which the compiler folds into constants.
static const U8x64 BYTE_NUMBER = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
                                  32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47,
                                  48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63};

INLINE __m512i load_64_bytes(const void* source) { return _mm512_loadu_si512(source); }

INLINE __m512i octet_vector(const i8 (*q)[GROUP_VALUES], int k) { return ((const __m512i*)q)[k]; }

// ---- The operations of decode.h

INLINE Bytes spread_bits(u32 bits) { return _mm256_maskz_set1_epi8(bits, 1); }
INLINE Bytes negate(Bytes bytes, u32 bits) { return _mm256_mask_sub_epi8(bytes, bits, _mm256_setzero_si256(), bytes); }

// ---- The operations of inputs.c and row_products.c

// VNNI wants one side unsigned, so the weights are kept with this added. A product takes it off again, by way of the
// inputs' sums.
enum { WEIGHT_OFFSET_BITS = 7, WEIGHT_OFFSET = 1 << WEIGHT_OFFSET_BITS };

INLINE void store_octet(i8 (*out)[GROUP_VALUES], const Bytes* groups, int offset) {
  enum { LOW_256_OF_BOTH = _MM_SHUFFLE(1, 0, 1, 0), HIGH_256_OF_BOTH = _MM_SHUFFLE(3, 2, 3, 2) };
  __m512i in_order[OCTET_VECTORS];
  for (int i = 0; i < OCTET_VECTORS; i++)
    in_order[i] = _mm512_inserti64x4(_mm512_castsi256_si512(groups[2 * i]), groups[2 * i + 1], 1);
  __m512i* vectors = (__m512i*)out;
  __m512i offsets = _mm512_set1_epi8(offset);
  for (int k = 0; k < OCTET_VECTORS; k += 2) {
    // From 128 values, this takes the 32 that belong to vector k and then the 32 that belong to vector k + 1.
    __m512i sources = (__m512i)(BYTE_NUMBER % 32 * 4 + BYTE_NUMBER / 32 + (u8)k);
    __m512i first = _mm512_permutex2var_epi8(in_order[0], sources, in_order[1]);
    __m512i last = _mm512_permutex2var_epi8(in_order[2], sources, in_order[3]);
    vectors[k] = _mm512_add_epi8(_mm512_shuffle_i64x2(first, last, LOW_256_OF_BOTH), offsets);
    vectors[k + 1] = _mm512_add_epi8(_mm512_shuffle_i64x2(first, last, HIGH_256_OF_BOTH), offsets);
  }
}

INLINE void store_inputs(InputOctet* out, const Bytes* groups) { store_octet(out->q, groups, 0); }

// What WEIGHT_OFFSET adds to the product of each half of a group.
INLINE __m512i offset_products(const InputOctet* x) {
  return _mm512_slli_epi32(load_64_bytes(x->sum), WEIGHT_OFFSET_BITS);
}

// Returns each group's total: the sum of its two halves, each times its integer factor.
INLINE __m256 weigh_halves(const i32* factors, __m512i halves) {
  __m512i weighed = _mm512_mullo_epi32(load_64_bytes(factors), halves);
  __m512i totals_in_even_lanes = _mm512_add_epi32(weighed, _mm512_srli_epi64(weighed, 32));
  return _mm256_cvtepi32_ps(_mm512_cvtepi64_epi32(totals_in_even_lanes));
}

INLINE float dot_octets(const WeightOctet* weights, const InputOctet* input, int octets, bool with_minima) {
  __m256 sums = _mm256_setzero_ps();
  for (int octet = 0; octet < octets; octet++) {
    const WeightOctet* w = &weights[octet];
    const InputOctet* x = &input[octet];
    __m512i halves = _mm512_setzero_si512();
    for (int k = 0; k < OCTET_VECTORS; k++)
      halves = _mm512_dpbusd_epi32(halves, octet_vector(w->q, k), octet_vector(x->q, k));
    halves = _mm512_sub_epi32(halves, offset_products(x));
    __m256 input_steps = _mm256_load_ps(x->d);
    sums = _mm256_fmadd_ps(_mm256_load_ps(w->d) * input_steps, weigh_halves(w->scale, halves), sums);
    if (with_minima)
      sums = _mm256_fmadd_ps(_mm256_load_ps(w->dmin) * input_steps, weigh_halves(w->min, load_64_bytes(x->sum)), sums);
  }
  return pairwise_lanes(sums);
}

// ---- Panels. Here a vector of floats holds the eight groups of one row of weights, and then those of the next row.

#define HAS_PANEL_PRODUCTS

// Eight chains of dot products side by side hide the instruction's latency.
enum { PANEL_ROWS = 4, PANEL_INPUTS = 2, PANEL_ROW_PAIRS = PANEL_ROWS / 2 };

INLINE __m512 load_row_pair(const float* first, const float* second) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_load_ps(first)), _mm256_load_ps(second), 1);
}

// Returns the total of each group of two rows, from the totals of its halves.
INLINE __m512 add_halves(__m512i first, __m512i second) {
  __m512i even_lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  __m512i odd_lanes = _mm512_add_epi32(even_lanes, _mm512_set1_epi32(1));
  __m512i even = _mm512_permutex2var_epi32(first, even_lanes, second);
  __m512i odd = _mm512_permutex2var_epi32(first, odd_lanes, second);
  return _mm512_cvtepi32_ps(_mm512_add_epi32(even, odd));
}

// weigh_halves() for two rows.
INLINE __m512 weigh_row_pair(const i32* first_factors, __m512i first_halves, const i32* second_factors,
                             __m512i second_halves) {
  return add_halves(_mm512_mullo_epi32(load_64_bytes(first_factors), first_halves),
                    _mm512_mullo_epi32(load_64_bytes(second_factors), second_halves));
}

// Adds one octet of two rows to their sums. `halves` has the two rows' integer products with x.
INLINE __m512 add_row_pair(__m512 sums, const WeightOctet* first, const WeightOctet* second, const __m512i* halves,
                           const InputOctet* x, bool with_minima) {
  __m512 input_steps = _mm512_broadcast_f32x8(_mm256_load_ps(x->d));
  __m512 totals = weigh_row_pair(first->scale, halves[0], second->scale, halves[1]);
  sums = _mm512_fmadd_ps(load_row_pair(first->d, second->d) * input_steps, totals, sums);
  if (!with_minima) return sums;
  __m512i input_sums = load_64_bytes(x->sum);
  __m512 minima = weigh_row_pair(first->min, input_sums, second->min, input_sums);
  return _mm512_fmadd_ps(load_row_pair(first->dmin, second->dmin) * input_steps, minima, sums);
}

// exact.h's pairwise() for each of the panel's four rows.
INLINE __m128 pairwise_rows(const __m512 sums[PANEL_ROW_PAIRS]) {
  __m512 twos = _mm512_shuffle_ps(sums[0], sums[1], EVEN_LANES) + _mm512_shuffle_ps(sums[0], sums[1], ODD_LANES);
  __m512 fours = twos + _mm512_permute_ps(twos, SWAP_NEIGHBOURS);
  // Where each row's sum of its first four groups now lies, and then each row's sum of its last four.
  __m256i lanes = _mm256_setr_epi32(0, 8, 2, 10, 4, 12, 6, 14);
  __m512 by_row = _mm512_permutexvar_ps(_mm512_zextsi256_si512(lanes), fours);
  return _mm512_castps512_ps128(by_row) + _mm512_extractf32x4_ps(by_row, 1);
}

// dot_octets() for each row of `panel`, which is WeightOctet[PANEL_ROWS][octets], and each of up to PANEL_INPUTS
// inputs. It needs half the loads and float operations. The results go to out[input * out_pitch + row].
INLINE void dot_panel(float* out, int out_pitch, const WeightOctet* panel, const InputOctet* const* inputs,
                      int input_count, int octets, bool with_minima) {
  __m512 sums[PANEL_INPUTS][PANEL_ROW_PAIRS] = {0};
  for (int octet = 0; octet < octets; octet++) {
    __m512i halves[PANEL_INPUTS][PANEL_ROWS];
    for (int input = 0; input < input_count; input++) {
      __m512i start = _mm512_sub_epi32(_mm512_setzero_si512(), offset_products(&inputs[input][octet]));
      for (int row = 0; row < PANEL_ROWS; row++) halves[input][row] = start;
    }
    for (int k = 0; k < OCTET_VECTORS; k++) {
      for (int row = 0; row < PANEL_ROWS; row++) {
        __m512i weights = octet_vector(panel[row * octets + octet].q, k);
        for (int input = 0; input < input_count; input++)
          halves[input][row] =
              _mm512_dpbusd_epi32(halves[input][row], weights, octet_vector(inputs[input][octet].q, k));
      }
    }
    UNROLL
    for (int input = 0; input < input_count; input++) {
      UNROLL
      for (int pair = 0; pair < PANEL_ROW_PAIRS; pair++) {
        const WeightOctet* first = &panel[2 * pair * octets + octet];
        sums[input][pair] = add_row_pair(sums[input][pair], first, first + octets, &halves[input][2 * pair],
                                         &inputs[input][octet], with_minima);
      }
    }
  }
  for (int input = 0; input < input_count; input++)
    _mm_storeu_ps(out + (u64)input * out_pitch, pairwise_rows(sums[input]));
}

#include "avx512_octets.h"
#include "avx512_small_blocks.h"

// ---- The operations of attention.c

// A patch takes sixteen of the thirty-two registers.
typedef __m512 Floats;
enum { PATCH_VECTORS = 4 };

INLINE Floats multiply_add(float a, Floats b, Floats c) { return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c); }

#include "library.h"
