// Writes and reads the records of the KV cache. formulas.h has their layout and the reason for the Hadamard transform.
#pragma once
#include "collectives.cuh"
#include "halves.cuh"

constexpr int KEY_BYTES = kv_record_bytes(KEY_TYPE, HEAD_SIZE);
constexpr int PAIR_BYTES = kv_pair_bytes(KEY_TYPE, VALUE_TYPE, HEAD_SIZE);
constexpr int HEAD_QUADS = HEAD_SIZE / QUAD;
constexpr int HEAD_OCTETS = HEAD_SIZE / OCTET;

// Each round of the Hadamard transform is scaled by 1 / sqrt(2), which makes the transform its own inverse.
constexpr float HADAMARD_SCALE = 0.70710678f;

// Applies the transform of records of this TYPE, if any, to neighbouring values of a head in neighbouring lanes.
template <int TYPE>
INLINE float hadamard_across_lanes(float x) {
#pragma unroll
  for (int mask = 1; mask < kv_hadamard_length(TYPE, HEAD_SIZE); mask *= 2) {
    x = HADAMARD_SCALE * (shuffle_xor_float(x, mask) + (LANE & mask ? -x : x));
  }
  return x;
}

// One warp calls visit(i, value) on a transformed head, one quant group at a time. Lanes past its end get 0.
template <int TYPE, class Visit>
INLINE void each_transformed(const float* head, Visit visit) {
  static_assert(QUANT_GROUP == WARP_SIZE);
  UNROLLED (group, CEIL_DIV(HEAD_SIZE, QUANT_GROUP)) {
    int i = QUANT_GROUP * group + LANE;
    visit(i, hadamard_across_lanes<TYPE>(i < HEAD_SIZE ? head[i] : 0.f));
  }
}

// Returns the warp's value of the largest magnitude. Rotating the sign to the lowest bit makes the bits sort that way.
INLINE float warp_extreme(float x) {
  constexpr int SIGN_BIT = WORD_BITS - 1;
  u32 rotated = warp_max(float_bits(x) << 1 | float_bits(x) >> SIGN_BIT);
  return bits_float(rotated >> 1 | rotated << SIGN_BIT);
}

// One warp stores a key or a value.
template <int TYPE>
INLINE void store_record(u8* record, const float* head) {
  u16* steps = (u16*)(record + kv_code_bytes(TYPE, HEAD_SIZE));
  each_transformed<TYPE>(head, [&](int i, float x) {
    if (TYPE == KV_FP16) {
      if (i < HEAD_SIZE) {
        ((u16*)record)[i] = float_to_half(x);
      }
    } else if (TYPE == KV_INT8) {
      u32 largest = warp_max(magnitude(x));
      if (i < HEAD_SIZE) {
        record[i] = quantise(x, quantiser_gain(largest));
      }
      if (LANE == 0) {
        steps[i / QUANT_GROUP] = float_to_half(quantiser_step(largest));
      }
    } else {
      float extreme = warp_extreme(x);
      u32 code = four_bit_code(x, extreme);
      u32 code_a_quad_on = shuffle_xor(code, QUAD);
      if (i < HEAD_SIZE && i % OCTET < QUAD) {
        record[i / OCTET * QUAD + i % QUAD] = code | code_a_quad_on << 4;
      }
      if (LANE == 0) {
        steps[i / QUANT_GROUP] = float_to_half(extreme / -KV_Q4_BIAS);
      }
    }
  });
}

// Returns one octet of a record, as halves. It is still transformed.
template <int TYPE>
INLINE uint4 kv_octet(const u8* record, int octet) {
  if (TYPE == KV_FP16) {
    return ((const uint4*)record)[octet];
  }
  uint2 codes;
  if (TYPE == KV_INT8) {
    codes = ((const uint2*)record)[octet];
  } else {
    u32 nibbles = ((const u32*)record)[octet];
    codes = {nibbles & LOW_NIBBLES, nibbles >> 4 & LOW_NIBBLES};
  }
  constexpr int BIAS = TYPE == KV_Q4 ? KV_Q4_BIAS : 0;
  uint2 low = bytes_as_halves(codes.x, BIAS);
  uint2 high = bytes_as_halves(codes.y, BIAS);
  int group = octet / (QUANT_GROUP / OCTET);
  u32 step = EACH_HALF * u16_at(record + kv_code_bytes(TYPE, HEAD_SIZE) + group * (int)sizeof(u16));
  return {multiply_halves(low.x, step), multiply_halves(low.y, step), multiply_halves(high.x, step),
          multiply_halves(high.y, step)};
}
