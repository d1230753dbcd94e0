// The steps of prompt.h that treat each row by itself. blockIdx.y is the row, and all are bound by memory.
#include "halves.cuh"
#include "prompt.h"

#define ROW ((u64)blockIdx.y)

INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w); }

#ifdef BUILD_PROMPT_EMBED
KERNEL void prompt_embed(const PromptEmbed& a) {
  i32 token = a.history[a.span.slot * PAGES * PAGE_TOKENS + a.span.position + ROW + AHEAD];
  float4* out = (float4*)(a.out ? a.out : a.span.residual) + ROW * STREAMS * (WIDTH / 4);
  each_quad<TABLE_TYPE, WIDTH>(a.table, token, [&](int quad, float4 v) {
    UNROLLED(s, STREAMS) out[s * (WIDTH / 4) + quad] = times(v, a.scale);
  });
  if (threadIdx.x == 0) note_seen(a.seen, COMMON, VOCABULARY, token);
}
#endif

#ifdef BUILD_PROMPT_NORM
// blockIdx.x is the stream.
KERNEL void prompt_norm(const PromptNorm& a) {
  constexpr int PASSES = CEIL_DIV(WIDTH / 4, THREADS);
  const float* x = (a.x ? a.x : a.span.residual) + (ROW * X_STREAMS + blockIdx.x % X_STREAMS) * WIDTH;
  const float* weight = a.weight + blockIdx.x % WEIGHT_STREAMS * WIDTH;
  float4 v[PASSES] = {};
  float squares = 0;
  UNROLLED(i, PASSES) if (int at = 4 * (i * THREADS + threadIdx.x); at < WIDTH) v[i] = quad_at(x + at);
  UNROLLED(i, PASSES) squares += dot(v[i], v[i]);
  float factor = inverse_rms(block_sum(squares), WIDTH, a.eps);
  UNROLLED(i, PASSES) if (int at = 4 * (i * THREADS + threadIdx.x); at < WIDTH) {
    store_quad(a.out + (ROW * STREAMS + blockIdx.x) * OUT_PITCH + at, times(times(v[i], factor), quad_at(weight + at)));
  }
}
#endif

#ifdef BUILD_MIX_LOW
KERNEL void mix_low(const PromptMix& a) {
  auto whole = [&](const float* parts, int pitch, int i) {
    float sum = 0;
    UNROLLED(split, SPLITS) sum += parts[(ROW * SPLITS + split) * pitch + i];
    return sum * (1.f / STREAMS);
  };
  FOR_THREADS(i, RANK) a.low[ROW * RANK + i] = float_to_half(quick_silu(whole(a.down, RANK, i)));
  if (a.inject) FOR_THREADS(s, STREAMS) a.gates[ROW * STREAMS + s] = 2.f * quick_sigmoid(whole(a.inject, STREAMS, s));
}
#endif

#ifdef BUILD_MIX_MEAN
KERNEL void mix_mean(const PromptMix& a) {
  FOR_THREADS(quad, WIDTH / 4) {
    float4 sum = {};
    UNROLLED(s, STREAMS) {
      u64 at = (ROW * STREAMS + s) * WIDTH + 4 * quad;
      float4 l = load_quad(a.logits + at);
      float4 gate = {quick_sigmoid(l.x), quick_sigmoid(l.y), quick_sigmoid(l.z), quick_sigmoid(l.w)};
      sum = plus(sum, times(load_quad(a.normed + at), gate));
    }
    store_quad(a.x + ROW * WIDTH + 4 * quad, times(sum, 1.f / STREAMS));
  }
}
#endif

#ifdef BUILD_PROMPT_ADD
KERNEL void prompt_add(const PromptAdd& a) {
  FOR_THREADS(quad, WIDTH / 4) {
    float4 *residual = (float4*)a.span.residual + ROW * STREAMS * (WIDTH / 4) + quad, before[STREAMS], y = {};
    UNROLLED(s, STREAMS) before[s] = residual[s * (WIDTH / 4)];
    if (a.y) y = times(quad_at(a.y + ROW * WIDTH + 4 * quad), a.y_gate ? quick_sigmoid(a.y_gate[ROW]) : 1.f);
    UNROLLED(rank, USED)
    y = plus(y, times(load_quad(a.picked + (ROW * USED + rank) * WIDTH + 4 * quad), a.weights[ROW * USED + rank]));
    UNROLLED(s, STREAMS) before[s] = plus(before[s], times(y, a.scale * (a.gates ? a.gates[ROW * STREAMS + s] : 1.f)));
    UNROLLED(s, STREAMS) residual[s * (WIDTH / 4)] = before[s];
  }
}
#endif

#ifdef BUILD_KEEP_RECENT
// blockIdx.x counts back from the last row.
KERNEL void keep_recent(const KeepRecent& a) {
  int row = a.span.count - 1 - blockIdx.x;
  if (row < 0) return;
  float* ring = of_slot(a.ring, a.span.slot, a.slot_bytes) + (a.span.position + row) % RING_ROWS * WIDTH;
  FOR_THREADS(quad, WIDTH / 4)((float4*)ring)[quad] = load_quad(a.x + (u64)row * WIDTH + 4 * quad);
}
#endif

#if defined BUILD_TO_HOST || defined BUILD_FROM_HOST
INLINE u16* device_row(const HostRows& a) {
  __shared__ int row;
  if (threadIdx.x == 0) row = a.host_list ? a.host_list[ROW] / USED : ROW;
  __syncthreads();
  return a.x + (u64)row * WIDTH;
}

KERNEL void to_host(const HostRows& a) {
  const u16* x = device_row(a);
  FOR_THREADS(quad, WIDTH / 4)((float4*)a.host_x)[ROW * (WIDTH / 4) + quad] = load_quad(x + 4 * quad);
}

KERNEL void from_host(const HostRows& a) {
  u16* x = device_row(a);
  FOR_THREADS(quad, WIDTH / 4) {
    float4 v = load_fresh((const float4*)a.host_x + ROW * (WIDTH / 4) + quad);
    store_quad(x + 4 * quad, {saturated(v.x), saturated(v.y), saturated(v.z), saturated(v.w)});
  }
}
#endif

#ifdef BUILD_SET_PLACES
KERNEL void set_places(const SetPlaces& a) { FOR_THREADS(expert, EXPERTS) a.places[expert] = a.host_places[expert]; }
#endif

#ifdef BUILD_FAR_PAGES
// The blocks take turns with the pages. Bound by PCIe.
KERNEL void far_pages(const FarPages& a) {
  for (int n = blockIdx.x; n * PAGE_TOKENS < a.span.position + a.span.count; n += gridDim.x) {
    int far = a.step.page_table[a.span.slot * PAGES + n] - (int)a.step.first_far;
    if (far < 0) continue;
    const uint4* from = (const uint4*)(a.step.far_kv + far * a.step.far_bytes);
    uint4* to = (uint4*)(a.to + (u64)far * PART_BYTES);
    for (int first = threadIdx.x; first < PART_BYTES / 16; first += 4 * THREADS) {
      uint4 words[4];
      UNROLLED(i, 4) if (int at = first + i * THREADS; at < PART_BYTES / 16) words[i] = load_once(from + at);
      UNROLLED(i, 4) if (int at = first + i * THREADS; at < PART_BYTES / 16) to[at] = words[i];
    }
  }
}
#endif

#ifdef BUILD_NGRAM_GATE_ROWS
// blockIdx.x is the stream, here and below.
KERNEL void ngram_gate_rows(const PromptNgramMix& a) {
  int stream = blockIdx.x * WIDTH;
  u64 own = ROW * STREAMS * WIDTH + stream;
  float kk = 0, rr = 0, kr = 0, vv = 0, eps = a.step.eps;
  for (int at = 4 * threadIdx.x; at < WIDTH; at += 4 * THREADS) {
    float4 k = load_quad(a.key + own + at), r = quad_at(a.span.residual + own + at);
    float4 v = load_quad(a.value + ROW * WIDTH + at);
    kk += dot(k, k), rr += dot(r, r), vv += dot(v, v);
    kr += dot(times(k, quad_at(a.step.key_norm + stream + at)), times(r, quad_at(a.step.query_norm + stream + at)));
  }
  kk = block_sum(kk), rr = block_sum(rr), kr = block_sum(kr), vv = block_sum(vv);
  float gate = ngram_gate(kr * inverse_rms(kk, WIDTH, eps) * inverse_rms(rr, WIDTH, eps) / sqrtf(WIDTH));
  float factor = inverse_rms(gate * gate * vv, WIDTH, eps);
  for (int at = 4 * threadIdx.x; at < WIDTH; at += 4 * THREADS) {
    float4 gated = times(load_quad(a.value + ROW * WIDTH + at), gate), *r = (float4*)(a.span.residual + own + at);
    store_quad(a.normed + own + at, times(times(gated, factor), quad_at(a.step.conv_norm + stream + at)));
    *r = plus(*r, gated);
  }
}
#endif

#ifdef BUILD_NGRAM_CONVOLVE
KERNEL void ngram_convolve(const PromptNgramMix& a) {
  const float* ring = of_slot(a.step.ring, a.span.slot, a.step.slot_bytes);
  FOR_THREADS(quad, WIDTH / 4) {
    int at = blockIdx.x * WIDTH + 4 * quad;
    float4 y = convolved_quad<TAPS, DILATION>(a.normed + at, ring + at, a.step.conv + at * TAPS, a.span.position, ROW,
                                              RING_ROWS, STREAMS * WIDTH);
    float4* r = (float4*)(a.span.residual + ROW * STREAMS * WIDTH + at);
    *r = plus(*r, y);
  }
}
#endif
