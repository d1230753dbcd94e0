// The n-gram embeddings: the NgramRows and NgramMix steps (steps.h), and PromptNgramRows (prompt.h).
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
  int heads_per_length = step->heads / (step->order - SHORTEST_NGRAM + 1);
  int length = SHORTEST_NGRAM + head / heads_per_length;
  u64 hash = 0;
  // An n-gram does not reach back past the sequence's start, or past an earlier reset token. What lies beyond either
  // counts as reset tokens.
  bool is_cut_off = false;
  for (int back = 0; back < length; back++) {
    u32 token = is_cut_off || back > position ? step->reset_token : (u32)tokens[position - back];
    is_cut_off = back > 0 && token == step->reset_token;
    hash ^= token * step->host_multipliers[back];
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

static void read_for_prefill_row(const void* context, int r) {
  const PromptNgramRows* prefill = context;
  read_token_rows(&prefill->step, prefill->span.slot, prefill->span.position + r, r);
}

EXPORT void step_prompt_ngram_rows(Pool* pool, const PromptNgramRows* prefill) {
  parallel(pool, prefill->span.count, read_for_prefill_row, prefill);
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
