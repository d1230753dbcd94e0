// PromptAttention (prompt.h): prompt_prepare, the indexer's two kernels if there is one, and prompt_attend.
#include "heads.cuh"
#include "prompt.h"

INLINE const i32* pages_of(const PromptAttention& a) { return a.step.page_table + a.span.slot * PAGES; }

#ifdef BUILD_PROMPT_PREPARE
// A warp to a head of row blockIdx.y: keys, values, the indexer's key, queries, the indexer's queries.
KERNEL void prompt_prepare(const PromptAttention& a) {
  __shared__ float heads[WARPS][MAX(HEAD_SIZE, INDEX_SIZE)];
  float* head = heads[WARP];
  u64 row = blockIdx.y;
  int h = blockIdx.x * WARPS + WARP, position = a.span.position + row;
  if (h < 2 * KV_HEADS) {
    const u16* source = (h % 2 ? a.v : a.k) + (row * KV_HEADS + h / 2) * HEAD_SIZE;
    if (h % 2) FOR_LANES(i, HEAD_SIZE) head[i] = half_to_float(source[i]);
    if (h % 2 == 0)
      prepare<HEAD_SIZE>(head, a.step, a.step.k_norm, position, [&](int i) { return half_to_float(source[i]); });
    store_in_pair(kv_record(&a.step, pages_of(a)[position / PAGE_TOKENS], position, h / 2, PAIR_BYTES), h % 2, head);
  } else if ((h -= 2 * KV_HEADS + 1) < 0) {
    if (!INDEX_HEADS || (position + 1) % INDEX_RATIO) return;
    const float* ring = of_slot(a.step.index_ring, a.span.slot, a.step.slot_bytes);
    store_block_key(head, a.step, pages_of(a), position, [&](int back, int i) {
      return back <= row ? half_to_float(a.index_k[(row - back) * INDEX_SIZE + i])
                         : ring[(position - back) % MAX(RING_ROWS, 1) * INDEX_SIZE + i];
    });
  } else if (h < HEADS && a.q) {
    u16* q = a.q + (row * HEADS + h) * Q_PITCH;
    prepare<HEAD_SIZE>(head, a.step, a.step.q_norm, position, [&](int i) { return half_to_float(q[i]); });
    each_mixed<KEY_TYPE>(head, [&](int i, float x) { i < HEAD_SIZE ? q[i] = float_to_half(x) : 0; });
  } else if (h - HEADS < INDEX_HEADS && a.q) {
    u16* q = a.index_q + (row * INDEX_HEADS + h - HEADS) * INDEX_SIZE;
    prepare<INDEX_SIZE>(head, a.step, a.step.index_q_norm, position, [&](int i) { return half_to_float(q[i]); });
    FOR_LANES(i, INDEX_SIZE) q[i] = float_to_half(head[i]);
  }
}
#endif

#ifdef BUILD_PROMPT_SCORE
// A warp holds the queries of 16 rows, and takes every gridDim.x-th eight keys. Bound by the tensor cores.
KERNEL void prompt_score(const PromptAttention& a) {
  constexpr int OCTETS = CEIL_DIV(INDEX_SIZE, 32);  // of a lane
  int first = (blockIdx.y * WARPS + WARP) * 16, last = MIN(first + 16, a.span.count) - 1;
  int position = a.span.position + a.span.done + last, blocks = (position + 1) / INDEX_RATIO;
  if (last < first || !is_sparse(position, INDEX_RATIO, INDEX_BUDGET)) return;
  auto load = [&](const u16* head, int i) {
    return INDEX_SIZE % 32 == 0 || 32 * i + LANE % 4 * 8 < INDEX_SIZE ? ((const uint4*)head)[4 * i + LANE % 4]
                                                                      : uint4{};
  };
  auto key_of = [&](int block) {
    return block_key(&a.step, pages_of(a), MIN(block, blocks - 1), INDEX_RATIO, INDEX_SIZE);
  };
  uint4 q[INDEX_HEADS][2][OCTETS], next[OCTETS];
  UNROLLED(h, INDEX_HEADS) UNROLLED(half, 2) UNROLLED(i, OCTETS) {
    u64 row = a.span.done + MIN(first + 8 * half + (int)LANE / 4, last);
    q[h][half][i] = load(a.index_q + (row * INDEX_HEADS + h) * INDEX_SIZE, i);
  }
  UNROLLED(i, OCTETS) next[i] = load(key_of(8 * blockIdx.x + LANE / 4), i);
  const u16* after = key_of(8 * (blockIdx.x + gridDim.x) + LANE / 4);
  for (int block = 8 * blockIdx.x; block < blocks; block += 8 * gridDim.x) {
    uint4 key[OCTETS];
    UNROLLED(i, OCTETS) key[i] = next[i], next[i] = load(after, i);
    after = key_of(block + 16 * gridDim.x + LANE / 4);
    float sums[INDEX_HEADS][4] = {}, scores[4] = {};
    UNROLLED(i, OCTETS) UNROLLED(h, INDEX_HEADS) multiply_octets(sums[h], q[h][0][i], q[h][1][i], key[i]);
    UNROLLED(h, INDEX_HEADS) UNROLLED(i, 4) scores[i] += MAX(sums[h][i], 0.f);
    UNROLLED(half, 2) if (int row = first + 8 * half + LANE / 4; row <= last) {
      *(uint2*)(a.scores + (u64)row * SCORES + block + LANE % 4 * 2) = {float_bits(scores[2 * half]),
                                                                        float_bits(scores[2 * half + 1])};
    }
  }
}
#endif

#ifdef BUILD_PROMPT_SELECT
KERNEL void prompt_select(const PromptAttention& a) {
  u64 row = a.span.done + blockIdx.y;
  if (int position = a.span.position + row; is_sparse(position, INDEX_RATIO, INDEX_BUDGET))
    select_blocks(a.scores + (u64)blockIdx.y * SCORES, (position + 1) / INDEX_RATIO, a.selected + row * INDEX_BUDGET);
}
#endif

#ifdef BUILD_PROMPT_ATTEND
// A warp takes sixteen queries that share their keys: the heads of one KV head (blockIdx.z), of ROWS rows. It stages
// sixteen tokens at a time. Bound by reading those.
KERNEL void prompt_attend(const PromptAttention& a) {
  constexpr int GROUP = HEADS / KV_HEADS, OWN = MIN(GROUP, 16), OCTETS = HEAD_SIZE / 8, PIECES = PAIR_BYTES / 16;
  constexpr int KEY_OCTETS = CEIL_DIV(OCTETS, 4), VALUE_OCTETS = CEIL_DIV(OCTETS, 8);  // of a lane
  struct Shared {
    uint4 q[KEY_OCTETS][2][32];
    uint4 kv[16][PIECES / 4 * 4 + 6];  // tokens start 32 bytes apart in the banks
  };
  static_assert(sizeof(Shared) * WARPS <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = ((Shared*)dynamic_shared())[WARP];
  int first = (blockIdx.y * WARPS + WARP) * ROWS, last = MIN(first + ROWS, a.span.count) - 1, c = LANE % 4;
  if (last < first) return;
  int position = a.span.position + last, count = attended_count(position, INDEX_RATIO, INDEX_BUDGET), ends[2];
  u64 heads[2];
  bool is_real[2];
  UNROLLED(half, 2) {
    int query = 8 * half + LANE / 4, row = first + query / OWN, head = blockIdx.x * OWN + query % OWN;
    is_real[half] = row <= last && head < GROUP, row = MIN(row, last), ends[half] = count - (last - row);
    heads[half] = (u64)row * HEADS + blockIdx.z * GROUP + MIN(head, GROUP - 1);
    const uint4* q = (const uint4*)(a.q + heads[half] * Q_PITCH);
    UNROLLED(i, KEY_OCTETS) shared.q[i][half][LANE] = 4 * i + c < OCTETS ? q[4 * i + c] : uint4{};
  }
  auto record_of = [&](int i) {
    int at = attended_position(MIN(i, count - 1), a.selected + (u64)last * INDEX_BUDGET, position, INDEX_RATIO,
                               INDEX_BUDGET);
    return (u64)kv_record(&a.step, pages_of(a)[at / PAGE_TOKENS], at, blockIdx.z, PAIR_BYTES);
  };

  float sums[VALUE_OCTETS][8][4] = {}, top[2] = {-3e38f, -3e38f}, total[2] = {};
  u64 record = record_of(LANE % 16);
  for (int done = 0; done < count; done += 16) {
    UNROLLED(i, 4) {
      int token = 4 * i + LANE / 8;
      const uint4* from = (const uint4*)((u64)shuffle(record >> 32, token) << 32 | shuffle(record, token));
      UNROLLED(j, CEIL_DIV(PIECES, 8))
      if (int piece = 8 * j + LANE % 8; piece < PIECES)
        copy_async((u8*)(shared.kv[token] + piece), (const u8*)(from + piece));
    }
    record = record_of(done + 16 + LANE % 16);
    wait_for_copies();
    sync_warp();

    float scores[2][4] = {};
    UNROLLED(i, KEY_OCTETS) UNROLLED(n, 2) {
      uint4 key = kv_octet<KEY_TYPE, HEAD_SIZE>((const u8*)shared.kv[8 * n + LANE / 4], MIN(4 * i + c, OCTETS - 1));
      multiply_octets(scores[n], shared.q[i][0][LANE], shared.q[i][1][LANE], key);
    }
    u32 shares[2][2];
    float kept[2];
    UNROLLED(half, 2) {
      float s[4], best = top[half];
      UNROLLED(i, 4) {
        s[i] = done + i / 2 * 8 + 2 * c + i % 2 < ends[half] ? scores[i / 2][2 * half + i % 2] * a.step.scale : -3e38f;
        best = MAX(best, s[i]);
      }
      UNROLLED(bit, 2) {
        float other = bits_float(shuffle_xor(float_bits(best), 1 << bit));
        best = MAX(best, other);
      }
      UNROLLED(i, 4) s[i] = quick_exp(s[i] - best);
      kept[half] = quick_exp(top[half] - best), top[half] = best;
      total[half] = fmaf(total[half], kept[half], (s[0] + s[1]) + (s[2] + s[3]));
      UNROLLED(n, 2) shares[half][n] = pack_halves(s[2 * n], s[2 * n + 1]);
    }
    if (warp_max((u32)(kept[0] != 1 || kept[1] != 1))) {
      UNROLLED(j, VALUE_OCTETS) UNROLLED(i, 8) UNROLLED(k, 4) sums[j][i][k] *= kept[k / 2];
    }
    // Column r of multiply (j, i) is value i of octet 8j + r.
    UNROLLED(j, VALUE_OCTETS) {
      uint4 v[4];
      UNROLLED(t, 4) {
        const u8* value = (const u8*)shared.kv[t / 2 * 8 + 2 * c + t % 2] + KEY_BYTES;
        v[t] = kv_octet<VALUE_TYPE, HEAD_SIZE>(value, MIN(8 * j + (int)LANE / 4, OCTETS - 1));
      }
      UNROLLED(i, 8) {
        auto pair = [&](uint4 a, uint4 b) { return pick_bytes((&a.x)[i / 2], (&b.x)[i / 2], i % 2 ? 0x7632 : 0x5410); };
        tensor_multiply(sums[j][i], shares[0][0], shares[1][0], shares[0][1], shares[1][1], pair(v[0], v[1]),
                        pair(v[2], v[3]));
      }
    }
    sync_warp();
  }
  // kv_mixed_run's transform. Value 16 * (c % 2) + 8 * k + i of a run is in sums[j][i][2 * half + k].
  constexpr int RUN = kv_mixed_run(VALUE_TYPE, HEAD_SIZE);
  UNROLLED(j, VALUE_OCTETS) UNROLLED(half, 2) {
    auto at = [&](int n) -> float& { return sums[j][n % 8][2 * half + n / 8]; };
    UNROLLED(bit, 4) UNROLLED(n, 16) if (1 << bit < RUN && !(n >> bit & 1)) {
      float x = at(n), y = at(n + (1 << bit));
      at(n) = 0.70710678f * (x + y), at(n + (1 << bit)) = 0.70710678f * (x - y);
    }
    if (RUN == 32) UNROLLED(n, 16) {
        at(n) = 0.70710678f * (bits_float(shuffle_xor(float_bits(at(n)), 1)) + (c % 2 ? -at(n) : at(n)));
      }
  }
  UNROLLED(half, 2) {
    float factor = 1.f / lane_sum<4>(total[half]);
    UNROLLED(j, VALUE_OCTETS) UNROLLED(k, 2) if (int octet = 8 * j + 2 * c + k; is_real[half] && octet < OCTETS) {
      UNROLLED(quad, 2) {
        int at = 8 * octet + 4 * quad;
        float4 g = GATED ? load_quad(a.q + heads[half] * Q_PITCH + HEAD_SIZE + at) : float4{};
        auto value = [&](int i, float gate) {
          return sums[j][4 * quad + i][2 * half + k] * factor * (GATED ? quick_sigmoid(gate) : 1.f);
        };
        store_quad(a.out + heads[half] * HEAD_SIZE + at, {value(0, g.x), value(1, g.y), value(2, g.z), value(3, g.w)});
      }
    }
  }
}
#endif
