// Applies each intrinsic to random words, so that a test can compare the emulator's results with the hardware's.
#include <intrinsics.cuh>

// One thread's 20 words. The test fills them all at random.
struct Trial {
  u32 a;
  u32 b;
  u32 c;
  u32 padding;  // makes the inputs one asynchronous copy
  u32 dot;
  u32 picked;
  u32 funnelled;
  u32 shuffled;
  u32 shuffled_xor;
  u32 largest;
  u32 widened;
  u32 narrowed;
  u32 copied;
  u32 has_clock;
  u32 fused;
  u32 product;
  u32 short_byte_product;
  u32 byte_product;
  u32 fragments;
  u32 end_padding;
};

struct Probe {
  Trial* trials;
};

// These masks clear a bit of the exponent, since the payload of a NaN may differ.
constexpr u32 FINITE_HALF = 0xfbff;
constexpr u32 HALVES_BELOW_TWO = 0xbfffbfff;

// Returns a float of any sign and fraction whose magnitude is at least 2. The largest overflow a half.
INLINE float moderate_float(u32 bits) { return bits_float((bits & 0x87ffffff) | 0x40000000); }

// Returns two small integers as halves. Sums of their products are exact, and so are the same in any order.
INLINE u32 small_halves(u32 bits) { return pack_halves(bits % 16, bits / 16 % 16); }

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
  trial.funnelled = funnel_right(a, b, c % 32);
  trial.shuffled = shuffle(a, c % WARP_SIZE);
  trial.shuffled_xor = shuffle_xor(a, 5);
  trial.largest = warp_max(a);
  trial.widened = float_bits(half_to_float(a & FINITE_HALF));
  trial.narrowed = float_to_half(moderate_float(a) * (c % 2 != 0 ? TO_SUBNORMAL_HALVES : 1.f));
  trial.copied = *(const u32*)(dynamic_shared() + WIDE_BYTES * (THREADS - 1 - threadIdx.x));
  trial.has_clock = now_ns() > 0;
  trial.fused = fma_halves(a & HALVES_BELOW_TWO, b & HALVES_BELOW_TWO, pack_halves(c % 77 * 0.1f, count_bits(c)));

  // The sums get different weights, so that a mix-up among them shows.
  float sums[4] = {1, 2, 3, 4};
  tensor_multiply(sums, small_halves(a), small_halves(a >> 8), small_halves(a >> 16), small_halves(a >> 24),
                  small_halves(b), small_halves(b >> 8));
  trial.product = sums[0] + 3 * sums[1] + 9 * sums[2] + 27 * sums[3];

  auto weighted = [](const u32* words) { return words[0] + 3 * words[1] + 9 * words[2] + 27 * words[3]; };
  u32 words[4] = {1, 2, 3, 4};
  tensor_multiply_bytes(words, a, b, c);
  trial.short_byte_product = weighted(words);
  tensor_multiply_bytes(words, a, b, c, a + b, b + c, a + c);
  trial.byte_product = weighted(words);
  load_fragments(words, (const uint4*)dynamic_shared() + a % THREADS);
  trial.fragments = weighted(words);
}
