// The arguments of each step of a decode window. The CUDA kernels and the CPU library take the same structs.
// kernels/ops mirrors each in Python, and tests/kernels/test_abi.py checks that the two agree.
//
// - A step's i32 fields are shapes and switches. CUDA kernels get them as upper-case constants and are compiled for
//   each combination, so a number that differs from layer to layer has another type.
// - Activations are float[row][...].
// - Fields named host_* point into RAM.
// - `handovers` is MAX_ROWS counters for the stages of one launch (cuda/signals.cuh), and all steps share them.
// - All the state of a sequence slot lies together, as do all the records of a KV page, and all its indexer keys. So
//   the axis [slot] has a stride of slot_bytes, and [page] one of page_bytes or index_bytes, where those are fields.
#pragma once
#include "window.h"

enum {
  MAX_MATRICES = 5,     // of one Project step
  CHUNK_TOKENS = 256,   // the sampler sums the vocabulary in chunks of this size
  MAX_PICTURES = 1024,  // of one sequence
};

// The formats of a key or a value in a KV page.
enum { KV_FP16 = 0, KV_INT8 = 1, KV_Q4 = 2 };

// A weight matrix. Each of its rows gives one result.
typedef struct {
  const u8* data;
  const u8* codebook;  // null unless the format has one
  i32 type;            // GGUF's number for the format (format_table.h)
  i32 rows, columns;
  i32 row_bytes;
} Matrix;

INLINE int matrix_bytes(const Matrix* matrix) { return matrix->rows * matrix->row_bytes; }

// One picture's rows in a sequence, line after line. pictures.h says what follows from them.
typedef struct {
  i32 first, end;  // positions
  i32 across;      // the rows in a line
  i32 time;        // M-RoPE's time of all its rows
  i32 time_after;  // that of the row at `end`
} PictureSpan;

// The pictures of one sequence slot, in order. The host writes them when a sequence enters the slot.
typedef struct {
  i32 count;
  PictureSpan span[MAX_PICTURES];
} Pictures;

// Copies the window and the placement to the device, and notes each row's token and page. With prefetch_blocks, it also
// starts the prefetcher.
typedef struct {
  const Window* host_window;
  const Choice* host_earlier;  // the choices of the window before, which hold any awaited tokens
  Window* window;
  const u32* host_placement;
  u32* placement;
  const Sampling* host_sampling;  // [slot]
  Sampling* sampling;             // on the GPU, gets the running slots' fields up to the biases
  i32* history;                   // [slot][pages * PAGE_TOKENS]: the token at each position
  i32* page_table;                // [slot][pages]
  Mailbox* mailbox;
  PrefetchSignals* prefetch_signals;
  const Guesses* guesses;  // [layer]
  i32 pages;               // of a sequence at its longest
  i32 placement_words;
  i32 prefetch_blocks;
} Begin;

// Sets each stream of the residual to scale * table[token], or for a picture's row to its host_picture_rows.
typedef struct {
  const Window* window;
  Matrix table;
  float* residual;               // [row][stream][table.columns]
  const Pictures* pictures;      // [slot], or null
  const u16* host_picture_rows;  // [row][table.columns], fp16
  float scale;
  i32 streams;
} Embed;

// Computes x = weight * rms(residual), where rms() divides a vector by its root mean square.
typedef struct {
  const Window* window;
  const float* residual;
  const float* weight;
  float* x;
  float eps;
  i32 width;
} Norm;

// Mixes the streams of the residual by hyper-connections. With n = norm * rms(residual) for each stream,
//   x     = the mean over the streams of n * sigmoid(up silu(down n / streams))
//   gates = 2 sigmoid(inject n / streams)
typedef struct {
  const Window* window;
  const float* residual;
  const float* norm;
  Matrix down;
  Matrix inject;  // has no rows in the mixer before a head
  Matrix up;
  float* partial;  // carries each stream's sums from the first product to the second
  float* x;        // [row][width]
  float* gates;    // [row][stream]
  u32* handovers;
  Mailbox* mailbox;
  float eps;
  i32 streams, width;
  i32 rank;  // the rows of `down`
} Mix;

enum {
  SINKHORN_STREAMS = 4,
  SINKHORN_LOGITS = 24,  // one for each stream's next pre, one for its gate, and one for each pair of streams
  SINKHORN_SLICE = 64,   // the columns that a block of the GPU sums
  SINKHORN_SUMS = 26,    // of a slice: its part of the logits, of the residual's squares and of x's squares
};

// Mixes the streams of the residual by manifold-constrained hyper-connections. With m = weights rms(residual), over all
// streams at once, and logits = scale * m + base, where each of the three kinds of logit has its own scale:
//   x           = norm * rms(the sum over s of pre[s] * residual[s])
//   pre         = sigmoid(logits) + mix_eps, which is for the next mixer
//   gates       = 2 sigmoid(logits)
//   residual[d] = the sum over s of C[s][d] * residual[s]
// C is a softmax of the logits over d, which `rounds` of Sinkhorn's iteration have made doubly stochastic.
//
// A pass only stores C. Its PromptAdd rewrites the residual anyway, and mixes the streams then.
typedef struct {
  const Window* window;
  float* residual;
  const float* weights;  // [SINKHORN_LOGITS][stream][width]
  const float *base, *scale;
  const float* norm;
  float* pre;      // carried (rows.h)
  float* partial;  // [row][slice][SINKHORN_SUMS]
  float* raw_x;    // on the GPU, x before its norm
  void* x;         // activations (rows.h)
  float* gates;
  float* mixing;  // in a pass, C for each row
  u32 carried_bytes;
  float eps, mix_eps;
  i32 width;
  i32 rounds;    // 0 before the head, where only x is made
  i32 is_first;  // whether no mixer has made `pre` yet, and x is made of stream 0 alone
} Sinkhorn;

// Multiplies by a block-diagonal matrix. Its rows are group_count equal parts, and part g takes the columns of x from
// g * matrix.columns on.
typedef struct {
  const Window* window;
  const float* x;
  Matrix matrix;
  float* out;
  u32 x_pitch;  // the values from one row of x to the next
  i32 group_count;
} ProjectGroups;

// Computes out[i] = scale * matrix[i] x, for each of a few matrices.
typedef struct {
  const Window* window;
  const float* x;
  const float* gates;  // if not null, weights the result in each stream of the residual
  Matrix matrix[MAX_MATRICES];
  float* out[MAX_MATRICES];
  float scale;
  i32 matrices;
  i32 streams;       // if not 0, out[0] is the residual, and the result is added to each of its streams
  i32 outputs_only;  // whether the rows are the window's outputs
  i32 repeats;       // the inputs for each row of the window
  const u8* packed;  // if is_packed, x as the step before has quantised it
  const i32* seen;   // with `common`, the draft vocabulary (DraftInput)
  i32 is_packed;
  i32 common;  // if not 0, only the results for the draft vocabulary are needed
} Project;

// Runs Gated DeltaNet between its projections.
//
// A window does not write its own rows into `state`, because some may be drafts that turn out wrong. Each row's update
// (key, delta, decay) waits in `pending`, and the sequence's next window replays those of the rows that were kept.
typedef struct {
  const Window* window;
  const float *qkv, *z, *beta, *alpha;     // the projections
  const float *conv, *a, *dt_bias, *norm;  // the weights
  float* state;                            // [slot][value head][key_size][value_size]
  float* pending;                          // [slot][value head][pending_rows][key_size + value_size + 4]
  float* ring;                             // [slot][ring_rows][channels]: recent qkv, by position
  float* out;
  u8* packed;  // if not null, the GPU leaves `out` here too, quantised
  u64 slot_bytes;
  float eps;
  i32 key_heads, value_heads;
  i32 key_size, value_size;
  i32 taps;  // of the convolution over qkv
  i32 pending_rows, ring_rows;
  i32 silu_gate;  // whether silu(z) gates the output, or else sigmoid(z)
} DeltaNet;

// Runs attention between its projections. If q is null, the step only stores the keys and values.
//
// With index_heads, the tokens are grouped in blocks of index_ratio. A row then attends to its best index_budget
// blocks, and to the unfinished block.
typedef struct {
  const Window* window;
  const i32* page_table;
  float* q;  // [row][head][head_size, and as much again for the gate if `gated`]
  const float *k, *v;
  const float *q_norm, *k_norm;   // null if the model has none
  const u64* frequencies;         // of RoPE, one for each pair of channels (rope.h)
  const Pictures* pictures;       // [slot], or null if the model has no vision tower
  u32 height_pairs, width_pairs;  // M-RoPE's sections
  u8* kv;                         // [page][kv head][token][key record, value record]
  u8* far_kv;  // if not null, the same for the pages from first_far on, which are far_bytes apart and mostly in RAM

  float* index_q;
  const float* index_k;
  const float *index_q_norm, *index_k_norm;
  float* index_ring;  // [slot][ring_rows][index_size]: recent raw keys, by position
  u8* index_keys;     // [page][block][index_size], fp16
  float* scores;      // [row][block]
  i32* selected;      // [row][index_budget], ascending

  float* partial;  // the result of each split, before they are joined
  float* out;
  u8* packed;  // as in DeltaNet
  u32* handovers;
  Mailbox* mailbox;

  u64 slot_bytes, page_bytes, index_bytes, far_bytes;
  u32 first_far;
  float eps;
  float scale;      // of the scores
  float rope_gain;  // multiplies the rotated channels
  i32 heads, kv_heads, head_size;
  i32 gated;
  i32 key_type, value_type;  // KV_FP16, KV_INT8 or KV_Q4
  i32 pages;
  i32 splits;          // the GPU shares a row's tokens among this many blocks of threads
  i32 rotated;         // the channels of a head that RoPE turns
  i32 adjacent_pairs;  // whether it turns (2i, 2i + 1), or else (i, i + rotated / 2)
  i32 index_heads, index_size, index_ratio, index_budget;
  i32 ring_rows;
} Attention;

// Says how the route step has divided one layer's experts. Moe.jobs has the hits, and then the fetches. An expert
// that has been prefetched completely counts among the hits here.
typedef struct {
  i32 hits, fetches;
  i32 cpu_picks;
  i32 prefetched_pieces;  // of the prefetch buffer, which have arrived
  u16 cpu_pick[1024];     // the picks that the CPU pool computes
} Plan;

// Computes the routed experts of a layer, in two steps that take the same arguments:
// 1. route picks each row's experts, makes the plan, and finishes the shared expert.
// 2. experts computes each pick's own row, and adds those rows to the residual in the order of their ranks. Beside a
//    GPU, the CPU pool only computes its picks.
typedef struct {
  const Window* window;
  const float* x;
  const float* logits;  // the router's
  const float* gates;   // as in Project

  // The shared expert is shared_down (silu(shared_x) * shared_up), and sigmoid(shared_gate) is its weight.
  const float *shared_x, *shared_up, *shared_gate;
  Matrix shared_down;
  float* shared;

  Matrix gate, up, down;                    // those of expert 0, in RAM
  u64 gate_stride, up_stride, down_stride;  // the bytes from one expert to the next
  u8* arena;                                // an expert slot holds gate, up and down, in that order
  u8* staging;                              // has slots for the fetches that do not land in the arena

  // If this is not null, the page-locked experts are copies in this memory, each laid out as an expert slot. It begins
  // with a u32 for each expert: the offset of its copy in SLOT_UNITs, or 0 if it has none.
  const u8* host_copies;

  // This layer's parts of the placement.
  const u32* table;
  const float* pcie_share;
  Landings* landings;

  // With prefetch_blocks, the next layer's router guesses its picks from this layer's x, and the likeliest misses
  // are copied into `next_prefetched`. The last layer has no next_router.
  Matrix next_router;
  float* next_logits;
  const u32* next_table;
  const u8* next_copies;
  const u8* next_weights[EXPERT_MATRICES];  // of expert 0, in RAM
  u64 next_strides[EXPERT_MATRICES];
  u32 next_bytes[EXPERT_MATRICES];
  u32 layer;
  PrefetchSignals* prefetch_signals;
  Guesses* guesses;  // [layer]
  u8* next_prefetched;

  Pick* picks;  // this layer's part of the trace's first row
  Job *jobs, *host_jobs;
  Plan* plan;
  u8* packed_x;  // x, quantised by the route step
  float* hidden;
  float* out;  // [pick][width]
  float *host_x, *host_out;
  float* residual;
  u32* handovers;
  Mailbox* mailbox;
  float scale;
  float margin;  // see substitute_from
  u32 ticket;
  u32 most_fetches;  // the slots in `staging`
  i32 experts;
  i32 used;  // the experts that a row picks
  i32 width;
  i32 layers;  // in a row of the trace
  i32 streams;
  i32 shared_ff;  // 0 if there is no shared expert
  i32 prefetch_blocks;

  // These two are lossy, and off at 0. From rank substitute_from on, an uncached pick gives way to the best cached
  // expert not yet picked, if that is within `margin` logits. An uncached expert that no row ranks above skip_from is
  // then left out.
  i32 substitute_from, skip_from;

  // Unless is_biased, a row picks the best logits, and weighs them by a softmax. Otherwise each expert has the score
  // sqrt(softplus(logit)). The row then picks by score + bias, and shares picks_scale out by the scores alone.
  const float *bias, *next_bias;
  float picks_scale;
  i32 is_biased;

  float limit, shared_limit;  // with is_clamped, of clamped_swiglu() in the routed experts and in the shared one
  i32 is_clamped;
  i32 shared_is_ungated;  // whether the shared expert's weight is 1
} Moe;

// Looks up each row's n-grams. The CPU pool hashes the row's last `order` tokens, and reads and decodes those rows of
// the table from the file. The GPU waits for that, and copies host_out to `out`.
typedef struct {
  const Window *window, *host_window;
  const Choice* host_earlier;
  Matrix table;
  u64 file_offset;                       // of the table
  const u64* host_multipliers;           // [order]
  const u64 *host_sizes, *host_offsets;  // [head]: its range of rows in the table
  i32* host_history;                     // as Begin's history
  float *host_out, *out;
  Mailbox* mailbox;
  u32 file;         // a file descriptor
  u32 reset_token;  // no n-gram reaches back across it
  i32 order, heads;
  i32 width;  // of all heads together
  i32 pages;

  // If this is not null, tokens are hashed as their entries here, and reset_token only stands in before the start.
  const i32* host_token_map;
  u32 layers;  // The heads are divided evenly among this many, each of which has its own `order` multipliers.
} NgramRows;

// Gates the n-gram value for each stream, convolves it over time, and adds it to the residual.
typedef struct {
  const Window* window;
  const float *key, *value;                               // the projections
  const float *key_norm, *query_norm, *conv_norm, *conv;  // the weights
  float* ring;                                            // [slot][ring_rows][streams * width]: recent inputs of conv
  float* residual;
  u64 slot_bytes;
  float eps;
  i32 streams, width;
  i32 taps;
  i32 dilation;  // the rows from one tap to the next
  i32 ring_rows;
} NgramMix;

// Adds an Engram layer's value to each stream of the residual, as far as that stream's key agrees with the stream.
typedef struct {
  const Window* window;
  const void* keys_and_value;  // activations (rows.h): [row][a key for each stream, and then the value][width]
  const float* weight;         // [stream][width], of each channel in the agreement
  float* residual;
  float eps;
  i32 streams, width;
} EngramGate;

// The sampler's summary of CHUNK_TOKENS logits.
typedef struct {
  float top;           // the largest logit
  float total;         // the sum of exp(logit - top)
  float adjusted_top;  // the largest adjusted logit
} Chunk;

// Draws or scores a token for each output.
typedef struct {
  const Window* window;
  float* logits;
  float* adjusted;  // the logits after biases, penalties and the mask
  Chunk* chunks;    // [output][CEIL_DIV(vocabulary, CHUNK_TOKENS)]
  const i32* history;
  const Sampling *host_sampling, *sampling;  // as in Begin
  const u32* host_masks;                     // [output][CEIL_DIV(vocabulary, 32)], a bit for each token
  Choice* host_choices;                      // [output]
  const i32* seen;                           // with `common`, the draft vocabulary (DraftInput)
  i32 vocabulary, pages;
  i32 common;  // if not 0, only the draft vocabulary is drawn from
  i32 ahead;   // 1 for the draft layer, which then draws with the noise of the row that will check it
} Sample;

// Makes the window for one depth of the draft chain, from the window before it and its choices (draft_window.h).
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

// Makes the input of the draft layer's first projection. x[row][stream] has two halves:
//   embedding_norm * rms(embedding[row])
//   residual_norm[stream] * rms(residual[source][stream]), where `source` is the Row's
//
// The draft vocabulary is the first `common` tokens, and any other that a row has had. `seen` holds the number of those
// others, then their list, and from 1 + vocabulary on a flag for each token.
typedef struct {
  const Window* window;
  const float *embedding, *embedding_norm;
  const float *residual, *residual_norm;
  float* x;
  i32* seen;
  float eps;
  i32 streams, width;
  i32 vocabulary, common;
} DraftInput;

// Copies the window's rows of a buffer between VRAM and RAM, where one stage hands them to the next (window.h).
typedef struct {
  const Window* window;
  const u32* source;
  u32* copy;
  u32 row_words;
} CopyRows;

// Sends the trace to the host and ends the window. The draft layer's picks, as Pick[depth][row][rank], come first.
typedef struct {
  const Window* window;
  const Pick* picks;
  Pick* host_picks;
  Mailbox* mailbox;
  i32 draft_picks;  // of all depths
  i32 row_picks;    // of one of the model's rows, in all layers
} Finish;
