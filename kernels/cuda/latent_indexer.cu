// The index_choose step (latent.h): one kernel scores compressed rows, and index_select keeps the best.
//
// index_score takes one row at a time, and index_score_span many rows that share their keys. Both also leave the best
// score of each group of GROUP_KEYS, so that in a long context index_select reads only a few of the scores.
//
// `scores` is numbered by the rows of the launch, since a pass takes a few rows at a time.
#include "latent.cuh"
#include "select_blocks.cuh"
#include "tile.cuh"

constexpr int GROUP_KEYS = WARP_SIZE;
constexpr int CANDIDATE_KEYS = MAX(CANDIDATE_SIZE, 1);

// One row's part of `scores`. It may also get scores past its last key, which nothing reads.
struct RowScores {
  float of_keys[MOST_SCORES];
  float of_blocks[CANDIDATE_ROLE == CANDIDATES_MADE ? MOST_SCORES / CANDIDATE_KEYS : QUAD];
  float of_groups[MOST_SCORES / GROUP_KEYS];
  float of_finalists[(INDEX_BUDGET + 1) * GROUP_KEYS];
};
static_assert(sizeof(RowScores) <= ROW_SCORES * sizeof(float), "the launcher's sum is out of date");
static_assert(MOST_SCORES % (QUAD * GROUP_KEYS) == 0 && GROUP_KEYS % CANDIDATE_KEYS == 0);

INLINE RowScores& scores_of(const Latent& a, int row) { return *(RowScores*)(a.scores + (u64)row * ROW_SCORES); }

// The compressed rows that take part in one row's choice.
struct Contenders {
  int visible;
  int count;              // 0 if there is nothing to choose
  const i32* candidates;  // null if all visible rows take part

  METHOD int at(int i) const {
    return CANDIDATE_ROLE == CANDIDATES_USED && candidates ? candidate_row(candidates, i, CANDIDATE_KEYS) : i;
  }
};

template <class Rows>
INLINE Contenders contenders_of(const Latent& a, const Rows& rows, int row) {
  int visible = visible_rows(rows.at(row).position, RATIO);
  if (CANDIDATE_ROLE == CANDIDATES_USED && has_too_many_blocks(visible, CANDIDATE_SIZE, CANDIDATE_BUDGET)) {
    return {visible, candidate_rows(visible, CANDIDATE_SIZE, CANDIDATE_BUDGET), rows.carried(a.candidates, row)};
  }
  return {visible, visible > INDEX_BUDGET ? visible : 0, nullptr};
}

#if defined BUILD_INDEX_SCORE || defined BUILD_INDEX_SCORE_SPAN
// The heads are the rows of the tiles (tile.cuh) and the keys their columns. A key's octet is then an operand as it is
// loaded. The other way round, NVIDIA's compiler spends two moves on each product.
constexpr int HEAD_TILES = CEIL_DIV(INDEX_HEADS, MMA_ROWS);
constexpr int GROUP_TILES = GROUP_KEYS / MMA_COLUMNS;
constexpr int LANE_OCTETS = INDEX_SIZE / LINE_VALUES;
static_assert(INDEX_SIZE % LINE_VALUES == 0);

INLINE int octet_of_lane(int i) { return LINE_LANES * i + LANE_IN_LINE; }

// A lane's part of one row's queries and their weights, which a warp keeps in its registers.
struct Query {
  uint4 octets[HEAD_TILES][LANE_OCTETS][LANE_ROWS];
  float weights[HEAD_TILES][LANE_ROWS];
};

// Heads past the last repeat it, with a weight of 0.
INLINE void load_query(Query& query, const Latent& a, u64 index) {
  UNROLLED (tile, HEAD_TILES) {
    UNROLLED (r, LANE_ROWS) {
      int own_head = tile * MMA_ROWS + tile_row(r);
      u64 head = index * INDEX_HEADS + MIN(own_head, INDEX_HEADS - 1);
      query.weights[tile][r] = own_head < INDEX_HEADS ? a.index_weights[head] : 0.f;
      UNROLLED (i, LANE_OCTETS) {
        query.octets[tile][i][r] = ((const uint4*)(a.index_queries + head * INDEX_SIZE))[octet_of_lane(i)];
      }
    }
  }
}

// A lane's part of its line's key.
using Key = uint4[LANE_OCTETS];

// What a line's heads add to the scores of a group's keys, for the lane's columns.
using ScoreParts = float[GROUP_TILES][ROW_SUMS];

// The warp scores a tile of keys, and adds to that tile's `parts`.
INLINE void score_tile(float* parts, const Key& key, const Query& query) {
  SumTile products[HEAD_TILES] = {};
  UNROLLED (i, LANE_OCTETS) {
    UNROLLED (tile, HEAD_TILES) {
      multiply_octets(products[tile], query.octets[tile][i], key[i]);
    }
  }
  UNROLLED (tile, HEAD_TILES) {
    FOR_TILE (r, i) {
      parts[i] = fmaf(query.weights[tile][r], fmaxf(products[tile].at[r][i], 0.f), parts[i]);
    }
  }
}

// The warp adds up the scores of a group, and stores them and the best of them.
INLINE void store_group(RowScores& scores, int group, ScoreParts& parts) {
  ColumnSum score = spread_column_sums((float*)parts);
  int key = score.index / ROW_SUMS * MMA_COLUMNS + tile_column(score.index % ROW_SUMS);
  scores.of_keys[group * GROUP_KEYS + key] = score.sum;
  scores.of_groups[group] = warp_max(score.sum);  // by all lanes, since a branch would hold the next products up
}
#endif

#ifdef BUILD_INDEX_SCORE
// blockIdx.y is the row, and the warps of all blocks along x take turns with its groups. It is bound by reading the
// keys, which go straight into registers.
template <class Arguments>
KERNEL void index_score(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  int row = blockIdx.y;
  if (row >= rows.count()) {
    return;
  }
  Contenders contenders = contenders_of(a, rows, row);
  int groups = CEIL_DIV(contenders.count, GROUP_KEYS);
  int first_group = WARP * gridDim.x + blockIdx.x;  // So a short context too is spread over the card.
  if (first_group >= groups) {
    return;
  }
  const i32* page_table = page_table_of(a, rows.at(row));
  Query query;
  load_query(query, a, rows.index(row));
#pragma unroll 1
  for (int group = first_group; group < groups; group += WARPS * gridDim.x) {
    Key keys[GROUP_TILES];
    UNROLLED (tile, GROUP_TILES) {
      int number = contenders.at(MIN(group * GROUP_KEYS + tile * MMA_COLUMNS + (int)LINE, contenders.count - 1));
      const uint4* key = (const uint4*)compressed_key(&a, page_table, number, RATIO, INDEX_SIZE);
      UNROLLED (i, LANE_OCTETS) {
        keys[tile][i] = load_once(key + octet_of_lane(i));
      }
    }
    ScoreParts parts = {};
    UNROLLED (tile, GROUP_TILES) {
      score_tile(parts[tile], keys[tile], query);
    }
    store_group(scores_of(a, row), group, parts);
  }
}
#endif

#ifdef BUILD_INDEX_SCORE_SPAN
constexpr int WARP_ROWS = BLOCK_ROWS / WARPS;
constexpr int KEY_OCTETS = INDEX_SIZE / OCTET;
constexpr int STAGE_GROUPS = 2;
constexpr int STAGE_KEYS = STAGE_GROUPS * GROUP_KEYS;
constexpr int STAGES = 2;
constexpr int UNROLLED_GROUPS = IS_AMD ? 1 : STAGE_GROUPS;  // RDNA3 would spill with more.

// A warp copies this many of a stage's keys. They lie side by side in one page.
constexpr int COPIED_KEYS = STAGE_KEYS / WARPS;
static_assert(PAGE_TOKENS / RATIO % COPIED_KEYS == 0 && MOST_SCORES % STAGE_KEYS == 0);

// The padding puts the lanes that read at the same time into different banks.
using StagedKeys = uint4[STAGE_KEYS][KEY_OCTETS + (IS_AMD ? 1 : LINE_LANES)];

INLINE void stage_keys(StagedKeys& staged_keys, const uint4* warps_keys) {
  UNROLLED (pass, COPIED_KEYS * KEY_OCTETS / WARP_SIZE) {
    int i = pass * WARP_SIZE + LANE;
    copy_async((u8*)&staged_keys[WARP * COPIED_KEYS + i / KEY_OCTETS][i % KEY_OCTETS], (const u8*)(warps_keys + i));
  }
}

// The warp scores one of a stage's groups for each of its rows.
INLINE void score_staged_group(ScoreParts* parts, const StagedKeys& staged_keys, int group, const Query* queries) {
  UNROLLED (tile, GROUP_TILES) {
    Key key;
    UNROLLED (i, LANE_OCTETS) {
      key[i] = staged_keys[group * GROUP_KEYS + tile * MMA_COLUMNS + LINE][octet_of_lane(i)];
    }
    UNROLLED (row, WARP_ROWS) {
      score_tile(parts[row][tile], key, queries[row]);
    }
  }
}

// A block takes BLOCK_ROWS rows, and each of its warps holds the queries of WARP_ROWS. The blocks along x take turns
// with the keys, a stage at a time. It is bound by the tensor cores. Rows past the span's last repeat it.
KERNEL void index_score_span(const PromptLatent& arguments) {
  static_assert(CANDIDATE_ROLE != CANDIDATES_USED, "those rows do not share their keys");
  __shared__ StagedKeys staged_keys[STAGES];
  const Latent& a = arguments.step;
  auto rows = rows_of(arguments);
  int first_row = blockIdx.y * BLOCK_ROWS;
  int last_row = MIN(first_row + BLOCK_ROWS, rows.count()) - 1;
  int count = contenders_of(a, rows, last_row).count;
  int stages = CEIL_DIV(count, STAGE_KEYS);
  if (blockIdx.x >= stages) {
    return;
  }
  const i32* page_table = page_table_of(a, rows.at(last_row));
  auto warps_keys_of = [&](int stage) {
    int number = MIN(stage * STAGE_KEYS + (int)WARP * COPIED_KEYS, (count - 1) / COPIED_KEYS * COPIED_KEYS);
    return (const uint4*)compressed_key(&a, page_table, number, RATIO, INDEX_SIZE);
  };
  stage_keys(staged_keys[0], warps_keys_of(blockIdx.x));
  const uint4* next_keys = warps_keys_of(blockIdx.x + gridDim.x);  // The page table is read a stage ahead of the keys.

  auto row_of_warp = [&](int i) { return MIN(first_row + (int)WARP * WARP_ROWS + i, last_row); };
  Query queries[WARP_ROWS];
  UNROLLED (i, WARP_ROWS) {
    load_query(queries[i], a, rows.index(row_of_warp(i)));
  }

  int turn = 0;
#pragma unroll 1
  for (int stage = blockIdx.x; stage < stages; stage += gridDim.x) {
    wait_for_copies();
    __syncthreads();
    stage_keys(staged_keys[(turn + 1) % STAGES], next_keys);
    next_keys = warps_keys_of(stage + 2 * gridDim.x);
#pragma unroll UNROLLED_GROUPS
    for (int group = 0; group < STAGE_GROUPS; group++) {
      ScoreParts parts[WARP_ROWS] = {};
      score_staged_group(parts, staged_keys[turn], group, queries);
      UNROLLED (i, WARP_ROWS) {
        store_group(scores_of(a, row_of_warp(i)), stage * STAGE_GROUPS + group, parts[i]);
      }
    }
    turn = (turn + 1) % STAGES;
  }
  wait_for_copies();
}
#endif

#ifdef BUILD_INDEX_SELECT
// Choosing groups first costs a selection of its own. That pays if there are this many times as many as are chosen.
constexpr int LEAST_NARROWING = 4;

// Returns the best of the SIZE scores from `scores` on.
template <int SIZE>
INLINE float best_of(const float* scores) {
  if (SIZE == 1) {
    return *scores;
  }
  float best = LOWEST_FLOAT;
  UNROLLED (quad, SIZE / QUAD) {
    float4 v = quad_at(scores + QUAD * quad);
    best = fmaxf(best, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)));
  }
  return best;
}

// The whole block lists the BUDGET best of `count` items, as select_blocks does. An item is ITEM_KEYS neighbouring
// keys, and scores as the best of them. `room` is for the scores of the items that are compared.
//
// An item that is among the best lies in one of the BUDGET best groups, or in the unfinished group at the end. For if
// BUDGET groups come before its own, each has an item that comes before it.
template <int BUDGET, int ITEM_KEYS>
INLINE void select_items(const RowScores& scores, int count, float* room, i32* selected) {
  constexpr int GROUP_ITEMS = GROUP_KEYS / ITEM_KEYS;
  __shared__ i32 best_groups[BUDGET + 1];
  int whole_groups = count / GROUP_ITEMS;
  bool narrows = MOST_SCORES / GROUP_KEYS > LEAST_NARROWING * BUDGET && whole_groups > LEAST_NARROWING * BUDGET;
  if (narrows) {
    select_blocks<BUDGET>(scores.of_groups, whole_groups, best_groups);
    if (threadIdx.x == 0) {
      best_groups[BUDGET] = whole_groups;
    }
    count = BUDGET * GROUP_ITEMS + count % GROUP_ITEMS;
    __syncthreads();
  }
  auto item_of = [&](int i) { return narrows ? best_groups[i / GROUP_ITEMS] * GROUP_ITEMS + i % GROUP_ITEMS : i; };

  const float* compared = scores.of_keys;
  if (narrows || ITEM_KEYS > 1) {
    constexpr int IN_FLIGHT = ITEM_KEYS == 1 ? 8 : 4;  // items of a thread, whose loads precede their stores
    for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
      float best[IN_FLIGHT];
      UNROLLED (i, IN_FLIGHT) {
        best[i] = best_of<ITEM_KEYS>(scores.of_keys + item_of(MIN(first + i * THREADS, count - 1)) * ITEM_KEYS);
      }
      UNROLLED (i, IN_FLIGHT) {
        if (first + i * THREADS < count) {
          room[first + i * THREADS] = best[i];
        }
      }
    }
    compared = room;
    __syncthreads();
  }
  select_blocks<BUDGET>(compared, count, selected);
  if (narrows) {
    __syncthreads();
    FOR_THREADS (i, BUDGET) {
      selected[i] = item_of(selected[i]);
    }
  }
}

// The whole block lists the best of the older blocks of rows, and then the newest block.
INLINE void choose_candidates(i32* candidates, RowScores& scores, int visible) {
  int older_blocks = (visible - 1) / CANDIDATE_KEYS;
  select_items<MAX(CANDIDATE_BUDGET - 1, 1), CANDIDATE_KEYS>(scores, older_blocks, scores.of_blocks, candidates);
  if (threadIdx.x == 0) {
    candidates[CANDIDATE_BUDGET - 1] = older_blocks;
  }
}

// blockIdx.y is the row. The first block along x chooses its compressed rows, and any second one its candidates.
template <class Arguments>
KERNEL void index_select(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  int row = blockIdx.y;
  if (row >= rows.count()) {
    return;
  }
  Contenders contenders = contenders_of(a, rows, row);
  RowScores& scores = scores_of(a, row);
  if (CANDIDATE_ROLE == CANDIDATES_MADE && blockIdx.x == 1) {
    if (has_too_many_blocks(contenders.visible, CANDIDATE_SIZE, CANDIDATE_BUDGET)) {
      choose_candidates(rows.carried(a.candidates, row), scores, contenders.visible);
    }
  } else if (contenders.count != 0) {
    i32* chosen = rows.carried(a.chosen, row);
    select_items<INDEX_BUDGET, 1>(scores, contenders.count, scores.of_finalists, chosen);
    if (CANDIDATE_ROLE == CANDIDATES_USED) {
      __syncthreads();
      FOR_THREADS (i, INDEX_BUDGET) {
        chosen[i] = contenders.at(chosen[i]);
      }
    }
  }
}
#endif
