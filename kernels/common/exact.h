// Arithmetic that gives the same bits on the GPU and on every CPU, so that placement never changes an answer.
// Both sides compile with contraction off; each operation below is one correctly rounded IEEE operation.
//
// An expert's dot products follow one order.
//   Quantised weights: group g (32 weights) is summed exactly in integers, then added to accumulator g % 8 by
//     acc = fmaf(weight.d * input.d, sum, acc), and for formats with minima again with weight.dmin.
//   Float weights: column k is added to accumulator k % 32 by fmaf.
// The accumulators are then added pairwise: ((a0 + a1) + (a2 + a3)) + ...
#pragma once

#define ROUNDER 12582912.f  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

INLINE float pairwise(const float* s) { return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7])); }

INLINE float exact_exp(float x) {
  x = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
  float rounded = fmaf(x, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
  float r = fmaf(n, -1.42860677e-6f, fmaf(n, -0.693145752f, x));
  float p = fmaf(r, 1.f / 720, 1.f / 120);
  p = fmaf(r, fmaf(r, fmaf(r, p, 1.f / 24), 1.f / 6), 0.5f);
  p = fmaf(r, fmaf(r, p, 1.f), 1.f);
  return p * bits_float((float_bits(rounded) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1.f / (1.f + exact_exp(-x)); }
INLINE float silu(float x) { return x / (1.f + exact_exp(-x)); }
INLINE float softplus(float x) { return x > 20.f ? x : log1pf(exact_exp(x)); }
INLINE float inverse_rms(float squares, int count, float eps) { return 1.f / sqrtf(squares / count + eps); }

// The activation quantiser: 32 values share the step largest / 127. Magnitudes are compared as integers, which
// lets a NaN win and so reach the logits.
INLINE u32 magnitude(float x) { return float_bits(x) & 0x7fffffff; }
INLINE float quantiser_step(u32 largest) { return bits_float(largest) * (1.f / 127); }
INLINE float quantiser_gain(u32 largest) { return largest > 0x08000000 ? 127.f / bits_float(largest) : 0.f; }
INLINE u32 quantise(float x, float gain) { return float_bits(fmaf(x, gain, ROUNDER)) & 255; }

// An unsigned key that sorts as the float does.
INLINE u32 ordered(float x) { return float_bits(x) ^ (float_bits(x) >> 31 ? 0xffffffff : 0x80000000); }
INLINE float unordered(u32 key) { return bits_float(key ^ (key >> 31 ? 0x80000000 : 0xffffffff)); }

// A value and its index as one key: the larger value wins, then the lower index.
INLINE u64 ranked(float x, u32 index) { return (u64)ordered(x) << 32 | ~index; }
INLINE u32 ranked_index(u64 key) { return ~(u32)key; }
INLINE float ranked_value(u64 key) { return unordered(key >> 32); }
