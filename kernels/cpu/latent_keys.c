// The steps of latent attention (latent.h) that prepare a row's queries and keys: latent_keys, index_keys and
// index_queries. An item is one row, and takes little time beside the projections.

static const i32* latent_page_table(const Latent* step, Row row) { return step->page_table + row.slot * step->pages; }

// Applies RoPE to the last channels of a vector.
static void rotate_last(float* x, int size, const Latent* step, int position) {
  float* last = x + size - step->rotated;
  for (int pair = 0; pair < step->rotated / 2; pair++)
    rotate_pair(last, pair, rope_angle(step->frequencies[pair], position), 1.f, step->rotated, true);
}

static void store_rotated(u16* out, const float* x, int size, const Latent* step, int position) {
  float rotated[size];
  copy_floats(rotated, x, size);
  rotate_last(rotated, size, step, position);
  store_record((u8*)out, rotated, KV_FP16, size);
}

// Keeps row r's half of a pair. If the row completes that pair, it leaves their mixture in `out`.
static void pool_pair(float* out, const Latent* step, int r) {
  Row row = step->window->row[r];
  int size = step->head_size;
  const float* value = step->raw_value + r * size;
  const float* gate = step->raw_gate + r * size;
  float* ring = of_slot(step->ring, row.slot, step->slot_bytes);
  float* kept = ring + ring_index(row, 0, step->pair_rows) * 2 * size;
  copy_floats(kept, value, size);
  copy_floats(kept + size, gate, size);
  if (!completes_row(row.position, step->ratio)) return;

  const float* in_ring = ring + ring_index(row, 1, step->pair_rows) * 2 * size;
  const float* first = row.earlier > 0 ? value - size : in_ring;
  const float* first_gate = row.earlier > 0 ? gate - size : in_ring + size;
  for (int i = 0; i < size; i++) out[i] = pooled_pair(first[i], first_gate[i], value[i], gate[i]);
}

static void compress(const Latent* step, int r) {
  Row row = step->window->row[r];
  int size = step->head_size;
  float* pooled = (float*)step->pooled + r * size;
  if (step->ratio == 1)
    copy_floats(pooled, step->raw_value + r * size, size);
  else
    pool_pair(pooled, step, r);
  if (!completes_row(row.position, step->ratio)) {
    clear_floats(pooled, size);
    return;
  }
  normalise(pooled, pooled, step->compressed_norm, size, step->eps);
  int index = row.position / step->ratio;
  u16* out = compressed_row(step, latent_page_table(step, row), index, step->ratio, size);
  store_rotated(out, pooled, size, step, index * step->ratio);
}

static void store_latent_keys(const void* context, int r) {
  const Latent* step = context;
  Row row = step->window->row[r];
  int size = step->head_size;
  int rank = step->query_rank;
  normalise((float*)step->low_query + r * rank, step->raw_query + r * rank, step->query_norm, rank, step->eps);
  float key[size];
  normalise(key, step->raw_key + r * size, step->key_norm, size, step->eps);
  store_rotated(recent_key(step, row.slot, row.position, step->ring_rows, size), key, size, step, row.position);
  if (step->compresses) compress(step, r);
}

EXPORT void step_latent_keys(Pool* pool, const Latent* step) {
  parallel(pool, step->window->rows, store_latent_keys, step);
}

static void store_compressed_key(const void* context, int r) {
  const Latent* step = context;
  Row row = step->window->row[r];
  if (!completes_row(row.position, step->ratio)) return;
  int size = step->index_size;
  float key[size];
  normalise(key, step->raw_index_key + r * size, step->index_key_norm, size, step->eps);
  int index = row.position / step->ratio;
  u16* out = compressed_key(step, latent_page_table(step, row), index, step->ratio, size);
  store_rotated(out, key, size, step, index * step->ratio);
}

EXPORT void step_index_keys(Pool* pool, const Latent* step) {
  parallel(pool, step->window->rows, store_compressed_key, step);
}

static void rotate_index_queries(const void* context, int r) {
  const Latent* step = context;
  int size = step->index_size;
  for (int head = 0; head < step->index_heads; head++) {
    int first = (r * step->index_heads + head) * size;
    const float* raw = (const float*)step->raw_index_queries + first;
    store_rotated(step->index_queries + first, raw, size, step, step->window->row[r].position);
  }
}

EXPORT void step_index_queries(Pool* pool, const Latent* step) {
  parallel(pool, step->window->rows, rotate_index_queries, step);
}
