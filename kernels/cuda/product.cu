// Product (prompt.h): a matrix of DEPTH columns times many rows of fp16 inputs, on the tensor cores. Those bound its
// speed, unless an expert has few rows.
//
// Work: a block takes TILE input rows (blockIdx.y) and one of SPLITS equal parts of the columns (blockIdx.z), in chunks
// of 128 columns. Each warp has 32 weight rows of its own, in two sets of 16: A and B. With GATED those are the same 16
// rows of gate and of up, and otherwise they are 32 rows of the one matrix.
//
// A warp stages its weights as they are in the file. A lane then decodes one quant group of four rows straight into the
// registers that the tensor cores read, so decoded weights never pass through memory.
#include "halves.cuh"
#include "prompt.h"

constexpr int CHUNK_COLUMNS = LINE_LANES * QUANT_GROUP;
constexpr int CHUNK_OCTETS = CHUNK_COLUMNS / OCTET;
constexpr int GROUP_OCTETS = QUANT_GROUP / OCTET;
constexpr int SPLIT_COLUMNS = DEPTH / SPLITS;
constexpr int CHUNKS = CEIL_DIV(SPLIT_COLUMNS, CHUNK_COLUMNS);
constexpr bool HAS_SHORT_CHUNK = SPLIT_COLUMNS % CHUNK_COLUMNS != 0;

// How many neighbouring results of an input row end up in one lane, so that it stores them at once.
constexpr int LANE_RESULTS = GATED ? 2 : 4;

constexpr bool IS_EXPERTS = USED != 0;
constexpr bool GATHERS_INPUTS = IS_EXPERTS && GATED;  // then the inputs are by row, and the tile lists picks

// One set of a warp's weight rows, staged in shared memory.
template <int TYPE>
struct WeightSet {
  static constexpr int BLOCK_WEIGHTS = block_weights(TYPE);
  static constexpr int ROW_BYTES = weight_row_bytes(TYPE, DEPTH);
  static constexpr int SPLIT_BYTES = ROW_BYTES / SPLITS;
  // Whole quant blocks are staged, so a stage may last for two chunks.
  static constexpr int STAGE_COLUMNS = MAX(BLOCK_WEIGHTS, CHUNK_COLUMNS);
  static constexpr int STAGE_BYTES = weight_row_bytes(TYPE, STAGE_COLUMNS);
  static constexpr int STAGE_PIECES = staged_bytes(STAGE_BYTES) / WIDE_BYTES;

  u8 rows[MMA_ROWS][WIDE_BYTES * (STAGE_PIECES | 1)];  // an odd pitch starts the rows in different banks

  // Where the set lies in the matrix.
  struct Source {
    const u8* data;  // its first row, from the block's first column on
    int rows_left;   // in the matrix, from that row on

    // A lane holds the set's rows n and n + 8. They are neighbours in the matrix, as its results must be.
    static METHOD int matrix_row(int row) { return row % MMA_HALF_ROWS * LANE_RESULTS + row / MMA_HALF_ROWS; }

    METHOD const u8* at(int row, int chunk) const {
      return data + (matrix_row(row) * ROW_BYTES + chunk * CHUNK_COLUMNS / STAGE_COLUMNS * STAGE_BYTES);
    }
  };

  static METHOD Source source(const u8* matrix, int first_row, int matrix_rows) {
    return {matrix + (u64)first_row * ROW_BYTES + blockIdx.z * SPLIT_BYTES, matrix_rows - first_row};
  }

  // The warp starts to copy a chunk, unless the last stage holds it. Rows past the matrix's end keep what was there,
  // and their results are dropped.
  METHOD void stage(Source source, int chunk) {
    constexpr int ROW_LANES = 8;
    constexpr int ROWS_AT_ONCE = WARP_SIZE / ROW_LANES;
    constexpr int PASS_BYTES = ROW_LANES * WIDE_BYTES;
    if (chunk * CHUNK_COLUMNS % STAGE_COLUMNS != 0 || chunk >= CHUNKS) {
      return;
    }
    int bytes = STAGE_BYTES;
    if (SPLIT_BYTES % STAGE_BYTES != 0) {
      bytes = MIN(STAGE_BYTES, SPLIT_BYTES - chunk * CHUNK_COLUMNS / STAGE_COLUMNS * STAGE_BYTES);
    }
    UNROLLED (i, MMA_ROWS / ROWS_AT_ONCE) {
      int row = ROWS_AT_ONCE * i + LANE / ROW_LANES;
      if (Source::matrix_row(row) < source.rows_left) {
        const u8* from = source.at(row, chunk);
        int skew = skew_of(from);
        UNROLLED (pass, CEIL_DIV(STAGE_BYTES + WIDE_BYTES - 1, PASS_BYTES)) {
          int at = PASS_BYTES * pass + LANE % ROW_LANES * WIDE_BYTES;
          if (at < skew + bytes) {
            copy_async(rows[row] + at, from - skew + at);
          }
        }
      }
    }
  }

  // A lane's quant group of one row: halves for a float type, and otherwise codes. Those take half the registers, and
  // become halves only when they are multiplied.
  struct Decoded {
    u32 word[is_float(TYPE) ? 2 * GROUP_WORDS : GROUP_WORDS];
    u32 step[2];  // for each half of the group, as a pair of equal halves
    u32 base[2];
    int bias;

    METHOD uint4 octet(int i) const {
      if constexpr (is_float(TYPE)) {
        return {word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]};
      }
      uint2 low = bytes_as_halves(word[2 * i], bias);
      uint2 high = bytes_as_halves(word[2 * i + 1], bias);
      auto dequantised = [&](u32 pair) { return fma_halves(pair, step[i / 2], base[i / 2]); };
      return {dequantised(low.x), dequantised(low.y), dequantised(high.x), dequantised(high.y)};
    }
  };

  METHOD Decoded decoded(Source source, int row, int chunk, const u8* codebook) const {
    const u8* start = staged(rows[row], source.at(row, chunk));
    int columns_left = QUANT_GROUP;  // from this lane's first column on
    if (HAS_SHORT_CHUNK) {
      columns_left = SPLIT_COLUMNS - CHUNK_COLUMNS * chunk - QUANT_GROUP * (int)LANE_IN_LINE;
    }
    Decoded out = {};
    if constexpr (is_float(TYPE)) {
      UNROLLED (quad, QUANT_GROUP_QUADS) {
        if (QUAD * quad < columns_left) {
          float4 weights = float_weights<TYPE>(start, LANE_IN_LINE * QUANT_GROUP_QUADS + quad);
          out.word[2 * quad] = pack_halves(weights.x, weights.y);
          out.word[2 * quad + 1] = pack_halves(weights.z, weights.w);
        }
      }
    } else {
      // Past the last column a lane takes other weights of the row, which are finite. The inputs there are 0.
      constexpr int BLOCK_GROUPS = BLOCK_WEIGHTS / QUANT_GROUP;
      u32 index = columns_left > 0 ? chunk * CHUNK_COLUMNS % STAGE_COLUMNS / QUANT_GROUP + LANE_IN_LINE : 0;
      Group group = decode(TYPE, start + index / BLOCK_GROUPS * block_bytes(TYPE), index % BLOCK_GROUPS, codebook);
      UNROLLED (i, GROUP_WORDS) {
        out.word[i] = group.q.word[i];
      }
      UNROLLED (half, 2) {
        out.step[half] = both_halves(group.d * group.scale[half]);
        out.base[half] = has_minima(TYPE) ? both_halves(group.dmin * group.min[half]) : 0;
      }
      out.bias = group.bias;
    }
    return out;
  }
};

// Returns where an input row keeps an octet of its chunk, so that neither the copies nor the reads have bank conflicts.
INLINE int swizzled(int row, int octet) { return octet ^ (octet / (CHUNK_OCTETS / 2) * 2) ^ (row % 2); }

struct Shared {
  uint4 inputs[2][TILE][CHUNK_OCTETS];  // chunks take turns with the two buffers
  WeightSet<TYPE_A> a[WARPS];
  WeightSet<TYPE_B> b[WARPS];
  u8 codebook_a[codebook_room(TYPE_A)];
  u8 codebook_b[TYPE_A == TYPE_B ? WIDE_BYTES : codebook_room(TYPE_B)];
  int input_row[TILE];
  int output_row[TILE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");

// The block starts to copy a chunk of the first or the second half of its `count` input rows. Unless it gathers them,
// x starts at the block's first row.
INLINE void stage_inputs(Shared& shared, const u16* x, int count, int chunk, int half) {
  constexpr int ROWS_AT_ONCE = THREADS / CHUNK_OCTETS;
  constexpr int PASSES = CEIL_DIV(TILE, ROWS_AT_ONCE);
  int octet = threadIdx.x % CHUNK_OCTETS;
  int column = CHUNK_COLUMNS * chunk + OCTET * octet;
  if (chunk >= CHUNKS) {
    return;
  }
  UNROLLED (pass, PASSES) {
    int row = pass * ROWS_AT_ONCE + threadIdx.x / CHUNK_OCTETS;
    if (2 * pass / PASSES == half && row < count) {
      uint4* to = &shared.inputs[chunk % 2][row][swizzled(row, octet)];
      const u16* from = x + column + (u32)(GATHERS_INPUTS ? shared.input_row[row] : row) * DEPTH;
      if constexpr (DEPTH % OCTET != 0) {  // the rows are not aligned for an asynchronous copy
        UNROLLED (quad, 2) {
          ((uint2*)to)[quad] = column + QUAD * quad < SPLIT_COLUMNS ? ((const uint2*)from)[quad] : uint2{};
        }
      } else if (HAS_SHORT_CHUNK && column >= SPLIT_COLUMNS) {
        *to = {};
      } else {
        copy_async((u8*)to, (const u8*)from);
      }
    }
  }
}

// Stores a lane's results of one output row, from matrix row `first` on. With GATED, `sums` is two gates and two ups.
INLINE void store_results(const Product& a, int output_row, int first, float4 sums) {
  int rows = a.matrix.rows;
  u64 at = ((u64)output_row * SPLITS + blockIdx.z) * rows + first;
  u8* out = a.out ? a.out : (u8*)a.span.residual;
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
  int first_matrix_row = (blockIdx.x * WARPS + WARP) * MMA_HALF_ROWS * LANE_RESULTS;
  int matrix_rows = a.matrix.rows;
  auto source_a = WeightSet<TYPE_A>::source(matrix_a, first_matrix_row, matrix_rows);
  auto source_b = WeightSet<TYPE_B>::source(matrix_b, first_matrix_row + (GATED ? 0 : 2), matrix_rows);
  const u16* inputs = a.x + (GATHERS_INPUTS ? 0 : (u64)start * DEPTH) + blockIdx.z * SPLIT_COLUMNS;
  const u8* codebook_b = TYPE_A == TYPE_B ? shared.codebook_a : shared.codebook_b;

  // 2. It stages the codebooks and the first chunk.
  shared.a[WARP].stage(source_a, 0);
  shared.b[WARP].stage(source_b, 0);
  stage_by_block(shared.codebook_a, a.matrix.codebook, codebook_bytes(TYPE_A));
  if (TYPE_A != TYPE_B) {
    stage_by_block(shared.codebook_b, a.up.codebook, codebook_bytes(TYPE_B));
  }
  FOR_THREADS (row, count) {
    int pick = IS_EXPERTS ? a.order[start + row] : start + row;
    shared.input_row[row] = pick / MAX(USED, 1);
    shared.output_row[row] = GATED ? start + row : pick;
  }
  if (GATHERS_INPUTS) {
    __syncthreads();
  }
  UNROLLED (half, 2) {
    stage_inputs(shared, inputs, count, 0, half);
  }
  wait_for_copies();
  __syncthreads();

  // 3. It multiplies each chunk while it stages the next. The tensor cores take eight input rows at a time, and a band
  // of four such products is left out if it has no rows.
  constexpr int BAND_PRODUCTS = 4;
  constexpr int BAND_ROWS = BAND_PRODUCTS * MMA_COLUMNS;
  float sums[TILE / MMA_COLUMNS][2][MMA_LANE_SUMS] = {};  // [product][set]
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    wait_for_copies();
    sync_warp();
    WeightSet<TYPE_A>::Decoded rows_a[2];
    WeightSet<TYPE_B>::Decoded rows_b[2];
    UNROLLED (half, 2) {
      rows_a[half] = shared.a[WARP].decoded(source_a, LINE + MMA_HALF_ROWS * half, chunk, shared.codebook_a);
      rows_b[half] = shared.b[WARP].decoded(source_b, LINE + MMA_HALF_ROWS * half, chunk, codebook_b);
    }
    // The barrier comes after the decoding, so that one warp's decoding can overlap another's products.
    __syncthreads();

    auto multiply_chunk = [&](auto has_rows_from) {
      UNROLLED (octet, GROUP_OCTETS) {
        // The copies are spread over the octets. If they all started at once, the warp would wait until they had gone
        // out.
        if (octet == 0) {
          shared.a[WARP].stage(source_a, chunk + 1);
        }
        if (octet == (IS_EXPERTS ? 0 : 1)) {
          shared.b[WARP].stage(source_b, chunk + 1);
        }
        if (octet < 2) {
          stage_inputs(shared, inputs, count, chunk + 1, /*half=*/octet);
        }
        uint4 top_a = rows_a[0].octet(octet);
        uint4 bottom_a = rows_a[1].octet(octet);
        uint4 top_b = rows_b[0].octet(octet);
        uint4 bottom_b = rows_b[1].octet(octet);
        UNROLLED (band, TILE / BAND_ROWS) {
          if (has_rows_from(BAND_ROWS * band)) {
            UNROLLED (n, BAND_PRODUCTS) {
              u32 row = BAND_ROWS * band + MMA_COLUMNS * n + LINE;
              uint4 x = shared.inputs[chunk % 2][row][swizzled(LINE, LANE_IN_LINE * GROUP_OCTETS + octet)];
              multiply_octets(sums[BAND_PRODUCTS * band + n][0], top_a, bottom_a, x);
              multiply_octets(sums[BAND_PRODUCTS * band + n][1], top_b, bottom_b, x);
            }
          }
        }
      }
    };
    if (IS_EXPERTS || IS_NARROW) {
      multiply_chunk([&](int row) { return row < count && first_matrix_row < matrix_rows; });
    } else {
      // A wide dense product nearly always has full tiles, so it does without the branch.
      multiply_chunk([](int) { return true; });
    }
  }

  // 4. From each product a lane has two input rows, and for each the top and bottom rows of both sets.
  UNROLLED (n, TILE / MMA_COLUMNS) {
    UNROLLED (i, 2) {
      int row = MMA_COLUMNS * n + LANE_IN_LINE * 2 + i;
      if (row < count) {
        float4 results = {sums[n][0][i], sums[n][0][2 + i], sums[n][1][i], sums[n][1][2 + i]};
        store_results(a, shared.output_row[row], first_matrix_row + LINE * LANE_RESULTS, results);
      }
    }
  }
}
