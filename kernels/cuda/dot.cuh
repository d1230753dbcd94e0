// Dot products of staged weight rows with a few input rows, both in shared memory. This is the inner loop of decode.
//
// LANES threads share a weight row, and each takes every LANES-th quad or quant group. A thread multiplies
// WEIGHT_ROWS weight rows with all INPUT_ROWS input rows at once, so that it decodes each weight once and reads each
// input once. The caller adds the lanes' partial sums. With 8 lanes, added pairwise, that is the order of exact.h.
#pragma once
#include "quads.cuh"
#include "quantised_row.cuh"
#include "weights.cuh"

// Holds INPUT_ROWS input rows in the form that weights of this TYPE take: as floats, or quantised. Both forms have:
//
// fill(input, used_rows)
//   The whole block loads the first rows. input(row, column) returns the quad from that column on. In the
//   quantised form, THREAD_QUADS neighbouring quads share a thread's shuffles and its division.
// dot<LANES, WEIGHT_ROWS>(out, weight_rows, lane, skipped_groups, codebook, used_rows)
//   Sets out[weight row][input row] to this lane's partial sum. Each weight row points at the quant block of its first
//   column, and `skipped_groups` quant groups of that quant block come before the column. The sums of
//   the unused rows are 0.
template <int TYPE, int COLUMNS, int INPUT_ROWS, bool IS_FLOAT = is_float(TYPE)>
struct Inputs;

template <int TYPE, int COLUMNS, int INPUT_ROWS>
struct Inputs<TYPE, COLUMNS, INPUT_ROWS, true> {
  static constexpr int ROW_QUADS = COLUMNS / QUAD;
  static constexpr int ALL_QUADS = INPUT_ROWS * ROW_QUADS;

  float4 rows[INPUT_ROWS][ROW_QUADS];

  template <class Input>
  METHOD void fill(Input input, int used_rows = INPUT_ROWS) {
    u32 quads = used_rows * ROW_QUADS;
    constexpr int PASSES = CEIL_DIV(ALL_QUADS, THREADS);
    // All loads come before the first store, so that their latencies overlap.
    float4 loaded[PASSES];
    UNROLLED (pass, PASSES) {
      u32 at = pass * THREADS + threadIdx.x;
      if (at < quads) {
        loaded[pass] = input(at / ROW_QUADS, at % ROW_QUADS * QUAD);
      }
    }
    UNROLLED (pass, PASSES) {
      u32 at = pass * THREADS + threadIdx.x;
      if (at < quads) {
        rows[at / ROW_QUADS][at % ROW_QUADS] = loaded[pass];
      }
    }
  }

  template <int LANES, int WEIGHT_ROWS>
  METHOD void dot(float (*out)[INPUT_ROWS], const u8* const* weight_rows, u32 lane, int, const u8*,
                  int used_rows = INPUT_ROWS) const {
    float4 sums[WEIGHT_ROWS][INPUT_ROWS] = {};
#pragma unroll 5
    for (int quad = lane; quad < ROW_QUADS; quad += LANES) {
      float4 weights[WEIGHT_ROWS];
      UNROLLED (w, WEIGHT_ROWS) {
        weights[w] = float_weights<TYPE>(weight_rows[w], quad);
      }
      UNROLLED (row, INPUT_ROWS) {
        if (row > 0 && row >= used_rows) {
          break;
        }
        float4 x = rows[row][quad];
        UNROLLED (w, WEIGHT_ROWS) {
          // Written out, because through multiply_add() the compiler loses track of the loop's length.
          float4& sum = sums[w][row];
          sum = {fmaf(weights[w].x, x.x, sum.x), fmaf(weights[w].y, x.y, sum.y), fmaf(weights[w].z, x.z, sum.z),
                 fmaf(weights[w].w, x.w, sum.w)};
        }
      }
    }
    UNROLLED (w, WEIGHT_ROWS) {
      UNROLLED (row, INPUT_ROWS) {
        out[w][row] = pairwise_sum(sums[w][row]);
      }
    }
  }

  // Does what dot() does in a quarter of the registers, by adding a lane's products in one chain. That is not the order
  // of exact.h.
  template <int LANES, int WEIGHT_ROWS>
  METHOD void chained_dots(float (*out)[INPUT_ROWS], const u8* const* weight_rows, u32 lane) const {
    constexpr int QUADS_AT_ONCE = INPUT_ROWS > 4 ? 1 : 5;  // Many rows need the registers.
    UNROLLED (w, WEIGHT_ROWS) {
      UNROLLED (row, INPUT_ROWS) {
        out[w][row] = 0;
      }
    }
#pragma unroll QUADS_AT_ONCE
    for (int quad = lane; quad < ROW_QUADS; quad += LANES) {
      float4 weights[WEIGHT_ROWS];
      UNROLLED (w, WEIGHT_ROWS) {
        weights[w] = float_weights<TYPE>(weight_rows[w], quad);
      }
      UNROLLED (row, INPUT_ROWS) {
        float4 x = rows[row][quad];
        UNROLLED (w, WEIGHT_ROWS) {
          out[w][row] = chained_dot(weights[w], x, out[w][row]);
        }
      }
    }
  }
};

// Returns `sum` plus the dot product of one quant group of weights with one of inputs. The codes are multiplied
// exactly, in integers.
template <int TYPE>
INLINE float add_group_product(float sum, const Group& weights, const uint4* codes, GroupScale scale) {
  i32 total = 0;
  UNROLLED (half, 2) {
    const u32* words = weights.q.word + HALF_GROUP_QUADS * half;
    i32 products = -weights.bias * scale.code_sum[half];
    products = dot4(words[0], codes[half].x, products);
    products = dot4(words[1], codes[half].y, products);
    products = dot4(words[2], codes[half].z, products);
    products = dot4(words[3], codes[half].w, products);
    total += weights.scale[half] * products;
  }
  sum = fmaf(weights.d * scale.step, total, sum);
  if (has_minima(TYPE)) {
    float minima_step = weights.dmin * scale.step;
    i32 minima = weights.min[0] * scale.code_sum[0] + weights.min[1] * scale.code_sum[1];
    sum = fmaf(minima_step, minima, sum);
  }
  return sum;
}

template <int TYPE, int COLUMNS, int INPUT_ROWS>
struct Inputs<TYPE, COLUMNS, INPUT_ROWS, false> {
  static constexpr int ROW_QUADS = COLUMNS / QUAD;
  static constexpr int ALL_QUADS = INPUT_ROWS * ROW_QUADS;
  static constexpr int ROW_GROUPS = COLUMNS / QUANT_GROUP;
  static constexpr int BLOCK_GROUPS = block_weights(TYPE) / QUANT_GROUP;

  QuantisedRow<COLUMNS> rows[INPUT_ROWS];

  template <int THREAD_QUADS = 1, class Input>
  METHOD void fill(Input input, int used_rows = INPUT_ROWS) {
    u32 quads = used_rows * ROW_QUADS;
    constexpr int PASS_QUADS = THREAD_QUADS * THREADS;
    constexpr int PASSES = CEIL_DIV(ALL_QUADS, PASS_QUADS);
    constexpr int MOST_QUADS_IN_FLIGHT = 8;  // Their loads overlap, and each holds four registers.
    constexpr int PASSES_AT_ONCE = MIN(PASSES, MOST_QUADS_IN_FLIGHT / THREAD_QUADS);
#pragma unroll 1
    for (int first_pass = 0; first_pass < PASSES; first_pass += PASSES_AT_ONCE) {
      auto first_quad_of = [&](int i) { return (first_pass + i) * PASS_QUADS + threadIdx.x * THREAD_QUADS; };
      float4 loaded[PASSES_AT_ONCE][THREAD_QUADS] = {};
      UNROLLED (i, PASSES_AT_ONCE) {
        if (u32 at = first_quad_of(i); at < quads) {
          UNROLLED (quad, THREAD_QUADS) {
            loaded[i][quad] = input(at / ROW_QUADS, (at % ROW_QUADS + quad) * QUAD);
          }
        }
      }
      UNROLLED (i, PASSES_AT_ONCE) {
        u32 at = first_quad_of(i);
        bool warp_has_quads = at - LANE * THREAD_QUADS < quads;
        if (warp_has_quads) {
          QuantisedRow<COLUMNS>& row = rows[MIN(at / ROW_QUADS, INPUT_ROWS - 1)];
          row.template put<THREAD_QUADS>(at % ROW_QUADS, loaded[i], at < quads);
        }
      }
    }
  }

  template <int LANES, int WEIGHT_ROWS>
  METHOD void dot(float (*out)[INPUT_ROWS], const u8* const* weight_rows, u32 lane, int skipped_groups,
                  const u8* codebook, int used_rows = INPUT_ROWS) const {
    static_assert(LANES % BLOCK_GROUPS == 0, "a lane must have the same quant group of every quant block it reads");
    constexpr int PASS_BYTES = LANES / BLOCK_GROUPS * block_bytes(TYPE);
    u32 group_in_block = (lane + skipped_groups) % BLOCK_GROUPS;
    u32 block_offset_bytes = (lane + skipped_groups) / BLOCK_GROUPS * block_bytes(TYPE);
    UNROLLED (w, WEIGHT_ROWS) {
      UNROLLED (row, INPUT_ROWS) {
        out[w][row] = 0;
      }
    }
#pragma unroll 2
    for (u32 pass = 0; pass < CEIL_DIV(ROW_GROUPS, LANES); pass++, block_offset_bytes += PASS_BYTES) {
      u32 group = pass * LANES + lane;
      if (ROW_GROUPS % LANES != 0 && group >= ROW_GROUPS) {
        break;
      }
      Group weights[WEIGHT_ROWS];
      UNROLLED (w, WEIGHT_ROWS) {
        weights[w] = decode(TYPE, weight_rows[w] + block_offset_bytes, group_in_block, codebook);
      }
      UNROLLED (row, INPUT_ROWS) {
        if (row > 0 && row >= used_rows) {
          break;
        }
        GroupScale scale = rows[row].scales[group];
        uint4 codes[2] = {rows[row].codes[0][group], rows[row].codes[1][group]};
        UNROLLED (w, WEIGHT_ROWS) {
          out[w][row] = add_group_product<TYPE>(out[w][row], weights[w], codes, scale);
        }
      }
    }
  }
};
