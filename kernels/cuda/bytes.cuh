// The GPU's form of the byte vectors that decode.h is written in. That header says what each operation returns.
//
// One thread holds a whole vector of 32 bytes in eight registers, and works on four bytes with each instruction. The
// sources are quant blocks in shared memory. `align` is a constant wherever these functions are inlined, so only one of
// the ways to load remains.
#pragma once
#include "kernel.cuh"

constexpr int GROUP_WORDS = QUANT_GROUP / sizeof(u32);
constexpr u32 EACH_BYTE = 0x01010101;  // a byte times this is that byte four times
constexpr u32 LOW_NIBBLES = 0x0f0f0f0f;
constexpr u32 ONE_BYTE = 0x4440;  // plus n, makes pick_bytes select byte n and three zeros

struct Bytes {
  u32 word[GROUP_WORDS];
};

// Both need an address that is even.
INLINE u32 u16_at(const u8* p) { return *(const u16*)p; }
INLINE u32 u32_at(const u8* p) { return u16_at(p) | u16_at(p + 2) << 16; }

// Loads COUNT words with the widest loads that an alignment of at least 4 allows.
template <int COUNT>
INLINE void load_aligned_words(u32* out, const u8* p, int align) {
  if (align >= 16 && COUNT >= 4) {
    UNROLLED (i, COUNT / 4) {
      uint4 words = ((const uint4*)p)[i];
      out[4 * i] = words.x;
      out[4 * i + 1] = words.y;
      out[4 * i + 2] = words.z;
      out[4 * i + 3] = words.w;
    }
  } else if (align >= 8) {
    UNROLLED (i, COUNT / 2) {
      uint2 words = ((const uint2*)p)[i];
      out[2 * i] = words.x;
      out[2 * i + 1] = words.y;
    }
  } else {
    UNROLLED (i, COUNT) {
      out[i] = ((const u32*)p)[i];
    }
  }
}

// Loads the COUNT words at p, each shifted right by under 8 bits. A word's top `shift` bits are left undefined.
// If p may be unaligned, this reads up to 4 bytes past the end.
template <int COUNT>
INLINE void load_words(u32* out, const u8* p, int align, u32 shift) {
  if (align >= 4) {
    u32 raw[COUNT];
    load_aligned_words<COUNT>(raw, p, align);
    UNROLLED (i, COUNT) {
      out[i] = raw[i] >> shift;
    }
  } else {
    u32 skew_bytes = (u32)(u64)p % 4;
    u32 raw[COUNT + 1];
    UNROLLED (i, COUNT + 1) {
      raw[i] = ((const u32*)(p - skew_bytes))[i];
    }
    UNROLLED (i, COUNT) {
      out[i] = funnel_right(raw[i], raw[i + 1], 8 * skew_bytes + shift);
    }
  }
}

INLINE Bytes load_fields(const u8* p, int align, u32 shift, u32 mask) {
  Bytes out;
  load_words<GROUP_WORDS>(out.word, p, align, shift);
  UNROLLED (i, GROUP_WORDS) {
    out.word[i] &= mask * EACH_BYTE;
  }
  return out;
}

INLINE Bytes load_nibbles(const u8* p, int align) {
  constexpr int PACKED_WORDS = GROUP_WORDS / 2;
  Bytes out;
  u32 packed[PACKED_WORDS];
  load_words<PACKED_WORDS>(packed, p, align, 0);
  UNROLLED (i, PACKED_WORDS) {
    out.word[i] = packed[i] & LOW_NIBBLES;
    out.word[PACKED_WORDS + i] = (packed[i] >> 4) & LOW_NIBBLES;
  }
  return out;
}

// pick_bytes looks four nibbles up at once, but only among eight bytes. So a nibble's low three bits index both halves
// of the table, and its top bit then chooses between the two results.
INLINE Bytes lookup_nibbles(const u8* p, int align, u64 low, u64 high) {
  constexpr int PACKED_WORDS = GROUP_WORDS / 2;
  constexpr u32 EVEN_BYTES = 0x6420;
  constexpr u32 ODD_BYTES = 0x7531;
  Bytes out;
  u32 packed[PACKED_WORDS];
  load_words<PACKED_WORDS>(packed, p, align, 0);
  UNROLLED (i, PACKED_WORDS) {
    u32 entries = packed[i] & 0x77777777;
    u32 sides = 0x32103210 | ((packed[i] >> 1) & 0x44444444);  // selector n is n, or n + 4 if the top bit is set
    u32 found[2];
    UNROLLED (half, 2) {
      u32 in_low = pick_bytes(low, low >> WORD_BITS, entries >> 16 * half);
      u32 in_high = pick_bytes(high, high >> WORD_BITS, entries >> 16 * half);
      found[half] = pick_bytes(in_low, in_high, sides >> 16 * half);
    }
    out.word[i] = pick_bytes(found[0], found[1], EVEN_BYTES);
    out.word[PACKED_WORDS + i] = pick_bytes(found[0], found[1], ODD_BYTES);
  }
  return out;
}

// A 2-bit field becomes a byte by serving as a selector into the bytes 0, 1, 2, 3.
INLINE Bytes load_crumbs(const u8* p) {
  constexpr u32 COUNTING_BYTES = 0x03020100;
  constexpr u32 INTERLEAVE_LOW = 0x5140;
  constexpr u32 INTERLEAVE_HIGH = 0x7362;
  Bytes out;
  UNROLLED (i, GROUP_WORDS / 2) {
    u32 fields = u16_at(p + 2 * i);
    u32 even = pick_bytes(COUNTING_BYTES, 0, fields & 0x3333);
    u32 odd = pick_bytes(COUNTING_BYTES, 0, (fields >> 2) & 0x3333);
    out.word[2 * i] = pick_bytes(even, odd, INTERLEAVE_LOW);
    out.word[2 * i + 1] = pick_bytes(even, odd, INTERLEAVE_HIGH);
  }
  return out;
}

INLINE Bytes spread_bits(u32 bits) {
  constexpr u32 FAN_OUT = 0x00204081;  // shifts a nibble by 0, 7, 14 and 21 bits, which puts bit n lowest in byte n
  Bytes out;
  u32 nibbles[2] = {bits & LOW_NIBBLES, (bits >> 4) & LOW_NIBBLES};
  UNROLLED (i, GROUP_WORDS) {
    u32 nibble = pick_bytes(nibbles[i % 2], 0, ONE_BYTE + i / 2);
    out.word[i] = (nibble * FAN_OUT) & EACH_BYTE;
  }
  return out;
}

INLINE Bytes join(Bytes low, Bytes high, int shift) {
  UNROLLED (i, GROUP_WORDS) {
    low.word[i] += high.word[i] << shift;
  }
  return low;
}

INLINE Bytes gather8(const u8* book, const u32* index) {
  Bytes out;
  UNROLLED (i, GROUP_WORDS / 2) {
    uint2 entry = ((const uint2*)book)[index[i]];
    out.word[2 * i] = entry.x;
    out.word[2 * i + 1] = entry.y;
  }
  return out;
}

INLINE Bytes gather4(const u8* book, const u32* index) {
  Bytes out;
  UNROLLED (i, GROUP_WORDS) {
    out.word[i] = ((const u32*)book)[index[i]];
  }
  return out;
}

// A byte of signs serves two words. A multiplication lays four copies of it 9 bits apart, so that they do not overlap.
// That puts each of a nibble's bits on top of a byte, in reverse order.
INLINE Bytes negate(Bytes bytes, u32 bits) {
  constexpr u32 FAN_OUT_NIBBLE[2] = {0x80402010, 0x08040201};  // for the low nibble and for the high one
  UNROLLED (i, GROUP_WORDS) {
    u32 signs = pick_bytes(bits, 0, ONE_BYTE + i / 2);
    u32 is_negative = reversed_sign_masks(signs * FAN_OUT_NIBBLE[i % 2]);
    u32 negated = (EACH_BYTE << 8) - bytes.word[i];  // No byte is 0, so each borrows from the 1 above it.
    bytes.word[i] = (bytes.word[i] & ~is_negative) | (negated & is_negative);
  }
  return bytes;
}
