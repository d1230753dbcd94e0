// The tile: a warp's matrix product on the tensor cores, in terms that hold on every vendor's cards.
//
// The warp computes sums += a b, where a has MMA_ROWS rows and b has MMA_COLUMNS columns. For that it is LINES lines of
// LINE_LANES lanes, and a lane's place is LINE and LANE_IN_LINE. A kernel may assume nothing about how those two follow
// from LANE, and writes each size in the table by its name.
//
//                                                                   NVIDIA (mma)   AMD (WMMA)
//   LINES, which is also MMA_COLUMNS                                      8            16
//   LINE_LANES                                                            4             2
//   LANE_ROWS    the rows of a, and of the sums, that a line has          2             1
//   ROW_SUMS     a lane's neighbouring sums in each of those rows         2             8
//   LANE_DEPTH   a lane's share of a depth of MMA_DEPTH                   4             8
//
// Operands. A line gives a's rows tile_row(r) for r < LANE_ROWS, and b's column LINE. Each of its lanes gives one piece
// of each. A depth may be taken in any order, so a piece may hold any values of the depth, if a and b agree on them.
// Results. sums.at[r][i] is row tile_row(r) and column tile_column(i). line_sum() and line_max() reduce along a row.
//
// This multiplies 16 rows of `weights` by MMA_COLUMNS rows of `inputs`. Both are rows of OCTETS octets of halves.
//
//   SumTile sums = {};
//   for (int octet = LANE_IN_LINE; octet < OCTETS; octet += LINE_LANES) {
//     uint4 a[LANE_ROWS];
//     UNROLLED (r, LANE_ROWS) {
//       a[r] = weights[tile_row(r)][octet];
//     }
//     multiply_octets(sums, a, inputs[LINE][octet]);
//   }
//   FOR_TILE (r, i) {
//     out[tile_row(r)][tile_column(i)] = sums.at[r][i];
//   }
//
// A result can be the next product's a without changing lanes, as attention's weights are. SQUARE_TILES tiles side by
// side make a square of 16 by 16, in which a lane has LANE_DEPTH sums of each of its rows. Those are a HalfPiece, whose
// i-th value is the square's column square_column(i). b's piece must have the same values of the depth.
//
// All lanes of the warp must make each call. The tests' emulator has all three layouts: NVIDIA's, gfx11's and gfx12's.
#pragma once
#include "collectives.cuh"

constexpr int LINES = IS_AMD ? 16 : 8;
constexpr int LINE_LANES = WARP_SIZE / LINES;

constexpr int MMA_ROWS = 16;
constexpr int MMA_COLUMNS = LINES;
constexpr int MMA_DEPTH = 16;

constexpr int LANE_ROWS = MMA_ROWS / LINES;
constexpr int ROW_SUMS = MMA_COLUMNS / LINE_LANES;
constexpr int LANE_DEPTH = MMA_DEPTH / LINE_LANES;
constexpr int SQUARE_TILES = MMA_ROWS / MMA_COLUMNS;

constexpr int LINE_VALUES = LINE_LANES * OCTET;  // the depth over which a line's lanes have an octet each

// Loops over a lane's sums of a tile.
#define FOR_TILE(r, i)    \
  UNROLLED (r, LANE_ROWS) \
    UNROLLED (i, ROW_SUMS)

struct SumTile {
  float at[LANE_ROWS][ROW_SUMS];
};

// The exact sums of a product of signed bytes. They wrap round.
struct TotalTile {
  u32 at[LANE_ROWS][ROW_SUMS];
};

// A lane's LANE_DEPTH values of a row or a column, as halves.
struct alignas(LANE_DEPTH * sizeof(u16)) HalfPiece {
  u32 pair[LANE_DEPTH / 2];
};

// The same as signed bytes.
struct alignas(LANE_DEPTH) BytePiece {
  u32 word[LANE_DEPTH / 4];
};

// The vendor's header defines LINE, LANE_IN_LINE, LINE_STRIDE (from one lane of a line to the next), and these:
//
// int line_lane(int i)
//   Returns the i-th lane of this lane's line, for a shuffle.
// void multiply_pieces(SumTile& sums, const HalfPiece* a, HalfPiece b)
// void multiply_bytes(TotalTile& totals, const BytePiece* a, BytePiece b)
//   Add a product over a depth of MMA_DEPTH. `a` has a piece for each of the lane's rows.
// void multiply_octets(SumTile& sums, const uint4* a, uint4 b)
//   Does the same for pieces that are octets of halves, and so over a depth of LINE_VALUES.
// void multiply_bytes(TotalTile& totals, const BytePiece (&a)[2][LANE_ROWS], const BytePiece* b)
//   Adds two products of bytes, of a[0] with b[0] and of a[1] with b[1]. That is faster than two calls.
// void load_byte_rows(BytePiece (&a)[2][LANE_ROWS], Address address)
//   Loads the a of two products from shared memory. address(row, n) points to that row's 16 bytes for product n.
// void load_byte_columns(BytePiece (&b)[4], Address address)
//   Loads the b of four products likewise, from address(column, n).
#if IS_AMD
#include "tile_amd.cuh"
#else
#include "tile_nvidia.cuh"
#endif

INLINE u32 tile_row(int r) { return LINES * r + LINE; }
INLINE u32 tile_column(int i) { return ROW_SUMS * LANE_IN_LINE + i; }
INLINE u32 square_column(int i) { return i / ROW_SUMS * MMA_COLUMNS + ROW_SUMS * LANE_IN_LINE + i % ROW_SUMS; }

// Rounds LANE_DEPTH floats to halves.
INLINE HalfPiece half_piece(const float* x) {
  HalfPiece piece;
  UNROLLED (pair, LANE_DEPTH / 2) {
    piece.pair[pair] = pack_halves(x[2 * pair], x[2 * pair + 1]);
  }
  return piece;
}

// Returns the sum of x over the lanes of a line.
INLINE float line_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < LINE_LANES; distance *= 2) {
    x += shuffle_xor_float(x, LINE_STRIDE * distance);
  }
  return x;
}

// Returns the largest x of the lanes of a line.
INLINE float line_max(float x) {
#pragma unroll
  for (int distance = 1; distance < LINE_LANES; distance *= 2) {
    x = fmaxf(x, shuffle_xor_float(x, LINE_STRIDE * distance));
  }
  return x;
}

// One of the results of spread_column_sums().
struct ColumnSum {
  int index;  // among the values
  float sum;
};

// Sums each of LINES values over the lanes that have the same columns, one in each line. Each of them gets one sum.
INLINE ColumnSum spread_column_sums(float* values) {
  constexpr int STRIDE = LINE_STRIDE == 1 ? LINE_LANES : 1;  // from one line to another
  spread_sums<LINES, LINES * STRIDE, STRIDE>(values);
  return {(int)(LANE / STRIDE % LINES), values[0]};
}
