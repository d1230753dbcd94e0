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

// The whole block calls visit(quad, values) on one row of a matrix, which may lie in RAM and so is read only once.
template <int TYPE, int COLUMNS, class Visit>
INLINE void each_quad(const Matrix& matrix, int row, Visit visit) {
  __shared__ __align__(16) u8 copy[staged_bytes(COLUMNS / block_weights(TYPE) * block_bytes(TYPE))];
  const u8 *source = matrix.data + (u64)row * matrix.row_bytes, *data = staged(copy, source);
  stage<THREADS>(copy, source, matrix.row_bytes, threadIdx.x);
  wait_for_copies();
  __syncthreads();
  if constexpr (is_float(TYPE)) {
    FOR_THREADS(quad, COLUMNS / 4) visit(quad, float_weights<TYPE>(data, quad));
  } else {
    constexpr int PER_BLOCK = block_weights(TYPE) / 32;
    FOR_THREADS(g, COLUMNS / 32) {
      Group w = decode(TYPE, data + g / PER_BLOCK * block_bytes(TYPE), g % PER_BLOCK, matrix.codebook);
      UNROLLED(i, 8) {
        float v[4], step = w.d * w.scale[i / 4], base = w.dmin * w.min[i / 4];
        UNROLLED(k, 4) v[k] = step * ((i8)(w.q.word[i] >> 8 * k) - w.bias) + base;
        visit(8 * g + i, {v[0], v[1], v[2], v[3]});
      }
    }
  }
}

struct alignas(8) Step {
  float d;
  short sum[2];  // of each half's codes
};

// A quantised row of inputs.
template <int COLUMNS>
struct Packed {
  uint4 q[2][CEIL_DIV(COLUMNS, 32)];  // the halves lie apart, so that neighbouring lanes use neighbouring banks
  Step step[CEIL_DIV(COLUMNS, 32)];

  // Called by whole warps, with neighbouring quads in neighbouring lanes.
  __device__ __forceinline__ void put(u32 quad, float4 v, bool is_real) {
    u32 largest = MAX(MAX(magnitude(v.x), magnitude(v.y)), MAX(magnitude(v.z), magnitude(v.w)));
    UNROLLED(bit, 3) {
      u32 other = shuffle_xor(largest, 1 << bit);
      largest = MAX(largest, other);
    }
    float gain = quantiser_gain(largest);
    u32 word = quantise(v.x, gain) | quantise(v.y, gain) << 8 | quantise(v.z, gain) << 16 | quantise(v.w, gain) << 24;
    i32 sum = dot4(word, 0x01010101, 0);
    UNROLLED(bit, 2) sum += shuffle_xor(sum, 1 << bit);
    if (!is_real) return;
    ((u32*)&q[quad / 4 % 2][quad / 8])[quad % 4] = word;
    if (quad % 4 == 0) step[quad / 8].sum[quad / 4 % 2] = sum;
    if (quad % 8 == 0) step[quad / 8].d = quantiser_step(largest);
  }
};

// For a kernel whose result is the input of a product: as floats, and quantised too if that product wants it so.
template <int COLUMNS>
INLINE void put_output(float* out, u8* packed, int row, int quad, float4 v, bool is_real) {
  if (is_real) ((float4*)out)[row * (COLUMNS / 4) + quad] = v;
  if (packed) ((Packed<COLUMNS>*)packed)[row].put(quad, v, is_real);
}

// COUNT input rows in the form that weights of this TYPE take. fill(input) is called by the whole block, with
// input(row, column) giving four floats. dot() gives one of LANES partial sums, for each of PLANES weight
// rows and each input row. With 8 lanes, added pairwise, that is the order of exact.h.
template <int TYPE, int COLUMNS, int COUNT, bool FLOAT = is_float(TYPE)>
struct Inputs;

template <int TYPE, int COLUMNS, int COUNT>
struct Inputs<TYPE, COLUMNS, COUNT, true> {
  static constexpr int QUADS = COLUMNS / 4;
  float4 x[COUNT][QUADS];

  template <class Input>
  __device__ __forceinline__ void fill(Input input) {
    constexpr int PASSES = CEIL_DIV(COUNT * QUADS, THREADS);
    float4 v[PASSES];
    UNROLLED(i, PASSES)
    if (u32 at = i * THREADS + threadIdx.x; at < COUNT * QUADS) v[i] = input(at / QUADS, at % QUADS * 4);
    UNROLLED(i, PASSES) if (u32 at = i * THREADS + threadIdx.x; at < COUNT * QUADS) x[at / QUADS][at % QUADS] = v[i];
  }

  template <int LANES, int PLANES>
  __device__ __forceinline__ void dot(float (*out)[COUNT], const u8* const* rows, u32 lane, int, const u8*) const {
    float4 sum[PLANES][COUNT] = {};
#pragma unroll 5
    for (int quad = lane; quad < QUADS; quad += LANES) {
      float4 w[PLANES];
      UNROLLED(p, PLANES) w[p] = float_weights<TYPE>(rows[p], quad);
      UNROLLED(t, COUNT) {
        float4 v = x[t][quad];
        UNROLLED(p, PLANES) {
          float4& s = sum[p][t];
          s = {fmaf(w[p].x, v.x, s.x), fmaf(w[p].y, v.y, s.y), fmaf(w[p].z, v.z, s.z), fmaf(w[p].w, v.w, s.w)};
        }
      }
    }
    UNROLLED(p, PLANES) UNROLLED(t, COUNT) out[p][t] = (sum[p][t].x + sum[p][t].y) + (sum[p][t].z + sum[p][t].w);
  }
};

template <int TYPE, int COLUMNS, int COUNT>
struct Inputs<TYPE, COLUMNS, COUNT, false> {
  static constexpr int QUADS = COLUMNS / 4, GROUPS = COLUMNS / 32, PER_BLOCK = block_weights(TYPE) / 32;
  Packed<COLUMNS> packed[COUNT];

  template <class Input>
  __device__ __forceinline__ void fill(Input input) {
    constexpr int PASSES = CEIL_DIV(COUNT * QUADS, THREADS), BATCH = MIN(PASSES, 6);
    for (int first = 0; first < PASSES; first += BATCH) {
      float4 v[BATCH] = {};
      UNROLLED(i, BATCH)
      if (u32 at = (first + i) * THREADS + threadIdx.x; at < COUNT * QUADS) v[i] = input(at / QUADS, at % QUADS * 4);
      UNROLLED(i, BATCH)
      if (u32 at = (first + i) * THREADS + threadIdx.x; at - LANE < COUNT * QUADS)
        packed[MIN(at / QUADS, COUNT - 1)].put(at % QUADS, v[i], at < COUNT * QUADS);
    }
  }

  // `skipped` groups of the first block come before the first column.
  template <int LANES, int PLANES>
  __device__ __forceinline__ void dot(float (*out)[COUNT], const u8* const* rows, u32 lane, int skipped,
                                      const u8* book) const {
    u32 j = (lane + skipped) % PER_BLOCK, at = (lane + skipped) / PER_BLOCK * block_bytes(TYPE);
    UNROLLED(p, PLANES) UNROLLED(t, COUNT) out[p][t] = 0;
#pragma unroll 2
    for (u32 i = 0; i < CEIL_DIV(GROUPS, LANES); i++, at += LANES / PER_BLOCK * block_bytes(TYPE)) {
      u32 g = i * LANES + lane;
      if (GROUPS % LANES && g >= GROUPS) break;
      Group w[PLANES];
      UNROLLED(p, PLANES) w[p] = decode(TYPE, rows[p] + at, j, book);
      UNROLLED(t, COUNT) {
        Step x = packed[t].step[g];
        uint4 v[2] = {packed[t].q[0][g], packed[t].q[1][g]};
        UNROLLED(p, PLANES) {
          i32 total = 0;
          UNROLLED(h, 2) {
            const u32* k = w[p].q.word + 4 * h;
            i32 sum = dot4(k[1], v[h].y, dot4(k[0], v[h].x, -w[p].bias * x.sum[h]));
            total += w[p].scale[h] * dot4(k[3], v[h].w, dot4(k[2], v[h].z, sum));
          }
          out[p][t] = fmaf(w[p].d * x.d, total, out[p][t]);
          if (has_minima(TYPE))
            out[p][t] = fmaf(w[p].dmin * x.d, w[p].min[0] * x.sum[0] + w[p].min[1] * x.sum[1], out[p][t]);
        }
      }
    }
  }
};
