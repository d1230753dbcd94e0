// Applies each intrinsic to random words, so that a test can compare the emulator's results with the hardware's.
#include "tile.cuh"

// One thread's 20 words. The test fills them all at random.
struct Trial {
  u32 a;
  u32 b;
  u32 c;
  u32 padding;  // makes the inputs one asynchronous copy
  u32 dot;
  u32 picked;
  u32 sign_masks;
  u32 funnelled;
  u32 shuffled;
  u32 shuffled_xor;
  u32 largest;
  u32 widened;
  u32 narrowed;
  u32 copied;
  u32 has_clock;
  u32 fused;
  u32 product;  // From here on, the results depend on the vendor's tile.
  u32 short_byte_product;
  u32 byte_product;
  u32 fragments;
};

struct Probe {
  Trial* trials;
};

// These masks clear a bit of the exponent, since the payload of a NaN may differ.
constexpr u32 FINITE_HALF = 0xfbff;
constexpr u32 HALVES_BELOW_TWO = 0xbfffbfff;

// Returns a float of any sign and fraction whose magnitude is at least 2. The largest overflow a half.
INLINE float moderate_float(u32 bits) { return bits_float((bits & 0x87ffffff) | 0x40000000); }

// Returns small integers as halves. Sums of their products are exact, and so are the same in any order.
INLINE HalfPiece small_halves(u32 bits) {
  float values[LANE_DEPTH];
  UNROLLED(i, LANE_DEPTH) { values[i] = bits >> 4 * i & 15; }
  return half_piece(values);
}

INLINE BytePiece random_bytes(u32 bits) {
  BytePiece piece;
  UNROLLED(i, LANE_DEPTH / 4) { piece.word[i] = bits * (2 * i + 1); }
  return piece;
}

// Mixes a lane's results into one word, in such a way that a mix-up among them shows.
template <class Tile>
INLINE u32 digest_of(const Tile& tile) {
  u32 digest = 0;
  FOR_TILE(r, i) { digest = 3 * digest + (u32)tile.at[r][i]; }
  return digest;
}

INLINE void try_tiles(Trial& trial, u32 a, u32 b, u32 c) {
  SumTile sums;
  TotalTile totals;
  FOR_TILE(r, i) {
    sums.at[r][i] = ROW_SUMS * r + i;
    totals.at[r][i] = ROW_SUMS * r + i;
  }
  HalfPiece halves[LANE_ROWS];
  BytePiece rows[2][LANE_ROWS];
  UNROLLED(r, LANE_ROWS) {
    halves[r] = small_halves(a >> 16 * r);
    rows[0][r] = random_bytes(a + r * b);
    rows[1][r] = random_bytes(b + r * c);
  }
  multiply_pieces(sums, halves, small_halves(b));
  trial.product = digest_of(sums);

  BytePiece columns[4] = {random_bytes(c), random_bytes(a + c)};
  multiply_bytes(totals, rows[0], columns[0]);
  trial.short_byte_product = digest_of(totals);
  multiply_bytes(totals, rows, columns);
  trial.byte_product = digest_of(totals);

  const uint4* pieces = (const uint4*)dynamic_shared();
  load_byte_rows(rows, [&](u32 row, u32 n) { return pieces + (3 * row + n) % THREADS; });
  load_byte_columns(columns, [&](u32 column, u32 n) { return pieces + (5 * column + n) % THREADS; });
  multiply_bytes(totals, rows, columns);
  multiply_bytes(totals, rows, columns + 2);
  trial.fragments = digest_of(totals);
}

KERNEL void probe(const Probe& probe) {
  await_inputs();
  Trial& trial = probe.trials[threadIdx.x];
  u32 a = trial.a;
  u32 b = trial.b;
  u32 c = load_fresh(&trial.c);
  copy_async(dynamic_shared() + WIDE_BYTES * threadIdx.x, (const u8*)&trial);
  close_batch();
  close_batch();
  wait_for_batches<1>();
  __syncthreads();

  constexpr u32 WITHOUT_SIGN_MODE = 0xffff7777;
  constexpr float TO_SUBNORMAL_HALVES = 1e-6f;
  trial.dot = dot4(a, b, c >> 8);
  trial.picked = pick_bytes(a, b, c & WITHOUT_SIGN_MODE);
  trial.sign_masks = reversed_sign_masks(a);
  trial.funnelled = funnel_right(a, b, c % 32);
  trial.shuffled = shuffle(a, c % WARP_SIZE);
  trial.shuffled_xor = shuffle_xor(a, 5);
  trial.largest = warp_max(a);
  trial.widened = float_bits(half_to_float(a & FINITE_HALF));
  trial.narrowed = float_to_half(moderate_float(a) * (c % 2 != 0 ? TO_SUBNORMAL_HALVES : 1.f));
  trial.copied = *(const u32*)(dynamic_shared() + WIDE_BYTES * (THREADS - 1 - threadIdx.x));
  trial.has_clock = now_ns() > 0;
  trial.fused = fma_halves(a & HALVES_BELOW_TWO, b & HALVES_BELOW_TWO, pack_halves(c % 77 * 0.1f, count_bits(c)));
  try_tiles(trial, a, b, c);
}
