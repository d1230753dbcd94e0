// The layouts and constants that DeltaNet's decode and prefill kernels share.
#pragma once
#include "quads.cuh"

// A row of qkv holds the queries of all key heads, then their keys, then the values of all value heads.
constexpr int KEY_CHANNELS = KEY_HEADS * KEY_SIZE;
constexpr int VALUE_CHANNELS = VALUE_HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEY_CHANNELS + VALUE_CHANNELS;

// A pending update (DeltaNet in steps.h) holds a row's key, its delta and its decay, padded to a whole quad.
constexpr int UPDATE_DELTA = KEY_SIZE;
constexpr int UPDATE_DECAY = KEY_SIZE + VALUE_SIZE;
constexpr int UPDATE_FLOATS = UPDATE_DECAY + QUAD;

// The architecture fixes this epsilon for the L2 norms of queries and keys.
constexpr float L2_NORM_EPS = 1e-6f;

INLINE float output_gate(float z) { return SILU_GATE ? quick_silu(z) : quick_sigmoid(z); }
