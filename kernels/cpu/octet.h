// The units in which the CPU multiplies a row of quantised weights by a row of inputs.
//
// A group is 32 values that share a float step. Each half of a group may have an integer scale of its own. An octet is
// eight groups in a row, one for each of the eight accumulators that exact.h prescribes, so one vector of eight floats
// holds all the sums of a dot product. The last octet of a row is padded with zeros.
//
// The order of the values inside an octet belongs to the instruction set, whose store_inputs() lays out `q`.
#pragma once
#include "target.h"
#include "format_table.h"
#include "steps.h"

enum {
  GROUP_VALUES = 32,
  HALF_VALUES = GROUP_VALUES / 2,
  OCTET_GROUPS = 8,
  OCTET_HALVES = 2 * OCTET_GROUPS,
  OCTET_VALUES = OCTET_GROUPS * GROUP_VALUES,
};

// Where a half of a group is, in an array that has an entry for each.
INLINE int half_index(int group, int half) { return 2 * group + half; }

// The sum of 16 inputs fits 16 bits, and has the width in which the library's products multiply it.
#ifdef HAS_FUSED_PRODUCTS
typedef short HalfSum;
#else
typedef i32 HalfSum;
#endif

// 256 inputs, both quantised and as they came.
typedef struct {
  _Alignas(CACHE_LINE_BYTES) i8 q[OCTET_GROUPS][GROUP_VALUES];  // from -127 to 127
  HalfSum sum[OCTET_HALVES];                                    // the sum of q over each half of a group
  float d[OCTET_GROUPS];                                        // the step of each group
#ifdef HAS_FUSED_PRODUCTS
  i8 q_for_crumbs[OCTET_GROUPS][GROUP_VALUES];  // q again, in the order that suits Q2_0
#endif
  float x[OCTET_VALUES];  // for weights that are floats
} InputOctet;

// 256 weights as row_products.c decodes them. The fields are those of decode.h's Group, with the bias already
// subtracted from `q`, and the instruction set's WEIGHT_OFFSET added. Only a format with minima sets `dmin` and `min`.
typedef struct {
  _Alignas(CACHE_LINE_BYTES) i8 q[OCTET_GROUPS][GROUP_VALUES];
  float d[OCTET_GROUPS];
  float dmin[OCTET_GROUPS];
  i32 scale[OCTET_HALVES];
  i32 min[OCTET_HALVES];
} WeightOctet;

INLINE int octets_of(int columns) { return CEIL_DIV(columns, OCTET_VALUES); }

// The bytes that 256 weights take in the file.
INLINE int octet_bytes(int type) { return OCTET_VALUES / block_weights(type) * block_bytes(type); }

// Whether the type's weights are magnitudes from a codebook, with their signs stored apart. A quant block of such a
// type is one octet.
INLINE bool is_codebook_type(int type) {
  return type == IQ2_XXS || type == IQ2_XS || type == IQ2_S || type == IQ3_XXS || type == IQ3_S;
}

// The factor between the step that such a quant block stores and the step of its groups, as in decode.h.
INLINE float codebook_step_factor(int type) {
  if (type == IQ3_S) return 1.f;
  return type == IQ3_XXS ? 0.25f : 0.125f;
}

// How far ahead of its reads a product prefetches the weights: enough to cover RAM's latency at one core's speed.
enum { PREFETCH_BYTES = 2048 };

INLINE void prefetch_ahead_of(const u8* octet, int type) {
  for (int offset = 0; offset < octet_bytes(type); offset += CACHE_LINE_BYTES)
    prefetch_to_l1(octet + PREFETCH_BYTES + offset);
}

// Some consecutive rows of a matrix, times some inputs: out[input * out_pitch + row] = weights[row] . inputs[input]
typedef struct {
  const Matrix* matrix;  // gives the type, the width and the codebook
  const u8* weights;     // the first of the rows
  int rows;
  const InputOctet* const* inputs;  // the first octet of each input
  int input_count;
  float* out;
  int out_pitch;
} TileProduct;

INLINE const u8* weight_row(const TileProduct* tile, int row) {
  return tile->weights + (u64)row * tile->matrix->row_bytes;
}

INLINE float* result_at(const TileProduct* tile, int input, int row) {
  return tile->out + (u64)input * tile->out_pitch + row;
}
