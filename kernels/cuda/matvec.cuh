// A dense matrix times up to ROWS rows of the window, which blockIdx.y picks. Bound by reading the weights.
//
// The order of a result's sums depends on LANES alone, and the launcher picks that by type and length, so a row gives
// the same bits in a window of any size.
#pragma once
#include "dot.cuh"

// What a block is to multiply: the columns from first_column on, with the first `rows` rows of the window.
struct Share {
  const Matrix& matrix;
  int items, first_column, rows, block, blocks;
  const u8* packed;   // the inputs as dot.cuh's Inputs, if the kernel before has made those
  const i32* listed;  // if not null, item n from `unlisted` on is row listed[n - unlisted] of the matrix
  int unlisted;
};

// An item is PLANES weight rows, `items` apart. Every warp stages and computes 32 / LANES items at a time, with no
// barrier between warps.
// input(row, column) gives four floats, and output(row, matrix row, results) takes an item's PLANES results.
template <int TYPE, int COLUMNS, int LANES, int PLANES, class Input, class Output>
INLINE void multiply_rows(Share share, Input input, Output output) {
  const Matrix& matrix = share.matrix;
  int items = share.items, first_column = share.first_column, rows = share.rows, blocks = share.blocks;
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
  auto row_of = [&](int item) {
    item = MIN(item, items - 1);
    return share.listed && item >= share.unlisted ? load_fresh(share.listed + item - share.unlisted) : item;
  };
  auto source = [&](int row, int plane) { return base + (u64)(plane * items + row) * matrix.row_bytes; };
  auto stage_tile = [&](int first) {
    if (first >= items) return;
    UNROLLED(i, TILE)
    UNROLLED(p, PLANES) stage<32>(shared.tiles[WARP][i][p], source(row_of(first + i), p), bytes, LANE);
  };

  int first = (WARP * blocks + share.block) * TILE;
  stage_tile(first);
  stage<THREADS>(shared.book, matrix.codebook, codebook_bytes(TYPE), threadIdx.x);
  await_inputs();
  if (is_float(TYPE) || !share.packed) {
    shared.inputs.fill([&](int t, int column) { return input(MIN(first_row + t, rows - 1), column); });
  } else {
    constexpr int ROW_BYTES = sizeof shared.inputs / ROWS;
    stage<THREADS>((u8*)&shared.inputs, share.packed + first_row * ROW_BYTES, sizeof shared.inputs, threadIdx.x);
  }
  wait_for_copies();
  __syncthreads();

  while (first < items) {
    int item = first + LANE / LANES, row = row_of(item), t = LANE % LANES;
    const u8* weights[PLANES];
    float own[PLANES], sums[PLANES][ROWS];
    UNROLLED(p, PLANES) weights[p] = staged(shared.tiles[WARP][LANE / LANES][p], source(row, p));
    shared.inputs.template dot<LANES, PLANES>(sums, weights, t, skipped / 32, shared.book);
    UNROLLED(p, PLANES) spread_sums<ROWS, LANES>(sums[p]), own[p] = sums[p][0];
    sync_warp();
    stage_tile(first += WARPS * blocks * TILE);
    if (item < items && t < ROWS && first_row + t < rows) output(first_row + t, row, own);
    wait_for_copies();
    sync_warp();
  }
}

// For a few long rows of floats, where reading the inputs from shared memory would take longest. A warp takes 256
// columns of BATCH rows at a time, and holds its inputs in registers.
template <int TYPE, int COLUMNS, int BATCH, class Input, class Output>
INLINE void multiply_slices(Share share, Input input, Output output) {
  constexpr int SLICES = CEIL_DIV(COLUMNS, 256), SIZE = block_bytes(TYPE);
  struct Shared {
    u8 tiles[SLICES][BATCH][staged_bytes(256 * SIZE)];
    float sums[SLICES][ROUND_UP(BATCH * ROWS, 32)];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = *(Shared*)dynamic_shared();

  int first_row = blockIdx.y * ROWS;
  for (int first = share.block * BATCH; first < share.items && first_row < share.rows; first += share.blocks * BATCH) {
    auto source = [&](int p, int slice) {
      const u8* row = share.matrix.data + (u64)MIN(first + p, share.items - 1) * share.matrix.row_bytes;
      return row + (share.first_column + 256 * slice) * SIZE;
    };
    for (int slice = WARP; slice < SLICES; slice += WARPS) {
      int bytes = MIN(256, COLUMNS - 256 * slice) * SIZE;
      UNROLLED(p, BATCH) stage<32>(shared.tiles[slice][p], source(p, slice), bytes, LANE);
    }
    await_inputs();
    for (int slice = WARP; slice < SLICES; slice += WARPS) {
      float4 x[2][ROWS];
      float sums[BATCH];
      auto is_inside = [&](int i) { return COLUMNS % 256 == 0 || 256 * slice + 128 * i + 4 * LANE < COLUMNS; };
      UNROLLED(i, 2) if (is_inside(i)) {
        UNROLLED(t, ROWS) x[i][t] = input(MIN(first_row + t, share.rows - 1), 256 * slice + 128 * i + 4 * LANE);
      }
      wait_for_copies();
      sync_warp();
      UNROLLED(p, BATCH) {
        float own[ROWS] = {};
        UNROLLED(i, 2) if (is_inside(i)) {
          float4 w = float_weights<TYPE>(staged(shared.tiles[slice][p], source(p, slice)), 32 * i + LANE);
          UNROLLED(t, ROWS)
          own[t] = fmaf(w.w, x[i][t].w, fmaf(w.z, x[i][t].z, fmaf(w.y, x[i][t].y, fmaf(w.x, x[i][t].x, own[t]))));
        }
        spread_sums<ROWS, ROWS>(own), sums[p] = own[0];
      }
      spread_sums<BATCH, 32, ROWS>(sums);
      UNROLLED(i, CEIL_DIV(BATCH * ROWS, 32)) shared.sums[slice][32 * i + LANE] = sums[i];
    }
    __syncthreads();
    FOR_THREADS(i, BATCH * ROWS) {
      float sum = 0;
      UNROLLED(slice, SLICES) sum += shared.sums[slice][i];
      if (first + i / ROWS < share.items && first_row + i % ROWS < share.rows)
        output(first_row + i % ROWS, first + i / ROWS, &sum);
    }
    __syncthreads();
  }
  await_inputs();
}

// With LANES of 0, by slices.
template <int TYPE, int COLUMNS, int LANES, int BATCH, class Input, class Output>
INLINE void matvec(Share share, Input input, Output output) {
  if constexpr (LANES)
    multiply_rows<TYPE, COLUMNS, LANES, BATCH>(share, input, output);
  else
    multiply_slices<TYPE, COLUMNS, BATCH>(share, input, output);
}
