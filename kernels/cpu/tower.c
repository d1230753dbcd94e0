// The vision tower's steps (tower.h), and the dense Product between them.
//
// A picture has a thousand patches or more, so arithmetic bounds the speed, and not the reading of weights. The product
// and the attention therefore turn their operands into floats once, and multiply those as attention.c does.

enum {
  // A product's weights are decoded into strips of this many rows, each transposed.
  STRIP_ROWS = 64,
  // So many columns of a strip stay in the L1 cache while a block of input rows passes them.
  STRIP_DEPTH = 96,
  INPUT_BLOCK_ROWS = 64,
  // At most this many input rows are held as floats, which bounds the scratch memory.
  INPUT_BAND_ROWS = 2048,
  TOWER_BATCH_QUERIES = 32,
};

// A value that is too large for fp16 becomes the largest, as on the GPU. A NaN stays a NaN.
INLINE u16 saturated_half(float x) {
  const float largest = 65504.f;
  return float_to_half(x > largest ? largest : x < -largest ? -largest : x);
}

INLINE void floats_to_halves(u16* out, const float* x, int count) {
  for (int i = 0; i < count; i++) out[i] = saturated_half(x[i]);
}

// ---- The product

// One band of a product's rows.
typedef struct {
  const Product* step;
  float* strips;  // [strip][column][STRIP_ROWS]
  float* inputs;  // [row][column], in whole patches of rows
  int first_row;
  int rows;
} ProductBand;

static void decode_strip(const void* context, int strip) {
  const ProductBand* band = context;
  const Matrix* matrix = &band->step->matrix;
  float* out = band->strips + (u64)strip * matrix->columns * STRIP_ROWS;
  float weights[matrix->columns];
  for (int n = 0; n < STRIP_ROWS; n++) {
    int row = MIN(strip * STRIP_ROWS + n, matrix->rows - 1);
    decode_floats(weights, matrix, matrix->data + (u64)row * matrix->row_bytes);
    for (int column = 0; column < matrix->columns; column++) out[column * STRIP_ROWS + n] = weights[column];
  }
}

static void widen_input(const void* context, int row) {
  const ProductBand* band = context;
  int columns = band->step->matrix.columns;
  const u16* x = (const u16*)band->step->x + (u64)(band->first_row + MIN(row, band->rows - 1)) * columns;
  halves_to_floats(band->inputs + (u64)row * columns, (const u8*)x, columns);
}

// An item is a strip and a block of input rows. A thread's consecutive items share their strip.
static void multiply_strip(const void* context, int item) {
  const ProductBand* band = context;
  const Product* step = band->step;
  int columns = step->matrix.columns;
  int blocks = CEIL_DIV(band->rows, INPUT_BLOCK_ROWS);
  int first_result = item / blocks * STRIP_ROWS;
  int first_row = item % blocks * INPUT_BLOCK_ROWS;
  int rows = MIN(INPUT_BLOCK_ROWS, band->rows - first_row);
  const float* strip = band->strips + (u64)first_result * columns;

  _Alignas(CACHE_LINE_BYTES) float sums[INPUT_BLOCK_ROWS][STRIP_ROWS] = {0};
  for (int column = 0; column < columns; column += STRIP_DEPTH) {
    int depth = MIN(STRIP_DEPTH, columns - column);
    for (int row = 0; row < rows; row += PATCH_ROWS) {
      const float* inputs = band->inputs + (u64)(first_row + row) * columns + column;
      add_row_products(sums[row], inputs, columns, strip + column * STRIP_ROWS, PATCH_ROWS, depth, STRIP_ROWS);
    }
  }

  int results = MIN(STRIP_ROWS, step->matrix.rows - first_result);
  for (int row = 0; row < rows; row++) {
    u64 at = (u64)(band->first_row + first_row + row) * step->matrix.rows + first_result;
    if (step->float_out)
      copy_floats((float*)step->out + at, sums[row], results);
    else
      floats_to_halves((u16*)step->out + at, sums[row], results);
  }
}

// Takes only a single dense matrix, without splits or repeats.
EXPORT void step_product(Pool* pool, const Product* step) {
  int columns = step->matrix.columns;
  int strips = CEIL_DIV(step->matrix.rows, STRIP_ROWS);
  ProductBand band = {.step = step};
  band.strips = float_scratch(pool, (u64)strips * STRIP_ROWS * columns);
  band.inputs = float_scratch(pool, (u64)INPUT_BAND_ROWS * columns);
  parallel(pool, strips, decode_strip, &band);
  for (band.first_row = 0; band.first_row < step->span.count; band.first_row += INPUT_BAND_ROWS) {
    band.rows = MIN(INPUT_BAND_ROWS, step->span.count - band.first_row);
    parallel(pool, ROUND_UP(band.rows, PATCH_ROWS), widen_input, &band);
    parallel(pool, strips * CEIL_DIV(band.rows, INPUT_BLOCK_ROWS), multiply_strip, &band);
  }
}

// ---- The steps that treat each row by itself

static void cut_patch(const void* context, int patch) {
  const TowerPatches* step = context;
  PatchPlace place = place_of_patch(patch, step->across);
  u16* out = step->out + (u64)patch * PATCH_VALUES;
  for (int i = 0; i < PATCH_VALUES; i++) out[i] = float_to_half(patch_value(step, place, i));
}

EXPORT void step_tower_patches(Pool* pool, const TowerPatches* step) {
  parallel(pool, step->span.count, cut_patch, step);
}

static void place_patch(const void* context, int patch) {
  const TowerPlace* step = context;
  PatchPlace place = place_of_patch(patch, step->across);
  Between lines = table_entries(place.line, step->span.count / step->across, step->side);
  Between columns = table_entries(place.column, step->across, step->side);
  u64 first = (u64)patch * step->width;
  for (int i = 0; i < step->width; i++)
    step->residual[first + i] = step->y[first + i] + table_value(step, lines, columns, i);
}

EXPORT void step_tower_place(Pool* pool, const TowerPlace* step) {
  parallel(pool, step->span.count, place_patch, step);
}

static void add_and_normalise(const void* context, int row) {
  const TowerAddNorm* step = context;
  int width = step->width;
  float* residual = step->residual + (u64)row * width;
  const float* y = step->y + (u64)row * width;
  for (int i = 0; i < width; i++) residual[i] += y[i] + step->y_bias[i];

  float sum = 0;
  for (int i = 0; i < width; i++) sum += residual[i];
  float x[width];
  for (int i = 0; i < width; i++) x[i] = residual[i] - sum / width;
  normalise(x, x, step->weight, width, step->eps);
  for (int i = 0; i < width; i++) x[i] += step->bias[i];
  floats_to_halves(step->out + (u64)row * width, x, width);
}

EXPORT void step_tower_add_norm(Pool* pool, const TowerAddNorm* step) {
  parallel(pool, step->span.count, add_and_normalise, step);
}

static void activate_row(const void* context, int row) {
  const TowerActivate* step = context;
  int width = step->width;
  int activation = step->activation;
  u16* halves = step->x + (u64)row * width;
  float x[width];
  halves_to_floats(x, (const u8*)halves, width);
  for (int i = 0; i < width; i++) x[i] = activated(x[i] + step->bias[i], activation);
  floats_to_halves(halves, x, width);
}

EXPORT void step_tower_activate(Pool* pool, const TowerActivate* step) {
  parallel(pool, step->span.count, activate_row, step);
}

// ---- Attention, which goes head by head

typedef struct {
  const TowerAttention* step;
  float* turns;   // [patch][pair][cosine, sine]
  float* keys;    // [tile][channel][TILE_RECORDS]
  float* values;  // [patch][padded_size]
  int padded_size;
  int head;
} TowerHead;

static void compute_turns(const void* context, int patch) {
  const TowerHead* head = context;
  int size = head->step->head_size;
  PatchPlace place = place_of_patch(patch, head->step->across);
  for (int pair = 0; pair < size / 2; pair++) {
    float angle = patch_angle(place, pair, size);
    head->turns[patch * size + 2 * pair] = cosf(angle);
    head->turns[patch * size + 2 * pair + 1] = sinf(angle);
  }
}

INLINE float turned_in_head(const TowerHead* head, int patch, int part, int i) {
  int size = head->step->head_size;
  const float* turn = head->turns + patch * size + 2 * (i < size / 2 ? i : i - size / 2);
  return turned_channel(head->step, patch, part, head->head, i, turn[0], turn[1]);
}

// Past the picture's end, a tile repeats the last patch.
static void prepare_tile(const void* context, int tile) {
  const TowerHead* head = context;
  const TowerAttention* step = head->step;
  int size = step->head_size;
  for (int n = 0; n < TILE_RECORDS; n++) {
    int patch = MIN(tile * TILE_RECORDS + n, step->span.count - 1);
    float* value = head->values + (tile * TILE_RECORDS + n) * head->padded_size;
    clear_floats(value, head->padded_size);
    for (int i = 0; i < size; i++) {
      head->keys[(tile * size + i) * TILE_RECORDS + n] = turned_in_head(head, patch, KEY_PART, i);
      value[i] = biased_channel(step, patch, VALUE_PART, head->head, i);
    }
  }
}

// Patches come in fours, so a batch is whole patches of PATCH_ROWS queries.
static void attend_to_patches(const void* context, int batch) {
  _Static_assert(TOKEN_PATCHES % PATCH_ROWS == 0, "the products take whole patches of rows");
  const TowerHead* head = context;
  const TowerAttention* step = head->step;
  int size = step->head_size;
  int padded_size = head->padded_size;
  int first_query = batch * TOWER_BATCH_QUERIES;
  int count = MIN(TOWER_BATCH_QUERIES, step->span.count - first_query);

  Softmax softmax[count];
  _Alignas(CACHE_LINE_BYTES) float q[count][size];
  _Alignas(CACHE_LINE_BYTES) float sums[count][padded_size];
  memset(sums, 0, sizeof sums);
  for (int j = 0; j < count; j++) {
    softmax[j] = (Softmax){.top = -INFINITY};
    for (int i = 0; i < size; i++) q[j][i] = turned_in_head(head, first_query + j, QUERY_PART, i);
    scale_floats(q[j], size, 1 / sqrtf(size));
  }

  for (int first = 0; first < step->span.count; first += TILE_RECORDS) {
    int in_tile = MIN(TILE_RECORDS, step->span.count - first);
    const float* keys = head->keys + first * size;
    const float* values = head->values + first * padded_size;
    for (int j = 0; j < count; j += PATCH_ROWS) {
      _Alignas(CACHE_LINE_BYTES) float scores[PATCH_ROWS][TILE_RECORDS] = {0};
      add_row_products(scores[0], q[j], size, keys, PATCH_ROWS, size, TILE_RECORDS);
      for (int n = 0; n < PATCH_ROWS; n++) advance_softmax(&softmax[j + n], scores[n], in_tile, sums[j + n], size);
      add_row_products(sums[j], scores[0], TILE_RECORDS, values, PATCH_ROWS, in_tile, padded_size);
    }
  }

  for (int j = 0; j < count; j++) {
    scale_floats(sums[j], size, 1 / pairwise(softmax[j].totals));
    floats_to_halves(step->out + ((u64)(first_query + j) * step->heads + head->head) * size, sums[j], size);
  }
}

EXPORT void step_tower_attention(Pool* pool, const TowerAttention* step) {
  int patches = step->span.count;
  int tiles = CEIL_DIV(patches, TILE_RECORDS);
  TowerHead head = {.step = step, .padded_size = ROUND_UP(step->head_size, PATCH_COLUMNS)};
  head.turns = float_scratch(pool, patches * step->head_size);
  head.keys = float_scratch(pool, tiles * TILE_RECORDS * step->head_size);
  head.values = float_scratch(pool, tiles * TILE_RECORDS * head.padded_size);
  parallel(pool, patches, compute_turns, &head);
  for (head.head = 0; head.head < step->heads; head.head++) {
    parallel(pool, tiles, prepare_tile, &head);
    parallel(pool, CEIL_DIV(patches, TOWER_BATCH_QUERIES), attend_to_patches, &head);
  }
}
