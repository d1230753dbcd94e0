// Arithmetic that gives the same bits on the GPU and on every CPU, so that an expert's place never changes an answer.
// Both sides compile with contraction off, so each operator and each fmaf is one correctly rounded IEEE operation.
//
// An expert's dot products follow one order.
// 1. Quantised weights: quant group g (32 weights) is summed exactly in integers, and added to accumulator g % 8 by
//    acc = fmaf(weight.d * input.d, sum, acc). Formats with minima then do the same with weight.dmin.
//    Float weights: column k is added to accumulator k % 32 by fmaf.
// 2. The accumulators are added pairwise: ((a0 + a1) + (a2 + a3)) + ...
#pragma once

#define FLOAT_SIGN_BIT 0x80000000u
#define FLOAT_FRACTION_BITS 23
#define FLOAT_EXPONENT_BIAS 127

// This is 1.5 * 2^23. Adding it to a small float leaves the nearest integer in the low bits of the sum.
#define ROUNDER 12582912.f

// Returns the sum of eight accumulators.
INLINE float pairwise(const float* s) { return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7])); }

// Returns e^x. The C library's expf and CUDA's differ in their last bits, so neither will do.
INLINE float exact_exp(float x) {
  // Within these bounds the result is a normal float. A NaN passes through.
  const float least = -87.f;
  const float most = 88.f;
  x = x < least ? least : x > most ? most : x;

  // x = n ln(2) + r. The logarithm is in two parts, of which the first has so few bits that its product is exact.
  const float log2_e = 1.44269504f;
  const float ln2_high = 0.693145752f;
  const float ln2_low = 1.42860677e-6f;
  float rounded = fmaf(x, log2_e, ROUNDER);
  float n = rounded - ROUNDER;
  float r = fmaf(n, -ln2_low, fmaf(n, -ln2_high, x));

  // The Taylor series of e^r, by Horner's rule.
  float series = fmaf(r, 1.f / 720, 1.f / 120);
  series = fmaf(r, series, 1.f / 24);
  series = fmaf(r, series, 1.f / 6);
  series = fmaf(r, series, 0.5f);
  series = fmaf(r, series, 1.f);
  series = fmaf(r, series, 1.f);

  float two_to_the_n = bits_float((float_bits(rounded) + FLOAT_EXPONENT_BIAS) << FLOAT_FRACTION_BITS);
  return series * two_to_the_n;
}

INLINE float sigmoid(float x) { return 1.f / (1.f + exact_exp(-x)); }
INLINE float silu(float x) { return x / (1.f + exact_exp(-x)); }

// A clamped expert holds its gate below a limit, and up within it on both sides. A NaN passes through.
INLINE float clamped_gate(float gate, float limit) { return gate > limit ? limit : gate; }
INLINE float clamped_up(float up, float limit) { return up > limit ? limit : up < -limit ? -limit : up; }

INLINE float clamped_swiglu(float gate, float up, float limit) {
  return silu(clamped_gate(gate, limit)) * clamped_up(up, limit);
}

// Above 20 the result rounds to x. Experts do not use this function, so it may call the target's own log1pf.
INLINE float softplus(float x) { return x > 20.f ? x : log1pf(exact_exp(x)); }

INLINE float inverse_rms(float squares, int count, float eps) { return 1.f / sqrtf(squares / count + eps); }

// ---- The activation quantiser ----
// The 32 values of a quant group become signed bytes, which share the step largest magnitude / 127.

#define LARGEST_CODE 127

// The bits of 2^-111. A group that is no larger counts as zeros, which keeps its gain finite.
#define NEGLIGIBLE_MAGNITUDE 0x08000000

// Magnitudes are compared as integers, which lets a NaN win and so reach the logits.
INLINE u32 magnitude(float x) { return float_bits(x) & ~FLOAT_SIGN_BIT; }

INLINE float quantiser_step(u32 largest) { return bits_float(largest) * (1.f / LARGEST_CODE); }

INLINE float quantiser_gain(u32 largest) {
  return largest > NEGLIGIBLE_MAGNITUDE ? LARGEST_CODE / bits_float(largest) : 0.f;
}

// Returns the code of a value, as a signed byte in the low bits.
INLINE u32 quantise(float x, float gain) { return float_bits(fmaf(x, gain, ROUNDER)) & 0xff; }

// ---- Keys, by which floats are compared as integers ----

// Returns an unsigned key that sorts as the float does.
INLINE u32 ordered(float x) {
  u32 is_negative = float_bits(x) >> 31;
  return float_bits(x) ^ (is_negative ? ~0u : FLOAT_SIGN_BIT);
}

INLINE float unordered(u32 key) {
  u32 is_positive = key >> 31;
  return bits_float(key ^ (is_positive ? FLOAT_SIGN_BIT : ~0u));
}

// Returns a value and its index as one key: the larger value wins, and among equals the lower index.
INLINE u64 ranked(float x, u32 index) { return (u64)ordered(x) << 32 | ~index; }
INLINE u32 ranked_index(u64 key) { return ~(u32)key; }
INLINE float ranked_value(u64 key) { return unordered(key >> 32); }
