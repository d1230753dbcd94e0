// PromptAttention (prompt.h): prompt_prepare, the indexer's prompt_score and prompt_select if any, and prompt_attend.
//
// They leave the same KV records and block keys as the kernels of a decode window, but read halves and use the tensor
// cores. halves.cuh says how a warp's lanes share a product.
#include "heads.cuh"
#include "prompt.h"
#include "select_blocks.cuh"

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

// The depth of one multiply_octets(), over which a line's lanes have an octet each.
constexpr int LINE_VALUES = LINE_LANES * OCTET;

#ifdef BUILD_PROMPT_SCORE
// Returns this lane's i-th octet of one of the indexer's queries or keys. Past the head's end it is zero.
INLINE uint4 lane_octet(const u16* head, int i) {
  bool is_in_head = INDEX_SIZE % LINE_VALUES == 0 || LINE_VALUES * i + LANE_IN_LINE * OCTET < INDEX_SIZE;
  return is_in_head ? ((const uint4*)head)[LINE_LANES * i + LANE_IN_LINE] : uint4{};
}

// Scores key blocks as index_score does. A warp holds the queries of 16 rows in registers, and takes every gridDim.x-th
// set of eight keys. It is bound by the tensor cores.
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

  uint4 queries[INDEX_HEADS][2][LANE_OCTETS];
  UNROLLED (head, INDEX_HEADS) {
    UNROLLED (half, 2) {
      UNROLLED (i, LANE_OCTETS) {
        u64 row = a.span.done + MIN(first_row + MMA_HALF_ROWS * half + (int)LANE / LINE_LANES, last_row);
        queries[head][half][i] = lane_octet(a.index_q + (row * INDEX_HEADS + head) * INDEX_SIZE, i);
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

    float sums[INDEX_HEADS][MMA_LANE_SUMS] = {};
    UNROLLED (i, LANE_OCTETS) {
      UNROLLED (head, INDEX_HEADS) {
        multiply_octets(sums[head], queries[head][0][i], queries[head][1][i], key[i]);
      }
    }
    float scores[MMA_LANE_SUMS] = {};
    UNROLLED (head, INDEX_HEADS) {
      UNROLLED (i, MMA_LANE_SUMS) {
        scores[i] += MAX(sums[head][i], 0.f);
      }
    }
    UNROLLED (half, 2) {
      int row = first_row + MMA_HALF_ROWS * half + LINE;
      if (row <= last_row) {
        uint2 pair = {float_bits(scores[2 * half]), float_bits(scores[2 * half + 1])};
        *(uint2*)(a.scores + (u64)row * ROW_SCORES + first_key + LANE_IN_LINE * 2) = pair;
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
    select_blocks(a.scores + (u64)blockIdx.y * ROW_SCORES, key_blocks, a.selected + row * INDEX_BUDGET);
  }
}
#endif

#ifdef BUILD_PROMPT_ATTEND
constexpr int TILE_TOKENS = 2 * MMA_COLUMNS;
constexpr int PAIR_PIECES = PAIR_BYTES / WIDE_BYTES;

// How many octets a lane reads of a key, whose octets go round its line, and of a value, whose octets go round the
// lines.
constexpr int LANE_KEY_OCTETS = CEIL_DIV(HEAD_OCTETS, LINE_LANES);
constexpr int LANE_VALUE_OCTETS = CEIL_DIV(HEAD_OCTETS, MMA_COLUMNS);

// One warp's queries, and its tile of records as they are in the KV cache.
struct WarpShared {
  uint4 queries[LANE_KEY_OCTETS][2][WARP_SIZE];
  uint4 pairs[TILE_TOKENS][PAIR_PIECES / 4 * 4 + 6];  // this pitch starts the tokens 32 bytes apart in the banks
};
static_assert(sizeof(WarpShared) * WARPS <= SHARED_BYTES, "the launcher's sum is out of date");

// The weighted sums of values of a lane's top (half 0) and bottom (half 1) query. sums[j][i][2 * half + k] is value i
// of octet 8 * j + 2 * LANE_IN_LINE + k.
using ValueSums = float[LANE_VALUE_OCTETS][OCTET][MMA_LANE_SUMS];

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

// A lane has the scores of four tokens of a tile. This returns which token its i-th is.
INLINE int scored_token(int i, int lane_in_line) { return i / 2 * MMA_COLUMNS + 2 * lane_in_line + i % 2; }

// Adds the tile's values to the sums. shares[half][n] holds the weights of the lane's tokens 2n and 2n + 1.
INLINE void add_values(ValueSums& sums, const WarpShared& shared, const u32 (&shares)[2][2], int lane_in_line) {
  constexpr u32 LOW_HALVES = 0x5410;  // selectors of pick_bytes()
  constexpr u32 HIGH_HALVES = 0x7632;
  UNROLLED (j, LANE_VALUE_OCTETS) {
    uint4 values[MMA_LANE_SUMS];
    UNROLLED (i, MMA_LANE_SUMS) {
      const u8* record = (const u8*)shared.pairs[scored_token(i, lane_in_line)] + KEY_BYTES;
      values[i] = kv_octet<VALUE_TYPE>(record, MIN(MMA_COLUMNS * j + (int)LANE / LINE_LANES, HEAD_OCTETS - 1));
    }
    // Product i takes value i of each line's octet as its columns, so no values have to change lanes.
    UNROLLED (i, OCTET) {
      auto of_two_tokens = [&](uint4 first, uint4 second) {
        return pick_bytes((&first.x)[i / 2], (&second.x)[i / 2], i % 2 == 0 ? LOW_HALVES : HIGH_HALVES);
      };
      tensor_multiply(sums[j][i], shares[0][0], shares[1][0], shares[0][1], shares[1][1],
                      of_two_tokens(values[0], values[1]), of_two_tokens(values[2], values[3]));
    }
  }
}

// Undoes the values' Hadamard transform, if they have one. A lane holds 16 neighbouring values, so the first four
// rounds stay within the lane and only the fifth needs its neighbour.
INLINE void undo_hadamard(ValueSums& sums, int lane_in_line) {
  constexpr int LENGTH = kv_hadamard_length(VALUE_TYPE, HEAD_SIZE);
  constexpr int LANE_ROUNDS = 4;
  constexpr int LANE_VALUES = 1 << LANE_ROUNDS;
  UNROLLED (j, LANE_VALUE_OCTETS) {
    UNROLLED (half, 2) {
      auto value = [&](int n) -> float& { return sums[j][n % OCTET][2 * half + n / OCTET]; };
      UNROLLED (round, LANE_ROUNDS) {
        int distance = 1 << round;
        UNROLLED (n, LANE_VALUES) {
          if (distance < LENGTH && (n & distance) == 0) {
            float x = value(n);
            float y = value(n + distance);
            value(n) = HADAMARD_SCALE * (x + y);
            value(n + distance) = HADAMARD_SCALE * (x - y);
          }
        }
      }
      if (LENGTH > LANE_VALUES) {
        UNROLLED (n, LANE_VALUES) {
          value(n) = HADAMARD_SCALE * (shuffle_xor_float(value(n), 1) + (lane_in_line % 2 != 0 ? -value(n) : value(n)));
        }
      }
    }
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

  // A lane has a top and a bottom query. One that does not exist repeats another, and is not stored.
  int visible_tokens[2];
  u64 heads[2];  // as row * HEADS + head
  bool exists[2];
  UNROLLED (half, 2) {
    int query = MMA_HALF_ROWS * half + LINE;
    int row = first_row + query / WARP_HEADS;
    int head = blockIdx.x * WARP_HEADS + query % WARP_HEADS;
    exists[half] = row <= last_row && head < GROUP_HEADS;
    row = MIN(row, last_row);
    visible_tokens[half] = count - (last_row - row);
    heads[half] = (u64)row * HEADS + blockIdx.z * GROUP_HEADS + MIN(head, GROUP_HEADS - 1);
    const uint4* octets = (const uint4*)(a.q + heads[half] * Q_PITCH);
    UNROLLED (i, LANE_KEY_OCTETS) {
      int octet = LINE_LANES * i + lane_in_line;
      shared.queries[i][half][LANE] = octet < HEAD_OCTETS ? octets[octet] : uint4{};
    }
  }
  auto pair_address = [&](int token) {
    const i32* selected = a.selected + (u64)last_row * INDEX_BUDGET;
    int position = attended_position(MIN(token, count - 1), selected, last_position, INDEX_RATIO, INDEX_BUDGET);
    return (u64)kv_record(&a.step, page_table_of(a)[position / PAGE_TOKENS], position, blockIdx.z, PAIR_BYTES);
  };

  ValueSums sums = {};
  float top[2] = {LOWEST_FLOAT, LOWEST_FLOAT};
  float lane_total[2] = {};
  u64 lane_pair = pair_address(LANE % TILE_TOKENS);
  for (int first_token = 0; first_token < count; first_token += TILE_TOKENS) {
    stage_tile(shared, lane_pair);
    lane_pair = pair_address(first_token + TILE_TOKENS + LANE % TILE_TOKENS);
    wait_for_copies();
    sync_warp();

    float products[2][MMA_LANE_SUMS] = {};  // with the tile's first eight keys, and with its last eight
    UNROLLED (i, LANE_KEY_OCTETS) {
      UNROLLED (n, 2) {
        const u8* record = (const u8*)shared.pairs[MMA_COLUMNS * n + LINE];
        uint4 key = kv_octet<KEY_TYPE>(record, MIN(LINE_LANES * i + lane_in_line, HEAD_OCTETS - 1));
        multiply_octets(products[n], shared.queries[i][0][LANE], shared.queries[i][1][LANE], key);
      }
    }

    u32 shares[2][2];
    float rescale[2];
    UNROLLED (half, 2) {
      float scores[MMA_LANE_SUMS];
      float new_top = top[half];
      UNROLLED (i, MMA_LANE_SUMS) {
        bool is_visible = first_token + i / 2 * MMA_COLUMNS + 2 * lane_in_line + i % 2 < visible_tokens[half];
        scores[i] = is_visible ? products[i / 2][2 * half + i % 2] * a.step.scale : LOWEST_FLOAT;
        new_top = MAX(new_top, scores[i]);
      }
      UNROLLED (round, 2) {  // over the line's four lanes
        float other = shuffle_xor_float(new_top, 1 << round);
        new_top = MAX(new_top, other);
      }
      float weights[MMA_LANE_SUMS];
      UNROLLED (i, MMA_LANE_SUMS) {
        weights[i] = quick_exp(scores[i] - new_top);
      }
      rescale[half] = quick_exp(top[half] - new_top);
      top[half] = new_top;
      lane_total[half] = fmaf(lane_total[half], rescale[half], (weights[0] + weights[1]) + (weights[2] + weights[3]));
      UNROLLED (n, 2) {
        shares[half][n] = pack_halves(weights[2 * n], weights[2 * n + 1]);
      }
    }
    // After the first few tiles a top score seldom changes, so the sums seldom need rescaling.
    bool has_new_top = rescale[0] != 1 || rescale[1] != 1;
    if (warp_max((u32)has_new_top)) {
      UNROLLED (j, LANE_VALUE_OCTETS) {
        UNROLLED (i, OCTET) {
          UNROLLED (k, MMA_LANE_SUMS) {
            sums[j][i][k] *= rescale[k / 2];
          }
        }
      }
    }
    add_values(sums, shared, shares, lane_in_line);
    sync_warp();
  }

  undo_hadamard(sums, lane_in_line);
  UNROLLED (half, 2) {
    float factor = 1.f / lane_sum<LINE_LANES>(lane_total[half]);
    UNROLLED (j, LANE_VALUE_OCTETS) {
      UNROLLED (k, 2) {
        int octet = MMA_COLUMNS * j + 2 * lane_in_line + k;
        if (exists[half] && octet < HEAD_OCTETS) {
          UNROLLED (quad, 2) {
            int column = OCTET * octet + QUAD * quad;
            float4 gates = GATED ? load_quad(a.q + heads[half] * Q_PITCH + HEAD_SIZE + column) : float4{};
            auto result = [&](int i, float gate) {
              return sums[j][QUAD * quad + i][2 * half + k] * factor * (GATED ? quick_sigmoid(gate) : 1.f);
            };
            store_quad(a.out + heads[half] * HEAD_SIZE + column,
                       {result(0, gates.x), result(1, gates.y), result(2, gates.z), result(3, gates.w)});
          }
        }
      }
    }
  }
}
#endif
