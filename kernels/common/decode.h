// The one decoder of each quantised format, for every target.
//
// A target supplies Bytes, a vector of 32 bytes, and these ways to make one (`align` is what p is known to be
// aligned to):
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

// 32 weights. Weight i, in half h = i / 16, is d * scale[h] * (q[i] - bias) + dmin * min[h].
typedef struct {
  Bytes q;
  i32 bias, scale[2], min[2];
  float d, dmin;
} Group;

INLINE float half_at(const u8* p) { return half_to_float(u16_at(p)); }

INLINE Group scaled(Bytes q, i32 bias, float d, i32 low_scale, i32 high_scale) {
  Group group = {q, bias, {low_scale, high_scale}, {0, 0}, d, 0.f};
  return group;
}

INLINE Group shifted(Group group, float dmin, i32 low_min, i32 high_min) {
  group.dmin = dmin, group.min[0] = low_min, group.min[1] = high_min;
  return group;
}

// Each byte holds seven signs; the eighth makes the number of minus signs even.
INLINE u32 complete_signs(u32 sevens) {
  u32 parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  return sevens | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

INLINE u32 packed_signs(u32 packed) {
  u32 pairs = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
  return complete_signs((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

// Q4_K and Q5_K: d, dmin, then eight 6-bit scales and eight 6-bit minima in 12 bytes.
INLINE Group with_k_scales(Bytes q, const u8* b, u32 j) {
  u32 own = b[4 + j % 4], own_min = b[8 + j % 4], spill = b[12 + j % 4];
  i32 scale = j < 4 ? own & 63 : (spill & 15) | own >> 6 << 4;
  i32 min = j < 4 ? own_min & 63 : spill >> 4 | own_min >> 6 << 4;
  return shifted(scaled(q, 0, half_at(b), scale, scale), -half_at(b + 2), min, min);
}

INLINE i32 q3_k_scale(const u8* scales, u32 i) {
  return (i32)((scales[i % 8] >> i / 8 * 4 & 15) | (scales[8 + i % 4] >> i / 4 * 2 & 3) << 4) - 32;
}

INLINE Bytes iq4_values(const u8* p, int align) {
  return lookup_nibbles(p, align, 0xf6eaddcfbfad9881ull, 0x7159453526190d01ull);
}

// Group j of the block at b. Where `type` is known at compile time, one case is left.
INLINE Group decode(int type, const u8* b, u32 j, const u8* book) {
  u32 index[8];
  switch (type) {
    case Q2_0:
      return scaled(load_crumbs(b + 2 + 8 * j), 1, half_at(b), 1, 1);
    case Q4_0:
      return scaled(load_nibbles(b + 2, 2), 8, half_at(b), 1, 1);
    case Q4_1:
      return shifted(scaled(load_nibbles(b + 4, 4), 0, half_at(b), 1, 1), half_at(b + 2), 1, 1);
    case Q5_0:
      return scaled(join(load_nibbles(b + 6, 2), spread_bits(u32_at(b + 2)), 4), 16, half_at(b), 1, 1);
    case Q5_1: {
      Bytes q = join(load_nibbles(b + 8, 8), spread_bits(u32_at(b + 4)), 4);
      return shifted(scaled(q, 0, half_at(b), 1, 1), half_at(b + 2), 1, 1);
    }
    case Q8_0:
      return scaled(load_fields(b + 2, 2, 0, 255), 0, half_at(b), 1, 1);
    case Q2_K: {
      u32 low = b[2 * j], high = b[2 * j + 1];
      Bytes q = load_fields(b + 16 + j / 4 * 32, 4, j % 4 * 2, 3);
      return shifted(scaled(q, 0, half_at(b + 80), low & 15, high & 15), -half_at(b + 82), low >> 4, high >> 4);
    }
    case Q3_K: {
      Bytes q = join(load_fields(b + 32 + j / 4 * 32, 2, j % 4 * 2, 3), load_fields(b, 2, j, 1), 2);
      return scaled(q, 4, half_at(b + 108), q3_k_scale(b + 96, 2 * j), q3_k_scale(b + 96, 2 * j + 1));
    }
    case Q4_K:
      return with_k_scales(load_fields(b + 16 + j / 2 * 32, 16, j % 2 * 4, 15), b, j);
    case Q5_K: {
      Bytes low = load_fields(b + 48 + j / 2 * 32, 16, j % 2 * 4, 15);
      return with_k_scales(join(low, load_fields(b + 16, 16, j, 1), 4), b, j);
    }
    case Q6_K: {
      Bytes low = load_fields(b + j / 4 * 64 + j % 2 * 32, 2, j / 2 % 2 * 4, 15);
      Bytes high = load_fields(b + 128 + j / 4 * 32, 2, j % 4 * 2, 3);
      return scaled(join(low, high, 4), 32, half_at(b + 208), (i8)b[192 + 2 * j], (i8)b[193 + 2 * j]);
    }
    // The IQ1 weights are level +- 1/8. The codebook holds 8 * level + 8, and a plus adds 2, so the bias is 9.
    case IQ1_S: {
      u32 extra = u16_at(b + 34 + 2 * j);
      for (int i = 0; i < 4; i++) index[i] = b[2 + 4 * j + i] | (extra >> 3 * i & 7) << 8;
      i32 scale = 2 * (extra >> 12 & 7) + 1;
      Bytes q = join(gather8(book, index), spread_bits(extra >> 15 ? 0 : 0xffffffff), 1);
      return scaled(q, 9, half_at(b) * 0.125f, scale, scale);
    }
    case IQ1_M: {
      u32 extra = u16_at(b + 32 + 2 * j), scales = u16_at(b + 48 + j / 2 * 2) >> j % 2 * 6, plus = 0, d = 0;
      for (int i = 0; i < 4; i++) {
        index[i] = b[4 * j + i] | (extra >> 4 * i & 7) << 8;
        plus |= extra >> 4 * i & 8 ? 0 : 255u << 8 * i;
        d |= b[49 + 2 * i] >> 4 << 4 * i;
      }
      Bytes q = join(gather8(book, index), spread_bits(plus), 1);
      return scaled(q, 9, half_to_float(d) * 0.125f, 2 * (scales & 7) + 1, 2 * (scales >> 3 & 7) + 1);
    }
    case IQ2_XXS: {
      u32 extra = u32_at(b + 6 + 8 * j);
      for (int i = 0; i < 4; i++) index[i] = b[2 + 8 * j + i];
      i32 scale = 2 * (extra >> 28) + 1;
      return scaled(negate(gather8(book, index), packed_signs(extra)), 0, half_at(b) * 0.125f, scale, scale);
    }
    case IQ2_XS: {
      u32 scales = b[66 + j], sevens = 0;
      for (int i = 0; i < 4; i++) {
        u32 code = u16_at(b + 2 + 8 * j + 2 * i);
        index[i] = code & 511, sevens |= code >> 9 << 8 * i;
      }
      Bytes q = negate(gather8(book, index), complete_signs(sevens));
      return scaled(q, 0, half_at(b) * 0.125f, 2 * (scales & 15) + 1, 2 * (scales >> 4) + 1);
    }
    case IQ2_S: {
      u32 extra = b[66 + j], scales = b[74 + j];
      for (int i = 0; i < 4; i++) index[i] = b[2 + 4 * j + i] | (extra << (8 - 2 * i) & 0x300);
      Bytes q = negate(gather8(book, index), u32_at(b + 34 + 4 * j));
      return scaled(q, 0, half_at(b) * 0.125f, 2 * (scales & 15) + 1, 2 * (scales >> 4) + 1);
    }
    case IQ3_XXS: {
      u32 extra = u32_at(b + 66 + 4 * j);
      for (int i = 0; i < 8; i++) index[i] = b[2 + 8 * j + i];
      i32 scale = 2 * (extra >> 28) + 1;
      return scaled(negate(gather4(book, index), packed_signs(extra)), 0, half_at(b) * 0.25f, scale, scale);
    }
    case IQ3_S: {
      u32 extra = b[66 + j];
      for (int i = 0; i < 8; i++) index[i] = b[2 + 8 * j + i] | (extra << (8 - i) & 0x100);
      i32 scale = 2 * (b[106 + j / 2] >> j % 2 * 4 & 15) + 1;
      return scaled(negate(gather4(book, index), u32_at(b + 74 + 4 * j)), 0, half_at(b), scale, scale);
    }
    case IQ4_NL:
      return scaled(iq4_values(b + 2, 2), 0, half_at(b), 1, 1);
    case IQ4_XS: {
      i32 scale = (i32)((b[4 + j / 2] >> j % 2 * 4 & 15) | (u16_at(b + 2) >> 2 * j & 3) << 4) - 32;
      return scaled(iq4_values(b + 8 + 16 * j, 8), 0, half_at(b), scale, scale);
    }
    default: {  // MXFP4. The table holds twice each value, so the power of two is halved.
      float d = bits_float(b[0] < 2 ? 0x00200000u << b[0] : (b[0] - 1u) << 23);
      return scaled(lookup_nibbles(b + 1, 1, 0x0c08060403020100ull, 0xf4f8fafcfdfeff00ull), 0, d, 1, 1);
    }
  }
}
