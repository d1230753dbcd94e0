// Rotary position embedding (RoPE). strata/program/ops/rope.py makes the tables of frequencies.
//
// A frequency is the part of a whole turn by which one position rotates a pair of channels, in units of 2^-64. Its
// product with a position overflows by exactly the whole turns, so an angle is as precise at position 1,000,000 as at
// position 1. A product of floats would be off by 0.05 radians there.
#pragma once
#include "base.h"

// Returns a pair's angle at a position, in radians from -pi to pi. A negative position rotates the other way.
INLINE float rope_angle(u64 frequency, int position) {
  const float radians_per_unit = 6.28318531f * 0x1p-32f;
  i32 units = (i32)(frequency * (u64)position >> 32);
  return units * radians_per_unit;
}

// Rotates one pair among the first `rotated` values of a head, and multiplies it by `gain`.
INLINE void rotate_pair(float* head, int pair, float angle, float gain, int rotated, int adjacent_pairs) {
  float* first = head + (adjacent_pairs ? 2 * pair : pair);
  float* second = first + (adjacent_pairs ? 1 : rotated / 2);
  float cosine = gain * cosf(angle);
  float sine = gain * sinf(angle);
  float x = *first;
  float y = *second;
  *first = x * cosine - y * sine;
  *second = y * cosine + x * sine;
}
