// PromptDeltaNet (prompt.h), in chunks of 32 rows.
//
// Take a head's state S before a chunk, and the chunk's Q, K and V. d[i][j] is the product of the decays of the rows
// after j up to i, or zero for j > i. Vectors are diagonal matrices, ' transposes, and * multiplies by element.
//   D = solved (V - from_start K S)       solved = d * (inverse(I + beta tril(K K', -1)) beta)
//   O = from_start Q S + scores D         scores = d * (Q K')
//   S = from_start[31] S + K' to_end D    from_start[i] = d[i][-1], to_end[j] = d[31][j]
// Decays are only multiplied, and no entry of `solved` exceeds 1, so neither strong decay nor repeated keys overflow.
//
// delta_prepare and delta_output take all chunks at once, and are bound by VRAM. Between them delta_recur takes the
// chunks in turn with S in fp32 registers, and is bound by shared memory or by the tensor cores.
#include "convolution.cuh"
#include "delta_net.cuh"
#include "prompt.h"
#include "tile.cuh"

// Matrices are cut into squares of SIDE by SIDE halves. Keys are padded with zeros to whole squares.
constexpr int SIDE = DELTA_ROWS;
constexpr int SIDE_OCTETS = SIDE / OCTET;
constexpr int KEY_SQUARES = CEIL_DIV(KEY_SIZE, SIDE);
static_assert(SIDE == WARP_SIZE && SIDE * SIDE == DELTA_SQUARE);

// A warp's matrix of 16 by SIDE in registers. A line has the rows from LANE_ROWS * LINE on, and each of its lanes has
// the columns from STRIP_VALUES * LANE_IN_LINE on.
constexpr int STRIP_VALUES = SIDE / LINE_LANES;
constexpr int STRIP_OCTETS = STRIP_VALUES / OCTET;

struct Strip {
  float at[LANE_ROWS][STRIP_VALUES];
};

// The same in fp16, which is the left operand of a product.
struct HalfStrip {
  uint4 octet[STRIP_OCTETS][LANE_ROWS];
};

// Loops over a lane's values of a strip.
#define FOR_STRIP(row, i)   \
  UNROLLED (row, LANE_ROWS) \
    UNROLLED (i, STRIP_VALUES)

// Returns the strip whose lane's octets are octet_at(row, first_value).
template <class OctetAt>
INLINE HalfStrip half_strip(OctetAt octet_at) {
  HalfStrip strip;
  UNROLLED (row, LANE_ROWS) {
    UNROLLED (i, STRIP_OCTETS) {
      strip.octet[i][row] = octet_at(row, OCTET * i);
    }
  }
  return strip;
}

INLINE HalfStrip as_halves(const Strip& x) {
  return half_strip([&](int row, int first) { return pack_octet(x.at[row] + first); });
}

// Computes sums += a square', for a square in shared memory. In product n, line l gives the square's row
// STRIP_VALUES * (l / ROW_SUMS) + ROW_SUMS * n + l % ROW_SUMS. That order leaves the results as a Strip.
INLINE void multiply_square(Strip& sums, HalfStrip a, const u16* square) {
  UNROLLED (n, SIDE / MMA_COLUMNS) {
    SumTile tile;
    FOR_TILE (r, i) {
      tile.at[r][i] = sums.at[r][ROW_SUMS * n + i];
    }
    u32 first_row = LINE / ROW_SUMS * STRIP_VALUES + ROW_SUMS * n;
    u32 octet = first_row * SIDE_OCTETS + (LINE % ROW_SUMS * SIDE_OCTETS + LANE_IN_LINE * STRIP_OCTETS);
    UNROLLED (i, STRIP_OCTETS) {
      multiply_octets(tile, a.octet[i], ((const uint4*)square)[octet + i]);
    }
    FOR_TILE (r, i) {
      sums.at[r][ROW_SUMS * n + i] = tile.at[r][i];
    }
  }
}

// `values` holds v, and later o, in patches of four rows by two columns, which is an octet. A strip's lane and a
// convolving lane can then both move whole octets.
constexpr int PATCH_ROWS = 4;
constexpr int PATCHES_ACROSS = VALUE_CHANNELS / 2;

// Returns the patch that starts at this row and column.
INLINE uint4* value_patch(const PromptDeltaNet& a, int row, int column) {
  return (uint4*)a.values + (u64)(row / PATCH_ROWS) * PATCHES_ACROSS + column / 2;
}

#ifdef BUILD_DELTA_PREPARE
constexpr int WARP_ROWS = OCTET;
static_assert(WARPS * WARP_ROWS == DELTA_ROWS);

// Convolves this warp's rows of the head that starts at `first_channel`. A lane has a quad, or zeros past the head.
template <int SIZE>
INLINE void convolve_head(float4* rows, const PromptDeltaNet& a, int first_channel) {
  int channel = first_channel + MIN(QUAD * LANE, SIZE - QUAD);
  const u16* inputs = a.qkv + channel;
  const float* ring = of_slot(a.step.ring, a.span.slot, a.step.slot_bytes) + channel;
  const float* taps = a.step.conv + channel * TAPS;
  int first_row = blockIdx.y * DELTA_ROWS + WARP_ROWS * WARP;
  convolved_quads<TAPS, /*STEP=*/1, WARP_ROWS>(rows, inputs, ring, taps, a.span.position, first_row, a.span.count - 1,
                                               RING_ROWS, CHANNELS);
  UNROLLED (i, WARP_ROWS) {
    if (QUAD * LANE >= SIZE) {
      rows[i] = {};
    }
  }
}

INLINE void prepare_values(const PromptDeltaNet& a, int head) {
  float4 rows[WARP_ROWS];
  convolve_head<VALUE_SIZE>(rows, a, 2 * KEY_CHANNELS + head * VALUE_SIZE);
  UNROLLED (i, WARP_ROWS / PATCH_ROWS) {
    if (QUAD * LANE < VALUE_SIZE) {
      int row = blockIdx.y * DELTA_ROWS + WARP_ROWS * WARP + PATCH_ROWS * i;
      uint4* patches = value_patch(a, row, head * VALUE_SIZE + QUAD * LANE);
      const float4* v = rows + PATCH_ROWS * i;
      float left[OCTET] = {v[0].x, v[0].y, v[1].x, v[1].y, v[2].x, v[2].y, v[3].x, v[3].y};
      float right[OCTET] = {v[0].z, v[0].w, v[1].z, v[1].w, v[2].z, v[2].w, v[3].z, v[3].w};
      patches[0] = pack_octet(left);
      patches[1] = pack_octet(right);
    }
  }
}

// Convolves and normalises this warp's queries and then its keys, into the squares in shared memory.
INLINE void prepare_keys(DeltaKeys* squares, const PromptDeltaNet& a, int head) {
  constexpr int SQUARE_LANES = SIDE / QUAD;
  UNROLLED (side, 2) {
    bool is_key = side == 1;
    float4 rows[WARP_ROWS];
    float columns[QUAD][WARP_ROWS];
    convolve_head<KEY_SIZE>(rows, a, side * KEY_CHANNELS + head * KEY_SIZE);
    DeltaKeys& square = squares[MIN(LANE / SQUARE_LANES, KEY_SQUARES - 1)];
    bool has_square = LANE / SQUARE_LANES < KEY_SQUARES;
    UNROLLED (i, WARP_ROWS) {
      float4 quad = rows[i];
      float length_squared = lane_sum(pairwise_dot(quad, quad)) + L2_NORM_EPS;
      quad = times(quad, quick_rsqrt(is_key ? length_squared : length_squared * KEY_SIZE));
      columns[0][i] = quad.x;
      columns[1][i] = quad.y;
      columns[2][i] = quad.z;
      columns[3][i] = quad.w;
      if (has_square) {
        store_quad((is_key ? square.k : square.q) + (WARP_ROWS * WARP + i) * SIDE + LANE % SQUARE_LANES * QUAD, quad);
      }
    }
    UNROLLED (i, QUAD) {
      if (is_key && has_square) {
        u32 column = LANE % SQUARE_LANES * QUAD + i;
        ((uint4*)square.k_transposed)[column * SIDE_OCTETS + WARP] = pack_octet(columns[i]);
      }
    }
  }
}

// One warp makes the DeltaChunk of a value head from K K' and Q K'. Lane j makes column j, by forward substitution.
INLINE void solve_chunk(const PromptDeltaNet& a, int head, const float* k_by_k, const float* q_by_k) {
  // Lane j also loads the scalars of row j. Those of a row past the span leave the state as it is.
  int lane_row = blockIdx.y * DELTA_ROWS + LANE;
  float lane_beta = 0;
  float lane_decay = 1;
  if (lane_row < a.span.count) {
    int at = lane_row * VALUE_HEADS + head;
    lane_beta = quick_sigmoid(a.beta[at]);
    lane_decay = exact_exp(a.step.a[head] * softplus(a.alpha[at] + a.step.dt_bias[head]));
  }

  DeltaChunk& chunk = a.chunks[blockIdx.y * VALUE_HEADS + head];
  float column[DELTA_ROWS] = {};
  float from_start = 1;
  float decay_since = 0;  // d[row][LANE]
  UNROLLED (row, DELTA_ROWS) {
    float rest = row == LANE ? 1.f : 0.f;
    float decay = shuffle_float(lane_decay, row);
    UNROLLED (quad, CEIL_DIV(row, QUAD)) {
      float4 loaded = quad_at(k_by_k + SIDE * row + QUAD * quad);
      float products[QUAD] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLLED (i, MIN(QUAD, row - QUAD * quad)) {
        rest = fmaf(-products[i], column[QUAD * quad + i], rest);
      }
    }
    column[row] = shuffle_float(lane_beta, row) * rest;
    decay_since = row == LANE ? 1 : decay_since * decay;
    if (row <= LANE) {
      from_start *= decay;
    }
    chunk.solved[SIDE * row + LANE] = float_to_half(decay_since * column[row]);
    chunk.scores[SIDE * row + LANE] = float_to_half(decay_since * q_by_k[SIDE * row + LANE]);
  }
  chunk.from_start[LANE] = from_start;
  chunk.to_end[LANE] = decay_since;
}

// A block of four warps takes chunk blockIdx.y of one head. The first KEY_HEADS blocks make a key head's DeltaKeys and
// the DeltaChunks of its value heads. The others convolve a head of v.
KERNEL void delta_prepare(const PromptDeltaNet& a) {
  __shared__ __align__(WIDE_BYTES) DeltaKeys squares[KEY_SQUARES];
  __shared__ __align__(WIDE_BYTES) float products[2][DELTA_SQUARE];  // K K' and Q K'
  int head = blockIdx.x;
  if (head >= KEY_HEADS) {
    prepare_values(a, head - KEY_HEADS);
    return;
  }
  prepare_keys(squares, a, head);
  __syncthreads();

  // The first two warps make a strip each of K K', and the last two of Q K'.
  int at = (WARP % 2 * MMA_ROWS + LINE * LANE_ROWS) * SIDE + LANE_IN_LINE * STRIP_VALUES;
  Strip sums = {};
  UNROLLED (s, KEY_SQUARES) {
    const u16* left = (WARP / 2 != 0 ? squares[s].q : squares[s].k) + at;
    HalfStrip strip = half_strip([&](int row, int first) { return *(const uint4*)(left + SIDE * row + first); });
    multiply_square(sums, strip, squares[s].k);
  }
  FOR_STRIP (row, i) {
    products[WARP / 2][at + SIDE * row + i] = sums.at[row][i];
  }
  uint4* out = (uint4*)(a.keys + (blockIdx.y * KEY_HEADS + head) * KEY_SQUARES);
  UNROLLED (pass, sizeof squares / WIDE_BYTES / THREADS) {
    out[pass * THREADS + threadIdx.x] = ((uint4*)squares)[pass * THREADS + threadIdx.x];
  }
  __syncthreads();

  for (int pass = 0; pass < CEIL_DIV(VALUE_HEADS, KEY_HEADS * WARPS); pass++) {
    int value_head = head + (pass * WARPS + WARP) * KEY_HEADS;
    if (value_head < VALUE_HEADS) {
      solve_chunk(a, value_head, products[0], products[1]);
    }
  }
}
#endif

#ifdef BUILD_DELTA_RECUR
// What a block reads of one chunk. Chunks take turns with two of these.
struct Staged {
  DeltaKeys keys[KEY_SQUARES];
  DeltaChunk chunk;
};
static_assert(2 * sizeof(Staged) == SHARED_BYTES, "the launcher's sum is out of date");

// Advances a warp's part of the state over one chunk, and returns its outputs. Everything is transposed, so a strip's
// rows are value columns. v[i] holds the lane's values of its i-th row of the chunk, from the low half on.
INLINE Strip advance(Strip* state, const Staged& staged, const u32* v, int lane_start) {
  const auto& [keys, chunk] = staged;
  Strip recalled = {};
  Strip out = {};
  UNROLLED (s, KEY_SQUARES) {
    HalfStrip rounded = as_halves(state[s]);
    multiply_square(recalled, rounded, keys[s].k);
    multiply_square(out, rounded, keys[s].q);
  }
  Strip missing;  // V - from_start K S
  FOR_STRIP (row, i) {
    float value = half_to_float(v[i] >> HALF_BITS * row);
    missing.at[row][i] = fmaf(-chunk.from_start[lane_start + i], recalled.at[row][i], value);
    out.at[row][i] *= chunk.from_start[lane_start + i];
  }
  Strip delta = {};
  multiply_square(delta, as_halves(missing), chunk.solved);
  multiply_square(out, as_halves(delta), chunk.scores);
  FOR_STRIP (row, i) {
    delta.at[row][i] *= chunk.to_end[lane_start + i];
  }
  UNROLLED (s, KEY_SQUARES) {
    FOR_STRIP (row, i) {
      state[s].at[row][i] *= chunk.from_start[DELTA_ROWS - 1];
    }
    multiply_square(state[s], as_halves(delta), keys[s].k_transposed);
  }
  return out;
}

// A lane has both columns of a patch, or only one. This leaves its first in the low half of each row's word.
INLINE void read_patch(u32* rows, uint4 patch, int column) {
  int shift = LANE_ROWS == 2 ? 0 : column % 2 * HALF_BITS;
  rows[0] = patch.x >> shift;
  rows[1] = patch.y >> shift;
  rows[2] = patch.z >> shift;
  rows[3] = patch.w >> shift;
}

INLINE void write_patch(uint4* patch, const u32* rows, int column) {
  if constexpr (LANE_ROWS == 2) {
    *patch = {rows[0], rows[1], rows[2], rows[3]};
  } else {
    UNROLLED (row, PATCH_ROWS) {
      ((u16*)patch)[2 * row + column % 2] = rows[row];
    }
  }
}

// A warp takes 16 value columns of head blockIdx.z. It works on the transposes, so that each product's result is the
// next one's left operand as it lies in the registers. Warps share only what they read.
KERNEL void delta_recur(const PromptDeltaNet& a) {
  constexpr int LANE_PATCHES = STRIP_VALUES / PATCH_ROWS;
  Staged* staged = (Staged*)dynamic_shared();
  int head = blockIdx.z;
  int column = (blockIdx.x * WARPS + WARP) * MMA_ROWS + LINE * LANE_ROWS;  // the first of the lane's
  int lane_start = LANE_IN_LINE * STRIP_VALUES;  // of its values, among a square's key channels or a chunk's rows
  int chunks = CEIL_DIV(a.span.count, DELTA_ROWS);
  bool has_columns = column < VALUE_SIZE;
  auto has_state = [&](int s, int octet) {
    return has_columns && (KEY_SIZE % SIDE == 0 || SIDE * s + lane_start + OCTET * octet < KEY_SIZE);
  };
  auto lane_patch = [&](int chunk, int i) {
    return value_patch(a, chunk * DELTA_ROWS + PATCH_ROWS * i, 0) + lane_start / PATCH_ROWS * PATCHES_ACROSS +
           (head * VALUE_SIZE + column) / 2;
  };
  uint4 next_values[LANE_PATCHES] = {};
  auto start_loading = [&](int chunk) {
    Staged& to = staged[chunk % 2];
    UNROLLED (i, LANE_PATCHES) {
      if (has_columns) {
        next_values[i] = load_once(lane_patch(chunk, i));
      }
    }
    stage_aligned<sizeof to.keys>(to.keys, a.keys + (chunk * KEY_HEADS + head % KEY_HEADS) * KEY_SQUARES);
    stage_aligned<sizeof to.chunk>(&to.chunk, a.chunks + chunk * VALUE_HEADS + head);
  };
  start_loading(0);

  // 1. The state is loaded, and takes in the rows that were kept of the sequence's last decode window.
  float* stored =
      of_slot(a.step.state, a.span.slot, a.step.slot_bytes) + (head * KEY_SIZE + lane_start) * VALUE_SIZE + column;
  const float* update = of_slot(a.step.pending, a.span.slot, a.step.slot_bytes) + head * PENDING_ROWS * UPDATE_FLOATS;
  Strip state[KEY_SQUARES] = {};
  // Calls visit(x, channel, row) on each value of the state that exists. The channel counts from `lane_start`.
  auto each_of_state = [&](auto visit) {
    UNROLLED (s, KEY_SQUARES) {
      UNROLLED (octet, STRIP_OCTETS) {
        if (has_state(s, octet)) {
          UNROLLED (row, LANE_ROWS) {
            UNROLLED (i, OCTET) {
              visit(state[s].at[row][OCTET * octet + i], SIDE * s + OCTET * octet + i, row);
            }
          }
        }
      }
    }
  };
  if (a.span.position != 0) {
    each_of_state([&](float& x, int channel, int row) { x = stored[channel * VALUE_SIZE + row]; });
  }
  for (int replayed = 0; replayed < a.span.replay; replayed++, update += UPDATE_FLOATS) {
    each_of_state([&](float& x, int channel, int row) {
      x = fmaf(update[lane_start + channel], update[UPDATE_DELTA + column + row], update[UPDATE_DECAY] * x);
    });
  }

  // 2. Each chunk's outputs replace its values, while the next chunk is loaded.
  for (int chunk = 0; chunk < chunks; chunk++) {
    u32 values[STRIP_VALUES];
    UNROLLED (i, LANE_PATCHES) {
      read_patch(values + PATCH_ROWS * i, next_values[i], column);
    }
    wait_for_copies();
    __syncthreads();
    if (chunk + 1 < chunks) {
      start_loading(chunk + 1);
    }
    Strip out = advance(state, staged[chunk % 2], values, lane_start);
    UNROLLED (i, STRIP_VALUES) {
      values[i] = pack_halves(out.at[0][i], out.at[LANE_ROWS - 1][i]);
    }
    UNROLLED (i, LANE_PATCHES) {
      if (has_columns) {
        write_patch(lane_patch(chunk, i), values + PATCH_ROWS * i, column);
      }
    }
  }

  each_of_state([&](float x, int channel, int row) { stored[channel * VALUE_SIZE + row] = x; });
}
#endif

#ifdef BUILD_DELTA_OUTPUT
// Normalises and gates the outputs. A warp takes four rows of a head, and a lane takes a quad of columns.
KERNEL void delta_output(const PromptDeltaNet& a) {
  int head = blockIdx.x * WARPS + WARP;
  int first_row = PATCH_ROWS * blockIdx.y;
  int column = head * VALUE_SIZE + QUAD * LANE;
  if (head >= VALUE_HEADS) {
    return;
  }
  bool has_quad = QUAD * LANE < VALUE_SIZE;
  uint4 left = {};
  uint4 right = {};
  float4 gates[PATCH_ROWS] = {};
  float4 weight = {};
  if (has_quad) {
    left = value_patch(a, first_row, column)[0];
    right = value_patch(a, first_row, column)[1];
    weight = quad_at(a.step.norm + QUAD * LANE);
    UNROLLED (i, PATCH_ROWS) {
      gates[i] = load_quad(a.z + (u64)MIN(first_row + i, a.span.count - 1) * VALUE_CHANNELS + column);
    }
  }

  uint2 rows[PATCH_ROWS] = {{left.x, right.x}, {left.y, right.y}, {left.z, right.z}, {left.w, right.w}};
  UNROLLED (i, PATCH_ROWS) {
    float4 out = load_quad((const u16*)&rows[i]);
    float4 z = gates[i];
    float squares = lane_sum(pairwise_dot(out, out));
    float factor = quick_rsqrt(squares * (1.f / VALUE_SIZE) + a.step.eps);
    auto gated = [&](float value, float norm, float gate) { return value * factor * norm * output_gate(gate); };
    out = {gated(out.x, weight.x, z.x), gated(out.y, weight.y, z.y), gated(out.z, weight.z, z.z),
           gated(out.w, weight.w, z.w)};
    if (has_quad && first_row + i < a.span.count) {
      store_quad(a.out + (u64)(first_row + i) * VALUE_CHANNELS + column, out);
    }
  }
}
#endif
