// Whole-octet decoders for the published files' narrow expert types. They give what decode.h gives, in avx512.c's
// order, and look the codebooks up in registers, from the packed form that formats.py puts after each grid.
#pragma once
#include "decode.h"
#define HAS_OCTET_DECODERS

// The GF(2) matrix that moves bit `from` of each byte to bit `to`. Matrices add up.
#define MOVE(from, to) (1ull << (from) << 8 * (7 - (to)))
#define MOVED(bytes, matrix, set) _mm512_gf2p8affine_epi64_epi8(bytes, _mm512_set1_epi64(matrix), set)

INLINE __m512i wide(const u8* p) { return _mm512_loadu_si512(p); }
INLINE __m512i eight_bytes(const u8* p) { return _mm512_broadcastq_epi64(_mm_loadl_epi64((const void*)p)); }

// Byte i of each 64-bit lane is the eight bits of that lane from first + i * step on.
INLINE __m512i fields(__m512i lanes, u8 first, u8 step) {
  return _mm512_multishift_epi64_epi8((__m512i)(LANE % 8 * step + first), lanes);
}

// Each byte's low seven bits, and the eighth that makes their number even.
INLINE __m512i with_parity(__m512i sevens) { return MOVED(sevens, 0x010204081020407full, 0); }

INLINE __m512i look_up_words(const u8* table, int entries, __m512i index) {
  __m512i found[8];
#pragma GCC unroll 8
  FOR(i, entries / 64) found[i] = _mm512_permutex2var_epi16(wide(table + 128 * i), index, wide(table + 128 * i + 64));
#pragma GCC unroll 4
  for (int bit = 64; bit < entries; bit *= 2) {
    __mmask32 odd = _mm512_test_epi16_mask(index, _mm512_set1_epi16(bit));
#pragma GCC unroll 8
    FOR(i, entries / bit / 2) found[i] = _mm512_mask_blend_epi16(odd, found[2 * i], found[2 * i + 1]);
  }
  return found[0];
}

// For a table too large for that.
INLINE __m512i gather_words(const u8* table, int entries, __m512i index) {
  index = _mm512_and_si512(index, _mm512_set1_epi16(entries - 1));
  __m512i even = _mm512_i32gather_epi32(_mm512_maskz_mov_epi16(0x55555555, index), table, 2);
  return _mm512_mask_blend_epi16(0xaaaaaaaa, even, _mm512_i32gather_epi32(_mm512_srli_epi32(index, 16), table - 2, 2));
}

// From a table of 256.
INLINE __m512i look_up_bytes(const u8* table, __m512i index) {
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(index),
                                _mm512_permutex2var_epi8(wide(table), index, wide(table + 64)),
                                _mm512_permutex2var_epi8(wide(table + 128), index, wide(table + 192)));
}

// Four blocks, or two at the end of a row.
INLINE void decode_q2_0(WeightOctet* out, const u8* b, int groups) {
  __m512i first = _mm512_maskz_loadu_epi8(groups >= 8 ? ~0ull : (1ull << 9 * groups) - 1, b);
  __m512i last = groups >= 8 ? eight_bytes(b + 64) : _mm512_setzero_si512();
  __m512i codes = _mm512_permutex2var_epi8(first, (__m512i)(LANE + LANE / 16 * 2 + 2), last);
  __m512i steps = _mm512_permutexvar_epi8((__m512i)(LANE / 4 * 18 + LANE % 2), first);
  FOR(k, 4)((__m512i*)out->q)[k] =
      _mm512_add_epi8(MOVED(codes, MOVE(2 * k, 0) | MOVE(2 * k + 1, 1), 0), _mm512_set1_epi8(127));
  _mm512_store_si512(out->scale, _mm512_set1_epi32(1));
  _mm256_store_ps(out->d, _mm256_cvtph_ps(_mm512_castsi512_si128(steps)));
}

// Returns 0 for a type that has no decoder here.
INLINE int decode_octet(int type, WeightOctet* out, const u8* b, const u8* book, int groups) {
  if (type == Q2_0) return decode_q2_0(out, b, groups), 1;
  if (type != IQ2_XXS && type != IQ2_XS && type != IQ2_S && type != IQ3_XXS && type != IQ3_S) return 0;
  const u8 *levels = book + codebook_bytes(type), *table = levels + 64;
  // A 64-bit lane is a group. It has its 32 signs in its low half, and the low nibble of each half is a scale.
  __m512i signs, scales, index = wide(b + 2), pairs[2];
  if (type == IQ2_XXS || type == IQ3_XXS) {
    __m512i extra = type == IQ3_XXS ? _mm512_cvtepu32_epi64(load(b + 66)) : _mm512_srli_epi64(index, 32);
    signs = with_parity(fields(extra, 0, 7)), scales = fields(extra, 28, 0);
    if (type == IQ2_XXS) index = _mm512_unpacklo_epi8(_mm512_shuffle_epi32(index, 0x88), _mm512_setzero_si512());
  } else {
    const u8* nibbles = b + (type == IQ2_XS ? 66 : type == IQ2_S ? 74 : 106);
    scales = type == IQ3_S ? _mm512_multishift_epi64_epi8((__m512i)(LANE / 8 * 4), _mm512_set1_epi32(u32_at(nibbles)))
                           : _mm512_multishift_epi64_epi8((__m512i)(LANE / 4 * 4), eight_bytes(nibbles));
    signs =
        type == IQ2_XS ? with_parity(fields(index, 9, 16)) : _mm512_cvtepu32_epi64(load(b + (type == IQ2_S ? 34 : 74)));
    if (type == IQ2_S) {
      __m512i high =
          _mm512_maskz_multishift_epi64_epi8(0xaaaaaaaaaaaaaaaa, (__m512i)(LANE / 2 * 2), eight_bytes(b + 66));
      index = _mm512_or_si512(_mm512_cvtepu8_epi16(load(b + 2)), high);
    }
  }
  if (type == IQ3_XXS) {
    FOR(p, 2) pairs[p] = look_up_bytes(table + 256 * p, index);
  } else if (type == IQ3_S) {
    __mmask64 high = u32_at(b + 66) | (u64)u32_at(b + 70) << 32;
    FOR(p, 2)
    pairs[p] = _mm512_mask_blend_epi8(high, look_up_bytes(table + 512 * p, index),
                                      look_up_bytes(table + 512 * p + 256, index));
  } else {
    int entries = codebook_bytes(type) / 8;
    __m512i codes = entries > 512 ? gather_words(table, entries, index) : look_up_words(table, entries, index);
    FOR(p, 2) pairs[p] = _mm512_and_si512(_mm512_srli_epi16(codes, 2 * p), _mm512_set1_epi8(0x33));
  }
  signs = fields(signs, 0, 4);
  FOR(p, 2) {
    __m512i nibbles = _mm512_or_si512(pairs[p], MOVED(signs, MOVE(2 * p, 3) | MOVE(2 * p + 1, 7), 0));
    FOR(i, 2)((__m512i*)out->q)[2 * p + i] = _mm512_permutexvar_epi8(_mm512_srli_epi16(nibbles, 4 * i), wide(levels));
  }
  scales = _mm512_and_si512(_mm512_add_epi32(scales, scales), _mm512_set1_epi32(30));
  _mm512_store_si512(out->scale, _mm512_or_si512(scales, _mm512_set1_epi32(1)));
  _mm256_store_ps(out->d, _mm256_set1_ps(half_at(b) * (type == IQ3_S ? 1.f : type == IQ3_XXS ? 0.25f : 0.125f)));
  return 1;
}
