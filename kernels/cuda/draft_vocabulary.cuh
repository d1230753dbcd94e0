// The draft vocabulary: the first `common` tokens, and every other token that a row has had (DraftInput in steps.h).
//
// The buffer `seen` holds the number of those other tokens, then their list, then a flag for each token.
#pragma once
#include "kernel.cuh"

constexpr int SEEN_LIST_START = 1;

// Adds a token to the draft vocabulary, unless it is there already. With a `common` of 0 there is no such vocabulary.
INLINE void note_seen(i32* seen, int common, int vocabulary, i32 token) {
  if (!common || token < common) {
    return;
  }
  bool was_listed = atomicOr(seen + SEEN_LIST_START + vocabulary + token, 1);
  if (!was_listed) {
    int index = atomicAdd(seen, 1);
    seen[SEEN_LIST_START + index] = token;
  }
}
