// Project (steps.h): dense matrices times the rows of a window. It is bound by reading the weights.
//
// Shapes: x is float[row][WIDTH], and out[i] is float[row][rows of matrix i]. With STREAMS, the one output is the
// residual, float[row][STREAMS][rows of the matrix], and the product is added to each stream.
//
// Work: matrices that read the same input share one launch. PARTS gives each a range of the blocks along x, and
// blockIdx.y picks ROWS rows. matvec.cuh has the rest.
#include "draft_vocabulary.cuh"
#include "matvec.cuh"

// Adds y to one column of each of a row's streams, times the stream's gate if there are gates.
INLINE void add_to_streams(const Project& a, float* residual, int width, int row, float y) {
  float sums[MAX(STREAMS, 1)];
  UNROLLED (stream, STREAMS) {
    float gate = a.gates ? a.gates[row * STREAMS + stream] : 1.f;
    sums[stream] = fmaf(gate, y, residual[stream * width]);
  }
  UNROLLED (stream, STREAMS) {
    residual[stream * width] = sums[stream];
  }
}

template <int TYPE, int LANES, int BATCH>
INLINE void project_matrix(const Project& a, const Matrix& matrix, float* out, int block, int blocks) {
  auto input = [&](int row, int column) {
    int window_row = OUTPUTS_ONLY ? a.window->output[row].row : row;
    return quad_at(a.x + window_row * WIDTH + column);
  };
  auto output = [&](int row, int item, const float* results) {
    float y = a.scale * results[0];
    if (STREAMS) {
      add_to_streams(a, out + row * STREAMS * matrix.rows + item, matrix.rows, row, y);
    } else {
      out[row * matrix.rows + item] = y;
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
  matvec<TYPE, WIDTH, LANES, BATCH>(share, input, output);
}

// blockIdx.x is unsigned, so one comparison finds whether a block is in a part's range.
#define PART(index, type, lanes, batch, first_block, blocks)                                                \
  if (blockIdx.x - first_block < blocks) {                                                                  \
    project_matrix<type, lanes, batch>(a, a.matrix[index], a.out[index], blockIdx.x - first_block, blocks); \
    return;                                                                                                 \
  }

KERNEL void project(const Project& a) { PARTS }
