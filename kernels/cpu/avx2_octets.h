// Whole-block decoders for the published files' expert types. They give what decode.h gives, but work out the
// indices, signs and scales of all eight groups at once, which there costs more than the weights themselves.
#pragma once
#include "decode.h"
#define HAS_OCTET_DECODERS

typedef u32 Words __attribute__((vector_size(32)));
typedef u16 Halves __attribute__((vector_size(32)));

INLINE Words widened(const u8* p) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void*)p)); }

// Bits of a block's 32 or 64 indices that are stored apart: index i gets the field at bit i * width, from bit 8 on.
INLINE Halves high_bits(const u8* p, int width) {
  Halves source = width == 1 ? (Halves)_mm256_set1_epi16(u16_at(p))
                             : (Halves)_mm256_set_m128i(_mm_set1_epi16(u16_at(p + 2)), _mm_set1_epi16(u16_at(p)));
  Halves to_top =
      width == 1
          ? (Halves){1 << 15, 1 << 14, 1 << 13, 1 << 12, 1 << 11, 1 << 10, 1 << 9, 1 << 8, 128, 64, 32, 16, 8, 4, 2, 1}
          : (Halves){1 << 14, 1 << 12, 1 << 10, 1 << 8, 64, 16, 4, 1, 1 << 14, 1 << 12, 1 << 10, 1 << 8, 64, 16, 4, 1};
  return (source * to_top) >> (16 - width) << 8;
}

// Each byte's seven signs, and the eighth that makes their number even.
INLINE Words with_parity(Words sevens) {
  Words parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  return sevens | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

INLINE Words unpacked_signs(Words packed) {
  Words pairs = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
  return with_parity((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

// Returns 0 for a type that has no decoder here.
INLINE int decode_octet(int type, WeightOctet* out, const u8* b, const u8* book, int groups) {
  _Alignas(32) u16 index[64];
  _Alignas(32) u32 signs[8];
  Words low, high;
  const u8 *bytes = b + 2, *sign_bytes = (const u8*)signs;
  int step = 8;  // from one group's index bytes to the next
  if (type == IQ2_XXS || type == IQ3_XXS) {
    __m256 odd = _mm256_shuffle_ps((__m256)load(b + 2), (__m256)load(b + 34), 0xdd);
    Words extra = (Words)(type == IQ3_XXS ? load(b + 66) : _mm256_permute4x64_epi64((Bytes)odd, 0xd8));
    *(Words*)signs = unpacked_signs(extra), low = high = extra >> 28;
  } else if (type == IQ2_XS) {
    Halves codes[2] = {(Halves)load(b + 2), (Halves)load(b + 34)};
    FOR(i, 2)((Halves*)index)[i] = codes[i] & 511;
    *(Words*)signs = with_parity(
        (Words)_mm256_permute4x64_epi64(_mm256_packus_epi16((Bytes)(codes[0] >> 9), (Bytes)(codes[1] >> 9)), 0xd8));
    low = widened(b + 66) & 15, high = widened(b + 66) >> 4, bytes = 0, step = 4;
  } else if (type == IQ2_S || type == IQ3_S) {
    int width = type == IQ2_S ? 2 : 1;
    FOR(i, 4 / width) {
      Halves own = (Halves)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void*)(b + 2 + 16 * i)));
      ((Halves*)index)[i] = own | high_bits(b + 66 + 2 * width * i, width);
    }
    low = type == IQ2_S ? widened(b + 74) & 15 : u32_at(b + 106) >> (Words){0, 4, 8, 12, 16, 20, 24, 28} & 15;
    high = type == IQ2_S ? widened(b + 74) >> 4 : low;
    sign_bytes = b + (type == IQ2_S ? 34 : 74), bytes = 0, step = 8 / width;
  } else {
    return 0;
  }
  ((Words*)out->scale)[0] = 2 * low + 1, ((Words*)out->scale)[1] = 2 * high + 1;
  _mm256_store_ps(out->d, _mm256_set1_ps(half_at(b) * (type == IQ3_S ? 1.f : type == IQ3_XXS ? 0.25f : 0.125f)));
  __asm__("" : "+m"(index), "+m"(signs));  // loads are cheaper than taking the vectors apart
  int entries = type == IQ3_XXS || type == IQ3_S ? 8 : 4;
#pragma GCC unroll 8
  FOR(g, 8) {
    u32 own[8];
    FOR(i, entries) own[i] = bytes ? bytes[step * g + i] : index[step * g + i];
    ((Bytes*)out->q)[g] = negate(entries == 8 ? gather4(book, own) : gather8(book, own), u32_at(sign_bytes + 4 * g));
  }
  return 1;
}
