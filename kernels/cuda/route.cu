// The route step of Moe (steps.h), which comes before experts.cu. It is bound by latency.
#include "choose.cuh"
#include "job.cuh"
#include "matvec.cuh"
#include "misses.cuh"
#include "prefetch.cuh"
#include "signals.cuh"

constexpr int PICKS = CAPACITY * USED;

// The blocks along x that come before those of the shared expert: one plans, and the others quantise a row each.
constexpr int MOST_QUANTISING_BLOCKS = 8;
constexpr int ROUTE_BLOCKS = 1 + MIN(CAPACITY, MOST_QUANTISING_BLOCKS);

// An expert's users are a bit for each row that picked it. This bit is set as well if some row ranks the expert high
// enough that it may not be skipped.
constexpr u32 IS_REQUIRED = 1u << (WORD_BITS - 1);

// Once an expert has a job, its entry in the block's table is the job's index * ROUTES + the expert's route.
constexpr int BY_BOTH = BY_SKIP + 1;  // a divided expert, whose index is that of its job on the GPU
constexpr int ROUTES = BY_BOTH + 1;

INLINE Job* job_of(const Moe& a, u32 entry) {
  return (entry % ROUTES == BY_CPU ? a.host_jobs : a.jobs) + entry / ROUTES;
}

// One warp stops the prefetcher, and returns how many pieces of this layer's guesses have arrived.
INLINE u32 stop_prefetching(const Moe& a) {
  PrefetchSignals* signals = a.prefetch_signals;
  u64 none = progress_of(start_request(a.window, a.layer), 0);
  u32 least = ~0u;
  UNROLLED (i, PREFETCH_WARPS / WARP_SIZE) {
    u64 progress = load_fresh(signals->progress + WARP_SIZE * i + LANE);
    least = MIN(least, progress - none < 1 << PIECE_BITS ? (u32)(progress - none) : 0u);
  }
  if (LANE == 0) {
    bool is_last_layer = a.next_router.rows == 0;
    store_signal(&signals->request, is_last_layer ? stamp(a.window, TICKET_END) : stop_request(a.window, a.layer));
  }
  return ~warp_max(~least);
}

INLINE u32 expert_pieces(const Moe& a) {
  return pieces_for(bytes_of(a.gate)) + pieces_for(bytes_of(a.up)) + pieces_for(bytes_of(a.down));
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
  __shared__ int guessed[MAX_GUESSES];
  __shared__ u32 prefetched_pieces;
  __shared__ float backlog;
  __shared__ int fetchable;
  __shared__ int unfetchable;
  __shared__ int hits;
  __shared__ int listed_cpu_jobs;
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
    listed_cpu_jobs = 0;
    hits = 0;
    fetchable = 0;
    unfetchable = 0;
    prefetched_pieces = 0;
    backlog = 0;
  }
  if (PREFETCH_BLOCKS != 0 && pick < MAX_GUESSES) {
    guessed[pick] = a.guesses[a.layer].expert[pick];
  }
  __syncthreads();
  await_inputs();
  if (PREFETCH_BLOCKS != 0 && WARP == WARPS - 1) {
    u32 pieces = stop_prefetching(a);
    if (LANE == 0) {
      prefetched_pieces = pieces;
    }
  }

  // 1. A warp picks a row's experts, after which lane n has rank n.
  for (int r = WARP; r < rows; r += WARPS) {
    choose_experts<SUBSTITUTE_FROM>(a, a.logits + r * EXPERTS, table, a.margin, experts + r * USED, weights + r * USED);
    if (LANE < USED) {
      bool is_required = SKIP_FROM == 0 || LANE < SKIP_FROM;
      atomicOr(users + experts[r * USED + LANE], 1u << r | (is_required ? IS_REQUIRED : 0));
    }
  }
  __syncthreads();

  // 2. The hits are numbered, with the complete prefetches among them, and so are the misses that could be fetched.
  int expert = row < rows ? experts[pick] : 0;
  int earlier_picks = count_bits(users[expert] & ((1u << row % WORD_BITS) - 1));
  u32 place = table[expert];
  u32 expert_rows = users[expert] & ~IS_REQUIRED;
  bool is_computed = row < rows && (users[expert] & IS_REQUIRED || place >= AT_VRAM);
  bool leads = is_computed && earlier_picks == 0;
  int number = 0;
  u32 landed = AT_DRIVE;
  u16 guess = MAX_GUESSES;
  if (PREFETCH_BLOCKS != 0 && leads && place == AT_LOCKED) {
    UNROLLED (i, MAX_GUESSES) {
      if (guessed[i] == expert && i * expert_pieces(a) < prefetched_pieces) {
        guess = i;
      }
    }
  }
  bool is_prefetched = guess < MAX_GUESSES;
  int missing_pieces = is_prefetched ? (guess + 1) * expert_pieces(a) - prefetched_pieces : 0;
  if (missing_pieces > 0) {
    backlog = quick_divide(missing_pieces, expert_pieces(a));  // Only one guess can be incomplete.
  } else if (leads && place >= AT_LOCKED) {
    number = atomicAdd(place >= AT_VRAM || is_prefetched ? &hits : &fetchable, 1);
  } else if (leads) {
    atomicAdd(&unfetchable, 1);
  }
  __syncthreads();

  // 3. Each expert gets its route and its job. The GPU's jobs are the hits, any incomplete prefetch, and then the other
  // fetches. The pool's job for a divided expert comes last.
  int incomplete = backlog > 0 ? 1 : 0;
  MissPlan misses = share_misses(a, {fetchable, unfetchable, backlog, (int)a.most_fetches - incomplete}, pcie_share);
  int whole_cpu_jobs = fetchable + unfetchable - misses.fetches;
  int cpu_jobs = whole_cpu_jobs + (misses.pool_rows != 0 ? 1 : 0);
  if (leads) {
    int route = BY_CPU;
    if (place >= AT_VRAM) {
      route = BY_HIT;
    } else if (is_prefetched) {
      route = BY_PREFETCH;
      number = missing_pieces > 0 ? hits : number;
    } else if (place == AT_LOCKED && number < misses.fetches) {
      route = misses.pool_rows != 0 && number == misses.fetches - 1 ? BY_BOTH : BY_FETCH;
      number += hits + incomplete;
    } else {
      number = atomicAdd(&listed_cpu_jobs, 1);
    }
    if (route == BY_PREFETCH || route == BY_FETCH) {
      landed = claim_landing(a.landings);
    }
    table[expert] = ROUTES * number + route;
    auto store_job = [&](Job* job) {
      store_job_head(job,
                     {.expert = (u32)expert, .count = (u32)count_bits(expert_rows), .place = place, .landed = landed});
      store_job_source(job, {.guess = guess, .pool_rows = (u16)(route == BY_BOTH ? misses.pool_rows : 0)});
    };
    store_job(job_of(a, table[expert]));
    if (route == BY_BOTH) {
      store_job(a.host_jobs + whole_cpu_jobs);
    }
    if (route == BY_CPU || route == BY_BOTH) {
      atomicOr(&cpu_rows, expert_rows);
    }
  }
  __syncthreads();

  // 4. Each pick enters its jobs, the trace and, if the CPU computes all of it, the list of results to collect.
  i32 route = is_computed ? (i32)table[expert] % ROUTES : BY_SKIP;
  if (is_computed) {
    job_of(a, table[expert])->pick[earlier_picks] = pick;
  }
  if (route == BY_CPU) {
    a.plan->cpu_pick[atomicAdd(&cpu_picks, 1)] = pick;
  }
  if (route == BY_BOTH) {
    a.host_jobs[whole_cpu_jobs].pick[earlier_picks] = pick;
    route = BY_CPU;
  }
  if (row < rows) {
    *pick_at(a, row, pick % USED) = {.expert = expert, .route = route, .landed = landed, .weight = weights[pick]};
  }
  if (cpu_jobs != 0) {
    __syncthreads();
  }
  if (pick == 0) {
    store_plan_counts(a.plan, {.hits = (u32)hits,
                               .fetches = (u32)(incomplete + misses.fetches),
                               .cpu_picks = (u32)cpu_picks,
                               .prefetched_pieces = prefetched_pieces});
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
    if constexpr (IS_CLAMPED) {
      return clamped_quad(a.shared_x + at, a.shared_up + at, a.shared_limit);
    }
    return gated_quad(a.shared_x + at, a.shared_up + at);
  };
  auto output = [&](int row, int item) {
    return [out = a.shared + row * WIDTH + item](const float* results) { *out = results[0]; };
  };
  MatvecShare share = {.matrix = a.shared_down, .items = WIDTH, .rows = rows, .block = block, .blocks = blocks};
  matvec<TYPE, COLUMNS, LANES, BATCH>(share, [] { await_inputs(); }, input, output);
}

// Does one block's share of next_logits = next_router x.
template <int TYPE, int LANES, int BATCH>
INLINE void route_next_layer(const Moe& a, int rows, int block, int blocks) {
  auto input = [&](int row, int column) { return quad_at(a.x + row * WIDTH + column); };
  auto output = [&](int row, int item) {
    return [out = a.next_logits + row * EXPERTS + item](const float* results) { *out = results[0]; };
  };
  MatvecShare share = {.matrix = a.next_router, .items = EXPERTS, .rows = rows, .block = block, .blocks = blocks};
  matvec<TYPE, WIDTH, LANES, BATCH>(share, [] { await_inputs(); }, input, output);
}

template <int PART_INDEX, int TYPE, int LANES, int BATCH>
INLINE void multiply_beside_plan(const Moe& a, int rows, int block, int blocks) {
  if constexpr (PART_INDEX == 0 && SHARED_FF != 0) {
    finish_shared_expert<TYPE, SHARED_FF, LANES, BATCH>(a, rows, block, blocks);
  } else {
    route_next_layer<TYPE, LANES, BATCH>(a, rows, block, blocks);
  }
}

// SIDE_PARTS (matvec.cuh) has the shared expert and then the next router, if there are those.
#define PART(index, type, lanes, batch, first_block, blocks)                 \
  if (u32 block = blockIdx.x - ROUTE_BLOCKS - first_block; block < blocks) { \
    multiply_beside_plan<index, type, lanes, batch>(a, rows, block, blocks); \
    return;                                                                  \
  }

// The first block plans, and the next ROWS along x quantise a row each for the experts. The rest do the products that
// need no plan, and so can run beside it.
KERNEL void route(const Moe& a) {
  int rows = a.window->rows;
  SIDE_PARTS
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
