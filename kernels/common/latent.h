// The arguments of the steps of latent attention, in the manner of steps.h. rows.h says how they also serve a pass.
//
// All heads share one vector for each token, which is both its key and its value. A row attends to
// 1. a sink for each head, which is a score without a value;
// 2. the keys of its last sliding_window tokens, which are in a ring of the sequence's state;
// 3. if `ratio` is not 0, the best index_budget of the compressed rows, each of which stands for `ratio` tokens.
//
// Only some layers make compressed rows, and only some choose among them. The layers that follow use both as they are.
// RoPE turns neighbouring channels among the last `rotated` of a vector. The result is turned back by its own position.
#pragma once
#include "prompt.h"

// An indexer's part in the choice of candidates. Those are the blocks of candidate_size compressed rows that hold the
// best scores, and the newest block.
enum { CANDIDATES_IGNORED = 0, CANDIDATES_MADE = 1, CANDIDATES_USED = 2 };

// The steps take the same struct, in this order, and each leaves out what it does not need:
// 1. latent_keys normalises the low-rank query, and stores the key. If it `compresses`, it stores compressed rows too.
// 2. index_keys stores the indexer's key of each new compressed row.
// 3. index_queries rotates the indexer's queries.
// 4. index_choose scores each compressed row as the sum over the heads of index_weights * relu(query . key).
// 5. latent_attend attends.
typedef struct {
  const Window* window;
  const i32* page_table;
  const u64* frequencies;  // rope.h

  // The caches. All but `ring` are fp16.
  u16* recent_keys;  // [slot][ring_rows][head_size], by position
  u16* span_keys;    // in a pass, which the ring cannot hold: the keys from sliding_window - 1 rows before the span on
  float* ring;       // [slot][pair_rows][raw_value, raw_gate][head_size], by position, for a ratio of 2
  u8* compressed;    // [page][PAGE_TOKENS / ratio][head_size]
  u8* far_compressed;   // as far_kv in Attention
  u8* compressed_keys;  // [page][PAGE_TOKENS / ratio][index_size]

  // A compressed row is the normalised raw_value of its token. That of two tokens mixes theirs, by a softmax over their
  // raw_gate in each channel.
  const float *raw_query, *raw_key, *raw_value, *raw_gate;
  const float *query_norm, *key_norm, *compressed_norm;
  void* low_query;  // activations
  void* pooled;     // activations: the compressed row that a row completes, before RoPE, or else zeros

  const float *raw_index_key, *index_key_norm;
  const void* raw_index_queries;  // activations
  u16* index_queries;             // [row][index head][index_size]
  const float* index_weights;     // [row][index head]
  float* scores;                  // [row][row_scores], of which a pass has room for only some rows at a time
  i32* chosen;                    // carried: [index_budget], ascending; unset while all compressed rows fit
  i32* candidates;                // carried: [candidate_budget], likewise

  const void* q;  // activations
  const float* sinks;
  float* partial;  // in a window, the result of each split, before they are joined
  void* out;       // activations; in a pass, this may be q

  u64 slot_bytes, page_bytes, index_bytes, far_bytes;
  u32 first_far;
  u32 carried_bytes;
  float eps;
  i32 heads, head_size, rotated;
  i32 sliding_window, ring_rows;
  i32 ratio, pages;
  i32 query_rank;
  i32 compresses, pair_rows;
  i32 index_heads, index_size, index_budget;
  i32 candidate_role, candidate_size, candidate_budget;
  i32 most_scores;  // of one row, rounded up
  i32 row_scores;   // those, the scores of their blocks, and what else RowScores in latent_indexer.cu has
} Latent;

typedef struct {
  Span span;
  Latent step;
} PromptLatent;
