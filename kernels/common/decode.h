// The one decoder of each quantised GGUF format, for every target.
//
// A decoder takes a quant block and the index j of one of its quant groups, and returns that group's 32 weights as
// integer codes with their scales. The comment above each lists the block's fields in order, as name[bytes]. The
// offsets in the code follow from that list. d and dmin are fp16.
//
// A target supplies u16_at(p) and u32_at(p) for loads at even addresses. It also supplies Bytes, a vector of 32 bytes,
// and these ways to make one (`align` is what p is known to be aligned to):
//   load_fields(p, align, shift, mask)  byte i is (p[i] >> shift) & mask
//   load_nibbles(p, align)              the low nibbles of 16 bytes, then their high nibbles
//   lookup_nibbles(p, align, low, high) the same, each replaced by that byte of the 16-byte table low, high
//   load_crumbs(p)                      the 2-bit fields of 8 bytes, lowest first
//   spread_bits(bits)                   byte i is bit i
//   join(low, high, shift)              byte i is low[i] | high[i] << shift
//   gather8(book, index), gather4(...)  four 8-byte or eight 4-byte codebook entries
//   negate(bytes, bits)                 byte i, which is not 0, negated where bit i is set
#pragma once
#include "format_table.h"

// A decoded quant group. Weight i, in half h = i / 16, is d * scale[h] * (q[i] - bias) + dmin * min[h].
typedef struct {
  Bytes q;
  i32 bias;
  i32 scale[2];
  i32 min[2];
  float d;
  float dmin;
} Group;

INLINE float half_at(const u8* p) { return half_to_float(u16_at(p)); }

// Returns byte i from an even address on. Neighbouring bytes then share one load.
INLINE u32 paired_byte(const u8* p, int i) { return u16_at(p + i / 2 * 2) >> i % 2 * 8 & 255; }

// Returns a group without minima, with a scale for each half.
INLINE Group scaled_group(Bytes q, i32 bias, float d, i32 low_scale, i32 high_scale) {
  Group group = {.q = q, .bias = bias, .scale = {low_scale, high_scale}, .min = {0, 0}, .d = d, .dmin = 0.f};
  return group;
}

// Returns a group whose only scale is d.
INLINE Group plain_group(Bytes q, i32 bias, float d) { return scaled_group(q, bias, d, 1, 1); }

INLINE Group with_minima(Group group, float dmin, i32 low_min, i32 high_min) {
  group.dmin = dmin;
  group.min[0] = low_min;
  group.min[1] = high_min;
  return group;
}

// ---- Formats with one scale for a small block ----

// d[2], 2-bit codes[16]
INLINE Group decode_q2_0(const u8* block, u32 j) {
  return plain_group(load_crumbs(block + 2 + 8 * j), /*bias=*/1, half_at(block));
}

// d[2], nibbles[16]
INLINE Group decode_q4_0(const u8* block) {
  return plain_group(load_nibbles(block + 2, /*align=*/2), /*bias=*/8, half_at(block));
}

// d[2], dmin[2], nibbles[16]
INLINE Group decode_q4_1(const u8* block) {
  Group group = plain_group(load_nibbles(block + 4, /*align=*/4), /*bias=*/0, half_at(block));
  return with_minima(group, half_at(block + 2), 1, 1);
}

// d[2], fifth bits[4], nibbles[16]
INLINE Group decode_q5_0(const u8* block) {
  Bytes q = join(load_nibbles(block + 6, /*align=*/2), spread_bits(u32_at(block + 2)), 4);
  return plain_group(q, /*bias=*/16, half_at(block));
}

// d[2], dmin[2], fifth bits[4], nibbles[16]
INLINE Group decode_q5_1(const u8* block) {
  Bytes q = join(load_nibbles(block + 8, /*align=*/8), spread_bits(u32_at(block + 4)), 4);
  return with_minima(plain_group(q, /*bias=*/0, half_at(block)), half_at(block + 2), 1, 1);
}

// d[2], signed bytes[32]
INLINE Group decode_q8_0(const u8* block) {
  return plain_group(load_fields(block + 2, /*align=*/2, 0, 0xff), /*bias=*/0, half_at(block));
}

// ---- The K formats, whose blocks have eight groups. Groups share bytes, of which each has its own bits. ----

// Returns the 2-bit codes of group j, from 64 bytes.
INLINE Bytes two_bit_plane(const u8* plane, int align, u32 j) {
  return load_fields(plane + j / 4 * 32, align, j % 4 * 2, 3);
}

// A nibble of scale and a nibble of minimum for each half group[16], 2-bit codes[64], d[2], dmin[2]
INLINE Group decode_q2_k(const u8* block, u32 j) {
  u32 low = block[2 * j];
  u32 high = block[2 * j + 1];
  Bytes q = two_bit_plane(block + 16, /*align=*/4, j);
  Group group = scaled_group(q, /*bias=*/0, half_at(block + 80), low & 15, high & 15);
  return with_minima(group, -half_at(block + 82), low >> 4, high >> 4);
}

// Returns the i-th of 16 scales of six bits, which are stored as low nibbles[8], high 2-bit fields[4].
INLINE i32 q3_k_scale(const u8* scales, u32 i) {
  u32 low = scales[i % 8] >> i / 8 * 4 & 15;
  u32 high = scales[8 + i % 4] >> i / 4 * 2 & 3;
  return (i32)(low | high << 4) - 32;
}

// third bits[32], 2-bit codes[64], scales[12], d[2]
INLINE Group decode_q3_k(const u8* block, u32 j) {
  Bytes q = join(two_bit_plane(block + 32, /*align=*/2, j), load_fields(block, /*align=*/2, j, 1), 2);
  const u8* scales = block + 96;
  return scaled_group(q, /*bias=*/4, half_at(block + 108), q3_k_scale(scales, 2 * j), q3_k_scale(scales, 2 * j + 1));
}

// Q4_K and Q5_K start with d[2], dmin[2], and eight scales and eight minima of six bits[12]. The first four of each
// have a byte. The last four have their high bits on top of those bytes, and their low nibbles in the last four bytes.
INLINE Group with_k_scales(Bytes q, const u8* block, u32 j) {
  u32 scale_byte = block[4 + j % 4];
  u32 min_byte = block[8 + j % 4];
  u32 nibbles = block[12 + j % 4];
  i32 scale = j < 4 ? scale_byte & 63 : (nibbles & 15) | scale_byte >> 6 << 4;
  i32 min = j < 4 ? min_byte & 63 : nibbles >> 4 | min_byte >> 6 << 4;
  return with_minima(scaled_group(q, /*bias=*/0, half_at(block), scale, scale), -half_at(block + 2), min, min);
}

// d, dmin and scales[16], nibbles[128]
INLINE Group decode_q4_k(const u8* block, u32 j) {
  return with_k_scales(load_fields(block + 16 + j / 2 * 32, /*align=*/16, j % 2 * 4, 15), block, j);
}

// d, dmin and scales[16], fifth bits[32], nibbles[128]
INLINE Group decode_q5_k(const u8* block, u32 j) {
  Bytes low = load_fields(block + 48 + j / 2 * 32, /*align=*/16, j % 2 * 4, 15);
  Bytes high = load_fields(block + 16, /*align=*/16, j, 1);
  return with_k_scales(join(low, high, 4), block, j);
}

// low nibbles[128], high 2-bit fields[64], a signed scale for each half group[16], d[2]
INLINE Group decode_q6_k(const u8* block, u32 j) {
  Bytes low = load_fields(block + j / 4 * 64 + j % 2 * 32, /*align=*/2, j / 2 % 2 * 4, 15);
  Bytes high = two_bit_plane(block + 128, /*align=*/2, j);
  return scaled_group(join(low, high, 4), /*bias=*/32, half_at(block + 208), (i8)block[192 + 2 * j],
                      (i8)block[193 + 2 * j]);
}

// ---- The codebook formats, whose blocks have eight groups. An index names four or eight weights. ----

// These formats store a scale s that stands for s + 1/2. Doubling it keeps it an integer, and d makes up for that.
INLINE i32 odd_scale(u32 stored) { return 2 * stored + 1; }

// An IQ1 weight is its level (-1, 0 or 1) plus or minus 1/8. The codebook holds 8 * level + 8, and a plus adds 2. So a
// code less this bias is the weight in eighths.
enum { IQ1_BIAS = 9 };

// d[2], the indexes' low bytes[32], and for each group 16 bits[16]: four times 3 high bits of an index, 3 bits of
// scale, and a bit that chooses minus.
INLINE Group decode_iq1_s(const u8* block, u32 j, const u8* book) {
  u32 fields = u16_at(block + 34 + 2 * j);
  u32 index[4];
  for (int i = 0; i < 4; i++) index[i] = block[2 + 4 * j + i] | (fields >> 3 * i & 7) << 8;
  i32 scale = odd_scale(fields >> 12 & 7);
  Bytes q = join(gather8(book, index), spread_bits(fields >> 15 ? 0 : ~0u), 1);
  return scaled_group(q, IQ1_BIAS, half_at(block) * 0.125f, scale, scale);
}

// The indexes' low bytes[32], a nibble for each index[16] with its 3 high bits and a bit that chooses minus, and four
// times 16 bits[8], each with four 3-bit scales and one nibble of d.
INLINE Group decode_iq1_m(const u8* block, u32 j, const u8* book) {
  u32 nibbles = u16_at(block + 32 + 2 * j);
  u32 scales = u16_at(block + 48 + j / 2 * 2) >> j % 2 * 6;
  u32 index[4];
  u32 plus_bits = 0;
  u32 d = 0;
  for (int i = 0; i < 4; i++) {
    index[i] = block[4 * j + i] | (nibbles >> 4 * i & 7) << 8;
    plus_bits |= nibbles >> 4 * i & 8 ? 0 : 0xffu << 8 * i;
    d |= block[49 + 2 * i] >> 4 << 4 * i;
  }
  Bytes q = join(gather8(book, index), spread_bits(plus_bits), 1);
  return scaled_group(q, IQ1_BIAS, half_to_float(d) * 0.125f, odd_scale(scales & 7), odd_scale(scales >> 3 & 7));
}

// Takes seven signs in each byte, and adds the eighth, which makes the number of minus signs even.
INLINE u32 complete_signs(u32 sevens) {
  u32 parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  return sevens | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// Returns the 32 signs that the low four fields of seven bits stand for.
INLINE u32 packed_signs(u32 packed) {
  u32 pairs = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
  return complete_signs((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

// d[2], and for each group: indexes[4], then four times 7 signs and a nibble of scale[4]
INLINE Group decode_iq2_xxs(const u8* block, u32 j, const u8* book) {
  u32 signs_and_scale = u32_at(block + 6 + 8 * j);
  u32 index[4];
  for (int i = 0; i < 4; i++) index[i] = paired_byte(block + 2 + 8 * j, i);
  i32 scale = odd_scale(signs_and_scale >> 28);
  Bytes q = negate(gather8(book, index), packed_signs(signs_and_scale));
  return scaled_group(q, /*bias=*/0, half_at(block) * 0.125f, scale, scale);
}

// d[2], 32 times a 9-bit index and 7 signs[64], a nibble of scale for each half group[8]
INLINE Group decode_iq2_xs(const u8* block, u32 j, const u8* book) {
  u32 scales = block[66 + j];
  u32 index[4];
  u32 sevens = 0;
  for (int i = 0; i < 4; i++) {
    u32 index_and_signs = u16_at(block + 2 + 8 * j + 2 * i);
    index[i] = index_and_signs & 0x1ff;
    sevens |= index_and_signs >> 9 << 8 * i;
  }
  Bytes q = negate(gather8(book, index), complete_signs(sevens));
  return scaled_group(q, /*bias=*/0, half_at(block) * 0.125f, odd_scale(scales & 15), odd_scale(scales >> 4));
}

// d[2], the indexes' low bytes[32], signs[32], the indexes' 2 high bits[8], a nibble of scale for each half group[8]
INLINE Group decode_iq2_s(const u8* block, u32 j, const u8* book) {
  u32 high_bits = block[66 + j];
  u32 scales = block[74 + j];
  u32 index[4];
  for (int i = 0; i < 4; i++) index[i] = paired_byte(block + 2 + 4 * j, i) | (high_bits << (8 - 2 * i) & 0x300);
  Bytes q = negate(gather8(book, index), u32_at(block + 34 + 4 * j));
  return scaled_group(q, /*bias=*/0, half_at(block) * 0.125f, odd_scale(scales & 15), odd_scale(scales >> 4));
}

// d[2], indexes[64], and for each group four times 7 signs and a nibble of scale[32]
INLINE Group decode_iq3_xxs(const u8* block, u32 j, const u8* book) {
  u32 signs_and_scale = u32_at(block + 66 + 4 * j);
  u32 index[8];
  for (int i = 0; i < 8; i++) index[i] = paired_byte(block + 2 + 8 * j, i);
  i32 scale = odd_scale(signs_and_scale >> 28);
  Bytes q = negate(gather4(book, index), packed_signs(signs_and_scale));
  return scaled_group(q, /*bias=*/0, half_at(block) * 0.25f, scale, scale);
}

// d[2], the indexes' low bytes[64], their ninth bits[8], signs[32], a nibble of scale for each group[4]
INLINE Group decode_iq3_s(const u8* block, u32 j, const u8* book) {
  u32 ninth_bits = block[66 + j];
  u32 index[8];
  for (int i = 0; i < 8; i++) index[i] = paired_byte(block + 2 + 8 * j, i) | (ninth_bits << (8 - i) & 0x100);
  i32 scale = odd_scale(block[106 + j / 2] >> j % 2 * 4 & 15);
  Bytes q = negate(gather4(book, index), u32_at(block + 74 + 4 * j));
  return scaled_group(q, /*bias=*/0, half_at(block), scale, scale);
}

// ---- Formats whose nibbles name one of 16 signed bytes ----

// The table runs from -127 to 113, and is densest around zero.
#define IQ4_LOW_VALUES 0xf6eaddcfbfad9881ull
#define IQ4_HIGH_VALUES 0x7159453526190d01ull

INLINE Bytes iq4_values(const u8* nibbles, int align) {
  return lookup_nibbles(nibbles, align, IQ4_LOW_VALUES, IQ4_HIGH_VALUES);
}

// d[2], nibbles[16]
INLINE Group decode_iq4_nl(const u8* block) {
  return plain_group(iq4_values(block + 2, /*align=*/2), /*bias=*/0, half_at(block));
}

// d[2], the eight scales' 2 high bits[2], their low nibbles[4], nibbles[128]
INLINE Group decode_iq4_xs(const u8* block, u32 j) {
  u32 low = block[4 + j / 2] >> j % 2 * 4 & 15;
  u32 high = u16_at(block + 2) >> 2 * j & 3;
  i32 scale = (i32)(low | high << 4) - 32;
  return scaled_group(iq4_values(block + 8 + 16 * j, /*align=*/8), /*bias=*/0, half_at(block), scale, scale);
}

// A biased exponent[1], 4-bit floats[16]. The table holds twice each value, which is an integer, so d is half the power
// of two. For the two smallest exponents that is a subnormal float.
INLINE Group decode_mxfp4(const u8* block) {
  const u32 smallest_d = 0x00200000;  // the bits of 2^-128
  float d = bits_float(block[0] < 2 ? smallest_d << block[0] : (block[0] - 1u) << 23);
  Bytes q = lookup_nibbles(block + 1, /*align=*/1, 0x0c08060403020100ull, 0xf4f8fafcfdfeff00ull);
  return plain_group(q, /*bias=*/0, d);
}

// Returns quant group j of a quant block. Where `type` is known at compile time, only its own case is left.
INLINE Group decode(int type, const u8* block, u32 j, const u8* book) {
  // clang-format off
  switch (type) {
    case Q2_0:    return decode_q2_0(block, j);
    case Q4_0:    return decode_q4_0(block);
    case Q4_1:    return decode_q4_1(block);
    case Q5_0:    return decode_q5_0(block);
    case Q5_1:    return decode_q5_1(block);
    case Q8_0:    return decode_q8_0(block);
    case Q2_K:    return decode_q2_k(block, j);
    case Q3_K:    return decode_q3_k(block, j);
    case Q4_K:    return decode_q4_k(block, j);
    case Q5_K:    return decode_q5_k(block, j);
    case Q6_K:    return decode_q6_k(block, j);
    case IQ1_S:   return decode_iq1_s(block, j, book);
    case IQ1_M:   return decode_iq1_m(block, j, book);
    case IQ2_XXS: return decode_iq2_xxs(block, j, book);
    case IQ2_XS:  return decode_iq2_xs(block, j, book);
    case IQ2_S:   return decode_iq2_s(block, j, book);
    case IQ3_XXS: return decode_iq3_xxs(block, j, book);
    case IQ3_S:   return decode_iq3_s(block, j, book);
    case IQ4_NL:  return decode_iq4_nl(block);
    case IQ4_XS:  return decode_iq4_xs(block, j);
    default:      return decode_mxfp4(block);
  }
  // clang-format on
}
