// What a sequence's pictures (steps.h) mean to the model: which rows are theirs, and the three axes of M-RoPE.
//
// A position is always a row's index in its sequence. KV pages, key blocks and masks go by that. Only RoPE goes by the
// axes, on which a picture takes as many steps as its longer side has rows.
#pragma once
#include "rope.h"
#include "steps.h"

typedef struct {
  int time, height, width;
} Axes;

// Returns the last of a slot's pictures that begins at or before a position, or null. `pictures` may be null too.
INLINE const PictureSpan* latest_picture(const Pictures* pictures, int slot, int position) {
  if (!pictures) return 0;
  const PictureSpan* spans = pictures[slot].span;
  int begun = 0;
  int end = pictures[slot].count;
  while (begun < end) {
    int middle = (begun + end) / 2;
    if (spans[middle].first <= position) {
      begun = middle + 1;
    } else {
      end = middle;
    }
  }
  return begun > 0 ? spans + begun - 1 : 0;
}

INLINE int is_picture_row(const Pictures* pictures, int slot, int position) {
  const PictureSpan* picture = latest_picture(pictures, slot, position);
  return picture && position < picture->end;
}

INLINE Axes axes_of(const Attention* a, int slot, int position) {
  const PictureSpan* picture = latest_picture(a->pictures, slot, position);
  if (picture && position < picture->end) {
    int row = position - picture->first;
    Axes inside = {picture->time, picture->time + row / picture->across, picture->time + row % picture->across};
    return inside;
  }
  int time = picture ? picture->time_after + position - picture->end : position;
  Axes of_text = {time, time, time};
  return of_text;
}

// Returns the angle by which RoPE turns a pair of channels. The pairs take the axes in turn, until height and width
// have had their sections.
INLINE float pair_angle(const Attention* a, Axes axes, u32 pair) {
  int step = axes.time;
  if (pair % 3 == 1 && pair / 3 < a->height_pairs) step = axes.height;
  if (pair % 3 == 2 && pair / 3 < a->width_pairs) step = axes.width;
  return rope_angle(a->frequencies[pair], step);
}
