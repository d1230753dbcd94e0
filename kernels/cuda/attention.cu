// Attention (steps.h) in a decode window: attention_prepare, the indexer's kernel if any, and attend.
//
// blockIdx.y is the row. A row's tokens are cut into tiles, which up to SPLITS blocks share. How they are split depends
// only on the row's own position, so other rows cannot change its bits. With at most about 2,000 tokens attended, both
// kernels here are bound by latency.
#include "heads.cuh"
#include "quantised_row.cuh"
#include "signals.cuh"

constexpr int TILE_TOKENS = WARP_SIZE;

// `partial` is [row][head][split][PARTIAL_FLOATS]. A split leaves its weighted sum of values, its top score and its sum
// of exp(score - top), padded to a whole quad.
constexpr int PARTIAL_TOP = HEAD_SIZE;
constexpr int PARTIAL_TOTAL = HEAD_SIZE + 1;
constexpr int PARTIAL_FLOATS = HEAD_SIZE + QUAD;

INLINE int splits_used(int position) {
  return MIN(CEIL_DIV(attended_count(position, INDEX_RATIO, INDEX_BUDGET), TILE_TOKENS), SPLITS);
}

#ifdef BUILD_ATTENTION_PREPARE
INLINE void prefetch_weights(const Attention& a) {
  FOR_LANES (line, CEIL_DIV(ROTATED, CACHE_LINE_FLOATS)) {  // A pair's frequency is as long as two floats.
    prefetch((const float*)a.frequencies + CACHE_LINE_FLOATS * line);
  }
  if (a.q_norm) {
    FOR_LANES (line, CEIL_DIV(HEAD_SIZE, CACHE_LINE_FLOATS)) {
      prefetch(a.q_norm + CACHE_LINE_FLOATS * line);
      prefetch(a.k_norm + CACHE_LINE_FLOATS * line);
    }
  }
  FOR_LANES (line, CEIL_DIV(INDEX_SIZE, CACHE_LINE_FLOATS)) {
    prefetch(a.index_q_norm + CACHE_LINE_FLOATS * line);
    prefetch(a.index_k_norm + CACHE_LINE_FLOATS * line);
  }
}

// The query is replaced by its prepared and scaled form, and is transformed as the keys are.
INLINE void prepare_query(const Attention& a, float* scratch, Row row, int head) {
  float* query = a.q + (blockIdx.y * HEADS + head) * Q_PITCH;
  prepare_head<HEAD_SIZE>(scratch, a, a.q_norm, row.slot, row.position, [&](int i) { return query[i]; });
  each_transformed<KEY_TYPE>(scratch, [&](int i, float x) {
    if (i < HEAD_SIZE) {
      query[i] = x * a.scale;
    }
  });
}

// Even records are keys, and odd ones are values.
INLINE void store_key_or_value(const Attention& a, float* scratch, Row row, u32 record) {
  int kv_head = record / 2;
  bool is_value = record % 2 != 0;
  const float* source = (is_value ? a.v : a.k) + (blockIdx.y * KV_HEADS + kv_head) * HEAD_SIZE;
  if (!is_value) {
    prepare_head<HEAD_SIZE>(scratch, a, a.k_norm, row.slot, row.position, [&](int i) { return source[i]; });
  }
  u8* pair = kv_record(&a, row.page, row.position, kv_head, PAIR_BYTES);
  if (is_value) {
    store_record<VALUE_TYPE>(pair + KEY_BYTES, source);
  } else {
    store_record<KEY_TYPE>(pair, scratch);
  }
}

INLINE void prepare_index_query(const Attention& a, float* scratch, Row row, int head) {
  float* query = a.index_q + (blockIdx.y * INDEX_HEADS + head) * INDEX_SIZE;
  prepare_head<INDEX_SIZE>(scratch, a, a.index_q_norm, row.slot, row.position, [&](int i) { return query[i]; });
  FOR_LANES (i, INDEX_SIZE) {
    query[i] = scratch[i];
  }
}

// The row's raw key goes into the ring. If the row ends a key block, that block's key is stored too.
INLINE void store_index_key(const Attention& a, float* scratch, Row row) {
  const float* key = a.index_k + blockIdx.y * INDEX_SIZE;
  float* ring = of_slot(a.index_ring, row.slot, a.slot_bytes);
  FOR_LANES (i, INDEX_SIZE) {
    ring[ring_index(row, 0, RING_ROWS) * INDEX_SIZE + i] = key[i];
  }
  if (ends_key_block(row.position)) {
    store_block_key(scratch, a, row.slot, row.position,
                    [&](int back, int i) { return recent(key, ring, row, back, RING_ROWS, INDEX_SIZE)[i]; });
  }
}

// A block is one warp, and takes one head: the queries, the keys and values, the indexer's queries, or its key.
KERNEL void attention_prepare(const Attention& a) {
  constexpr int FIRST_RECORD = HEADS;
  constexpr int FIRST_INDEX_QUERY = FIRST_RECORD + 2 * KV_HEADS;
  constexpr int INDEX_KEY = FIRST_INDEX_QUERY + INDEX_HEADS;
  __shared__ float scratch[MAX(HEAD_SIZE, INDEX_SIZE)];
  if (blockIdx.y >= a.window->rows) {
    await_inputs();
    return;
  }
  Row row = a.window->row[blockIdx.y];
  prefetch_weights(a);
  await_inputs();

  int head = blockIdx.x;
  if (head < FIRST_RECORD) {
    if (a.q) {
      prepare_query(a, scratch, row, head);
    }
  } else if (head < FIRST_INDEX_QUERY) {
    store_key_or_value(a, scratch, row, head - FIRST_RECORD);
  } else if (head < INDEX_KEY) {
    if (a.q) {
      prepare_index_query(a, scratch, row, head - FIRST_INDEX_QUERY);
    }
  } else if constexpr (INDEX_HEADS > 0) {
    store_index_key(a, scratch, row);
  }
}
#endif

#ifdef BUILD_ATTEND
// A tile of tokens, decoded to halves. The spare octet starts each token in a different bank.
struct Shared {
  uint4 keys[TILE_TOKENS][HEAD_OCTETS + 1];
  uint4 values[TILE_TOKENS][HEAD_OCTETS + 1];
  float4 queries[WARPS][HEAD_QUADS];
  const u8* pairs[TILE_TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");

// The whole block loads the tile from attended token `first` on. The last of `count` tokens stands in for later ones.
INLINE void load_tile(Shared& shared, const Attention& a, Row row, int kv_head, int first, int count) {
  if (WARP == 0) {
    const i32* selected = a.selected + blockIdx.y * INDEX_BUDGET;
    int token = MIN(first + (int)LANE, count - 1);
    int position = attended_position(token, selected, row.position, INDEX_RATIO, INDEX_BUDGET);
    int page = a.page_table[row.slot * PAGES + position / PAGE_TOKENS];
    shared.pairs[LANE] = kv_record(&a, page, position, kv_head, PAIR_BYTES);
  }
  __syncthreads();
#pragma unroll 3
  FOR_THREADS (i, TILE_TOKENS * HEAD_OCTETS) {
    int token = i / HEAD_OCTETS;
    int octet = i % HEAD_OCTETS;
    const u8* pair = shared.pairs[token];
    uint4 key = kv_octet<KEY_TYPE>(pair, octet);
    uint4 value = kv_octet<VALUE_TYPE>(pair + KEY_BYTES, octet);
    shared.keys[token][octet] = key;
    shared.values[token][octet] = value;
  }
  __syncthreads();
}

// Returns the product of this warp's query with this lane's key.
INLINE float lane_score(const Shared& shared) {
  float4 sums = {};
#pragma unroll 8
  for (int quad = 0; quad < HEAD_QUADS; quad++) {
    float4 query = shared.queries[WARP][quad];
    sums = multiply_add(query, float_weights<F16>((const u8*)shared.keys[LANE], quad), sums);
  }
  return pairwise_sum(sums);
}

// A block takes one KV head and every SPLITS-th tile, with a warp for each query head and an online softmax.
// A lane first scores one token of the tile, and then sums every 32nd quad of all its values.
INLINE void attend_to_split(const Attention& a, Row row, int kv_head, int split) {
  constexpr int LANE_QUADS = CEIL_DIV(HEAD_QUADS, WARP_SIZE);
  Shared& shared = *(Shared*)dynamic_shared();
  int count = attended_count(row.position, INDEX_RATIO, INDEX_BUDGET);
  int head = blockIdx.y * HEADS + kv_head * WARPS + WARP;
  FOR_LANES (quad, HEAD_QUADS) {
    shared.queries[WARP][quad] = quad_at(a.q + head * Q_PITCH + QUAD * quad);
  }

  float top = LOWEST_FLOAT;
  float total = 0;
  float4 sums[LANE_QUADS] = {};
  for (int first = split * TILE_TOKENS; first < count; first += SPLITS * TILE_TOKENS) {
    load_tile(shared, a, row, kv_head, first, count);
    float score = lane_score(shared);
    float tile_top = warp_max(score);
    float new_top = MAX(top, tile_top);
    float rescale = quick_exp(top - new_top);
    float share = first + LANE < count ? quick_exp(score - new_top) : 0.f;
    top = new_top;
    total = fmaf(total, rescale, lane_sum(share));
    UNROLLED (i, LANE_QUADS) {
      sums[i] = times(sums[i], rescale);
    }
#pragma unroll 8
    for (int token = 0; token < TILE_TOKENS; token++) {
      float token_share = shuffle_float(share, token);
      UNROLLED (i, LANE_QUADS) {
        u32 quad = WARP_SIZE * i + LANE;
        if (quad < HEAD_QUADS) {
          sums[i] = multiply_add(token_share, float_weights<F16>((const u8*)shared.values[token], quad), sums[i]);
        }
      }
    }
  }

  float* partial = a.partial + (head * SPLITS + split) * PARTIAL_FLOATS;
  UNROLLED (i, LANE_QUADS) {
    u32 quad = WARP_SIZE * i + LANE;
    if (quad < HEAD_QUADS) {
      ((float4*)partial)[quad] = sums[i];
    }
  }
  if (LANE == 0) {
    partial[PARTIAL_TOP] = top;
    partial[PARTIAL_TOTAL] = total;
  }
}

// A block joins the splits of one head. Each warp finds their shares, and then takes turns with the columns.
INLINE void join_splits(const Attention& a, int row_head, int splits) {
  constexpr int LANE_SPLITS = CEIL_DIV(SPLITS, WARP_SIZE);
  __shared__ float shares[WARPS][LANE_SPLITS * WARP_SIZE];
  __shared__ __align__(WIDE_BYTES) float joined[HEAD_SIZE];
  int head = blockIdx.y * HEADS + row_head;
  const float* partials = a.partial + head * SPLITS * PARTIAL_FLOATS;

  float tops[LANE_SPLITS];
  float totals[LANE_SPLITS];
  float top = LOWEST_FLOAT;
  UNROLLED (i, LANE_SPLITS) {
    int split = WARP_SIZE * i + LANE;
    const float* partial = partials + MIN(split, splits - 1) * PARTIAL_FLOATS;
    tops[i] = partial[PARTIAL_TOP];
    totals[i] = split < splits ? partial[PARTIAL_TOTAL] : 0.f;
    top = MAX(top, tops[i]);
  }
  top = warp_max(top);
  float total = 0;
  UNROLLED (i, LANE_SPLITS) {
    float share = quick_exp(tops[i] - top);
    shares[WARP][WARP_SIZE * i + LANE] = share;
    total = fmaf(share, totals[i], total);
  }
  total = lane_sum(total);
  sync_warp();

  for (int first = WARP * WARP_SIZE; first < HEAD_SIZE; first += THREADS) {
    int column = MIN(first + (int)LANE, HEAD_SIZE - 1);
    float gate = GATED ? quick_sigmoid(a.q[head * Q_PITCH + HEAD_SIZE + column]) : 1.f;
    float sum = 0;
#pragma unroll 16
    for (int split = 0; split < splits; split++) {
      sum = fmaf(shares[WARP][split], partials[split * PARTIAL_FLOATS + column], sum);
    }
    sum = hadamard_across_lanes<VALUE_TYPE>(sum);
    if (first + LANE < HEAD_SIZE) {
      joined[column] = sum / total * gate;
    }
  }
  __syncthreads();

  for (int first = WARP * WARP_SIZE; first < HEAD_QUADS; first += THREADS) {
    int quad = first + LANE;
    float4 values = quad_at(joined + MIN(QUAD * quad, HEAD_SIZE - QUAD));
    put_output<HEADS * HEAD_SIZE>(a.out, a.packed, blockIdx.y, row_head * HEAD_QUADS + quad, values, quad < HEAD_QUADS);
  }
}

// A row has a block for each split of each KV head, and then a block for each query head, which joins its splits.
KERNEL void attend(const Attention& a) {
  constexpr int FIRST_JOINING_BLOCK = SPLITS * KV_HEADS;
  if (blockIdx.y >= a.window->rows) {
    await_inputs();
    return;
  }
  Row row = a.window->row[blockIdx.y];
  u32 splits = splits_used(row.position);
  Handover handover = {
      .counter = a.handovers + blockIdx.y, .producers = splits * KV_HEADS, .consumers = HEADS, .mailbox = a.mailbox};
  await_inputs();
  if (blockIdx.x < handover.producers) {
    attend_to_split(a, row, blockIdx.x % KV_HEADS, blockIdx.x / KV_HEADS);
    handover.arrive();
  } else if (blockIdx.x >= FIRST_JOINING_BLOCK) {
    handover.await();
    join_splits(a, blockIdx.x - FIRST_JOINING_BLOCK, splits);
  }
}
#endif
