// What the kernels of latent attention (latent.h) share. Each serves a window or a span (rows.cuh).
#pragma once
#include "collectives.cuh"
#include "latent_formulas.h"
#include "rows.cuh"

// The keys from before a span that its rows attend to. span_keys begins with them.
constexpr int EARLIER_KEYS = SLIDING_WINDOW - 1;

// The ratio as a divisor, for code that a ratio of 0 never reaches.
constexpr int ROW_TOKENS = MAX(RATIO, 1);

INLINE const i32* page_table_of(const Latent& a, Row row) { return a.page_table + row.slot * PAGES; }

// The cosine and the sine of a pair's angle.
struct alignas(8) Turn {
  float cosine;
  float sine;
};

INLINE Turn turn_of(const Latent& a, int pair, int position) {
  float angle = rope_angle(a.frequencies[pair], position);
  return {cosf(angle), sinf(angle)};
}

// Applies RoPE to the quad at this column of a vector of SIZE. turn_of_pair(pair) returns a Turn.
template <int SIZE, class TurnOfPair>
INLINE float4 rotated_quad(float4 v, int column, TurnOfPair turn_of_pair) {
  int pair = (column - (SIZE - ROTATED)) / 2;
  if (pair < 0) {
    return v;
  }
  Turn first = turn_of_pair(pair);
  Turn second = turn_of_pair(pair + 1);
  return {v.x * first.cosine - v.y * first.sine, v.y * first.cosine + v.x * first.sine,
          v.z * second.cosine - v.w * second.sine, v.w * second.cosine + v.z * second.sine};
}

// Does the same at a position.
template <int SIZE>
INLINE float4 rotated_quad(float4 v, int column, const Latent& a, int position) {
  return rotated_quad<SIZE>(v, column, [&](int pair) { return turn_of(a, pair, position); });
}
