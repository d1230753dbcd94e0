// Decodes an octet of weights into registers, in avx2.c's lane order.
//
// Any type can go through decode.h, which also describes the quant blocks, and be transposed. The types that the
// published files use most have decoders of their own here, which work on all eight groups at once.

typedef u32 U32x8 __attribute__((vector_size(32)));
typedef u16 U16x16 __attribute__((vector_size(32)));

static const U32x8 GROUP_NUMBER = {0, 1, 2, 3, 4, 5, 6, 7};

// decode.h's Group, for the eight groups of an octet. Only a format with minima sets `min` and `dmin`.
typedef struct {
  Bytes q[OCTET_VECTORS];      // unsigned, as the multiplier wants one side to be
  Bytes signs[OCTET_VECTORS];  // only if has_signs(): negative where the weight is -q, and positive where it is q
  int bias;
  U32x8 scale[2];  // of the first and the second halves; both 16-bit parts of a lane hold the signed scale
  U32x8 min[2];    // in the same form
  __m256 d;
  __m256 dmin;
} LaneOctet;

// Whether decode.h gives a type's codes as signed bytes. The other types' codes are unsigned, and may have a bias.
INLINE bool has_signs(int type) {
  return is_codebook_type(type) || type == Q8_0 || type == IQ4_NL || type == IQ4_XS || type == MXFP4;
}

// Splits the signed bytes in `q` into magnitudes and signs.
INLINE void split_off_signs(LaneOctet* octet) {
  for (int k = 0; k < OCTET_VECTORS; k++) {
    octet->signs[k] = octet->q[k];
    octet->q[k] = _mm256_abs_epi8(octet->q[k]);
  }
}

// Returns scales in LaneOctet's form, from the low 16 bits of each lane.
INLINE U32x8 in_both_parts(U32x8 scales) {
  Bytes low_part_twice = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
  return (U32x8)_mm256_shuffle_epi8((Bytes)scales, low_part_twice);
}

// Gives both halves of each group the same scale.
INLINE void set_group_scales(LaneOctet* out, U32x8 scales) {
  out->scale[0] = scales;
  out->scale[1] = scales;
}

INLINE U32x8 unit_scales(void) { return (U32x8)_mm256_set1_epi16(1); }

INLINE U32x8 byte_per_group(const u8* source) { return (U32x8)_mm256_cvtepu8_epi32(load_8_bytes(source)); }

INLINE U32x8 nibble_per_group(const u8* source) { return u32_at(source) >> 4 * GROUP_NUMBER & 0xf; }

// Loads 16 bytes from each place.
INLINE Bytes load_two_parts(const u8* low, const u8* high) {
  return _mm256_setr_m128i(load_16_bytes(low), load_16_bytes(high));
}

// Loads 16 bytes of each group into lane order. The groups lie `stride` bytes apart.
INLINE void load_half(Bytes out[HALF_VECTORS], const u8* first, int stride) {
  Bytes rows[HALF_VECTORS];
  for (int g = 0; g < HALF_VECTORS; g++) rows[g] = load_two_parts(first + g * stride, first + (g + 4) * stride);
  transpose_half(out, rows);
}

// ---- Any type

INLINE void decode_any_octet(int type, LaneOctet* out, const u8* octet, const u8* codebook) {
  Bytes q[OCTET_GROUPS];
  UNROLL
  for (int g = 0; g < OCTET_GROUPS; g++) {
    Group group = decode_group(type, octet, g, codebook);
    q[g] = group.q;
    out->bias = group.bias;  // the same for all the groups of a type
    out->d[g] = group.d;
    out->dmin[g] = group.dmin;
    for (int half = 0; half < 2; half++) {
      out->scale[half][g] = group.scale[half];
      out->min[half][g] = group.min[half];
    }
  }
  transpose_groups(out->q, q);
  if (has_signs(type)) split_off_signs(out);
  for (int half = 0; half < 2; half++) {
    out->scale[half] = in_both_parts(out->scale[half]);
    out->min[half] = in_both_parts(out->min[half]);
  }
}

// ---- Types with one step for a small block

// Returns the steps of four quant blocks in a row. A step is a block's first field.
INLINE u64 four_steps(int type, const u8* blocks) {
  u64 steps = 0;
  for (int i = 0; i < 4; i++) steps |= (u64)u16_at(blocks + i * block_bytes(type)) << 16 * i;
  return steps;
}

// Returns each group's step, for a type with one or two groups in a quant block.
INLINE __m256 small_block_steps(int type, const u8* octet) {
  __m128i first = _mm_cvtsi64_si128(four_steps(type, octet));
  if (block_weights(type) == 2 * GROUP_VALUES) return _mm256_cvtph_ps(_mm_unpacklo_epi16(first, first));
  return _mm256_cvtph_ps(_mm_insert_epi64(first, four_steps(type, octet + 4 * block_bytes(type)), 1));
}

// The weights come in the order of InputOctet's q_for_crumbs.
INLINE void decode_q2_0_octet(LaneOctet* out, const u8* octet) {
  const u8* codes = octet + 2;
  int stride = block_bytes(Q2_0);
  __m256 even_blocks = (__m256)load_two_parts(codes, codes + 2 * stride);
  __m256 odd_blocks = (__m256)load_two_parts(codes + stride, codes + 3 * stride);
  Bytes first_halves = (Bytes)_mm256_shuffle_ps(even_blocks, odd_blocks, EVEN_LANES);
  Bytes second_halves = (Bytes)_mm256_shuffle_ps(even_blocks, odd_blocks, ODD_LANES);
  for (int k = 0; k < HALF_VECTORS; k++) {
    out->q[k] = masked(_mm256_srli_epi16(first_halves, 2 * k), 3);
    out->q[HALF_VECTORS + k] = masked(_mm256_srli_epi16(second_halves, 2 * k), 3);
  }
  out->bias = 1;
  set_group_scales(out, unit_scales());
  out->d = small_block_steps(Q2_0, octet);
}

INLINE void decode_q8_0_octet(LaneOctet* out, const u8* octet) {
  for (int half = 0; half < 2; half++)
    load_half(out->q + half * HALF_VECTORS, octet + 2 + half * HALF_VALUES, block_bytes(Q8_0));
  split_off_signs(out);
  set_group_scales(out, unit_scales());
  out->d = small_block_steps(Q8_0, octet);
}

// ---- Q4_K and Q5_K

// Returns the eight scales or minima of six bits, which are packed as decode.h's with_k_scales() describes.
INLINE U32x8 six_bit_fields(u32 bytes, u32 low_nibbles) {
  u32 first = bytes & 0x3f3f3f3f;
  u32 last = (low_nibbles & 0x0f0f0f0f) | (bytes >> 2 & 0x30303030);
  return (U32x8)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((u64)last << 32 | first));
}

// Each pair of groups shares 32 bytes, of which the even group has the low nibbles.
INLINE void load_shared_nibbles(Bytes out[OCTET_VECTORS], const u8* nibbles) {
  for (int half = 0; half < 2; half++) {
    const u8* source = nibbles + half * HALF_VALUES;
    Bytes even_pairs = load_two_parts(source, source + 2 * GROUP_VALUES);
    Bytes odd_pairs = load_two_parts(source + GROUP_VALUES, source + 3 * GROUP_VALUES);
    Bytes mixed[2] = {_mm256_unpacklo_epi32(even_pairs, odd_pairs), _mm256_unpackhi_epi32(even_pairs, odd_pairs)};
    for (int i = 0; i < 2; i++) {
      Bytes low = masked(mixed[i], 0xf);
      Bytes high = masked(_mm256_srli_epi16(mixed[i], 4), 0xf);
      out[half * HALF_VECTORS + 2 * i] = _mm256_unpacklo_epi32(low, high);
      out[half * HALF_VECTORS + 2 * i + 1] = _mm256_unpackhi_epi32(low, high);
    }
  }
}

// Decodes a quant block of Q4_K or Q5_K.
INLINE void decode_k_octet(int type, LaneOctet* out, const u8* block) {
  load_shared_nibbles(out->q, block + (type == Q5_K ? 48 : 16));
  if (type == Q5_K) {
    for (int k = 0; k < OCTET_VECTORS; k++) {
      U32x8 fifth_bits = u32_at(block + 16 + 4 * k) >> GROUP_NUMBER;
      out->q[k] = join(out->q[k], masked((Bytes)fifth_bits, 1), 4);
    }
  }
  u32 nibbles = u32_at(block + 12);
  set_group_scales(out, in_both_parts(six_bit_fields(u32_at(block + 4), nibbles)));
  for (int half = 0; half < 2; half++) out->min[half] = in_both_parts(six_bit_fields(u32_at(block + 8), nibbles >> 4));
  out->d = _mm256_set1_ps(half_at(block));
  out->dmin = _mm256_set1_ps(-half_at(block + 2));
}

// ---- Types whose nibbles name one of 16 signed bytes

// Each group has 16 bytes of nibbles, and the groups lie `stride` bytes apart.
INLINE void look_up_iq4_values(LaneOctet* out, const u8* nibbles, int stride) {
  // Decoding the nibbles 0 to 15 gives decode.h's table in both halves of a vector.
  static const u8 EVERY_NIBBLE[] = {0x00, 0x11, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77,
                                    0x88, 0x99, 0xaa, 0xbb, 0xcc, 0xdd, 0xee, 0xff};
  Bytes table = iq4_values(EVERY_NIBBLE, /*align=*/1);
  Bytes packed[HALF_VECTORS];
  load_half(packed, nibbles, stride);
  for (int k = 0; k < HALF_VECTORS; k++) {
    out->q[k] = _mm256_shuffle_epi8(table, masked(packed[k], 0xf));
    out->q[HALF_VECTORS + k] = _mm256_shuffle_epi8(table, masked(_mm256_srli_epi16(packed[k], 4), 0xf));
  }
  split_off_signs(out);
}

INLINE void decode_iq4_nl_octet(LaneOctet* out, const u8* octet) {
  look_up_iq4_values(out, octet + 2, block_bytes(IQ4_NL));
  set_group_scales(out, unit_scales());
  out->d = small_block_steps(IQ4_NL, octet);
}

INLINE void decode_iq4_xs_octet(LaneOctet* out, const u8* block) {
  look_up_iq4_values(out, block + 8, GROUP_VALUES / 2);
  U32x8 high = u16_at(block + 2) >> 2 * GROUP_NUMBER & 3;
  set_group_scales(out, in_both_parts((nibble_per_group(block + 4) | high << 4) - 32));
  out->d = _mm256_set1_ps(half_at(block));
}

// ---- The codebook types

// Puts right the 64-bit lanes after an instruction that took 64 bits from each of two vectors in turn.
INLINE U32x8 uninterleave(__m256i lanes) { return (U32x8)_mm256_permute4x64_epi64(lanes, _MM_SHUFFLE(3, 1, 2, 0)); }

// decode.h's complete_signs(), for eight groups.
INLINE U32x8 complete_octet_signs(U32x8 sevens) {
  U32x8 parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return sevens | (parity & 0x01010101) << 7;
}

// decode.h's packed_signs(), for eight groups.
INLINE U32x8 packed_octet_signs(U32x8 packed) {
  U32x8 pairs = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
  return complete_octet_signs((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

// Returns 16 indices, whose low bytes are at `low_bytes` and whose further 1 or 2 bits are packed at `high_bits`.
// AVX2 cannot shift each 16-bit lane by its own count, so a multiplication moves a lane's field to the top.
INLINE U16x16 join_indices(const u8* low_bytes, const u8* high_bits, int bits_each) {
  U16x16 at_top;
  if (bits_each == 1) {
    U16x16 shifts = {15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
    at_top = (U16x16)_mm256_set1_epi16(u16_at(high_bits)) * (1 << shifts);
  } else {
    U16x16 shifts = {14, 12, 10, 8, 6, 4, 2, 0, 14, 12, 10, 8, 6, 4, 2, 0};
    __m256i fields = _mm256_setr_m128i(_mm_set1_epi16(u16_at(high_bits)), _mm_set1_epi16(u16_at(high_bits + 2)));
    at_top = (U16x16)fields * (1 << shifts);
  }
  return (U16x16)_mm256_cvtepu8_epi16(load_16_bytes(low_bytes)) | at_top >> (16 - bits_each) << 8;
}

INLINE int entries_per_group(int type) { return type == IQ3_XXS || type == IQ3_S ? 8 : 4; }

// Whether a type's indices are plain bytes, which are read where they lie.
INLINE bool has_byte_indices(int type) { return type == IQ2_XXS || type == IQ3_XXS; }

// The indices of another type's quant block, in the order of the weights.
typedef union {
  U16x16 vectors[4];
  u16 at[OCTET_GROUPS * 8];
} WideIndices;

INLINE void unpack_indices(int type, WideIndices* out, const u8* block) {
  const u8* indices = block + 2;
  if (type == IQ2_XS) {
    for (int i = 0; i < 2; i++) out->vectors[i] = (U16x16)load_32_bytes(indices + 32 * i) & 0x1ff;
  } else if (type == IQ2_S) {
    for (int i = 0; i < 2; i++) out->vectors[i] = join_indices(indices + 16 * i, block + 66 + 4 * i, 2);
  } else {
    for (int i = 0; i < 4; i++) out->vectors[i] = join_indices(indices + 16 * i, block + 66 + 2 * i, 1);
  }
  // This makes the compiler store the vectors. Loading their parts is cheaper than extracting them from registers.
  __asm__("" : "+m"(*out));
}

INLINE u32 codebook_index(int type, const WideIndices* wide, const u8* block, int group, int entry) {
  if (has_byte_indices(type)) return block[2 + 8 * group + entry];
  return wide->at[group * entries_per_group(type) + entry];
}

// Looks up entry number `entry` of every group. That makes one vector of the octet for an IQ3 type, and two for IQ2.
INLINE void look_up_entries(int type, Bytes* magnitudes, const WideIndices* wide, const u8* block, const u8* codebook,
                            int entry) {
  u32 indices[OCTET_GROUPS];
  UNROLL
  for (int g = 0; g < OCTET_GROUPS; g++) indices[g] = codebook_index(type, wide, block, g, entry);
  if (entries_per_group(type) == OCTET_VECTORS) {
    magnitudes[entry] = gather4(codebook, indices);
    return;
  }
  // A shuffle stays within 128 bits, and takes two lanes from each vector.
  __m256 first = (__m256)gather8(codebook, (u32[]){indices[0], indices[1], indices[4], indices[5]});
  __m256 last = (__m256)gather8(codebook, (u32[]){indices[2], indices[3], indices[6], indices[7]});
  magnitudes[2 * entry] = (Bytes)_mm256_shuffle_ps(first, last, EVEN_LANES);
  magnitudes[2 * entry + 1] = (Bytes)_mm256_shuffle_ps(first, last, ODD_LANES);
}

// The signs and scales of a quant block. Lane g of a vector belongs to group g.
typedef struct {
  U32x8 sign_bits;       // a bit for each weight, set if the weight is negative
  U32x8 scale_codes[2];  // of the first and the second half; the scale is 2 * code + 1
} SignsAndScales;

INLINE SignsAndScales unpack_signs_and_scales(int type, const u8* block) {
  SignsAndScales out;
  Bytes first_four_groups = load_32_bytes(block + 2);
  Bytes last_four_groups = load_32_bytes(block + 34);
  if (type == IQ2_XXS || type == IQ3_XXS) {
    U32x8 packed;
    if (type == IQ3_XXS)
      packed = (U32x8)load_32_bytes(block + 66);
    else
      packed = uninterleave((Bytes)_mm256_shuffle_ps((__m256)first_four_groups, (__m256)last_four_groups, ODD_LANES));
    out.sign_bits = packed_octet_signs(packed);
    out.scale_codes[0] = packed >> 28;
    out.scale_codes[1] = out.scale_codes[0];
  } else if (type == IQ2_XS) {
    Bytes sevens = _mm256_packus_epi16(_mm256_srli_epi16(first_four_groups, 9), _mm256_srli_epi16(last_four_groups, 9));
    out.sign_bits = complete_octet_signs(uninterleave(sevens));
    out.scale_codes[0] = byte_per_group(block + 66) & 0xf;
    out.scale_codes[1] = byte_per_group(block + 66) >> 4;
  } else if (type == IQ2_S) {
    out.sign_bits = (U32x8)load_32_bytes(block + 34);
    out.scale_codes[0] = byte_per_group(block + 74) & 0xf;
    out.scale_codes[1] = byte_per_group(block + 74) >> 4;
  } else {
    out.sign_bits = (U32x8)load_32_bytes(block + 74);
    out.scale_codes[0] = nibble_per_group(block + 106);
    out.scale_codes[1] = out.scale_codes[0];
  }
  return out;
}

// Returns the signs of an octet's vector k, from bits 4k to 4k + 3 of each lane.
INLINE Bytes spread_signs(U32x8 sign_bits, int k) {
  U32x8 source_byte = (GROUP_NUMBER % 4 * 4 + k / 2) * 0x01010101;
  Bytes own_bit = _mm256_set1_epi32(k % 2 == 0 ? 0x08040201 : 0x80402010);
  Bytes bit_or_zero = _mm256_shuffle_epi8((Bytes)sign_bits, (Bytes)source_byte) & own_bit;
  // The largest signed byte turns negative when any bit is added.
  return _mm256_add_epi8(bit_or_zero, _mm256_set1_epi8(127));
}

// The signs take a long chain of steps. It is started first, so that it runs beside the look-ups.
INLINE void decode_codebook_octet(int type, LaneOctet* out, const u8* block, const u8* codebook) {
  WideIndices wide;
  if (!has_byte_indices(type)) unpack_indices(type, &wide, block);
  SignsAndScales unpacked = unpack_signs_and_scales(type, block);
  for (int half = 0; half < 2; half++) out->scale[half] = in_both_parts(2 * unpacked.scale_codes[half] + 1);
  out->d = _mm256_set1_ps(half_at(block) * codebook_step_factor(type));
  UNROLL
  for (int entry = 0; entry < entries_per_group(type); entry++)
    look_up_entries(type, out->q, &wide, block, codebook, entry);
  UNROLL
  for (int k = 0; k < OCTET_VECTORS; k++) out->signs[k] = spread_signs(unpacked.sign_bits, k);
}

// ---- Choosing a decoder

// Decodes a whole octet. All its quant blocks must be readable. A decoder leaves at zero what its type does not have.
INLINE void decode_lanes(int type, LaneOctet* out, const u8* octet, const u8* codebook) {
  *out = (LaneOctet){0};
  if (is_codebook_type(type))
    decode_codebook_octet(type, out, octet, codebook);
  else if (type == Q2_0)
    decode_q2_0_octet(out, octet);
  else if (type == Q8_0)
    decode_q8_0_octet(out, octet);
  else if (type == Q4_K || type == Q5_K)
    decode_k_octet(type, out, octet);
  else if (type == IQ4_NL)
    decode_iq4_nl_octet(out, octet);
  else if (type == IQ4_XS)
    decode_iq4_xs_octet(out, octet);
  else
    decode_any_octet(type, out, octet, codebook);
}
