// The indexer of Attention (steps.h): scores every finished block of tokens, then keeps the best. blockIdx.y is the
// row, and a row whose blocks are all within the budget does nothing. Scoring is bound by reading the keys.
#include "heads.cuh"

// The number of blocks that this row chooses among, or 0.
INLINE int await_blocks(const Attention& a) {
  int position = blockIdx.y < a.window->rows ? a.window->row[blockIdx.y].position : 0;
  await_inputs();
  return is_sparse(position, INDEX_RATIO, INDEX_BUDGET) ? (position + 1) / INDEX_RATIO : 0;
}

#ifdef BUILD_INDEX_SCORE
// A thread to a key.
KERNEL void index_score(const Attention& a) {
  __shared__ float4 q[INDEX_HEADS][INDEX_SIZE / 4];
  int blocks = await_blocks(a);
  if (blockIdx.x * THREADS >= blocks) return;
  FOR_THREADS(i, INDEX_HEADS * INDEX_SIZE / 4) {
    q[i / (INDEX_SIZE / 4)][i % (INDEX_SIZE / 4)] = quad_at(a.index_q + blockIdx.y * INDEX_HEADS * INDEX_SIZE + 4 * i);
  }
  __syncthreads();
  const i32* page_table = a.page_table + a.window->row[blockIdx.y].slot * PAGES;
  if (int block = blockIdx.x * THREADS + threadIdx.x; block < blocks) {
    const uint4* key = (const uint4*)block_key(&a, page_table, block, INDEX_RATIO, INDEX_SIZE);
    float sums[INDEX_HEADS] = {}, score = 0;
    UNROLLED(octet, INDEX_SIZE / 8) {
      uint4 halves = key[octet];
      UNROLLED(i, 2) UNROLLED(h, INDEX_HEADS) {
        float4 k = float_weights<F16>((const u8*)&halves, i), v = q[h][2 * octet + i];
        sums[h] = fmaf(k.w, v.w, fmaf(k.z, v.z, fmaf(k.y, v.y, fmaf(k.x, v.x, sums[h]))));
      }
    }
    UNROLLED(h, INDEX_HEADS) score += MAX(sums[h], 0.f);
    a.scores[blockIdx.y * SCORES + block] = score;
  }
}
#endif

#ifdef BUILD_INDEX_SELECT
// A block to a row.
KERNEL void index_select(const Attention& a) {
  if (int blocks = await_blocks(a))
    select_blocks(a.scores + blockIdx.y * SCORES, blocks, a.selected + blockIdx.y * INDEX_BUDGET);
}
#endif
