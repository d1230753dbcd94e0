// Products of Q2_0 and IQ4_NL weights, which the published files use for their experts' `down`.
//
// Those rows are so short that decoding one into the cache costs more than multiplying it. So a panel of rows is
// decoded into registers, an octet at a time, and meets each input there. Both types have one step for a quant block
// and no other scale. decode.h describes their blocks.
#pragma once
#define HAS_SMALL_BLOCK_PRODUCTS

enum { STEP_BYTES = 2, SMALL_BLOCK_BYTES = STEP_BYTES + 16 };

// The sums of more inputs than this would crowd the weights out of the L1 cache.
enum { BATCH_INPUTS = 16 };

// An octet of weights in avx512.c's order. Each is its code less code_offset().
typedef struct {
  __m512i codes[OCTET_VECTORS];
  __m128i steps;  // of the groups, in fp16
} SmallBlockOctet;

INLINE int code_offset(int type) { return type == Q2_0 ? 1 : WEIGHT_OFFSET; }

// Loads 64 bytes, with zeros in place of any beyond the first `bytes_left`, which are not read.
INLINE __m512i load_at_most(const u8* source, int bytes_left) {
  return _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, MIN(MAX(bytes_left, 0), 64)), source);
}

// An octet is four quant blocks. A byte of codes holds four neighbouring weights, which are the same byte of the
// octet's four vectors.
INLINE SmallBlockOctet decode_q2_0_octet(const u8* blocks, int bytes) {
  SmallBlockOctet out;
  __m512i first = load_at_most(blocks, bytes);
  __m512i rest = load_at_most(blocks + 64, bytes - 64);
  U8x64 code_sources = BYTE_NUMBER + (BYTE_NUMBER / 16 + 1) * STEP_BYTES;
  __m512i crumbs = _mm512_permutex2var_epi8(first, (__m512i)code_sources, rest);
  for (int k = 0; k < OCTET_VECTORS; k++)
    out.codes[k] = transform_bytes(crumbs, bit_move(2 * k, 0) | bit_move(2 * k + 1, 1));

  // Two groups share a quant block's step.
  U8x64 step_sources = BYTE_NUMBER / (2 * STEP_BYTES) * SMALL_BLOCK_BYTES + BYTE_NUMBER % STEP_BYTES;
  out.steps = _mm512_castsi512_si128(_mm512_permutexvar_epi8((__m512i)step_sources, first));
  return out;
}

// An octet is eight quant blocks. The last one's codes lie in a third vector.
INLINE SmallBlockOctet decode_iq4_nl_octet(const u8* blocks, int bytes) {
  const __mmask64 last_group = 0xffull << 56;
  __m512i values = _mm512_broadcast_i32x4(_mm_set_epi64x(IQ4_HIGH_VALUES, IQ4_LOW_VALUES));
  values = _mm512_add_epi8(values, _mm512_set1_epi8((i8)WEIGHT_OFFSET));
  SmallBlockOctet out;
  __m512i first = load_at_most(blocks, bytes);
  __m512i second = load_at_most(blocks + 64, bytes - 64);
  __m512i rest = load_at_most(blocks + 128, bytes - 128);
  for (int k = 0; k < OCTET_VECTORS; k += 2) {
    // 64-bit lane g gets those bytes of group g whose nibbles belong to vector k, and then those of vector k + 1.
    U8x64 in_block = BYTE_NUMBER % 4 * 4 + BYTE_NUMBER / 4 % 2 + (u8)(STEP_BYTES + k);
    __m512i sources = (__m512i)(BYTE_NUMBER / 8 * SMALL_BLOCK_BYTES + in_block);
    __m512i nibbles = _mm512_permutex2var_epi8(first, sources, second);
    nibbles = _mm512_mask_permutexvar_epi8(nibbles, last_group, sources, rest);
    for (int i = 0; i < 2; i++) {
      // The values repeat, so the bits above a nibble do not matter.
      __m512i indices = bits_from(nibbles, BYTE_NUMBER % 4 * 8 + BYTE_NUMBER / 4 % 2 * 4 + (u8)(32 * i));
      out.codes[k + i] = _mm512_permutexvar_epi8(indices, values);
    }
  }
  U8x64 step_sources = BYTE_NUMBER / STEP_BYTES * SMALL_BLOCK_BYTES + BYTE_NUMBER % STEP_BYTES;
  out.steps = _mm512_castsi512_si128(_mm512_permutex2var_epi8(first, (__m512i)step_sources, second));
  return out;
}

// Adds an octet of each of a panel's rows, times each input, to `sums`. A row has `bytes` of that octet.
INLINE void add_small_blocks(int type, __m512 (*sums)[PANEL_ROW_PAIRS], const u8* const* rows, int octet, int bytes,
                             const InputOctet* const* inputs, int input_count) {
  UNROLL
  for (int pair = 0; pair < PANEL_ROW_PAIRS; pair++) {
    SmallBlockOctet weights[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
      const u8* blocks = rows[2 * pair + i] + octet * octet_bytes(type);
      prefetch_ahead_of(blocks, type);
      weights[i] = type == Q2_0 ? decode_q2_0_octet(blocks, bytes) : decode_iq4_nl_octet(blocks, bytes);
    }
    __m512 steps = _mm512_cvtph_ps(_mm256_setr_m128i(weights[0].steps, weights[1].steps));
    for (int input = 0; input < input_count; input++) {
      const InputOctet* x = &inputs[input][octet];
      __m512i start = (__m512i)((I32x16)load_64_bytes(x->sum) * -code_offset(type));
      __m512i halves[2] = {start, start};
      UNROLL
      for (int k = 0; k < OCTET_VECTORS; k++) {
        for (int i = 0; i < 2; i++)
          halves[i] = _mm512_dpbusd_epi32(halves[i], weights[i].codes[k], octet_vector(x->q, k));
      }
      __m512 input_steps = _mm512_broadcast_f32x8(_mm256_load_ps(x->d));
      sums[input][pair] = _mm512_fmadd_ps(steps * input_steps, add_halves(halves[0], halves[1]), sums[input][pair]);
    }
  }
}

// Multiplies a tile by `input_count` inputs from `first_input` on. Past its last row, a panel repeats that row.
INLINE void multiply_small_block_batch(int type, const TileProduct* tile, int first_input, int input_count) {
  const InputOctet* const* inputs = tile->inputs + first_input;
  int whole_octets = tile->matrix->row_bytes / octet_bytes(type);
  int last_bytes = tile->matrix->row_bytes % octet_bytes(type);
  for (int first_row = 0; first_row < tile->rows; first_row += PANEL_ROWS) {
    const u8* rows[PANEL_ROWS];
    for (int i = 0; i < PANEL_ROWS; i++) rows[i] = weight_row(tile, MIN(first_row + i, tile->rows - 1));
    __m512 sums[BATCH_INPUTS][PANEL_ROW_PAIRS];
    for (int input = 0; input < input_count; input++) {
      for (int pair = 0; pair < PANEL_ROW_PAIRS; pair++) sums[input][pair] = _mm512_setzero_ps();
    }
    for (int octet = 0; octet < whole_octets; octet++)
      add_small_blocks(type, sums, rows, octet, octet_bytes(type), inputs, input_count);
    if (last_bytes > 0) add_small_blocks(type, sums, rows, whole_octets, last_bytes, inputs, input_count);

    __mmask8 existing_rows = (1 << MIN(tile->rows - first_row, PANEL_ROWS)) - 1;
    for (int input = 0; input < input_count; input++)
      _mm_mask_storeu_ps(result_at(tile, first_input + input, first_row), existing_rows, pairwise_rows(sums[input]));
  }
}

// A lone input gets a copy of the code, which keeps its sums in registers.
INLINE void multiply_small_blocks_of_type(int type, const TileProduct* tile) {
  if (tile->input_count == 1) {
    multiply_small_block_batch(type, tile, 0, 1);
    return;
  }
  for (int first = 0; first < tile->input_count; first += BATCH_INPUTS)
    multiply_small_block_batch(type, tile, first, MIN(BATCH_INPUTS, tile->input_count - first));
}

// Returns false, and does nothing, for any other type.
static bool multiply_small_blocks(const TileProduct* tile) {
  if (tile->matrix->type == Q2_0)
    multiply_small_blocks_of_type(Q2_0, tile);
  else if (tile->matrix->type == IQ4_NL)
    multiply_small_blocks_of_type(IQ4_NL, tile);
  else
    return false;
  return true;
}
