// The emulator's runtime (fibers.cpp), as kernels see it.
#pragma once
#include "base.h"

struct Index {
  u32 x;
  u32 y;
  u32 z;
};

// Each kernel is a library of its own, and finds these in the runtime's library, which is loaded first.
#pragma GCC visibility push(default)
extern "C" {
extern Index threadIdx;
extern Index blockIdx;
extern Index gridDim;
void __syncthreads();
}

// AMD's intrinsics have their own functions of these names.
namespace emulator {
constexpr int WARP_SIZE = 32;
constexpr int MAX_BLOCK_THREADS = 1024;
constexpr int WIDE_BYTES = 16;  // the size of an asynchronous copy

// Waits for all lanes of the warp, and returns the value that each has given. All warp operations are built on this.
const u32* exchange(u32 value);

[[noreturn]] void fail(const char* why);

// These mean what they do in kernels/cuda/intrinsics_nvidia.cuh.
u8* dynamic_shared();
void copy_async(u8* shared, const u8* global);
void wait_for_copies();
void close_batch();
void wait_for_batches_but(u32 latest);
void await_inputs();
void nap();
u64 now_ns();
}  // namespace emulator
#pragma GCC visibility pop
