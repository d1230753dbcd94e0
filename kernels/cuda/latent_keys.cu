// The steps of latent attention (latent.h) that prepare a row's queries and keys. All are bound by latency.
//
// Unless a kernel says otherwise, blockIdx.y is the row, and the threads share the quads of one of its vectors.
#include "latent.cuh"

// The whole block applies RMSNorm to a vector. load(column) returns a quad of it, and store(column, quad) takes one.
template <int SIZE, class Load, class Store>
INLINE void normalise_quads(const float* weight, float eps, Load load, Store store) {
  constexpr int PASSES = CEIL_DIV(SIZE, QUAD * THREADS);
  float4 values[PASSES] = {};
  float squares = 0;
  UNROLLED (pass, PASSES) {
    int column = QUAD * (pass * THREADS + threadIdx.x);
    if (column < SIZE) {
      values[pass] = load(column);
    }
    squares += pairwise_dot(values[pass], values[pass]);
  }
  float factor = inverse_rms(block_sum(squares), SIZE, eps);
  UNROLLED (pass, PASSES) {
    int column = QUAD * (pass * THREADS + threadIdx.x);
    if (column < SIZE) {
      store(column, times(times(values[pass], factor), quad_at(weight + column)));
    }
  }
}

// Returns the raw value that the ring keeps for a position. Its raw gate follows.
INLINE float* half_pair(const Latent& a, int slot, int position) {
  return of_slot(a.ring, slot, a.slot_bytes) + position % MAX(PAIR_ROWS, 1) * 2 * HEAD_SIZE;
}

// The whole block keeps the raw value and gate of the row at this index, for a token that completes its pair later.
INLINE void keep_half_pair(const Latent& a, Row row, u64 index) {
  float* kept = half_pair(a, row.slot, row.position);
  FOR_THREADS (quad, HEAD_SIZE / QUAD) {
    store_quad(kept + QUAD * quad, quad_at(a.raw_value + index * HEAD_SIZE + QUAD * quad));
    store_quad(kept + HEAD_SIZE + QUAD * quad, quad_at(a.raw_gate + index * HEAD_SIZE + QUAD * quad));
  }
}

#ifdef BUILD_LATENT_KEYS
INLINE void normalise_query(const Latent& a, u64 index) {
  auto load = [&](int column) { return quad_at(a.raw_query + index * QUERY_RANK + column); };
  auto store = [&](int column, float4 v) { store_quad((Activation*)a.low_query + index * QUERY_RANK + column, v); };
  normalise_quads<QUERY_RANK>(a.query_norm, a.eps, load, store);
}

INLINE void store_key(const Latent& a, Row row, u64 index) {
  u16* key = IS_PREFILL ? a.span_keys + (EARLIER_KEYS + index) * HEAD_SIZE
                        : recent_key(&a, row.slot, row.position, RING_ROWS, HEAD_SIZE);
  auto load = [&](int column) { return quad_at(a.raw_key + index * HEAD_SIZE + column); };
  auto store = [&](int column, float4 v) {
    store_quad(key + column, rotated_quad<HEAD_SIZE>(v, column, a, row.position));
  };
  normalise_quads<HEAD_SIZE>(a.key_norm, a.eps, load, store);
}

// Returns a quad of the compressed row that this row completes, before its norm.
INLINE float4 pooled_quad(const Latent& a, Row row, u64 index, int column) {
  const float* value = a.raw_value + index * HEAD_SIZE + column;
  if (RATIO == 1) {
    return quad_at(value);
  }
  const float* gate = a.raw_gate + index * HEAD_SIZE + column;
  const float* kept = half_pair(a, row.slot, row.position - 1) + column;
  float4 first = quad_at(row.earlier > 0 ? value - HEAD_SIZE : kept);
  float4 first_gate = quad_at(row.earlier > 0 ? gate - HEAD_SIZE : kept + HEAD_SIZE);
  float4 second = quad_at(value);
  float4 second_gate = quad_at(gate);
  return {pooled_pair(first.x, first_gate.x, second.x, second_gate.x),
          pooled_pair(first.y, first_gate.y, second.y, second_gate.y),
          pooled_pair(first.z, first_gate.z, second.z, second_gate.z),
          pooled_pair(first.w, first_gate.w, second.w, second_gate.w)};
}

INLINE void compress(const Latent& a, Row row, u64 index) {
  if (RATIO == 2 && !IS_PREFILL) {  // A span would overwrite what its first row reads, so keep_keys does this for it.
    keep_half_pair(a, row, index);
  }
  Activation* pooled = (Activation*)a.pooled + index * HEAD_SIZE;
  if (!completes_row(row.position, ROW_TOKENS)) {
    FOR_THREADS (quad, HEAD_SIZE / QUAD) {
      store_quad(pooled + QUAD * quad, float4{});
    }
    return;
  }
  int number = row.position / ROW_TOKENS;
  u16* stored = compressed_row(&a, page_table_of(a, row), number, ROW_TOKENS, HEAD_SIZE);
  auto load = [&](int column) { return pooled_quad(a, row, index, column); };
  auto store = [&](int column, float4 v) {
    store_quad(pooled + column, v);
    store_quad(stored + column, rotated_quad<HEAD_SIZE>(v, column, a, number * ROW_TOKENS));
  };
  normalise_quads<HEAD_SIZE>(a.compressed_norm, a.eps, load, store);
}

// The blocks along x take the query, the key and any compressed row.
template <class Arguments>
KERNEL void latent_keys(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  if (blockIdx.y >= rows.count()) {
    return;
  }
  Row row = rows.at(blockIdx.y);
  u64 index = rows.index(blockIdx.y);
  if (blockIdx.x == 0) {
    normalise_query(a, index);
  } else if (blockIdx.x == 1) {
    store_key(a, row, index);
  } else if (COMPRESSES) {
    compress(a, row, index);
  }
}
#endif

INLINE void copy_key(u16* to, const u16* from) {
  FOR_THREADS (octet, HEAD_SIZE / OCTET) {
    ((uint4*)to)[octet] = ((const uint4*)from)[octet];
  }
}

#ifdef BUILD_RECALL_KEYS
// Before a span's latent_keys, block x copies one of the earlier keys from the ring to span_keys.
KERNEL void recall_keys(const PromptLatent& arguments) {
  const Latent& a = arguments.step;
  int position = arguments.span.position - EARLIER_KEYS + (int)blockIdx.x;
  if (position >= 0) {
    copy_key(a.span_keys + blockIdx.x * HEAD_SIZE, recent_key(&a, arguments.span.slot, position, RING_ROWS, HEAD_SIZE));
  }
}
#endif

#ifdef BUILD_KEEP_KEYS
// After it, block x leaves in the rings what later rows need of the x-th row from the span's end.
KERNEL void keep_keys(const PromptLatent& arguments) {
  const Latent& a = arguments.step;
  int index = arguments.span.count - 1 - (int)blockIdx.x;
  if (index < 0) {
    return;
  }
  Row row = rows_of(arguments).at(index);
  const u16* key = a.span_keys + (u64)(EARLIER_KEYS + index) * HEAD_SIZE;
  copy_key(recent_key(&a, row.slot, row.position, RING_ROWS, HEAD_SIZE), key);
  if (COMPRESSES && RATIO == 2 && blockIdx.x == 0) {
    keep_half_pair(a, row, index);
  }
}
#endif

#ifdef BUILD_INDEX_KEYS
template <class Arguments>
KERNEL void index_keys(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  if (blockIdx.y >= rows.count() || !completes_row(rows.at(blockIdx.y).position, RATIO)) {
    return;
  }
  Row row = rows.at(blockIdx.y);
  int number = row.position / RATIO;
  u16* key = compressed_key(&a, page_table_of(a, row), number, RATIO, INDEX_SIZE);
  auto load = [&](int column) { return quad_at(a.raw_index_key + rows.index(blockIdx.y) * INDEX_SIZE + column); };
  auto store = [&](int column, float4 v) {
    store_quad(key + column, rotated_quad<INDEX_SIZE>(v, column, a, number * RATIO));
  };
  normalise_quads<INDEX_SIZE>(a.index_key_norm, a.eps, load, store);
}
#endif

#ifdef BUILD_INDEX_QUERIES
// The blocks along x share the quads of all heads.
template <class Arguments>
KERNEL void index_queries(const Arguments& arguments) {
  const Latent& a = step_of(arguments);
  auto rows = rows_of(arguments);
  rows.await();
  int column = QUAD * (blockIdx.x * THREADS + threadIdx.x);
  if (blockIdx.y >= rows.count() || column >= INDEX_HEADS * INDEX_SIZE) {
    return;
  }
  u64 at = rows.index(blockIdx.y) * INDEX_HEADS * INDEX_SIZE + column;
  float4 raw = load_quad((const Activation*)a.raw_index_queries + at);
  float4 query = rotated_quad<INDEX_SIZE>(raw, column % INDEX_SIZE, a, rows.at(blockIdx.y).position);
  store_quad(a.index_queries + at, saturated(query));
}
#endif
