// The index_choose step (latent.h), which chooses the compressed rows that each row of a window attends to.
//
// Scoring is bound by its products, and an item of it is a range of one row's keys. An item of choosing is one row.

enum { SCORED_PER_ITEM = 16 * TILE_RECORDS };

// The compressed rows that take part in one row's choice.
typedef struct {
  int visible;
  int count;              // 0 if there is nothing to choose
  const i32* candidates;  // null if all visible rows take part
} Contenders;

static Contenders contenders_of(const Latent* step, int r) {
  int visible = visible_rows(step->window->row[r].position, step->ratio);
  int size = step->candidate_size;
  if (step->candidate_role == CANDIDATES_USED && has_too_many_blocks(visible, size, step->candidate_budget)) {
    return (Contenders){.visible = visible,
                        .count = candidate_rows(visible, size, step->candidate_budget),
                        .candidates = carried_by(step->candidates, r, step->carried_bytes)};
  }
  return (Contenders){.visible = visible, .count = visible > step->index_budget ? visible : 0};
}

static int contender(const Latent* step, Contenders contenders, int i) {
  return contenders.candidates ? candidate_row(contenders.candidates, i, step->candidate_size) : i;
}

typedef struct {
  const Latent* step;
  int items_per_row;
} ScoringWork;

static void score_compressed_rows(const void* context, int item) {
  const ScoringWork* work = context;
  const Latent* step = work->step;
  int r = item / work->items_per_row;
  Contenders contenders = contenders_of(step, r);
  int start = item % work->items_per_row * SCORED_PER_ITEM;
  int end = MIN(start + SCORED_PER_ITEM, contenders.count);
  if (start >= end) return;

  int heads = step->index_heads;
  int size = step->index_size;
  const i32* page_table = latent_page_table(step, step->window->row[r]);
  int depths[heads];
  for (int head = 0; head < heads; head++) depths[head] = size;
  _Alignas(CACHE_LINE_BYTES) float queries[heads][size];
  _Alignas(CACHE_LINE_BYTES) float keys[size][TILE_RECORDS];
  _Alignas(CACHE_LINE_BYTES) float products[heads][TILE_RECORDS];
  halves_to_floats(queries[0], (const u8*)(step->index_queries + r * heads * size), heads * size);
  for (int first = start; first < end; first += TILE_RECORDS) {
    const u8* records[TILE_RECORDS];
    for (int t = 0; t < TILE_RECORDS; t++) {
      int index = contender(step, contenders, MIN(first + t, end - 1));
      records[t] = (const u8*)compressed_key(step, page_table, index, step->ratio, size);
    }
    load_keys(keys, records, KV_FP16, size);
    memset(products, 0, sizeof products);
    add_products(products[0], queries[0], size, keys[0], heads, depths, TILE_RECORDS);
    float scores[TILE_RECORDS] = {0};
    for (int head = 0; head < heads; head++) {
      float weight = step->index_weights[r * heads + head];
      for (int t = 0; t < TILE_RECORDS; t++) scores[t] += weight * MAX(products[head][t], 0.f);
    }
    copy_floats(step->scores + (u64)r * step->row_scores + first, scores, MIN(TILE_RECORDS, end - first));
  }
}

static int count_reaching(const float* scores, int count, u32 key) {
  int reaching = 0;
  for (int i = 0; i < count; i++) reaching += ordered(scores[i]) >= key;
  return reaching;
}

// Lists the `budget` best of more scores than that by ascending index. Among equals the earlier is kept.
static void select_best(i32* out, const float* scores, int count, int budget) {
  u32 cutoff = 0;  // the largest key that `budget` scores reach, found bit by bit
  for (u32 bit = FLOAT_SIGN_BIT; bit != 0; bit >>= 1) {
    if (count_reaching(scores, count, cutoff | bit) >= budget) cutoff |= bit;
  }
  int room_for_equal = budget;
  for (int i = 0; i < count; i++) room_for_equal -= ordered(scores[i]) > cutoff;
  for (int i = 0; i < count; i++) {
    u32 key = ordered(scores[i]);
    if (key == cutoff) room_for_equal--;
    if (key > cutoff || (key == cutoff && room_for_equal >= 0)) *out++ = i;
  }
}

static void choose_candidates(const Latent* step, int r, float* scores, int visible) {
  int size = step->candidate_size;
  int older_blocks = (visible - 1) / size;
  float* block_scores = scores + step->most_scores;
  for (int block = 0; block < older_blocks; block++) block_scores[block] = largest_of(scores + block * size, size);
  i32* candidates = carried_by(step->candidates, r, step->carried_bytes);
  select_best(candidates, block_scores, older_blocks, step->candidate_budget - 1);
  candidates[step->candidate_budget - 1] = older_blocks;
}

static void choose_for_row(const void* context, int r) {
  const Latent* step = context;
  Contenders contenders = contenders_of(step, r);
  if (contenders.count == 0) return;
  float* scores = step->scores + (u64)r * step->row_scores;
  i32* chosen = carried_by(step->chosen, r, step->carried_bytes);
  select_best(chosen, scores, contenders.count, step->index_budget);
  for (int i = 0; i < step->index_budget; i++) chosen[i] = contender(step, contenders, chosen[i]);
  if (step->candidate_role == CANDIDATES_MADE &&
      has_too_many_blocks(contenders.visible, step->candidate_size, step->candidate_budget))
    choose_candidates(step, r, scores, contenders.visible);
}

EXPORT void step_index_choose(Pool* pool, const Latent* step) {
  int rows = step->window->rows;
  int most_contenders = 0;
  for (int r = 0; r < rows; r++) most_contenders = MAX(most_contenders, contenders_of(step, r).count);
  if (most_contenders == 0) return;
  ScoringWork work = {.step = step, .items_per_row = CEIL_DIV(most_contenders, SCORED_PER_ITEM)};
  parallel(pool, rows * work.items_per_row, score_compressed_rows, &work);
  parallel(pool, rows, choose_for_row, step);
}
