// Multiplies rows of weights by rows of inputs (octet.h's TileProduct), summing in the order that exact.h fixes.
//
// A row of weights is decoded once, into the L1 cache, and then serves every input. With one input the speed is bound
// by RAM or by the decoding, and with several by the dot products.
//
// An instruction set supplies dot_octets(). It may also supply faster ways for some cases, and says so with a macro:
//   HAS_OCTET_DECODERS  decode_octet() decodes a whole octet of some types at once
//   HAS_PANEL_PRODUCTS  dot_panel() multiplies PANEL_ROWS decoded rows by up to PANEL_INPUTS inputs at once

// ---- Decoding

// Decodes the group of this number, counted from the quant block at `blocks`.
INLINE Group decode_group(int type, const u8* blocks, int group, const u8* codebook) {
  int groups_per_block = block_weights(type) / GROUP_VALUES;
  return decode(type, blocks + group / groups_per_block * block_bytes(type), group % groups_per_block, codebook);
}

// Decodes an octet of any type, of which only the first `groups` groups exist. The others repeat the first group with
// a step of 0, which adds nothing to a product.
INLINE void decode_groups(int type, WeightOctet* restrict out, const u8* restrict octet, const u8* codebook,
                          int groups) {
  Bytes q[OCTET_GROUPS];
  i32 bias = 0;  // the same for all the groups of a type
  UNROLL
  for (int group = 0; group < OCTET_GROUPS; group++) {
    bool exists = group < groups;
    Group weights = decode_group(type, octet, exists ? group : 0, codebook);
    q[group] = weights.q;
    bias = weights.bias;
    out->d[group] = exists ? weights.d : 0.f;
    for (int half = 0; half < 2; half++) out->scale[half_index(group, half)] = weights.scale[half];
    if (has_minima(type)) {
      out->dmin[group] = exists ? weights.dmin : 0.f;
      for (int half = 0; half < 2; half++) out->min[half_index(group, half)] = weights.min[half];
    }
  }
  store_octet(out->q, q, WEIGHT_OFFSET - bias);
}

INLINE void decode_row_of_type(int type, WeightOctet* restrict out, const u8* restrict octet, int groups,
                               const u8* codebook) {
  for (int groups_left = groups; groups_left > 0; groups_left -= OCTET_GROUPS) {
    prefetch_ahead_of(octet, type);
    bool is_decoded = false;
#ifdef HAS_OCTET_DECODERS
    is_decoded = decode_octet(type, out, octet, codebook, groups_left);
#endif
    if (!is_decoded) {
      // Whole octets get a copy of the decoder that has no tests for padding.
      bool is_whole = block_weights(type) == OCTET_VALUES || groups_left >= OCTET_GROUPS;
      if (is_whole)
        decode_groups(type, out, octet, codebook, OCTET_GROUPS);
      else
        decode_groups(type, out, octet, codebook, groups_left);
    }
    out++;
    octet += octet_bytes(type);
  }
}

// Decodes one row of a quantised matrix into octets.
static void decode_quantised(WeightOctet* out, const Matrix* matrix, const u8* row) {
#define DECODE_CASE(name, ...)                                                            \
  case name:                                                                              \
    decode_row_of_type(name, out, row, matrix->columns / GROUP_VALUES, matrix->codebook); \
    break;
  switch (matrix->type) { QUANTISED_FORMATS(DECODE_CASE) }
#undef DECODE_CASE
}

INLINE void group_to_floats(float* out, Group group) {
  i8 q[2][HALF_VALUES];
  memcpy(q, &group.q, sizeof q);
  for (int half = 0; half < 2; half++) {
    float step = group.d * group.scale[half];
    float minimum = group.dmin * group.min[half];
    for (int i = 0; i < HALF_VALUES; i++) out[half * HALF_VALUES + i] = step * (q[half][i] - group.bias) + minimum;
  }
}

// Decodes one row of a matrix of any type into floats.
static void decode_floats(float* restrict out, const Matrix* matrix, const u8* restrict row) {
  int columns = matrix->columns;
  if (matrix->type == F32) {
    memcpy(out, row, columns * sizeof(float));
  } else if (matrix->type == F16) {
    halves_to_floats(out, row, columns);
  } else if (matrix->type == BF16) {
    for (int i = 0; i < columns; i++) out[i] = bits_float(u16_at(row + i * sizeof(u16)) << 16);
  } else {
    for (int group = 0; group < columns / GROUP_VALUES; group++)
      group_to_floats(out + group * GROUP_VALUES, decode_group(matrix->type, row, group, matrix->codebook));
  }
}

// ---- Float weights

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

// ---- Quantised weights

#ifdef HAS_PANEL_PRODUCTS
// Multiplies the PANEL_ROWS rows from `first_row` on by at least PANEL_INPUTS inputs. Many inputs exceed the L1 cache,
// so each input meets several rows while it is there.
INLINE void multiply_panel(const TileProduct* tile, int first_row, bool with_minima) {
  int octets = octets_of(tile->matrix->columns);
  WeightOctet panel[PANEL_ROWS * octets];
  for (int row = 0; row < PANEL_ROWS; row++)
    decode_quantised(&panel[row * octets], tile->matrix, weight_row(tile, first_row + row));

  // RAM would be idle during the products, so each round of them prefetches an equal part of the next panel.
  int rounds = tile->input_count / PANEL_INPUTS;
  int part_bytes = ROUND_UP(PANEL_ROWS * tile->matrix->row_bytes / rounds, CACHE_LINE_BYTES);
  const u8* next_part = weight_row(tile, first_row + PANEL_ROWS) + PREFETCH_BYTES;
  int input = 0;
  for (; input + PANEL_INPUTS <= tile->input_count; input += PANEL_INPUTS) {
    for (int offset = 0; offset < part_bytes; offset += CACHE_LINE_BYTES) prefetch_to_l2(next_part + offset);
    next_part += part_bytes;
    dot_panel(result_at(tile, input, first_row), tile->out_pitch, panel, tile->inputs + input, PANEL_INPUTS, octets,
              with_minima);
  }
  for (; input < tile->input_count; input++)
    dot_panel(result_at(tile, input, first_row), tile->out_pitch, panel, tile->inputs + input, 1, octets, with_minima);
}
#endif

static void multiply_quantised(const TileProduct* tile) {
  int octets = octets_of(tile->matrix->columns);
  bool with_minima = has_minima(tile->matrix->type);
  int row = 0;
#ifdef HAS_PANEL_PRODUCTS
  for (; tile->input_count >= PANEL_INPUTS && row + PANEL_ROWS <= tile->rows; row += PANEL_ROWS) {
    // Each branch inlines a copy that does not test for minima.
    if (with_minima)
      multiply_panel(tile, row, true);
    else
      multiply_panel(tile, row, false);
  }
#endif
  WeightOctet weights[octets];
  for (; row < tile->rows; row++) {
    decode_quantised(weights, tile->matrix, weight_row(tile, row));
    for (int input = 0; input < tile->input_count; input++)
      *result_at(tile, input, row) = dot_octets(weights, tile->inputs[input], octets, with_minima);
  }
}

static void multiply(const TileProduct* tile) {
  if (is_float(tile->matrix->type))
    multiply_floats(tile);
  else
    multiply_quantised(tile);
}
