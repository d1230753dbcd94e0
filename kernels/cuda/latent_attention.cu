// The latent_attend step (latent.h), on the tensor cores. q and out are [row][HEADS][HEAD_SIZE].
//
// A row's heads all read the same records, each of which is both key and value. So the heads are the rows of the tiles
// (tile.cuh), and a block stages TILE_TOKENS records at a time for HEAD_TILES * 16 of them, with an online softmax.
// A head is too long for one warp's registers, so PARTS warps share its channels, and add up their parts of its scores.
//
// In a pass, a block takes all of a row's records, and is bound by the tensor cores. A window has too few rows to fill
// the card. There, blockIdx.z takes SPLIT_TOKENS of the records, and latent_join joins the splits.
#include "latent.cuh"
#include "tile.cuh"

constexpr int MOST_RECORDS = SLIDING_WINDOW + INDEX_BUDGET;
constexpr int SPLITS = CEIL_DIV(MOST_RECORDS, SPLIT_TOKENS);

// One head's result for one split.
struct alignas(WIDE_BYTES) Partial {
  float sums[HEAD_SIZE];  // of the values, weighted by exp(score - top)
  float top;
  float total;  // of those weights
};

INLINE int recent_count(Row row) { return MIN(row.position + 1, SLIDING_WINDOW); }
INLINE int record_count(Row row) { return recent_count(row) + MIN(visible_rows(row.position, RATIO), INDEX_BUDGET); }

INLINE Partial* partials_of(const Latent& a, int row, int head) {
  return (Partial*)a.partial + (row * HEADS + head) * SPLITS;
}

#ifdef BUILD_LATENT_ATTEND
constexpr int HEAD_OCTETS = HEAD_SIZE / OCTET;
constexpr int PART_OCTETS = HEAD_OCTETS / PARTS;
constexpr int TOKEN_TILES = TILE_TOKENS / MMA_COLUMNS;
constexpr int SQUARES = TILE_TOKENS / MMA_ROWS;
constexpr int STAGES = 2;
static_assert(WARPS == HEAD_TILES * PARTS && PART_OCTETS % MMA_COLUMNS == 0);

// How many octets of its part a lane reads of a key, whose octets go round its line, and of a value, whose octets go
// round the lines.
constexpr int LANE_KEY_OCTETS = PART_OCTETS / LINE_LANES;
constexpr int LANE_VALUE_OCTETS = PART_OCTETS / MMA_COLUMNS;

using Records = uint4[TILE_TOKENS][HEAD_OCTETS + 1];  // The odd pitch starts neighbours in different banks.

struct Shared {
  Records records[STAGES];
  float scores[WARPS][TOKEN_TILES][LANE_ROWS][ROW_SUMS][WARP_SIZE];  // each warp's part
  const u16* addresses[ROUND_UP(MIN(SPLIT_TOKENS, MOST_RECORDS), TILE_TOKENS)];
  Turn turns[ROTATED / 2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");

// sums[j][i].at[r][k] is value i of the part's octet MMA_COLUMNS * j + tile_column(k).
using ValueSums = SumTile[LANE_VALUE_OCTETS][OCTET];

// A head's `top` follows its scores only when one exceeds it by this much, so the sums are seldom rescaled. Weights
// then reach e^5, which fp16 holds as precisely as 1.
constexpr float TOP_SLACK = 5.f;

// The online softmax of a lane's heads.
struct Softmax {
  float top[LANE_ROWS];
  float lane_total[LANE_ROWS];
};

INLINE int first_octet_of_part() { return WARP % PARTS * PART_OCTETS; }
INLINE int head_of(int r) { return (blockIdx.x * HEAD_TILES + WARP / PARTS) * MMA_ROWS + tile_row(r); }

// Returns a lane's i-th octet of a query or a key. A line takes every other one, and its neighbour the banks between.
INLINE int key_octet(int i) { return first_octet_of_part() + 2 * (i / 2 * LINE_LANES + LANE_IN_LINE) + i % 2; }

// Returns the i-th record of a row: first the keys of its sliding window, and then compressed rows.
template <class Rows>
INLINE const u16* record_of(const Latent& a, const Rows& rows, int i) {
  Row row = rows.at(blockIdx.y);
  if (RATIO == 0 || i < recent_count(row)) {
    return IS_PREFILL ? a.span_keys + (EARLIER_KEYS + rows.index(blockIdx.y) - i) * HEAD_SIZE
                      : recent_key(&a, row.slot, row.position - i, RING_ROWS, HEAD_SIZE);
  }
  int number = i - recent_count(row);
  if (visible_rows(row.position, RATIO) > INDEX_BUDGET) {
    number = load_fresh(rows.carried(a.chosen, blockIdx.y) + number);
  }
  return compressed_row(&a, page_table_of(a, row), number, ROW_TOKENS, HEAD_SIZE);
}

// The block starts to copy a tile of records. A warp takes one at a time.
INLINE void stage_records(Shared& shared, int tile) {
  UNROLLED (pass, CEIL_DIV(TILE_TOKENS, WARPS)) {
    int token = pass * WARPS + WARP;
    if (TILE_TOKENS % WARPS == 0 || token < TILE_TOKENS) {
      const uint4* record = (const uint4*)shared.addresses[tile * TILE_TOKENS + token];
      FOR_LANES (octet, HEAD_OCTETS) {
        copy_async((u8*)&shared.records[tile % STAGES][token][octet], (const u8*)(record + octet));
      }
    }
  }
}

// Returns an octet of a head's query, rotated and in fp16.
INLINE uint4 query_octet(const Activation* head, int octet, const Turn* turns) {
  auto quad_of = [&](int column) {
    float4 v = rotated_quad<HEAD_SIZE>(load_quad(head + column), column, [&](int pair) { return turns[pair]; });
    return saturated(v);
  };
  float4 low = quad_of(OCTET * octet);
  float4 high = quad_of(OCTET * octet + QUAD);
  return {pack_halves(low.x, low.y), pack_halves(low.z, low.w), pack_halves(high.x, high.y),
          pack_halves(high.z, high.w)};
}

// The whole block finds the scores of a tile. The warps that share a head all get the same bits.
INLINE void score_records(SumTile* scores, Shared& shared, const Records& records,
                          const uint4 (&queries)[LANE_KEY_OCTETS][LANE_ROWS]) {
  UNROLLED (i, LANE_KEY_OCTETS) {
    UNROLLED (n, TOKEN_TILES) {
      multiply_octets(scores[n], queries[i], records[MMA_COLUMNS * n + LINE][key_octet(i)]);
    }
  }
  if (PARTS == 1) {
    return;
  }
  UNROLLED (n, TOKEN_TILES) {
    FOR_TILE (r, i) {
      shared.scores[WARP][n][r][i][LANE] = scores[n].at[r][i];
    }
  }
  __syncthreads();
  UNROLLED (n, TOKEN_TILES) {
    FOR_TILE (r, i) {
      scores[n].at[r][i] = 0;
      UNROLLED (part, PARTS) {
        scores[n].at[r][i] += shared.scores[WARP / PARTS * PARTS + part][n][r][i][LANE];
      }
    }
  }
}

// Turns the scores of a tile's first `count` records into their weights, and rescales the sums if a top has risen.
INLINE void advance_softmax(Softmax& softmax, SumTile* scores, int count, ValueSums& sums) {
  float scale = 1.f / sqrtf(HEAD_SIZE);
  float rescale[LANE_ROWS];
  bool has_new_top = false;
  UNROLLED (r, LANE_ROWS) {
    float top = softmax.top[r];
    UNROLLED (n, TOKEN_TILES) {
      UNROLLED (i, ROW_SUMS) {
        float& score = scores[n].at[r][i];
        score = MMA_COLUMNS * n + (int)tile_column(i) < count ? score * scale : LOWEST_FLOAT;
        top = fmaxf(top, score);
      }
    }
    top = line_max(top);
    top = top > softmax.top[r] + TOP_SLACK ? top : softmax.top[r];
    rescale[r] = quick_exp(softmax.top[r] - top);
    has_new_top |= top != softmax.top[r];
    softmax.top[r] = top;
    softmax.lane_total[r] *= rescale[r];
    UNROLLED (n, TOKEN_TILES) {
      UNROLLED (i, ROW_SUMS) {
        scores[n].at[r][i] = quick_exp(scores[n].at[r][i] - top);
        softmax.lane_total[r] += scores[n].at[r][i];
      }
    }
  }
  if (warp_max((u32)has_new_top)) {
    UNROLLED (j, LANE_VALUE_OCTETS) {
      UNROLLED (value, OCTET) {
        FOR_TILE (r, i) {
          sums[j][value].at[r][i] *= rescale[r];
        }
      }
    }
  }
}

// Adds the records of a tile to the sums, times their weights.
INLINE void add_values(ValueSums& sums, const Records& records, const SumTile* weights) {
  constexpr u32 LOW_HALVES = 0x5410;  // selectors of pick_bytes()
  constexpr u32 HIGH_HALVES = 0x7632;
  HalfPiece shares[SQUARES][LANE_ROWS];
  UNROLLED (square, SQUARES) {
    UNROLLED (r, LANE_ROWS) {
      float floats[LANE_DEPTH];
      UNROLLED (i, LANE_DEPTH) {
        floats[i] = weights[square * SQUARE_TILES + i / ROW_SUMS].at[r][i % ROW_SUMS];
      }
      shares[square][r] = half_piece(floats);
    }
  }
  UNROLLED (square, SQUARES) {
    UNROLLED (j, LANE_VALUE_OCTETS) {
      uint4 octets[LANE_DEPTH];
      UNROLLED (i, LANE_DEPTH) {
        octets[i] = records[square * MMA_ROWS + square_column(i)][first_octet_of_part() + MMA_COLUMNS * j + LINE];
      }
      // A product takes the same value of each line's octet as its columns, so no values have to change lanes.
      UNROLLED (value, OCTET) {
        HalfPiece b;
        UNROLLED (pair, LANE_DEPTH / 2) {
          b.pair[pair] = pick_bytes((&octets[2 * pair].x)[value / 2], (&octets[2 * pair + 1].x)[value / 2],
                                    value % 2 == 0 ? LOW_HALVES : HIGH_HALVES);
        }
        multiply_pieces(sums[j][value], shares[square], b);
      }
    }
  }
}

// In a pass this stores the finished results, and in a window those of the block's split.
INLINE void store_results(const Latent& a, u64 index, const ValueSums& sums, const Softmax& softmax,
                          const Turn* turns) {
  auto turn_back = [&](int pair) { return Turn{turns[pair].cosine, -turns[pair].sine}; };
  UNROLLED (r, LANE_ROWS) {
    float total = line_sum(softmax.lane_total[r]);
    int head = head_of(r);
    if (head >= HEADS) {
      continue;
    }
    Partial* partial = partials_of(a, index, head) + blockIdx.z;
    if (!IS_PREFILL && WARP % PARTS == 0 && LANE_IN_LINE == 0) {
      partial->top = softmax.top[r];
      partial->total = total;
    }
    UNROLLED (j, LANE_VALUE_OCTETS) {
      UNROLLED (k, ROW_SUMS) {
        UNROLLED (quad, OCTET / QUAD) {
          int column = OCTET * (first_octet_of_part() + MMA_COLUMNS * j + tile_column(k)) + QUAD * quad;
          const SumTile* of_quad = sums[j] + QUAD * quad;
          float4 v = {of_quad[0].at[r][k], of_quad[1].at[r][k], of_quad[2].at[r][k], of_quad[3].at[r][k]};
          if (IS_PREFILL) {
            v = rotated_quad<HEAD_SIZE>(times(v, 1.f / total), column, turn_back);
            store_quad((Activation*)a.out + (index * HEADS + head) * HEAD_SIZE + column, v);
          } else {
            store_quad(partial->sums + column, v);
          }
        }
      }
    }
  }
}

// blockIdx.y is the row. Heads past the last repeat it, and are not stored.
//
// In a window, the kernel before this one must write nothing but q. So the first records are on their way while it
// runs.
template <class Arguments>
KERNEL void latent_attend(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  Shared& shared = *(Shared*)dynamic_shared();
  int first_record = blockIdx.z * SPLIT_TOKENS;
  if (blockIdx.y >= rows.count() || first_record >= record_count(rows.at(blockIdx.y))) {
    rows.await();
    return;
  }
  Row row = rows.at(blockIdx.y);
  u64 index = rows.index(blockIdx.y);
  int count = MIN(record_count(row) - first_record, SPLIT_TOKENS);
  int tiles = CEIL_DIV(count, TILE_TOKENS);
  FOR_THREADS (i, tiles * TILE_TOKENS) {
    shared.addresses[i] = record_of(a, rows, first_record + MIN(i, count - 1));
  }
  FOR_THREADS (pair, ROTATED / 2) {
    shared.turns[pair] = turn_of(a, pair, row.position);
  }
  __syncthreads();
#pragma unroll 1
  for (int tile = 0; tile < MIN(tiles, STAGES); tile++) {
    stage_records(shared, tile);
  }
  Softmax softmax;
  UNROLLED (r, LANE_ROWS) {
    bool has_sink = blockIdx.z == 0;
    softmax.top[r] = has_sink ? a.sinks[MIN(head_of(r), HEADS - 1)] : LOWEST_FLOAT;
    softmax.lane_total[r] = has_sink && LANE_IN_LINE == 0 ? 1.f : 0.f;
  }
  rows.await();

  uint4 queries[LANE_KEY_OCTETS][LANE_ROWS];
  UNROLLED (r, LANE_ROWS) {
    const Activation* query = (const Activation*)a.q + (index * HEADS + MIN(head_of(r), HEADS - 1)) * HEAD_SIZE;
    UNROLLED (i, LANE_KEY_OCTETS) {
      queries[i][r] = query_octet(query, key_octet(i), shared.turns);
    }
  }

  ValueSums sums = {};
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile++) {
    wait_for_copies();
    __syncthreads();
    if (tile > 0 && tile + 1 < tiles) {
      stage_records(shared, tile + 1);
    }
    const Records& records = shared.records[tile % STAGES];
    SumTile scores[TOKEN_TILES] = {};
    score_records(scores, shared, records, queries);
    advance_softmax(softmax, scores, count - tile * TILE_TOKENS, sums);
    add_values(sums, records, scores);
  }
  store_results(a, index, sums, softmax, shared.turns);
}
#endif

#ifdef BUILD_LATENT_JOIN
// A block takes head blockIdx.x of row blockIdx.y, and a thread takes a quad. It is bound by latency.
KERNEL void latent_join(const Latent& a) {
  __shared__ Turn turns_back[ROTATED / 2];
  bool has_row = blockIdx.y < a.window->rows;
  Row row = has_row ? a.window->row[blockIdx.y] : Row{};
  FOR_THREADS (pair, ROTATED / 2) {
    turns_back[pair] = turn_of(a, pair, -row.position);
  }
  __syncthreads();
  await_inputs();
  int column = QUAD * threadIdx.x;
  if (!has_row || column >= HEAD_SIZE) {
    return;
  }
  int splits = CEIL_DIV(record_count(row), SPLIT_TOKENS);
  const Partial* partials = partials_of(a, blockIdx.y, blockIdx.x);
  float top = LOWEST_FLOAT;
  UNROLLED (split, SPLITS) {
    top = fmaxf(top, partials[MIN(split, splits - 1)].top);
  }
  float4 sum = {};
  float total = 0;
  UNROLLED (split, SPLITS) {
    const Partial& partial = partials[MIN(split, splits - 1)];
    float weight = split < splits ? quick_exp(partial.top - top) : 0.f;
    sum = multiply_add(weight, quad_at(partial.sums + column), sum);
    total = fmaf(weight, partial.total, total);
  }
  float4 result = rotated_quad<HEAD_SIZE>(times(sum, 1.f / total), column, [&](int pair) { return turns_back[pair]; });
  store_quad((float*)a.out + (blockIdx.y * HEADS + blockIdx.x) * HEAD_SIZE + column, result);
}
#endif
