// What the steps have in common whose kernels serve both a decode window and a span of a prefill pass.
//
// Such a step has one struct. In a pass it follows a Span, has no window, and a null residual stands for the span's.
//
// Activations, declared as void*, are floats in a window and fp16 in a pass.
//
// Carried values are what one layer leaves for a row, and later layers read. They last as long as the residual does.
// All of a row's lie together, so a pointer to some is that of the first row, and the next row's are carried_bytes on.
// In a pass, the first row is the pass's and not the span's.
#pragma once
#include "base.h"

INLINE void* carried_by(const void* first, u64 row, u32 carried_bytes) { return (u8*)first + row * carried_bytes; }
