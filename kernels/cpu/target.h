// What the common headers need from a CPU build.
#pragma once
#include <math.h>
#include <string.h>

#include "base.h"

#define INLINE static inline __attribute__((always_inline))
#define CONSTANT INLINE
#define EXPORT __attribute__((visibility("default")))
#define FOR(i, count) for (int i = 0; i < (count); i++)

INLINE u32 u16_at(const u8* p) {
  u16 value;
  memcpy(&value, p, sizeof value);
  return value;
}

INLINE u32 u32_at(const void* p) {
  u32 value;
  memcpy(&value, p, sizeof value);
  return value;
}

INLINE u32 float_bits(float x) { return u32_at(&x); }

INLINE float bits_float(u32 bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// A row is cut into octets of eight groups of 32 values; the last is padded with zeros. Each instruction set
// has its own order for q (store_octet) and for the halves of the groups (HALF).
typedef struct {
  _Alignas(64) i8 q[8][32];
  i32 sum[16];  // of each half of q
  float d[8];
  float x[256];  // for float weights
} InputOctet;

// Decoded weights: decode.h's Group, with the bias taken off and WEIGHT_OFFSET added.
typedef struct {
  _Alignas(64) i8 q[8][32];
  float d[8], dmin[8];
  i32 scale[16], min[16];
} WeightOctet;
