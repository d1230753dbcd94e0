// The arguments of a prompt pass's steps, in the manner of steps.h. They run on the GPU, for thousands of rows of one
// sequence at a time. Activations are fp16 (u16), but for the residual and for what decides routes, gates and decay.
#pragma once
#include "steps.h"

// The rows of a launch.
typedef struct {
  float* residual;  // of the first
  i32 slot, position, count;
  i32 replay;  // as in Run
  i32 done;    // for a step that takes a few rows at a time, how many came before
  i32 padding;
} Span;

// out[s] = scale * table[the token `ahead` positions on]. Here and below, a null activation is the residual.
typedef struct {
  Span span;
  Matrix table;
  const i32* history;
  float* out;
  i32* seen;  // as in DraftInput
  float scale;
  i32 streams, pages, ahead, vocabulary, common;
} PromptEmbed;

// out[row][s] = weight[s] * rms(x[row][s]), where x and weight may have one stream for all.
typedef struct {
  Span span;
  const float *x, *weight;
  u16* out;
  float eps;
  i32 streams, width, x_streams, weight_streams, out_pitch;
} PromptNorm;

// Up to tile_rows picks of one expert, from `first` on in the order by expert. Tile 0 holds the number of the others.
typedef struct {
  i32 expert, first, count, padding;
} Tile;

// out = matrix x, or with `up`, silu(matrix x) * (up x). With `splits`, out[row][split] has the products of equal parts
// of the columns. With `tiles` the matrices are experts', and those whose place is not in VRAM are left out. Then x is
// by row and out in the order by expert if there is `up`, and otherwise x is in that order and out by pick.
typedef struct {
  Span span;
  Matrix matrix, up;
  const u16* x;
  u8* out;
  const Tile* tiles;
  const i32* order;
  const u32* places;
  const u8* arena;
  u32 slot_offset;
  i32 float_out, splits, repeats, used;
} Product;

// The two middle parts of Mix: low and gates from the split products, and x from the normed residual and up's product.
typedef struct {
  Span span;
  const float *down, *inject;
  const u16 *normed, *logits;
  u16 *low, *x;
  float* gates;
  i32 streams, width, rank, splits;
} PromptMix;

// residual[s] += gates[s] * scale * (sigmoid(y_gate) * y + the weighted results of the row's picks)
typedef struct {
  Span span;
  const float *y, *y_gate, *gates, *weights;
  const u16* picked;
  float scale;
  i32 streams, width, used;
} PromptAdd;

// Leaves the last `kept` rows of x in a ring (formulas.h), for the rows that follow the span.
typedef struct {
  Span span;
  const u16* x;
  float* ring;
  u64 slot_bytes;
  i32 width, ring_rows, kept;
} KeepRecent;

// Row n in RAM is row list[n] / used of x, or row n without a list.
typedef struct {
  Span span;
  u16* x;
  float* host_x;
  const i32* host_list;
  i32 width, used;
} HostRows;

// Brings a table of Product's places from RAM. A copy could wait behind those of the next layer's experts.
typedef struct {
  Span span;
  const u32* host_places;
  u32* places;
  i32 experts;
} SetPlaces;

// DeltaNet takes a span in chunks of DELTA_ROWS. prompt_delta_net.cu has the formulas.
enum { DELTA_ROWS = 32, DELTA_SQUARE = 1024 };

// Of a chunk and 32 of a key head's channels, normalised.
typedef struct {
  u16 q[DELTA_SQUARE], k[DELTA_SQUARE], k_transposed[DELTA_SQUARE];
} DeltaKeys;

// Of a chunk and a value head.
typedef struct {
  u16 solved[DELTA_SQUARE], scores[DELTA_SQUARE];
  float from_start[DELTA_ROWS], to_end[DELTA_ROWS];
} DeltaChunk;

typedef struct {
  Span span;
  DeltaNet step;  // of the windows, for its weights and state
  const u16 *qkv, *z;
  const float *beta, *alpha;
  DeltaKeys* keys;     // [chunk][key head][channel / 32]
  DeltaChunk* chunks;  // [chunk][value head]
  u16* values;         // [row / 4][column / 2][row % 4][column % 2], in whole chunks: v, and then o
  u16* out;
  i32 key_heads, value_heads, key_size, value_size, taps, pending_rows, ring_rows, silu_gate;
} PromptDeltaNet;

typedef struct {
  Span span;
  Attention step;
  u16 *q, *index_q, *out;
  const u16 *k, *v, *index_k;
  float* scores;
  i32* selected;
  i32 heads, kv_heads, head_size, gated, key_type, value_type, pages, rotated, adjacent_pairs;
  i32 index_heads, index_size, index_ratio, index_budget, ring_rows;
} PromptAttention;

// Brings a layer's part of the sequence's far pages (Attention), up to the span's end, from RAM to `to`.
typedef struct {
  Span span;
  Attention step;
  u8* to;
  i32 pages, part_bytes;
} FarPages;

// Picks each row's experts, and orders the picks by expert.
typedef struct {
  Span span;
  const float* logits;
  float* weights;
  i32 *picks, *host_picks, *order;
  Tile* tiles;
  i32 experts, used;
} PromptRoute;

// For the pool, which fills step.host_out.
typedef struct {
  Span span;
  NgramRows step;
} PromptNgramRows;

typedef struct {
  Span span;
  NgramMix step;
  const u16 *key, *value;
  u16* normed;
  i32 streams, width, taps, dilation, ring_rows;
} PromptNgramMix;
