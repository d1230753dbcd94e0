// The indexer of sparse attention (Attention in steps.h), which chooses the key blocks that each row attends to.
//
// A key block is index_ratio consecutive tokens, and its key is the mean of their raw index keys, normed and rotated.
// A row scores a key block by the sum over the index heads of relu(query . key), and selects the best index_budget.
//
//   index_q   float[row][index head][index_size]
//   index_k   float[row][index_size]
//   scores    float[row][key block]
//   selected  i32[row][index_budget], ascending
//
// An item is one row. Its time grows with the context, since it scores and sorts all the row's key blocks.

// Prepares row r's index queries in place and keeps its raw key. If the row ends a key block, it stores that key too.
static void prepare_index(const Attention* step, int r) {
  Row row = step->window->row[r];
  int size = step->index_size;
  int ratio = step->index_ratio;
  for (int head = 0; head < step->index_heads; head++)
    norm_and_rotate(step->index_q + (r * step->index_heads + head) * size, step, step->index_q_norm, size,
                    axes_of(step, row.slot, row.position));

  const float* raw_key = step->index_k + r * size;
  float* ring = of_slot(step->index_ring, row.slot, step->slot_bytes);
  copy_floats(ring + ring_index(row, 0, step->ring_rows) * size, raw_key, size);
  bool ends_block = (row.position + 1) % ratio == 0;
  if (!ends_block) return;

  float key[size];
  clear_floats(key, size);
  for (int back = 0; back < ratio; back++) {
    const float* past = recent(raw_key, ring, row, back, step->ring_rows, size);
    for (int i = 0; i < size; i++) key[i] += past[i] / ratio;
  }
  int block_start = row.position + 1 - ratio;
  norm_and_rotate(key, step, step->index_k_norm, size, axes_of(step, row.slot, block_start));
  const i32* page_table = step->page_table + row.slot * step->pages;
  store_record((u8*)block_key(step, page_table, row.position / ratio, ratio, size), key, KV_FP16, size);
}

static float score_key_block(const Attention* step, int r, int block) {
  int size = step->index_size;
  const i32* page_table = step->page_table + step->window->row[r].slot * step->pages;
  float key[size];
  halves_to_floats(key, (const u8*)block_key(step, page_table, block, step->index_ratio, size), size);
  float score = 0;
  for (int head = 0; head < step->index_heads; head++) {
    const float* query = step->index_q + (r * step->index_heads + head) * size;
    score += fmaxf(dot_floats(key, query, size), 0.f);
  }
  return score;
}

typedef struct {
  const Attention* step;
  u64* rankings;  // [row][max_blocks]
  int max_blocks;
} SelectionWork;

static void select_for_row(const void* context, int r) {
  const SelectionWork* work = context;
  const Attention* step = work->step;
  int position = step->window->row[r].position;
  if (!is_sparse(position, step->index_ratio, step->index_budget)) return;
  int blocks = (position + 1) / step->index_ratio;
  float* scores = step->scores + r * work->max_blocks;
  u64* ranking = work->rankings + r * work->max_blocks;
  for (int block = 0; block < blocks; block++) {
    scores[block] = score_key_block(step, r, block);
    ranking[block] = ranked(scores[block], block);
  }
  sort_ranked(ranking, blocks);

  // No two ranked() keys are equal, so exactly index_budget of them reach the last that is selected.
  u64 last_selected = ranking[step->index_budget - 1];
  i32* selected = step->selected + r * step->index_budget;
  int count = 0;
  for (int block = 0; block < blocks; block++) {
    if (ranked(scores[block], block) >= last_selected) selected[count++] = block;
  }
}

// Fills `selected` for each row that has more key blocks than the budget.
static void select_key_blocks(Pool* pool, const Attention* step) {
  int rows = step->window->rows;
  int max_blocks = step->pages * PAGE_TOKENS / step->index_ratio;
  SelectionWork work = {
      .step = step,
      .rankings = scratch(pool, (u64)rows * max_blocks * sizeof(u64)),
      .max_blocks = max_blocks,
  };
  parallel(pool, rows, select_for_row, &work);
}
