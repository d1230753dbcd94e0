// ProjectGroups (steps.h): a block-diagonal matrix times the rows of a window. It is bound by reading the weights.
//
// Each group is a product of WIDTH columns, and has GROUP_BLOCKS of the blocks along x. matvec.cuh has the rest.
#include "matvec.cuh"

template <int TYPE, int LANES, int BATCH>
INLINE void project_group(const ProjectGroups& a, int group, int block) {
  Matrix part = a.matrix;
  part.rows /= GROUP_COUNT;
  part.data += (u64)group * part.rows * part.row_bytes;
  auto input = [&](int row, int column) { return quad_at(a.x + row * a.x_pitch + group * WIDTH + column); };
  auto output = [&](int row, int item) {
    return [out = a.out + row * a.matrix.rows + group * part.rows + item](const float* results) { *out = results[0]; };
  };
  MatvecShare share = {
      .matrix = part, .items = part.rows, .rows = a.window->rows, .block = block, .blocks = GROUP_BLOCKS};
  matvec<TYPE, WIDTH, LANES, BATCH>(share, [] { await_inputs(); }, input, output);
}

#define PART(index, type, lanes, batch, first_block, blocks) \
  project_group<type, lanes, batch>(a, blockIdx.x / GROUP_BLOCKS, blockIdx.x % GROUP_BLOCKS);

KERNEL void project_groups(const ProjectGroups& a) { GROUP_PARTS }
