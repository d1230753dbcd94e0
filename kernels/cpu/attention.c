// Attention (steps.h). Bound by reading the KV pages.

static void turn_head(float* head, const Attention* a, const float* norm, int size, int position) {
  if (norm) normalise(head, head, norm, size, a->eps);
  FOR(i, a->rotated / 2) rotate_pair(head, i, position * a->frequencies[i], a->rotated, a->adjacent_pairs);
}

static u8* record_at(const Attention* a, int page, int position, int head) {
  return kv_record(a, page, position, head, kv_pair_bytes(a->key_type, a->value_type, a->head_size));
}

// kv_mixed_run's transform.
static void mix_head(float* x, int type, int size) {
  for (int apart = 1; apart < kv_mixed_run(type, size); apart *= 2) FOR(i, size) {
      if (i & apart) continue;
      float a = x[i], b = x[i + apart];
      x[i] = 0.70710678f * (a + b), x[i + apart] = 0.70710678f * (a - b);
    }
}

// Overwrites x.
static void store_record(u8* record, float* x, int type, int size) {
  mix_head(x, type, size);
  if (type == KV_FP16) FOR(i, size)((u16*)record)[i] = float_to_half(x[i]);
  for (int first = 0; type != KV_FP16 && first < size; first += 32) {
    int count = MIN(32, size - first);
    float *group = x + first, extreme = 0;
    FOR(i, count) extreme = magnitude(group[i]) > magnitude(extreme) ? group[i] : extreme;
    u16* step = (u16*)(record + kv_code_bytes(type, size)) + first / 32;
    *step = float_to_half(type == KV_INT8 ? quantiser_step(magnitude(extreme)) : extreme / -8);
    if (type == KV_INT8) FOR(i, count) record[first + i] = quantise(group[i], quantiser_gain(magnitude(extreme)));
    if (type == KV_Q4) FOR(i, count / 2) {
        const float* low = group + i / 4 * 8 + i % 4;
        record[first / 2 + i] = four_bit_code(low[0], extreme) | four_bit_code(low[4], extreme) << 4;
      }
  }
}

INLINE void load_record(float* restrict x, const u8* restrict record, int type, int size) {
  if (type == KV_FP16) halves_to_floats(x, record, size);
  for (int first = 0; type != KV_FP16 && first < size; first += 8) {
    float step = half_at(record + kv_code_bytes(type, size) + first / 32 * 2);
    if (type == KV_INT8) FOR(i, 8) x[first + i] = step * (i8)record[first + i];
    if (type == KV_Q4) FOR(i, 8) x[first + i] = step * ((record[first / 2 + i % 4] >> i / 4 * 4 & 15) - 8);
  }
}

static void prepare_index(const Attention* a, int r) {
  Row row = a->window->row[r];
  int size = a->index_size, ratio = a->index_ratio;
  FOR(h, a->index_heads)
  turn_head(a->index_q + (r * a->index_heads + h) * size, a, a->index_q_norm, size, row.position);
  const float* own = a->index_k + r * size;
  float* ring = of_slot(a->index_ring, row.slot, a->slot_bytes);
  memcpy(ring + ring_index(row, 0, a->ring_rows) * size, own, size * sizeof(float));
  if ((row.position + 1) % ratio) return;
  float key[size];
  FOR(i, size) key[i] = 0;
  FOR(back, ratio) FOR(i, size) key[i] += recent(own, ring, row, back, a->ring_rows, size)[i] / ratio;
  turn_head(key, a, a->index_k_norm, size, row.position + 1 - ratio);
  store_record((u8*)block_key(a, a->page_table + row.slot * a->pages, row.position / ratio, ratio, size), key, KV_FP16,
               size);
}

static void prepare_attention(const void* context, int r) {
  const Attention* a = context;
  Row row = a->window->row[r];
  int size = a->head_size;
  FOR(h, a->kv_heads) {
    float key[size], value[size];
    memcpy(value, a->v + (r * a->kv_heads + h) * size, sizeof value);
    memcpy(key, a->k + (r * a->kv_heads + h) * size, sizeof key);
    turn_head(key, a, a->k_norm, size, row.position);
    u8* record = record_at(a, row.page, row.position, h);
    store_record(record, key, a->key_type, size);
    store_record(record + kv_record_bytes(a->key_type, size), value, a->value_type, size);
  }
  if (a->index_heads) prepare_index(a, r);
}

static int descending(const void* left, const void* right) {
  u64 a = *(const u64*)left, b = *(const u64*)right;
  return (a < b) - (a > b);
}

typedef struct {
  const Attention* a;
  u64* order;  // [row][pitch]
  int pitch;
} Selection;

static void select_blocks(const void* context, int r) {
  const Selection* c = context;
  const Attention* a = c->a;
  Row row = a->window->row[r];
  if (!is_sparse(row.position, a->index_ratio, a->index_budget)) return;
  int size = a->index_size, blocks = (row.position + 1) / a->index_ratio, kept = 0;
  float key[size], *scores = a->scores + r * c->pitch;
  u64* order = c->order + r * c->pitch;
  FOR(block, blocks) {
    const u16* stored = block_key(a, a->page_table + row.slot * a->pages, block, a->index_ratio, a->index_size);
    halves_to_floats(key, (const u8*)stored, size);
    scores[block] = 0;
    FOR(h, a->index_heads)
    scores[block] += fmaxf(dot_floats(key, a->index_q + (r * a->index_heads + h) * size, size), 0.f);
    order[block] = ranked(scores[block], block);
  }
  qsort(order, blocks, sizeof *order, descending);
  FOR(block, blocks)
  if (ranked(scores[block], block) >= order[a->index_budget - 1]) a->selected[r * a->index_budget + kept++] = block;
}

static void attend(const void* context, int item) {
  enum { TILE = 64 };
  const Attention* a = context;
  int r = item / a->heads, size = a->head_size, kv_head = item % a->heads / (a->heads / a->kv_heads);
  Row row = a->window->row[r];
  float *q = a->q + item * size * (1 + a->gated), x[size], sum[size], top = -INFINITY, total = 0;
  turn_head(q, a, a->q_norm, size, row.position);
  mix_head(q, a->key_type, size);
  FOR(i, size) sum[i] = 0;
  int attended = attended_count(row.position, a->index_ratio, a->index_budget);
  for (int first = 0; first < attended; first += TILE) {
    int count = MIN(TILE, attended - first);
    const u8* records[TILE];
    float shares[TILE], old_top = top;
    FOR(t, count) {
      int at = attended_position(first + t, a->selected + r * a->index_budget, row.position, a->index_ratio,
                                 a->index_budget);
      records[t] = record_at(a, a->page_table[row.slot * a->pages + at / PAGE_TOKENS], at, kv_head);
      load_record(x, records[t], a->key_type, size);
      shares[t] = dot_floats(q, x, size) * a->scale;
      top = MAX(top, shares[t]);
    }
    float kept = exact_exp(old_top - top);
    total *= kept;
    FOR(i, size) sum[i] *= kept;
    FOR(t, count) shares[t] = exact_exp(shares[t] - top);
    FOR(t, count) {
      load_record(x, records[t] + kv_record_bytes(a->key_type, size), a->value_type, size);
      FOR(i, size) sum[i] += shares[t] * x[i];
      total += shares[t];
    }
  }
  mix_head(sum, a->value_type, size);
  FOR(i, size) a->out[item * size + i] = sum[i] / total * (a->gated ? sigmoid(q[size + i]) : 1.f);
}

EXPORT void step_attention(Pool* pool, const Attention* a) {
  int rows = a->window->rows;
  parallel(pool, rows, prepare_attention, a);
  if (!a->q) return;
  if (a->index_heads) {
    int pitch = a->pages * PAGE_TOKENS / a->index_ratio;
    parallel(pool, rows, select_blocks, &(Selection){a, scratch(pool, (u64)rows * pitch * sizeof(u64)), pitch});
  }
  parallel(pool, rows * a->heads, attend, a);
}
