// The Attention step (steps.h). It stores each row's keys and values, lets the indexer select, and then attends.
//
//   q     float[row][head][head_size], with as much again for the gate after each head if `gated`
//   k, v  float[row][kv head][head_size]
//   out   float[row][head][head_size]
//
// A query is one head of one row. An item is a batch of queries that read the same records. It goes through the records
// a tile at a time with a running softmax, as FlashAttention does, so a record is decoded once for the whole batch.
// With few queries that decoding bounds the speed, and with many the two products do.
//
// Tiles start at a query's first record and each sum runs in order, so a result does not depend on the batch.

enum {
  // The arrays of a batch are on the stack, and with this many queries they still fit the L2 cache.
  MAX_BATCH_QUERIES = 64,
  // A thread that finishes early can then take over some of another thread's work.
  BATCHES_PER_THREAD = 2,
  // A product keeps a patch of its sums in registers: this many rows, and PATCH_VECTORS vectors in each row.
  PATCH_ROWS = 4,
  PATCH_COLUMNS = PATCH_VECTORS * sizeof(Floats) / sizeof(float),
};

static void store_row_kv(const void* context, int r) {
  const Attention* step = context;
  Row row = step->window->row[r];
  int size = step->head_size;
  for (int kv_head = 0; kv_head < step->kv_heads; kv_head++) {
    float key[size];
    float value[size];
    copy_floats(key, step->k + (r * step->kv_heads + kv_head) * size, size);
    copy_floats(value, step->v + (r * step->kv_heads + kv_head) * size, size);
    norm_and_rotate(key, step, step->k_norm, size, axes_of(step, row.slot, row.position));
    u8* record = key_record(step, row.page, row.position, kv_head);
    store_record(record, key, step->key_type, size);
    store_record(record + value_offset_bytes(step), value, step->value_type, size);
  }
  if (step->index_heads > 0) prepare_index(step, r);
}

// ---- Products of float matrices

// c += a b, for a constant number of rows, of which only the first `depth` columns of a count.
INLINE void add_row_products(float* c, const float* a, int a_pitch, const float* b, int rows, int depth, int columns) {
  for (int first = 0; first < columns; first += PATCH_COLUMNS) {
    Floats sums[PATCH_ROWS][PATCH_VECTORS];
    for (int row = 0; row < rows; row++) {
      const Floats* c_row = (const Floats*)(c + row * columns + first);
      for (int v = 0; v < PATCH_VECTORS; v++) sums[row][v] = c_row[v];
    }
    for (int k = 0; k < depth; k++) {
      const Floats* b_row = (const Floats*)(b + k * columns + first);
      for (int row = 0; row < rows; row++) {
        for (int v = 0; v < PATCH_VECTORS; v++)
          sums[row][v] = multiply_add(a[row * a_pitch + k], b_row[v], sums[row][v]);
      }
    }
    for (int row = 0; row < rows; row++) {
      Floats* c_row = (Floats*)(c + row * columns + first);
      for (int v = 0; v < PATCH_VECTORS; v++) c_row[v] = sums[row][v];
    }
  }
}

// Whether the `count` rows from `first` on exist and have the same depth.
INLINE bool share_depth(const int* depths, int rows, int first, int count) {
  return first + count <= rows && depths[first + count - 1] == depths[first];
}

// c[row] += a[row][:depths[row]] b. The depths must not fall from one row to the next. The rows of b and c have
// `columns` floats, which is a multiple of PATCH_COLUMNS.
static void add_products(float* c, const float* a, int a_pitch, const float* b, int rows, const int* depths,
                         int columns) {
  int row = 0;
  while (row < rows) {
    float* c_rows = c + row * columns;
    const float* a_rows = a + row * a_pitch;
    if (share_depth(depths, rows, row, PATCH_ROWS)) {
      add_row_products(c_rows, a_rows, a_pitch, b, PATCH_ROWS, depths[row], columns);
      row += PATCH_ROWS;
    } else if (share_depth(depths, rows, row, 2)) {
      add_row_products(c_rows, a_rows, a_pitch, b, 2, depths[row], columns);
      row += 2;
    } else {
      add_row_products(c_rows, a_rows, a_pitch, b, 1, depths[row], columns);
      row += 1;
    }
  }
}

// ---- Attending

// A query's softmax over the tiles so far.
typedef struct {
  float top;                   // the largest score
  float totals[PARTIAL_SUMS];  // the sum of exp(score - top), in parts
} Softmax;

// Turns the first `count` scores of a tile into exp(score - top). If the tile raises the top, it also scales down the
// totals and the query's weighted sum of values, `sums`.
INLINE void advance_softmax(Softmax* restrict softmax, float* restrict scores, int count, float* restrict sums,
                            int size) {
  for (int t = count; t < TILE_RECORDS; t++) scores[t] = -INFINITY;
  u32 largest_key = 0;  // a maximum vectorises over integers, and not over floats
  for (int t = 0; t < TILE_RECORDS; t++) largest_key = MAX(largest_key, ordered(scores[t]));
  float largest = unordered(largest_key);
  if (largest > softmax->top) {
    float factor = exact_exp(softmax->top - largest);
    scale_floats(softmax->totals, PARTIAL_SUMS, factor);
    scale_floats(sums, size, factor);
    softmax->top = largest;
  }
  for (int t = 0; t < TILE_RECORDS; t++) scores[t] = exact_exp(scores[t] - softmax->top);
  for (int first = 0; first < TILE_RECORDS; first += PARTIAL_SUMS) {
    for (int part = 0; part < PARTIAL_SUMS; part++) softmax->totals[part] += scores[first + part];
  }
}

// Consecutive queries of one KV head. The queries of a KV head are numbered by row, and within a row by head.
typedef struct {
  const Attention* step;
  int kv_head;
  int first;
  int count;
} QueryBatch;

typedef struct {
  int row;
  int position;
  int row_head;  // row * heads + head, which indexes q and out
  int records;   // how many records the query attends to
} Query;

INLINE Query query_of(const QueryBatch* batch, int index) {
  const Attention* step = batch->step;
  int heads_per_kv_head = step->heads / step->kv_heads;
  int row = (batch->first + index) / heads_per_kv_head;
  int head = batch->kv_head * heads_per_kv_head + (batch->first + index) % heads_per_kv_head;
  int position = step->window->row[row].position;
  return (Query){
      .row = row,
      .position = position,
      .row_head = row * step->heads + head,
      .records = attended_count(position, step->index_ratio, step->index_budget),
  };
}

// The query's part of `q`: its values, followed by its gate if there is one.
INLINE const float* projected_query(const Attention* step, Query query) {
  int floats_per_head = step->gated ? 2 * step->head_size : step->head_size;
  return step->q + query.row_head * floats_per_head;
}

static void load_query(float* out, const Attention* step, Query query) {
  int size = step->head_size;
  copy_floats(out, projected_query(step, query), size);
  norm_and_rotate(out, step, step->q_norm, size, axes_of(step, step->window->row[query.row].slot, query.position));
  hadamard(out, step->key_type, size);
  scale_floats(out, size, step->scale);
}

// Writes a query's result from its weighted sum of values, which it overwrites.
static void store_result(const Attention* step, Query query, float* sums, const Softmax* softmax) {
  int size = step->head_size;
  float total = pairwise(softmax->totals);
  float* out = step->out + query.row_head * size;
  hadamard(sums, step->value_type, size);
  for (int i = 0; i < size; i++) out[i] = sums[i] / total;
  if (step->gated) {
    const float* gate = projected_query(step, query) + size;
    for (int i = 0; i < size; i++) out[i] *= sigmoid(gate[i]);
  }
}

// Finds a tile of the key records that row r attends to: `count` of them, from number `first` on. The rest of the tile
// repeats the last record, so that a whole tile can be decoded.
static void find_records(const u8** records, const Attention* step, int r, int kv_head, int first, int count) {
  Row row = step->window->row[r];
  const i32* selected = step->selected + r * step->index_budget;
  const i32* page_table = step->page_table + row.slot * step->pages;
  for (int t = 0; t < TILE_RECORDS; t++) {
    int number = first + MIN(t, count - 1);
    int position = attended_position(number, selected, row.position, step->index_ratio, step->index_budget);
    records[t] = key_record(step, page_table[position / PAGE_TOKENS], position, kv_head);
  }
}

// Decodes the values that go with `count` key records into float[count][padded_size], padded with zeros.
INLINE void load_values(float* out, const Attention* step, const u8* const* records, int count, int padded_size) {
  int size = step->head_size;
  for (int t = 0; t < count; t++) {
    float* value = out + t * padded_size;
    load_value(value, records[t] + value_offset_bytes(step), step->value_type, size);
    for (int i = size; i < padded_size; i++) value[i] = 0;
  }
}

static void attend(const void* context, int item) {
  const QueryBatch* batch = (const QueryBatch*)context + item;
  const Attention* step = batch->step;
  int count = batch->count;
  int size = step->head_size;
  int padded_size = ROUND_UP(size, PATCH_COLUMNS);

  Query queries[count];
  Softmax softmax[count];
  int key_depths[count];
  _Alignas(CACHE_LINE_BYTES) float q[count][size];
  _Alignas(CACHE_LINE_BYTES) float sums[count][padded_size];
  memset(sums, 0, sizeof sums);
  for (int j = 0; j < count; j++) {
    queries[j] = query_of(batch, j);
    softmax[j] = (Softmax){.top = -INFINITY};
    key_depths[j] = size;
    load_query(q[j], step, queries[j]);
  }

  // The last query attends to the most records, and each other query to the first so many of the same records.
  Query last = query_of(batch, count - 1);
  int in_tile[count];  // how many of the tile's records each query attends to
  _Alignas(CACHE_LINE_BYTES) float scores[count][TILE_RECORDS];
  _Alignas(CACHE_LINE_BYTES) float tile[TILE_RECORDS * padded_size];  // the keys, and then the values in their place
  for (int first = 0; first < last.records; first += TILE_RECORDS) {
    for (int j = 0; j < count; j++) in_tile[j] = MAX(0, MIN(TILE_RECORDS, queries[j].records - first));
    const u8* records[TILE_RECORDS];
    find_records(records, step, last.row, batch->kv_head, first, in_tile[count - 1]);

    load_keys((float (*)[TILE_RECORDS])tile, records, step->key_type, size);
    memset(scores, 0, sizeof scores);
    add_products(scores[0], q[0], size, tile, count, key_depths, TILE_RECORDS);
    for (int j = 0; j < count; j++) {
      if (in_tile[j] > 0) advance_softmax(&softmax[j], scores[j], in_tile[j], sums[j], size);
    }

    load_values(tile, step, records, in_tile[count - 1], padded_size);
    add_products(sums[0], scores[0], TILE_RECORDS, tile, count, in_tile, padded_size);
  }
  for (int j = 0; j < count; j++) store_result(step, queries[j], sums[j], &softmax[j]);
}

// Whether row r reads the same records as the row before it, and one more. That holds within a run, until the rows
// are far enough into the sequence to select their own key blocks.
static bool extends_previous_row(const Attention* step, int r) {
  Row row = step->window->row[r];
  return row.earlier > 0 && !is_sparse(row.position, step->index_ratio, step->index_budget);
}

// Cuts the window's queries into batches, and returns their number.
static int make_batches(QueryBatch* batches, const Attention* step, int threads) {
  int rows = step->window->rows;
  int heads_per_kv_head = step->heads / step->kv_heads;
  int batch_queries = MIN(MAX_BATCH_QUERIES, CEIL_DIV(rows * step->heads, BATCHES_PER_THREAD * threads));
  int count = 0;
  int first_row = 0;
  while (first_row < rows) {
    int end_row = first_row + 1;
    while (end_row < rows && extends_previous_row(step, end_row)) end_row++;
    int end = end_row * heads_per_kv_head;
    for (int kv_head = 0; kv_head < step->kv_heads; kv_head++) {
      for (int first = first_row * heads_per_kv_head; first < end; first += batch_queries) {
        batches[count++] = (QueryBatch){
            .step = step,
            .kv_head = kv_head,
            .first = first,
            .count = MIN(batch_queries, end - first),
        };
      }
    }
    first_row = end_row;
  }
  return count;
}

EXPORT void step_attention(Pool* pool, const Attention* step) {
  int rows = step->window->rows;
  parallel(pool, rows, store_row_kv, step);
  if (!step->q) return;
  if (step->index_heads > 0) select_key_blocks(pool, step);
  QueryBatch* batches = scratch(pool, rows * step->heads * sizeof(QueryBatch));
  int batch_count = make_batches(batches, step, pool->thread_count);
  parallel(pool, batch_count, attend, batches);
}
