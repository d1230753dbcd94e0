// Guesses which experts the next layer will miss, and has the prefetcher start on them (prefetch.cuh).
//
// The route step has applied the next layer's router to this layer's input. The higher an expert ranks by those logits
// in any row, the likelier it is to be picked.
#pragma once
#include "choose.cuh"
#include "prefetch.cuh"

// An expert that ranks lower than this in every row is hardly ever picked, and PCIe is better left to the swaps.
constexpr u32 GUESSED_RANKS = 2 * USED;

// One warp raises the merit of each of a row's best fetchable experts to the number of guessed ranks below it.
INLINE void rate_row(const float* logits, const float* bias, const u32* places, u32* merits) {
  constexpr int LANE_EXPERTS = CEIL_DIV(EXPERTS, WARP_SIZE);
  u64 keys[LANE_EXPERTS];
  u32 fetchable = 0;  // a bit for each of those
  UNROLLED (i, LANE_EXPERTS) {
    u32 expert = WARP_SIZE * i + LANE;
    keys[i] = expert < EXPERTS ? ranked(expert_merit(logits, bias, expert), expert) : 0;
    fetchable |= (expert < EXPERTS && places[expert] == AT_LOCKED ? 1 : 0) << i;
  }
  u64 last_best = ~0ull;
#pragma unroll 1
  for (int guess = 0; guess < MAX_GUESSES; guess++) {
    u64 best = 0;
    UNROLLED (i, LANE_EXPERTS) {
      if (fetchable >> i & 1 && keys[i] < last_best) {
        best = MAX(best, keys[i]);
      }
    }
    best = warp_max(best);
    float better = 0;
    UNROLLED (i, LANE_EXPERTS) {
      better += keys[i] > best ? 1 : 0;
    }
    u32 rank = lane_sum(better);
    if (best == 0 || rank >= GUESSED_RANKS) {
      return;
    }
    if (LANE == 0) {
      atomicMax(merits + ranked_index(best), GUESSED_RANKS - rank);
    }
    last_best = best;
  }
}

// One warp writes the experts of the most merit as the guesses. Lane n takes the nth of their matrices.
INLINE void write_guesses(const Moe& a, const u32* merits, Guesses* guesses) {
  u32 lane_guess = LANE / EXPERT_MATRICES;
  u32 lane_matrix = LANE % EXPERT_MATRICES;
  int lane_expert = -1;
  u64 last_best = ~0ull;
#pragma unroll 1
  for (int guess = 0; guess < MAX_GUESSES; guess++) {
    u64 best = 0;
    FOR_LANES (expert, EXPERTS) {
      u64 key = (u64)merits[expert] << WORD_BITS | (u32)~expert;
      if (merits[expert] != 0 && key < last_best) {
        best = MAX(best, key);
      }
    }
    last_best = warp_max(best);
    if (guess == lane_guess && last_best != 0) {
      lane_expert = ranked_index(last_best);
    }
  }
  if (lane_guess >= MAX_GUESSES) {
    return;
  }

  GuessedMatrix matrix = {};
  u32 copy = lane_expert >= 0 ? locked_copy_of(a.next_copies, lane_expert) : 0;
  u32 expert_bytes = 0;
  u32 expert_pieces = 0;
  UNROLLED (m, EXPERT_MATRICES) {
    if (m == lane_matrix && lane_expert >= 0) {
      const u8* in_file = a.next_weights[m] + lane_expert * a.next_strides[m];
      matrix = {.source = locked_matrix(a.next_copies, copy, expert_bytes, in_file),
                .bytes = a.next_bytes[m],
                .first_piece = expert_pieces};
    }
    expert_bytes += a.next_bytes[m];
    expert_pieces += pieces_for(a.next_bytes[m]);
  }
  matrix.first_piece += lane_guess * expert_pieces;
  matrix.target = a.next_prefetched + matrix.first_piece * PIECE_BYTES + line_skew(matrix.source);
  guesses->matrix[LANE] = matrix;
  guesses->expert[lane_guess] = lane_expert;
}

// The whole block makes the next layer's guesses. await_fetches() waits until PCIe is free.
template <class AwaitFetches>
INLINE void guess_next_misses(const Moe& a, AwaitFetches await_fetches) {
  static_assert(EXPERTS * sizeof(u32) <= SHARED_BYTES);
  u32* merits = (u32*)dynamic_shared();
  FOR_THREADS (expert, EXPERTS) {
    merits[expert] = 0;
  }
  __syncthreads();
  int rows = *a.pcie_share > 0 ? a.window->rows : 0;
  for (int row = WARP; row < rows; row += WARPS) {
    rate_row(a.next_logits + row * EXPERTS, a.next_bias, a.next_table, merits);
  }
  __syncthreads();
  if (WARP == 0) {
    write_guesses(a, merits, a.guesses + a.layer + 1);
  }
  // A step that is run again, as in the self-test, must not find the progress of its first run.
  FOR_THREADS (warp, PREFETCH_WARPS) {
    store_signal(a.prefetch_signals->progress + warp, 0);
  }
  await_fetches();
  __syncthreads();
  if (threadIdx.x == 0) {
    fence();
    store_signal(&a.prefetch_signals->request, start_request(a.window, a.layer + 1));
  }
}
