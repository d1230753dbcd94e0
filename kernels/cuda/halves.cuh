// Values in fp16, as prefill keeps its activations and as the tensor cores take them.
//
// A u32 holds a pair of halves, a uint2 a quad and a uint4 an octet.
#pragma once
#include "quads.cuh"
#include "weights.cuh"

constexpr int HALF_BITS = 16;
constexpr u32 EACH_HALF = 0x00010001;  // a half times this is that half twice
constexpr u32 HALF_ONE = 0x3c00;
constexpr float LARGEST_HALF = 65504.f;

INLINE u32 both_halves(float x) { return pack_halves(x, x); }
INLINE u32 add_halves(u32 a, u32 b) { return fma_halves(a, EACH_HALF * HALF_ONE, b); }
INLINE u32 multiply_halves(u32 a, u32 b) { return fma_halves(a, b, 0); }

// Keeps a value from becoming infinite in fp16. A NaN stays a NaN, and so reaches the logits.
INLINE float saturated(float x) {
  if (x > LARGEST_HALF) {
    return LARGEST_HALF;
  }
  return x < -LARGEST_HALF ? -LARGEST_HALF : x;
}

INLINE float4 saturated(float4 v) { return {saturated(v.x), saturated(v.y), saturated(v.z), saturated(v.w)}; }

INLINE float4 load_quad(const u16* p) { return float_weights<F16>((const u8*)p, 0); }
INLINE void store_quad(u16* p, float4 v) { *(uint2*)p = {pack_halves(v.x, v.y), pack_halves(v.z, v.w)}; }

INLINE uint4 pack_octet(const float* x) {
  return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
}

// Returns one pair of some F32, F16 or BF16 values, as halves.
template <int TYPE>
INLINE u32 pair_as_halves(const u32* words, int pair) {
  if (TYPE == F32) {
    return pack_halves(bits_float(words[2 * pair]), bits_float(words[2 * pair + 1]));
  }
  if (TYPE == F16) {
    return words[pair];
  }
  // A BF16 value is the high half of a float.
  return pack_halves(bits_float(words[pair] << HALF_BITS), bits_float(words[pair] >> HALF_BITS << HALF_BITS));
}

// Returns four signed bytes less `bias`, as halves.
//
// It needs no conversion instruction: a byte b below the high byte 0x64 is the half 1024 + b. So each byte is made
// unsigned by adding 128 and put there, and then 1024 + 128 + bias is subtracted.
INLINE uint2 bytes_as_halves(u32 bytes, int bias) {
  constexpr u32 HIGH_BYTES = 0x64 * EACH_BYTE;
  constexpr int MINUS_1152 = 0xe480;  // as a half, whose last bit is worth 1 at this size
  constexpr u32 FIRST_PAIR = 0x4140;
  constexpr u32 SECOND_PAIR = 0x4342;
  u32 raised = bytes ^ (0x80 * EACH_BYTE);
  u32 offset = EACH_HALF * (MINUS_1152 + bias);
  return {add_halves(pick_bytes(raised, HIGH_BYTES, FIRST_PAIR), offset),
          add_halves(pick_bytes(raised, HIGH_BYTES, SECOND_PAIR), offset)};
}
