// The steps that every row of a window takes alike: Begin, Embed, Norm, Project, ProjectGroups, Mix and Finish
// (steps.h).
//
// Activations are float[row][width], and the residual is float[row][stream][width]. Nearly all the time goes into
// multiply_dense(), which reads each weight once for the whole window. The rest runs on the leader alone.

// A tile is long enough to make its claim cheap, and a matrix of a thousand rows still has a tile for every thread.
enum { DENSE_TILE_ROWS = 64 };

typedef struct {
  const Matrix* matrices;
  float* const* out;
  const InputOctet* const* inputs;
  int input_count;
} DenseWork;

INLINE int dense_tiles(const Matrix* matrix) { return CEIL_DIV(matrix->rows, DENSE_TILE_ROWS); }

// The items are the tiles of the first matrix, then those of the second, and so on.
static void multiply_dense_tile(const void* context, int item) {
  const DenseWork* work = context;
  int matrix_index = 0;
  int tile = item;
  while (tile >= dense_tiles(&work->matrices[matrix_index])) {
    tile -= dense_tiles(&work->matrices[matrix_index]);
    matrix_index++;
  }
  const Matrix* matrix = &work->matrices[matrix_index];
  int first_row = tile * DENSE_TILE_ROWS;
  multiply(&(TileProduct){
      .matrix = matrix,
      .weights = matrix->data + (u64)first_row * matrix->row_bytes,
      .rows = MIN(DENSE_TILE_ROWS, matrix->rows - first_row),
      .inputs = work->inputs,
      .input_count = work->input_count,
      .out = work->out[matrix_index] + first_row,
      .out_pitch = matrix->rows,
  });
}

// out[m][row] = matrices[m] x[row], for matrices that all have the same number of columns.
static void multiply_dense(Pool* pool, float* const* out, const Matrix* matrices, int matrix_count, const float* x,
                           int rows) {
  if (rows == 0) return;
  int columns = matrices[0].columns;
  const InputOctet* prepared = prepare_inputs(pool, x, rows, columns, NULL);
  const InputOctet* inputs[rows];
  for (int row = 0; row < rows; row++) inputs[row] = prepared + row * octets_of(columns);
  int tiles = 0;
  for (int m = 0; m < matrix_count; m++) tiles += dense_tiles(&matrices[m]);
  DenseWork work = {.matrices = matrices, .out = out, .inputs = inputs, .input_count = rows};
  parallel(pool, tiles, multiply_dense_tile, &work);
}

// Adds y to each stream of one row of the residual, times gates[row][stream] unless `gates` is null.
static void add_to_streams(float* residual, const float* y, const float* gates, int row, int streams, int width) {
  for (int stream = 0; stream < streams; stream++) {
    float gate = gates ? gates[row * streams + stream] : 1.f;
    float* out = residual + (row * streams + stream) * width;
    for (int i = 0; i < width; i++) out[i] += gate * y[i];
  }
}

EXPORT void step_begin(Pool* pool, const Begin* step) {
  Window* window = step->window;
  *window = *step->host_window;
  memcpy(step->placement, step->host_placement, step->placement_words * sizeof(u32));
  for (int r = 0; r < window->rows; r++) {
    Row* row = &window->row[r];
    row->token = token_of(*row, step->host_earlier);
    step->history[row->slot * step->pages * PAGE_TOKENS + row->position] = row->token;
    step->page_table[row->slot * step->pages + row->position / PAGE_TOKENS] = row->page;
  }
}

EXPORT void step_embed(Pool* pool, const Embed* step) {
  const Matrix* table = &step->table;
  int width = table->columns;
  float embedding[width];
  for (int row = 0; row < step->window->rows; row++) {
    Row own = step->window->row[row];
    if (is_picture_row(step->pictures, own.slot, own.position)) {
      halves_to_floats(embedding, (const u8*)(step->host_picture_rows + row * width), width);
    } else {
      decode_floats(embedding, table, table->data + (u64)own.token * table->row_bytes);
      scale_floats(embedding, width, step->scale);
    }
    for (int stream = 0; stream < step->streams; stream++)
      copy_floats(step->residual + (row * step->streams + stream) * width, embedding, width);
  }
}

EXPORT void step_norm(Pool* pool, const Norm* step) {
  int width = step->width;
  for (int row = 0; row < step->window->rows; row++)
    normalise(step->x + row * width, step->residual + row * width, step->weight, width, step->eps);
}

EXPORT void step_project(Pool* pool, const Project* step) {
  const Window* window = step->window;
  int rows = step->outputs_only ? window->outputs : window->rows * step->repeats;
  int columns = step->matrix[0].columns;
  float* x = float_scratch(pool, rows * columns);
  for (int row = 0; row < rows; row++) {
    int source_row = step->outputs_only ? window->output[row].row : row;
    copy_floats(x + row * columns, step->x + source_row * columns, columns);
  }

  // With streams there is one matrix, and its product waits in y until it is added to the residual.
  bool adds_to_residual = step->streams > 0;
  int width = step->matrix[0].rows;
  float* y = adds_to_residual ? float_scratch(pool, rows * width) : NULL;
  float* const* out = adds_to_residual ? &y : step->out;
  multiply_dense(pool, out, step->matrix, step->matrices, x, rows);
  if (step->scale != 1) {
    for (int m = 0; m < step->matrices; m++) scale_floats(out[m], rows * step->matrix[m].rows, step->scale);
  }
  if (adds_to_residual) {
    for (int row = 0; row < rows; row++)
      add_to_streams(step->out[0], y + row * width, step->gates, row, step->streams, width);
  }
}

EXPORT void step_project_groups(Pool* pool, const ProjectGroups* step) {
  int rows = step->window->rows;
  int columns = step->matrix.columns;
  Matrix part = step->matrix;
  part.rows /= step->group_count;
  float* x = float_scratch(pool, rows * columns);
  float* y = float_scratch(pool, rows * part.rows);
  for (int group = 0; group < step->group_count; group++) {
    for (int row = 0; row < rows; row++)
      copy_floats(x + row * columns, step->x + row * step->x_pitch + group * columns, columns);
    multiply_dense(pool, &y, &part, 1, x, rows);
    for (int row = 0; row < rows; row++)
      copy_floats(step->out + row * step->matrix.rows + group * part.rows, y + row * part.rows, part.rows);
    part.data += (u64)part.rows * part.row_bytes;
  }
}

EXPORT void step_mix(Pool* pool, const Mix* step) {
  int rows = step->window->rows;
  int streams = step->streams;
  int width = step->width;

  float* normed = float_scratch(pool, rows * streams * width);
  for (int row = 0; row < rows; row++) {
    for (int stream = 0; stream < streams; stream++) {
      int first = (row * streams + stream) * width;
      normalise(normed + first, step->residual + first, step->norm + stream * width, width, step->eps);
    }
  }

  float* low_rank = step->partial;  // [row][rank]
  float* gates = step->gates;       // [row][stream]
  multiply_dense(pool, (float*[]){low_rank, gates}, (Matrix[]){step->down, step->inject}, 2, normed, rows);
  for (int i = 0; i < rows * step->rank; i++) low_rank[i] = silu(low_rank[i] / streams);
  for (int i = 0; i < rows * step->inject.rows; i++) gates[i] = 2.f * sigmoid(gates[i] / streams);

  float* mix_logits = float_scratch(pool, rows * streams * width);
  multiply_dense(pool, &mix_logits, &step->up, 1, low_rank, rows);
  for (int row = 0; row < rows; row++) {
    float* x = step->x + row * width;
    clear_floats(x, width);
    for (int stream = 0; stream < streams; stream++) {
      int first = (row * streams + stream) * width;
      for (int i = 0; i < width; i++) x[i] += normed[first + i] * sigmoid(mix_logits[first + i]) / streams;
    }
  }
}

EXPORT void step_copy_rows(Pool* pool, const CopyRows* step) {
  memcpy(step->copy, step->source, (u64)step->window->rows * step->row_words * sizeof(u32));
}

EXPORT void step_finish(Pool* pool, const Finish* step) {
  int picks = step->draft_picks + step->window->rows * step->row_picks;
  memcpy(step->host_picks, step->picks, picks * sizeof(Pick));
}
