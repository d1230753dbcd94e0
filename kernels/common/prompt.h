// The arguments of each step of a prefill pass, in the manner of steps.h. The steps run on the GPU, for thousands of
// rows of one sequence at a time.
//
// - Activations are fp16 (u16), except for the residual and for whatever decides routes, gates and decay.
// - A null activation stands for the span's residual.
// - A field named `step` holds the arguments of the same operation in a decode window, for their weights and caches.
//   Its shapes are repeated beside it, because only a struct's own i32 fields become constants of its kernels.
#pragma once
#include "steps.h"

// The consecutive rows that a launch works on. Every step's arguments begin with it.
typedef struct {
  float* residual;  // of the first row
  i32 slot;
  i32 position;  // of the first row
  i32 count;
  i32 replay;  // as in Run
  i32 done;    // for a step that takes a few rows at a time, how many came before
  i32 row;     // the first row's index in the pass
} Span;

// Sets each stream of `out` to scale * table[token], with the token that is `ahead` positions after the row.
typedef struct {
  Span span;
  Matrix table;
  const i32* history;
  float* out;
  i32* seen;                 // as in DraftInput
  const Pictures* pictures;  // as in Embed
  const u16* picture_rows;   // [row][table.columns]: the host has copied those rows here that are a picture's
  float scale;
  i32 streams, pages;
  i32 ahead;
  i32 vocabulary, common;  // as in DraftInput
} PromptEmbed;

// Computes out[row][stream] = weight[stream] * rms(x[row][stream]).
typedef struct {
  Span span;
  const float* x;
  const float* weight;
  u16* out;
  float eps;
  i32 streams, width;
  i32 x_streams, weight_streams;  // either `streams`, or 1 if one serves them all
  i32 out_pitch;                  // the values from one stream of `out` to the next
} PromptNorm;

// An expert with no more picks than this in a chunk is computed in the arithmetic of exact.h, by the GPU or by the CPU
// pool. Any other is computed by the GPU's Products. So where an expert is decides nothing about its results.
enum { MOST_EXACT_PICKS = 16 };

// Some picks of one expert. In a list of tiles, the first only holds the number of the others.
typedef struct {
  i32 expert;
  i32 first;  // in the order by expert
  i32 count;
  u32 place;  // set only in a job of ExactExperts
} Tile;

// A row that is quantised for a Product is a series of slabs, the last of which is filled up with zeros. The quantiser
// is that of exact.h, so the codes are those that a window would multiply.
enum { SLAB_GROUPS = 2, SLAB_COLUMNS = 64 };

typedef struct {
  float step[SLAB_GROUPS];
  float code_sum[SLAB_GROUPS];  // for the weights' minima
} SlabScales;

typedef struct {
  u32 codes[SLAB_COLUMNS / 4];
  SlabScales scales;
} QuantisedSlab;

// Quantises the rows of x. With `tiles`, x is in the order by expert, and only the rows that a Product will read are
// taken.
typedef struct {
  Span span;
  const u16* x;
  QuantisedSlab* out;
  const Tile* tiles;
  const u32* places;
  i32 width;
  i32 used;  // as in Product
} QuantiseRows;

// Computes out = matrix x, or with `up`, out = silu(matrix x) * (up x). With `second_out` instead, `up` is a second
// matrix of the same type, whose product goes there. Then x is read only once for both.
//
// With `tiles`, the matrices are experts', and each expert whose place is not in VRAM is left out. If there is `up`, x
// is then by row and `out` is in the order by expert. Otherwise x is in that order, and `out` is by pick.
typedef struct {
  Span span;
  Matrix matrix, up;
  const u8* x;  // fp16, or with `in_int8` what QuantiseRows has made
  u8 *out, *second_out;
  const Tile* tiles;
  const i32* order;   // the picks, ordered by expert
  const u32* places;  // [expert], as in the expert table
  const u8* arena;
  u32 slot_offset;  // of `matrix` in an expert slot
  i32 float_out;    // whether `out` is floats, or else fp16
  i32 splits;       // out[row][split] has the product of one of this many equal parts of the columns
  i32 repeats;      // the inputs for each row of the span
  i32 used;         // the experts that a row picks, or 0 for a dense matrix
  i32 in_int8;
  i32 is_grouped;  // whether the matrix is block-diagonal: the splits' weights then lie one whole split after another
  i32 is_clamped;  // with `up`, as in Moe
  float limit;
} Product;

// Quantises the rows of x, for ExactExperts.
typedef struct {
  Span span;
  const u16* x;
  u8* packed_x;
  i32 width;
} PackRows;

// Computes out = down (silu(gate x) * (up x)) for each pick of each job. The matrices only give the experts' shapes.
typedef struct {
  Span span;
  Matrix gate, up, down;
  const u16* x;
  const u8* packed_x;
  float* hidden;  // [job][MOST_EXACT_PICKS][gate, up][gate.rows]
  u16* out;       // [pick][width]
  const Tile* jobs;
  const i32* order;  // as in Product
  const u8* arena;
  i32 used, width;
  i32 is_clamped;  // as in Moe
  float limit;
} ExactExperts;

// Does what lies between the products of a Mix, in two steps:
// 1. mix_low makes `low` and `gates` of the split products by down and inject.
// 2. mix_mean makes x of the normalised residual and of `logits`, which is the product of up and `low`.
typedef struct {
  Span span;
  const float *down, *inject;
  const u16 *normed, *logits;
  u16 *low, *x;
  float* gates;
  i32 streams, width, rank;
  i32 splits;  // as in Product
} PromptMix;

// Adds an operation's result to the residual:
//   residual[stream] += gates[stream] * scale * (sigmoid(y_gate) * y + the sum over the picks of weights * picked)
typedef struct {
  Span span;
  const float *y, *y_gate;
  const float* gates;
  const float* mixing;   // with mixes_streams, Sinkhorn's matrices, which are applied to the residual first
  const float* weights;  // [row][used]
  const u16* picked;     // [row][used][width]
  float scale;
  i32 streams, width, used;
  i32 mixes_streams;
} PromptAdd;

// Leaves the last `kept` rows of x in a ring of the slot's state (formulas.h), for the rows that follow the span.
typedef struct {
  Span span;
  const u16* x;
  float* ring;
  u64 slot_bytes;
  i32 width, ring_rows, kept;
} KeepRecent;

// Copies rows to or from RAM. Row n in RAM is row host_list[n] / used of x, or row n if there is no list.
typedef struct {
  Span span;
  u16* x;
  float* host_x;
  const i32* host_list;
  i32 width, used;
} HostRows;

// Brings a Product's `places` from RAM. A kernel does it, since a copy could wait behind the next layer's experts.
// It also lists the jobs of ExactExperts: the experts in VRAM that have few picks.
typedef struct {
  Span span;
  const u32 *host_places, *more_host_places;  // The second may be null. A place in VRAM from either is taken.
  u32* places;
  const Tile* by_expert;
  Tile* jobs;
  i32 experts;
} SetPlaces;

// DeltaNet takes a span in chunks of DELTA_ROWS. prompt_delta_net.cu has the formulas.
enum { DELTA_ROWS = 32, DELTA_SQUARE = 1024 };

// The normalised queries and keys of one chunk, for 32 channels of a key head.
typedef struct {
  u16 q[DELTA_SQUARE];
  u16 k[DELTA_SQUARE];
  u16 k_transposed[DELTA_SQUARE];
} DeltaKeys;

// What the recurrence needs of one chunk, for one value head.
typedef struct {
  u16 solved[DELTA_SQUARE];
  u16 scores[DELTA_SQUARE];
  float from_start[DELTA_ROWS];  // the decay from the chunk's start to each row
  float to_end[DELTA_ROWS];      // the decay from each row to the chunk's end
} DeltaChunk;

// Runs Gated DeltaNet between its projections. Unlike a window, it writes its rows into the state at once.
typedef struct {
  Span span;
  DeltaNet step;
  const u16 *qkv, *z;
  const float *beta, *alpha;
  DeltaKeys* keys;     // [chunk][key head][channel / 32]
  DeltaChunk* chunks;  // [chunk][value head]
  u16* values;         // [row / 4][column / 2][row % 4][column % 2], in whole chunks: first v, and then the output
  u16* out;
  i32 key_heads, value_heads;
  i32 key_size, value_size;
  i32 taps;
  i32 pending_rows, ring_rows;
  i32 silu_gate;
} PromptDeltaNet;

// Runs attention between its projections, in up to three steps: prepare, index and attend.
typedef struct {
  Span span;
  Attention step;
  u16 *q, *index_q;  // null if the keys and values are only to be stored
  u16* out;
  const u16 *k, *v, *index_k;
  float* scores;  // has room for only some of the span's rows, so the index step takes them in turns
  i32* selected;
  i32 heads, kv_heads, head_size;
  i32 gated;
  i32 key_type, value_type;
  i32 pages;
  i32 rotated, adjacent_pairs;
  i32 index_heads, index_size, index_ratio, index_budget;
  i32 ring_rows;
} PromptAttention;

// Brings one layer's part of the sequence's far pages (Attention), up to the span's end, from RAM to `to`.
typedef struct {
  Span span;
  Attention step;
  u8* to;
  i32 pages;
  i32 part_bytes;  // the layer's part of a page
} FarPages;

// Picks each row's experts, and orders the picks by expert.
typedef struct {
  Span span;
  const float* logits;
  float* weights;           // [row][used]
  i32 *picks, *host_picks;  // [row][used]: the expert of each pick
  i32* order;
  Tile* tiles;      // for the Products: each has as many picks as a block takes
  Tile* by_expert;  // [expert]: all its picks
  i32 experts, used;
  const float* bias;  // as in Moe
  float picks_scale;
  i32 is_biased;
} PromptRoute;

// Decodes the rows of the n-gram table that the host has read for a span. `rows` is in RAM, and has all heads of a
// token in one row.
typedef struct {
  Span span;
  Matrix rows;
  u16* out;
} PromptNgramRows;

// Does for a span what NgramMix does for a window.
typedef struct {
  Span span;
  NgramMix step;
  const u16 *key, *value;
  u16* normed;  // the inputs of the convolution
  i32 streams, width;
  i32 taps, dilation, ring_rows;
} PromptNgramMix;

// Moves the n-gram table's rows that the host has read for a span from RAM into the carried values (rows.h).
typedef struct {
  Span span;
  const u8* host_rows;
  u8* stored;
  u32 carried_bytes;
  i32 row_bytes;  // of all of a token's heads
} CarryTableRows;

// Decodes one Engram layer's part of those. `rows` is carried, and its row_bytes are those of that part.
typedef struct {
  Span span;
  Matrix rows;
  u16* out;
  u32 carried_bytes;
} PromptEngramRows;

// These run a decode step's own kernels on a span (rows.h).

typedef struct {
  Span span;
  Sinkhorn step;
} PromptSinkhorn;

typedef struct {
  Span span;
  EngramGate step;
} PromptEngramGate;
