// What every kernel starts from: a thread's place in its block, loops over a block's work, and the common headers.
//
// How a kernel is built. NVRTC compiles one kernel at a time, for one model's shapes. Before the .cu file it defines
//   BUILD_<NAME>, which selects that kernel among those of the file;
//   each i32 field of the step's struct (steps.h, prompt.h), in upper case: WIDTH, STREAMS, HEAD_SIZE and so on;
//   THREADS, SHARED_BYTES, REGISTERS, and the other constants that kernels/ops chooses for the launch.
// So an upper-case name that no header declares comes from the launcher. The step's struct is always called `a`.
//
// Contraction is off: a multiplication and an addition are fused only where the source says fmaf. The order of float
// operations is part of a kernel's contract, since a seeded reply must not change.
#pragma once
#include <intrinsics.cuh>  // in angle brackets, so that the emulator's header can stand in

#include "formulas.h"

static_assert(THREADS % WARP_SIZE == 0, "warp operations need whole warps");

// LANE and WARP are unsigned, as threadIdx is.
#define LANE (threadIdx.x % WARP_SIZE)
#define WARP (threadIdx.x / WARP_SIZE)
constexpr int WARPS = THREADS / WARP_SIZE;

// Three loops of i over [0, count): shared among the block's threads, shared among the warp's lanes, and unrolled in
// one thread. An array stays in registers only if every loop that indexes it is unrolled.
#define FOR_THREADS(i, count) for (int i = threadIdx.x; i < (count); i += THREADS)
#define FOR_LANES(i, count) for (int i = LANE; i < (count); i += WARP_SIZE)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Vectors of values are named by their length.
constexpr int QUAD = 4;          // floats in one wide load
constexpr int OCTET = 8;         // fp16 values in one wide load
constexpr int QUANT_GROUP = 32;  // quantised values that are decoded together, and share a step
constexpr int QUANT_GROUP_QUADS = QUANT_GROUP / QUAD;

constexpr int WORD_BITS = 32;
constexpr int CACHE_LINE_FLOATS = CACHE_LINE_BYTES / sizeof(float);

// This stands in for minus infinity in a running maximum. It is finite, so that its difference from itself is 0.
constexpr float LOWEST_FLOAT = -3e38f;

INLINE float quick_sigmoid(float x) { return quick_divide(1.f, 1.f + quick_exp(-x)); }
INLINE float quick_silu(float x) { return x * quick_sigmoid(x); }
