// Adds a layer's experts to the residual. The last blocks of experts.cu do this. It is bound by latency.
#pragma once
#include "job.cuh"
#include "signals.cuh"

constexpr int COMBINE_BLOCKS = CEIL_DIV(WIDTH, THREADS);  // for each row

// A thread takes one column of a row. It sums the shared expert and then the picks by rank, whichever side computed
// them, and adds the result to each stream of the residual. Only the picks' results need the handover.
INLINE void combine(const Moe& a, int row, int block, Handover results_ready) {
  int column = MIN((int)(block * THREADS + threadIdx.x), WIDTH - 1);
  float weights[USED];
  u32 computed_ranks = 0;
  UNROLLED (rank, USED) {
    Pick pick = load_pick(pick_at(a, row, rank));
    computed_ranks |= (pick.route != BY_SKIP ? 1 : 0) << rank;
    weights[rank] = pick.weight;
  }
  float* residual = a.residual + row * STREAMS * WIDTH + column;
  float before[STREAMS];
  float gates[STREAMS];
  UNROLLED (stream, STREAMS) {
    before[stream] = residual[stream * WIDTH];
    gates[stream] = a.gates ? a.gates[row * STREAMS + stream] : 1.f;
  }
  float sum = 0;
  if (SHARED_IS_UNGATED) {
    sum = a.shared[row * WIDTH + column];
  } else if (SHARED_FF != 0) {
    sum = sigmoid(a.shared_gate[row]) * a.shared[row * WIDTH + column];
  }
  results_ready.await();

  float results[USED] = {};
  UNROLLED (rank, USED) {
    if (computed_ranks >> rank & 1) {
      results[rank] = a.out[(row * USED + rank) * WIDTH + column];
    }
  }
  UNROLLED (rank, USED) {
    sum = fmaf(weights[rank], results[rank], sum);
  }
  if (block * THREADS + threadIdx.x < WIDTH) {
    UNROLLED (stream, STREAMS) {
      residual[stream * WIDTH] = fmaf(gates[stream], a.scale * sum, before[stream]);
    }
  }
}
