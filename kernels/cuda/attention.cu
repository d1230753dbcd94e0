// Attention (steps.h): attention_prepare, the indexer's kernels if there is one, attend, attention_join.
// blockIdx.y is the row. How a row's tokens are split depends only on its own position, so other rows cannot change
// its bits. With at most about 2,000 tokens attended, all are bound by latency.
#include "heads.cuh"

constexpr int TILE = 32, PARTIAL = HEAD_SIZE + 4;  // partial is [row][head][split][weighted values, top score, total]

INLINE int splits_used(int position) {
  return MIN(CEIL_DIV(attended_count(position, INDEX_RATIO, INDEX_BUDGET), TILE), SPLITS);
}

#ifdef BUILD_ATTENTION_PREPARE
// A warp to a head: queries, keys, values, the indexer's queries, its key.
KERNEL void attention_prepare(const Attention& a) {
  __shared__ float head[MAX(HEAD_SIZE, INDEX_SIZE)];
  if (blockIdx.y >= a.window->rows) return await_inputs();
  Row row = a.window->row[blockIdx.y];
  prefetch(a.frequencies);
  if (a.q_norm) FOR_LANES(i, CEIL_DIV(HEAD_SIZE, 32)) prefetch(a.q_norm + 32 * i), prefetch(a.k_norm + 32 * i);
  FOR_LANES(i, CEIL_DIV(INDEX_SIZE, 32)) prefetch(a.index_q_norm + 32 * i), prefetch(a.index_k_norm + 32 * i);
  await_inputs();
  int h = blockIdx.x;
  if (h < HEADS) {
    if (!a.q) return;
    float* q = a.q + (blockIdx.y * HEADS + h) * Q_PITCH;
    prepare<HEAD_SIZE>(head, a, a.q_norm, row.position, [&](int i) { return q[i]; });
    each_mixed<KEY_TYPE>(head, [&](int i, float x) { i < HEAD_SIZE ? q[i] = x * a.scale : 0; });
  } else if ((h -= HEADS) < 2 * KV_HEADS) {
    const float* source = (h % 2 ? a.v : a.k) + (blockIdx.y * KV_HEADS + h / 2) * HEAD_SIZE;
    if (h % 2 == 0) prepare<HEAD_SIZE>(head, a, a.k_norm, row.position, [&](int i) { return source[i]; });
    store_in_pair(kv_record(&a, row.page, row.position, h / 2, PAIR_BYTES), h % 2, h % 2 ? source : head);
  } else if ((h -= 2 * KV_HEADS) < INDEX_HEADS) {
    if (!a.q) return;
    float* q = a.index_q + (blockIdx.y * INDEX_HEADS + h) * INDEX_SIZE;
    prepare<INDEX_SIZE>(head, a, a.index_q_norm, row.position, [&](int i) { return q[i]; });
    FOR_LANES(i, INDEX_SIZE) q[i] = head[i];
  } else if constexpr (INDEX_HEADS > 0) {
    const float* own = a.index_k + blockIdx.y * INDEX_SIZE;
    float* ring = of_slot(a.index_ring, row.slot, a.slot_bytes);
    FOR_LANES(i, INDEX_SIZE) ring[ring_index(row, 0, RING_ROWS) * INDEX_SIZE + i] = own[i];
    if ((row.position + 1) % INDEX_RATIO) return;
    store_block_key(head, a, a.page_table + row.slot * PAGES, row.position,
                    [&](int back, int i) { return recent(own, ring, row, back, RING_ROWS, INDEX_SIZE)[i]; });
  }
}
#endif

#ifdef BUILD_ATTEND
// A block takes one KV head (blockIdx.z) and every SPLITS-th tile of tokens, with a warp for each query head.
// A lane scores one token, and then sums four columns in every 128.
KERNEL void attend(const Attention& a) {
  constexpr int OCTETS = HEAD_SIZE / 8, QUADS = CEIL_DIV(HEAD_SIZE, 128);
  struct Shared {
    uint4 kv[2][TILE][OCTETS + 1];
    float4 q[WARPS][HEAD_SIZE / 4];
    const u8* record[TILE];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = *(Shared*)dynamic_shared();
  if (blockIdx.y >= a.window->rows) return await_inputs();
  Row row = a.window->row[blockIdx.y];
  await_inputs();
  if (blockIdx.x >= splits_used(row.position)) return;
  int count = attended_count(row.position, INDEX_RATIO, INDEX_BUDGET),
      head = blockIdx.y * HEADS + blockIdx.z * WARPS + WARP;
  FOR_LANES(i, HEAD_SIZE / 4) shared.q[WARP][i] = quad_at(a.q + head * Q_PITCH + 4 * i);

  float top = -3e38f, total = 0;
  float4 sum[QUADS] = {};
  for (int first = blockIdx.x * TILE; first < count; first += SPLITS * TILE) {
    if (WARP == 0) {
      const i32* selected = a.selected + blockIdx.y * INDEX_BUDGET;
      int at = attended_position(MIN(first + (int)LANE, count - 1), selected, row.position, INDEX_RATIO, INDEX_BUDGET);
      shared.record[LANE] =
          kv_record(&a, a.page_table[row.slot * PAGES + at / PAGE_TOKENS], at, blockIdx.z, PAIR_BYTES);
    }
    __syncthreads();
#pragma unroll 3
    FOR_THREADS(i, TILE * OCTETS) {
      const u8* pair = shared.record[i / OCTETS];
      uint4 key = kv_octet<KEY_TYPE, HEAD_SIZE>(pair, i % OCTETS);
      uint4 value = kv_octet<VALUE_TYPE, HEAD_SIZE>(pair + KEY_BYTES, i % OCTETS);
      shared.kv[0][i / OCTETS][i % OCTETS] = key, shared.kv[1][i / OCTETS][i % OCTETS] = value;
    }
    __syncthreads();

    float4 s = {};
#pragma unroll 8
    for (int i = 0; i < HEAD_SIZE / 4; i++) {
      float4 q = shared.q[WARP][i], k = float_weights<F16>((const u8*)shared.kv[0][LANE], i);
      s = {fmaf(q.x, k.x, s.x), fmaf(q.y, k.y, s.y), fmaf(q.z, k.z, s.z), fmaf(q.w, k.w, s.w)};
    }
    float score = (s.x + s.y) + (s.z + s.w), tile_top = warp_max(score), new_top = MAX(top, tile_top);
    float kept = quick_exp(top - new_top), share = first + LANE < count ? quick_exp(score - new_top) : 0.f;
    top = new_top, total = fmaf(total, kept, lane_sum(share));
    UNROLLED(i, QUADS) sum[i] = {sum[i].x * kept, sum[i].y * kept, sum[i].z * kept, sum[i].w * kept};
#pragma unroll 8
    for (int token = 0; token < TILE; token++) {
      float p = bits_float(shuffle(float_bits(share), token));
      UNROLLED(i, QUADS) if (32 * i + LANE < HEAD_SIZE / 4) {
        float4 v = float_weights<F16>((const u8*)shared.kv[1][token], 32 * i + LANE), o = sum[i];
        sum[i] = {fmaf(p, v.x, o.x), fmaf(p, v.y, o.y), fmaf(p, v.z, o.z), fmaf(p, v.w, o.w)};
      }
    }
  }
  float* partial = a.partial + (head * SPLITS + blockIdx.x) * PARTIAL;
  UNROLLED(i, QUADS) if (32 * i + LANE < HEAD_SIZE / 4)((float4*)partial)[32 * i + LANE] = sum[i];
  if (LANE == 0) partial[HEAD_SIZE] = top, partial[HEAD_SIZE + 1] = total;
}
#endif

#ifdef BUILD_ATTENTION_JOIN
// A block to a head, with a thread for each split and then for each column.
KERNEL void attention_join(const Attention& a) {
  __shared__ float shares[SPLITS];
  __shared__ __align__(16) float joined[HEAD_SIZE];
  if (blockIdx.y >= a.window->rows) return await_inputs();
  int splits = splits_used(a.window->row[blockIdx.y].position), head = blockIdx.y * HEADS + blockIdx.x;
  await_inputs();
  const float *partial = a.partial + head * SPLITS * PARTIAL,
              *own = partial + MIN((int)threadIdx.x, splits - 1) * PARTIAL;
  float top = own[HEAD_SIZE], total = own[HEAD_SIZE + 1], share = quick_exp(top - block_max(top));
  if (threadIdx.x < splits) shares[threadIdx.x] = share;
  total = block_sum(threadIdx.x < splits ? share * total : 0.f);
  if (int i = MIN((int)threadIdx.x, HEAD_SIZE - 1); WARP * 32 < HEAD_SIZE) {
    float sum = 0, gate = GATED ? quick_sigmoid(a.q[head * Q_PITCH + HEAD_SIZE + i]) : 1.f;
#pragma unroll 16
    for (int split = 0; split < splits; split++) sum = fmaf(shares[split], partial[split * PARTIAL + i], sum);
    sum = mixed_across_lanes<VALUE_TYPE>(sum);
    if (threadIdx.x < HEAD_SIZE) joined[i] = sum / total * gate;
  }
  __syncthreads();
  if (int quad = threadIdx.x; quad - (int)LANE < HEAD_SIZE / 4) {
    float4 v = quad_at(joined + MIN(4 * quad, HEAD_SIZE - 4));
    put_output<HEADS * HEAD_SIZE>(a.out, a.packed, blockIdx.y, blockIdx.x * HEAD_SIZE / 4 + quad, v,
                                  4 * quad < HEAD_SIZE);
  }
}
#endif
