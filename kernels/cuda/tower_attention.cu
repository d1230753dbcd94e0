// TowerAttention (tower.h): tower_prepare and then tower_attend, which is FlashAttention without a mask.
//
// tower_prepare writes queries, keys and values as fragments: in the order in which the lanes of a warp give them to
// the tensor cores (tensor_multiply). So tower_attend only copies and reads whole lines, and stores no score. The
// tensor cores and the exponentials bound its speed about equally.
//
// Patches go in groups of 16, and the groups in tiles of TILE_GROUPS. Zeros fill the last tile, and a head's channels
// up to a multiple of 16.
#include "collectives.cuh"
#include "halves.cuh"
#include "tower_formulas.h"

constexpr int GROUP_PATCHES = MMA_ROWS;
constexpr int TILE_PATCHES = TILE_GROUPS * GROUP_PATCHES;
constexpr int MMA_DEPTH = 16;
constexpr int DEPTH_STEPS = CEIL_DIV(HEAD_SIZE, MMA_DEPTH);
constexpr int VALUE_STEPS = HEAD_SIZE / MMA_COLUMNS;

// The queries or the keys of a group. In quads[half][step], a lane has channels from 16 step + 4 LANE_IN_LINE on of
// patch 8 half + LINE.
struct TurnedGroup {
  uint2 quads[2][DEPTH_STEPS][WARP_SIZE];
};

// In values[step], a lane has channel 8 step + LINE of the four patches whose scores it holds.
struct PairGroup {
  TurnedGroup keys;
  uint2 values[VALUE_STEPS][WARP_SIZE];
};
static_assert(sizeof(TurnedGroup) == QUERY_GROUP_BYTES && sizeof(PairGroup) == PAIR_GROUP_BYTES,
              "the launcher's sums are out of date");

// Returns the patch within its group of the i-th of a lane's four scores.
INLINE int scored_patch(int i) { return i / 2 * MMA_COLUMNS + 2 * LANE_IN_LINE + i % 2; }

// Both buffers are [head][group], with whole tiles for each head.
INLINE int first_group_of_head(const TowerAttention& a, int head) {
  return head * CEIL_DIV(a.span.count, TILE_PATCHES) * TILE_GROUPS;
}

#ifdef BUILD_TOWER_PREPARE
INLINE uint2 packed_quad(const float* x) {
  return {pack_halves(saturated(x[0]), saturated(x[1])), pack_halves(saturated(x[2]), saturated(x[3]))};
}

// A block takes tile blockIdx.y of head blockIdx.x, and each of its warps a group.
KERNEL void tower_prepare(const TowerAttention& a) {
  static_assert(WARPS == TILE_GROUPS);
  int head = blockIdx.x;
  int group = blockIdx.y * TILE_GROUPS + WARP;
  TurnedGroup& queries = ((TurnedGroup*)a.queries)[first_group_of_head(a, head) + group];
  PairGroup& pairs = ((PairGroup*)a.pairs)[first_group_of_head(a, head) + group];

  for (int half = 0; half < 2; half++) {
    int patch = group * GROUP_PATCHES + half * MMA_HALF_ROWS + LINE;
    PatchPlace place = place_of_patch(patch, a.across);
    for (int step = 0; step < DEPTH_STEPS; step++) {
      float query[QUAD] = {};
      float key[QUAD] = {};
      UNROLLED (i, QUAD) {
        int channel = MMA_DEPTH * step + QUAD * LANE_IN_LINE + i;
        if (patch < a.span.count && channel < HEAD_SIZE) {
          float angle = patch_angle(place, channel % (HEAD_SIZE / 2), HEAD_SIZE);
          float cosine = cosf(angle);
          float sine = sinf(angle);
          query[i] = turned_channel(&a, patch, QUERY_PART, head, channel, cosine, sine);
          key[i] = turned_channel(&a, patch, KEY_PART, head, channel, cosine, sine);
        }
      }
      queries.quads[half][step][LANE] = packed_quad(query);
      pairs.keys.quads[half][step][LANE] = packed_quad(key);
    }
  }

  UNROLLED (step, VALUE_STEPS) {
    float values[QUAD] = {};
    UNROLLED (i, QUAD) {
      int patch = group * GROUP_PATCHES + scored_patch(i);
      if (patch < a.span.count) {
        values[i] = biased_channel(&a, patch, VALUE_PART, head, MMA_COLUMNS * step + LINE);
      }
    }
    pairs.values[step][LANE] = packed_quad(values);
  }
}
#endif

#ifdef BUILD_TOWER_ATTEND
using PairTile = PairGroup[TILE_GROUPS];
static_assert(2 * sizeof(PairTile) <= SHARED_BYTES, "the launcher's sum is out of date");

// A lane's part of one group of queries. Of each four sums, two are its top query's and two its bottom query's.
struct Attending {
  uint2 quads[2][DEPTH_STEPS];
  float scores[TILE_GROUPS][2][MMA_LANE_SUMS];  // with the first and the last eight keys of each group
  float sums[VALUE_STEPS][MMA_LANE_SUMS];
  float top[2];
  float lane_total[2];
};

INLINE void stage_tile(PairTile& tile, const PairGroup* source) {
  FOR_THREADS (piece, sizeof(PairTile) / WIDE_BYTES) {
    copy_async((u8*)tile + WIDE_BYTES * piece, (const u8*)source + WIDE_BYTES * piece);
  }
}

INLINE void score_tile(Attending (&own)[WARP_GROUPS], const PairTile& tile) {
  UNROLLED (group, TILE_GROUPS) {
    UNROLLED (half, 2) {
      UNROLLED (n, WARP_GROUPS) {
        UNROLLED (i, MMA_LANE_SUMS) {
          own[n].scores[group][half][i] = 0;
        }
      }
      UNROLLED (step, DEPTH_STEPS) {
        uint2 key = tile[group].keys.quads[half][step][LANE];
        UNROLLED (n, WARP_GROUPS) {
          uint2 top = own[n].quads[0][step];
          uint2 bottom = own[n].quads[1][step];
          tensor_multiply(own[n].scores[group][half], top.x, bottom.x, top.y, bottom.y, key.x, key.y);
        }
      }
    }
  }
}

// Calls visit(score, patch) on each of the lane's scores of its top (0) or bottom (1) query.
template <class Visit>
INLINE void each_score(Attending& own, int query, Visit visit) {
  UNROLLED (group, TILE_GROUPS) {
    UNROLLED (i, MMA_LANE_SUMS) {
      visit(own.scores[group][i / 2][2 * query + i % 2], GROUP_PATCHES * group + scored_patch(i));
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
  UNROLLED (round, 2) {  // over the line's four lanes
    top = fmaxf(top, shuffle_xor_float(top, 1 << round));
  }

  float rescale = quick_exp(scale * own.top[query] - scale * top);
  float total = own.lane_total[query] * rescale;
  each_score(own, query, [&](float& score, int) {
    score = quick_exp(fmaf(score, scale, -scale * top));
    total += score;
  });
  own.top[query] = top;
  own.lane_total[query] = total;
  UNROLLED (step, VALUE_STEPS) {
    own.sums[step][2 * query] *= rescale;
    own.sums[step][2 * query + 1] *= rescale;
  }
}

INLINE void add_values(Attending (&own)[WARP_GROUPS], const PairTile& tile) {
  UNROLLED (group, TILE_GROUPS) {
    uint4 shares[WARP_GROUPS];
    UNROLLED (n, WARP_GROUPS) {
      const float* first = own[n].scores[group][0];
      const float* last = own[n].scores[group][1];
      shares[n] = {pack_halves(first[0], first[1]), pack_halves(first[2], first[3]), pack_halves(last[0], last[1]),
                   pack_halves(last[2], last[3])};
    }
    UNROLLED (step, VALUE_STEPS) {
      uint2 values = tile[group].values[step][LANE];
      UNROLLED (n, WARP_GROUPS) {
        tensor_multiply(own[n].sums[step], shares[n].x, shares[n].y, shares[n].z, shares[n].w, values.x, values.y);
      }
    }
  }
}

INLINE void store_results(const TowerAttention& a, const Attending& own, int group) {
  UNROLLED (query, 2) {
    float factor = 1.f / lane_sum<LINE_LANES>(own.lane_total[query]);
    int patch = group * GROUP_PATCHES + query * MMA_HALF_ROWS + LINE;
    if (patch < a.span.count) {
      u16* out = a.out + ((u64)patch * HEADS + blockIdx.z) * HEAD_SIZE + 2 * LANE_IN_LINE;
      UNROLLED (step, VALUE_STEPS) {
        const float* sums = own.sums[step] + 2 * query;
        *(u32*)(out + MMA_COLUMNS * step) = pack_halves(sums[0] * factor, sums[1] * factor);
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
    UNROLLED (half, 2) {
      own[n].top[half] = LOWEST_FLOAT;
      UNROLLED (step, DEPTH_STEPS) {
        own[n].quads[half][step] = group.quads[half][step][LANE];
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
      UNROLLED (query, 2) {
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
