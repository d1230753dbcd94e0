// Decoders of a whole octet for the codebook types that the published files use for their experts. They give what
// decode.h gives, which also describes the quant blocks. But they work out the indices, signs and scales of all eight
// groups at once, because group by group that costs more than looking up the weights.
#pragma once
#include "decode.h"
#define HAS_OCTET_DECODERS

typedef u32 U32x8 __attribute__((vector_size(32)));
typedef u16 U16x16 __attribute__((vector_size(32)));

// Puts right the 64-bit lanes after an instruction that took 64 bits from each of two vectors in turn.
INLINE U32x8 uninterleave(__m256i lanes) { return (U32x8)_mm256_permute4x64_epi64(lanes, _MM_SHUFFLE(3, 1, 2, 0)); }

INLINE U32x8 byte_per_group(const u8* source) { return (U32x8)_mm256_cvtepu8_epi32(load_8_bytes(source)); }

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

// A quant block of a codebook type, taken apart. Lane g of a vector belongs to group g.
typedef struct {
  U16x16 wide_indices[4];  // in the order of the weights; not set for a type whose indices are plain bytes
  U32x8 signs;             // a bit for each weight, set if the weight is negative
  U32x8 scale_codes[2];    // of the first and the second half; the scale is 2 * code + 1
  float d;
} CodebookBlock;

INLINE int entries_per_group(int type) { return type == IQ3_XXS || type == IQ3_S ? 8 : 4; }

INLINE void unpack_block(int type, CodebookBlock* out, const u8* block) {
  const u8* indices = block + 2;
  out->d = half_at(block) * codebook_step_factor(type);
  if (type == IQ2_XXS || type == IQ3_XXS) {
    U32x8 signs_and_scale;
    if (type == IQ3_XXS) {
      signs_and_scale = (U32x8)load_32_bytes(block + 66);
    } else {
      __m256 odd = _mm256_shuffle_ps((__m256)load_32_bytes(indices), (__m256)load_32_bytes(indices + 32), ODD_LANES);
      signs_and_scale = uninterleave((__m256i)odd);
    }
    out->signs = packed_octet_signs(signs_and_scale);
    out->scale_codes[0] = signs_and_scale >> 28;
    out->scale_codes[1] = out->scale_codes[0];
  } else if (type == IQ2_XS) {
    U16x16 first = (U16x16)load_32_bytes(indices);
    U16x16 last = (U16x16)load_32_bytes(indices + 32);
    out->wide_indices[0] = first & 0x1ff;
    out->wide_indices[1] = last & 0x1ff;
    out->signs = complete_octet_signs(uninterleave(_mm256_packus_epi16((__m256i)(first >> 9), (__m256i)(last >> 9))));
    out->scale_codes[0] = byte_per_group(block + 66) & 0xf;
    out->scale_codes[1] = byte_per_group(block + 66) >> 4;
  } else if (type == IQ2_S) {
    for (int i = 0; i < 2; i++) out->wide_indices[i] = join_indices(indices + 16 * i, block + 66 + 4 * i, 2);
    out->signs = (U32x8)load_32_bytes(block + 34);
    out->scale_codes[0] = byte_per_group(block + 74) & 0xf;
    out->scale_codes[1] = byte_per_group(block + 74) >> 4;
  } else {
    for (int i = 0; i < 4; i++) out->wide_indices[i] = join_indices(indices + 16 * i, block + 66 + 2 * i, 1);
    out->signs = (U32x8)load_32_bytes(block + 74);
    out->scale_codes[0] = u32_at(block + 106) >> (U32x8){0, 4, 8, 12, 16, 20, 24, 28} & 0xf;
    out->scale_codes[1] = out->scale_codes[0];
  }
  // This makes the compiler store the vectors. Loading their parts is cheaper than extracting them from registers.
  __asm__("" : "+m"(out->wide_indices), "+m"(out->signs));
}

INLINE u32 codebook_index(int type, const CodebookBlock* unpacked, const u8* block, int group, int entry) {
  if (type == IQ2_XXS || type == IQ3_XXS) return block[2 + 8 * group + entry];
  return ((const u16*)unpacked->wide_indices)[group * entries_per_group(type) + entry];
}

// Returns false, and does nothing, for a type that has no decoder here.
INLINE bool decode_octet(int type, WeightOctet* out, const u8* block, const u8* codebook, int groups_left) {
  if (!is_codebook_type(type)) return false;
  CodebookBlock unpacked;
  unpack_block(type, &unpacked, block);
  for (int half = 0; half < 2; half++) *(U32x8*)&out->scale[half_index(0, half)] = 2 * unpacked.scale_codes[half] + 1;
  _mm256_store_ps(out->d, _mm256_set1_ps(unpacked.d));
  UNROLL
  for (int group = 0; group < OCTET_GROUPS; group++) {
    u32 indices[8];
    for (int i = 0; i < entries_per_group(type); i++) indices[i] = codebook_index(type, &unpacked, block, group, i);
    Bytes magnitudes = entries_per_group(type) == 8 ? gather4(codebook, indices) : gather8(codebook, indices);
    *(Bytes*)out->q[group] = negate(magnitudes, unpacked.signs[group]);
  }
  return true;
}
