// NgramRows and NgramMix (steps.h): the n-gram embedding of a window. Each runs once a window, and is bound by latency.
#include "collectives.cuh"
#include "signals.cuh"

#ifdef BUILD_NGRAM_ROWS
constexpr u32 NGRAM_ROWS_TICKET = 0;  // the CPU pool starts on it without a bell (window.h)

// The CPU pool reads the table's rows from the drive. A block takes a row of the window, waits for the pool, and copies
// the row's WIDTH floats from RAM.
KERNEL void ngram_rows(const NgramRows& a) {
  await_inputs();
  if (blockIdx.x >= a.window->rows) {
    return;
  }
  await_answer(a.mailbox, stamp(a.window, NGRAM_ROWS_TICKET));
  int first_quad = blockIdx.x * WIDTH / QUAD;
  FOR_THREADS (quad, WIDTH / QUAD) {
    ((float4*)a.out)[first_quad + quad] = load_fresh((const float4*)a.host_out + first_quad + quad);
  }
}
#endif

#ifdef BUILD_NGRAM_MIX
// How much of a row's value enters one stream.
struct ValueGate {
  float gate;
  float rms_factor;  // of the gated value
};

// The whole block finds the gate from the agreement of the normalised key with the normalised stream.
INLINE ValueGate find_gate(const NgramMix& a, const float* key, const float* value, const float* residual,
                           int stream_start) {
  float key_squares = 0;
  float residual_squares = 0;
  float products = 0;
  float value_squares = 0;
  FOR_THREADS (i, WIDTH) {
    key_squares = fmaf(key[i], key[i], key_squares);
    residual_squares = fmaf(residual[i], residual[i], residual_squares);
    value_squares = fmaf(value[i], value[i], value_squares);
    products = fmaf(key[i] * a.key_norm[stream_start + i], residual[i] * a.query_norm[stream_start + i], products);
  }
  key_squares = block_sum(key_squares);
  residual_squares = block_sum(residual_squares);
  products = block_sum(products);
  value_squares = block_sum(value_squares);

  float agreement = products * inverse_rms(key_squares, WIDTH, a.eps) * inverse_rms(residual_squares, WIDTH, a.eps);
  float gate = ngram_gate(agreement / sqrtf(WIDTH));
  return {gate, inverse_rms(gate * gate * value_squares, WIDTH, a.eps)};
}

// `key` and the residual are float[row][STREAMS][WIDTH], and `value` is float[row][WIDTH]. A slot's ring is
// float[RING_ROWS][STREAMS][WIDTH], and holds the recent inputs of the convolution.
//
// A block takes one stream (blockIdx.x) of one run (blockIdx.y), and goes through its rows in order. A thread has the
// same columns in every row, so it reads from the ring only what it wrote itself, and needs no barrier for that.
KERNEL void ngram_mix(const NgramMix& a) {
  await_inputs();
  if (blockIdx.y >= a.window->runs) {
    return;
  }
  Run run = a.window->run[blockIdx.y];
  int stream_start = blockIdx.x * WIDTH;
  for (int index = run.first; index < run.first + run.count; index++) {
    Row row = a.window->row[index];
    const float* key = a.key + index * STREAMS * WIDTH + stream_start;
    const float* value = a.value + index * WIDTH;
    float* residual = a.residual + index * STREAMS * WIDTH + stream_start;
    float* ring = of_slot(a.ring, row.slot, a.slot_bytes);
    ValueGate found = find_gate(a, key, value, residual, stream_start);

    FOR_THREADS (i, WIDTH) {
      auto in_ring = [&](int back) {
        return ring + ring_index(row, back, RING_ROWS) * STREAMS * WIDTH + stream_start + i;
      };
      float gated = found.gate * value[i];
      float normed = gated * found.rms_factor * a.conv_norm[stream_start + i];
      float convolved = 0;
      UNROLLED (tap, TAPS) {
        int back = (TAPS - 1 - tap) * DILATION;
        if (back <= row.position) {
          float weight = a.conv[(stream_start + i) * TAPS + tap];
          convolved = fmaf(weight, back > 0 ? *in_ring(back) : normed, convolved);
        }
      }
      *in_ring(0) = normed;
      residual[i] += gated + silu(convolved);
    }
  }
}
#endif
