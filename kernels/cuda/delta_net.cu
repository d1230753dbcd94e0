// DeltaNet (steps.h). A block takes one value head of one sequence and keeps its state in registers: thread
// (part, column) holds a quarter of one column. Loading, replaying and storing the state need nothing from this
// layer, so they overlap the projection before. The rest is bound by latency.
#include "collectives.cuh"

constexpr int PARTS = THREADS / VALUE_SIZE, OWN = KEY_SIZE / PARTS;
constexpr int KEYS = KEY_HEADS * KEY_SIZE, CHANNELS = 2 * KEYS + VALUE_HEADS * VALUE_SIZE;
constexpr int HEAD_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE, UPDATE = KEY_SIZE + VALUE_SIZE + 4;

INLINE void update(float* state, const float* key, float delta, float decay) {
  UNROLLED(i, OWN) state[i] = fmaf(key[i], delta, decay * state[i]);
}

KERNEL void delta_net(const DeltaNet& a) {
  __shared__ __align__(16) float mixed[CAPACITY][HEAD_CHANNELS];  // q, k, v after the convolution
  __shared__ float gate[CAPACITY][VALUE_SIZE], beta[CAPACITY], decay[CAPACITY];
  __shared__ float recalled[2][PARTS][VALUE_SIZE];
  if (blockIdx.y >= a.window->runs) return await_inputs();
  Run run = a.window->run[blockIdx.y];
  Row start = a.window->row[run.first];
  int head = blockIdx.x, part = threadIdx.x / VALUE_SIZE, column = threadIdx.x % VALUE_SIZE;

  u64 owner = (u64)start.slot * VALUE_HEADS + head;
  float* stored = a.state + (owner * KEY_SIZE + part * OWN) * VALUE_SIZE + column;
  float* pending = a.pending + owner * PENDING_ROWS * UPDATE;
  float state[OWN], weight = a.norm[column];
  UNROLLED(i, OWN) state[i] = start.position ? stored[i * VALUE_SIZE] : 0.f;
  for (int r = 0; r < run.replay; r++) {
    const float* kept = pending + r * UPDATE;
    update(state, kept + part * OWN, kept[KEY_SIZE + column], kept[KEY_SIZE + VALUE_SIZE]);
  }
  UNROLLED(i, OWN) stored[i * VALUE_SIZE] = state[i];
  await_inputs();

  FOR_THREADS(i, run.count * HEAD_CHANNELS) {
    int r = i / HEAD_CHANNELS, c = i % HEAD_CHANNELS;
    bool is_value = c >= 2 * KEY_SIZE;
    int channel = is_value ? 2 * KEYS + head * VALUE_SIZE + c - 2 * KEY_SIZE
                           : c / KEY_SIZE * KEYS + head % KEY_HEADS * KEY_SIZE + c % KEY_SIZE;
    Row row = start;
    row.position += r, row.earlier = r;
    const float* own = a.qkv + (run.first + r) * CHANNELS;
    float sum = 0, u[TAPS], z = a.z[((run.first + r) * VALUE_HEADS + head) * VALUE_SIZE + c % VALUE_SIZE];
    UNROLLED(tap, TAPS) {
      const float* past = recent(own, a.ring, row, TAPS - 1 - tap, RING_ROWS, CHANNELS);
      u[tap] = past ? past[channel] : 0.f;
    }
    UNROLLED(tap, TAPS) sum = fmaf(a.conv[channel * TAPS + tap], u[tap], sum);
    mixed[r][c] = silu(sum);
    if (is_value) gate[r][c % VALUE_SIZE] = sigmoid(z);
    if (is_value || head < KEY_HEADS) a.ring[ring_index(row, 0, RING_ROWS) * CHANNELS + channel] = u[TAPS - 1];
  }
  if (int r = THREADS - 1 - threadIdx.x; r < run.count) {
    int at = (run.first + r) * VALUE_HEADS + head;
    beta[r] = sigmoid(a.beta[at]);
    decay[r] = exact_exp(a.a[head] * softplus(a.alpha[at] + a.dt_bias[head]));
  }
  __syncthreads();

  // q and k stay unnormalised; their factors go into the scalars. The output, (decay S + k delta) q, is expanded
  // so that one round of sums serves both it and delta.
  for (int r = 0; r < run.count; r++) {
    const float *q = mixed[r], *k = q + KEY_SIZE, *v = k + KEY_SIZE;
    float by_k = 0, by_q = 0, qq = 0, kk = 0, kq = 0;
    UNROLLED(i, OWN) by_k = fmaf(state[i], k[part * OWN + i], by_k), by_q = fmaf(state[i], q[part * OWN + i], by_q);
    recalled[0][part][column] = by_k, recalled[1][part][column] = by_q;
    FOR_LANES(i, KEY_SIZE) qq = fmaf(q[i], q[i], qq), kk = fmaf(k[i], k[i], kk), kq = fmaf(k[i], q[i], kq);
    float q_factor = 1.f / sqrtf((lane_sum(qq) + 1e-6f) * KEY_SIZE), k_factor = 1.f / sqrtf(lane_sum(kk) + 1e-6f);
    kq = lane_sum(kq);
    __syncthreads();
    by_k = by_q = 0;
    UNROLLED(p, PARTS) by_k += recalled[0][p][column], by_q += recalled[1][p][column];
    float delta = k_factor * beta[r] * (v[column] - decay[r] * k_factor * by_k);
    float o = q_factor * fmaf(kq, delta, decay[r] * by_q);
    float factor = inverse_rms(block_sum(part ? 0.f : o * o), VALUE_SIZE, a.eps);
    float* kept = pending + r * UPDATE;
    if (part == 0) {
      a.out[((run.first + r) * VALUE_HEADS + head) * VALUE_SIZE + column] = o * factor * weight * gate[r][column];
      kept[KEY_SIZE + column] = delta;
    }
    FOR_THREADS(i, KEY_SIZE) kept[i] = k[i];
    if (threadIdx.x == 0) kept[KEY_SIZE + VALUE_SIZE] = decay[r];
    if (r + 1 < run.count) update(state, k + part * OWN, delta, decay[r]);
  }
}
