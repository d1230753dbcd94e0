// The latent_attend step (latent.h).
//
//   q, out  float[row][head][head_size]
//
// An item is some heads of one row. As in attention.c, it goes through the row's records a tile at a time with a
// running softmax, and a head's result does not depend on the other heads of its item. The two products bound the
// speed.

typedef struct {
  const Latent* step;
  int item_heads;
} LatentWork;

// Returns the i-th record that row r attends to: first the keys of its sliding window, and then compressed rows.
static const u8* latent_record(const Latent* step, int r, int i) {
  Row row = step->window->row[r];
  int recent_count = MIN(row.position + 1, step->sliding_window);
  if (i < recent_count)
    return (const u8*)recent_key(step, row.slot, row.position - i, step->ring_rows, step->head_size);
  const i32* chosen = carried_by(step->chosen, r, step->carried_bytes);
  int index = i - recent_count;
  if (visible_rows(row.position, step->ratio) > step->index_budget) index = chosen[index];
  return (const u8*)compressed_row(step, latent_page_table(step, row), index, step->ratio, step->head_size);
}

static void attend_to_latents(const void* context, int item) {
  const LatentWork* work = context;
  const Latent* step = work->step;
  int items_per_row = CEIL_DIV(step->heads, work->item_heads);
  int r = item / items_per_row;
  int first_head = item % items_per_row * work->item_heads;
  int heads = MIN(work->item_heads, step->heads - first_head);
  int size = step->head_size;
  int position = step->window->row[r].position;
  int first_value = (r * step->heads + first_head) * size;

  Softmax softmax[heads];
  int key_depths[heads];
  _Alignas(CACHE_LINE_BYTES) float q[heads][size];
  _Alignas(CACHE_LINE_BYTES) float sums[heads][size];
  memset(sums, 0, sizeof sums);
  copy_floats(q[0], (const float*)step->q + first_value, heads * size);
  for (int h = 0; h < heads; h++) {
    softmax[h] = (Softmax){.top = step->sinks[first_head + h], .totals = {1}};
    key_depths[h] = size;
    rotate_last(q[h], size, step, position);
    scale_floats(q[h], size, 1.f / sqrtf(size));
  }

  int count = MIN(position + 1, step->sliding_window) + MIN(visible_rows(position, step->ratio), step->index_budget);
  _Alignas(CACHE_LINE_BYTES) float scores[heads][TILE_RECORDS];
  _Alignas(CACHE_LINE_BYTES) float tile[TILE_RECORDS * size];  // the records transposed, and then as they are
  for (int first = 0; first < count; first += TILE_RECORDS) {
    int in_tile = MIN(TILE_RECORDS, count - first);
    const u8* records[TILE_RECORDS];
    for (int t = 0; t < TILE_RECORDS; t++) records[t] = latent_record(step, r, first + MIN(t, in_tile - 1));

    load_keys((float (*)[TILE_RECORDS])tile, records, KV_FP16, size);
    memset(scores, 0, sizeof scores);
    add_products(scores[0], q[0], size, tile, heads, key_depths, TILE_RECORDS);
    int value_depths[heads];
    for (int h = 0; h < heads; h++) {
      advance_softmax(&softmax[h], scores[h], in_tile, sums[h], size);
      value_depths[h] = in_tile;
    }

    for (int t = 0; t < in_tile; t++) halves_to_floats(tile + t * size, records[t], size);
    add_products(sums[0], scores[0], TILE_RECORDS, tile, heads, value_depths, size);
  }

  for (int h = 0; h < heads; h++) {
    scale_floats(sums[h], size, 1.f / pairwise(softmax[h].totals));
    rotate_last(sums[h], size, step, -position);
  }
  copy_floats((float*)step->out + first_value, sums[0], heads * size);
}

EXPORT void step_latent_attend(Pool* pool, const Latent* step) {
  int rows = step->window->rows;
  int heads_per_thread = ROUND_UP(CEIL_DIV(rows * step->heads, pool->thread_count), PATCH_ROWS);
  LatentWork work = {.step = step, .item_heads = MIN(MAX(heads_per_thread, 1), MAX_BATCH_QUERIES)};
  parallel(pool, rows * CEIL_DIV(step->heads, work.item_heads), attend_to_latents, &work);
}
