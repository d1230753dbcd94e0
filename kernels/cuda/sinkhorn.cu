// Sinkhorn (steps.h), for a window or a span (rows.cuh). The residual is float[row][SINKHORN_STREAMS][WIDTH].
//
// sum_slices reads the residual once for all sums over it, and mix_streams reads and rewrites it. In a window both
// are bound by latency, and in a pass by memory.
#include "collectives.cuh"
#include "rows.cuh"

constexpr int STREAMS = SINKHORN_STREAMS;
constexpr int SLICES = WIDTH / SINKHORN_SLICE;

// These follow the logits among a slice's sums.
constexpr int RESIDUAL_SQUARES = SINKHORN_LOGITS;
constexpr int X_SQUARES = SINKHORN_LOGITS + 1;

template <class Rows>
INLINE float pre_of(const Sinkhorn& a, const Rows& rows, int row, int stream) {
  return IS_FIRST ? stream == 0 : rows.carried(a.pre, row)[stream];
}

#ifdef BUILD_SUM_SLICES
// A block takes slice blockIdx.x of every stream, in BLOCK_ROWS rows. Each warp covers all of that with an octet in
// each lane. The last warp sums the squares, and each of the others keeps the weights of a few logits in its registers.
template <class Arguments>
KERNEL void sum_slices(const Arguments& arguments) {
  constexpr int WARP_LOGITS = 4;
  constexpr int STREAM_LANES = WARP_SIZE / STREAMS;
  constexpr int LANE_QUADS = SINKHORN_SLICE / QUAD / STREAM_LANES;
  static_assert(WARPS == 1 + (ROUNDS != 0 ? SINKHORN_LOGITS / WARP_LOGITS : 0));
  const Sinkhorn& a = step_of(arguments);
  auto rows = rows_of(arguments);
  int stream = LANE / STREAM_LANES;
  auto column_of = [&](int quad) {
    return stream * WIDTH + blockIdx.x * SINKHORN_SLICE + QUAD * (quad * STREAM_LANES + LANE % STREAM_LANES);
  };
  bool sums_squares = WARP == WARPS - 1;
  float4 weights[WARP_LOGITS][LANE_QUADS] = {};
  if (!sums_squares) {
    UNROLLED (logit, WARP_LOGITS) {
      UNROLLED (quad, LANE_QUADS) {
        weights[logit][quad] = quad_at(a.weights + (WARP * WARP_LOGITS + logit) * STREAMS * WIDTH + column_of(quad));
      }
    }
  }
  int first_row = blockIdx.y * BLOCK_ROWS;
  int end_row = MIN(first_row + BLOCK_ROWS, rows.count());
  rows.await();

  auto load_row = [&](float4* values, int row) {
    UNROLLED (quad, LANE_QUADS) {
      values[quad] = quad_at(rows.residual() + rows.index(row) * STREAMS * WIDTH + column_of(quad));
    }
  };
  auto sum_row = [&](const float4* values, float pre, int row) {
    float* out = a.partial + (rows.index(row) * SLICES + blockIdx.x) * SINKHORN_SUMS;
    float sums[WARP_LOGITS] = {};
    if (sums_squares) {
      auto across_streams = [&](float value) {
        value *= pre;
        value += shuffle_xor_float(value, STREAM_LANES);
        return value + shuffle_xor_float(value, 2 * STREAM_LANES);
      };
      UNROLLED (quad, LANE_QUADS) {
        float4 v = values[quad];
        float4 x = {across_streams(v.x), across_streams(v.y), across_streams(v.z), across_streams(v.w)};
        sums[0] = chained_dot(v, v, sums[0]);
        sums[1] = chained_dot(x, x, sums[1]);
      }
      sums[1] /= STREAMS;  // The lanes of every stream have summed the same x.
    } else {
      UNROLLED (logit, WARP_LOGITS) {
        UNROLLED (quad, LANE_QUADS) {
          sums[logit] = chained_dot(weights[logit][quad], values[quad], sums[logit]);
        }
      }
    }
    spread_sums<WARP_LOGITS, WARP_SIZE>(sums);
    int index = (sums_squares ? RESIDUAL_SQUARES : WARP * WARP_LOGITS) + LANE;
    if (LANE < WARP_LOGITS && index < SINKHORN_SUMS) {
      out[index] = sums[0];
    }
  };

  // The loads of a few rows are in flight together.
  constexpr int ROWS_AT_ONCE = MIN(BLOCK_ROWS, 4);
  for (int row = first_row; row < end_row; row += ROWS_AT_ONCE) {
    float4 values[ROWS_AT_ONCE][LANE_QUADS];
    float pre[ROWS_AT_ONCE];
    UNROLLED (i, ROWS_AT_ONCE) {
      load_row(values[i], MIN(row + i, end_row - 1));
      pre[i] = sums_squares ? pre_of(a, rows, MIN(row + i, end_row - 1), stream) : 0.f;
    }
    UNROLLED (i, ROWS_AT_ONCE) {
      if (row + i < end_row) {
        sum_row(values[i], pre[i], row + i);
      }
    }
  }
}
#endif

#ifdef BUILD_MIX_STREAMS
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
INLINE float total_of_slices(const float* partial) {
  __shared__ float by_warp[WARPS][WARP_SIZE];
  bool has_sum = LANE < SINKHORN_SUMS && (ROUNDS != 0 || LANE >= RESIDUAL_SQUARES);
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

// A thread takes one quad of every stream of row blockIdx.y. Each block finds the row's mixing matrix for itself, while
// its quads are on their way.
template <class Arguments>
KERNEL void mix_streams(const Arguments& arguments) {
  const Sinkhorn& a = step_of(arguments);
  auto rows = rows_of(arguments);
  int row = blockIdx.y;
  int own_column = QUAD * (blockIdx.x * THREADS + threadIdx.x);
  int column = MIN(own_column, WIDTH - QUAD);
  float4 norm = quad_at(a.norm + column);
  int logit_index = MIN(LANE, SINKHORN_LOGITS - 1);
  float base = ROUNDS != 0 ? a.base[logit_index] : 0.f;
  float scale = ROUNDS != 0 ? a.scale[MIN(logit_index / STREAMS, 2)] : 0.f;
  bool has_row = row < rows.count();
  rows.await();
  if (!has_row) {
    return;
  }
  float* residual = rows.residual() + rows.index(row) * STREAMS * WIDTH + column;
  float4 streams[STREAMS];
  float pre[STREAMS];
  UNROLLED (stream, STREAMS) {
    streams[stream] = quad_at(residual + stream * WIDTH);
    pre[stream] = pre_of(a, rows, row, stream);
  }
  float total = total_of_slices(a.partial + rows.index(row) * SLICES * SINKHORN_SUMS);

  float4 x = {};
  UNROLLED (stream, STREAMS) {
    x = multiply_add(pre[stream], streams[stream], x);
  }
  x = times(times(x, inverse_rms(shuffle_float(total, X_SQUARES), WIDTH, a.eps)), norm);
  if (own_column < WIDTH) {
    store_quad((Activation*)a.x + rows.index(row) * WIDTH + column, x);
  }
  if (ROUNDS == 0) {
    return;
  }

  __shared__ float square[STREAMS][STREAMS];
  if (WARP == 0) {
    float factor = inverse_rms(shuffle_float(total, RESIDUAL_SQUARES), STREAMS * WIDTH, a.eps);
    float logit = fmaf(scale, total * factor, base);
    if (blockIdx.x == 0 && LANE < STREAMS) {
      rows.carried(a.next_pre, row)[LANE] = sigmoid(logit) + a.mix_eps;
    } else if (blockIdx.x == 0 && LANE < 2 * STREAMS) {
      a.gates[rows.index(row) * STREAMS + LANE - STREAMS] = 2.f * sigmoid(logit);
    }
    float entry = doubly_stochastic(shuffle_float(logit, 2 * STREAMS + LANE % (STREAMS * STREAMS)), a.mix_eps);
    if (LANE < STREAMS * STREAMS) {
      square[LANE / STREAMS][LANE % STREAMS] = entry;
    }
  }
  __syncthreads();
  UNROLLED (destination, STREAMS) {
    float4 mixed = {};
    UNROLLED (source, STREAMS) {
      mixed = multiply_add(square[source][destination], streams[source], mixed);
    }
    if (own_column < WIDTH) {
      store_quad(residual + destination * WIDTH, mixed);
    }
  }
}
#endif
