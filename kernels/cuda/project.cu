// Project (steps.h). PARTS names each matrix's type, lanes, batch and range of blocks, so that matrices that read the
// same input share one launch.
#include "matvec.cuh"

template <int TYPE, int LANES, int BATCH>
INLINE void part(const Project& a, const Matrix& matrix, float* out, int block, int blocks) {
  auto input = [&](int row, int column) {
    return quad_at(a.x + (OUTPUTS_ONLY ? a.window->output[row].row : row) * WIDTH + column);
  };
  auto output = [&](int row, int item, const float* results) {
    float y = a.scale * results[0], sums[STREAMS + 1], *residual = out + row * STREAMS * matrix.rows + item;
    if (!STREAMS) out[row * matrix.rows + item] = y;
    UNROLLED(s, STREAMS) sums[s] = fmaf(a.gates ? a.gates[row * STREAMS + s] : 1.f, y, residual[s * matrix.rows]);
    UNROLLED(s, STREAMS) residual[s * matrix.rows] = sums[s];
  };
  int rows = OUTPUTS_ONLY ? a.window->outputs : a.window->rows * REPEATS;
  int items = COMMON ? COMMON + load_fresh(a.seen) : matrix.rows;
  Share share = {matrix, items, 0, rows, block, blocks, IS_PACKED ? a.packed : 0, COMMON ? a.seen + 1 : 0, COMMON};
  matvec<TYPE, WIDTH, LANES, BATCH>(share, input, output);
}

KERNEL void project(const Project& a) {
#define PART(i, type, lanes, batch, first, blocks) \
  if (blockIdx.x - first < blocks)                 \
    return part<type, lanes, batch>(a, a.matrix[i], a.out[i], blockIdx.x - first, blocks);
  PARTS
}
