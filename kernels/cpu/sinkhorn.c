// The Sinkhorn step (steps.h): hyper-connections whose mixing matrix is doubly stochastic.
//
// The logits are bound by reading their weights, so an item of theirs is one row of weights for the whole window. An
// item of the rest is one row of the window.

typedef struct {
  const Sinkhorn* step;
  float* products;  // [row][SINKHORN_LOGITS]
} SinkhornWork;

static void multiply_mix_weights(const void* context, int logit) {
  const SinkhornWork* work = context;
  const Sinkhorn* step = work->step;
  int columns = SINKHORN_STREAMS * step->width;
  for (int r = 0; r < step->window->rows; r++)
    work->products[r * SINKHORN_LOGITS + logit] =
        dot_floats(step->weights + logit * columns, step->residual + r * columns, columns);
}

// Divides each row of a square of streams by its sum, or each column: `along` is the stride within one of those.
static void normalise_lines(float* square, int along, float eps) {
  int across = SINKHORN_STREAMS / along;
  for (int line = 0; line < SINKHORN_STREAMS; line++) {
    float* first = square + line * across;
    float sum = 0;
    for (int i = 0; i < SINKHORN_STREAMS; i++) sum += first[i * along];
    for (int i = 0; i < SINKHORN_STREAMS; i++) first[i * along] /= sum + eps;
  }
}

// Turns logits[source][destination] into the mixing matrix.
static void make_doubly_stochastic(float* square, int rounds, float eps) {
  enum { ALONG_ROWS = 1, ALONG_COLUMNS = SINKHORN_STREAMS };
  for (int source = 0; source < SINKHORN_STREAMS; source++) {
    float* row = square + source * SINKHORN_STREAMS;
    float top = largest_of(row, SINKHORN_STREAMS);
    for (int i = 0; i < SINKHORN_STREAMS; i++) row[i] = exact_exp(row[i] - top);
  }
  normalise_lines(square, ALONG_ROWS, 0);
  for (int i = 0; i < SINKHORN_STREAMS * SINKHORN_STREAMS; i++) square[i] += eps;
  normalise_lines(square, ALONG_COLUMNS, eps);
  for (int round = 1; round < rounds; round++) {
    normalise_lines(square, ALONG_ROWS, eps);
    normalise_lines(square, ALONG_COLUMNS, eps);
  }
}

// out = the sum over the streams of weights[stream * stride] * streams[stream].
static void sum_streams(float* restrict out, const float* streams, const float* weights, int stride, int width) {
  clear_floats(out, width);
  for (int stream = 0; stream < SINKHORN_STREAMS; stream++) {
    for (int i = 0; i < width; i++) out[i] += weights[stream * stride] * streams[stream * width + i];
  }
}

static void mix_row(const void* context, int r) {
  enum { STREAMS = SINKHORN_STREAMS };
  const SinkhornWork* work = context;
  const Sinkhorn* step = work->step;
  int width = step->width;
  float* residual = step->residual + r * STREAMS * width;
  float* x = (float*)step->x + r * width;
  const float only_the_first[STREAMS] = {1};
  const float* pre = step->is_first ? only_the_first : carried_by(step->pre, r, step->carried_bytes);
  sum_streams(x, residual, pre, 1, width);
  normalise(x, x, step->norm, width, step->eps);
  if (step->rounds == 0) return;

  float factor = inverse_rms(dot_floats(residual, residual, STREAMS * width), STREAMS * width, step->eps);
  float logits[SINKHORN_LOGITS];
  for (int i = 0; i < SINKHORN_LOGITS; i++)
    logits[i] = step->scale[MIN(i / STREAMS, 2)] * factor * work->products[r * SINKHORN_LOGITS + i] + step->base[i];
  float* next_pre = carried_by(step->pre, r, step->carried_bytes);
  for (int stream = 0; stream < STREAMS; stream++) {
    next_pre[stream] = sigmoid(logits[stream]) + step->mix_eps;
    step->gates[r * STREAMS + stream] = 2.f * sigmoid(logits[STREAMS + stream]);
  }

  float* square = logits + 2 * STREAMS;
  make_doubly_stochastic(square, step->rounds, step->mix_eps);
  float before[STREAMS * width];
  copy_floats(before, residual, STREAMS * width);
  for (int stream = 0; stream < STREAMS; stream++)
    sum_streams(residual + stream * width, before, square + stream, STREAMS, width);
}

EXPORT void step_sinkhorn(Pool* pool, const Sinkhorn* step) {
  int rows = step->window->rows;
  SinkhornWork work = {.step = step, .products = float_scratch(pool, rows * SINKHORN_LOGITS)};
  if (step->rounds > 0) parallel(pool, SINKHORN_LOGITS, multiply_mix_weights, &work);
  parallel(pool, rows, mix_row, &work);
}
