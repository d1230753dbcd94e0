// Decoders of a whole octet for the codebook types that the published files use for their experts. They give what
// decode.h gives, which also describes the quant blocks, but in avx512.c's order and with WEIGHT_OFFSET added.
//
// A codebook has at most eight different magnitudes, its levels. formats.py appends a packed form to each codebook,
// which is small enough to be looked up by permuting registers:
//
//   levels  64 bytes: WEIGHT_OFFSET plus each level, then WEIGHT_OFFSET minus each level, and all that four times
//   tables  the entries as level numbers. An entry of eight weights has a byte for each four of them, with weights 0 to
//           3 at bits 0, 4, 2 and 6. Entries of four weights have two tables of bytes, with a nibble for each weight:
//           the first table has weights 0 and 1, and the second has weights 2 and 3.
//
// A weight's level number and sign make a nibble, and one more permutation turns the nibbles into weights.
#pragma once
#include "decode.h"
#define HAS_CODEBOOK_DECODER

// ---- Moving bits

// GFNI multiplies each byte by a matrix of 8 by 8 bits. This is the matrix that moves one bit and clears the others.
// Matrices are combined with |.
INLINE u64 bit_move(int from, int to) { return 1ull << from << 8 * (7 - to); }

INLINE __m512i transform_bytes(__m512i bytes, u64 matrix) {
  return _mm512_gf2p8affine_epi64_epi8(bytes, _mm512_set1_epi64(matrix), 0);
}

// Keeps each byte's low seven bits, and makes the eighth their parity, as decode.h's complete_signs() does.
INLINE __m512i complete_octet_signs(__m512i sevens) {
  u64 matrix = 0;
  for (int bit = 0; bit < 7; bit++) matrix |= bit_move(bit, bit) | bit_move(bit, 7);
  return transform_bytes(sevens, matrix);
}

// Each byte gets the eight bits of its own 64-bit lane that start at its entry in `first_bits`, modulo 64.
INLINE __m512i bits_from(__m512i lanes, U8x64 first_bits) {
  return _mm512_multishift_epi64_epi8((__m512i)first_bits, lanes);
}

// Byte i of each 64-bit lane gets the eight bits of that lane from first + i * stride on.
INLINE __m512i strided_fields(__m512i lanes, u8 first, u8 stride) {
  return bits_from(lanes, BYTE_NUMBER % 8 * stride + first);
}

INLINE __m512i broadcast_8_bytes(const u8* source) { return _mm512_broadcastq_epi64(load_8_bytes(source)); }

// Gives each of eight 32-bit words a 64-bit lane.
INLINE __m512i word_per_group(const u8* source) { return _mm512_cvtepu32_epi64(load_32_bytes(source)); }

// ---- Looking up tables

// One permutation looks up a table of two vectors.
enum { PERMUTED_BYTES = 2 * sizeof(__m512i), PERMUTED_U16S = PERMUTED_BYTES / sizeof(u16) };

// With more entries than this, a gather is quicker than permutations.
enum { MAX_PERMUTED_ENTRIES = 512 };

// Looks up 64 indices in a table of 256 bytes.
INLINE __m512i look_up_bytes(const u8* table, __m512i indices) {
  __m512i found[2];
  for (int i = 0; i < 2; i++) {
    const u8* part = table + i * PERMUTED_BYTES;
    found[i] = _mm512_permutex2var_epi8(load_64_bytes(part), indices, load_64_bytes(part + sizeof(__m512i)));
  }
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), found[0], found[1]);
}

// Looks up 32 indices in every part of a table of u16. Each higher bit of the indices then halves the candidates.
INLINE __m512i permute_u16s(const u8* table, int entries, __m512i indices) {
  __m512i found[MAX_PERMUTED_ENTRIES / PERMUTED_U16S];
  UNROLL
  for (int i = 0; i < entries / PERMUTED_U16S; i++) {
    const u8* part = table + i * PERMUTED_BYTES;
    found[i] = _mm512_permutex2var_epi16(load_64_bytes(part), indices, load_64_bytes(part + sizeof(__m512i)));
  }
  UNROLL
  for (int bit = PERMUTED_U16S; bit < entries; bit *= 2) {
    __mmask32 is_set = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(bit));
    UNROLL
    for (int i = 0; i < entries / bit / 2; i++)
      found[i] = _mm512_mask_blend_epi16(is_set, found[2 * i], found[2 * i + 1]);
  }
  return found[0];
}

// A gather loads 32 bits, so the even and the odd indices go separately. The odd indices' loads start one entry early,
// which leaves their entries in the high halves.
INLINE __m512i gather_u16s(const u8* table, int entries, __m512i indices) {
  const __mmask32 even_lanes = 0x55555555;
  indices = _mm512_and_si512(indices, _mm512_set1_epi16(entries - 1));
  __m512i even = _mm512_i32gather_epi32(_mm512_maskz_mov_epi16(even_lanes, indices), table, sizeof(u16));
  __m512i odd = _mm512_i32gather_epi32(_mm512_srli_epi32(indices, 16), table - sizeof(u16), sizeof(u16));
  return _mm512_mask_blend_epi16(~even_lanes, even, odd);
}

// ---- The codebook types

// A quant block of a codebook type, taken apart. 64-bit lane g of a vector belongs to group g.
typedef struct {
  __m512i indices;      // eight bytes for the IQ3 types, or four u16 for the IQ2 types; bits beyond the table are junk
  __m512i signs;        // the low 32 bits have a bit for each weight, set if the weight is negative
  __m512i scale_codes;  // the low nibble of each 32 bits is a half's code, and its scale is 2 * code + 1
} CodebookBlock;

INLINE CodebookBlock unpack_block(int type, const u8* block) {
  CodebookBlock out = {.indices = load_64_bytes(block + 2)};
  if (type == IQ2_XXS || type == IQ3_XXS) {
    __m512i signs_and_scale = type == IQ3_XXS ? word_per_group(block + 66) : _mm512_srli_epi64(out.indices, 32);
    out.signs = complete_octet_signs(strided_fields(signs_and_scale, 0, 7));
    out.scale_codes = strided_fields(signs_and_scale, 28, 0);
    if (type == IQ2_XXS)
      out.indices = _mm512_unpacklo_epi8(_mm512_shuffle_epi32(out.indices, (int)EVEN_LANES), _mm512_setzero_si512());
  } else if (type == IQ2_XS) {
    out.signs = complete_octet_signs(strided_fields(out.indices, 9, 16));
    out.scale_codes = bits_from(broadcast_8_bytes(block + 66), BYTE_NUMBER / 4 * 4);
  } else if (type == IQ2_S) {
    const __mmask64 odd_bytes = 0xaaaaaaaaaaaaaaaa;
    __m512i high_bits = _mm512_maskz_mov_epi8(odd_bytes, bits_from(broadcast_8_bytes(block + 66), BYTE_NUMBER / 2 * 2));
    out.indices = _mm512_cvtepu8_epi16(load_32_bytes(block + 2)) | high_bits;
    out.signs = word_per_group(block + 34);
    out.scale_codes = bits_from(broadcast_8_bytes(block + 74), BYTE_NUMBER / 4 * 4);
  } else {
    out.signs = word_per_group(block + 74);
    out.scale_codes = bits_from(_mm512_set1_epi32(u32_at(block + 106)), BYTE_NUMBER / 8 * 4);
  }
  return out;
}

// Returns level numbers, in a byte for each four weights. If `pair` is 0, the byte's nibbles are for weights 0 and 1 of
// the four, and if it is 1, for weights 2 and 3.
INLINE __m512i look_up_levels(int type, const u8* tables, __m512i indices, const u8* block, int pair) {
  if (type == IQ3_XXS) return look_up_bytes(tables + 256 * pair, indices);
  if (type == IQ3_S) {
    __mmask64 ninth_bits = u64_at(block + 66);
    const u8* table = tables + 512 * pair;
    return _mm512_mask_blend_epi8(ninth_bits, look_up_bytes(table, indices), look_up_bytes(table + 256, indices));
  }
  // Both pairs come from the same look-up, which the compiler does once.
  int entries = codebook_bytes(type) / 8;
  __m512i both_pairs =
      entries > MAX_PERMUTED_ENTRIES ? gather_u16s(tables, entries, indices) : permute_u16s(tables, entries, indices);
  return _mm512_srli_epi16(both_pairs, 2 * pair) & _mm512_set1_epi8(0x33);
}

INLINE void decode_codebook_block(int type, WeightOctet* out, const u8* block, const u8* codebook) {
  const u8* packed = codebook + codebook_bytes(type);
  __m512i signed_levels = load_64_bytes(packed);
  CodebookBlock unpacked = unpack_block(type, block);
  __m512i levels[2];
  for (int pair = 0; pair < 2; pair++)
    levels[pair] = look_up_levels(type, packed + sizeof signed_levels, unpacked.indices, block, pair);

  __m512i four_signs = strided_fields(unpacked.signs, 0, 4);
  __m512i* vectors = (__m512i*)out->q;
  for (int pair = 0; pair < 2; pair++) {
    // A sign becomes the top bit of its weight's nibble. The levels repeat, so the bits above a nibble do not matter.
    __m512i nibbles = levels[pair] | transform_bytes(four_signs, bit_move(2 * pair, 3) | bit_move(2 * pair + 1, 7));
    vectors[2 * pair] = _mm512_permutexvar_epi8(nibbles, signed_levels);
    vectors[2 * pair + 1] = _mm512_permutexvar_epi8(_mm512_srli_epi16(nibbles, 4), signed_levels);
  }
  __m512i twice_codes = _mm512_add_epi32(unpacked.scale_codes, unpacked.scale_codes) & _mm512_set1_epi32(2 * 0xf);
  _mm512_store_si512(out->scale, twice_codes | _mm512_set1_epi32(1));
  _mm256_store_ps(out->d, _mm256_set1_ps(half_at(block) * codebook_step_factor(type)));
}
