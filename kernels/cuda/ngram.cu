// NgramRows and NgramMix (steps.h). They run once a window, and are bound by latency.
#include "collectives.cuh"

#ifdef BUILD_NGRAM_ROWS
// The pool reads the rows. A block to a row of the window brings them over.
KERNEL void ngram_rows(const NgramRows& a) {
  await_inputs();
  if (blockIdx.x >= a.window->rows) return;
  await_answer(a.mailbox, stamp(a.window, 0));
  int first = blockIdx.x * WIDTH / 4;
  FOR_THREADS(i, WIDTH / 4)((float4*)a.out)[first + i] = load_fresh((const float4*)a.host_out + first + i);
}
#endif

#ifdef BUILD_NGRAM_MIX
// A block to a stream of a sequence. Each thread keeps its own columns, so it reads back only what it wrote.
KERNEL void ngram_mix(const NgramMix& a) {
  await_inputs();
  if (blockIdx.y >= a.window->runs) return;
  Run run = a.window->run[blockIdx.y];
  int stream = blockIdx.x * WIDTH;
  for (int r = run.first; r < run.first + run.count; r++) {
    Row row = a.window->row[r];
    const float *key = a.key + r * STREAMS * WIDTH + stream, *value = a.value + r * WIDTH;
    float* residual = a.residual + r * STREAMS * WIDTH + stream;
    float* ring = of_slot(a.ring, row.slot, a.slot_bytes);
    float kk = 0, rr = 0, kr = 0, vv = 0;
    FOR_THREADS(i, WIDTH) {
      kk = fmaf(key[i], key[i], kk), rr = fmaf(residual[i], residual[i], rr), vv = fmaf(value[i], value[i], vv);
      kr = fmaf(key[i] * a.key_norm[stream + i], residual[i] * a.query_norm[stream + i], kr);
    }
    kk = block_sum(kk), rr = block_sum(rr), kr = block_sum(kr), vv = block_sum(vv);
    float gate = ngram_gate(kr * inverse_rms(kk, WIDTH, a.eps) * inverse_rms(rr, WIDTH, a.eps) / sqrtf(WIDTH));
    float factor = inverse_rms(gate * gate * vv, WIDTH, a.eps);
    FOR_THREADS(i, WIDTH) {
      auto past = [&](int back) { return ring + ring_index(row, back, RING_ROWS) * STREAMS * WIDTH + stream + i; };
      float gated = gate * value[i], normed = gated * factor * a.conv_norm[stream + i], sum = 0;
      UNROLLED(tap, TAPS) {
        int back = (TAPS - 1 - tap) * DILATION;
        if (back <= row.position) sum = fmaf(a.conv[(stream + i) * TAPS + tap], back ? *past(back) : normed, sum);
      }
      *past(0) = normed;
      residual[i] += gated + silu(sum);
    }
  }
}
#endif
