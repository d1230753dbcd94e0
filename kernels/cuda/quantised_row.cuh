// A row of activations quantised to 8 bits, which is the form that products with quantised weights take.
//
// The quantiser is that of exact.h: each quant group of 32 values shares one step. A kernel whose result feeds such a
// product can leave the row in this form in VRAM, so that the product's blocks need not each quantise it again.
#pragma once
#include "bytes.cuh"

// Formats have a scale for each half of a quant group, so sums are kept by half too.
constexpr int HALF_GROUP_QUADS = QUANT_GROUP_QUADS / 2;

INLINE u32 quantised_quad(float4 v, float gain) {
  return quantise(v.x, gain) | quantise(v.y, gain) << 8 | quantise(v.z, gain) << 16 | quantise(v.w, gain) << 24;
}

struct alignas(8) GroupScale {
  float step;
  short code_sum[2];  // of each half, for the weights' bias and minima
};

template <int COLUMNS>
struct QuantisedRow {
  static constexpr int GROUPS = CEIL_DIV(COLUMNS, QUANT_GROUP);

  // The halves of a group lie apart, so that lanes that read neighbouring groups use neighbouring banks.
  uint4 codes[2][GROUPS];
  GroupScale scales[GROUPS];

  // Quantises COUNT quads from `first_quad` on, which are at most half of a quant group. Whole warps must call this,
  // with neighbouring quads in neighbouring lanes. A lane that is past the row's end only takes part in the shuffles.
  template <int COUNT>
  METHOD void put(u32 first_quad, const float4* quads, bool is_in_row) {
    static_assert(HALF_GROUP_QUADS % COUNT == 0);
    constexpr int HALF_GROUP_LANES = HALF_GROUP_QUADS / COUNT;
    u32 largest = 0;
    UNROLLED (i, COUNT) {
      float4 v = quads[i];
      largest = MAX(largest, MAX(MAX(magnitude(v.x), magnitude(v.y)), MAX(magnitude(v.z), magnitude(v.w))));
    }
#pragma unroll
    for (int distance = 1; distance < 2 * HALF_GROUP_LANES; distance *= 2) {
      u32 other = shuffle_xor(largest, distance);
      largest = MAX(largest, other);
    }

    float gain = quantiser_gain(largest);
    u32 words[COUNT];
    i32 code_sum = 0;
    UNROLLED (i, COUNT) {
      words[i] = quantised_quad(quads[i], gain);
      code_sum = dot4(words[i], EACH_BYTE, code_sum);
    }
#pragma unroll
    for (int distance = 1; distance < HALF_GROUP_LANES; distance *= 2) {
      code_sum += shuffle_xor(code_sum, distance);
    }
    if (!is_in_row) {
      return;
    }

    u32 half = first_quad / HALF_GROUP_QUADS % 2;
    u32 group = first_quad / QUANT_GROUP_QUADS;
    UNROLLED (i, COUNT) {
      ((u32*)&codes[half][group])[first_quad % HALF_GROUP_QUADS + i] = words[i];
    }
    if (first_quad % HALF_GROUP_QUADS == 0) {
      scales[group].code_sum[half] = code_sum;
    }
    if (first_quad % QUANT_GROUP_QUADS == 0) {
      scales[group].step = quantiser_step(largest);
    }
  }
};

static_assert(sizeof(QuantisedRow<256>) == 256 * 5 / 4, "the launcher counts five bytes for four columns");

// Stores one quad of a kernel's result as floats, and also quantised if `quantised` is not null.
// The rules of QuantisedRow::put apply.
template <int COLUMNS>
INLINE void put_output(float* out, u8* quantised, int row, int quad, float4 v, bool is_in_row) {
  if (is_in_row) {
    ((float4*)out)[row * (COLUMNS / QUAD) + quad] = v;
  }
  if (quantised) {
    ((QuantisedRow<COLUMNS>*)quantised)[row].template put<1>(quad, &v, is_in_row);
  }
}
