// Arithmetic on quads. A quad is four neighbouring floats, which a thread loads or stores with one instruction.
#pragma once
#include "kernel.cuh"

// `p` must be aligned to a quad.
INLINE float4 quad_at(const float* p) { return *(const float4*)p; }

// Returns one value of a quad. It selects rather than indexes, which would move the quad out of its registers.
INLINE float element_of(float4 quad, int index) {
  if (index == 0) {
    return quad.x;
  }
  if (index == 1) {
    return quad.y;
  }
  return index == 2 ? quad.z : quad.w;
}

// These work on each of the four values by itself.
INLINE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

INLINE float4 multiply_add(float4 a, float4 b, float4 sum) {
  return {fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z), fmaf(a.w, b.w, sum.w)};
}

INLINE float4 multiply_add(float a, float4 b, float4 sum) { return multiply_add(float4{a, a, a, a}, b, sum); }

// Replaces each of COUNT quads by a weighted sum of all. matrix[COUNT * s + d] is the weight of quad s in quad d.
template <int COUNT>
INLINE void mix_quads(float4* quads, const float* matrix) {
  float4 mixed[COUNT] = {};
  UNROLLED (source, COUNT) {
    UNROLLED (destination, COUNT) {
      mixed[destination] = multiply_add(matrix[COUNT * source + destination], quads[source], mixed[destination]);
    }
  }
  UNROLLED (i, COUNT) {
    quads[i] = mixed[i];
  }
}

INLINE float4 quick_sigmoid(float4 v) {
  return {quick_sigmoid(v.x), quick_sigmoid(v.y), quick_sigmoid(v.z), quick_sigmoid(v.w)};
}

INLINE float4 quick_silu(float4 v) { return {quick_silu(v.x), quick_silu(v.y), quick_silu(v.z), quick_silu(v.w)}; }

// Returns silu(gate) * up, in the arithmetic that the CPU matches bit for bit (exact.h).
INLINE float4 gated_quad(const float* gate, const float* up) {
  float4 g = quad_at(gate);
  float4 u = quad_at(up);
  return {silu(g.x) * u.x, silu(g.y) * u.y, silu(g.z) * u.z, silu(g.w) * u.w};
}

// Does the same within a limit.
INLINE float4 clamped_quad(const float* gate, const float* up, float limit) {
  float4 g = quad_at(gate);
  float4 u = quad_at(up);
  return {clamped_swiglu(g.x, u.x, limit), clamped_swiglu(g.y, u.y, limit), clamped_swiglu(g.z, u.z, limit),
          clamped_swiglu(g.w, u.w, limit)};
}

INLINE float pairwise_sum(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// The two dot products round differently, so neither may replace the other.
INLINE float pairwise_dot(float4 a, float4 b) { return fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w); }

INLINE float chained_dot(float4 a, float4 b, float sum) {
  sum = fmaf(a.x, b.x, sum);
  sum = fmaf(a.y, b.y, sum);
  sum = fmaf(a.z, b.z, sum);
  return fmaf(a.w, b.w, sum);
}
