// Project (steps.h): dense matrices times the rows of a window. It is bound by reading the weights.
//
// Shapes: x is float[row][WIDTH], and out[i] is float[row][rows of matrix i]. With STREAMS, the one output is the
// residual, float[row][STREAMS][rows of the matrix], and the product is added to each stream.
//
// Work: matrices that read the same input share one launch. MATRIX_PARTS gives each a range of the blocks along x, and
// blockIdx.y picks ROWS rows. matvec.cuh has the rest.
#include "draft_vocabulary.cuh"
#include "matvec.cuh"

// Returns a function that adds a result to one column of each of a row's streams, times the stream's gate if any.
INLINE auto adder_to_streams(const Project& a, float* residual, int width, int row) {
  float gates[STREAMS ? STREAMS : 1];
  float before[STREAMS ? STREAMS : 1];
  UNROLLED (stream, STREAMS) {
    gates[stream] = a.gates ? a.gates[row * STREAMS + stream] : 1.f;
    before[stream] = residual[stream * width];
  }
  return [=, scale = a.scale](const float* results) {
    UNROLLED (stream, STREAMS) {
      residual[stream * width] = fmaf(gates[stream], scale * results[0], before[stream]);
    }
  };
}

template <int TYPE, int LANES, int BATCH>
INLINE void project_matrix(const Project& a, const Matrix& matrix, float* out, int block, int blocks) {
  auto input = [&](int row, int column) {
    int window_row = OUTPUTS_ONLY ? a.window->output[row].row : row;
    return quad_at(a.x + window_row * WIDTH + column);
  };
  auto output = [&](int row, int item) {
    if constexpr (STREAMS != 0) {
      return adder_to_streams(a, out + row * STREAMS * matrix.rows + item, matrix.rows, row);
    } else {
      return [&, row, item](const float* results) { out[row * matrix.rows + item] = a.scale * results[0]; };
    }
  };
  int rows = OUTPUTS_ONLY ? a.window->outputs : a.window->rows * REPEATS;
  // The draft layer's head needs only the rows of the draft vocabulary.
  int items = COMMON ? COMMON + load_fresh(a.seen) : matrix.rows;
  MatvecShare share = {
      .matrix = matrix,
      .items = items,
      .rows = rows,
      .block = block,
      .blocks = blocks,
      .quantised = IS_PACKED ? a.packed : nullptr,
      .listed_rows = COMMON ? a.seen + SEEN_LIST_START : nullptr,
      .first_listed = COMMON,
  };
  matvec<TYPE, WIDTH, LANES, BATCH>(share, [] { await_inputs(); }, input, output);
}

// blockIdx.x is unsigned, so one comparison finds whether a block is in a part's range.
#define PART(index, type, lanes, batch, first_block, blocks)                                                \
  if (blockIdx.x - first_block < blocks) {                                                                  \
    project_matrix<type, lanes, batch>(a, a.matrix[index], a.out[index], blockIdx.x - first_block, blocks); \
    return;                                                                                                 \
  }

KERNEL void project(const Project& a) { MATRIX_PARTS }
