// The GPU's share of the experts step of Moe (steps.h), in one kernel. Its blocks are, in order:
//   1. COPIERS blocks, which bring the fetched experts from page-locked RAM into their landing slots or into `staging`,
//      and then collect the results of the CPU;
//   2. for the hits, each job's tiles of gate and up, and then each job's tiles of down;
//   3. the same for the fetches.
// A block waits only on counters that earlier blocks raise, so it cannot wait for one that has no room to start.
//
// Hits are bound by decoding, and fetches by PCIe. The copiers keep about 256 KB in flight: half of that nearly fills
// PCIe, and megabytes stall all other reads.
#include "dot.cuh"
#include "job.cuh"
#include "signals.cuh"

// An expert slot holds gate, up and down, in that order.
constexpr int GATE_BYTES = FF * weight_row_bytes(GATE_TYPE, WIDTH);
constexpr int UP_BYTES = FF * weight_row_bytes(UP_TYPE, WIDTH);
constexpr int DOWN_BYTES = WIDTH * weight_row_bytes(DOWN_TYPE, FF);
constexpr int SLOT_BYTES = ROUND_UP(GATE_BYTES + UP_BYTES + DOWN_BYTES, SLOT_UNIT);

// The tiles of one job. Those of gate and of up alternate.
constexpr int UP_TILES = 2 * CEIL_DIV(FF, UP_TILE);
constexpr int DOWN_TILES = CEIL_DIV(WIDTH, DOWN_TILE);
constexpr int JOB_TILES = UP_TILES + DOWN_TILES;

// Each copier warp raises a fetch's counters in Job::copied once: the first after gate and up, the second after down.
constexpr int COPIER_WARPS = WARPS * COPIERS;
constexpr int UP_COPIED = 0;
constexpr int DOWN_COPIED = 1;

// Returns where a job's weights are, or will be. A fetch that has no landing slot uses its own part of `staging`.
INLINE u8* expert_slot(const Moe& a, u32 place, int fetch) {
  return place >= AT_VRAM ? a.arena + (u64)(place - AT_VRAM) * SLOT_UNIT : a.staging + fetch * (u64)SLOT_BYTES;
}

// ---- The copiers ----

constexpr int PIECE_LOADS = 4;  // that a lane has in flight
constexpr int WARP_LOAD_BYTES = WARP_SIZE * WIDE_BYTES;
constexpr int PIECE_BYTES = PIECE_LOADS * WARP_LOAD_BYTES;

// Copies this warp's pieces of a matrix. The copier warps take turns, and `piece` carries the turn on to the next
// matrix. Pieces start on whole cache lines of the source, because split lines cost a fifth more.
INLINE void copy_pieces(u8* to, const u8* from, u32 bytes, int& piece) {
  int skew = (u32)(u64)from & (CACHE_LINE_BYTES - 1);
  int pieces = CEIL_DIV(skew + bytes, PIECE_BYTES);
  for (; piece < pieces; piece += COPIER_WARPS) {
    uint4 loaded[PIECE_LOADS];
    u32 first = PIECE_BYTES * piece + WIDE_BYTES * LANE - skew;  // before the matrix, it wraps and so is out of range
    UNROLLED (i, PIECE_LOADS) {
      if (first + WARP_LOAD_BYTES * i < bytes) {
        loaded[i] = load_once((const uint4*)(from + (first + WARP_LOAD_BYTES * i)));
      }
    }
    UNROLLED (i, PIECE_LOADS) {
      if (first + WARP_LOAD_BYTES * i < bytes) {
        *(uint4*)(to + (first + WARP_LOAD_BYTES * i)) = loaded[i];
      }
    }
  }
  piece -= pieces;
}

INLINE void fetch_experts(const Moe& a, Job* jobs, int count) {
  static_assert(MAX_FETCHES <= WARP_SIZE, "a lane loads the job of each fetch");
  JobHead lane_job = load_job_head(jobs + MIN((int)LANE, count - 1));
  u32 lane_copy_at = a.host_copies ? ((const u32*)a.host_copies)[lane_job.expert] : 0;
  int piece = WARP * COPIERS + blockIdx.x;
  for (int fetch = 0; fetch < count; fetch++) {
    u32 expert = shuffle(lane_job.expert, fetch);
    u8* slot = expert_slot(a, shuffle(lane_job.landed, fetch), fetch);
    u64 copy_at = (u64)shuffle(lane_copy_at, fetch) * SLOT_UNIT;
    auto fetch_matrix = [&](int offset, const u8* in_file, u32 bytes) {
      copy_pieces(slot + offset, copy_at != 0 ? a.host_copies + copy_at + offset : in_file, bytes, piece);
    };
    fetch_matrix(0, a.gate.data + expert * a.gate_stride, GATE_BYTES);
    fetch_matrix(GATE_BYTES, a.up.data + expert * a.up_stride, UP_BYTES);
    sync_warp();
    if (LANE == 0) {
      count_done(jobs[fetch].copied + UP_COPIED);
    }
    fetch_matrix(GATE_BYTES + UP_BYTES, a.down.data + expert * a.down_stride, DOWN_BYTES);
    sync_warp();
    if (LANE == 0) {
      count_done(jobs[fetch].copied + DOWN_COPIED);
    }
  }
}

// Waits for the CPU pool, and copies this block's share of its results into VRAM.
INLINE void collect_cpu_results(const Moe& a, int cpu_picks) {
  constexpr int ROW_QUADS = WIDTH / QUAD;
  constexpr int PASSES = CEIL_DIV(ROW_QUADS, THREADS);
  int pick = a.plan->cpu_pick[blockIdx.x];
  await_answer(a.mailbox, stamp(a.window, a.ticket));
  for (int n = blockIdx.x; n < cpu_picks; n += COPIERS, pick = a.plan->cpu_pick[n]) {
    float4 loaded[PASSES];
    auto quad_of = [&](int pass) { return pick * ROW_QUADS + MIN(pass * THREADS + (int)threadIdx.x, ROW_QUADS - 1); };
    UNROLLED (pass, PASSES) {
      loaded[pass] = load_fresh((const float4*)a.host_out + quad_of(pass));
    }
    UNROLLED (pass, PASSES) {
      ((float4*)a.out)[quad_of(pass)] = loaded[pass];
    }
  }
}

// ---- The tiles ----

// What a block knows of the job that its tile belongs to.
struct Task {
  Job* job;
  int picks;
  int first_pick;
  const u8* slot;
  const u32* copied;  // for a fetch, the counter to wait on before reading the slot; null for a hit
  Mailbox* mailbox;
};

// Eight lanes share a weight row, which gives the order of exact.h.
constexpr int ROW_LANES = 8;

// Multiplies a tile of `rows` weight rows with the input of each of the job's picks.
// await_ready() waits until those inputs exist, fill(inputs, pick) loads one, and output(pick) is where its results go.
template <int TYPE, int COLUMNS, int TILE_ROWS, class AwaitReady, class Fill, class OutputOf>
INLINE void multiply_tile(const Task& task, const u8* source, int rows, const u8* codebook, AwaitReady await_ready,
                          Fill fill, OutputOf output) {
  constexpr int ROW_BYTES = weight_row_bytes(TYPE, COLUMNS);
  constexpr int ROWS_AT_ONCE = MIN(TILE_ROWS, THREADS / ROW_LANES);
  constexpr int THREAD_ROWS = TILE_ROWS / ROWS_AT_ONCE;
  // If rows start in different banks, neighbouring threads can take different rows, and then share their input loads.
  constexpr bool ROWS_ACROSS_WARP = !is_float(TYPE) && ROW_BYTES % WIDE_BYTES != 0;
  struct Shared {
    u8 tile[staged_bytes(TILE_ROWS * ROW_BYTES)];
    u8 codebook[codebook_room(TYPE)];
    Inputs<TYPE, COLUMNS, 1> inputs;
    float lane_sums[ROW_LANES][TILE_ROWS + QUAD];  // the padding starts each lane in a different bank
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's sum is out of date");
  Shared& shared = *(Shared*)dynamic_shared();

  stage_by_block(shared.codebook, codebook, codebook_bytes(TYPE));
  if (!task.copied) {
    stage_by_block(shared.tile, source, rows * ROW_BYTES);
  }
  await_ready();
  int lane = ROWS_ACROSS_WARP ? threadIdx.x / ROWS_AT_ONCE : threadIdx.x % ROW_LANES;
  int first_row = ROWS_ACROSS_WARP ? threadIdx.x % ROWS_AT_ONCE : threadIdx.x / ROW_LANES;
  int pick = task.first_pick;
  for (int n = 0; n < task.picks; n++) {
    int next_pick = task.job->pick[MIN(n + 1, task.picks - 1)];
    fill(shared.inputs, pick);
    if (task.copied && n == 0) {  // fetched weights are the last thing to arrive
      await_count(task.copied, COPIER_WARPS, task.mailbox);
      stage_by_block(shared.tile, source, rows * ROW_BYTES);
    }
    wait_for_copies();
    __syncthreads();

    if (threadIdx.x < ROW_LANES * ROWS_AT_ONCE) {
      const u8* weights[THREAD_ROWS];
      float sums[THREAD_ROWS][1];
      UNROLLED (i, THREAD_ROWS) {
        weights[i] = staged(shared.tile, source) + MIN(i * ROWS_AT_ONCE + first_row, rows - 1) * ROW_BYTES;
      }
      shared.inputs.template dot<ROW_LANES, THREAD_ROWS>(sums, weights, lane, /*skipped_groups=*/0, shared.codebook);
      UNROLLED (i, THREAD_ROWS) {
        shared.lane_sums[lane][i * ROWS_AT_ONCE + first_row] = sums[i][0];
      }
    }
    __syncthreads();

    FOR_THREADS (row, rows) {
      float sums[ROW_LANES];
      UNROLLED (i, ROW_LANES) {
        sums[i] = shared.lane_sums[i][row];
      }
      output(pick)[row] = pairwise(sums);
    }
    pick = next_pick;
  }
}

// Computes a tile of gate or of up into `hidden`, which is [pick][gate, up][FF].
INLINE void up_tile(const Moe& a, const Task& task, int tile) {
  int matrix = tile % 2;  // 0 is gate, and 1 is up
  int first = tile / 2 * UP_TILE;
  int rows = MIN(UP_TILE, FF - first);
  auto no_wait = [] {};
  auto fill = [&](auto& inputs, int pick) {
    constexpr bool IS_QUANTISED = sizeof inputs == sizeof(QuantisedRow<WIDTH>);
    if constexpr (IS_QUANTISED) {
      stage_by_block((u8*)&inputs, (const u8*)((const QuantisedRow<WIDTH>*)a.packed_x + pick / USED), sizeof inputs);
    } else {
      inputs.fill([&](int, int column) { return quad_at(a.x + pick / USED * WIDTH + column); });
    }
  };
  auto output = [&](int pick) { return a.hidden + (2 * pick + matrix) * FF + first; };

  // If gate and up have one type, they share their code.
  if (matrix != 0 && UP_TYPE != GATE_TYPE) {
    const u8* source = task.slot + GATE_BYTES + first * weight_row_bytes(UP_TYPE, WIDTH);
    multiply_tile<UP_TYPE, WIDTH, UP_TILE>(task, source, rows, a.up.codebook, no_wait, fill, output);
  } else {
    const u8* source = task.slot + matrix * GATE_BYTES + first * weight_row_bytes(GATE_TYPE, WIDTH);
    multiply_tile<GATE_TYPE, WIDTH, UP_TILE>(task, source, rows, a.gate.codebook, no_wait, fill, output);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    count_done(&task.job->multiplied);
  }
}

// Computes a tile of down into `out`, which is [pick][WIDTH], once all the job's tiles of gate and up are done.
INLINE void down_tile(const Moe& a, const Task& task, int tile) {
  int first = tile * DOWN_TILE;
  auto await_hidden = [&] { await_count(&task.job->multiplied, UP_TILES, a.mailbox); };
  auto fill = [&](auto& inputs, int pick) {
    const float* gate = a.hidden + 2 * pick * FF;
    inputs.fill([&](int, int column) { return gated_quad(gate + column, gate + FF + column); });
  };
  auto output = [&](int pick) { return a.out + pick * WIDTH + first; };
  const u8* source = task.slot + GATE_BYTES + UP_BYTES + first * weight_row_bytes(DOWN_TYPE, FF);
  int rows = MIN(DOWN_TILE, WIDTH - first);
  multiply_tile<DOWN_TYPE, FF, DOWN_TILE>(task, source, rows, a.down.codebook, await_hidden, fill, output);
}

// The grid has room for JOBS jobs, and the blocks past the last real job do nothing.
KERNEL void experts(const Moe& a) {
  await_inputs();
  // A block learns its job from the counts. So as not to wait for two loads in a row, it loads beside them the job that
  // it would have as a tile of a hit's gate or up. The first blocks guess right, and they are the ones that matter.
  int tile = blockIdx.x - COPIERS;
  int guess = MIN(MAX(tile, 0) / UP_TILES, JOBS - 1);
  PlanCounts counts = load_plan_counts(a.plan);
  JobHead head = load_job_head(a.jobs + guess);
  int first_pick = load_fresh(a.jobs[guess].pick);
  int hits = counts.hits;
  int fetches = counts.fetches;

  if (tile < 0) {  // a copier
    if (fetches != 0) {
      fetch_experts(a, a.jobs + hits, fetches);
    }
    if (blockIdx.x < counts.cpu_picks) {
      collect_cpu_results(a, counts.cpu_picks);
    }
    return;
  }
  if (tile >= (hits + fetches) * JOB_TILES) {
    return;
  }

  // From here on, tiles and jobs are counted among the hits alone, or among the fetches alone.
  bool is_fetch = tile >= hits * JOB_TILES;
  if (is_fetch) {
    tile -= hits * JOB_TILES;
  }
  int down_index = tile - (is_fetch ? fetches : hits) * UP_TILES;  // negative for a tile of gate or up
  int job_index = down_index < 0 ? tile / UP_TILES : down_index / DOWN_TILES;
  Job* job = a.jobs + (is_fetch ? hits : 0) + job_index;
  if (job != a.jobs + guess) {
    head = load_job_head(job);
    first_pick = load_fresh(job->pick);
  }
  Task task = {
      .job = job,
      .picks = (int)head.count,
      .first_pick = first_pick,
      .slot = expert_slot(a, MAX(head.place, head.landed), job_index),
      .copied = is_fetch ? job->copied + (down_index >= 0 ? DOWN_COPIED : UP_COPIED) : nullptr,
      .mailbox = a.mailbox,
  };
  if (down_index < 0) {
    up_tile(a, task, tile % UP_TILES);
  } else {
    down_tile(a, task, down_index % DOWN_TILES);
  }
}
