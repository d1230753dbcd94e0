// Begin, Embed, Norm, Project, Mix and Finish (steps.h): the steps around the blocks, and the dense products.

enum { DENSE_TILE_ROWS = 64 };

typedef struct {
  const Matrix* matrices;
  float* const* out;
  const InputOctet* const* x;
  int rows;
} Products;

static void product_tile(const void* context, int tile) {
  const Products* c = context;
  const Matrix* m = c->matrices;
  for (; tile >= CEIL_DIV(m->rows, DENSE_TILE_ROWS); m++) tile -= CEIL_DIV(m->rows, DENSE_TILE_ROWS);
  int first = tile * DENSE_TILE_ROWS;
  multiply(c->out[m - c->matrices] + first, m->rows, m, m->data + (u64)first * m->row_bytes,
           MIN(DENSE_TILE_ROWS, m->rows - first), c->x, c->rows);
}

// out[i] = matrices[i] x
static void products(Pool* pool, float* const* out, const Matrix* matrices, int count, const float* x, int rows) {
  if (!rows) return;
  const InputOctet* each[rows];
  Products c = {matrices, out, each, rows};
  const InputOctet* inputs = prepare_inputs(pool, x, rows, matrices->columns, 0);
  FOR(t, rows) each[t] = inputs + t * octets_of(matrices->columns);
  int tiles = 0;
  FOR(i, count) tiles += CEIL_DIV(matrices[i].rows, DENSE_TILE_ROWS);
  parallel(pool, tiles, product_tile, &c);
}

static float* float_scratch(Pool* pool, u64 count) { return scratch(pool, count * sizeof(float)); }

static void add_to_streams(float* residual, const float* y, const float* gates, int row, int streams, int width) {
  FOR(s, streams) {
    float gate = gates ? gates[row * streams + s] : 1.f, *stream = residual + (row * streams + s) * width;
    FOR(i, width) stream[i] += gate * y[i];
  }
}

EXPORT void step_begin(Pool* pool, const Begin* a) {
  *a->window = *a->host_window;
  memcpy(a->placement, a->host_placement, a->placement_words * sizeof(u32));
  FOR(i, a->window->rows) {
    Row row = a->window->row[i];
    a->history[row.slot * a->pages * PAGE_TOKENS + row.position] = a->window->row[i].token =
        token_of(row, a->host_earlier);
    a->page_table[row.slot * a->pages + row.position / PAGE_TOKENS] = row.page;
  }
}

EXPORT void step_embed(Pool* pool, const Embed* a) {
  int width = a->table.columns;
  float x[width];
  FOR(row, a->window->rows) {
    decode_floats(x, &a->table, a->table.data + (u64)a->window->row[row].token * a->table.row_bytes);
    FOR(s, a->streams) FOR(i, width) a->residual[(row * a->streams + s) * width + i] = x[i] * a->scale;
  }
}

EXPORT void step_norm(Pool* pool, const Norm* a) {
  FOR(row, a->window->rows) normalise(a->x + row * a->width, a->residual + row * a->width, a->weight, a->width, a->eps);
}

EXPORT void step_project(Pool* pool, const Project* a) {
  int rows = a->outputs_only ? a->window->outputs : a->window->rows * a->repeats, columns = a->matrix->columns;
  float* x = float_scratch(pool, rows * columns);
  FOR(t, rows) {
    int at = (a->outputs_only ? a->window->output[t].row : t) * columns;
    memcpy(x + t * columns, a->x + at, columns * sizeof(float));
  }
  int width = a->matrix->rows;
  float *y = a->streams ? float_scratch(pool, rows * width) : 0, *const *out = y ? &y : a->out, scale = a->scale;
  products(pool, out, a->matrix, a->matrices, x, rows);
  if (scale != 1) FOR(m, a->matrices) FOR(i, rows * a->matrix[m].rows) out[m][i] *= scale;
  if (y) FOR(t, rows) add_to_streams(a->out[0], y + t * width, a->gates, t, a->streams, width);
}

EXPORT void step_mix(Pool* pool, const Mix* a) {
  int rows = a->window->rows, streams = a->streams, width = a->width;
  float *normed = float_scratch(pool, rows * streams * width), *weights = float_scratch(pool, rows * streams * width);
  FOR(i, rows * streams)
  normalise(normed + i * width, a->residual + i * width, a->norm + i % streams * width, width, a->eps);
  products(pool, (float*[]){a->partial, a->gates}, (Matrix[]){a->down, a->inject}, 2, normed, rows);
  FOR(i, rows * a->rank) a->partial[i] = silu(a->partial[i] / streams);
  FOR(i, rows * a->inject.rows) a->gates[i] = 2.f * sigmoid(a->gates[i] / streams);
  products(pool, &weights, &a->up, 1, a->partial, rows);
  memset(a->x, 0, rows * width * sizeof(float));
  FOR(s, rows * streams) {
    float* x = a->x + s / streams * width;
    FOR(i, width) x[i] += normed[s * width + i] * sigmoid(weights[s * width + i]) / streams;
  }
}

EXPORT void step_finish(Pool* pool, const Finish* a) {
  memcpy(a->host_picks, a->picks, a->window->rows * a->row_picks * sizeof(Pick));
}
