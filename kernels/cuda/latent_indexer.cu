// The index_choose step (latent.h): index_score scores compressed rows, and index_select keeps the best.
//
// `scores` is numbered by the rows of the launch, since a pass takes a few rows at a time.
#include "latent.cuh"
#include "select_blocks.cuh"
#include "tile.cuh"

// The compressed rows that take part in one row's choice.
struct Contenders {
  int visible;
  int count;              // 0 if there is nothing to choose
  const i32* candidates;  // null if all visible rows take part

  METHOD int at(int i) const {
    return CANDIDATE_ROLE == CANDIDATES_USED && candidates ? candidate_row(candidates, i, MAX(CANDIDATE_SIZE, 1)) : i;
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

#ifdef BUILD_INDEX_SCORE
constexpr int LANE_OCTETS = INDEX_SIZE / LINE_VALUES;
constexpr int WARP_KEYS = KEY_TILES * MMA_ROWS;

// A warp's keys, as the rows of KEY_TILES tiles.
using Keys = uint4[KEY_TILES][LANE_OCTETS][LANE_ROWS];

// The warp scores its keys for one row. The heads are the tiles' columns, so their sum is one along a line.
INLINE void score_keys(float* out, const Keys& keys, const u16* queries, const float* weights) {
  float scores[KEY_TILES][LANE_ROWS] = {};
  UNROLLED (head_tile, CEIL_DIV(INDEX_HEADS, MMA_COLUMNS)) {
    int first_head = head_tile * MMA_COLUMNS;
    const uint4* query = (const uint4*)(queries + MIN(first_head + (int)LINE, INDEX_HEADS - 1) * INDEX_SIZE);
    SumTile products[KEY_TILES] = {};
    UNROLLED (octet, LANE_OCTETS) {
      uint4 b = query[LINE_LANES * octet + LANE_IN_LINE];
      UNROLLED (tile, KEY_TILES) {
        multiply_octets(products[tile], keys[tile][octet], b);
      }
    }
    UNROLLED (i, ROW_SUMS) {
      int head = first_head + tile_column(i);
      float weight = INDEX_HEADS % MMA_COLUMNS == 0 || head < INDEX_HEADS ? weights[head] : 0.f;
      UNROLLED (tile, KEY_TILES) {
        UNROLLED (r, LANE_ROWS) {
          scores[tile][r] = fmaf(weight, fmaxf(products[tile].at[r][i], 0.f), scores[tile][r]);
        }
      }
    }
  }
  UNROLLED (tile, KEY_TILES) {
    UNROLLED (r, LANE_ROWS) {
      float score = line_sum(scores[tile][r]);
      if (LANE_IN_LINE == (tile * LANE_ROWS + r) % LINE_LANES) {
        out[tile * MMA_ROWS + tile_row(r)] = score;
      }
    }
  }
}

// A block takes BLOCK_ROWS rows, which must share their keys. The warps of all blocks along x take turns with those
// keys, and each holds WARP_KEYS in its registers while it goes through the rows. One row is bound by reading the keys,
// and many by the tensor cores. A row also gets scores past its last key, which nothing reads.
template <class Arguments>
KERNEL void index_score(const Arguments& arguments) {
  static_assert(BLOCK_ROWS == 1 || (IS_PREFILL && CANDIDATE_ROLE != CANDIDATES_USED));
  static_assert(MOST_SCORES % WARP_KEYS == 0 && INDEX_SIZE % LINE_VALUES == 0);
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  int first_row = blockIdx.y * BLOCK_ROWS;
  if (first_row >= rows.count()) {
    return;
  }
  // With one row the compiler is to see no loop over rows, out of which it would move work until RDNA3 spills.
  int last_row = BLOCK_ROWS == 1 ? first_row : MIN(first_row + BLOCK_ROWS, rows.count()) - 1;
  Contenders contenders = contenders_of(a, rows, last_row);
  const i32* page_table = page_table_of(a, rows.at(last_row));
  int stride = gridDim.x * WARPS * WARP_KEYS;
  for (int first_key = (blockIdx.x * WARPS + WARP) * WARP_KEYS; first_key < contenders.count; first_key += stride) {
    Keys keys;
    UNROLLED (tile, KEY_TILES) {
      UNROLLED (r, LANE_ROWS) {
        int number = contenders.at(MIN(first_key + tile * MMA_ROWS + (int)tile_row(r), contenders.count - 1));
        const uint4* key = (const uint4*)compressed_key(&a, page_table, number, RATIO, INDEX_SIZE);
        UNROLLED (octet, LANE_OCTETS) {
          keys[tile][octet][r] = load_once(key + LINE_LANES * octet + LANE_IN_LINE);
        }
      }
    }
#pragma unroll 1
    for (int row = first_row; row <= last_row; row++) {
      u64 first_head = rows.index(row) * INDEX_HEADS;
      score_keys(a.scores + (u64)row * ROW_SCORES + first_key, keys, a.index_queries + first_head * INDEX_SIZE,
                 a.index_weights + first_head);
    }
  }
}
#endif

#ifdef BUILD_INDEX_SELECT
// The whole block lists the best of the older blocks of rows, and then the newest block.
INLINE void choose_candidates(i32* candidates, float* scores, int visible) {
  constexpr int SIZE = MAX(CANDIDATE_SIZE, 1);
  int older_blocks = (visible - 1) / SIZE;
  float* block_scores = scores + MOST_SCORES;
#pragma unroll 4
  FOR_THREADS (block, older_blocks) {
    float best = LOWEST_FLOAT;
    UNROLLED (quad, SIZE / QUAD) {
      float4 v = quad_at(scores + block * SIZE + QUAD * quad);
      best = fmaxf(best, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)));
    }
    block_scores[block] = best;
  }
  __syncthreads();
  select_blocks<MAX(CANDIDATE_BUDGET - 1, 1)>(block_scores, older_blocks, candidates);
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
  float* scores = a.scores + (u64)row * ROW_SCORES;
  if (CANDIDATE_ROLE == CANDIDATES_MADE && blockIdx.x == 1) {
    if (has_too_many_blocks(contenders.visible, CANDIDATE_SIZE, CANDIDATE_BUDGET)) {
      choose_candidates(rows.carried(a.candidates, row), scores, contenders.visible);
    }
  } else if (contenders.count != 0) {
    i32* chosen = rows.carried(a.chosen, row);
    select_blocks<INDEX_BUDGET>(scores, contenders.count, chosen);
    if (CANDIDATE_ROLE == CANDIDATES_USED) {
      __syncthreads();
      FOR_THREADS (i, INDEX_BUDGET) {
        chosen[i] = contenders.at(chosen[i]);
      }
    }
  }
}
#endif
