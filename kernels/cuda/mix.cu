// Mix (steps.h), in two kernels. Both are bound by latency: each reads about 6 MB.
//
// mix_down multiplies one stream per blockIdx.z. The RMS factor is linear, so it is applied afterwards, by mix_up.
// partial is [row][stream][RANK of down, STREAMS of inject, the RMS factor], padded to whole quads.
#include "matvec.cuh"

constexpr int FACTOR = RANK + STREAMS, PARTIAL = ROUND_UP(FACTOR + 1, 4);

#ifdef BUILD_MIX_DOWN
template <int TYPE, int LANES>
INLINE void part(const Mix& a, const Matrix& matrix, int offset, int block, int blocks) {
  int stream = blockIdx.z;
  auto input = [&](int row, int column) {
    float4 r = quad_at(a.residual + (row * STREAMS + stream) * WIDTH + column);
    float4 n = quad_at(a.norm + stream * WIDTH + column);
    return float4{r.x * n.x, r.y * n.y, r.z * n.z, r.w * n.w};
  };
  auto output = [&](int row, int item, const float* results) {
    a.partial[(row * STREAMS + stream) * PARTIAL + offset + item] = results[0];
  };
  matvec<TYPE, WIDTH, LANES, 1>(matrix, matrix.rows, stream * WIDTH, a.window->rows, block, blocks, input, output);
}

KERNEL void mix_down(const Mix& a) {
#define PART(i, type, lanes, first, blocks) \
  if (blockIdx.x - first < blocks)          \
    return part<type, lanes>(a, i ? a.inject : a.down, i * RANK, blockIdx.x - first, blocks);
  PARTS

  // The block after the parts finds the RMS factors, a warp to a row.
  int rows = MIN(a.window->rows, (int)(blockIdx.y + 1) * ROWS);
  await_inputs();
  for (int row = blockIdx.y * ROWS + WARP; row < rows; row += WARPS) {
    float squares = 0;
    UNROLLED(i, CEIL_DIV(WIDTH, 128)) {
      int column = 128 * i + 4 * LANE;
      float4 r = column < WIDTH ? quad_at(a.residual + (row * STREAMS + blockIdx.z) * WIDTH + column) : float4{};
      squares += fmaf(r.x, r.x, r.y * r.y) + fmaf(r.z, r.z, r.w * r.w);
    }
    squares = lane_sum(squares);
    if (LANE == 0) a.partial[(row * STREAMS + blockIdx.z) * PARTIAL + FACTOR] = inverse_rms(squares, WIDTH, a.eps);
  }
}
#endif

#ifdef BUILD_MIX_UP
INLINE float whole(const Mix& a, int row, int column) {
  const float* partial = a.partial + row * STREAMS * PARTIAL;
  float sum = 0;
  UNROLLED(s, STREAMS) sum = fmaf(partial[s * PARTIAL + FACTOR], partial[s * PARTIAL + column], sum);
  return sum * (1.f / STREAMS);
}

KERNEL void mix_up(const Mix& a) {
  auto input = [&](int row, int column) {
    float h[4];
    UNROLLED(i, 4) h[i] = silu(whole(a, row, column + i));
    return float4{h[0], h[1], h[2], h[3]};
  };
  auto output = [&](int row, int item, const float* results) {
    float sum = 0;
    UNROLLED(s, STREAMS) {
      float n = a.residual[(row * STREAMS + s) * WIDTH + item] * a.norm[s * WIDTH + item];
      sum = fmaf(n * a.partial[(row * STREAMS + s) * PARTIAL + FACTOR], sigmoid(results[s]), sum);
    }
    if (item < a.inject.rows) a.gates[row * STREAMS + item] = 2.f * sigmoid(whole(a, row, RANK + item));
    a.x[row * WIDTH + item] = sum * (1.f / STREAMS);
  };
#define PART(i, type, lanes, first, blocks) \
  matvec<type, RANK, lanes, STREAMS>(a.up, WIDTH, 0, a.window->rows, blockIdx.x, blocks, input, output);
  PARTS
}
#endif
