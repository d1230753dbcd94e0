// Product (prompt.h), on the tensor cores, which bound its speed unless an expert has few rows.
//
// A block takes TILE rows of x, 128 columns at a time. Each warp has 32 weight rows of its own, and stages them as they
// are. A lane decodes one group of four of those rows straight into the registers that the multiply reads.
#include "halves.cuh"
#include "prompt.h"

// The matrices have DEPTH columns.
constexpr int SPAN = DEPTH / SPLITS, CHUNKS = CEIL_DIV(SPAN, 128), OWN = GATED ? 2 : 4;  // results of a lane, by row

// Sixteen weight rows of a warp.
template <int TYPE>
struct Weights {
  static constexpr int BLOCK = block_weights(TYPE), STAGED = MAX(BLOCK, 128);  // columns
  static constexpr int BYTES = STAGED / BLOCK * block_bytes(TYPE), PIECES = staged_bytes(BYTES) / 16;
  static constexpr int ROW_BYTES = DEPTH / BLOCK * block_bytes(TYPE), SPAN_BYTES = ROW_BYTES / SPLITS;
  u8 rows[16][16 * (PIECES | 1)];  // an odd pitch starts the rows in different banks

  struct Source {
    const u8* data;  // the warp's first row, from the block's first column on
    int rows;        // how many follow, that one included
    __device__ static int number(int row) { return row % 8 * OWN + row / 8; }
    __device__ const u8* at(int row, int chunk) const {
      return data + (number(row) * ROW_BYTES + chunk * 128 / STAGED * BYTES);
    }
  };

  __device__ __forceinline__ static Source source(const u8* data, int first, int rows) {
    return {data + (u64)first * ROW_BYTES + blockIdx.z * SPAN_BYTES, rows - first};
  }

  // Rows past the matrix's end keep what was there, and their results are dropped.
  __device__ __forceinline__ void stage(Source source, int chunk) {
    if (chunk * 128 % STAGED || chunk >= CHUNKS) return;
    int bytes = SPAN_BYTES % BYTES ? MIN(BYTES, SPAN_BYTES - chunk * 128 / STAGED * BYTES) : BYTES;
    UNROLLED(i, 4) if (int row = 4 * i + LANE / 8; Source::number(row) < source.rows) {
      const u8* from = source.at(row, chunk);
      int skew = (u32)(u64)from & 15;
      UNROLLED(j, CEIL_DIV(BYTES + 15, 128)) {
        if (int at = 128 * j + LANE % 8 * 16; at < skew + bytes) copy_async(rows[row] + at, from - skew + at);
      }
    }
  }

  // A lane's 32 weights of one row.
  struct Decoded {
    u32 word[is_float(TYPE) ? 16 : 8], step[2], base[2];
    int bias;

    __device__ __forceinline__ uint4 octet(int i) const {
      if constexpr (is_float(TYPE)) return {word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]};
      uint2 low = bytes_as_halves(word[2 * i], bias), high = bytes_as_halves(word[2 * i + 1], bias);
      auto scale = [&](u32 two) { return fma_halves(two, step[i / 2], base[i / 2]); };
      return {scale(low.x), scale(low.y), scale(high.x), scale(high.y)};
    }
  };

  __device__ __forceinline__ Decoded decoded(Source source, int row, int chunk, const u8* book) const {
    const u8* start = staged(rows[row], source.at(row, chunk));
    int left = SPAN % 128 ? SPAN - 128 * chunk - 32 * (int)(LANE % 4) : 32;  // columns from this lane's on
    Decoded out = {};
    if constexpr (is_float(TYPE)) {
      UNROLLED(i, 8) if (4 * i < left) {
        float4 v = float_weights<TYPE>(start, LANE % 4 * 8 + i);
        out.word[2 * i] = pack_halves(v.x, v.y), out.word[2 * i + 1] = pack_halves(v.z, v.w);
      }
    } else {
      u32 g = left > 0 ? chunk * 128 % STAGED / 32 + LANE % 4 : 0;
      Group w = decode(TYPE, start + g / (BLOCK / 32) * block_bytes(TYPE), g % (BLOCK / 32), book);
      UNROLLED(i, 8) out.word[i] = w.q.word[i];
      UNROLLED(h, 2) {
        out.step[h] = both_halves(w.d * w.scale[h]);
        out.base[h] = has_minima(TYPE) ? both_halves(w.dmin * w.min[h]) : 0;
      }
      out.bias = w.bias;  // past the last column these are other weights of the row, and x is 0
    }
    return out;
  }
};

// Where a row keeps each octet of x, so that neither the copies nor the reads have bank conflicts.
INLINE int swizzled(int row, int octet) { return octet ^ octet / 8 * 2 ^ row % 2; }

struct Shared {
  uint4 x[2][TILE][16];
  Weights<TYPE_A> a[WARPS];
  Weights<TYPE_B> b[WARPS];
  u8 book_a[codebook_bytes(TYPE_A) + 16], book_b[(TYPE_A != TYPE_B) * codebook_bytes(TYPE_B) + 16];
  int from[TILE], to[TILE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");

// Half `half` of a chunk's rows. x starts at the block's first row, unless the rows are picks.
INLINE void stage_inputs(Shared& shared, const u16* x, int count, int chunk, int half) {
  constexpr int PASSES = CEIL_DIV(TILE, THREADS / 16);
  int octet = threadIdx.x % 16, column = 128 * chunk + 8 * octet;
  if (chunk >= CHUNKS) return;
  UNROLLED(i, PASSES) if (int row = i * (THREADS / 16) + threadIdx.x / 16; 2 * i / PASSES == half && row < count) {
    uint4* to = &shared.x[chunk % 2][row][swizzled(row, octet)];
    const u16* from = x + column + (u32)(USED && GATED ? shared.from[row] : row) * DEPTH;
    if constexpr (DEPTH % 8) {
      UNROLLED(i, 2)((uint2*)to)[i] = column + 4 * i < SPAN ? ((const uint2*)from)[i] : uint2{};
    } else if (SPAN % 128 && column >= SPAN) {
      *to = {};
    } else {
      copy_async((u8*)to, (const u8*)from);
    }
  }
}

INLINE void store(const Product& a, int to, int first, float4 v) {
  int rows = a.matrix.rows;
  u64 at = ((u64)to * SPLITS + blockIdx.z) * rows + first;
  u8* out = a.out ? a.out : (u8*)a.span.residual;
  if (first >= rows) return;
  if (GATED) v = {quick_silu(v.x) * v.z, quick_silu(v.y) * v.w, 0, 0};
  if (!FLOAT_OUT) v = {saturated(v.x), saturated(v.y), saturated(v.z), saturated(v.w)};
  if (FLOAT_OUT && rows % 4) {
    float values[4] = {v.x, v.y, v.z, v.w};
    UNROLLED(i, 4) if (first + i < rows)((float*)out)[at + i] = values[i];
  } else if (FLOAT_OUT) {
    *(float4*)((float*)out + at) = v;
  } else if (GATED) {
    *(u32*)((u16*)out + at) = pack_halves(v.x, v.y);
  } else {
    store_quad((u16*)out + at, v);
  }
}

KERNEL void product(const Product& a) {
  Shared& shared = *(Shared*)dynamic_shared();
  const u8 *data_a = a.matrix.data, *data_b = GATED ? a.up.data : data_a;
  int start = blockIdx.y * TILE, count = MIN(TILE, a.span.count * REPEATS - start);
  if (USED) {
    if (blockIdx.y >= a.tiles->count) return;
    Tile tile = a.tiles[1 + blockIdx.y];
    u32 place = a.places[tile.expert];
    if (place < AT_VRAM) return;
    data_a = a.arena + (u64)(place - AT_VRAM) * SLOT_UNIT + a.slot_offset;
    data_b = data_a + GATED * a.matrix.rows * a.matrix.row_bytes, start = tile.first, count = tile.count;
  }
  int first = (blockIdx.x * WARPS + WARP) * 8 * OWN, rows = a.matrix.rows;
  auto source_a = Weights<TYPE_A>::source(data_a, first, rows);
  auto source_b = Weights<TYPE_B>::source(data_b, first + 2 * !GATED, rows);
  const u16* inputs = a.x + (USED && GATED ? 0 : (u64)start * DEPTH) + blockIdx.z * SPAN;
  const u8* book_b = TYPE_A == TYPE_B ? shared.book_a : shared.book_b;
  shared.a[WARP].stage(source_a, 0), shared.b[WARP].stage(source_b, 0);
  stage<THREADS>(shared.book_a, a.matrix.codebook, codebook_bytes(TYPE_A), threadIdx.x);
  if (TYPE_A != TYPE_B) stage<THREADS>(shared.book_b, a.up.codebook, codebook_bytes(TYPE_B), threadIdx.x);
  FOR_THREADS(row, count) {
    int pick = USED ? a.order[start + row] : start + row;
    shared.from[row] = pick / MAX(USED, 1), shared.to[row] = GATED ? start + row : pick;
  }
  if (USED && GATED) __syncthreads();
  UNROLLED(half, 2) stage_inputs(shared, inputs, count, 0, half);
  wait_for_copies();
  __syncthreads();

  float sums[TILE / 8][2][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    // The barrier comes after the decoding, so that one warp's decoding can overlap another's multiplies.
    wait_for_copies();
    sync_warp();
    Weights<TYPE_A>::Decoded rows_a[2];
    Weights<TYPE_B>::Decoded rows_b[2];
    UNROLLED(i, 2) {
      rows_a[i] = shared.a[WARP].decoded(source_a, LANE / 4 + 8 * i, chunk, shared.book_a);
      rows_b[i] = shared.b[WARP].decoded(source_b, LANE / 4 + 8 * i, chunk, book_b);
    }
    __syncthreads();
    auto multiply = [&](auto has_rows) {
      UNROLLED(i, 4) {
        // Copies that are started all at once hold the warp up until they have gone out.
        if (i == 0) shared.a[WARP].stage(source_a, chunk + 1);
        if (i == !USED) shared.b[WARP].stage(source_b, chunk + 1);
        if (i < 2) stage_inputs(shared, inputs, count, chunk + 1, i);
        uint4 w[4] = {rows_a[0].octet(i), rows_a[1].octet(i), rows_b[0].octet(i), rows_b[1].octet(i)};
        UNROLLED(quarter, TILE / 32) if (has_rows(32 * quarter)) {
          UNROLLED(n, 4) {
            uint4 x = shared.x[chunk % 2][32 * quarter + 8 * n + LANE / 4][swizzled(LANE / 4, LANE % 4 * 4 + i)];
            multiply_octets(sums[4 * quarter + n][0], w[0], w[1], x);
            multiply_octets(sums[4 * quarter + n][1], w[2], w[3], x);
          }
        }
      }
    };
    USED || IS_NARROW ? multiply([&](int row) { return row < count && first < rows; })
                      : multiply([](int) { return true; });
  }
  UNROLLED(n, TILE / 8) UNROLLED(i, 2) if (int row = 8 * n + LANE % 4 * 2 + i; row < count) {
    float4 v = {sums[n][0][i], sums[n][0][2 + i], sums[n][1][i], sums[n][1][2 + i]};
    store(a, shared.to[row], first + LANE / 4 * OWN, v);
  }
}
