// TowerAttention (tower.h): tower_prepare and then tower_attend, which is FlashAttention without a mask.
//
// tower_prepare writes queries, keys and values as fragments: in the order in which the lanes of a warp give them to
// the tensor cores (tile.cuh). So tower_attend only copies and reads whole lines, and stores no score. The
// tensor cores and the exponentials bound its speed about equally.
//
// Patches go in groups of 16, and the groups in tiles of TILE_GROUPS. Zeros fill the last tile, and a head's channels
// up to a multiple of 16.
#include "halves.cuh"
#include "tile.cuh"
#include "tower_formulas.h"

constexpr int GROUP_PATCHES = MMA_ROWS;
constexpr int TILE_PATCHES = TILE_GROUPS * GROUP_PATCHES;
constexpr int DEPTH_STEPS = CEIL_DIV(HEAD_SIZE, MMA_DEPTH);
constexpr int VALUE_STEPS = CEIL_DIV(HEAD_SIZE, MMA_COLUMNS);

// The queries or the keys of a group. In pieces[r][step], a lane has its share of the channels from 16 step on, of
// patch tile_row(r).
struct TurnedGroup {
  HalfPiece pieces[LANE_ROWS][DEPTH_STEPS][WARP_SIZE];
};

// In values[step], a lane has channel MMA_COLUMNS * step + LINE of the patches whose scores it holds.
struct PairGroup {
  TurnedGroup keys;
  HalfPiece values[VALUE_STEPS][WARP_SIZE];
};
static_assert(sizeof(TurnedGroup) == QUERY_GROUP_BYTES && sizeof(PairGroup) == PAIR_GROUP_BYTES,
              "the launcher's sums are out of date");

INLINE bool is_in_head(int channel) { return HEAD_SIZE % MMA_COLUMNS == 0 || channel < HEAD_SIZE; }

// Both buffers are [head][group], with whole tiles for each head.
INLINE int first_group_of_head(const TowerAttention& a, int head) {
  return head * CEIL_DIV(a.span.count, TILE_PATCHES) * TILE_GROUPS;
}

#ifdef BUILD_TOWER_PREPARE
INLINE HalfPiece saturated_piece(const float* x) {
  float limited[LANE_DEPTH];
  UNROLLED (i, LANE_DEPTH) {
    limited[i] = saturated(x[i]);
  }
  return half_piece(limited);
}

// A block takes tile blockIdx.y of head blockIdx.x, and each of its warps a group.
KERNEL void tower_prepare(const TowerAttention& a) {
  static_assert(WARPS == TILE_GROUPS);
  int head = blockIdx.x;
  int group = blockIdx.y * TILE_GROUPS + WARP;
  TurnedGroup& queries = ((TurnedGroup*)a.queries)[first_group_of_head(a, head) + group];
  PairGroup& pairs = ((PairGroup*)a.pairs)[first_group_of_head(a, head) + group];

  for (int r = 0; r < LANE_ROWS; r++) {
    int patch = group * GROUP_PATCHES + r * LINES + LINE;
    PatchPlace place = place_of_patch(patch, a.across);
    for (int step = 0; step < DEPTH_STEPS; step++) {
      float query[LANE_DEPTH] = {};
      float key[LANE_DEPTH] = {};
      UNROLLED (i, LANE_DEPTH) {
        int channel = MMA_DEPTH * step + LANE_DEPTH * LANE_IN_LINE + i;
        if (patch < a.span.count && channel < HEAD_SIZE) {
          float angle = patch_angle(place, channel % (HEAD_SIZE / 2), HEAD_SIZE);
          float cosine = cosf(angle);
          float sine = sinf(angle);
          query[i] = turned_channel(&a, patch, QUERY_PART, head, channel, cosine, sine);
          key[i] = turned_channel(&a, patch, KEY_PART, head, channel, cosine, sine);
        }
      }
      queries.pieces[r][step][LANE] = saturated_piece(query);
      pairs.keys.pieces[r][step][LANE] = saturated_piece(key);
    }
  }

  UNROLLED (step, VALUE_STEPS) {
    float values[LANE_DEPTH] = {};
    UNROLLED (i, LANE_DEPTH) {
      int patch = group * GROUP_PATCHES + (int)square_column(i);
      int channel = MMA_COLUMNS * step + LINE;
      if (patch < a.span.count && is_in_head(channel)) {
        values[i] = biased_channel(&a, patch, VALUE_PART, head, channel);
      }
    }
    pairs.values[step][LANE] = saturated_piece(values);
  }
}
#endif

#ifdef BUILD_TOWER_ATTEND
using PairTile = PairGroup[TILE_GROUPS];
static_assert(2 * sizeof(PairTile) <= SHARED_BYTES, "the launcher's sum is out of date");

// A lane's part of one group of queries.
struct Attending {
  HalfPiece pieces[DEPTH_STEPS][LANE_ROWS];
  SumTile scores[TILE_GROUPS][SQUARE_TILES];
  SumTile sums[VALUE_STEPS];
  float top[LANE_ROWS];
  float lane_total[LANE_ROWS];
};

INLINE void stage_tile(PairTile& tile, const PairGroup* source) {
  FOR_THREADS (piece, sizeof(PairTile) / WIDE_BYTES) {
    copy_async((u8*)tile + WIDE_BYTES * piece, (const u8*)source + WIDE_BYTES * piece);
  }
}

INLINE void score_tile(Attending (&own)[WARP_GROUPS], const PairTile& tile) {
  UNROLLED (group, TILE_GROUPS) {
    UNROLLED (part, SQUARE_TILES) {
      UNROLLED (n, WARP_GROUPS) {
        own[n].scores[group][part] = {};
      }
      UNROLLED (step, DEPTH_STEPS) {
        HalfPiece key = tile[group].keys.pieces[part][step][LANE];
        UNROLLED (n, WARP_GROUPS) {
          multiply_pieces(own[n].scores[group][part], own[n].pieces[step], key);
        }
      }
    }
  }
}

// Calls visit(score, patch) on each of the lane's scores of one of its queries.
template <class Visit>
INLINE void each_score(Attending& own, int query, Visit visit) {
  UNROLLED (group, TILE_GROUPS) {
    UNROLLED (i, LANE_DEPTH) {
      visit(own.scores[group][i / ROW_SUMS].at[query][i % ROW_SUMS], GROUP_PATCHES * group + (int)square_column(i));
    }
  }
}

// Turns a query's scores into exp(scale * (score - top)), and scales what it has summed so far to the new top.
INLINE void advance_softmax(Attending& own, int query, int patches_left) {
  float scale = 1.f / sqrtf(HEAD_SIZE);
  if (patches_left < TILE_PATCHES) {
    each_score(own, query, [&](float& score, int patch) { score = patch < patches_left ? score : LOWEST_FLOAT; });
  }
  float top = own.top[query];
  each_score(own, query, [&](float score, int) { top = fmaxf(top, score); });
  top = line_max(top);

  float rescale = quick_exp(scale * own.top[query] - scale * top);
  float total = own.lane_total[query] * rescale;
  each_score(own, query, [&](float& score, int) {
    score = quick_exp(fmaf(score, scale, -scale * top));
    total += score;
  });
  own.top[query] = top;
  own.lane_total[query] = total;
  UNROLLED (step, VALUE_STEPS) {
    UNROLLED (i, ROW_SUMS) {
      own.sums[step].at[query][i] *= rescale;
    }
  }
}

INLINE void add_values(Attending (&own)[WARP_GROUPS], const PairTile& tile) {
  UNROLLED (group, TILE_GROUPS) {
    HalfPiece shares[WARP_GROUPS][LANE_ROWS];
    UNROLLED (n, WARP_GROUPS) {
      UNROLLED (part, SQUARE_TILES) {
        UNROLLED (query, LANE_ROWS) {
          const float* scores = own[n].scores[group][part].at[query];
          UNROLLED (pair, ROW_SUMS / 2) {
            shares[n][query].pair[ROW_SUMS / 2 * part + pair] = pack_halves(scores[2 * pair], scores[2 * pair + 1]);
          }
        }
      }
    }
    UNROLLED (step, VALUE_STEPS) {
      HalfPiece values = tile[group].values[step][LANE];
      UNROLLED (n, WARP_GROUPS) {
        multiply_pieces(own[n].sums[step], shares[n], values);
      }
    }
  }
}

INLINE void store_results(const TowerAttention& a, const Attending& own, int group) {
  UNROLLED (query, LANE_ROWS) {
    float factor = 1.f / line_sum(own.lane_total[query]);
    int patch = group * GROUP_PATCHES + query * LINES + LINE;
    if (patch < a.span.count) {
      u16* out = a.out + ((u64)patch * HEADS + blockIdx.z) * HEAD_SIZE + tile_column(0);
      UNROLLED (step, VALUE_STEPS) {
        const float* sums = own.sums[step].at[query];
        UNROLLED (pair, ROW_SUMS / 2) {
          if (is_in_head(MMA_COLUMNS * step + tile_column(0))) {
            ((u32*)(out + MMA_COLUMNS * step))[pair] =
                pack_halves(sums[2 * pair] * factor, sums[2 * pair + 1] * factor);
          }
        }
      }
    }
  }
}

// A warp takes WARP_GROUPS groups of the queries of head blockIdx.z. The block stages each tile of keys and values
// while it works on the one before.
KERNEL void tower_attend(const TowerAttention& a) {
  PairTile* tiles = (PairTile*)dynamic_shared();
  const TurnedGroup* queries = (const TurnedGroup*)a.queries + first_group_of_head(a, blockIdx.z);
  const PairGroup* pairs = (const PairGroup*)a.pairs + first_group_of_head(a, blockIdx.z);
  int tile_count = CEIL_DIV(a.span.count, TILE_PATCHES);
  int first_group = (blockIdx.y * WARPS + WARP) * WARP_GROUPS;
  stage_tile(tiles[0], pairs);

  Attending own[WARP_GROUPS] = {};
  UNROLLED (n, WARP_GROUPS) {
    // A group that does not exist repeats the last, and is not stored.
    const TurnedGroup& group = queries[MIN(first_group + n, tile_count * TILE_GROUPS - 1)];
    UNROLLED (r, LANE_ROWS) {
      own[n].top[r] = LOWEST_FLOAT;
      UNROLLED (step, DEPTH_STEPS) {
        own[n].pieces[step][r] = group.pieces[r][step][LANE];
      }
    }
  }

#pragma unroll 1
  for (int tile = 0; tile < tile_count; tile++) {
    wait_for_copies();
    __syncthreads();  // This tile has arrived, and every warp is done with the other buffer.
    if (tile + 1 < tile_count) {
      stage_tile(tiles[(tile + 1) % 2], pairs + (tile + 1) * TILE_GROUPS);
    }
    score_tile(own, tiles[tile % 2]);
    UNROLLED (n, WARP_GROUPS) {
      UNROLLED (query, LANE_ROWS) {
        advance_softmax(own[n], query, a.span.count - tile * TILE_PATCHES);
      }
    }
    add_values(own, tiles[tile % 2]);
  }

  UNROLLED (n, WARP_GROUPS) {
    store_results(a, own[n], first_group + n);
  }
}
#endif
