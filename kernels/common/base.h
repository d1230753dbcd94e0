// The integer types and macros that all native code uses.
//
// The headers in this folder are compiled as C for the CPU and as CUDA for the GPU, so that each rule is written once.
// Before it includes any but this one, a target defines:
//   INLINE                         the qualifiers of a function that is always inlined;
//   CONSTANT                       the same for a function that CUDA code may also call at compile time;
//   float_bits(), bits_float()     a float's bits, and the float with these bits;
//   half_to_float()                the value of an fp16.
#pragma once

// NVRTC has no stdint.h.
typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;

// These evaluate their arguments twice, so an argument must not shuffle, wait or have any other effect.
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
