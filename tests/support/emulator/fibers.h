// The emulator's runtime, as kernels see it.
#pragma once
#include "base.h"

struct Index {
  u32 x, y, z;
};

#pragma GCC visibility push(default)
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
const u32* exchange(u32 value);  // waits for the warp, and returns each lane's value
u8* dynamic_shared();
void copy_async(u8* shared, const u8* global);
void wait_for_copies();
void await_inputs();
u64 now_ns();
}
#pragma GCC visibility pop
