// PromptAttention (prompt.h): prompt_prepare, the indexer's prompt_score and prompt_select if any, and prompt_attend.
//
// They leave the same KV records and block keys as the kernels of a decode window, but read halves and use the tensor
// cores. tile.cuh says how a warp's lanes share a product.
#include "heads.cuh"
#include "prompt.h"
#include "select_blocks.cuh"
#include "tile.cuh"

INLINE const i32* page_table_of(const PromptAttention& a) { return a.step.page_table + a.span.slot * PAGES; }

#ifdef BUILD_PROMPT_PREPARE
// Even records are keys, and odd ones are values.
INLINE void store_key_or_value(const PromptAttention& a, float* scratch, u64 row, int position, int record) {
  int kv_head = record / 2;
  bool is_value = record % 2 != 0;
  const u16* source = (is_value ? a.v : a.k) + (row * KV_HEADS + kv_head) * HEAD_SIZE;
  if (is_value) {
    FOR_LANES (i, HEAD_SIZE) {
      scratch[i] = half_to_float(source[i]);
    }
  } else {
    prepare_head<HEAD_SIZE>(scratch, a.step, a.step.k_norm, a.span.slot, position,
                            [&](int i) { return half_to_float(source[i]); });
  }
  int page = page_table_of(a)[position / PAGE_TOKENS];
  u8* pair = kv_record(&a.step, page, position, kv_head, PAIR_BYTES);
  if (is_value) {
    store_record<VALUE_TYPE>(pair + KEY_BYTES, scratch);
  } else {
    store_record<KEY_TYPE>(pair, scratch);
  }
}

// Stores the key of the key block that this row ends. Raw keys from before the span are in the ring.
INLINE void store_index_key(const PromptAttention& a, float* scratch, u64 row, int position) {
  const float* ring = of_slot(a.step.index_ring, a.span.slot, a.step.slot_bytes);
  store_block_key(scratch, a.step, a.span.slot, position, [&](int back, int i) {
    return back <= row ? half_to_float(a.index_k[(row - back) * INDEX_SIZE + i])
                       : ring[(position - back) % MAX(RING_ROWS, 1) * INDEX_SIZE + i];
  });
}

// The query is replaced by its prepared form, and is transformed as the keys are.
INLINE void prepare_query(const PromptAttention& a, float* scratch, u64 row, int position, int head) {
  u16* query = a.q + (row * HEADS + head) * Q_PITCH;
  prepare_head<HEAD_SIZE>(scratch, a.step, a.step.q_norm, a.span.slot, position,
                          [&](int i) { return half_to_float(query[i]); });
  each_transformed<KEY_TYPE>(scratch, [&](int i, float x) {
    if (i < HEAD_SIZE) {
      query[i] = float_to_half(x);
    }
  });
}

INLINE void prepare_index_query(const PromptAttention& a, float* scratch, u64 row, int position, int head) {
  u16* query = a.index_q + (row * INDEX_HEADS + head) * INDEX_SIZE;
  prepare_head<INDEX_SIZE>(scratch, a.step, a.step.index_q_norm, a.span.slot, position,
                           [&](int i) { return half_to_float(query[i]); });
  FOR_LANES (i, INDEX_SIZE) {
    query[i] = float_to_half(scratch[i]);
  }
}

// A warp takes one head of row blockIdx.y: the keys and values, the indexer's key, the queries or the indexer's
// queries.
KERNEL void prompt_prepare(const PromptAttention& a) {
  constexpr int INDEX_KEY = 2 * KV_HEADS;
  constexpr int FIRST_QUERY = INDEX_KEY + 1;
  __shared__ float scratches[WARPS][MAX(HEAD_SIZE, INDEX_SIZE)];
  float* scratch = scratches[WARP];
  u64 row = blockIdx.y;
  int head = blockIdx.x * WARPS + WARP;
  int position = a.span.position + row;
  int query = head - FIRST_QUERY;
  if (head < INDEX_KEY) {
    store_key_or_value(a, scratch, row, position, head);
  } else if (head < FIRST_QUERY) {
    if (INDEX_HEADS > 0 && ends_key_block(position)) {
      store_index_key(a, scratch, row, position);
    }
  } else if (query < HEADS && a.q) {
    prepare_query(a, scratch, row, position, query);
  } else if (query - HEADS < INDEX_HEADS && a.q) {
    prepare_index_query(a, scratch, row, position, query - HEADS);
  }
}
#endif

#ifdef BUILD_PROMPT_SCORE
// Returns this lane's i-th octet of one of the indexer's queries or keys. Past the head's end it is zero.
INLINE uint4 lane_octet(const u16* head, int i) {
  bool is_in_head = INDEX_SIZE % LINE_VALUES == 0 || LINE_VALUES * i + LANE_IN_LINE * OCTET < INDEX_SIZE;
  return is_in_head ? ((const uint4*)head)[LINE_LANES * i + LANE_IN_LINE] : uint4{};
}

// Scores key blocks as index_score does. A warp holds the queries of 16 rows in registers, and takes every gridDim.x-th
// set of MMA_COLUMNS keys. It is bound by the tensor cores.
KERNEL void prompt_score(const PromptAttention& a) {
  constexpr int LANE_OCTETS = CEIL_DIV(INDEX_SIZE, LINE_VALUES);
  int first_row = (blockIdx.y * WARPS + WARP) * MMA_ROWS;
  int last_row = MIN(first_row + MMA_ROWS, a.span.count) - 1;
  int last_position = a.span.position + a.span.done + last_row;
  int key_blocks = (last_position + 1) / INDEX_RATIO;
  if (last_row < first_row || !is_sparse(last_position, INDEX_RATIO, INDEX_BUDGET)) {
    return;
  }
  auto key_of = [&](int key_block) {
    return block_key(&a.step, page_table_of(a), MIN(key_block, key_blocks - 1), INDEX_RATIO, INDEX_SIZE);
  };

  uint4 queries[INDEX_HEADS][LANE_OCTETS][LANE_ROWS];
  UNROLLED (head, INDEX_HEADS) {
    UNROLLED (r, LANE_ROWS) {
      UNROLLED (i, LANE_OCTETS) {
        u64 row = a.span.done + MIN(first_row + LINES * r + (int)LINE, last_row);
        queries[head][i][r] = lane_octet(a.index_q + (row * INDEX_HEADS + head) * INDEX_SIZE, i);
      }
    }
  }

  // A key is loaded one turn ahead, and its address, which needs the page table, two turns ahead.
  uint4 next_key[LANE_OCTETS];
  UNROLLED (i, LANE_OCTETS) {
    next_key[i] = lane_octet(key_of(MMA_COLUMNS * blockIdx.x + LINE), i);
  }
  const u16* key_after_next = key_of(MMA_COLUMNS * (blockIdx.x + gridDim.x) + LINE);
  for (int first_key = MMA_COLUMNS * blockIdx.x; first_key < key_blocks; first_key += MMA_COLUMNS * gridDim.x) {
    uint4 key[LANE_OCTETS];
    UNROLLED (i, LANE_OCTETS) {
      key[i] = next_key[i];
      next_key[i] = lane_octet(key_after_next, i);
    }
    key_after_next = key_of(first_key + 2 * MMA_COLUMNS * gridDim.x + LINE);

    SumTile sums[INDEX_HEADS] = {};
    UNROLLED (i, LANE_OCTETS) {
      UNROLLED (head, INDEX_HEADS) {
        multiply_octets(sums[head], queries[head][i], key[i]);
      }
    }
    SumTile scores = {};
    UNROLLED (head, INDEX_HEADS) {
      FOR_TILE (r, i) {
        scores.at[r][i] += MAX(sums[head].at[r][i], 0.f);
      }
    }
    UNROLLED (r, LANE_ROWS) {
      int row = first_row + LINES * r + LINE;
      if (row <= last_row) {
        uint2* out = (uint2*)(a.scores + (u64)row * ROW_SCORES + first_key + tile_column(0));
        UNROLLED (pair, ROW_SUMS / 2) {
          out[pair] = {float_bits(scores.at[r][2 * pair]), float_bits(scores.at[r][2 * pair + 1])};
        }
      }
    }
  }
}
#endif

#ifdef BUILD_PROMPT_SELECT
// A block takes a row of those that prompt_score has just scored.
KERNEL void prompt_select(const PromptAttention& a) {
  u64 row = a.span.done + blockIdx.y;
  int position = a.span.position + row;
  if (is_sparse(position, INDEX_RATIO, INDEX_BUDGET)) {
    int key_blocks = (position + 1) / INDEX_RATIO;
    select_blocks<INDEX_BUDGET>(a.scores + (u64)blockIdx.y * ROW_SCORES, key_blocks, a.selected + row * INDEX_BUDGET);
  }
}
#endif

#ifdef BUILD_PROMPT_ATTEND
constexpr int TILE_TOKENS = MMA_DEPTH;
constexpr int PAIR_PIECES = PAIR_BYTES / WIDE_BYTES;

// How many octets a lane reads of a key, whose octets go round its line, and of a value, whose octets go round the
// lines.
constexpr int LANE_KEY_OCTETS = CEIL_DIV(HEAD_OCTETS, LINE_LANES);
constexpr int LANE_VALUE_OCTETS = CEIL_DIV(HEAD_OCTETS, MMA_COLUMNS);

// One warp's queries, and its tile of records as they are in the KV cache.
struct WarpShared {
  uint4 queries[LANE_KEY_OCTETS][LANE_ROWS][WARP_SIZE];
  uint4 pairs[TILE_TOKENS][PAIR_PIECES / 4 * 4 + 6];  // this pitch starts the tokens 32 bytes apart in the banks
};
static_assert(sizeof(WarpShared) * WARPS <= SHARED_BYTES, "the launcher's sum is out of date");

// The weighted sums of values of a lane's queries. sums[j][i].at[r][k] is value i of octet MMA_COLUMNS * j +
// tile_column(k), for the lane's r-th query.
using ValueSums = SumTile[LANE_VALUE_OCTETS][OCTET];

// Starts to copy a tile. Lane n has the address of token n's pair of records.
INLINE void stage_tile(WarpShared& shared, u64 lane_pair) {
  constexpr int TOKEN_LANES = 8;
  constexpr int TOKENS_AT_ONCE = WARP_SIZE / TOKEN_LANES;
  UNROLLED (i, TILE_TOKENS / TOKENS_AT_ONCE) {
    int token = TOKENS_AT_ONCE * i + LANE / TOKEN_LANES;
    u64 address = (u64)shuffle(lane_pair >> WORD_BITS, token) << WORD_BITS | shuffle(lane_pair, token);
    UNROLLED (pass, CEIL_DIV(PAIR_PIECES, TOKEN_LANES)) {
      int piece = TOKEN_LANES * pass + LANE % TOKEN_LANES;
      if (piece < PAIR_PIECES) {
        copy_async((u8*)(shared.pairs[token] + piece), (const u8*)((const uint4*)address + piece));
      }
    }
  }
}

// Adds the tile's values to the sums. shares[r] holds the r-th query's weights of the tokens that this lane has scored.
INLINE void add_values(ValueSums& sums, const WarpShared& shared, const HalfPiece* shares) {
  constexpr u32 LOW_HALVES = 0x5410;  // selectors of pick_bytes()
  constexpr u32 HIGH_HALVES = 0x7632;
  UNROLLED (j, LANE_VALUE_OCTETS) {
    uint4 values[LANE_DEPTH];
    UNROLLED (i, LANE_DEPTH) {
      const u8* record = (const u8*)shared.pairs[(int)square_column(i)] + KEY_BYTES;
      values[i] = kv_octet<VALUE_TYPE>(record, MIN(MMA_COLUMNS * j + (int)LINE, HEAD_OCTETS - 1));
    }
    // Product i takes value i of each line's octet as its columns, so no values have to change lanes.
    UNROLLED (i, OCTET) {
      auto of_two_tokens = [&](uint4 first, uint4 second) {
        u32 first_words[] = {first.x, first.y, first.z, first.w};
        u32 second_words[] = {second.x, second.y, second.z, second.w};
        return pick_bytes(first_words[i / 2], second_words[i / 2], i % 2 == 0 ? LOW_HALVES : HIGH_HALVES);
      };
      HalfPiece column;
      UNROLLED (pair, LANE_DEPTH / 2) {
        column.pair[pair] = of_two_tokens(values[2 * pair], values[2 * pair + 1]);
      }
      multiply_pieces(sums[j][i], shares, column);
    }
  }
}

// Undoes the values' Hadamard transform, if they have one. A lane holds at least 16 neighbouring values, so only a
// fifth round may need the next lane of the line.
INLINE void undo_hadamard(ValueSums& sums, int lane_in_line) {
  constexpr int LENGTH = kv_hadamard_length(VALUE_TYPE, HEAD_SIZE);
  constexpr int MOST_ROUNDS = 5;
  constexpr int LANE_VALUES = ROW_SUMS * OCTET;
  UNROLLED (j, LANE_VALUE_OCTETS) {
    UNROLLED (r, LANE_ROWS) {
      auto value = [&](int n) -> float& { return sums[j][n % OCTET].at[r][n / OCTET]; };
      UNROLLED (round, MOST_ROUNDS) {
        int distance = 1 << round;
        UNROLLED (n, LANE_VALUES) {
          if (distance < MIN(LENGTH, LANE_VALUES) && (n & distance) == 0) {
            float x = value(n);
            float y = value(n + distance);
            value(n) = HADAMARD_SCALE * (x + y);
            value(n + distance) = HADAMARD_SCALE * (x - y);
          }
        }
      }
      if (LENGTH > LANE_VALUES) {
        UNROLLED (n, LANE_VALUES) {
          float other = shuffle_xor_float(value(n), LINE_STRIDE);
          value(n) = HADAMARD_SCALE * (other + (lane_in_line % 2 != 0 ? -value(n) : value(n)));
        }
      }
    }
  }
}

template <int COUNT>
INLINE float pairwise_sum(const float* x) {
  if constexpr (COUNT == 1) {
    return x[0];
  } else {
    return pairwise_sum<COUNT / 2>(x) + pairwise_sum<COUNT / 2>(x + COUNT / 2);
  }
}

// A warp takes 16 queries that share their keys: the heads of KV head blockIdx.z, for ROWS rows. It goes through their
// tokens in tiles, with an online softmax, and is bound by reading those. Warps share nothing.
KERNEL void prompt_attend(const PromptAttention& a) {
  constexpr int GROUP_HEADS = HEADS / KV_HEADS;
  constexpr int WARP_HEADS = MIN(GROUP_HEADS, MMA_ROWS);
  WarpShared& shared = ((WarpShared*)dynamic_shared())[WARP];
  int first_row = (blockIdx.y * WARPS + WARP) * ROWS;
  int last_row = MIN(first_row + ROWS, a.span.count) - 1;
  int lane_in_line = LANE_IN_LINE;
  if (last_row < first_row) {
    return;
  }
  int last_position = a.span.position + last_row;
  int count = attended_count(last_position, INDEX_RATIO, INDEX_BUDGET);

  // A lane has a query for each of its rows of the tile. One that does not exist repeats another, and is not stored.
  int visible_tokens[LANE_ROWS];
  u64 heads[LANE_ROWS];  // as row * HEADS + head
  bool exists[LANE_ROWS];
  float top[LANE_ROWS];
  UNROLLED (r, LANE_ROWS) {
    top[r] = LOWEST_FLOAT;
    int query = tile_row(r);
    int row = first_row + query / WARP_HEADS;
    int head = blockIdx.x * WARP_HEADS + query % WARP_HEADS;
    exists[r] = row <= last_row && head < GROUP_HEADS;
    row = MIN(row, last_row);
    visible_tokens[r] = count - (last_row - row);
    heads[r] = (u64)row * HEADS + blockIdx.z * GROUP_HEADS + MIN(head, GROUP_HEADS - 1);
    const uint4* octets = (const uint4*)(a.q + heads[r] * Q_PITCH);
    UNROLLED (i, LANE_KEY_OCTETS) {
      int octet = LINE_LANES * i + lane_in_line;
      shared.queries[i][r][LANE] = octet < HEAD_OCTETS ? octets[octet] : uint4{};
    }
  }
  auto pair_address = [&](int token) {
    const i32* selected = a.selected + (u64)last_row * INDEX_BUDGET;
    int position = attended_position(MIN(token, count - 1), selected, last_position, INDEX_RATIO, INDEX_BUDGET);
    return (u64)kv_record(&a.step, page_table_of(a)[position / PAGE_TOKENS], position, blockIdx.z, PAIR_BYTES);
  };

  ValueSums sums = {};
  float lane_total[LANE_ROWS] = {};
  u64 lane_pair = pair_address(LANE % TILE_TOKENS);
  for (int first_token = 0; first_token < count; first_token += TILE_TOKENS) {
    stage_tile(shared, lane_pair);
    lane_pair = pair_address(first_token + TILE_TOKENS + LANE % TILE_TOKENS);
    wait_for_copies();
    sync_warp();

    SumTile products[SQUARE_TILES] = {};
    UNROLLED (i, LANE_KEY_OCTETS) {
      UNROLLED (n, SQUARE_TILES) {
        const u8* record = (const u8*)shared.pairs[MMA_COLUMNS * n + LINE];
        uint4 key = kv_octet<KEY_TYPE>(record, MIN(LINE_LANES * i + lane_in_line, HEAD_OCTETS - 1));
        uint4 queries[LANE_ROWS];
        UNROLLED (r, LANE_ROWS) {
          queries[r] = shared.queries[i][r][LANE];
        }
        multiply_octets(products[n], queries, key);
      }
    }

    HalfPiece shares[LANE_ROWS];
    float rescale[LANE_ROWS];
    UNROLLED (r, LANE_ROWS) {
      float scores[LANE_DEPTH];
      float new_top = top[r];
      UNROLLED (i, LANE_DEPTH) {
        bool is_visible = first_token + (int)square_column(i) < visible_tokens[r];
        scores[i] = is_visible ? products[i / ROW_SUMS].at[r][i % ROW_SUMS] * a.step.scale : LOWEST_FLOAT;
        new_top = MAX(new_top, scores[i]);
      }
      new_top = line_max(new_top);
      float weights[LANE_DEPTH];
      UNROLLED (i, LANE_DEPTH) {
        weights[i] = quick_exp(scores[i] - new_top);
      }
      rescale[r] = quick_exp(top[r] - new_top);
      top[r] = new_top;
      lane_total[r] = fmaf(lane_total[r], rescale[r], pairwise_sum<LANE_DEPTH>(weights));
      shares[r] = half_piece(weights);
    }
    // After the first few tiles a top score seldom changes, so the sums seldom need rescaling.
    bool has_new_top = false;
    UNROLLED (r, LANE_ROWS) {
      has_new_top = has_new_top || rescale[r] != 1;
    }
    if (warp_max((u32)has_new_top)) {
      UNROLLED (j, LANE_VALUE_OCTETS) {
        UNROLLED (i, OCTET) {
          FOR_TILE (r, k) {
            sums[j][i].at[r][k] *= rescale[r];
          }
        }
      }
    }
    add_values(sums, shared, shares);
    sync_warp();
  }

  undo_hadamard(sums, lane_in_line);
  UNROLLED (r, LANE_ROWS) {
    float factor = 1.f / line_sum(lane_total[r]);
    UNROLLED (j, LANE_VALUE_OCTETS) {
      UNROLLED (k, ROW_SUMS) {
        int octet = MMA_COLUMNS * j + ROW_SUMS * lane_in_line + k;
        if (exists[r] && octet < HEAD_OCTETS) {
          UNROLLED (quad, 2) {
            int column = OCTET * octet + QUAD * quad;
            float4 gates = GATED ? load_quad(a.q + heads[r] * Q_PITCH + HEAD_SIZE + column) : float4{};
            auto result = [&](int i, float gate) {
              return sums[j][QUAD * quad + i].at[r][k] * factor * (GATED ? quick_sigmoid(gate) : 1.f);
            };
            store_quad(a.out + heads[r] * HEAD_SIZE + column,
                       {result(0, gates.x), result(1, gates.y), result(2, gates.z), result(3, gates.w)});
          }
        }
      }
    }
  }
}
#endif
