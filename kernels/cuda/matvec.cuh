// A dense matrix times up to ROWS rows of the window, which blockIdx.y picks. Bound by reading the weights.
//
// An item is PLANES weight rows, `items` apart. `blocks` blocks share the items; in each, every warp stages and
// computes 32 / LANES items at a time, with no barrier between warps. A result depends on LANES alone, and the
// launcher picks that by type and length, so a row gives the same bits in a window of any size.
#pragma once
#include "dot.cuh"

// Lane t gets the sum of sums[t] over its LANES lanes, in lane_sum's order. The rows share their shuffles.
template <int LANES>
INLINE float row_sum(float* sums) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) UNROLLED(t, CEIL_DIV(ROWS, 2 * mask)) {
      bool odd = mask < ROWS && LANE & mask;
      float a = sums[2 * t % ROWS], b = mask < ROWS ? sums[(2 * t + 1) % ROWS] : a;
      sums[t] = (odd ? b : a) + bits_float(shuffle_xor(float_bits(odd ? a : b), mask));
    }
  return sums[0];
}

// input(row, column) gives four floats, and output(row, item, results) takes an item's PLANES results.
// The product covers COLUMNS columns from first_column on.
template <int TYPE, int COLUMNS, int LANES, int PLANES, class Input, class Output>
INLINE void matvec(const Matrix& matrix, int items, int first_column, int rows, int block, int blocks, Input input,
                   Output output) {
  constexpr int WEIGHTS = block_weights(TYPE), TILE = 32 / LANES;
  constexpr int PITCH = staged_bytes((COLUMNS / WEIGHTS + (COLUMNS % WEIGHTS ? 2 : 0)) * block_bytes(TYPE));
  struct Shared {
    u8 tiles[WARPS][TILE][PLANES][PITCH];
    u8 book[codebook_bytes(TYPE) + 16];
    Inputs<TYPE, COLUMNS, ROWS> inputs;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = *(Shared*)dynamic_shared();

  int first_row = blockIdx.y * ROWS;
  if (first_row >= rows) return await_inputs();
  int skipped = COLUMNS % WEIGHTS ? first_column % WEIGHTS : 0;
  int bytes = CEIL_DIV(skipped + COLUMNS, WEIGHTS) * block_bytes(TYPE);
  const u8* base = matrix.data + first_column / WEIGHTS * block_bytes(TYPE);
  auto source = [&](int item, int plane) {
    return base + (u64)(plane * items + MIN(item, items - 1)) * matrix.row_bytes;
  };
  auto stage_tile = [&](int first) {
    if (first >= items) return;
    UNROLLED(i, TILE) UNROLLED(p, PLANES) stage<32>(shared.tiles[WARP][i][p], source(first + i, p), bytes, LANE);
  };

  int first = (WARP * blocks + block) * TILE;
  stage_tile(first);
  stage<THREADS>(shared.book, matrix.codebook, codebook_bytes(TYPE), threadIdx.x);
  await_inputs();
  shared.inputs.fill([&](int t, int column) { return input(MIN(first_row + t, rows - 1), column); });
  wait_for_copies();
  __syncthreads();

  while (first < items) {
    int item = first + LANE / LANES, t = LANE % LANES;
    const u8* weights[PLANES];
    float own[PLANES], sums[PLANES][ROWS];
    UNROLLED(p, PLANES) weights[p] = staged(shared.tiles[WARP][LANE / LANES][p], source(item, p));
    shared.inputs.template dot<LANES, PLANES>(sums, weights, t, skipped / 32, shared.book);
    UNROLLED(p, PLANES) own[p] = row_sum<LANES>(sums[p]);
    sync_warp();
    stage_tile(first += WARPS * blocks * TILE);
    if (item < items && t < ROWS && first_row + t < rows) output(first_row + t, item, own);
    wait_for_copies();
    sync_warp();
  }
}
