// The route and combine steps of Moe (steps.h), which come before and after experts.cu. Both are bound by latency.
#include "job.cuh"

// Returns this layer's entry in the trace, which is Pick[row][layer][rank].
INLINE Pick* pick_at(const Moe& a, int row, int rank) { return a.picks + row * LAYERS * USED + rank; }

#ifdef BUILD_ROUTE
#include "choose.cuh"
#include "matvec.cuh"
#include "signals.cuh"

constexpr int PICKS = CAPACITY * USED;

// The blocks along x that come before those of the shared expert: one plans, and the others quantise a row each.
constexpr int MOST_QUANTISING_BLOCKS = 4;
constexpr int ROUTE_BLOCKS = 1 + MIN(CAPACITY, MOST_QUANTISING_BLOCKS);

// An expert's users are a bit for each row that picked it. This bit is set as well if some row ranks the expert high
// enough that it may not be skipped.
constexpr u32 IS_REQUIRED = 1u << (WORD_BITS - 1);

// Once an expert has a job, its entry in the block's table is the job's index * ROUTES + the expert's route.
constexpr int ROUTES = BY_SKIP + 1;

INLINE Job* job_of(const Moe& a, u32 entry) {
  return (entry % ROUTES == BY_CPU ? a.host_jobs : a.jobs) + entry / ROUTES;
}

// Returns how many of the misses in page-locked RAM to fetch. The CPU takes as many as it finishes before PCIe would,
// given that its way there and back is longer by 0.4 of an expert. So its share is rounded up only from 0.4 on.
INLINE int fetch_count(const Moe& a, int fetchable, int unfetchable, float pcie_share) {
  constexpr float ROUNDING = 0.6f;
  int misses = fetchable + unfetchable;
  int cpu_experts = MAX((int)((misses + ROUNDING) * (1 - pcie_share)), unfetchable);
  return MIN(MAX(misses - cpu_experts, 0), (int)a.most_fetches);
}

// Returns the place of a free expert slot that a fetch may stay in, or AT_DRIVE if there is none left.
INLINE u32 claim_landing(Landings* landings) {
  if (landings->count > 0) {
    int left = atomicAdd(&landings->count, -1);
    if (left > 0) {
      return landings->place[left - 1];
    }
  }
  return AT_DRIVE;
}

// The whole block copies one row of the inputs to RAM, for the CPU pool.
INLINE void send_row(const Moe& a, int row) {
  constexpr int ROW_QUADS = WIDTH / QUAD;
  constexpr int PASSES = CEIL_DIV(ROW_QUADS, THREADS);
  int thread = threadIdx.x;
  float4 loaded[PASSES];
  UNROLLED (pass, PASSES) {
    loaded[pass] = quad_at(a.x + row * WIDTH + MIN(QUAD * (pass * THREADS + thread), WIDTH - QUAD));
  }
  UNROLLED (pass, PASSES) {
    int quad = pass * THREADS + thread;
    if (quad < ROW_QUADS) {
      ((float4*)a.host_x)[row * ROW_QUADS + quad] = loaded[pass];
    }
  }
}

// One block picks the rows' experts, makes a job of each expert, and rings the doorbell if the CPU pool has any.
//
// A thread takes a pick. The first pick of each expert leads: it decides the route and writes the job. Which misses are
// fetched depends on timing, and cannot change the result.
INLINE void plan(const Moe& a, int rows) {
  __shared__ u32 table[EXPERTS];  // each expert's place, and later its job and route
  __shared__ u32 users[EXPERTS];
  __shared__ u32 cpu_rows;  // a bit for each row that the CPU pool needs
  __shared__ int experts[PICKS];
  __shared__ int fetchable;
  __shared__ int unfetchable;
  __shared__ int hits;
  __shared__ int cpu_jobs;
  __shared__ int cpu_picks;
  __shared__ float weights[PICKS];
  int pick = threadIdx.x;
  int row = pick / USED;
  float pcie_share = *a.pcie_share;
  FOR_THREADS (expert, EXPERTS) {
    table[expert] = a.table[expert];
    users[expert] = 0;
  }
  if (pick == 0) {
    cpu_rows = 0;
    cpu_picks = 0;
    cpu_jobs = 0;
    hits = 0;
    fetchable = 0;
    unfetchable = 0;
  }
  __syncthreads();
  await_inputs();

  // 1. A warp picks a row's experts, after which lane n has rank n.
  for (int r = WARP; r < rows; r += WARPS) {
    choose_experts<SUBSTITUTE_FROM>(a.logits + r * EXPERTS, table, a.margin, experts + r * USED, weights + r * USED);
    if (LANE < USED) {
      bool is_required = SKIP_FROM == 0 || LANE < SKIP_FROM;
      atomicOr(users + experts[r * USED + LANE], 1u << r | (is_required ? IS_REQUIRED : 0));
    }
  }
  __syncthreads();

  // 2. The hits are numbered, and so are the misses that could be fetched.
  int expert = row < rows ? experts[pick] : 0;
  int earlier_picks = count_bits(users[expert] & ((1u << row % WORD_BITS) - 1));
  u32 place = table[expert];
  u32 expert_rows = users[expert] & ~IS_REQUIRED;
  bool is_computed = row < rows && (users[expert] & IS_REQUIRED || place >= AT_VRAM);
  bool leads = is_computed && earlier_picks == 0;
  int number = 0;
  u32 landed = AT_DRIVE;
  if (leads && place >= AT_LOCKED) {
    number = atomicAdd(place == AT_LOCKED ? &fetchable : &hits, 1);
  } else if (leads) {
    atomicAdd(&unfetchable, 1);
  }
  __syncthreads();

  // 3. Each expert gets its route and its job.
  int fetches = fetch_count(a, fetchable, unfetchable, pcie_share);
  if (leads) {
    int route = BY_CPU;
    if (place >= AT_VRAM) {
      route = BY_HIT;
    } else if (place == AT_LOCKED && number < fetches) {
      route = BY_FETCH;
    }
    if (route == BY_FETCH) {
      landed = claim_landing(a.landings);
    }
    if (route == BY_CPU) {
      number = atomicAdd(&cpu_jobs, 1);
      atomicOr(&cpu_rows, expert_rows);
    }
    int job_index = number + (route == BY_FETCH ? hits : 0);
    u32 entry = ROUTES * job_index + route;
    table[expert] = entry;
    Job* job = job_of(a, entry);
    store_job_head(job,
                   {.expert = (u32)expert, .count = (u32)count_bits(expert_rows), .place = place, .landed = landed});
    if (route != BY_CPU) {
      clear_progress(job);
    }
  }
  __syncthreads();

  // 4. Each pick enters its job, the trace and, if the CPU computes it, the list of results to collect.
  if (is_computed) {
    job_of(a, table[expert])->pick[earlier_picks] = pick;
  }
  if (row < rows) {
    i32 route = is_computed ? (i32)table[expert] % ROUTES : BY_SKIP;
    *pick_at(a, row, pick % USED) = {.expert = expert, .route = route, .landed = landed, .weight = weights[pick]};
  }
  if (is_computed && table[expert] % ROUTES == BY_CPU) {
    a.plan->cpu_pick[atomicAdd(&cpu_picks, 1)] = pick;
  }
  if (cpu_jobs != 0) {
    __syncthreads();
  }
  if (pick == 0) {
    store_plan_counts(a.plan, {.hits = (u32)hits, .fetches = (u32)fetches, .cpu_picks = (u32)cpu_picks});
  }
  if (cpu_jobs == 0) {
    return;
  }

  // 5. The CPU pool gets the end of its list and its inputs.
  if (pick == 0) {
    a.host_jobs[cpu_jobs].count = 0;
  }
  for (int r = 0; r < rows; r++) {
    if (cpu_rows >> r & 1) {
      send_row(a, r);
    }
  }
  ring_bell(a.mailbox, stamp(a.window, a.ticket));
}

// Does one block's share of shared = shared_down (silu(shared_x) * shared_up).
template <int TYPE, int COLUMNS, int LANES, int BATCH>
INLINE void finish_shared_expert(const Moe& a, int rows, int block, int blocks) {
  auto input = [&](int row, int column) {
    int at = column + row * COLUMNS;
    return gated_quad(a.shared_x + at, a.shared_up + at);
  };
  auto output = [&](int row, int item, const float* results) { a.shared[row * WIDTH + item] = results[0]; };
  MatvecShare share = {.matrix = a.shared_down, .items = WIDTH, .rows = rows, .block = block, .blocks = blocks};
  matvec<TYPE, COLUMNS, LANES, BATCH>(share, input, output);
}

// PARTS (matvec.cuh) has one part if there is a shared expert, and is empty otherwise.
#define PART(index, type, lanes, batch, first_block, blocks)                     \
  if (int block = blockIdx.x - ROUTE_BLOCKS; block >= 0) {                       \
    finish_shared_expert<type, SHARED_FF, lanes, batch>(a, rows, block, blocks); \
    return;                                                                      \
  }

// The first block plans, and the next ROWS along x quantise a row each for the experts. The rest finish the shared
// expert, which needs no plan and so runs beside it.
KERNEL void route(const Moe& a) {
  int rows = a.window->rows;
  PARTS
  int row = blockIdx.y * ROWS + blockIdx.x - 1;
  bool is_first_block = blockIdx.x + blockIdx.y == 0;
  if (is_first_block) {
    plan(a, rows);
    return;
  }
  await_inputs();
  if (blockIdx.x == 0 || blockIdx.x > ROWS || row >= rows) {
    return;
  }
  using QuantisedInput = Inputs<Q8_0, WIDTH, 1>;  // the same for every quantised type
  ((QuantisedInput*)a.packed_x)[row].fill([&](int, int column) { return quad_at(a.x + row * WIDTH + column); });
}
#endif

#ifdef BUILD_COMBINE
// A thread takes one column of row blockIdx.y. It sums the shared expert and then the picks by rank, whichever side
// computed them, and adds the result to each stream of the residual.
KERNEL void combine(const Moe& a) {
  int row = blockIdx.y;
  int column = MIN((int)(blockIdx.x * THREADS + threadIdx.x), WIDTH - 1);
  if (row >= a.window->rows) {
    await_inputs();
    return;
  }
  // The picks come from the kernel before the last, so they can be read before the wait.
  float weights[USED];
  u32 computed_ranks = 0;
  UNROLLED (rank, USED) {
    Pick pick = load_pick(pick_at(a, row, rank));
    computed_ranks |= (pick.route != BY_SKIP ? 1 : 0) << rank;
    weights[rank] = pick.weight;
  }
  await_inputs();

  float* residual = a.residual + row * STREAMS * WIDTH + column;
  float before[STREAMS];
  float gates[STREAMS];
  UNROLLED (stream, STREAMS) {
    before[stream] = residual[stream * WIDTH];
    gates[stream] = a.gates ? a.gates[row * STREAMS + stream] : 1.f;
  }
  float results[USED] = {};
  UNROLLED (rank, USED) {
    if (computed_ranks >> rank & 1) {
      results[rank] = a.out[(row * USED + rank) * WIDTH + column];
    }
  }

  float sum = 0;
  if (SHARED_FF != 0) {
    sum = sigmoid(a.shared_gate[row]) * a.shared[row * WIDTH + column];
  }
  UNROLLED (rank, USED) {
    sum = fmaf(weights[rank], results[rank], sum);
  }
  if (blockIdx.x * THREADS + threadIdx.x < WIDTH) {
    UNROLLED (stream, STREAMS) {
      residual[stream * WIDTH] = fmaf(gates[stream], a.scale * sum, before[stream]);
    }
  }
}
#endif
