// NVIDIA's side of tile.cuh. A tile is the fragments of mma.m16n8k16 as they are.
#pragma once

#define LINE (LANE / LINE_LANES)
#define LANE_IN_LINE (LANE % LINE_LANES)
constexpr int LINE_STRIDE = 1;

INLINE int line_lane(int i) { return LINE * LINE_LANES + i; }

INLINE void multiply_pieces(SumTile& sums, const HalfPiece* a, HalfPiece b) {
  tensor_multiply((float*)sums.at, a[0].pair[0], a[1].pair[0], a[0].pair[1], a[1].pair[1], b.pair[0], b.pair[1]);
}

INLINE void multiply_octets(SumTile& sums, const uint4* a, uint4 b) {
  uint4 top = a[0];
  uint4 bottom = a[1];
  tensor_multiply((float*)sums.at, top.x, bottom.x, top.y, bottom.y, b.x, b.y);
  tensor_multiply((float*)sums.at, top.z, bottom.z, top.w, bottom.w, b.z, b.w);
}

INLINE void multiply_bytes(TotalTile& totals, const BytePiece* a, BytePiece b) {
  tensor_multiply_bytes((u32*)totals.at, a[0].word[0], a[1].word[0], b.word[0]);
}

INLINE void multiply_bytes(TotalTile& totals, const BytePiece (&a)[2][LANE_ROWS], const BytePiece* b) {
  const u32* words = (const u32*)a;
  tensor_multiply_bytes((u32*)totals.at, words[0], words[1], words[2], words[3], b[0].word[0], b[1].word[0]);
}

template <class Address>
INLINE void load_byte_rows(BytePiece (&a)[2][LANE_ROWS], Address address) {
  load_fragments((u32*)a, address(LANE % MMA_ROWS, LANE / MMA_ROWS));
}

template <class Address>
INLINE void load_byte_columns(BytePiece (&b)[4], Address address) {
  load_fragments((u32*)b, address(LANE % MMA_COLUMNS, LANE / MMA_COLUMNS));
}
