// The library for CPUs with AVX2, FMA, F16C and BMI2. portable.c says in plain C what each operation does.
//
// An octet is eight vectors, one for each group, with the values in their natural order.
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

// ---- The operations of multiply.c

enum { WEIGHT_OFFSET = 0 };

// The first halves of the eight groups fill one vector, and the second halves the next.
INLINE int half_index(int group, int half) { return half * OCTET_GROUPS + group; }

INLINE void store_octet(i8 (*out)[GROUP_VALUES], const Bytes* groups, int offset) {
  for (int group = 0; group < OCTET_GROUPS; group++)
    *(Bytes*)out[group] = _mm256_add_epi8(groups[group], _mm256_set1_epi8(offset));
}

// Each 32-bit lane gets the sum of its four products. The instruction wants one side unsigned, so the weights give
// their signs to the inputs. An input is never -128, so neither that nor the 16-bit sum of two products overflows.
INLINE __m256i dot_bytes(Bytes weights, Bytes inputs) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// Returns the products of the first halves of four groups, and then those of their second halves.
INLINE __m256i dot_four_groups(const i8 (*weights)[GROUP_VALUES], const i8 (*inputs)[GROUP_VALUES]) {
  __m256i parts[4];
  for (int group = 0; group < 4; group++)
    parts[group] = dot_bytes(load_32_bytes(weights[group]), load_32_bytes(inputs[group]));
  // A transposition that adds as it goes.
  __m256i first =
      _mm256_add_epi32(_mm256_unpacklo_epi32(parts[0], parts[1]), _mm256_unpackhi_epi32(parts[0], parts[1]));
  __m256i last = _mm256_add_epi32(_mm256_unpacklo_epi32(parts[2], parts[3]), _mm256_unpackhi_epi32(parts[2], parts[3]));
  return _mm256_add_epi32(_mm256_unpacklo_epi64(first, last), _mm256_unpackhi_epi64(first, last));
}

// Returns each group's total: the sum of its two halves, each times its integer factor.
INLINE __m256 weigh_halves(const i32* factors, __m256i first_halves, __m256i second_halves) {
  __m256i first = _mm256_mullo_epi32(load_32_bytes(factors), first_halves);
  __m256i second = _mm256_mullo_epi32(load_32_bytes(factors + OCTET_GROUPS), second_halves);
  return _mm256_cvtepi32_ps(_mm256_add_epi32(first, second));
}

INLINE float dot_octets(const WeightOctet* weights, const InputOctet* input, int octets, bool with_minima) {
  enum { LOW_128_OF_BOTH = 0x20, HIGH_128_OF_BOTH = 0x31 };
  __m256 sums = _mm256_setzero_ps();
  for (int octet = 0; octet < octets; octet++) {
    const WeightOctet* w = &weights[octet];
    const InputOctet* x = &input[octet];
    __m256i first_four = dot_four_groups(w->q, x->q);
    __m256i last_four = dot_four_groups(w->q + 4, x->q + 4);
    __m256i first_halves = _mm256_permute2x128_si256(first_four, last_four, LOW_128_OF_BOTH);
    __m256i second_halves = _mm256_permute2x128_si256(first_four, last_four, HIGH_128_OF_BOTH);
    __m256 input_steps = _mm256_load_ps(x->d);
    __m256 totals = weigh_halves(w->scale, first_halves, second_halves);
    sums = _mm256_fmadd_ps(_mm256_load_ps(w->d) * input_steps, totals, sums);
    if (with_minima) {
      __m256 minima = weigh_halves(w->min, load_32_bytes(x->sum), load_32_bytes(x->sum + OCTET_GROUPS));
      sums = _mm256_fmadd_ps(_mm256_load_ps(w->dmin) * input_steps, minima, sums);
    }
  }
  return pairwise_lanes(sums);
}

#include "avx2_octets.h"

// ---- The operations of attention.c

// A patch takes eight of the sixteen registers.
typedef __m256 Floats;
enum { PATCH_VECTORS = 2 };

INLINE Floats multiply_add(float a, Floats b, Floats c) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c); }

#include "library.h"
