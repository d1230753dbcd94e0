// Stands in for kernels/cuda/intrinsics.cuh and for the built-ins of CUDA and HIP, so that the host compiler can build
// a kernel. With __GFX11__ or __GFX12__ defined it builds AMD's intrinsics as they are, and otherwise it imitates
// NVIDIA's.
#pragma once
#include <math.h>
#include <string.h>

#include "fibers.h"

// Blocks run one after another, so a static variable can be a block's shared memory.
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

// The emulated kernels are built with the alignment sanitizer, which catches the wide loads that would fault on a GPU.
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// Fibers never run at the same time, so only what the host shares needs to be atomic.
static inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T, class U>
static inline T atomicAdd(T* p, U value) {
  T before = *p;
  *p += value;
  return before;
}

static inline void atomicMax(u32* p, u32 value) { *p = MAX(*p, value); }

static inline u32 atomicInc(u32* p, u32 most) {
  u32 before = *p;
  *p = before >= most ? 0 : before + 1;
  return before;
}

template <class T>
static inline T atomicOr(T* p, T bits) {
  T before = *p;
  *p |= bits;
  return before;
}

// Waits for all lanes of the warp, and returns what each has given.
template <class T>
static inline const T* exchange_whole(T value) {
  using namespace emulator;
  // A warp takes turns with two tables, since a lane may give its next value before another has read this one.
  static T tables[MAX_BLOCK_THREADS / WARP_SIZE][2][WARP_SIZE];
  static u32 turns[MAX_BLOCK_THREADS];
  T* table = tables[threadIdx.x / WARP_SIZE][turns[threadIdx.x]++ % 2];
  table[threadIdx.x % WARP_SIZE] = value;
  exchange(0);
  return table;
}

#if defined(__GFX11__) || defined(__GFX12__)
#include "amd.h"
#else
#include "nvidia.h"
#endif

#undef ENTRY
#define ENTRY(name, Arguments)                                                         \
  extern "C" {                                                                         \
  _Pragma("GCC visibility push(default)") void entry(const Arguments* a) { name(*a); } \
  u32 arguments_bytes = sizeof(Arguments);                                             \
  }
