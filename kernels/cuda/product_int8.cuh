// The arithmetic of product.cu for quantised weights and quantised inputs (QuantisedSlab in prompt.h).
//
// The tensor cores sum one quant group's codes exactly. Two fused multiply-adds for each result then apply the weights'
// step and the inputs' step. A format with minima, or with a scale for each half of a group, needs a third.
#pragma once
#include "product_weights.cuh"

constexpr int CHUNK_SLABS = CHUNK_COLUMNS / SLAB_COLUMNS;
constexpr int CHUNK_HALF_GROUPS = 2 * LINE_LANES;
constexpr int SLABS = CEIL_DIV(SPLIT_COLUMNS, SLAB_COLUMNS);
constexpr int SLAB_PIECES = sizeof(QuantisedSlab) / WIDE_BYTES;  // of a row
constexpr int INPUT_ROW_BYTES = CEIL_DIV(DEPTH, SLAB_COLUMNS) * sizeof(QuantisedSlab);
static_assert(SLAB_PIECES % 2 == 1, "an odd pitch starts the rows in different banks");
static_assert(SPLITS == 1 || SPLIT_COLUMNS % SLAB_COLUMNS == 0);
static_assert(TYPE_A != Q2_K && TYPE_B != Q2_K, "the inputs have no sum for each half of a group");

using Slab = QuantisedSlab[TILE];

struct WarpScratch {
  // A set's codes, on their way from the lanes that decode them to those that give them to the tensor cores.
  uint4 codes[MMA_ROWS][CHUNK_HALF_GROUPS];
  // An integer total that starts from the bits of ROUNDER is, as a float, ROUNDER plus the total, with no conversion.
  // The start is read from memory, since the compiler would copy a constant into four registers for every product.
  uint4 rounders;

  METHOD void prepare() {
    if (LANE == 0) {
      rounders = {float_bits(ROUNDER), float_bits(ROUNDER), float_bits(ROUNDER), float_bits(ROUNDER)};
    }
  }

  METHOD TotalTile starting_totals() const {
    uint4 loaded = rounders;
    u32 words[QUAD] = {loaded.x, loaded.y, loaded.z, loaded.w};
    TotalTile totals;
    FOR_TILE (r, i) {
      totals.at[r][i] = words[(ROW_SUMS * r + i) % QUAD];
    }
    return totals;
  }

  // Returns a half of a group, in a place where neither the writes nor the reads have bank conflicts.
  METHOD uint4& piece(u32 row, u32 half_group) { return codes[row][half_group ^ row % CHUNK_HALF_GROUPS]; }
};

// Starts to copy one piece of a row of a slab. `x` is that row, from the block's first column on.
INLINE void stage_piece(Slab& to, int row, int piece, const u8* x, int slab) {
  copy_async((u8*)&to[row] + WIDE_BYTES * piece, x + sizeof(QuantisedSlab) * slab + WIDE_BYTES * piece);
}

CONSTANT bool has_half_scales(int type) {
  return type == Q3_K || type == Q6_K || type == IQ1_M || type == IQ2_XS || type == IQ2_S;
}

struct RowScales {
  float step[2];  // of each half of the group
  float offset;   // takes ROUNDER off again, times the step of each total
  float base;
};

// A lane's part of one set's chunk.
template <int TYPE>
struct DecodedSet {
  BytePiece codes[LINE_LANES][2][LANE_ROWS];  // [quant group][half]
  // The scales of the group that this lane has decoded, in each of its rows.
  float step[LANE_ROWS][2];
  float base[LANE_ROWS];

  METHOD DecodedSet(const WeightSet<TYPE>& set, typename WeightSet<TYPE>::Source source, int chunk, const u8* codebook,
                    WarpScratch& scratch) {
    constexpr u32 SIGN_BITS = 0x80 * EACH_BYTE;
    Group groups[LANE_ROWS];
    UNROLLED (row, LANE_ROWS) {
      groups[row] = set.group(source, tile_row(row), chunk, codebook);
    }
    sync_warp();
    UNROLLED (row, LANE_ROWS) {
      const Group& group = groups[row];
      // With its sign bit flipped, a byte borrows nothing from its neighbour.
      auto unbiased = [&](u32 word) {
        return group.bias ? (word + (SIGN_BITS - group.bias * EACH_BYTE)) ^ SIGN_BITS : word;
      };
      UNROLLED (half, 2) {
        const u32* words = group.q.word + GROUP_WORDS / 2 * half;
        scratch.piece(tile_row(row), 2 * LANE_IN_LINE + half) = {unbiased(words[0]), unbiased(words[1]),
                                                                 unbiased(words[2]), unbiased(words[3])};
        step[row][half] = group.d * group.scale[half];
      }
      base[row] = group.dmin * group.min[0];
    }
    sync_warp();
    UNROLLED (group, LINE_LANES) {
      load_byte_rows(codes[group], [&](u32 row, u32 half) { return &scratch.piece(row, 2 * group + half); });
    }
  }

  // The warp fetches the scales of one of the chunk's groups, from the lanes that decoded it.
  METHOD RowScales scales(int group, int row) const {
    int lane = line_lane(group);
    RowScales out = {};
    out.step[0] = shuffle_float(step[row][0], lane);
    out.offset = -ROUNDER * out.step[0];
    if (has_half_scales(TYPE)) {
      out.step[1] = shuffle_float(step[row][1], lane);
      out.offset = fmaf(-ROUNDER, out.step[1], out.offset);
    }
    if (has_minima(TYPE)) {
      out.base = shuffle_float(base[row], lane);
    }
    return out;
  }
};

// One set's weights for one slab.
template <int TYPE>
struct SlabWeights {
  const BytePiece (*codes)[2][LANE_ROWS];
  RowScales scales[SLAB_GROUPS][LANE_ROWS];

  METHOD SlabWeights(const DecodedSet<TYPE>& set, int part) : codes(set.codes + SLAB_GROUPS * part) {
    UNROLLED (group, SLAB_GROUPS) {
      UNROLLED (row, LANE_ROWS) {
        scales[group][row] = set.scales(SLAB_GROUPS * part + group, row);
      }
    }
  }

  // The warp adds the products with a tile's input rows. `inputs` has the scales of those whose sums this lane holds.
  METHOD void multiply(SumTile& sums, const BytePiece* x, const SlabScales* inputs, const TotalTile& rounders) const {
    UNROLLED (group, SLAB_GROUPS) {
      const BytePiece* b = x + 2 * group;
      TotalTile totals = rounders;
      TotalTile second_totals = rounders;
      if (has_half_scales(TYPE)) {
        multiply_bytes(totals, codes[group][0], b[0]);
        multiply_bytes(second_totals, codes[group][1], b[1]);
      } else {
        multiply_bytes(totals, codes[group], b);
      }
      UNROLLED (n, LANE_ROWS * ROW_SUMS) {
        int r = n / ROW_SUMS;
        int i = n % ROW_SUMS;
        const RowScales& row = scales[group][r];
        const SlabScales& input = inputs[i];
        float product = fmaf(bits_float(totals.at[r][i]), row.step[0], row.offset);
        if (has_half_scales(TYPE)) {
          product = fmaf(bits_float(second_totals.at[r][i]), row.step[1], product);
        }
        if (has_minima(TYPE)) {
          product = fmaf(input.code_sum[group], row.base, product);
        }
        sums.at[r][i] = fmaf(product, input.step[group], sums.at[r][i]);
      }
    }
  }
};

// The warp adds the products of a slab, which is the chunk's `part`-th. It calls `early` once, when they are under way.
template <class HasRowsFrom, class Early>
INLINE void multiply_slab(TileSums& sums, const DecodedSet<TYPE_A>& a, const DecodedSet<TYPE_B>& b, const Slab& slab,
                          int part, const WarpScratch& scratch, HasRowsFrom has_rows_from, Early early) {
  SlabWeights<TYPE_A> weights_a(a, part);
  SlabWeights<TYPE_B> weights_b(b, part);
  TotalTile rounders = scratch.starting_totals();
  UNROLLED (band, TILE / BAND_ROWS) {
    if (has_rows_from(BAND_ROWS * band)) {
      UNROLLED (n, BAND_PRODUCTS) {
        const QuantisedSlab* rows = slab + BAND_ROWS * band + MMA_COLUMNS * n;
        BytePiece x[2 * SLAB_GROUPS];
        load_byte_columns(x, [&](u32 row, u32 half_group) { return (const uint4*)rows[row].codes + half_group; });
        SlabScales inputs[ROW_SUMS];
        UNROLLED (i, ROW_SUMS) {
          float4 scales = *(const float4*)&rows[tile_column(i)].scales;
          inputs[i] = {.step = {scales.x, scales.y}, .code_sum = {scales.z, scales.w}};
        }
        weights_a.multiply(sums[BAND_PRODUCTS * band + n][0], x, inputs, rounders);
        weights_b.multiply(sums[BAND_PRODUCTS * band + n][1], x, inputs, rounders);
      }
    }
    if (band == 0) {
      early();
    }
  }
}
