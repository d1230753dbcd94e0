// Product (prompt.h): a matrix of DEPTH columns times many rows of inputs, on the tensor cores. Those bound its speed,
// unless an expert has few rows.
//
// Work: a block takes TILE input rows (blockIdx.y) and one of SPLITS equal parts of the columns (blockIdx.z). Each warp
// has 32 weight rows of its own, which it decodes a chunk of columns at a time (product_weights.cuh). The warps share
// the inputs. Those are staged in slabs, of which a chunk has one or two, and which take turns with STAGES buffers.
//
// The header for the arithmetic defines the slabs, WarpScratch, DecodedSet and multiply_slab.
#if IN_INT8
#include "product_int8.cuh"
#else
#include "product_fp16.cuh"
#endif

constexpr bool IS_EXPERTS = USED != 0;
constexpr bool GATHERS_INPUTS = IS_EXPERTS && GATED;  // then the inputs are by row, and the tile lists picks

struct Shared {
  Slab inputs[STAGES];
  WeightSet<TYPE_A> a[WARPS];
  WeightSet<TYPE_B> b[WARPS];
  u8 codebook_a[codebook_room(TYPE_A)];
  u8 codebook_b[TYPE_A == TYPE_B ? WIDE_BYTES : codebook_room(TYPE_B)];
  int input_row[TILE];
  int output_row[TILE];
  WarpScratch scratch[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");

// The block starts to copy a slab of its `count` input rows. Unless it gathers them, x starts at the block's first row.
INLINE void stage_inputs(Shared& shared, const u8* x, int count, u32 slab) {
  constexpr int ROWS_AT_ONCE = THREADS / SLAB_PIECES;
  int first_row = threadIdx.x / SLAB_PIECES;
  int end_row = slab < SLABS && first_row < ROWS_AT_ONCE ? count : 0;
  UNROLLED (pass, CEIL_DIV(TILE, ROWS_AT_ONCE)) {
    int row = pass * ROWS_AT_ONCE + first_row;
    if (row < end_row) {
      u32 input_row = GATHERS_INPUTS ? shared.input_row[row] : row;
      stage_piece(shared.inputs[slab % STAGES], row, threadIdx.x % SLAB_PIECES, x + input_row * INPUT_ROW_BYTES, slab);
    }
  }
}

// Stores a lane's results of one output row, from matrix row `first` on. With GATED, `sums` is two gates and two ups.
INLINE void store_results(u8* out, int rows, int output_row, int first, float4 sums) {
  u64 at = ((u64)output_row * SPLITS + blockIdx.z) * rows + first;
  if (first >= rows) {
    return;
  }
  if (GATED) {
    sums = {quick_silu(sums.x) * sums.z, quick_silu(sums.y) * sums.w, 0, 0};
  }
  if (!FLOAT_OUT) {
    sums = saturated(sums);
  }
  if (FLOAT_OUT && rows % QUAD != 0) {
    float values[QUAD] = {sums.x, sums.y, sums.z, sums.w};
    UNROLLED (i, QUAD) {
      if (first + i < rows) {
        ((float*)out)[at + i] = values[i];
      }
    }
  } else if (FLOAT_OUT) {
    *(float4*)((float*)out + at) = sums;
  } else if (GATED) {
    *(u32*)((u16*)out + at) = pack_halves(sums.x, sums.y);
  } else {
    store_quad((u16*)out + at, sums);
  }
}

KERNEL void product(const Product& a) {
  Shared& shared = *(Shared*)dynamic_shared();

  // 1. The block finds its matrices and its `count` input rows, from `start` on.
  const u8* matrix_a = a.matrix.data;
  const u8* matrix_b = GATED ? a.up.data : matrix_a;
  int start = blockIdx.y * TILE;
  int count = MIN(TILE, a.span.count * REPEATS - start);
  if (IS_EXPERTS) {
    if (blockIdx.y >= a.tiles[0].count) {
      return;
    }
    Tile tile = a.tiles[1 + blockIdx.y];
    u32 place = a.places[tile.expert];
    if (place < AT_VRAM) {
      return;
    }
    matrix_a = a.arena + (u64)(place - AT_VRAM) * SLOT_UNIT + a.slot_offset;
    matrix_b = GATED ? matrix_a + a.matrix.rows * a.matrix.row_bytes : matrix_a;
    start = tile.first;
    count = tile.count;
  }
  constexpr int WARP_RESULTS = MMA_HALF_ROWS * LANE_RESULTS;
  int first_matrix_row = (blockIdx.x * WARPS + WARP) * WARP_RESULTS;
  int matrix_rows = a.matrix.rows;
  bool has_second_matrix = IS_PAIR && first_matrix_row >= matrix_rows;  // Its warps follow the first one's.
  if (has_second_matrix) {
    first_matrix_row -= ROUND_UP(matrix_rows, WARP_RESULTS);
    matrix_rows = a.up.rows;
    matrix_a = a.up.data;
    matrix_b = a.up.data;
  }
  auto source_a = WeightSet<TYPE_A>::source(matrix_a, first_matrix_row, matrix_rows);
  auto source_b = WeightSet<TYPE_B>::source(matrix_b, first_matrix_row + (GATED ? 0 : 2), matrix_rows);
  const u8* inputs =
      a.x + (GATHERS_INPUTS ? 0 : (u64)start * INPUT_ROW_BYTES) + blockIdx.z * (INPUT_ROW_BYTES / SPLITS);
  const u8* codebook_b = TYPE_A == TYPE_B ? shared.codebook_a : shared.codebook_b;

  // 2. It stages the codebooks, the first chunk of weights and the first slabs.
  shared.a[WARP].stage(source_a, 0);
  shared.b[WARP].stage(source_b, 0);
  stage_by_block(shared.codebook_a, a.matrix.codebook, codebook_bytes(TYPE_A));
  if (TYPE_A != TYPE_B) {
    stage_by_block(shared.codebook_b, a.up.codebook, codebook_bytes(TYPE_B));
  }
  WarpScratch& scratch = shared.scratch[WARP];
  scratch.prepare();
  FOR_THREADS (row, count) {
    int pick = IS_EXPERTS ? a.order[start + row] : start + row;
    shared.input_row[row] = pick / MAX(USED, 1);
    shared.output_row[row] = GATED ? start + row : pick;
  }
  if (GATHERS_INPUTS) {
    __syncthreads();
  }
  UNROLLED (slab, STAGES - 1) {
    stage_inputs(shared, inputs, count, slab);
  }
  wait_for_copies();
  __syncthreads();

  // 3. It multiplies each slab while it stages a later one. The copies are batched in the order in which they are
  // needed: a slab, the next chunk's weights, and then any second slab.
  TileSums sums = {};
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    wait_for_batches<CHUNK_SLABS - 1>();
    sync_warp();
    DecodedSet<TYPE_A> set_a(shared.a[WARP], source_a, chunk, shared.codebook_a, scratch);
    DecodedSet<TYPE_B> set_b(shared.b[WARP], source_b, chunk, codebook_b, scratch);

    UNROLLED (part, CHUNK_SLABS) {
      u32 slab = CHUNK_SLABS * chunk + part;
      if (SLABS % CHUNK_SLABS != 0 && slab == SLABS) {
        break;
      }
      // The barrier comes after the decoding, so that one warp's decoding can overlap another's products.
      if (part == 0) {
        wait_for_batches<STAGES - 2>();
      } else {
        wait_for_batches<STAGES - 1>();
      }
      __syncthreads();
      stage_inputs(shared, inputs, count, slab + STAGES - 1);
      close_batch();

      // A wide dense product nearly always has full tiles, so it does without the branch.
      auto has_rows_from = [&](int row) {
        return IS_EXPERTS || IS_NARROW ? row < count && first_matrix_row < matrix_rows : true;
      };
      // If all copies started at once, the warp would wait until they had gone out.
      auto stage_weights = [&] {
        if (part == 0) {
          shared.a[WARP].stage(source_a, chunk + 1);
          shared.b[WARP].stage(source_b, chunk + 1);
          close_batch();
        }
      };
      multiply_slab(sums, set_a, set_b, shared.inputs[slab % STAGES], part, scratch, has_rows_from, stage_weights);
    }
  }

  // 4. From each product a lane has two input rows, and for each the top and bottom rows of both sets.
  u8* first_out = a.out ? a.out : (u8*)a.span.residual;
  u8* out = has_second_matrix ? a.second_out : first_out;
  UNROLLED (n, TILE / MMA_COLUMNS) {
    UNROLLED (i, 2) {
      int row = MMA_COLUMNS * n + LANE_IN_LINE * 2 + i;
      if (row < count) {
        float4 results = {sums[n][0][i], sums[n][0][2 + i], sums[n][1][i], sums[n][1][2 + i]};
        store_results(out, matrix_rows, shared.output_row[row], first_matrix_row + LINE * LANE_RESULTS, results);
      }
    }
  }
}
