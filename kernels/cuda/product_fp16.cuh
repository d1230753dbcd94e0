// The arithmetic of product.cu for fp16 inputs.
//
// A product's depth may be taken in any order. So each lane of a line gives an octet of its own columns, and decoded
// weights go straight into the registers that the tensor cores read. A slab has SLAB_OCTETS octets of each lane's
// columns.
#pragma once
#include "product_weights.cuh"

constexpr int LANE_OCTETS = LANE_COLUMNS / OCTET;
constexpr int CHUNK_SLABS = LANE_OCTETS / SLAB_OCTETS;
constexpr int SLABS = CHUNKS * CHUNK_SLABS;
constexpr int SLAB_PIECES = LINE_LANES * SLAB_OCTETS;  // of a row
constexpr int INPUT_ROW_BYTES = DEPTH * sizeof(u16);

using Slab = uint4[TILE][SLAB_PIECES];

struct WarpScratch {
  METHOD void prepare() {}
};

// Returns where a row of a slab keeps a piece, so that neither the copies nor the reads have bank conflicts.
INLINE int swizzled(int row, int piece) { return piece ^ (piece / 8 * 2) ^ (row % 2); }

// Starts to copy one piece of a row of a slab. `x` is that row, from the block's first column on.
INLINE void stage_piece(Slab& to, int row, int piece, const u8* x, int slab) {
  int octet = piece / SLAB_OCTETS * LANE_OCTETS + slab % CHUNK_SLABS * SLAB_OCTETS + piece % SLAB_OCTETS;
  int column = slab / CHUNK_SLABS * CHUNK_COLUMNS + OCTET * octet;
  uint4* target = &to[row][swizzled(row, piece)];
  const u16* source = (const u16*)x + column;
  if constexpr (DEPTH % OCTET != 0) {  // the rows are not aligned for an asynchronous copy
    UNROLLED (quad, 2) {
      ((uint2*)target)[quad] = column + QUAD * quad < SPLIT_COLUMNS ? ((const uint2*)source)[quad] : uint2{};
    }
  } else if (HAS_SHORT_CHUNK && column >= SPLIT_COLUMNS) {
    *target = {};
  } else {
    copy_async((u8*)target, (const u8*)source);
  }
}

// A lane's columns of one weight row: halves for a float type, and otherwise codes. Those take half the registers, and
// become halves only when they are multiplied.
template <int TYPE>
struct DecodedRow {
  u32 word[is_float(TYPE) ? LANE_COLUMNS / 2 : GROUP_WORDS];
  u32 step[2];  // for each half of the group, as a pair of equal halves
  u32 base[2];
  int bias;

  METHOD void read(const WeightSet<TYPE>& set, typename WeightSet<TYPE>::Source source, int row, int chunk,
                   const u8* codebook) {
    if constexpr (is_float(TYPE)) {
      constexpr int LANE_BYTES = weight_row_bytes(TYPE, LANE_COLUMNS);
      constexpr int ALIGN = WeightSet<TYPE>::IS_ALIGNED ? WIDE_BYTES : sizeof(uint2);
      alignas(WIDE_BYTES) u32 stored[LANE_BYTES / sizeof(u32)];
      const u8* start = set.staged_row(source, row, chunk) + LANE_IN_LINE * LANE_BYTES;
      load_aligned_words<LANE_BYTES / sizeof(u32)>(stored, start, ALIGN);
      UNROLLED (pair, LANE_COLUMNS / 2) {
        word[pair] = 2 * pair < columns_left(chunk) ? pair_as_halves<TYPE>(stored, pair) : 0;
      }
    } else {
      Group group = set.group(source, row, chunk, codebook);
      UNROLLED (i, GROUP_WORDS) {
        word[i] = group.q.word[i];
      }
      UNROLLED (half, 2) {
        step[half] = both_halves(group.d * group.scale[half]);
        base[half] = has_minima(TYPE) ? both_halves(group.dmin * group.min[half]) : 0;
      }
      bias = group.bias;
    }
  }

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

template <int TYPE>
struct DecodedSet {
  DecodedRow<TYPE> rows[LANE_ROWS];  // Loops over these would change how NVRTC allots registers, for the worse.

  METHOD DecodedSet(const WeightSet<TYPE>& set, typename WeightSet<TYPE>::Source source, int chunk, const u8* codebook,
                    WarpScratch&) {
    rows[0].read(set, source, tile_row(0), chunk, codebook);
    if constexpr (LANE_ROWS == 2) {
      rows[LANE_ROWS - 1].read(set, source, tile_row(1), chunk, codebook);
    }
  }

  METHOD void octets(uint4* out, int i) const {
    out[0] = rows[0].octet(i);
    if constexpr (LANE_ROWS == 2) {
      out[1] = rows[LANE_ROWS - 1].octet(i);
    }
  }
};

// The warp adds the products of a slab, which is the chunk's `part`-th. It calls `early` once, when they are under way.
template <class HasRowsFrom, class Early>
INLINE void multiply_slab(TileSums& sums, const DecodedSet<TYPE_A>& a, const DecodedSet<TYPE_B>& b, const Slab& slab,
                          int part, const WarpScratch&, HasRowsFrom has_rows_from, Early early) {
  UNROLLED (i, SLAB_OCTETS) {
    int octet = SLAB_OCTETS * part + i;
    uint4 weights_a[LANE_ROWS];
    uint4 weights_b[LANE_ROWS];
    a.octets(weights_a, octet);
    b.octets(weights_b, octet);
    UNROLLED (band, TILE / BAND_ROWS) {
      if (has_rows_from(BAND_ROWS * band)) {
        UNROLLED (n, BAND_PRODUCTS) {
          u32 row = BAND_ROWS * band + MMA_COLUMNS * n + LINE;
          uint4 x = slab[row][swizzled(LINE, LANE_IN_LINE * SLAB_OCTETS + i)];
          multiply_octets(sums[BAND_PRODUCTS * band + n][0], weights_a, x);
          multiply_octets(sums[BAND_PRODUCTS * band + n][1], weights_b, x);
        }
      }
      if (i == 0 && band == 0) {
        early();
      }
    }
  }
}
