// Multiplies rows of weights by rows of inputs (octet.h's TileProduct), summing in the order that exact.h fixes.
//
// Float weights are multiplied here. For quantised weights, row_products.c or avx2_products.c supplies
// multiply_quantised().

// Column k goes to accumulator k % 32 (exact.h), so each value of a group has its own accumulator.
INLINE float dot_float_weights(const float* weights, const InputOctet* input, int groups) {
  float sums[GROUP_VALUES] = {0};
  for (int group = 0; group < groups; group++) {
    const float* x = input[group / OCTET_GROUPS].x + group % OCTET_GROUPS * GROUP_VALUES;
    for (int i = 0; i < GROUP_VALUES; i++) sums[i] = fmaf(weights[group * GROUP_VALUES + i], x[i], sums[i]);
  }
  float low = pairwise(sums) + pairwise(sums + PARTIAL_SUMS);
  float high = pairwise(sums + 2 * PARTIAL_SUMS) + pairwise(sums + 3 * PARTIAL_SUMS);
  return low + high;
}

static void multiply_floats(const TileProduct* tile) {
  int groups = CEIL_DIV(tile->matrix->columns, GROUP_VALUES);
  _Alignas(CACHE_LINE_BYTES) float weights[groups * GROUP_VALUES];
  clear_floats(weights + (groups - 1) * GROUP_VALUES, GROUP_VALUES);  // a row may end inside its last group
  for (int row = 0; row < tile->rows; row++) {
    decode_floats(weights, tile->matrix, weight_row(tile, row));
    for (int input = 0; input < tile->input_count; input++)
      *result_at(tile, input, row) = dot_float_weights(weights, tile->inputs[input], groups);
  }
}

static void multiply(const TileProduct* tile) {
  if (is_float(tile->matrix->type))
    multiply_floats(tile);
  else
    multiply_quantised(tile);
}
