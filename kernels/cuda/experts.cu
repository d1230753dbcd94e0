// The GPU's share of the experts step of Moe (steps.h), in one kernel. Its blocks, in order:
//   COPIERS that bring the fetched experts from page-locked RAM into their landing slots, or into `staging`,
//     and then collect the results of the CPU;
//   for the hits and then for the fetches, each job's tiles of gate and up, and then each job's tiles of down.
// A block waits only on counters that earlier blocks raise. Hits are bound by decoding, fetches by PCIe.
//
// The copiers keep about 256 KB in flight. Half of that nearly fills the link, and megabytes stall all other reads.
// Eight lanes to a weight row give the order of exact.h.
#include "dot.cuh"

CONSTANT int row_bytes(int type, int columns) { return columns / block_weights(type) * block_bytes(type); }
constexpr int GATE_BYTES = FF * row_bytes(GATE_TYPE, WIDTH), UP_BYTES = FF * row_bytes(UP_TYPE, WIDTH);
constexpr int DOWN_BYTES = WIDTH * row_bytes(DOWN_TYPE, FF);
constexpr int UP_TILES = 2 * CEIL_DIV(FF, UP_TILE), DOWN_TILES = CEIL_DIV(WIDTH, DOWN_TILE);

// `head` is a job's first four words, and `fetch` its number among the fetches.
INLINE u8* slot_of(const Moe& a, uint4 head, int fetch) {
  u32 place = MAX(head.z, head.w);
  return place >= AT_VRAM ? a.arena + (u64)(place - AT_VRAM) * SLOT_UNIT
                          : a.staging + fetch * (u64)ROUND_UP(GATE_BYTES + UP_BYTES + DOWN_BYTES, SLOT_UNIT);
}

// The warps take turns with pieces of 2 KB, which start on whole lines of the source: split lines cost a fifth more.
INLINE void fetch(const Moe& a, Job* jobs, int count) {
  uint4 own = load_fresh((const uint4*)(jobs + MIN((int)LANE, count - 1)));
  int piece = WARP * COPIERS + blockIdx.x;
  auto copy = [&](u8* to, const u8* from, u32 bytes) {
    int skew = (u32)(u64)from & 127, pieces = CEIL_DIV(skew + bytes, 2048);
    for (; piece < pieces; piece += WARPS * COPIERS) {
      uint4 words[4];
      u32 at = 2048 * piece + 16 * LANE - skew;
      UNROLLED(i, 4) if (at + 512 * i < bytes) words[i] = load_once((const uint4*)(from + (at + 512 * i)));
      UNROLLED(i, 4) if (at + 512 * i < bytes) * (uint4*)(to + (at + 512 * i)) = words[i];
    }
    piece -= pieces;
  };
  for (int n = 0; n < count; n++) {
    u32 expert = shuffle(own.x, n);
    u8* slot = slot_of(a, {0, 0, 0, shuffle(own.w, n)}, n);
    copy(slot, a.gate.data + expert * a.gate_stride, GATE_BYTES);
    copy(slot + GATE_BYTES, a.up.data + expert * a.up_stride, UP_BYTES);
    sync_warp();
    if (LANE == 0) raise(jobs[n].copied);
    copy(slot + GATE_BYTES + UP_BYTES, a.down.data + expert * a.down_stride, DOWN_BYTES);
    sync_warp();
    if (LANE == 0) raise(jobs[n].copied + 1);
  }
}

INLINE void collect(const Moe& a, int picks) {
  constexpr int PASSES = CEIL_DIV(WIDTH / 4, THREADS);
  int pick = a.plan->cpu_pick[blockIdx.x];
  await_answer(a.mailbox, stamp(a.window, a.ticket));
  for (int n = blockIdx.x; n < picks; n += COPIERS, pick = a.plan->cpu_pick[n]) {
    float4 v[PASSES];
    auto at = [&](int i) { return pick * (WIDTH / 4) + MIN(i * THREADS + (int)threadIdx.x, WIDTH / 4 - 1); };
    UNROLLED(i, PASSES) v[i] = load_fresh((const float4*)a.host_out + at(i));
    UNROLLED(i, PASSES)((float4*)a.out)[at(i)] = v[i];
  }
}

struct Task {
  Job* job;
  int count, first_pick;
  const u8* slot;
  const u32* copied;  // for a fetch, what to wait on before reading the slot
  Mailbox* mailbox;
};

// Multiplies `rows` weight rows with each row that picked the job. ready() waits for the inputs. fill(inputs, pick)
// loads a pick's input, and output(pick) is where its results go.
template <int TYPE, int COLUMNS, int TILE, class Ready, class Fill, class Output>
INLINE void multiply(const Task& task, const u8* source, int rows, const u8* codebook, Ready ready, Fill fill,
                     Output output) {
  constexpr int ROW_BYTES = row_bytes(TYPE, COLUMNS), SPAN = MIN(TILE, THREADS / 8);
  // Rows that start in different banks can lie across the lanes, which then share their input loads.
  constexpr bool ACROSS = !is_float(TYPE) && ROW_BYTES % 16;
  struct Shared {
    u8 tile[staged_bytes(TILE * ROW_BYTES)];
    u8 book[codebook_bytes(TYPE) + 16];
    Inputs<TYPE, COLUMNS, 1> inputs;
    float sums[8][TILE + 4];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = *(Shared*)dynamic_shared();

  stage<THREADS>(shared.book, codebook, codebook_bytes(TYPE), threadIdx.x);
  if (!task.copied) stage<THREADS>(shared.tile, source, rows * ROW_BYTES, threadIdx.x);
  ready();
  int lane = ACROSS ? threadIdx.x / SPAN : threadIdx.x % 8, own_row = ACROSS ? threadIdx.x % SPAN : threadIdx.x / 8;
  for (int i = 0, pick = task.first_pick; i < task.count; i++) {
    int next = task.job->pick[MIN(i + 1, task.count - 1)];
    fill(shared.inputs, pick);
    if (task.copied && i == 0) {  // fetched weights come last
      await_count(task.copied, WARPS * COPIERS, task.mailbox);
      stage<THREADS>(shared.tile, source, rows * ROW_BYTES, threadIdx.x);
    }
    wait_for_copies();
    __syncthreads();
    if (threadIdx.x < 8 * SPAN) {
      const u8* weights[TILE / SPAN];
      float sums[TILE / SPAN][1];
      UNROLLED(p, TILE / SPAN) weights[p] = staged(shared.tile, source) + MIN(p * SPAN + own_row, rows - 1) * ROW_BYTES;
      shared.inputs.template dot<8, TILE / SPAN>(sums, weights, lane, 0, shared.book);
      UNROLLED(p, TILE / SPAN) shared.sums[lane][p * SPAN + own_row] = sums[p][0];
    }
    __syncthreads();
    FOR_THREADS(row, rows) {
      float s[8];
      UNROLLED(k, 8) s[k] = shared.sums[k][row];
      output(pick)[row] = pairwise(s);
    }
    pick = next;
  }
}

// hidden is [pick][gate, up][FF].
INLINE void up_tile(const Moe& a, const Task& task, int tile) {
  int side = tile % 2, first = tile / 2 * UP_TILE, rows = MIN(UP_TILE, FF - first);
  auto input = [&](auto& inputs, int pick) {
    if constexpr (sizeof inputs == sizeof(Packed<WIDTH>)) {
      stage<THREADS>((u8*)&inputs, (const u8*)((const Packed<WIDTH>*)a.packed_x + pick / USED), sizeof inputs,
                     threadIdx.x);
    } else {
      inputs.fill([&](int, int column) { return quad_at(a.x + pick / USED * WIDTH + column); });
    }
  };
  auto output = [&](int pick) { return a.hidden + (2 * pick + side) * FF + first; };
  if (side && UP_TYPE != GATE_TYPE) {
    const u8* source = task.slot + GATE_BYTES + first * row_bytes(UP_TYPE, WIDTH);
    multiply<UP_TYPE, WIDTH, UP_TILE>(task, source, rows, a.up.codebook, [] {}, input, output);
  } else {
    const u8* source = task.slot + side * GATE_BYTES + first * row_bytes(GATE_TYPE, WIDTH);
    multiply<GATE_TYPE, WIDTH, UP_TILE>(task, source, rows, a.gate.codebook, [] {}, input, output);
  }
  __syncthreads();
  if (threadIdx.x == 0) raise(&task.job->multiplied);
}

INLINE void down_tile(const Moe& a, const Task& task, int tile) {
  int first = tile * DOWN_TILE;
  auto ready = [&] { await_count(&task.job->multiplied, UP_TILES, a.mailbox); };
  auto input = [&](auto& inputs, int pick) {
    const float* gate = a.hidden + 2 * pick * FF;
    inputs.fill([&](int, int column) { return gated_quad(gate + column, gate + FF + column); });
  };
  auto output = [&](int pick) { return a.out + pick * WIDTH + first; };
  const u8* source = task.slot + GATE_BYTES + UP_BYTES + first * row_bytes(DOWN_TYPE, FF);
  multiply<DOWN_TYPE, FF, DOWN_TILE>(task, source, MIN(DOWN_TILE, WIDTH - first), a.down.codebook, ready, input,
                                     output);
}

KERNEL void experts(const Moe& a) {
  await_inputs();
  // The first blocks load their job beside the counts, on the guess that it is a hit.
  int block = blockIdx.x - COPIERS, guess = MIN(MAX(block, 0) / UP_TILES, JOBS - 1);
  uint4 counts = load_fresh((const uint4*)a.plan);
  uint4 head = load_fresh((const uint4*)(a.jobs + guess));
  int pick = load_fresh(a.jobs[guess].pick), hits = counts.x, fetches = counts.y;
  if (block < 0) {
    if (fetches) fetch(a, a.jobs + hits, fetches);
    if (blockIdx.x < counts.z) collect(a, counts.z);
    return;
  }
  if (block >= (hits + fetches) * (UP_TILES + DOWN_TILES)) return;

  bool is_fetch = block >= hits * (UP_TILES + DOWN_TILES);
  block -= is_fetch * hits * (UP_TILES + DOWN_TILES);
  int past_ups = block - (is_fetch ? fetches : hits) * UP_TILES;
  int n = past_ups < 0 ? block / UP_TILES : past_ups / DOWN_TILES;
  Job* job = a.jobs + is_fetch * hits + n;
  if (job != a.jobs + guess) head = load_fresh((const uint4*)job), pick = load_fresh(job->pick);
  Task task = {job, (int)head.y, pick, slot_of(a, head, n), is_fetch ? job->copied + (past_ups >= 0) : 0, a.mailbox};
  past_ups < 0 ? up_tile(a, task, block % UP_TILES) : down_tile(a, task, past_ups % DOWN_TILES);
}
