// Mix (steps.h), in two kernels. Both are bound by latency: each reads about 6 MB.
//
// mix_down multiplies one stream per blockIdx.z. The RMS factor is linear, so it is applied afterwards, by mix_up.
// partial is [row][stream][RANK of down, STREAMS of inject, the RMS factor], padded to whole quads.
#include "matvec.cuh"

constexpr int FACTOR = RANK + STREAMS, PARTIAL = ROUND_UP(FACTOR + 1, 4);

#ifdef BUILD_MIX_DOWN
template <int TYPE, int LANES, int BATCH>
INLINE void part(const Mix& a, const Matrix& matrix, int offset, int block, int blocks) {
  int stream = blockIdx.z;
  FOR_THREADS(line, WIDTH / 32) prefetch(a.norm + stream * WIDTH + 32 * line);
  auto input = [&](int row, int column) {
    float4 r = quad_at(a.residual + (row * STREAMS + stream) * WIDTH + column);
    float4 n = quad_at(a.norm + stream * WIDTH + column);
    return float4{r.x * n.x, r.y * n.y, r.z * n.z, r.w * n.w};
  };
  auto output = [&](int row, int item, const float* results) {
    a.partial[(row * STREAMS + stream) * PARTIAL + offset + item] = results[0];
  };
  matvec<TYPE, WIDTH, LANES, BATCH>({matrix, matrix.rows, stream * WIDTH, a.window->rows, block, blocks}, input,
                                    output);
}

KERNEL void mix_down(const Mix& a) {
#define PART(i, type, lanes, batch, first, blocks) \
  if (blockIdx.x - first < blocks)                 \
    return part<type, lanes, batch>(a, i ? a.inject : a.down, i * RANK, blockIdx.x - first, blocks);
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
// Four columns of the whole product, over STREAMS.
INLINE float4 whole(const Mix& a, int row, int column) {
  const float* partial = a.partial + row * STREAMS * PARTIAL;
  float4 sum = {};
  UNROLLED(s, STREAMS) {
    float f = partial[s * PARTIAL + FACTOR] * (1.f / STREAMS);
    float4 v = quad_at(partial + s * PARTIAL + column);
    sum = {fmaf(f, v.x, sum.x), fmaf(f, v.y, sum.y), fmaf(f, v.z, sum.z), fmaf(f, v.w, sum.w)};
  }
  return sum;
}

KERNEL void mix_up(const Mix& a) {
  int rows = a.window->rows, first_row = blockIdx.y * ROWS;
  if (blockIdx.x + 1 == gridDim.x) {  // the block after the product's makes the gates
    await_inputs();
    int row = first_row + threadIdx.x / STREAMS, s = threadIdx.x % STREAMS;
    if (row >= MIN(rows, first_row + ROWS) || !a.inject.rows) return;
    float4 v = whole(a, row, RANK + s / 4 * 4);
    a.gates[row * STREAMS + s] = 2.f * quick_sigmoid(s % 4 == 0 ? v.x : s % 4 == 1 ? v.y : s % 4 == 2 ? v.z : v.w);
    return;
  }
  auto input = [&](int row, int column) {
    float4 v = whole(a, row, column);
    return float4{quick_silu(v.x), quick_silu(v.y), quick_silu(v.z), quick_silu(v.w)};
  };
  auto output = [&](int row, int item, const float* results) {
    float sum = 0;
    UNROLLED(s, STREAMS) {
      float n = a.residual[(row * STREAMS + s) * WIDTH + item] * a.norm[s * WIDTH + item];
      sum = fmaf(n * a.partial[(row * STREAMS + s) * PARTIAL + FACTOR], quick_sigmoid(results[s]), sum);
    }
    a.x[row * WIDTH + item] = sum * (1.f / STREAMS);
  };
#define PART(i, type, lanes, batch, first, blocks) \
  matvec<type, RANK, lanes, batch>({a.up, WIDTH, 0, rows, (int)blockIdx.x, blocks}, input, output);
  PARTS
}
#endif
