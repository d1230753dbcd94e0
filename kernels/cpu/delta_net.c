// The DeltaNet step (steps.h). For each row and value head, with a state S of key_size by value_size:
//
//   q, k, v = silu(causal convolution of qkv), with q and k normalised
//   delta   = beta (v - decay S^T k)
//   S       = decay S + k delta^T
//   out     = gate(z) * norm * rms(S^T q)
//
// A row may be a draft that is then rejected, so a window leaves the stored state as it was before its first row. Each
// row's update waits in `pending`, and the sequence's next window applies the updates of the rows that were kept.
//
// An item is one value head of one run. Reading and writing the state bounds the speed.

// A pending update is float[key_size] of k, float[value_size] of delta, and then the decay, padded to 16 bytes.
enum { DECAY_FLOATS = 4 };

// The model adds this under the root when it normalises q and k.
static const float L2_NORM_EPS = 1e-6f;

static void apply_update(float* restrict state, const float* restrict update, int key_size, int value_size) {
  const float* k = update;
  const float* delta = update + key_size;
  float decay = update[key_size + value_size];
  for (int i = 0; i < key_size; i++) {
    for (int j = 0; j < value_size; j++)
      state[i * value_size + j] = decay * state[i * value_size + j] + k[i] * delta[j];
  }
}

// A row of qkv has the channels of every head's q, then those of k, then those of v.
INLINE int qkv_channels(const DeltaNet* step) {
  return 2 * step->key_heads * step->key_size + step->value_heads * step->value_size;
}

// Convolves `count` channels, from `first` on, over row r and the positions before it.
static void convolve(float* out, const DeltaNet* step, int r, int first, int count) {
  int channels = qkv_channels(step);
  int taps = step->taps;
  Row row = step->window->row[r];
  const float* ring = of_slot(step->ring, row.slot, step->slot_bytes);
  const float* kernel = step->conv + first * taps;  // [channel][tap]
  clear_floats(out, count);
  for (int tap = 0; tap < taps; tap++) {
    const float* past = recent(step->qkv + r * channels, ring, row, taps - 1 - tap, step->ring_rows, channels);
    if (!past) continue;
    for (int i = 0; i < count; i++) out[i] += kernel[i * taps + tap] * past[first + i];
  }
  for (int i = 0; i < count; i++) out[i] = silu(out[i]);
}

// Copies the same channels of row r to the ring, for the convolutions of later windows.
static void keep_channels(const DeltaNet* step, int r, int first, int count) {
  int channels = qkv_channels(step);
  Row row = step->window->row[r];
  float* ring = of_slot(step->ring, row.slot, step->slot_bytes);
  copy_floats(ring + ring_index(row, 0, step->ring_rows) * channels + first, step->qkv + r * channels + first, count);
}

// Computes q, k and v of row r for one value head.
static void prepare_qkv(float* q, float* k, float* v, const DeltaNet* step, int r, int head) {
  int key_size = step->key_size;
  int key_head = head % step->key_heads;
  int q_first = key_head * key_size;
  int k_first = (step->key_heads + key_head) * key_size;
  int v_first = 2 * step->key_heads * key_size + head * step->value_size;
  convolve(q, step, r, q_first, key_size);
  convolve(k, step, r, k_first, key_size);
  convolve(v, step, r, v_first, step->value_size);
  keep_channels(step, r, v_first, step->value_size);
  if (head == key_head) {  // of the value heads that share a key head, the first keeps its channels
    keep_channels(step, r, q_first, key_size);
    keep_channels(step, r, k_first, key_size);
  }
  scale_floats(q, key_size, 1.f / sqrtf((dot_floats(q, q, key_size) + L2_NORM_EPS) * key_size));
  scale_floats(k, key_size, 1.f / sqrtf(dot_floats(k, k, key_size) + L2_NORM_EPS));
}

// Computes the output of row r for one value head from the state before that row, and writes the row's update.
static void delta_net_row(float* update, const float* state, const DeltaNet* step, int r, int head) {
  int key_size = step->key_size;
  int value_size = step->value_size;
  int row_head = r * step->value_heads + head;
  float q[key_size];
  float* k = update;
  float v[value_size];
  prepare_qkv(q, k, v, step, r, head);
  float decay = exact_exp(step->a[head] * softplus(step->alpha[row_head] + step->dt_bias[head]));
  float beta = sigmoid(step->beta[row_head]);

  float state_k[value_size];
  float state_q[value_size];
  clear_floats(state_k, value_size);
  clear_floats(state_q, value_size);
  for (int i = 0; i < key_size; i++) {
    for (int j = 0; j < value_size; j++) {
      state_k[j] += k[i] * state[i * value_size + j];
      state_q[j] += q[i] * state[i * value_size + j];
    }
  }

  // The new state times q is decay S^T q + (k . q) delta, so the output needs no second pass over the state.
  float* delta = update + key_size;
  float k_dot_q = dot_floats(k, q, key_size);
  float output[value_size];
  for (int j = 0; j < value_size; j++) {
    delta[j] = beta * (v[j] - decay * state_k[j]);
    output[j] = decay * state_q[j] + k_dot_q * delta[j];
  }
  update[key_size + value_size] = decay;

  normalise(output, output, step->norm, value_size, step->eps);
  const float* z = step->z + row_head * value_size;
  float* out = step->out + row_head * value_size;
  bool silu_gate = step->silu_gate;
  for (int j = 0; j < value_size; j++) out[j] = output[j] * (silu_gate ? silu(z[j]) : sigmoid(z[j]));
}

static void delta_net_head(const void* context, int item) {
  const DeltaNet* step = context;
  int key_size = step->key_size;
  int value_size = step->value_size;
  int state_floats = key_size * value_size;
  int update_floats = key_size + value_size + DECAY_FLOATS;
  int head = item % step->value_heads;
  Run run = step->window->run[item / step->value_heads];
  Row first_row = step->window->row[run.first];
  float* state = of_slot(step->state, first_row.slot, step->slot_bytes) + head * state_floats;
  float* pending = of_slot(step->pending, first_row.slot, step->slot_bytes) + head * step->pending_rows * update_floats;

  if (first_row.position == 0) clear_floats(state, state_floats);
  for (int i = 0; i < run.replay; i++) apply_update(state, pending + i * update_floats, key_size, value_size);

  // The later rows of a run need the updates of the earlier rows, which go into a copy of the state.
  float state_copy[state_floats];
  if (run.count > 1) {
    copy_floats(state_copy, state, state_floats);
    state = state_copy;
  }
  for (int i = 0; i < run.count; i++) {
    float* update = pending + i * update_floats;
    delta_net_row(update, state, step, run.first + i, head);
    if (i + 1 < run.count) apply_update(state, update, key_size, value_size);
  }
}

EXPORT void step_delta_net(Pool* pool, const DeltaNet* step) {
  parallel(pool, step->window->runs * step->value_heads, delta_net_head, step);
}
