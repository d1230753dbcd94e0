// The scalar formulas of the vision tower's steps (tower.h), which the CPU and the GPU share.
#pragma once
#include "exact.h"
#include "tower.h"

enum {
  PATCH_PIXELS = PATCH_SIDE * PATCH_SIDE,
  PATCH_VALUES = COLOURS * PATCH_PIXELS,
  TOKEN_PATCHES = MERGE_SIDE * MERGE_SIDE,
};

enum { QUERY_PART = 0, KEY_PART = 1, VALUE_PART = 2, QKV_PARTS = 3 };

// Where a patch lies in its picture, counted in patches.
typedef struct {
  int line, column;
} PatchPlace;

INLINE PatchPlace place_of_patch(int patch, int across) {
  int token = patch / TOKEN_PATCHES;
  int corner = patch % TOKEN_PATCHES;
  int tokens_across = across / MERGE_SIDE;
  PatchPlace place = {
      .line = token / tokens_across * MERGE_SIDE + corner / MERGE_SIDE,
      .column = token % tokens_across * MERGE_SIDE + corner % MERGE_SIDE,
  };
  return place;
}

// Returns value i of a patch.
INLINE float patch_value(const TowerPatches* a, PatchPlace place, int i) {
  int colour = i / PATCH_PIXELS;
  int y = place.line * PATCH_SIDE + i % PATCH_PIXELS / PATCH_SIDE;
  int x = place.column * PATCH_SIDE + i % PATCH_SIDE;
  u8 pixel = a->pixels[(y * a->across * PATCH_SIDE + x) * COLOURS + colour];
  return (pixel / 255.f - a->mean[colour]) / a->deviation[colour];
}

// The two entries of the position table that a patch lies between, along one axis.
typedef struct {
  int low, high;
  float high_share;
} Between;

// `patches` is at least MERGE_SIDE. The first patch gets the first entry, and the last patch the last.
INLINE Between table_entries(int patch, int patches, int side) {
  int low = patch * (side - 1) / (patches - 1);
  int remainder = patch * (side - 1) % (patches - 1);
  Between between = {.low = low, .high = MIN(low + 1, side - 1), .high_share = (float)remainder / (patches - 1)};
  return between;
}

INLINE float blend(float low, float high, float high_share) { return low + (high - low) * high_share; }

// Returns channel i of the position table, read bilinearly.
INLINE float table_value(const TowerPlace* a, Between lines, Between columns, int i) {
  const float* upper = a->table + lines.low * a->side * a->width + i;
  const float* lower = a->table + lines.high * a->side * a->width + i;
  float above = blend(upper[columns.low * a->width], upper[columns.high * a->width], columns.high_share);
  float below = blend(lower[columns.low * a->width], lower[columns.high * a->width], columns.high_share);
  return blend(above, below, lines.high_share);
}

INLINE float activated(float x, int activation) {
  const float twice_root_of_2_over_pi = 1.59576912f;
  const float cubic_share = 0.044715f;
  const float inverse_root_of_2 = 0.70710678f;
  if (activation == ACTIVATION_TANH_GELU) return x * sigmoid(twice_root_of_2_over_pi * (x + cubic_share * x * x * x));
  return activation == ACTIVATION_ERF_GELU ? 0.5f * x * (1.f + erff(x * inverse_root_of_2)) : x;
}

// Returns channel i of a patch's query, key or value in one head, with its bias.
INLINE float biased_channel(const TowerAttention* a, int patch, int part, int head, int i) {
  int column = (part * a->heads + head) * a->head_size + i;
  return half_to_float(a->qkv[(u64)patch * QKV_PARTS * a->heads * a->head_size + column]) + a->bias[column];
}

// RoPE turns channel `pair` with the one half a head further on. Half of the pairs go by the line, the others by the
// column.
INLINE float patch_angle(PatchPlace place, int pair, int head_size) {
  const float log_of_base = 9.21034037f;  // The base is 10,000.
  int pairs_per_axis = head_size / 4;
  float frequency = exact_exp(-log_of_base * (pair % pairs_per_axis) / pairs_per_axis);
  return (pair < pairs_per_axis ? place.line : place.column) * frequency;
}

// Returns channel i of a query or a key after RoPE. The cosine and the sine are those of its pair's angle.
INLINE float turned_channel(const TowerAttention* a, int patch, int part, int head, int i, float cosine, float sine) {
  int half = a->head_size / 2;
  float own = biased_channel(a, patch, part, head, i);
  float partner = biased_channel(a, patch, part, head, i < half ? i + half : i - half);
  return own * cosine + (i < half ? -partner : partner) * sine;
}
