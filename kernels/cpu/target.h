// What the headers in kernels/common need from a CPU build (base.h lists it), and the macros of the CPU library.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "base.h"

// Inlining is forced, because it is how this library specialises: a function that is called with a constant weight
// type or row count keeps only the code for that type or count.
#define INLINE static inline __attribute__((always_inline))
#define CONSTANT INLINE

// Marks a function that Python calls through ctypes. Every other symbol is hidden.
#define EXPORT __attribute__((visibility("default")))

// Unrolls the loop that follows, so that arrays indexed by its counter can stay in registers.
#define UNROLL _Pragma("GCC unroll 8")

// Each C library rounds these its own way, and one bit is enough to change a reply a few tokens later. Computed as
// doubles and rounded once more, they have the same bits on Linux and Windows for all but about one value in 2^29.
#define cosf(x) ((float)cos(x))
#define sinf(x) ((float)sin(x))
#define logf(x) ((float)log(x))
#define log1pf(x) ((float)log1p(x))

enum { CACHE_LINE_BYTES = 64 };

// Starts loading a cache line. A prefetch never faults, so the address may lie past the end of a buffer.
INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// The fields of a quant block have no alignment, so they are read with memcpy, which compiles to one load.
INLINE u32 u16_at(const u8* address) {
  u16 value;
  memcpy(&value, address, sizeof value);
  return value;
}

INLINE u32 u32_at(const void* address) {
  u32 value;
  memcpy(&value, address, sizeof value);
  return value;
}

INLINE u64 u64_at(const void* address) {
  u64 value;
  memcpy(&value, address, sizeof value);
  return value;
}

INLINE u32 float_bits(float x) { return u32_at(&x); }

INLINE float bits_float(u32 bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}
