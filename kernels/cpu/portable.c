// The library for any CPU. It defines in plain C the vector operations that the shared files are written in, so
// it is also the reference for what avx2.c and avx512.c must compute.
#include "target.h"
#include "exact.h"
#include "octet.h"

// ---- Half floats: a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction

enum {
  HALF_SIGN = 0x8000,
  HALF_INFINITY = 0x7c00,
  HALF_NAN = 0x7e00,
  FLOAT_INFINITY = 0x7f800000,
  EXTRA_FRACTION_BITS = 23 - 10,  // that a float has and a half lacks
};

// A float's exponent bias is 112 more than a half's. This is the factor that the difference makes.
static const float HALF_REBIAS = 0x1p112f;

INLINE float half_to_float(u16 half) {
  u32 sign = (u32)(half & HALF_SIGN) << 16;
  u32 shifted = (u32)(half & ~HALF_SIGN) << EXTRA_FRACTION_BITS;
  bool is_finite = shifted < HALF_INFINITY << EXTRA_FRACTION_BITS;
  // A multiplication mends the exponent, and also normalises a subnormal half.
  u32 unsigned_bits = is_finite ? float_bits(bits_float(shifted) * HALF_REBIAS) : shifted | FLOAT_INFINITY;
  return bits_float(sign | unsigned_bits);
}

// Rounds to the nearest half, and a tie to the even half.
INLINE u16 float_to_half(float x) {
  const float too_large = 0x1p16f;
  const float least_normal = 0x1p-14f;
  u32 sign = float_bits(x) >> 16 & HALF_SIGN;
  u32 bits = magnitude(x);
  if (bits > FLOAT_INFINITY) return sign | HALF_NAN;
  if (bits >= float_bits(too_large)) return sign | HALF_INFINITY;
  // The last bit of 0.5f has the value of a subnormal half's last bit, so the addition does the rounding.
  if (bits < float_bits(least_normal)) return sign | (float_bits(fabsf(x) + 0.5f) - float_bits(0.5f));
  u32 rebiased = bits - (float_bits(HALF_REBIAS) - float_bits(1.f));
  u32 just_under_a_tie = (1 << (EXTRA_FRACTION_BITS - 1)) - 1;
  u32 last_kept_bit = bits >> EXTRA_FRACTION_BITS & 1;
  return sign | (rebiased + just_under_a_tie + last_kept_bit) >> EXTRA_FRACTION_BITS;
}

INLINE void halves_to_floats(float* out, const u8* halves, int count) {
  for (int i = 0; i < count; i++) out[i] = half_to_float(u16_at(halves + i * sizeof(u16)));
}

// ---- The operations of decode.h

typedef struct {
  u8 at[GROUP_VALUES];
} Bytes;

INLINE Bytes load_fields(const u8* source, int alignment, u32 shift, u32 mask) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES; i++) out.at[i] = source[i] >> shift & mask;
  return out;
}

INLINE Bytes load_nibbles(const u8* source, int alignment) {
  Bytes out;
  for (int i = 0; i < HALF_VALUES; i++) {
    out.at[i] = source[i] & 0xf;
    out.at[HALF_VALUES + i] = source[i] >> 4;
  }
  return out;
}

INLINE Bytes lookup_nibbles(const u8* source, int alignment, u64 table_low, u64 table_high) {
  Bytes out = load_nibbles(source, alignment);
  for (int i = 0; i < GROUP_VALUES; i++) {
    u64 eight_entries = out.at[i] < 8 ? table_low : table_high;
    out.at[i] = eight_entries >> (out.at[i] % 8 * 8);
  }
  return out;
}

INLINE Bytes load_crumbs(const u8* source) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES; i++) out.at[i] = source[i / 4] >> (i % 4 * 2) & 3;
  return out;
}

INLINE Bytes spread_bits(u32 bits) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES; i++) out.at[i] = bits >> i & 1;
  return out;
}

INLINE Bytes join(Bytes low, Bytes high, int shift) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES; i++) out.at[i] = low.at[i] | high.at[i] << shift;
  return out;
}

INLINE Bytes gather_entries(const u8* codebook, const u32* indices, int entry_bytes) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES / entry_bytes; i++)
    memcpy(out.at + i * entry_bytes, codebook + indices[i] * entry_bytes, entry_bytes);
  return out;
}

INLINE Bytes gather8(const u8* codebook, const u32* indices) { return gather_entries(codebook, indices, 8); }
INLINE Bytes gather4(const u8* codebook, const u32* indices) { return gather_entries(codebook, indices, 4); }

INLINE Bytes negate(Bytes bytes, u32 bits) {
  Bytes out;
  for (int i = 0; i < GROUP_VALUES; i++) out.at[i] = bits >> i & 1 ? -bytes.at[i] : bytes.at[i];
  return out;
}

// ---- The operations of inputs.c and row_products.c. An octet keeps its values in their natural order.

// What is added to each decoded weight, for an instruction set whose products need them unsigned.
enum { WEIGHT_OFFSET = 0 };

// Stores eight groups in this instruction set's order, with `offset` added to each value.
INLINE void store_octet(i8 (*out)[GROUP_VALUES], const Bytes* groups, int offset) {
  for (int group = 0; group < OCTET_GROUPS; group++) {
    for (int i = 0; i < GROUP_VALUES; i++) out[group][i] = groups[group].at[i] + offset;
  }
}

INLINE void store_inputs(InputOctet* out, const Bytes* groups) { store_octet(out->q, groups, 0); }

// Returns a row of weights times a row of inputs, in the order of exact.h.
INLINE float dot_octets(const WeightOctet* weights, const InputOctet* input, int octets, bool with_minima) {
  float sums[OCTET_GROUPS] = {0};
  for (int octet = 0; octet < octets; octet++) {
    const WeightOctet* w = &weights[octet];
    const InputOctet* x = &input[octet];
    for (int group = 0; group < OCTET_GROUPS; group++) {
      i32 total = 0;
      i32 minima_total = 0;
      for (int half = 0; half < 2; half++) {
        int first = half * HALF_VALUES;
        i32 products = 0;
        for (int i = 0; i < HALF_VALUES; i++) products += w->q[group][first + i] * x->q[group][first + i];
        total += w->scale[half_index(group, half)] * products;
        if (with_minima) minima_total += w->min[half_index(group, half)] * x->sum[half_index(group, half)];
      }
      sums[group] = fmaf(w->d[group] * x->d[group], total, sums[group]);
      if (with_minima) sums[group] = fmaf(w->dmin[group] * x->d[group], minima_total, sums[group]);
    }
  }
  return pairwise(sums);
}

// ---- The operations of attention.c

// The widest vector of floats. Every 64-bit CPU has sixteen registers of this size, and a patch takes eight.
typedef float Floats __attribute__((vector_size(16)));
enum { PATCH_VECTORS = 2 };

// The other instruction sets round this once and not twice, so attention's last bits depend on the instruction set.
INLINE Floats multiply_add(float a, Floats b, Floats c) { return a * b + c; }

#include "cpu_features.c"
#include "library.h"
