// The byte vectors that decode.h is written in, as eight registers.
#pragma once
#include "collectives.cuh"

struct Bytes {
  u32 word[8];
};

INLINE u32 u16_at(const u8* p) { return *(const u16*)p; }
INLINE u32 u32_at(const u8* p) { return u16_at(p) | u16_at(p + 2) << 16; }

// The words at p, shifted right by under 8 bits. A word's top `shift` bits are left undefined.
// Unaligned loads read up to 4 bytes past the end.
template <int N>
INLINE void load_words(u32* out, const u8* p, int align, u32 shift) {
  if (align >= 4) {
    u32 raw[N];
    if (align >= 16 && N >= 4) {
      UNROLLED(i, N / 4) {
        uint4 v = ((const uint4*)p)[i];
        raw[4 * i] = v.x, raw[4 * i + 1] = v.y, raw[4 * i + 2] = v.z, raw[4 * i + 3] = v.w;
      }
    } else if (align >= 8) {
      UNROLLED(i, N / 2) {
        uint2 v = ((const uint2*)p)[i];
        raw[2 * i] = v.x, raw[2 * i + 1] = v.y;
      }
    } else {
      UNROLLED(i, N) raw[i] = ((const u32*)p)[i];
    }
    UNROLLED(i, N) out[i] = raw[i] >> shift;
  } else {
    u32 skew = (u32)(u64)p & 3, raw[N + 1];
    UNROLLED(i, N + 1) raw[i] = ((const u32*)(p - skew))[i];
    UNROLLED(i, N) out[i] = funnel_right(raw[i], raw[i + 1], 8 * skew + shift);
  }
}

INLINE Bytes load_fields(const u8* p, int align, u32 shift, u32 mask) {
  Bytes out;
  load_words<8>(out.word, p, align, shift);
  UNROLLED(i, 8) out.word[i] &= mask * 0x01010101;
  return out;
}

INLINE Bytes load_nibbles(const u8* p, int align) {
  Bytes out;
  u32 raw[4];
  load_words<4>(raw, p, align, 0);
  UNROLLED(i, 4) out.word[i] = raw[i] & 0x0f0f0f0f, out.word[i + 4] = raw[i] >> 4 & 0x0f0f0f0f;
  return out;
}

INLINE Bytes lookup_nibbles(const u8* p, int align, u64 low, u64 high) {
  Bytes out;
  u32 raw[4];
  load_words<4>(raw, p, align, 0);
  UNROLLED(i, 4) {
    u32 entry = raw[i] & 0x77777777, side = 0x32103210 | (raw[i] >> 1 & 0x44444444), found[2];
    UNROLLED(h, 2) {
      u32 in_low = pick_bytes(low, low >> 32, entry >> 16 * h), in_high = pick_bytes(high, high >> 32, entry >> 16 * h);
      found[h] = pick_bytes(in_low, in_high, side >> 16 * h);
    }
    out.word[i] = pick_bytes(found[0], found[1], 0x6420), out.word[i + 4] = pick_bytes(found[0], found[1], 0x7531);
  }
  return out;
}

INLINE Bytes load_crumbs(const u8* p) {
  Bytes out;
  UNROLLED(i, 4) {
    u32 raw = u16_at(p + 2 * i);
    u32 even = pick_bytes(0x03020100, 0, raw & 0x3333), odd = pick_bytes(0x03020100, 0, raw >> 2 & 0x3333);
    out.word[2 * i] = pick_bytes(even, odd, 0x5140), out.word[2 * i + 1] = pick_bytes(even, odd, 0x7362);
  }
  return out;
}

INLINE Bytes spread_bits(u32 bits) {
  Bytes out;
  u32 nibbles[2] = {bits & 0x0f0f0f0f, bits >> 4 & 0x0f0f0f0f};
  UNROLLED(i, 8) out.word[i] = pick_bytes(nibbles[i % 2], 0, 0x4440 + i / 2) * 0x00204081 & 0x01010101;
  return out;
}

INLINE Bytes join(Bytes low, Bytes high, int shift) {
  UNROLLED(i, 8) low.word[i] += high.word[i] << shift;
  return low;
}

INLINE Bytes gather8(const u8* book, const u32* index) {
  Bytes out;
  UNROLLED(i, 4) {
    uint2 entry = ((const uint2*)book)[index[i]];
    out.word[2 * i] = entry.x, out.word[2 * i + 1] = entry.y;
  }
  return out;
}

INLINE Bytes gather4(const u8* book, const u32* index) {
  Bytes out;
  UNROLLED(i, 8) out.word[i] = ((const u32*)book)[index[i]];
  return out;
}

INLINE Bytes negate(Bytes bytes, u32 bits) {
  Bytes minus = spread_bits(bits);
  UNROLLED(i, 8) bytes.word[i] = (bytes.word[i] ^ minus.word[i] * 255) + minus.word[i];
  return bytes;
}
