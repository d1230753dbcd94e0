// The vector operations that the AVX2 and AVX-512 libraries share. portable.c says in plain C what each does.
#include <immintrin.h>

#include "target.h"

INLINE float half_to_float(u16 half) { return _cvtsh_ss(half); }
INLINE u16 float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE void halves_to_floats(float* out, const u8* halves, int count) {
  int i = 0;
  for (; i + 8 <= count; i += 8)
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const void*)(halves + 2 * i))));
  for (; i < count; i++) out[i] = half_to_float(u16_at(halves + 2 * i));
}

INLINE float pairwise_lanes(__m256 s) {
  s = _mm256_add_ps(s, _mm256_permute_ps(s, 0xb1)), s = _mm256_add_ps(s, _mm256_permute_ps(s, 0x4e));
  return _mm_cvtss_f32(_mm_add_ss(_mm256_castps256_ps128(s), _mm256_extractf128_ps(s, 1)));
}

typedef __m256i Bytes;

INLINE Bytes load(const void* p) { return _mm256_loadu_si256(p); }
INLINE Bytes masked(Bytes bytes, int mask) { return _mm256_and_si256(bytes, _mm256_set1_epi8(mask)); }

INLINE Bytes load_fields(const u8* p, int align, u32 shift, u32 mask) {
  return mask == 255 ? load(p) : masked(_mm256_srli_epi16(load(p), shift), mask);
}

INLINE Bytes load_nibbles(const u8* p, int align) {
  Bytes twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void*)p));
  return masked(_mm256_srlv_epi64(twice, _mm256_set_epi64x(4, 4, 0, 0)), 15);
}

INLINE Bytes lookup_nibbles(const u8* p, int align, u64 low, u64 high) {
  return _mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), load_nibbles(p, align));
}

INLINE Bytes load_crumbs(const u8* p) {
  Bytes spread = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void*)p));
  spread = _mm256_or_si256(spread, _mm256_slli_epi32(spread, 12));
  return masked(_mm256_or_si256(spread, _mm256_slli_epi32(spread, 6)), 3);
}

INLINE Bytes join(Bytes low, Bytes high, int shift) { return _mm256_or_si256(low, _mm256_slli_epi16(high, shift)); }

// Broadcast loads and blends: gather instructions are slow on many CPUs, and inserts compete for one port.
INLINE Bytes gather8(const u8* book, const u32* index) {
#define ENTRY(i) _mm256_castpd_si256(_mm256_broadcast_sd((const double*)book + index[i]))
  return _mm256_blend_epi32(_mm256_blend_epi32(ENTRY(0), ENTRY(1), 0x0c), _mm256_blend_epi32(ENTRY(2), ENTRY(3), 0xc0),
                            0xf0);
#undef ENTRY
}

INLINE Bytes gather4(const u8* book, const u32* index) {
#define ENTRY(i) _mm256_castps_si256(_mm256_broadcast_ss((const float*)book + index[i]))
#define PAIR(i) _mm256_blend_epi32(ENTRY(i), ENTRY(i + 1), 0xaa)
  return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0x0c), _mm256_blend_epi32(PAIR(4), PAIR(6), 0xc0),
                            0xf0);
#undef PAIR
#undef ENTRY
}
