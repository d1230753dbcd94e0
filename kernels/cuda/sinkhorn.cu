// Sinkhorn (steps.h), for a window or a span (rows.cuh). The residual is float[row][SINKHORN_STREAMS][WIDTH].
//
// sum_slices reads the residual once, for x and for all sums over it, and finish_mixer does the rest. In a window both
// are bound by latency, and in a pass by memory.
#include "collectives.cuh"
#include "rows.cuh"

constexpr int STREAMS = SINKHORN_STREAMS;
constexpr int SLICES = WIDTH / SINKHORN_SLICE;

// These follow the logits among a slice's sums.
constexpr int RESIDUAL_SQUARES = SINKHORN_LOGITS;
constexpr int X_SQUARES = SINKHORN_LOGITS + 1;

#ifdef BUILD_SUM_SLICES
constexpr int SLICE_QUADS = SINKHORN_SLICE / QUAD;  // of one stream
constexpr int ROW_QUADS = STREAMS * SLICE_QUADS;
constexpr int LANE_QUADS = ROW_QUADS / WARP_SIZE;
constexpr int WARP_LOGITS = 4;
constexpr int ROWS_AT_ONCE = 4;  // whose sums share their shuffles
static_assert(WARPS == 1 + (ROUNDS != 0 ? SINKHORN_LOGITS / WARP_LOGITS : 0) && BLOCK_ROWS % ROWS_AT_ONCE == 0);

using StagedRows = float4[BLOCK_ROWS][ROW_QUADS];  // the block's slice of one stream after another
using LogitWeights = float4[WARP_LOGITS][LANE_QUADS];

// Returns where a quad of a staged row lies in a row of the residual, and in a row of the weights.
INLINE int column_of(int quad) {
  return quad / SLICE_QUADS * WIDTH + blockIdx.x * SINKHORN_SLICE + QUAD * (quad % SLICE_QUADS);
}

INLINE float* sums_of(const Sinkhorn& a, u64 index) {
  return a.partial + (index * SLICES + blockIdx.x) * SINKHORN_SUMS;
}

// The warp sums its logits for `count` staged rows, of which the first has this index.
INLINE void sum_logits(const Sinkhorn& a, const StagedRows& staged_rows, int count, u64 index,
                       const LogitWeights& weights) {
#pragma unroll 1
  for (int first = 0; first < count; first += ROWS_AT_ONCE) {
    float sums[ROWS_AT_ONCE][WARP_LOGITS] = {};
    UNROLLED (i, ROWS_AT_ONCE) {
      UNROLLED (quad, LANE_QUADS) {
        float4 values = staged_rows[MIN(first + i, count - 1)][quad * WARP_SIZE + LANE];
        UNROLLED (logit, WARP_LOGITS) {
          sums[i][logit] = chained_dot(weights[logit][quad], values, sums[i][logit]);
        }
      }
    }
    spread_sums<ROWS_AT_ONCE * WARP_LOGITS, WARP_SIZE>((float*)sums);
    int row = first + LANE / WARP_LOGITS;
    if (row < MIN(first + ROWS_AT_ONCE, count)) {
      sums_of(a, index + row)[WARP * WARP_LOGITS + LANE % WARP_LOGITS] = sums[0][0];
    }
  }
}

// The warp makes x before its norm, and sums its squares and the residual's. pre[row] weights that row's streams.
INLINE void sum_streams(const Sinkhorn& a, const StagedRows& staged_rows, int count, u64 index, const float4* pre) {
  int quad = LANE % SLICE_QUADS;
#pragma unroll 2
  for (int first = 0; first < count; first += WARP_SIZE / SLICE_QUADS) {
    int row = MIN(first + (int)LANE / SLICE_QUADS, count - 1);
    float4 x = {};
    float squares[2] = {};  // as in a slice's sums
    UNROLLED (stream, STREAMS) {
      float4 values = staged_rows[row][stream * SLICE_QUADS + quad];
      x = multiply_add(element_of(pre[row], stream), values, x);
      squares[0] = chained_dot(values, values, squares[0]);
    }
    squares[1] = pairwise_dot(x, x);
    store_quad(a.raw_x + (index + row) * WIDTH + column_of(quad), x);
    spread_sums<2, SLICE_QUADS>(squares);
    if (quad < 2) {
      sums_of(a, index + row)[RESIDUAL_SQUARES + quad] = squares[0];
    }
  }
}

// A block stages slice blockIdx.x of every stream, in BLOCK_ROWS rows. Its last warp makes x, and each of the others
// keeps the weights of a few logits in its registers.
template <class Arguments>
KERNEL void sum_slices(const Arguments& arguments) {
  __shared__ StagedRows staged_rows;
  __shared__ float4 pre[BLOCK_ROWS];
  const Sinkhorn& a = step_of(arguments);
  auto rows = rows_of(arguments);
  bool has_logits = WARP < WARPS - 1;
  LogitWeights weights = {};
  if (has_logits) {
    UNROLLED (logit, WARP_LOGITS) {
      const float* of_logit = a.weights + (WARP * WARP_LOGITS + logit) * STREAMS * WIDTH;
      UNROLLED (quad, LANE_QUADS) {
        weights[logit][quad] = quad_at(of_logit + column_of(quad * WARP_SIZE + LANE));
      }
    }
  }
  int first_row = blockIdx.y * BLOCK_ROWS;
  int count = MIN(BLOCK_ROWS, rows.count() - first_row);
  rows.await();
  if (count <= 0) {
    return;
  }

  u64 index = rows.index(first_row);
#pragma unroll 5
  FOR_THREADS (i, count * ROW_QUADS) {
    const float* source = rows.residual() + (index + i / ROW_QUADS) * STREAMS * WIDTH + column_of(i % ROW_QUADS);
    copy_async((u8*)&staged_rows[i / ROW_QUADS][i % ROW_QUADS], (const u8*)source);
  }
  FOR_THREADS (row, count) {
    pre[row] = IS_FIRST ? float4{1.f, 0.f, 0.f, 0.f} : quad_at(rows.carried(a.pre, first_row + row));
  }
  wait_for_copies();
  __syncthreads();
  if (has_logits) {
    sum_logits(a, staged_rows, count, index, weights);
  } else {
    sum_streams(a, staged_rows, count, index, pre);
  }
}
#endif

#ifdef BUILD_FINISH_MIXER
// Lane STREAMS * s + d gives the logit from stream s to stream d, and gets that entry of the mixing matrix. The warp's
// second half repeats its first.
INLINE float doubly_stochastic(float logit, float eps) {
  auto sum_over = [](float x, int stride) {
    x += shuffle_xor_float(x, stride);
    return x + shuffle_xor_float(x, 2 * stride);
  };
  constexpr int DESTINATIONS = 1;
  constexpr int SOURCES = STREAMS;
  float top = fmaxf(logit, shuffle_xor_float(logit, 1));
  top = fmaxf(top, shuffle_xor_float(top, 2));
  float entry = quick_exp(logit - top);
  entry = quick_divide(entry, sum_over(entry, DESTINATIONS)) + eps;
  entry = quick_divide(entry, sum_over(entry, SOURCES) + eps);
#pragma unroll 1
  for (int round = 1; round < ROUNDS; round++) {
    entry = quick_divide(entry, sum_over(entry, DESTINATIONS) + eps);
    entry = quick_divide(entry, sum_over(entry, SOURCES) + eps);
  }
  return entry;
}

// The whole block adds up a row's slices. Lane n of every warp gets the n-th total.
INLINE float total_of_slices(const float* partial, bool needs_logits) {
  __shared__ float by_warp[WARPS][WARP_SIZE];
  bool has_sum = LANE < SINKHORN_SUMS && (needs_logits || LANE >= RESIDUAL_SQUARES);
  float total = 0;
  UNROLLED (i, CEIL_DIV(SLICES, WARPS)) {
    int slice = i * WARPS + WARP;
    total += has_sum && slice < SLICES ? partial[slice * SINKHORN_SUMS + LANE] : 0.f;
  }
  by_warp[WARP][LANE] = total;
  __syncthreads();
  total = 0;
  UNROLLED (warp, WARPS) {
    total += by_warp[warp][LANE];
  }
  return total;
}

// One warp finds a row's mixing matrix, and the row's first block also its gates and the next mixer's `pre`. Lane n
// gives the n-th logit.
template <class Rows>
INLINE void finish_logits(const Sinkhorn& a, const Rows& rows, float logit, float* mixing) {
  if (blockIdx.x == 0 && LANE < STREAMS) {
    rows.carried(a.pre, blockIdx.y)[LANE] = sigmoid(logit) + a.mix_eps;
  } else if (blockIdx.x == 0 && LANE < 2 * STREAMS) {
    a.gates[rows.index(blockIdx.y) * STREAMS + LANE - STREAMS] = 2.f * sigmoid(logit);
  }
  float entry = doubly_stochastic(shuffle_float(logit, 2 * STREAMS + LANE % (STREAMS * STREAMS)), a.mix_eps);
  if (LANE < STREAMS * STREAMS) {
    mixing[LANE] = entry;
  }
}

// A thread takes one quad of row blockIdx.y. In a window it also mixes that quad of the streams, and each block finds
// the matrix for itself while its quads are on their way.
template <class Arguments>
KERNEL void finish_mixer(const Arguments& arguments) {
  constexpr bool MIXES_STREAMS = !IS_PREFILL && ROUNDS != 0;
  const Sinkhorn& a = step_of(arguments);
  auto rows = rows_of(arguments);
  int own_column = QUAD * (blockIdx.x * THREADS + threadIdx.x);
  int column = MIN(own_column, WIDTH - QUAD);
  float4 norm = quad_at(a.norm + column);
  int logit_index = MIN(LANE, SINKHORN_LOGITS - 1);
  float base = ROUNDS != 0 ? a.base[logit_index] : 0.f;
  float scale = ROUNDS != 0 ? a.scale[MIN(logit_index / STREAMS, 2)] : 0.f;
  bool has_row = blockIdx.y < rows.count();
  rows.await();
  if (!has_row) {
    return;
  }
  u64 index = rows.index(blockIdx.y);
  float* residual = rows.residual() + index * STREAMS * WIDTH + column;
  float4 streams[STREAMS];
  if (MIXES_STREAMS) {
    UNROLLED (stream, STREAMS) {
      streams[stream] = quad_at(residual + stream * WIDTH);
    }
  }
  float4 x = quad_at(a.raw_x + index * WIDTH + column);
  bool needs_logits = MIXES_STREAMS || (ROUNDS != 0 && blockIdx.x == 0);
  float total = total_of_slices(a.partial + index * SLICES * SINKHORN_SUMS, needs_logits);
  x = times(times(x, inverse_rms(shuffle_float(total, X_SQUARES), WIDTH, a.eps)), norm);
  if (own_column < WIDTH) {
    store_quad((Activation*)a.x + index * WIDTH + column, x);
  }

  __shared__ float mixing[STREAMS * STREAMS];
  if (needs_logits && WARP == 0) {
    float factor = inverse_rms(shuffle_float(total, RESIDUAL_SQUARES), STREAMS * WIDTH, a.eps);
    float* out = IS_PREFILL ? a.mixing + index * STREAMS * STREAMS : mixing;
    finish_logits(a, rows, fmaf(scale, total * factor, base), out);
  }
  if (MIXES_STREAMS) {
    __syncthreads();
    mix_quads<STREAMS>(streams, mixing);
    UNROLLED (stream, STREAMS) {
      if (own_column < WIDTH) {
        store_quad(residual + stream * WIDTH, streams[stream]);
      }
    }
  }
}
#endif
