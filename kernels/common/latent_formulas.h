// The addresses and counts of latent attention (latent.h) that the CPU's steps and the GPU's kernels share.
//
// Shapes are parameters, so that the kernels can give them as constants.
#pragma once
#include "formulas.h"
#include "latent.h"
#include "rows.h"

// ---- The caches ----

INLINE u16* recent_key(const Latent* a, int slot, int position, int ring_rows, int size) {
  return (u16*)((u8*)a->recent_keys + slot * a->slot_bytes) + position % ring_rows * size;
}

// `page_table` is the sequence's own.
INLINE u16* compressed_row(const Latent* a, const i32* page_table, int row, int ratio, int size) {
  int page = page_table[row * ratio / PAGE_TOKENS];
  int far_page = a->far_compressed ? page - (int)a->first_far : -1;
  u8* start = far_page < 0 ? a->compressed + page * a->page_bytes : a->far_compressed + far_page * a->far_bytes;
  return (u16*)start + row % (PAGE_TOKENS / ratio) * size;
}

INLINE u16* compressed_key(const Latent* a, const i32* page_table, int row, int ratio, int size) {
  u8* start = a->compressed_keys + page_table[row * ratio / PAGE_TOKENS] * a->index_bytes;
  return (u16*)start + row % (PAGE_TOKENS / ratio) * size;
}

// ---- Compressed rows ----

INLINE int completes_row(int position, int ratio) { return (position + 1) % ratio == 0; }

// Returns how many compressed rows a token can see, among them any that it completes itself.
INLINE int visible_rows(int position, int ratio) { return ratio == 0 ? 0 : (position + 1) / ratio; }

// Returns one channel of the compressed row of two tokens, before its norm.
INLINE float pooled_pair(float first, float first_gate, float second, float second_gate) {
  float first_share = sigmoid(first_gate - second_gate);
  return first_share * first + (1.f - first_share) * second;
}

// ---- The indexer ----

// Returns whether some blocks of the visible rows are no candidates.
INLINE int has_too_many_blocks(int visible, int size, int budget) { return visible > budget * size; }

// Returns how many rows the candidates hold then. The last candidate is the newest block, which may be unfinished.
INLINE int candidate_rows(int visible, int size, int budget) { return (budget - 1) * size + (visible - 1) % size + 1; }

// Returns the i-th of those rows.
INLINE int candidate_row(const i32* candidates, int i, int size) { return candidates[i / size] * size + i % size; }
