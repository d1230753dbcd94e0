// Products of quantised weights for the AVX2 and AVX-VNNI libraries.
//
// Decoding and multiplying are fused: an octet of weights is decoded into registers, and meets several inputs there.
// With one input the speed is bound by RAM or by the codebook look-ups, and with several by the multiplier.

// A row of weights is decoded once for this many inputs. With more, their cache misses cost what the decoding saves.
enum { BATCH_INPUTS = 16 };

// ---- An octet of weights times an octet of inputs

// Returns vector k of the inputs. The weights give them their signs, for which an input is never -128.
INLINE Bytes signed_inputs(int type, const LaneOctet* w, const InputOctet* x, int k) {
  Bytes inputs = load_32_bytes(type == Q2_0 ? x->q_for_crumbs[k] : x->q[k]);
  return has_signs(type) ? _mm256_sign_epi8(inputs, w->signs[k]) : inputs;
}

#ifdef __AVXVNNI__

// Adds the scaled products of each group to its total. One instruction multiplies four bytes and adds them in 32 bits.
INLINE Bytes add_to_totals(int type, Bytes totals, const LaneOctet* w, const InputOctet* x) {
  UNROLL
  for (int half = 0; half < 2; half++) {
    Bytes products = _mm256_setzero_si256();
    UNROLL
    for (int k = half * HALF_VECTORS; k < (half + 1) * HALF_VECTORS; k++)
      products = _mm256_dpbusd_avx_epi32(products, w->q[k], signed_inputs(type, w, x, k));
    Bytes scales = _mm256_srai_epi32((Bytes)w->scale[half], 16);
    totals = _mm256_add_epi32(totals, _mm256_mullo_epi32(products, scales));
  }
  return totals;
}

#else

// How many vectors of a half can add up their products in 16 bits. A vector adds two products to each sum, and an input
// is at most 127, so four vectors allow codes up to 32, two up to 64, and one up to 128.
INLINE int vectors_per_sum(int type) {
  if (type == Q8_0 || type == IQ4_NL || type == IQ4_XS) return 1;
  if (type == Q6_K || type == IQ2_XXS || type == IQ2_XS || type == IQ2_S || type == IQ3_XXS) return 2;
  return HALF_VECTORS;
}

// Adds the scaled products of each group to its total. Pairs of products add up in 16 bits for as long as they fit.
INLINE Bytes add_to_totals(int type, Bytes totals, const LaneOctet* w, const InputOctet* x) {
  UNROLL
  for (int first = 0; first < OCTET_VECTORS; first += vectors_per_sum(type)) {
    Bytes pairs = _mm256_setzero_si256();
    UNROLL
    for (int k = first; k < first + vectors_per_sum(type); k++)
      pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w->q[k], signed_inputs(type, w, x, k)));
    totals = _mm256_add_epi32(totals, _mm256_madd_epi16(pairs, (Bytes)w->scale[first / HALF_VECTORS]));
  }
  return totals;
}

#endif

// Returns for each group the sums of its two halves' inputs, each times its factor, added up.
INLINE Bytes weigh_input_sums(const InputOctet* x, const U32x8 factors[2], int common_factor) {
  U16x16 by_half = (U16x16)_mm256_blend_epi16((Bytes)factors[0], (Bytes)factors[1], 0b10101010);
  return _mm256_madd_epi16((Bytes)(by_half * (u16)common_factor), load_32_bytes(x->sum));
}

// Adds the octet's products to exact.h's eight accumulators.
INLINE __m256 accumulate_octet(int type, __m256 sums, const LaneOctet* w, const InputOctet* x) {
  Bytes totals = w->bias ? weigh_input_sums(x, w->scale, -w->bias) : _mm256_setzero_si256();
  totals = add_to_totals(type, totals, w, x);
  __m256 input_steps = _mm256_load_ps(x->d);
  sums = _mm256_fmadd_ps(w->d * input_steps, _mm256_cvtepi32_ps(totals), sums);
  if (!has_minima(type)) return sums;
  return _mm256_fmadd_ps(w->dmin * input_steps, _mm256_cvtepi32_ps(weigh_input_sums(x, w->min, 1)), sums);
}

// ---- Rows

INLINE bool may_end_inside_octet(int type) { return block_weights(type) < OCTET_VALUES; }

// Gives a step of 0 to all but the first `groups` groups, so that they add nothing to a product.
INLINE void keep_groups(LaneOctet* weights, int groups) {
  __m256 exists = (__m256)_mm256_cmpgt_epi32(_mm256_set1_epi32(groups), (Bytes)GROUP_NUMBER);
  weights->d = _mm256_and_ps(weights->d, exists);
  weights->dmin = _mm256_and_ps(weights->dmin, exists);
}

// Multiplies one row of weights by each input of a batch. It reads on to the end of the row's last octet.
INLINE void multiply_row(int type, __m256* sums, const Matrix* matrix, const u8* weights,
                         const InputOctet* const* inputs, int input_count) {
  for (int input = 0; input < input_count; input++) sums[input] = _mm256_setzero_ps();
  size_t octet = 0;
  for (int groups_left = matrix->columns / GROUP_VALUES; groups_left > 0; groups_left -= OCTET_GROUPS) {
    prefetch_ahead_of(weights, type);
    LaneOctet decoded;
    decode_lanes(type, &decoded, weights, matrix->codebook);
    if (may_end_inside_octet(type) && groups_left < OCTET_GROUPS) keep_groups(&decoded, groups_left);
    for (int input = 0; input < input_count; input++)
      sums[input] = accumulate_octet(type, sums[input], &decoded, &inputs[input][octet]);
    weights += octet_bytes(type);
    octet++;
  }
}

// Multiplies a tile of at most BATCH_INPUTS inputs. Their count is passed apart, so that it can be a constant.
INLINE void multiply_batch(int type, const TileProduct* shared_tile, int input_count) {
  // The compiler knows that storing a result cannot change these copies, and so keeps them in registers.
  TileProduct tile = *shared_tile;
  Matrix matrix = *tile.matrix;
  tile.matrix = &matrix;
  const InputOctet* inputs[BATCH_INPUTS];
  for (int input = 0; input < input_count; input++) inputs[input] = tile.inputs[input];

  int padded_bytes = octets_of(matrix.columns) * octet_bytes(type);
  const u8* end = weight_row(&tile, tile.rows);
  u8 padded_row[padded_bytes];
  for (int row = 0; row < tile.rows; row++) {
    // A row that ends inside an octet is padded by the rows after it. The tile may be the last thing in its mapping, so
    // its last row is copied.
    const u8* weights = weight_row(&tile, row);
    if (may_end_inside_octet(type) && end - weights < padded_bytes) {
      memset(padded_row + matrix.row_bytes, 0, padded_bytes - matrix.row_bytes);
      weights = memcpy(padded_row, weights, matrix.row_bytes);
    }
    __m256 sums[BATCH_INPUTS];
    multiply_row(type, sums, &matrix, weights, inputs, input_count);
    for (int input = 0; input < input_count; input++) *result_at(&tile, input, row) = pairwise_lanes(sums[input]);
  }
}

// Each type gets a copy of the code for any batch, and one for a lone input, which keeps its sums in a register.
static void multiply_batch_of_any_type(const TileProduct* batch) {
#define MULTIPLY_CASE(name, ...)                       \
  case name:                                           \
    if (batch->input_count == 1)                       \
      multiply_batch(name, batch, 1);                  \
    else                                               \
      multiply_batch(name, batch, batch->input_count); \
    break;
  switch (batch->matrix->type) { QUANTISED_FORMATS(MULTIPLY_CASE) }
#undef MULTIPLY_CASE
}

static void multiply_quantised(const TileProduct* tile) {
  for (int first = 0; first < tile->input_count; first += BATCH_INPUTS) {
    TileProduct batch = *tile;
    batch.inputs += first;
    batch.input_count = MIN(BATCH_INPUTS, tile->input_count - first);
    batch.out = result_at(tile, first, 0);
    multiply_batch_of_any_type(&batch);
  }
}
