// Moe (steps.h). Beside a GPU only step_experts runs, on the jobs that the device planned; its results have the same
// bits as experts.cu's.

enum { TILE_ROWS = 8, DOWN_TILE_ROWS = 32 };  // a lone expert makes several items for each thread

static Pick* pick_at(const Moe* a, int row, int rank) { return a->picks + row * a->layers * a->used + rank; }

// The best expert in a place of `least_place` or nearer that is not among the first `count` picks. 0 if there is none.
static u64 best_left(const Moe* a, const float* logits, const Pick* picks, int count, u32 least_place) {
  u64 best = 0;
  FOR(expert, a->experts) {
    int is_left = ranked(logits[expert], expert) > best && a->table[expert] >= least_place;
    for (int rank = 0; is_left && rank < count; rank++) is_left = picks[rank].expert != expert;
    if (is_left) best = ranked(logits[expert], expert);
  }
  return best;
}

static void choose(const Moe* a, const float* logits, Pick* picks) {
  FOR(rank, a->used) picks[rank] = (Pick){ranked_index(best_left(a, logits, picks, rank, AT_DRIVE)), BY_CPU, AT_DRIVE};
  for (int rank = a->substitute_from; rank && rank < a->used; rank++) {
    u64 cached = best_left(a, logits, picks, a->used, AT_VRAM);
    int expert = picks[rank].expert;
    if (a->table[expert] < AT_VRAM && logits[expert] - ranked_value(cached) <= a->margin)
      picks[rank].expert = ranked_index(cached);
  }
  float total = 0;
  FOR(rank, a->used) total += picks[rank].weight = exact_exp(logits[picks[rank].expert] - logits[picks->expert]);
  FOR(rank, a->used) picks[rank].weight /= total;
}

EXPORT void step_route(Pool* pool, const Moe* a) {
  Job *job_of[a->experts], *next = a->host_jobs;
  FOR(expert, a->experts) job_of[expert] = 0;
  FOR(row, a->window->rows) {
    choose(a, a->logits + row * a->experts, pick_at(a, row, 0));
    FOR(rank, a->used) {
      int expert = pick_at(a, row, rank)->expert,
          runs = !a->skip_from || rank < a->skip_from || a->table[expert] >= AT_VRAM;
      if (runs && !job_of[expert]) *(job_of[expert] = next++) = (Job){.expert = expert, .place = AT_RAM};
    }
  }
  FOR(pick, a->window->rows * a->used) {
    Pick* own = pick_at(a, pick / a->used, pick % a->used);
    Job* job = job_of[own->expert];
    job ? (job->pick[job->count++] = pick) : (own->route = BY_SKIP);
  }
  next->count = 0;
  memcpy(a->host_x, a->x, a->window->rows * a->width * sizeof(float));
  if (!a->shared_ff) return;
  float* hidden = float_scratch(pool, a->window->rows * a->shared_ff);
  FOR(i, a->window->rows * a->shared_ff) hidden[i] = silu(a->shared_x[i]) * a->shared_up[i];
  products(pool, &a->shared, &a->shared_down, 1, hidden, a->window->rows);
}

// The rows of `hidden` follow the jobs: job j has those from first[j] on.
typedef struct {
  const Moe* a;
  const int* first;
  const InputOctet* inputs;
  float* hidden;
} Experts;

// A tile is too short for the hardware's prefetcher to get going, so its start is asked for at once.
static const u8* tile_of(const Matrix* m, u64 stride, const Job* job, int first, int rows) {
  const u8* tile = m->data + job->expert * stride + first * m->row_bytes;
  for (int at = 0; at < MIN(rows * m->row_bytes, PREFETCH_BYTES); at += 64) __builtin_prefetch(tile + at, 0, 2);
  return tile;
}

// An item is one matrix of a job, so that the drive gets all the reads at once.
static void read_expert(const void* context, int item) {
  const Moe* a = context;
  const Matrix* m = (const Matrix*[]){&a->gate, &a->up, &a->down}[item % 3];
  u64 stride = (u64[]){a->gate_stride, a->up_stride, a->down_stride}[item % 3];
  read_ahead(m->data + a->host_jobs[item / 3].expert * stride, m->rows * m->row_bytes);
}

static void experts_up(const void* context, int item) {
  const Experts* c = context;
  const Moe* a = c->a;
  int ff = a->gate.rows, tiles = CEIL_DIV(ff, TILE_ROWS), first = item % tiles * TILE_ROWS,
      rows = MIN(TILE_ROWS, ff - first);
  const Job* job = a->host_jobs + item / tiles;
  const InputOctet* x[MAX_ROWS];
  FOR(t, job->count) x[t] = c->inputs + job->pick[t] / a->used * octets_of(a->width);
  const u8 *gates = tile_of(&a->gate, a->gate_stride, job, first, rows),
           *ups = tile_of(&a->up, a->up_stride, job, first, rows);
  float gate[MAX_ROWS][TILE_ROWS], up[MAX_ROWS][TILE_ROWS];
  multiply(*gate, TILE_ROWS, &a->gate, gates, rows, x, job->count);
  multiply(*up, TILE_ROWS, &a->up, ups, rows, x, job->count);
  FOR(t, job->count)
  FOR(r, rows) c->hidden[(c->first[item / tiles] + t) * ff + first + r] = silu(gate[t][r]) * up[t][r];
}

static void experts_down(const void* context, int item) {
  const Experts* c = context;
  const Moe* a = c->a;
  int tiles = CEIL_DIV(a->width, DOWN_TILE_ROWS), first = item % tiles * DOWN_TILE_ROWS;
  int rows = MIN(DOWN_TILE_ROWS, a->width - first);
  const Job* job = a->host_jobs + item / tiles;
  const InputOctet* x[MAX_ROWS];
  FOR(t, job->count) x[t] = c->inputs + (c->first[item / tiles] + t) * octets_of(a->gate.rows);
  float out[MAX_ROWS][DOWN_TILE_ROWS];
  multiply(*out, DOWN_TILE_ROWS, &a->down, tile_of(&a->down, a->down_stride, job, first, rows), rows, x, job->count);
  FOR(t, job->count) memcpy(a->host_out + job->pick[t] * a->width + first, out[t], rows * sizeof(float));
}

EXPORT void step_experts(Pool* pool, const Moe* a) {
  u64 began = now_ns();
  int first[a->experts], jobs = 0, picks = 0, ff = a->gate.rows;
  int rows = 0;
  u8 is_wanted[MOST_POOL_PICKS] = {0};
  for (const Job* job = a->host_jobs; job->count; job++) {
    first[jobs++] = picks, picks += job->count;
    FOR(t, job->count) is_wanted[job->pick[t] / a->used] = 1;
    rows = MAX(rows, job->pick[job->count - 1] / a->used + 1);
  }
  if (jobs && a->host_jobs->place == AT_DRIVE) parallel(pool, 3 * jobs, read_expert, a);
  Experts c = {a, first, prepare_inputs(pool, a->host_x, rows, a->width, is_wanted), float_scratch(pool, picks * ff)};
  parallel(pool, jobs * CEIL_DIV(ff, TILE_ROWS), experts_up, &c);
  c.inputs = prepare_inputs(pool, c.hidden, picks, ff, 0);
  parallel(pool, jobs * CEIL_DIV(a->width, DOWN_TILE_ROWS), experts_down, &c);
  pool->expert_bytes += (u64)jobs * (ff * (a->gate.row_bytes + a->up.row_bytes) + a->width * a->down.row_bytes);
  pool->expert_ns += now_ns() - began;
}

EXPORT void step_combine(Pool* pool, const Moe* a) {
  int width = a->width;
  float y[width];
  FOR(row, a->window->rows) {
    float gate = a->shared_ff ? sigmoid(a->shared_gate[row]) : 0.f;
    FOR(i, width) y[i] = a->shared_ff ? gate * a->shared[row * width + i] : 0.f;
    FOR(rank, a->used) {
      if (pick_at(a, row, rank)->route == BY_SKIP) continue;
      float weight = pick_at(a, row, rank)->weight;
      FOR(i, width) y[i] += weight * a->host_out[(row * a->used + rank) * width + i];
    }
    FOR(i, width) y[i] *= a->scale;
    add_to_streams(a->residual, y, a->gates, row, a->streams, width);
  }
}
