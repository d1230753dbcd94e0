// The indexer of Attention (steps.h): it scores every finished key block of INDEX_RATIO tokens, then keeps the best.
//
// blockIdx.y is the row. A row whose key blocks all fit the budget does nothing. Scoring is bound by reading the keys.
#include "heads.cuh"
#include "select_blocks.cuh"
#include "signals.cuh"

// A thread scores one key block at a time: the sum over the indexer's heads of relu(query . key). The warps of all
// blocks take turns, so that a short context too is spread over the card.
INLINE void score_key_blocks(const Attention& a, int slot, int key_blocks) {
  constexpr int INDEX_QUADS = INDEX_SIZE / QUAD;
  __shared__ float4 queries[INDEX_HEADS][INDEX_QUADS];
  FOR_THREADS (i, INDEX_HEADS * INDEX_QUADS) {
    queries[i / INDEX_QUADS][i % INDEX_QUADS] = quad_at(a.index_q + blockIdx.y * INDEX_HEADS * INDEX_SIZE + QUAD * i);
  }
  __syncthreads();

  const i32* page_table = a.page_table + slot * PAGES;
  int first = (WARP * SCORING_BLOCKS + blockIdx.x) * WARP_SIZE + LANE;
#pragma unroll 1
  for (int key_block = first; key_block < key_blocks; key_block += SCORING_BLOCKS * THREADS) {
    const uint4* key = (const uint4*)block_key(&a, page_table, key_block, INDEX_RATIO, INDEX_SIZE);
    float sums[INDEX_HEADS] = {};
#pragma unroll 8
    for (int octet = 0; octet < INDEX_SIZE / OCTET; octet++) {
      uint4 halves = key[octet];
      UNROLLED (quad, 2) {
        UNROLLED (head, INDEX_HEADS) {
          float4 key_quad = float_weights<F16>((const u8*)&halves, quad);
          sums[head] = chained_dot(key_quad, queries[head][2 * octet + quad], sums[head]);
        }
      }
    }
    float score = 0;
    UNROLLED (head, INDEX_HEADS) {
      score += MAX(sums[head], 0.f);
    }
    a.scores[blockIdx.y * ROW_SCORES + key_block] = score;
  }
}

// A row has SCORING_BLOCKS blocks, and then one that selects.
KERNEL void indexer(const Attention& a) {
  Row row = blockIdx.y < a.window->rows ? a.window->row[blockIdx.y] : Row{};
  await_inputs();
  if (!is_sparse(row.position, INDEX_RATIO, INDEX_BUDGET)) {
    return;
  }
  int key_blocks = (row.position + 1) / INDEX_RATIO;
  Handover handover = {
      .counter = a.handovers + blockIdx.y, .producers = SCORING_BLOCKS, .consumers = 1, .mailbox = a.mailbox};
  if (blockIdx.x < SCORING_BLOCKS) {
    score_key_blocks(a, row.slot, key_blocks);
    handover.arrive();
  } else {
    handover.await();
    select_blocks<INDEX_BUDGET>(a.scores + blockIdx.y * ROW_SCORES, key_blocks, a.selected + blockIdx.y * INDEX_BUDGET);
  }
}
