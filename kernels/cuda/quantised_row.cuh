// A row of activations quantised to 8 bits, which is the form that products with quantised weights take.
//
// The quantiser is that of exact.h: each quant group of 32 values shares one step. A kernel whose result feeds such a
// product can leave the row in this form in VRAM, so that the product's blocks need not each quantise it again.
#pragma once
#include "bytes.cuh"

// Formats have a scale for each half of a quant group, so sums are kept by half too.
constexpr int HALF_GROUP_QUADS = QUANT_GROUP_QUADS / 2;

// A quant group's quads lie in neighbouring lanes, which this many rounds of shuffles reduce.
constexpr int GROUP_ROUNDS = 3;
static_assert(1 << GROUP_ROUNDS == QUANT_GROUP_QUADS);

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

  // Quantises one quad. Whole warps must call this, with neighbouring quads in neighbouring lanes. A lane whose quad is
  // past the row's end only takes part in the shuffles.
  METHOD void put(u32 quad, float4 v, bool is_in_row) {
    u32 largest = MAX(MAX(magnitude(v.x), magnitude(v.y)), MAX(magnitude(v.z), magnitude(v.w)));
    UNROLLED (round, GROUP_ROUNDS) {
      u32 other = shuffle_xor(largest, 1 << round);
      largest = MAX(largest, other);
    }
    float gain = quantiser_gain(largest);
    u32 word = quantise(v.x, gain) | quantise(v.y, gain) << 8 | quantise(v.z, gain) << 16 | quantise(v.w, gain) << 24;
    i32 code_sum = dot4(word, EACH_BYTE, 0);
    UNROLLED (round, GROUP_ROUNDS - 1) {
      code_sum += shuffle_xor(code_sum, 1 << round);
    }
    if (!is_in_row) {
      return;
    }

    u32 half = quad / HALF_GROUP_QUADS % 2;
    u32 group = quad / QUANT_GROUP_QUADS;
    ((u32*)&codes[half][group])[quad % HALF_GROUP_QUADS] = word;
    if (quad % HALF_GROUP_QUADS == 0) {
      scales[group].code_sum[half] = code_sum;
    }
    if (quad % QUANT_GROUP_QUADS == 0) {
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
    ((QuantisedRow<COLUMNS>*)quantised)[row].put(quad, v, is_in_row);
  }
}
