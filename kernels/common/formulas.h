// Addresses and scalar formulas that the CPU's steps and the GPU's kernels share.
#pragma once
#include "exact.h"
#include "pictures.h"
#include "rope.h"
#include "steps.h"

// ---- A sequence's state ----

// Returns a sequence slot's own copy of what lies at `first` in slot 0.
INLINE float* of_slot(float* first, int slot, u64 slot_bytes) { return (float*)((u8*)first + slot * slot_bytes); }

// Short histories are rings indexed by position, long enough for a window's rows and what they look back at.
// A rejected draft's row is simply overwritten, so a ring needs no commit.
INLINE u32 ring_index(Row row, int back, int ring_rows) { return (u32)(row.position - back) % ring_rows; }

// Returns the values from `back` positions before a row, whose own values are at `own`. They are in the window or in
// the ring. Before the sequence's start there are none, and the result is null.
INLINE const float* recent(const float* own, const float* ring, Row row, int back, int ring_rows, int width) {
  if (back > row.position) return 0;
  return back <= row.earlier ? own - back * width : ring + ring_index(row, back, ring_rows) * width;
}

// ---- The KV cache ----
// A record is one token's key or value for one head: fp16 values, or codes followed by one fp16 step for each quant
// group. With four-bit codes, byte i of each four holds values i and i + 4 of eight. A pair is a key and its value.

enum {
  KV_GROUP_VALUES = 32,
  KV_Q4_BIAS = 8,  // a four-bit code is its value plus this
  KV_Q4_LARGEST_CODE = 15,
  KV_RECORD_ALIGNMENT = 8,  // for loads of eight 8-bit codes
  KV_PAIR_ALIGNMENT = 16,   // for the GPU's asynchronous copies
};

CONSTANT int kv_code_bytes(int type, int size) {
  if (type == KV_FP16) return 2 * size;
  return type == KV_INT8 ? size : size / 2;
}

CONSTANT int kv_record_bytes(int type, int size) {
  int step_bytes = type == KV_FP16 ? 0 : 2 * CEIL_DIV(size, KV_GROUP_VALUES);
  return ROUND_UP(kv_code_bytes(type, size) + step_bytes, KV_RECORD_ALIGNMENT);
}

CONSTANT int kv_pair_bytes(int key_type, int value_type, int size) {
  return ROUND_UP(kv_record_bytes(key_type, size) + kv_record_bytes(value_type, size), KV_PAIR_ALIGNMENT);
}

// Before four-bit rounding a head goes through a Hadamard transform, in pieces of this length. The transform spreads
// outliers, and is its own inverse. Queries are transformed as the keys are, and the result as the values are.
CONSTANT int kv_hadamard_length(int type, int size) {
  if (type != KV_Q4) return 1;
  if (size % 32 == 0) return 32;
  return size % 16 == 0 ? 16 : 8;
}

// Returns a value's four-bit code. `extreme` is the quant group's value of the largest magnitude, and gets code 0.
INLINE u32 four_bit_code(float x, float extreme) {
  if (extreme == 0) return KV_Q4_BIAS;
  float code_and_a_half = fmaf(x, -KV_Q4_BIAS / extreme, KV_Q4_BIAS + 0.5f);
  return (u32)MIN(code_and_a_half, (float)KV_Q4_LARGEST_CODE);
}

// Returns the key's record of a token. The value's record follows it.
INLINE u8* kv_record(const Attention* a, int page, int position, int head, int pair_bytes) {
  int far_page = a->far_kv ? page - (int)a->first_far : -1;
  u8* start = far_page < 0 ? a->kv + page * a->page_bytes : a->far_kv + far_page * a->far_bytes;
  return start + (head * PAGE_TOKENS + position % PAGE_TOKENS) * pair_bytes;
}

// ---- Sparse attention ----
// The indexer cuts a sequence into key blocks of `ratio` tokens. Once there are more than `budget` finished ones, a row
// attends to the best `budget` of them and to the unfinished one. A budget of 0 means that there is no indexer.

// Returns a key block's key, which is kept in the page of its last token.
INLINE u16* block_key(const Attention* a, const i32* page_table, int block, int ratio, int size) {
  int last_position = block * ratio + ratio - 1;
  u16* page_keys = (u16*)(a->index_keys + page_table[last_position / PAGE_TOKENS] * a->index_bytes);
  return page_keys + last_position % PAGE_TOKENS / ratio * size;
}

INLINE int is_sparse(int position, int ratio, int budget) { return budget != 0 && (position + 1) / ratio > budget; }

// Returns how many tokens the row at this position attends to.
INLINE int attended_count(int position, int ratio, int budget) {
  return is_sparse(position, ratio, budget) ? budget * ratio + (position + 1) % ratio : position + 1;
}

// Returns the position of the i-th of those tokens. `selected` lists the row's key blocks.
INLINE int attended_position(int i, const i32* selected, int position, int ratio, int budget) {
  if (!is_sparse(position, ratio, budget)) return i;
  int block = i < budget * ratio ? selected[i / ratio] : (position + 1) / ratio;
  return block * ratio + i % ratio;
}

// ---- Layers ----

// Returns the gate of an n-gram value: the sigmoid of the signed square root of its key's agreement with the residual.
INLINE float ngram_gate(float agreement) {
  const float least_magnitude = 1e-6f;  // as in the reference model
  float root = sqrtf(MAX(fabsf(agreement), least_magnitude));
  return sigmoid(agreement > 0 ? root : agreement < 0 ? -root : 0.f);
}

// Does the same for an Engram layer, where an agreement of 0 counts as positive.
INLINE float engram_gate(float agreement) {
  const float least_magnitude = 1e-6f;
  float root = sqrtf(MAX(least_magnitude, fabsf(agreement)));
  return sigmoid(agreement < 0 ? -root : root);
}

// ---- The biased router (is_biased in Moe) ----

INLINE float router_score(float logit) { return sqrtf(softplus(logit)); }

// Returns a pick's weight, given the sum of the scores of all its row's picks.
INLINE float biased_weight(float score, float total, float picks_scale) {
  const float least_total = 1e-20f;  // as in the reference model
  return picks_scale * score / (total + least_total);
}

// ---- Sampling ----

#define LEFT_OUT -1e30f  // the logit of a token outside the draft vocabulary
#define MASKED -1e34f    // the bias of a token that a mask forbids, below any that a request can give

// Returns whether a token is in the draft vocabulary (DraftInput in steps.h). With a `common` of 0, every token is.
INLINE int may_draw(const i32* seen, int common, int vocabulary, int token) {
  return common == 0 || token < common || seen[1 + vocabulary + token];
}

// A token's uses are its count in the reply, with this flag if it is among the last repeat_last_n tokens.
#define USED_LATELY 0x80000000u

INLINE float penalised(float logit, u32 uses, float repeat, float presence, float frequency) {
  u32 count = uses & ~USED_LATELY;
  if (uses & USED_LATELY) logit = logit > 0 ? logit / repeat : logit * repeat;
  return count != 0 ? logit - (presence + frequency * count) : logit;
}

// The output function of the SplitMix64 generator, and the step between its states.
#define SPLITMIX_STEP 0x9e3779b97f4a7c15ull

INLINE u64 splitmix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// Sampling takes the token with the largest logit / temperature + noise, which is the Gumbel-max method. The noise is a
// hash of seed, position and token, so a draw depends neither on the window that makes it nor on the order of a sum.
INLINE float sampling_noise(u64 seed, int position, int token) {
  u32 bits = splitmix(splitmix(seed) + ((u64)position << 32 | (u32)token) * SPLITMIX_STEP) >> 32;
  float minus_uniform = -(bits + 0.5f) * 0x1p-32f;
  return -logf(-log1pf(minus_uniform));
}
