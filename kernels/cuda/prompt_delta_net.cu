// PromptDeltaNet (prompt.h): the convolution and the output's norm for all rows at once, and between them the
// recurrence, which takes the rows in turn with the state in registers and is bound by its multiplies.
#include "halves.cuh"
#include "prompt.h"

constexpr int KEYS = KEY_HEADS * KEY_SIZE, VALUES = VALUE_HEADS * VALUE_SIZE, CHANNELS = 2 * KEYS + VALUES;

#ifdef BUILD_DELTA_CONVOLVE
// A warp to a head of q, k or v.
KERNEL void delta_convolve(const PromptDeltaNet& a) {
  int row = blockIdx.y, head = blockIdx.x * WARPS + WARP, value_head = head - 2 * KEY_HEADS;
  if (value_head >= VALUE_HEADS) return;
  int size = value_head < 0 ? KEY_SIZE : VALUE_SIZE;
  int at = (value_head < 0 ? head * KEY_SIZE : 2 * KEYS + value_head * VALUE_SIZE) + 4 * LANE;
  const float* ring = of_slot(a.step.ring, a.span.slot, a.step.slot_bytes);
  float4 v = {};
  if (4 * LANE < size)
    v = convolved_quad<TAPS, 1>(a.qkv + at, ring + at, a.step.conv + at * TAPS, a.span.position, row, RING_ROWS,
                                CHANNELS);
  float f = 1;
  if (value_head < 0) {
    float squares = lane_sum(fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w)) + 1e-6f;
    f = quick_rsqrt(head < KEY_HEADS ? squares * KEY_SIZE : squares);
  } else if (LANE == 0) {
    float* scalars = a.scalars + 2 * (value_head * a.scalars_pitch + row);
    float alpha = a.alpha[row * VALUE_HEADS + value_head] + a.step.dt_bias[value_head];
    scalars[0] = quick_sigmoid(a.beta[row * VALUE_HEADS + value_head]);
    scalars[1] = exact_exp(a.step.a[value_head] * softplus(alpha));
  }
  if (4 * LANE < size) *(float4*)(a.mixed + (u64)row * CHANNELS + at) = {v.x * f, v.y * f, v.z * f, v.w * f};
}
#endif

#ifdef BUILD_DELTA_RECUR
// A block takes 8 columns of head blockIdx.z for each warp. Eight lanes share two columns, and lane i of them has
// quads i, i + 8, ... of each.
KERNEL void delta_recur(const PromptDeltaNet& a) {
  constexpr int TILE = 16, QUADS = CEIL_DIV(KEY_SIZE, 32), COLUMNS = 8 * WARPS, UPDATE = KEY_SIZE + VALUE_SIZE + 4;
  struct alignas(16) Tile {
    float qk[TILE][2][KEY_SIZE], v[TILE][COLUMNS], scalars[TILE][2];
  };
  __shared__ Tile tiles[2];
  int head = blockIdx.z, own = threadIdx.x / 8 * 2, column = blockIdx.x * COLUMNS + own, count = a.span.count;
  auto is_real = [&](int i) { return KEY_SIZE % 32 == 0 || 32 * i + LANE % 8 * 4 < KEY_SIZE; };
  auto key_of = [&](int i) { return 32 * (i / 4) + LANE % 8 * 4 + i % 4; };
  auto stage_tile = [&](int first) {
    Tile& tile = tiles[first / TILE % 2];
    auto mixed = [&](int t) { return a.mixed + (u64)MIN(first + t, count - 1) * CHANNELS; };
    FOR_THREADS(i, TILE * KEY_SIZE / 2) {
      int t = i / (KEY_SIZE / 2), side = i / (KEY_SIZE / 4) % 2, at = i % (KEY_SIZE / 4) * 4;
      copy_async((u8*)(tile.qk[t][side] + at), (const u8*)(mixed(t) + side * KEYS + head % KEY_HEADS * KEY_SIZE + at));
    }
    FOR_THREADS(i, TILE * COLUMNS / 4) {
      int t = i / (COLUMNS / 4), at = i % (COLUMNS / 4) * 4;
      copy_async((u8*)(tile.v[t] + at),
                 (const u8*)(mixed(t) + 2 * KEYS + head * VALUE_SIZE + blockIdx.x * COLUMNS + at));
    }
    stage<THREADS>((u8*)tile.scalars, (const u8*)(a.scalars + 2 * (head * a.scalars_pitch + first)), 8 * TILE,
                   threadIdx.x);
  };
  stage_tile(0);

  float* stored = of_slot(a.step.state, a.span.slot, a.step.slot_bytes) + head * KEY_SIZE * VALUE_SIZE + column;
  const float* kept = of_slot(a.step.pending, a.span.slot, a.step.slot_bytes) + head * PENDING_ROWS * UPDATE;
  float state[4 * QUADS][2] = {};
  UNROLLED(i, 4 * QUADS) UNROLLED(c, 2) if (a.span.position && is_real(i / 4)) {
    state[i][c] = stored[key_of(i) * VALUE_SIZE + c];
  }
  for (int r = 0; r < a.span.replay; r++, kept += UPDATE) {
    UNROLLED(i, 4 * QUADS) UNROLLED(c, 2) if (is_real(i / 4)) {
      state[i][c] = fmaf(kept[key_of(i)], kept[KEY_SIZE + column + c], kept[KEY_SIZE + VALUE_SIZE] * state[i][c]);
    }
  }

  for (int first = 0; first < count; first += TILE) {
    wait_for_copies();
    __syncthreads();
    if (first + TILE < count) stage_tile(first + TILE);
    const Tile& tile = tiles[first / TILE % 2];
#pragma unroll 4
    for (int t = 0; t < MIN(TILE, count - first); t++) {
      float4 q[QUADS] = {}, k[QUADS] = {};
      UNROLLED(i, QUADS) if (is_real(i)) {
        q[i] = quad_at(tile.qk[t][0] + key_of(4 * i)), k[i] = quad_at(tile.qk[t][1] + key_of(4 * i));
      }
      auto dot = [&](const float4* x, int c) {
        float even = 0, odd = 0;
        UNROLLED(i, QUADS) {
          even = fmaf(state[4 * i + 2][c], x[i].z, fmaf(state[4 * i][c], x[i].x, even));
          odd = fmaf(state[4 * i + 3][c], x[i].w, fmaf(state[4 * i + 1][c], x[i].y, odd));
        }
        return even + odd;
      };
      float beta = tile.scalars[t][0], decay = tile.scalars[t][1], o[2];
      UNROLLED(c, 2) {
        float delta = beta * fmaf(-decay, lane_sum<8>(dot(k, c)), tile.v[t][own + c]);
        UNROLLED(i, QUADS) {
          float key[4] = {k[i].x, k[i].y, k[i].z, k[i].w};
          UNROLLED(j, 4) state[4 * i + j][c] = fmaf(key[j], delta, decay * state[4 * i + j][c]);
        }
        o[c] = dot(q, c);
      }
      spread_sums<2, 8>(o);
      if (LANE % 8 < 2) a.o[(u64)(first + t) * VALUES + head * VALUE_SIZE + column + LANE % 8] = o[0];
    }
  }
  UNROLLED(i, 4 * QUADS) UNROLLED(c, 2) if (is_real(i / 4)) stored[key_of(i) * VALUE_SIZE + c] = state[i][c];
}
#endif

#ifdef BUILD_DELTA_OUTPUT
// A warp to a head.
KERNEL void delta_output(const PromptDeltaNet& a) {
  int head = blockIdx.x * WARPS + WARP;
  if (head >= VALUE_HEADS) return;
  u64 at = (u64)blockIdx.y * VALUES + head * VALUE_SIZE + 4 * LANE;
  float4 o = {}, z = {}, w = {};
  if (4 * LANE < VALUE_SIZE) o = quad_at(a.o + at), z = load_quad(a.z + at), w = quad_at(a.step.norm + 4 * LANE);
  float squares = lane_sum(fmaf(o.x, o.x, o.y * o.y) + fmaf(o.z, o.z, o.w * o.w));
  float f = quick_rsqrt(squares * (1.f / VALUE_SIZE) + a.step.eps);
  auto gated = [&](float o, float w, float z) { return o * f * w * quick_sigmoid(z); };
  if (4 * LANE < VALUE_SIZE)
    store_quad(a.out + at, {gated(o.x, w.x, z.x), gated(o.y, w.y, z.y), gated(o.z, w.z, z.z), gated(o.w, w.w, z.w)});
}
#endif
