// The arguments of each step of a forward pass, the same for both back ends. abi.py reads these declarations.
//
// A step's i32 fields are shapes and switches. CUDA kernels get them as upper-case constants, so whatever differs
// from layer to layer has another type. Activations are float[row][...]. Fields named host_* point into RAM.
// All the state of a slot lies together, as do all the records of a KV page and all its indexer keys. So [slot] steps
// by slot_bytes, and [page] by page_bytes or index_bytes, in the structs that have those.
#pragma once
#include "window.h"

enum { MAX_MATRICES = 5, KV_FP16 = 0, KV_INT8 = 1, KV_Q4 = 2, CHUNK_TOKENS = 256 };

typedef struct {
  const u8 *data, *codebook;
  i32 type, rows, columns, row_bytes;
} Matrix;

// Brings the window to the device, and notes each row's token and page.
typedef struct {
  const Window* host_window;
  const Choice* host_earlier;
  Window* window;
  const u32* host_placement;
  u32* placement;
  const Sampling* host_sampling;  // [slot]
  Sampling* sampling;             // on the GPU, gets the running slots' fields before the biases
  i32 *history, *page_table;      // [slot][pages * PAGE_TOKENS], [slot][pages]
  i32 pages, placement_words;
} Begin;

// residual[s] = scale * table[token]
typedef struct {
  const Window* window;
  Matrix table;
  float* residual;
  float scale;
  i32 streams;
} Embed;

// x = weight * rms(residual)
typedef struct {
  const Window* window;
  const float *residual, *weight;
  float* x;
  float eps;
  i32 width;
} Norm;

// Hyper-connections: with n = norm * rms(residual) per stream,
// x = mean(n * sigmoid(up silu(down n / streams))) and gates = 2 sigmoid(inject n / streams).
typedef struct {
  const Window* window;
  const float *residual, *norm;
  Matrix down, inject, up;  // inject has no rows in the last mixer
  float *partial, *x, *gates;
  float eps;
  i32 streams, width, rank;
} Mix;

// out[i] = scale * matrix[i] x. If `streams`, out[0] is the residual, and the
// result is added to each stream, times its gate if there are gates. If `outputs_only`, the rows are the outputs.
typedef struct {
  const Window* window;
  const float *x, *gates;
  Matrix matrix[MAX_MATRICES];
  float* out[MAX_MATRICES];
  float scale;
  i32 matrices, streams, outputs_only;
  i32 repeats;       // inputs for each row of the window
  const u8* packed;  // if is_packed, x as the step before has quantised it
  const i32* seen;   // if `common`, only the results for the draft vocabulary are needed (DraftInput)
  i32 is_packed, common;
} Project;

// Gated DeltaNet between its projections. A window does not write its own rows into `state`: each row's update
// (key, delta, decay) waits in `pending`, and the sequence's next window replays those that were kept.
typedef struct {
  const Window* window;
  const float *qkv, *z, *beta, *alpha;
  const float *conv, *a, *dt_bias, *norm;
  float* state;    // [slot][value head][key_size][value_size]
  float* pending;  // [slot][value head][pending_rows][key_size + value_size + 4]
  float* ring;     // [slot][ring_rows][channels]: recent qkv, by position
  float* out;
  u8* packed;  // if not null, the GPU leaves `out` here too, quantised
  u64 slot_bytes;
  float eps;
  i32 key_heads, value_heads, key_size, value_size, taps, pending_rows, ring_rows;
  i32 silu_gate;  // whether silu(z) gates the output, or sigmoid(z)
} DeltaNet;

// Attention between its projections. With index_heads, a row attends to its best index_budget blocks of
// index_ratio tokens, and to the unfinished block. Without q, the step only stores the keys and values.
typedef struct {
  const Window* window;
  const i32* page_table;
  float* q;  // [row][head][head_size, and as much again for the gate if `gated`]
  const float *k, *v, *q_norm, *k_norm, *frequencies;
  u8* kv;      // [page][kv head][token][key record, value record]
  u8* far_kv;  // if not null, the same for the pages from first_far on, far_bytes apart and mostly in RAM
  float* index_q;
  const float *index_k, *index_q_norm, *index_k_norm;
  float* index_ring;  // [slot][ring_rows][index_size]: recent raw keys, by position
  u8* index_keys;     // [page][block][index_size], fp16
  float* scores;      // [row][block]
  i32* selected;      // [row][index_budget], ascending
  float *partial, *out;
  u8* packed;  // as in DeltaNet
  u64 slot_bytes, page_bytes, index_bytes, far_bytes;
  u32 first_far;
  float eps, scale;
  i32 heads, kv_heads, head_size, gated, key_type, value_type, pages, splits;
  i32 rotated, adjacent_pairs;  // RoPE turns (2i, 2i + 1) if adjacent_pairs, else (i, i + rotated / 2)
  i32 index_heads, index_size, index_ratio, index_budget, ring_rows;
} Attention;

// `jobs` has the hits, then the fetches.
typedef struct {
  i32 hits, fetches, cpu_picks, padding;
  u16 cpu_pick[1024];
} Plan;

// The routed experts of a layer, for three steps: route picks and plans and finishes the shared expert, experts
// computes each pick's own row, and combine sums those in rank order into the residual.
typedef struct {
  const Window* window;
  const float *x, *logits, *gates;
  const float *shared_x, *shared_up, *shared_gate;  // shared = shared_down (silu(shared_x) * shared_up)
  Matrix shared_down;
  float* shared;
  Matrix gate, up, down;  // of expert 0, in RAM
  u64 gate_stride, up_stride, down_stride;
  u8 *arena, *staging;  // a slot holds gate, up, down; the fetches that do not land have slots in staging
  const u32* table;
  const float* pcie_share;
  Landings* landings;
  Pick* picks;  // this layer's part of the trace's first row
  Job *jobs, *host_jobs;
  Plan* plan;
  u8* packed_x;
  float *hidden, *out, *host_x, *host_out, *residual;
  Mailbox* mailbox;
  float scale, margin;
  u32 ticket, most_fetches;
  i32 experts, used, width, layers, streams, shared_ff;
  // Lossy, and off at 0. From rank substitute_from on, an uncached pick gives way to the best cached expert not yet
  // picked, if that is within `margin` logits. An uncached expert that no row ranks above skip_from is then left out.
  i32 substitute_from, skip_from;
} Moe;

// The pool hashes each row's last `order` tokens, and reads and decodes those rows of the table in the file.
typedef struct {
  const Window *window, *host_window;
  const Choice* host_earlier;
  Matrix table;
  u64 file_offset;
  const u64 *host_multipliers, *host_sizes, *host_offsets;
  i32* host_history;  // as Begin's history
  float *host_out, *out;
  Mailbox* mailbox;
  u32 file, reset_token;
  i32 order, heads, width, pages;
} NgramRows;

// Gates the n-gram value per stream, convolves it over time and adds it to the residual.
typedef struct {
  const Window* window;
  const float *key, *value, *key_norm, *query_norm, *conv_norm, *conv;
  float *ring, *residual;
  u64 slot_bytes;
  float eps;
  i32 streams, width, taps, dilation, ring_rows;
} NgramMix;

typedef struct {
  float top, total, adjusted_top;  // the largest logit, the sum of exp(logit - top), the largest adjusted logit
} Chunk;

typedef struct {
  const Window* window;
  float *logits, *adjusted;
  Chunk* chunks;  // [output][CEIL_DIV(vocabulary, CHUNK_TOKENS)]
  const i32* history;
  const Sampling *host_sampling, *sampling;  // as in Begin
  const u32* host_masks;                     // [output][CEIL_DIV(vocabulary, 32)], a bit for each token
  Choice* host_choices;                      // [output]
  const i32* seen;                           // if `common`, only the draft vocabulary is drawn from (DraftInput)
  i32 vocabulary, pages, common;
  i32 ahead;  // 1 for the draft layer, which then draws with the noise of the row that will check it
} Sample;

// Makes the window for step `depth` of the draft layer from the window before it and its choices (draft_window.h).
typedef struct {
  const Window* window;
  Window* next;
  const Choice* host_choices;
  i32 *history, *page_table;
  Mailbox* mailbox;
  float least_logprob;  // a less likely draft ends its chain
  u32 depth;
  i32 pages;
} DraftWindow;

// x[row][stream] = embedding_norm * rms(embedding[row]), then residual_norm[stream] * rms(residual[source][stream])
//
// The draft vocabulary is the first `common` tokens, and any other that a row has had. `seen` holds the number of those
// others, their list, and from 1 + vocabulary on a flag for each token.
typedef struct {
  const Window* window;
  const float *embedding, *embedding_norm, *residual, *residual_norm;
  float* x;
  i32* seen;
  float eps;
  i32 streams, width, vocabulary, common;
} DraftInput;

// Sends the trace home and ends the window. The draft layer's picks, Pick[depth][row][rank], come first.
typedef struct {
  const Window* window;
  const Pick* picks;
  Pick* host_picks;
  Mailbox* mailbox;
  i32 draft_picks, row_picks;
} Finish;
