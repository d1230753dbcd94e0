// The GGUF weight formats, and their sizes as compile-time functions.
//
// A quant block is the unit in which a format stores weights. A float format counts as one weight to a block.
// kernels/formats.py reads the rows of the table as text, so their numbers must be plain literals.
#pragma once

// clang-format off
// name, GGUF type id, weights per block, bytes per block, bytes of codebook
#define QUANTISED_FORMATS(FORMAT)      \
  FORMAT(Q2_0, 42, 64, 18, 0)          \
  FORMAT(Q4_0, 2, 32, 18, 0)           \
  FORMAT(Q4_1, 3, 32, 20, 0)           \
  FORMAT(Q5_0, 6, 32, 22, 0)           \
  FORMAT(Q5_1, 7, 32, 24, 0)           \
  FORMAT(Q8_0, 8, 32, 34, 0)           \
  FORMAT(Q2_K, 10, 256, 84, 0)         \
  FORMAT(Q3_K, 11, 256, 110, 0)        \
  FORMAT(Q4_K, 12, 256, 144, 0)        \
  FORMAT(Q5_K, 13, 256, 176, 0)        \
  FORMAT(Q6_K, 14, 256, 210, 0)        \
  FORMAT(IQ1_S, 19, 256, 50, 16384)    \
  FORMAT(IQ1_M, 29, 256, 56, 16384)    \
  FORMAT(IQ2_XXS, 16, 256, 66, 2048)   \
  FORMAT(IQ2_XS, 17, 256, 74, 4096)    \
  FORMAT(IQ2_S, 22, 256, 82, 8192)     \
  FORMAT(IQ3_XXS, 18, 256, 98, 1024)   \
  FORMAT(IQ3_S, 21, 256, 110, 2048)    \
  FORMAT(IQ4_NL, 20, 32, 18, 0)        \
  FORMAT(IQ4_XS, 23, 256, 136, 0)      \
  FORMAT(MXFP4, 39, 32, 17, 0)
#define FORMATS(FORMAT)                \
  FORMAT(F32, 0, 1, 4, 0)              \
  FORMAT(F16, 1, 1, 2, 0)              \
  FORMAT(BF16, 30, 1, 2, 0)            \
  QUANTISED_FORMATS(FORMAT)
// clang-format on

// The last three macros each make one link of a chain of conditionals, which its function ends with 0.
#define FORMAT_ID(name, id, weights, bytes, book) name = id,
#define FORMAT_WEIGHTS(name, id, weights, bytes, book) type == id ? weights:
#define FORMAT_BYTES(name, id, weights, bytes, book) type == id ? bytes:
#define FORMAT_BOOK(name, id, weights, bytes, book) type == id ? book:

enum { FORMATS(FORMAT_ID) };

CONSTANT int block_weights(int type) { return FORMATS(FORMAT_WEIGHTS) 0; }
CONSTANT int block_bytes(int type) { return FORMATS(FORMAT_BYTES) 0; }
CONSTANT int codebook_bytes(int type) { return FORMATS(FORMAT_BOOK) 0; }
CONSTANT int is_float(int type) { return type == F32 || type == F16 || type == BF16; }

// Returns whether the format adds an offset to its scaled codes (Group in decode.h).
CONSTANT int has_minima(int type) {
  return type == Q4_1 || type == Q5_1 || type == Q2_K || type == Q4_K || type == Q5_K;
}
