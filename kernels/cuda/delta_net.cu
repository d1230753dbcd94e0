// DeltaNet (steps.h) in a decode window. With the state S, each row computes
//   delta = beta (v - decay S' k),   S = decay S + k delta',   output = S' q.
//
// A block takes one value head (blockIdx.x) of one run (blockIdx.y), and keeps its state in registers: a thread holds
// one part of one column. Loading, replaying and storing the state need nothing from this layer, so they overlap the
// projection before. The rest is bound by latency.
#include "collectives.cuh"
#include "delta_net.cuh"
#include "quantised_row.cuh"

constexpr int COLUMN_PARTS = THREADS / VALUE_SIZE;
constexpr int PART_SIZE = KEY_SIZE / COLUMN_PARTS;

// The block's own channels are a query, a key and a value.
constexpr int FIRST_VALUE = 2 * KEY_SIZE;
constexpr int HEAD_CHANNELS = FIRST_VALUE + VALUE_SIZE;

constexpr int LOOK_BACK = TAPS - 1;  // the earlier rows that the convolution reads

static_assert(THREADS >= HEAD_CHANNELS && KEY_SIZE % COLUMN_PARTS == 0);

// Queries and keys stay unnormalised, and their factors are applied to the sums instead.
struct RowScalars {
  float beta;
  float decay;
  float q_factor;
  float k_factor;
  float k_dot_q;
};

INLINE void update_state(float* state, const float* key, float delta, float decay) {
  UNROLLED (i, PART_SIZE) {
    state[i] = fmaf(key[i], delta, decay * state[i]);
  }
}

// One warp completes a row's scalars, and leaves its key and its decay in its pending update.
INLINE void measure_row(RowScalars& scalars, const float* channels, float* pending, int row) {
  const float* q = channels;
  const float* k = q + KEY_SIZE;
  float q_squares = 0;
  float k_squares = 0;
  float k_dot_q = 0;
  FOR_LANES (i, KEY_SIZE) {
    q_squares = fmaf(q[i], q[i], q_squares);
    k_squares = fmaf(k[i], k[i], k_squares);
    k_dot_q = fmaf(k[i], q[i], k_dot_q);
    pending[row * UPDATE_FLOATS + i] = k[i];
  }
  q_squares = lane_sum(q_squares);
  k_squares = lane_sum(k_squares);
  k_dot_q = lane_sum(k_dot_q);
  if (LANE == 0) {
    scalars.q_factor = quick_rsqrt((q_squares + L2_NORM_EPS) * KEY_SIZE);
    scalars.k_factor = quick_rsqrt(k_squares + L2_NORM_EPS);
    scalars.k_dot_q = k_dot_q;
    pending[row * UPDATE_FLOATS + UPDATE_DECAY] = scalars.decay;
  }
}

// One warp normalises, gates and stores a head's output for one row of the window.
INLINE void store_output(const DeltaNet& a, int row, int head, const float* output, const float* gates) {
  bool has_quad = QUAD * LANE < VALUE_SIZE;
  float4 values = {};
  float4 gate = {};
  if (has_quad) {
    values = quad_at(output + QUAD * LANE);
    gate = quad_at(gates + QUAD * LANE);
  }
  float squares = lane_sum(pairwise_dot(values, values));
  float factor = quick_rsqrt(squares * (1.f / VALUE_SIZE) + a.eps);
  values = times(times(values, factor), gate);
  put_output<VALUE_CHANNELS>(a.out, a.packed, row, head * VALUE_SIZE / QUAD + LANE, values, has_quad);
}

// The threads past the head's channels repeat the last one.
INLINE int own_head_channel() { return MIN((int)threadIdx.x, HEAD_CHANNELS - 1); }

// Returns where one of a head's channels lies in a row of qkv.
INLINE int channel_of(int head, int head_channel) {
  if (head_channel >= FIRST_VALUE) {
    return 2 * KEY_CHANNELS + head * VALUE_SIZE + head_channel - FIRST_VALUE;
  }
  return head_channel / KEY_SIZE * KEY_CHANNELS + head % KEY_HEADS * KEY_SIZE + head_channel % KEY_SIZE;
}

// The state leaves no registers to load these early, and one after another they would each wait for VRAM.
INLINE void prefetch_small_inputs(const DeltaNet& a, Row start, int head, const float* pending, int replay) {
  if (threadIdx.x <= CEIL_DIV(replay * UPDATE_FLOATS, CACHE_LINE_FLOATS)) {
    prefetch(pending + CACHE_LINE_FLOATS * threadIdx.x);
  }
  int channel = channel_of(head, own_head_channel());
  if (LANE * TAPS % CACHE_LINE_FLOATS == 0) {
    prefetch(a.conv + channel * TAPS);
  }
  if (int back = LANE + 1; back <= MIN(LOOK_BACK, start.position)) {  // A warp's channels are one line.
    prefetch(of_slot(a.ring, start.slot, a.slot_bytes) + ring_index(start, back, RING_ROWS) * CHANNELS + channel);
  }
  if (LANE == 0) {
    prefetch(a.norm + threadIdx.x % VALUE_SIZE);
  }
  if (threadIdx.x == 0) {
    prefetch(a.a + head);
    prefetch(a.dt_bias + head);
  }
}

KERNEL void delta_net(const DeltaNet& a) {
  // The channels after the convolution. A row's output later replaces its value.
  __shared__ __align__(WIDE_BYTES) float convolved[CAPACITY][HEAD_CHANNELS];
  __shared__ __align__(WIDE_BYTES) float gates[CAPACITY][VALUE_SIZE];
  // Each part's share of S' k and of S' q. Rows take turns with two buffers, so that one barrier a row is enough.
  __shared__ __align__(WIDE_BYTES) float recalled[2][2][COLUMN_PARTS][VALUE_SIZE];
  __shared__ RowScalars row_scalars[CAPACITY];
  if (blockIdx.y >= a.window->runs) {
    await_inputs();
    return;
  }
  Run run = a.window->run[blockIdx.y];
  Row start = a.window->row[run.first];
  int head = blockIdx.x;
  int part = threadIdx.x / VALUE_SIZE;
  int column = threadIdx.x % VALUE_SIZE;

  // 1. The rows that were kept of the sequence's previous window enter the stored state.
  float* stored =
      of_slot(a.state, start.slot, a.slot_bytes) + (head * KEY_SIZE + part * PART_SIZE) * VALUE_SIZE + column;
  float* pending = of_slot(a.pending, start.slot, a.slot_bytes) + head * PENDING_ROWS * UPDATE_FLOATS;
  float* ring = of_slot(a.ring, start.slot, a.slot_bytes);
  prefetch_small_inputs(a, start, head, pending, run.replay);
  float state[PART_SIZE];
  UNROLLED (i, PART_SIZE) {
    state[i] = start.position != 0 ? stored[i * VALUE_SIZE] : 0.f;
  }
  for (int row = 0; row < run.replay; row++) {
    const float* update = pending + row * UPDATE_FLOATS;
    update_state(state, update + part * PART_SIZE, update[UPDATE_DELTA + column], update[UPDATE_DECAY]);
  }
  UNROLLED (i, PART_SIZE) {
    stored[i * VALUE_SIZE] = state[i];
  }

  // 2. A thread convolves one channel, sliding over the rows. Its weights and earlier inputs are loaded first.
  int head_channel = own_head_channel();
  int channel = channel_of(head, head_channel);
  int value_column = head_channel - FIRST_VALUE;
  bool is_value = value_column >= 0;
  float taps[TAPS];
  float inputs[LOOK_BACK + CAPACITY];
  float z[CAPACITY];
  float norm_weight = a.norm[MAX(value_column, 0)];
  float log_decay = a.a[head];
  float dt_bias = a.dt_bias[head];
  UNROLLED (tap, TAPS) {
    taps[tap] = a.conv[channel * TAPS + tap];
  }
  UNROLLED (i, LOOK_BACK) {
    int back = LOOK_BACK - i;
    inputs[i] = back > start.position ? 0.f : ring[ring_index(start, back, RING_ROWS) * CHANNELS + channel];
  }
  await_inputs();

  int scalar_index = (run.first + MIN((int)threadIdx.x, run.count - 1)) * VALUE_HEADS + head;  // thread n has row n
  float beta = a.beta[scalar_index];
  float alpha = a.alpha[scalar_index];
  UNROLLED (row, CAPACITY) {
    if (row < run.count) {
      inputs[LOOK_BACK + row] = a.qkv[(run.first + row) * CHANNELS + channel];
      z[row] = a.z[((run.first + row) * VALUE_HEADS + head) * VALUE_SIZE + MAX(value_column, 0)];
    }
  }
  UNROLLED (row, CAPACITY) {
    if (row < run.count && threadIdx.x < HEAD_CHANNELS) {
      float sum = 0;
      UNROLLED (tap, TAPS) {
        sum = fmaf(taps[tap], inputs[row + tap], sum);
      }
      convolved[row][head_channel] = quick_silu(sum);
      if (is_value) {
        gates[row][value_column] = norm_weight * output_gate(z[row]);
      }
      // Several value heads share a query and a key, and only the first of them writes those to the ring.
      if (is_value || head < KEY_HEADS) {
        ring[ring_index(start, -row, RING_ROWS) * CHANNELS + channel] = inputs[LOOK_BACK + row];
      }
    }
  }
  if (threadIdx.x < run.count) {
    row_scalars[threadIdx.x].beta = quick_sigmoid(beta);
    row_scalars[threadIdx.x].decay = exact_exp(log_decay * softplus(alpha + dt_bias));
  }
  __syncthreads();
  for (int row = WARP; row < run.count; row += WARPS) {
    measure_row(row_scalars[row], convolved[row], pending, row);
  }

  // 3. The recurrence. The output is expanded to decay S' q + (k . q) delta with the state before the row, so that one
  // round of sums serves both it and delta.
  for (int row = 0; row < run.count; row++) {
    const float* q = convolved[row] + part * PART_SIZE;
    const float* k = q + KEY_SIZE;
    float v = convolved[row][FIRST_VALUE + column];
    float by_k = 0;
    float by_q = 0;
    UNROLLED (i, PART_SIZE) {
      by_k = fmaf(state[i], k[i], by_k);
      by_q = fmaf(state[i], q[i], by_q);
    }
    auto& [parts_by_k, parts_by_q] = recalled[row % 2];
    parts_by_k[part][column] = by_k;
    parts_by_q[part][column] = by_q;
    __syncthreads();
    by_k = 0;
    by_q = 0;
    UNROLLED (i, COLUMN_PARTS) {
      by_k += parts_by_k[i][column];
      by_q += parts_by_q[i][column];
    }
    RowScalars scalars = row_scalars[row];
    float delta = scalars.k_factor * scalars.beta * (v - scalars.decay * scalars.k_factor * by_k);
    if (part == 0) {
      convolved[row][FIRST_VALUE + column] = scalars.q_factor * fmaf(scalars.k_dot_q, delta, scalars.decay * by_q);
      pending[row * UPDATE_FLOATS + UPDATE_DELTA + column] = delta;
    }
    if (row + 1 < run.count) {
      update_state(state, k, delta, scalars.decay);
    }
  }
  __syncthreads();

  for (int row = WARP; row < run.count; row += WARPS) {
    store_output(a, run.first + row, head, convolved[row] + FIRST_VALUE, gates[row]);
  }
}
