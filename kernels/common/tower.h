// The arguments of the vision tower's steps, in the manner of prompt.h. They run on the GPU and on the CPU, and so does
// the dense Product between them. tower_formulas.h has what the two sides share.
//
// - A span's rows are one picture's patches, or after the merger its tokens. Only span.count is used.
// - The four patches of a token are consecutive: top left, top right, bottom left, bottom right.
// - `across` is the number of patches in a line of the picture.
// - Activations are fp16 (u16). The residual and every sum are floats, since a tower's sums can exceed fp16.
#pragma once
#include "prompt.h"

enum {
  PATCH_SIDE = 16,  // in pixels
  MERGE_SIDE = 2,   // the patches along the side of a token
  COLOURS = 3,
};

enum { ACTIVATION_NONE = 0, ACTIVATION_TANH_GELU = 1, ACTIVATION_ERF_GELU = 2 };

// Cuts a picture into patches: out[patch][colour][y][x] = (pixel / 255 - mean) / deviation.
typedef struct {
  Span span;
  const u8* pixels;  // [y][x][colour]
  u16* out;
  float mean[COLOURS], deviation[COLOURS];
  u32 across;
} TowerPatches;

// Sets residual = y + the position table, which is stretched over the picture with its corners on the picture's.
typedef struct {
  Span span;
  const float* y;
  const float* table;  // [side][side][width]
  float* residual;
  u32 across;
  i32 side, width;
} TowerPlace;

// Adds y + y_bias to the residual, and then sets out = weight * (residual - mean) / deviation + bias.
typedef struct {
  Span span;
  const float *y, *y_bias;
  const float *weight, *bias;
  float* residual;
  u16* out;
  float eps;
  i32 width;
} TowerAddNorm;

// Sets x = activation(x + bias).
typedef struct {
  Span span;
  u16* x;
  const float* bias;
  i32 width;
  i32 activation;
} TowerActivate;

// Adds the bias to qkv, turns queries and keys by their patch's line and column, and attends from each patch to all.
typedef struct {
  Span span;
  const u16* qkv;  // [patch][q, k or v][head][head_size]
  const float* bias;
  u8 *queries, *pairs;  // the GPU's copies of the queries, and of the keys and values, in its tensor cores' order
  u16* out;
  u32 across;
  i32 heads, head_size;
} TowerAttention;
