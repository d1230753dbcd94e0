// The indexer of Attention (steps.h): it scores every finished key block of INDEX_RATIO tokens, then keeps the best.
//
// blockIdx.y is the row. A row whose key blocks all fit the budget does nothing. Scoring is bound by reading the keys.
#include "heads.cuh"
#include "select_blocks.cuh"

// Waits for the inputs, and returns the number of key blocks that this row chooses among, or 0 if it need not choose.
INLINE int await_key_blocks(const Attention& a) {
  int position = blockIdx.y < a.window->rows ? a.window->row[blockIdx.y].position : 0;
  await_inputs();
  return is_sparse(position, INDEX_RATIO, INDEX_BUDGET) ? (position + 1) / INDEX_RATIO : 0;
}

#ifdef BUILD_INDEX_SCORE
// A thread scores one key block: the sum over the indexer's heads of relu(query . key).
KERNEL void index_score(const Attention& a) {
  constexpr int INDEX_QUADS = INDEX_SIZE / QUAD;
  __shared__ float4 queries[INDEX_HEADS][INDEX_QUADS];
  int key_blocks = await_key_blocks(a);
  if (blockIdx.x * THREADS >= key_blocks) {
    return;
  }
  FOR_THREADS (i, INDEX_HEADS * INDEX_QUADS) {
    queries[i / INDEX_QUADS][i % INDEX_QUADS] = quad_at(a.index_q + blockIdx.y * INDEX_HEADS * INDEX_SIZE + QUAD * i);
  }
  __syncthreads();

  const i32* page_table = a.page_table + a.window->row[blockIdx.y].slot * PAGES;
  int key_block = blockIdx.x * THREADS + threadIdx.x;
  if (key_block >= key_blocks) {
    return;
  }
  const uint4* key = (const uint4*)block_key(&a, page_table, key_block, INDEX_RATIO, INDEX_SIZE);
  float sums[INDEX_HEADS] = {};
  UNROLLED (octet, INDEX_SIZE / OCTET) {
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
#endif

#ifdef BUILD_INDEX_SELECT
// A block takes a row.
KERNEL void index_select(const Attention& a) {
  int key_blocks = await_key_blocks(a);
  if (key_blocks != 0) {
    select_blocks(a.scores + blockIdx.y * ROW_SCORES, key_blocks, a.selected + blockIdx.y * INDEX_BUDGET);
  }
}
#endif
