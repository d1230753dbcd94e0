// Everything that is particular to a vendor's hardware comes from one of two headers, which offer the same functions.
//
// NVIDIA's says what each function does. The other files in this folder use only these functions, the tile of tile.cuh,
// plain atomics and __syncthreads(). The tests' emulator replaces this one header, and so runs the same kernels on a
// CPU. Warp operations need all lanes of the warp.
#pragma once

#ifdef __HIP_DEVICE_COMPILE__
#include "intrinsics_amd.cuh"
#else
#include "intrinsics_nvidia.cuh"
#endif
