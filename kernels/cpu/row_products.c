// Products of quantised weights for the portable and AVX-512 libraries.
//
// A row of weights is decoded once, into the L1 cache, and then serves every input. With one input the speed is bound
// by RAM or by the decoding, and with several by the dot products.
//
// An instruction set supplies dot_octets(). It may also supply faster ways for some cases, and says so with a macro:
//   HAS_CODEBOOK_DECODER      decode_codebook_block() decodes a whole octet of a codebook type at once
//   HAS_PANEL_PRODUCTS        dot_panel() multiplies PANEL_ROWS decoded rows by up to PANEL_INPUTS inputs at once
//   HAS_SMALL_BLOCK_PRODUCTS  multiply_small_blocks() multiplies whole tiles of some types

// ---- Decoding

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
#ifdef HAS_CODEBOOK_DECODER
    is_decoded = is_codebook_type(type);
    if (is_decoded) decode_codebook_block(type, out, octet, codebook);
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

// ---- Multiplying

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
#ifdef HAS_SMALL_BLOCK_PRODUCTS
  if (multiply_small_blocks(tile)) return;
#endif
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
