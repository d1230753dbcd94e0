// The causal convolution over time of a prefill pass, for DeltaNet and for the n-gram mix.
#pragma once
#include "halves.cuh"

// Sets out[i] to silu of the convolution of four channels at row `row + i * STEP`, for LENGTH values of i.
//
// `x` and `ring` point at the first of the channels, in rows of `width`, and `taps` is [channel][TAP_COUNT]. Row 0 of x
// is at `position`. Rows before it come from the ring, and `last_row` stands in for the rows after it.
template <int TAP_COUNT, int STEP, int LENGTH>
INLINE void convolved_quads(float4* out, const u16* x, const float* ring, const float* taps, int position, int row,
                            int last_row, int ring_rows, int width) {
  constexpr int LOOK_BACK = TAP_COUNT - 1;
  float4 inputs[LOOK_BACK + LENGTH];
  float weights[QUAD * TAP_COUNT];
  int earliest = row - LOOK_BACK * STEP;

  // These loads have no branch between them, so that their latencies overlap.
  UNROLLED (i, LOOK_BACK + LENGTH) {
    inputs[i] = load_quad(x + (u64)MAX(MIN(earliest + i * STEP, last_row), 0) * width);
  }
  UNROLLED (i, TAP_COUNT) {
    float4 loaded = quad_at(taps + QUAD * i);
    weights[QUAD * i] = loaded.x;
    weights[QUAD * i + 1] = loaded.y;
    weights[QUAD * i + 2] = loaded.z;
    weights[QUAD * i + 3] = loaded.w;
  }
  UNROLLED (i, LOOK_BACK) {
    int input_row = earliest + i * STEP;
    if (input_row < 0) {
      int input_position = position + input_row;
      inputs[i] = input_position < 0 ? float4{} : quad_at(ring + input_position % ring_rows * width);
    }
  }

  UNROLLED (i, LENGTH) {
    float4 sum = {};
    UNROLLED (tap, TAP_COUNT) {
      float4 weight = {weights[tap], weights[TAP_COUNT + tap], weights[2 * TAP_COUNT + tap],
                       weights[3 * TAP_COUNT + tap]};
      sum = multiply_add(weight, inputs[i + tap], sum);
    }
    out[i] = quick_silu(sum);
  }
}

// Does the same for one row.
template <int TAP_COUNT, int STEP>
INLINE float4 convolved_quad(const u16* x, const float* ring, const float* taps, int position, int row, int ring_rows,
                             int width) {
  float4 out;
  convolved_quads<TAP_COUNT, STEP, 1>(&out, x, ring, taps, position, row, row, ring_rows, width);
  return out;
}
