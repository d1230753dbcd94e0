// AMD's side of tile.cuh, on the 16x16x16 WMMA instructions.
//
// WMMA computes D += A B. Lanes l and l + 16 give row l of A and column l of B, and get eight sums each of D's column
// l. A tile's lane needs its sums in one row, so the product is transposed: the tile's b is A, and its a is B.
//
// gfx12  Each of the two lanes gives half of the depth. Sum i is in D's row i, or in row i + 8 in the second lane.
// gfx11  Both lanes give the whole depth. Sum i is in D's row 2i, or in row 2i + 1 in the second lane. So the lanes
// swap
//        their pieces first, and the lines are numbered in an order that makes a lane's sums neighbours again.
#pragma once

#ifdef __GFX12__
#define LINE (LANE % LINES)
#else
#define LINE (LANE % 2 * ROW_SUMS + LANE % LINES / 2)
#endif
#define LANE_IN_LINE (LANE / LINES)
constexpr int LINE_STRIDE = LINES;

INLINE int line_lane(int i) { return LANE % LINES + LINE_STRIDE * i; }

#ifdef __GFX12__
INLINE Float8 wmma(HalfPiece a, HalfPiece b, Float8 sums) {
  auto operand = [](HalfPiece piece) { return __builtin_bit_cast(Half8, piece); };
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(operand(a), operand(b), sums);
}

INLINE Int8 wmma(BytePiece a, BytePiece b, Int8 totals) {
  auto operand = [](BytePiece piece) { return __builtin_bit_cast(Int2, piece); };
  return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(/*signed=*/true, operand(a), /*signed=*/true, operand(b),
                                                          totals, /*clamp=*/false);
}
#else
// Returns the words of the line's first lane, and then those of its second.
template <class Vector, int WORDS>
INLINE Vector whole_depth(const u32 (&own)[WORDS]) {
  constexpr u32 SAME_PLACES[2] = {0x76543210, 0xfedcba98};  // a nibble for each lane of half a wave
  u32 words[2 * WORDS];
  UNROLLED (i, WORDS) {
    u32 other = __builtin_amdgcn_permlanex16(own[i], own[i], SAME_PLACES[0], SAME_PLACES[1], /*fetch_inactive=*/true,
                                             /*bound_control=*/false);
    words[i] = LANE_IN_LINE == 0 ? own[i] : other;
    words[WORDS + i] = LANE_IN_LINE == 0 ? other : own[i];
  }
  return __builtin_bit_cast(Vector, words);
}

INLINE Float8 wmma(HalfPiece a, HalfPiece b, Float8 sums) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(whole_depth<Half16>(a.pair), whole_depth<Half16>(b.pair), sums);
}

INLINE Int8 wmma(BytePiece a, BytePiece b, Int8 totals) {
  return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(/*signed=*/true, whole_depth<Int4>(a.word), /*signed=*/true,
                                                    whole_depth<Int4>(b.word), totals, /*clamp=*/false);
}
#endif

INLINE void multiply_pieces(SumTile& sums, const HalfPiece* a, HalfPiece b) {
  sums = __builtin_bit_cast(SumTile, wmma(b, a[0], __builtin_bit_cast(Float8, sums)));
}

INLINE void multiply_octets(SumTile& sums, const uint4* a, uint4 b) {
  HalfPiece row = {a->x, a->y, a->z, a->w};
  multiply_pieces(sums, &row, {b.x, b.y, b.z, b.w});
}

INLINE void multiply_bytes(TotalTile& totals, const BytePiece* a, BytePiece b) {
  totals = __builtin_bit_cast(TotalTile, wmma(b, a[0], __builtin_bit_cast(Int8, totals)));
}

INLINE void multiply_bytes(TotalTile& totals, const BytePiece (&a)[2][LANE_ROWS], const BytePiece* b) {
  multiply_bytes(totals, a[0], b[0]);
  multiply_bytes(totals, a[1], b[1]);
}

template <class Address>
INLINE void load_byte_rows(BytePiece (&a)[2][LANE_ROWS], Address address) {
  UNROLLED (n, 2) {
    a[n][0] = ((const BytePiece*)address(LINE, n))[LANE_IN_LINE];
  }
}

template <class Address>
INLINE void load_byte_columns(BytePiece (&b)[4], Address address) {
  UNROLLED (n, 4) {
    b[n] = ((const BytePiece*)address(LINE, n))[LANE_IN_LINE];
  }
}
