// Prepares heads for attention, in decode windows and in prefill passes: RMSNorm, RoPE and the indexer's block keys.
#pragma once
#include "kv_records.cuh"

// In a gated model each query is followed by the gate of its head's output.
constexpr int Q_PITCH = HEAD_SIZE * (GATED ? 2 : 1);

// The room for one row's indexer scores. A prefill pass writes up to 16 at a time.
constexpr int ROW_SCORES = ROUND_UP(PAGES * PAGE_TOKENS / INDEX_RATIO, 16);

// One warp loads value(i) into head[i] in shared memory, normalises it unless `norm` is null, and applies RoPE.
template <int SIZE, class Value>
INLINE void prepare_head(float* head, const Attention& a, const float* norm, int slot, int position, Value value) {
  Axes axes = axes_of(&a, slot, position);
  float squares = 0;
  UNROLLED (pass, CEIL_DIV(SIZE, WARP_SIZE)) {
    int i = WARP_SIZE * pass + LANE;
    if (i < SIZE) {
      float x = value(i);
      head[i] = norm ? x * norm[i] : x;
      squares = fmaf(x, x, squares);
    }
  }
  float factor = inverse_rms(lane_sum(squares), SIZE, a.eps);
  if (norm) {
    FOR_LANES (i, SIZE) {
      head[i] *= factor;
    }
  }
  sync_warp();
  FOR_LANES (pair, ROTATED / 2) {
    rotate_pair(head, pair, pair_angle(&a, axes, pair), a.rope_gain, ROTATED, ADJACENT_PAIRS);
  }
  sync_warp();
}

INLINE bool ends_key_block(int position) { return (position + 1) % INDEX_RATIO == 0; }

// One warp stores the key of the key block that ends at `position`: the mean of its tokens' raw keys, prepared at the
// block's first position. raw_key(back, i) returns value i of the token `back` positions before the last.
template <class RawKey>
INLINE void store_block_key(float* head, const Attention& a, int slot, int position, RawKey raw_key) {
  prepare_head<INDEX_SIZE>(head, a, a.index_k_norm, slot, position + 1 - INDEX_RATIO, [&](int i) {
    float sum = 0;
    UNROLLED (back, INDEX_RATIO) {
      sum += raw_key(back, i);
    }
    return sum / INDEX_RATIO;
  });
  u16* key = block_key(&a, a.page_table + slot * PAGES, position / INDEX_RATIO, INDEX_RATIO, INDEX_SIZE);
  FOR_LANES (i, INDEX_SIZE) {
    key[i] = float_to_half(head[i]);
  }
}
