// The experts step (Moe in steps.h): out = down (silu(gate x) * (up x)) for each pick of each job. Beside a GPU the
// jobs are the misses that the GPU left to the pool, or the pool's share of a prefill pass. The results have the same
// bits as those of experts.cu.
//
//   host_jobs  the experts, each with its picks in ascending order; a pick is row * used + rank
//   host_x     float[row][width]
//   hidden     float[job][pick of the job][gate.rows], in scratch memory
//   host_out   float[pick][width]
//
// The last job may be a divided expert (Job in window.h), of which the pool has only some rows of gate and up.
//
// An item is a tile of rows of one expert's matrices, for all that expert's picks, so each weight is read once. The
// GPU is waiting, and a layer often has only one or two jobs. With few threads decoding the weights bounds the speed,
// and with many the RAM does.

// Tiles are small, so that even a lone expert makes several items for each thread. A row of `down` is the shorter.
enum { UP_TILE_ROWS = 8, DOWN_TILE_ROWS = 32 };

typedef struct {
  const Moe* step;
  const Job* jobs;
  int whole_jobs;               // which come before any that is divided
  const int* first_hidden_row;  // for each job
  const InputOctet* x;
  float* hidden;
  const InputOctet* prepared_hidden;
} ExpertWork;

INLINE const Matrix* expert_matrix(const Moe* step, int m) {
  const Matrix* matrices[EXPERT_MATRICES] = {&step->gate, &step->up, &step->down};
  return matrices[m];
}

// Returns a row of an expert's matrix m. An expert that has a page-locked copy is read there, so that RAM need not hold
// the file's pages too.
INLINE const u8* expert_row(const Moe* step, int m, int expert, int row) {
  const Matrix* matrix = expert_matrix(step, m);
  u64 offset = row * matrix->row_bytes;
  u64 copy_at = step->host_copies ? (u64)((const u32*)step->host_copies)[expert] * SLOT_UNIT : 0;
  if (copy_at == 0) {
    u64 strides[EXPERT_MATRICES] = {step->gate_stride, step->up_stride, step->down_stride};
    return matrix->data + expert * strides[m] + offset;
  }
  for (int earlier = 0; earlier < m; earlier++) offset += matrix_bytes(expert_matrix(step, earlier));
  return step->host_copies + copy_at + offset;
}

// An item is one matrix of one job, so that the drive gets all the requests at once.
static void request_from_drive(const void* context, int item) {
  const ExpertWork* work = context;
  int expert = work->jobs[item / EXPERT_MATRICES].expert;
  int m = item % EXPERT_MATRICES;
  os_read_ahead(expert_row(work->step, m, expert, 0), matrix_bytes(expert_matrix(work->step, m)));
}

// A tile is too short for the hardware's prefetcher to get going, and multiply() only prefetches from PREFETCH_BYTES
// ahead. So the start of a tile is asked for at once.
static void prefetch_tile_start(const TileProduct* tile) {
  int bytes = MIN(tile->rows * tile->matrix->row_bytes, PREFETCH_BYTES);
  for (int offset = 0; offset < bytes; offset += CACHE_LINE_BYTES) prefetch_to_l2(tile->weights + offset);
}

INLINE int up_tiles(const Moe* step) { return CEIL_DIV(step->gate.rows, UP_TILE_ROWS); }
INLINE int down_tiles(const Moe* step) { return CEIL_DIV(step->width, DOWN_TILE_ROWS); }

static void multiply_up_tile(const void* context, int item) {
  const ExpertWork* work = context;
  const Moe* step = work->step;
  int hidden_width = step->gate.rows;
  int job_index = item / up_tiles(step);
  const Job* job = &work->jobs[job_index];
  int first_row = item % up_tiles(step) * UP_TILE_ROWS;
  int rows = MIN(UP_TILE_ROWS, hidden_width - first_row);
  const InputOctet* inputs[MAX_ROWS];
  for (int i = 0; i < job->count; i++) inputs[i] = work->x + job->pick[i] / step->used * octets_of(step->width);

  float gate[MAX_ROWS][UP_TILE_ROWS];
  float up[MAX_ROWS][UP_TILE_ROWS];
  TileProduct gate_tile = {
      .matrix = &step->gate,
      .weights = expert_row(step, GATE_MATRIX, job->expert, first_row),
      .rows = rows,
      .inputs = inputs,
      .input_count = job->count,
      .out = gate[0],
      .out_pitch = UP_TILE_ROWS,
  };
  TileProduct up_tile = gate_tile;
  up_tile.matrix = &step->up;
  up_tile.weights = expert_row(step, UP_MATRIX, job->expert, first_row);
  up_tile.out = up[0];
  prefetch_tile_start(&gate_tile);
  prefetch_tile_start(&up_tile);
  multiply(&gate_tile);
  multiply(&up_tile);

  for (int i = 0; i < job->count; i++) {
    if (job_index == work->whole_jobs) {
      float* products = step->host_out + job->pick[i] * step->width + first_row;
      copy_floats(products, gate[i], rows);
      copy_floats(products + job->pool_rows, up[i], rows);
      continue;
    }
    float* hidden = work->hidden + (work->first_hidden_row[job_index] + i) * hidden_width + first_row;
    for (int row = 0; row < rows; row++) hidden[row] = swiglu(step, gate[i][row], up[i][row], step->limit);
  }
}

static void multiply_down_tile(const void* context, int item) {
  const ExpertWork* work = context;
  const Moe* step = work->step;
  int job_index = item / down_tiles(step);
  const Job* job = &work->jobs[job_index];
  int first_row = item % down_tiles(step) * DOWN_TILE_ROWS;
  int rows = MIN(DOWN_TILE_ROWS, step->width - first_row);
  const InputOctet* inputs[MAX_ROWS];
  for (int i = 0; i < job->count; i++)
    inputs[i] = work->prepared_hidden + (work->first_hidden_row[job_index] + i) * octets_of(step->gate.rows);

  float out[MAX_ROWS][DOWN_TILE_ROWS];
  TileProduct tile = {
      .matrix = &step->down,
      .weights = expert_row(step, DOWN_MATRIX, job->expert, first_row),
      .rows = rows,
      .inputs = inputs,
      .input_count = job->count,
      .out = out[0],
      .out_pitch = DOWN_TILE_ROWS,
  };
  prefetch_tile_start(&tile);
  multiply(&tile);
  for (int i = 0; i < job->count; i++)
    copy_floats(step->host_out + job->pick[i] * step->width + first_row, out[i], rows);
}

// Prepares the rows of host_x that some job has picked. The GPU may not have written the others.
static const InputOctet* prepare_picked_rows(Pool* pool, const Moe* step, const Job* jobs, int count) {
  bool is_wanted[MOST_POOL_PICKS] = {false};
  int rows = 0;
  for (int j = 0; j < count; j++) {
    const Job* job = &jobs[j];
    for (int i = 0; i < job->count; i++) {
      int row = job->pick[i] / step->used;
      is_wanted[row] = true;
      rows = MAX(rows, row + 1);
    }
  }
  return prepare_inputs(pool, step->host_x, rows, step->width, is_wanted);
}

EXPORT void step_experts(Pool* pool, const Moe* step) {
  u64 began_ns = os_now_ns();
  int hidden_width = step->gate.rows;
  int first_hidden_row[step->experts];
  // The jobs are copied, since a GPU that has timed out (window.h) overwrites them with the next layer's.
  Job* own_jobs = scratch(pool, step->experts * sizeof(Job));
  int jobs = 0;
  int picks = 0;
  for (; step->host_jobs[jobs].count > 0; jobs++) {
    own_jobs[jobs] = step->host_jobs[jobs];
    first_hidden_row[jobs] = picks;
    picks += own_jobs[jobs].count;
  }
  int divided_rows = jobs > 0 ? own_jobs[jobs - 1].pool_rows : 0;
  int whole_jobs = divided_rows > 0 ? jobs - 1 : jobs;
  int whole_picks = divided_rows > 0 ? first_hidden_row[whole_jobs] : picks;
  ExpertWork work = {.step = step, .jobs = own_jobs, .whole_jobs = whole_jobs, .first_hidden_row = first_hidden_row};
  // Jobs whose experts are on the drive come first in the list.
  if (jobs > 0 && own_jobs[0].place == AT_DRIVE) parallel(pool, jobs * EXPERT_MATRICES, request_from_drive, &work);

  work.x = prepare_picked_rows(pool, step, own_jobs, jobs);
  work.hidden = float_scratch(pool, whole_picks * hidden_width);
  parallel(pool, whole_jobs * up_tiles(step) + divided_rows / UP_TILE_ROWS, multiply_up_tile, &work);
  if (whole_jobs > 0) {
    work.prepared_hidden = prepare_inputs(pool, work.hidden, whole_picks, hidden_width, NULL);
    parallel(pool, whole_jobs * down_tiles(step), multiply_down_tile, &work);
  }

  u64 up_rows = whole_jobs * hidden_width + divided_rows;
  pool->expert_bytes += up_rows * (step->gate.row_bytes + step->up.row_bytes);
  pool->expert_bytes += (u64)whole_jobs * matrix_bytes(&step->down);
  pool->expert_ns += os_now_ns() - began_ns;
  if (step->residual && !pool->current_task->serving) combine(step);
}
