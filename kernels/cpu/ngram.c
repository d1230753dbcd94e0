// The n-gram embeddings: the steps NgramRows, NgramMix and EngramGate (steps.h), and the reading of rows for prefill
// passes.
//
// Each head hashes the last few tokens to a row of a table. The table is too large for RAM, so it stays in its file,
// and the pool reads the rows for the GPU too. The result is float[row][head][table.columns]. An item is one token.
// The drive's latency bounds the speed, so an item asks for all its rows before it waits for any of them.

// The heads are divided evenly among the lengths of n-gram, from this length up to the step's `order`.
enum { SHORTEST_NGRAM = 2 };

static i32* token_history(const NgramRows* step, int slot) {
  return step->host_history + slot * step->pages * PAGE_TOKENS;
}

// Returns the offset in the file of one head's table row, for the n-gram that ends at `position`.
static u64 table_row_offset(const NgramRows* step, const i32* tokens, int position, int head) {
  int layer_heads = step->heads / step->layers;
  int heads_per_length = layer_heads / (step->order - SHORTEST_NGRAM + 1);
  int length = SHORTEST_NGRAM + head % layer_heads / heads_per_length;
  const u64* multipliers = step->host_multipliers + head / layer_heads * step->order;
  u64 hash = 0;
  // An n-gram does not reach back past the sequence's start, or past an earlier reset token. What lies beyond either
  // counts as reset tokens.
  bool is_cut_off = false;
  for (int back = 0; back < length; back++) {
    u32 token = is_cut_off || back > position ? step->reset_token : (u32)tokens[position - back];
    if (step->host_token_map)
      token = step->host_token_map[token];
    else
      is_cut_off = back > 0 && token == step->reset_token;
    hash ^= token * multipliers[back];
  }
  u64 table_row = step->host_offsets[head] + hash % step->host_sizes[head];
  return step->file_offset + table_row * step->table.row_bytes;
}

// Reads and decodes every head's table row for one token, into row r of the result.
static void read_token_rows(const NgramRows* step, int slot, int position, int r) {
  int heads = step->heads;
  u64 row_bytes = step->table.row_bytes;
  u64 offsets[heads];
  u8 table_rows[heads][row_bytes];
  for (int head = 0; head < heads; head++)
    offsets[head] = table_row_offset(step, token_history(step, slot), position, head);
  if (!os_read_rows(step->file, table_rows[0], row_bytes, offsets, heads)) {
    set_fault(step->mailbox, FAULT_READ);
    return;
  }
  for (int head = 0; head < heads; head++) {
    decode_floats(step->host_out + ((u64)r * heads + head) * step->table.columns, &step->table, table_rows[head]);
  }
}

static void read_for_window_row(const void* context, int r) {
  const NgramRows* step = context;
  Row row = step->host_window->row[r];
  read_token_rows(step, row.slot, row.position, r);
}

EXPORT void step_ngram_rows(Pool* pool, const NgramRows* step) {
  const Window* window = step->host_window;
  for (int r = 0; r < window->rows; r++) {
    Row row = window->row[r];
    token_history(step, row.slot)[row.position] = token_of(row, step->host_earlier);
  }
  parallel(pool, window->rows, read_for_window_row, step);
  // A GPU fetches the result from host_out by itself.
  if (!pool->current_task->serving) copy_floats(step->out, step->host_out, window->rows * step->width);
}

// A prompt's rows are read by threads of their own, which mostly sleep. Each asks for ROWS_AT_ONCE before it waits, so
// a batch has up to 512 reads in flight. A request to the file cache costs microseconds, so one thread would not do.
enum { READING_THREADS = 16, ROWS_AT_ONCE = 32 };

// The table's rows for some tokens, in the order of token and head.
typedef struct {
  const NgramRows* step;
  const i32* tokens;
  int first_position;
  int rows;
  u8* out;
  _Atomic int next_row;
  _Atomic bool has_failed;
} RowReading;

static void* read_unclaimed_rows(void* context) {
  RowReading* reading = context;
  const NgramRows* step = reading->step;
  u64 row_bytes = step->table.row_bytes;
  while (!reading->has_failed) {
    int first = atomic_fetch_add(&reading->next_row, ROWS_AT_ONCE);
    int count = MIN(ROWS_AT_ONCE, reading->rows - first);
    if (count <= 0) break;
    u64 offsets[ROWS_AT_ONCE];
    for (int i = 0; i < count; i++) {
      int position = reading->first_position + (first + i) / step->heads;
      offsets[i] = table_row_offset(step, reading->tokens, position, (first + i) % step->heads);
    }
    if (!os_read_rows(step->file, reading->out + first * row_bytes, row_bytes, offsets, count))
      reading->has_failed = true;
  }
  return NULL;
}

// Reads every head's row, as it is stored, for `count` positions of a sequence. Returns whether all were read.
// The threads take turns with `cpus`, unless there are none.
EXPORT int read_ngram_rows(const NgramRows* step, const i32* tokens, int first_position, int count, u8* out,
                           const i32* cpus, int cpu_count) {
  RowReading reading = {
      .step = step, .tokens = tokens, .first_position = first_position, .rows = count * step->heads, .out = out};
  OsThread threads[READING_THREADS];
  int started = 0;
  while (started < READING_THREADS && reading.next_row < reading.rows) {
    if (!os_start_thread(&threads[started], read_unclaimed_rows, &reading)) break;
    if (cpu_count > 0) os_pin_thread(&threads[started], cpus[started % cpu_count]);
    started++;
  }
  if (started == 0) read_unclaimed_rows(&reading);
  for (int i = 0; i < started; i++) os_join_thread(&threads[i]);
  return !reading.has_failed;
}

// Returns a stream's part of the ring's entry for `back` positions before a row. The ring is
// float[slot][ring_rows][stream][width].
static float* ngram_ring_entry(const NgramMix* step, Row row, int back, int stream) {
  float* ring = of_slot(step->ring, row.slot, step->slot_bytes);
  return ring + (ring_index(row, back, step->ring_rows) * step->streams + stream) * step->width;
}

// An item of NgramMix is one stream. Its rows go in order, because each row's convolution reads the rows before it.
static void mix_ngram_stream(const void* context, int stream) {
  const NgramMix* step = context;
  int width = step->width;
  int taps = step->taps;
  int first_channel = stream * width;
  const float* kernel = step->conv + first_channel * taps;  // [channel][tap]
  float key[width];
  float query[width];
  float gated[width];
  float convolved[width];
  for (int r = 0; r < step->window->rows; r++) {
    Row row = step->window->row[r];
    int first = (r * step->streams + stream) * width;
    float* residual = step->residual + first;

    // The more the n-gram's key agrees with the stream, the more of the n-gram's value is let in.
    normalise(key, step->key + first, step->key_norm + first_channel, width, step->eps);
    normalise(query, residual, step->query_norm + first_channel, width, step->eps);
    float gate = ngram_gate(dot_floats(key, query, width) / sqrtf(width));
    for (int i = 0; i < width; i++) gated[i] = gate * step->value[r * width + i];

    normalise(ngram_ring_entry(step, row, 0, stream), gated, step->conv_norm + first_channel, width, step->eps);
    clear_floats(convolved, width);
    for (int tap = 0; tap < taps; tap++) {
      int back = (taps - 1 - tap) * step->dilation;
      if (back > row.position) continue;
      const float* past = ngram_ring_entry(step, row, back, stream);
      for (int i = 0; i < width; i++) convolved[i] += kernel[i * taps + tap] * past[i];
    }
    for (int i = 0; i < width; i++) residual[i] += gated[i] + silu(convolved[i]);
  }
}

EXPORT void step_ngram_mix(Pool* pool, const NgramMix* step) { parallel(pool, step->streams, mix_ngram_stream, step); }

// An item of EngramGate is one stream of one row.
static void gate_engram_stream(const void* context, int item) {
  const EngramGate* step = context;
  int width = step->width;
  int stream = item % step->streams;
  const float* parts = (const float*)step->keys_and_value + item / step->streams * (step->streams + 1) * width;
  const float* value = parts + step->streams * width;
  float* residual = step->residual + item * width;
  float key[width];
  normalise(key, parts + stream * width, step->weight + stream * width, width, step->eps);
  float residual_factor = inverse_rms(dot_floats(residual, residual, width), width, step->eps);
  float gate = engram_gate(dot_floats(key, residual, width) * residual_factor / sqrtf(width));
  for (int i = 0; i < width; i++) residual[i] += gate * value[i];
}

EXPORT void step_engram_gate(Pool* pool, const EngramGate* step) {
  parallel(pool, step->window->rows * step->streams, gate_engram_stream, step);
}
