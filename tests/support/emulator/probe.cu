// Applies each intrinsic to random words, so that the emulator's can be compared with the hardware's.
#include <intrinsics.cuh>

struct Probe {
  u32* words;  // [thread][16]: three inputs, then the results
};

KERNEL void probe(const Probe& probe) {
  await_inputs();
  u32 *w = probe.words + 16 * threadIdx.x, a = w[0], b = w[1], c = load_fresh(w + 2);
  copy_async(dynamic_shared() + 16 * threadIdx.x, (const u8*)w);
  wait_for_copies();
  __syncthreads();
  w[4] = dot4(a, b, c >> 8);
  w[5] = pick_bytes(a, b, c & 0xffff7777);
  w[6] = funnel_right(a, b, c % 32);
  w[7] = shuffle(a, c % 32);
  w[8] = shuffle_xor(a, 5);
  w[9] = warp_max(a);
  w[10] = float_bits(half_to_float(a & 0xfbff));
  w[11] = float_to_half(bits_float(a & 0x87ffffff | 0x40000000) * (c % 2 ? 1e-6f : 1.f));
  w[12] = ((const u32*)dynamic_shared())[4 * (63 - threadIdx.x)];
  w[13] = now_ns() > 0;
  w[14] = fma_halves(a & 0xbfffbfff, b & 0xbfffbfff, pack_halves(c % 77 * 0.1f, count_bits(c)));
  float sums[4] = {1, 2, 3, 4};
  auto small = [&](u32 bits) { return pack_halves(bits % 16, bits / 16 % 16); };
  tensor_multiply(sums, small(a), small(a >> 8), small(a >> 16), small(a >> 24), small(b), small(b >> 8));
  w[15] = sums[0] + 3 * sums[1] + 9 * sums[2] + 27 * sums[3];
}
