// Mix (steps.h): the hyper-connections that make a layer's input from the residual's streams, in two stages.
// Both are bound by latency: each reads about 6 MB.
//
// Shapes: the residual is float[row][STREAMS][WIDTH]. `down` is [RANK][STREAMS * WIDTH], `inject` is
// [STREAMS][STREAMS * WIDTH], and `up` is [STREAMS * WIDTH][RANK]. The results are x[row][WIDTH] and
// gates[row][STREAMS].
//
// The first stage multiplies each stream by its columns of `down` and `inject`. RMSNorm only scales a stream, so its
// factor is found beside the products, and the second stage applies it when it adds the streams' products up. Between
// the stages, `partial` is float[row][stream][PARTIAL_PITCH], laid out as below. blockIdx.y picks ROWS rows.
#include "matvec.cuh"
#include "signals.cuh"

constexpr int PARTIAL_DOWN = 0;
constexpr int PARTIAL_INJECT = RANK;
constexpr int PARTIAL_RMS_FACTOR = PARTIAL_INJECT + STREAMS;
constexpr int PARTIAL_PITCH = ROUND_UP(PARTIAL_RMS_FACTOR + 1, QUAD);

INLINE Handover handover_of(const Mix& a) {
  return {.counter = a.handovers + blockIdx.y,
          .producers = STREAMS * DOWN_BLOCKS,
          .consumers = UP_BLOCKS,
          .mailbox = a.mailbox};
}

// ---- The first stage ----

template <int TYPE, int LANES, int BATCH>
INLINE void multiply_stream(const Mix& a, int stream, bool is_inject, int block, int blocks) {
  const Matrix& matrix = is_inject ? a.inject : a.down;
  int partial_offset = is_inject ? PARTIAL_INJECT : PARTIAL_DOWN;
  FOR_THREADS (line, WIDTH / CACHE_LINE_FLOATS) {
    prefetch(a.norm + stream * WIDTH + CACHE_LINE_FLOATS * line);
  }
  auto input = [&](int row, int column) {
    float4 residual = quad_at(a.residual + (row * STREAMS + stream) * WIDTH + column);
    float4 norm = quad_at(a.norm + stream * WIDTH + column);
    return times(residual, norm);
  };
  auto output = [&](int row, int item) {
    float* partial = a.partial + (row * STREAMS + stream) * PARTIAL_PITCH + partial_offset + item;
    return [=](const float* results) { *partial = results[0]; };
  };
  MatvecShare share = {
      .matrix = matrix,
      .items = matrix.rows,
      .first_column = stream * WIDTH,
      .rows = a.window->rows,
      .block = block,
      .blocks = blocks,
  };
  matvec<TYPE, WIDTH, LANES, BATCH>(share, [] { await_inputs(); }, input, output);
}

// A warp takes a row.
INLINE void find_rms_factors(const Mix& a, int stream) {
  int end_row = MIN(a.window->rows, (int)(blockIdx.y + 1) * ROWS);
  await_inputs();
  for (int row = blockIdx.y * ROWS + WARP; row < end_row; row += WARPS) {
    float squares = 0;
    UNROLLED (pass, CEIL_DIV(WIDTH, WARP_COLUMNS)) {
      int column = WARP_COLUMNS * pass + QUAD * LANE;
      float4 x = column < WIDTH ? quad_at(a.residual + (row * STREAMS + stream) * WIDTH + column) : float4{};
      squares += pairwise_dot(x, x);
    }
    squares = lane_sum(squares);
    if (LANE == 0) {
      a.partial[(row * STREAMS + stream) * PARTIAL_PITCH + PARTIAL_RMS_FACTOR] = inverse_rms(squares, WIDTH, a.eps);
    }
  }
}

// Part 0 is `down`, and part 1 is `inject`, which the last mixer lacks.
#define PART(index, type, lanes, batch, first_block, blocks)                                 \
  if (block - first_block < blocks) {                                                        \
    multiply_stream<type, lanes, batch>(a, stream, index == 1, block - first_block, blocks); \
    return;                                                                                  \
  }

// Each stream has the blocks of the products, and then one block for the RMS factors.
INLINE void mix_down(const Mix& a, int stream, u32 block) {
  DOWN_PARTS
  find_rms_factors(a, stream);
}
#undef PART

// ---- The second stage ----

INLINE void await_first_stage(const Mix& a) {
  await_inputs();
  handover_of(a).await();
}

// Returns a quad of the first stage's products, normalised and averaged over the streams.
INLINE float4 mean_over_streams(const Mix& a, int row, int column) {
  const float* partial = a.partial + row * STREAMS * PARTIAL_PITCH;
  float4 sum = {};
  UNROLLED (stream, STREAMS) {
    float factor = partial[stream * PARTIAL_PITCH + PARTIAL_RMS_FACTOR] * (1.f / STREAMS);
    sum = multiply_add(factor, quad_at(partial + stream * PARTIAL_PITCH + column), sum);
  }
  return sum;
}

// A thread takes one stream of one row.
INLINE void make_gates(const Mix& a, int first_row, int rows) {
  static_assert(ROWS * STREAMS <= THREADS);
  await_first_stage(a);
  int row = first_row + threadIdx.x / STREAMS;
  int stream = threadIdx.x % STREAMS;
  if (row >= MIN(rows, first_row + ROWS) || !a.inject.rows) {
    return;
  }
  float4 injected = mean_over_streams(a, row, PARTIAL_INJECT + stream / QUAD * QUAD);
  a.gates[row * STREAMS + stream] = 2.f * quick_sigmoid(element_of(injected, stream % QUAD));
}

// An item is one column of x, and its planes are that column's rows of `up` in each stream.
template <int TYPE, int LANES, int PLANES>
INLINE void multiply_up(const Mix& a, int rows, int block, int blocks) {
  static_assert(PLANES == STREAMS && LANES != BY_SLICES);
  auto input = [&](int row, int column) { return quick_silu(mean_over_streams(a, row, PARTIAL_DOWN + column)); };
  auto output = [&](int row, int column) {
    float normed[STREAMS];
    UNROLLED (stream, STREAMS) {
      float weighted = a.residual[(row * STREAMS + stream) * WIDTH + column] * a.norm[stream * WIDTH + column];
      normed[stream] = weighted * a.partial[(row * STREAMS + stream) * PARTIAL_PITCH + PARTIAL_RMS_FACTOR];
    }
    return [=, x = a.x + row * WIDTH + column](const float* logits) {
      float sum = 0;
      UNROLLED (stream, STREAMS) {
        sum = fmaf(normed[stream], quick_sigmoid(logits[stream]), sum);
      }
      *x = sum * (1.f / STREAMS);
    };
  };
  MatvecShare share = {.matrix = a.up, .items = WIDTH, .rows = rows, .block = block, .blocks = blocks};
  matvec<TYPE, RANK, LANES, PLANES>(share, [&] { await_first_stage(a); }, input, output);
}

#define PART(index, type, lanes, batch, first_block, blocks) multiply_up<type, lanes, batch>(a, rows, block, blocks);

// The blocks of the product come first, and then one block for the gates.
INLINE void mix_up(const Mix& a, int block) {
  int rows = a.window->rows;
  if (block == UP_BLOCKS - 1) {
    make_gates(a, blockIdx.y * ROWS, rows);
    return;
  }
  UP_PARTS
}

KERNEL void mix(const Mix& a) {
  if (blockIdx.x < STREAMS * DOWN_BLOCKS) {
    mix_down(a, blockIdx.x / DOWN_BLOCKS, blockIdx.x % DOWN_BLOCKS);
    handover_of(a).arrive();
  } else {
    mix_up(a, blockIdx.x - STREAMS * DOWN_BLOCKS);
  }
}
