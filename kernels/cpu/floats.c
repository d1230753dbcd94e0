// Small operations on rows of floats, for the steps that the GPU need not match bit for bit. The loops are plain C,
// written so that the compiler can vectorise them without changing the order of a sum.
#include <stdlib.h>

// A long sum is kept in this many parts, which fill a vector and which pairwise() then adds.
enum { PARTIAL_SUMS = 8 };

INLINE void copy_floats(float* out, const float* x, u64 count) { memcpy(out, x, count * sizeof(float)); }
INLINE void clear_floats(float* out, u64 count) { memset(out, 0, count * sizeof(float)); }

INLINE void scale_floats(float* x, int count, float factor) {
  for (int i = 0; i < count; i++) x[i] *= factor;
}

INLINE float largest_of(const float* x, int count) {
  float largest = -INFINITY;
  for (int i = 0; i < count; i++) largest = MAX(largest, x[i]);
  return largest;
}

INLINE float dot_floats(const float* a, const float* b, int count) {
  float sums[PARTIAL_SUMS] = {0};
  int i = 0;
  for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS) {
    for (int part = 0; part < PARTIAL_SUMS; part++) sums[part] += a[i + part] * b[i + part];
  }
  for (; i < count; i++) sums[0] += a[i] * b[i];
  return pairwise(sums);
}

// RMSNorm: out = weight * x / rms(x). `out` may be `x`.
static void normalise(float* out, const float* x, const float* weight, int count, float eps) {
  float factor = inverse_rms(dot_floats(x, x, count), count, eps);
  for (int i = 0; i < count; i++) out[i] = x[i] * factor * weight[i];
}

static int compare_descending(const void* left, const void* right) {
  u64 a = *(const u64*)left;
  u64 b = *(const u64*)right;
  return (a < b) - (a > b);
}

// Sorts keys from exact.h's ranked(), so that the largest value comes first.
static void sort_ranked(u64* keys, int count) { qsort(keys, count, sizeof *keys, compare_descending); }
