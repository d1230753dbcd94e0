// Dot products of weight rows with a window's rows, both held in shared memory.
//
// GGUF blocks are mostly 2-byte aligned, which global loads handle badly. So weights are first copied as they are,
// 16 bytes at a time. That needs no inputs, and overlaps the kernel before.
#pragma once
#include "bytes.cuh"
#include "decode.h"

// Room for `bytes` staged bytes: the copy keeps its alignment, and decoders read a word past the end.
CONSTANT int staged_bytes(int bytes) { return ROUND_UP(bytes + 15 + 4, 16); }

INLINE const u8* staged(const u8* shared, const u8* global) { return shared + ((u32)(u64)global & 15); }

template <int WORKERS>
INLINE void stage(u8* shared, const u8* global, int bytes, int worker) {
  int skew = (u32)(u64)global & 15;
  for (int at = 16 * worker; at < skew + bytes; at += 16 * WORKERS) copy_async(shared + at, global - skew + at);
}

INLINE float4 quad_at(const float* p) { return *(const float4*)p; }

INLINE float4 gated_quad(const float* gate, const float* up) {
  float4 g = quad_at(gate), u = quad_at(up);
  return {silu(g.x) * u.x, silu(g.y) * u.y, silu(g.z) * u.z, silu(g.w) * u.w};
}

template <int TYPE>
INLINE float4 float_weights(const u8* row, int quad) {
  if (TYPE == F32) return ((const float4*)row)[quad];
  uint2 v = ((const uint2*)row)[quad];
  if (TYPE == F16) return {half_to_float(v.x), half_to_float(v.x >> 16), half_to_float(v.y), half_to_float(v.y >> 16)};
  return {bits_float(v.x << 16), bits_float(v.x & 0xffff0000), bits_float(v.y << 16), bits_float(v.y & 0xffff0000)};
}

// COUNT input rows in the form that weights of this TYPE take. fill(input) is called by the whole block, with
// input(row, column) giving four floats. dot() is called by LANES lanes per weight row; with 8 it follows exact.h.
template <int TYPE, int COLUMNS, int COUNT, bool FLOAT = is_float(TYPE)>
struct Inputs;

template <int TYPE, int COLUMNS, int COUNT>
struct Inputs<TYPE, COLUMNS, COUNT, true> {
  static constexpr int QUADS = COLUMNS / 4;
  float4 x[COUNT][QUADS];

  template <class Input>
  __device__ __forceinline__ void fill(Input input) {
    UNROLLED(pass, CEIL_DIV(QUADS, THREADS)) {
      int quad = MIN(pass * THREADS + (int)threadIdx.x, QUADS - 1);
      UNROLLED(t, COUNT) {
        float4 v = input(t, 4 * quad);
        if (pass * THREADS + threadIdx.x < QUADS) x[t][quad] = v;
      }
    }
  }

  template <int LANES>
  __device__ __forceinline__ void dot(float* out, const u8* row, int, const u8*) const {
    float4 sum[COUNT] = {};
#pragma unroll 5
    for (int quad = threadIdx.x % LANES; quad < QUADS; quad += LANES) {
      float4 w = float_weights<TYPE>(row, quad);
      UNROLLED(t, COUNT) {
        float4 v = x[t][quad], s = sum[t];
        sum[t] = {fmaf(w.x, v.x, s.x), fmaf(w.y, v.y, s.y), fmaf(w.z, v.z, s.z), fmaf(w.w, v.w, s.w)};
      }
    }
    UNROLLED(t, COUNT) out[t] = lane_sum<LANES>((sum[t].x + sum[t].y) + (sum[t].z + sum[t].w));
  }
};

template <int TYPE, int COLUMNS, int COUNT>
struct Inputs<TYPE, COLUMNS, COUNT, false> {
  static constexpr int QUADS = COLUMNS / 4, GROUPS = COLUMNS / 32, PER_BLOCK = block_weights(TYPE) / 32;
  uint4 q[COUNT][2][GROUPS];  // the halves lie apart, so that neighbouring lanes use neighbouring banks
  struct alignas(8) Step {
    float d;
    short sum[2];
  } step[COUNT][GROUPS];

  template <class Input>
  __device__ __forceinline__ void fill(Input input) {
    constexpr int PASSES = CEIL_DIV(QUADS, THREADS), BATCH = MIN(PASSES, 12 / COUNT);
    for (int first = 0; first < PASSES; first += BATCH) {
      float4 v[BATCH][COUNT];
      UNROLLED(i, BATCH) UNROLLED(t, COUNT) {
        v[i][t] = input(t, 4 * MIN((first + i) * THREADS + (int)threadIdx.x, QUADS - 1));
      }
      UNROLLED(i, BATCH) {
        int quad = (first + i) * THREADS + threadIdx.x;
        if (quad - LANE < QUADS) UNROLLED(t, COUNT) put(t, quad, v[i][t]);
      }
    }
  }

  __device__ __forceinline__ void put(int t, u32 quad, float4 v) {
    u32 largest = MAX(MAX(magnitude(v.x), magnitude(v.y)), MAX(magnitude(v.z), magnitude(v.w)));
    UNROLLED(bit, 3) {
      u32 other = shuffle_xor(largest, 1 << bit);
      largest = MAX(largest, other);
    }
    float gain = quantiser_gain(largest);
    u32 word = quantise(v.x, gain) | quantise(v.y, gain) << 8 | quantise(v.z, gain) << 16 | quantise(v.w, gain) << 24;
    i32 sum = dot4(word, 0x01010101, 0);
    UNROLLED(bit, 2) sum += shuffle_xor(sum, 1 << bit);
    if (quad >= QUADS) return;
    ((u32*)&q[t][quad / 4 % 2][quad / 8])[quad % 4] = word;
    if (quad % 4 == 0) step[t][quad / 8].sum[quad / 4 % 2] = sum;
    if (quad % 8 == 0) step[t][quad / 8].d = quantiser_step(largest);
  }

  // `skipped` groups of the first block come before the first column.
  template <int LANES>
  __device__ __forceinline__ void dot(float* out, const u8* row, int skipped, const u8* book) const {
    u32 lane = threadIdx.x % LANES, j = (lane + skipped) % PER_BLOCK;
    const u8* block = row + (lane + skipped) / PER_BLOCK * block_bytes(TYPE);
    float sum[COUNT] = {};
#pragma unroll 2
    for (u32 g = lane; g < GROUPS; g += LANES, block += LANES / PER_BLOCK * block_bytes(TYPE)) {
      Group w = decode(TYPE, block, j, book);
      UNROLLED(t, COUNT) {
        Step x = step[t][g];
        i32 total = 0;
        UNROLLED(h, 2) {
          uint4 v = q[t][h][g];
          const u32* k = w.q.word + 4 * h;
          total += w.scale[h] * dot4(k[3], v.w, dot4(k[2], v.z, dot4(k[1], v.y, dot4(k[0], v.x, -w.bias * x.sum[h]))));
        }
        sum[t] = fmaf(w.d * x.d, total, sum[t]);
        if (has_minima(TYPE)) sum[t] = fmaf(w.dmin * x.d, w.min[0] * x.sum[0] + w.min[1] * x.sum[1], sum[t]);
      }
    }
    UNROLLED(t, COUNT) out[t] = lane_sum<LANES>(sum[t]);
  }
};
