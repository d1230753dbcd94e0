// One block of route.cu picks the rows' experts, makes a job of each expert, and rings the doorbell if the CPU pool has
// any.
//
// A thread takes a pick. The first pick of each expert leads: it decides the route and writes the job. Which misses are
// fetched depends on timing, and cannot change the result.
#pragma once
#include "choose.cuh"
#include "job.cuh"
#include "misses.cuh"
#include "prefetch.cuh"
#include "quads.cuh"
#include "signals.cuh"

constexpr int PICKS = CAPACITY * USED;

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
  return pieces_for(matrix_bytes(&a.gate)) + pieces_for(matrix_bytes(&a.up)) + pieces_for(matrix_bytes(&a.down));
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

// What the block's threads share.
struct Planner {
  u32 table[EXPERTS];  // each expert's place, and later its job and route
  u32 users[EXPERTS];
  int experts[PICKS];
  float weights[PICKS];
  int guessed[MAX_GUESSES];
  u32 prefetched_pieces;
  float backlog;  // the share of an incomplete prefetch that has yet to arrive
  int hits;
  int fetchable;
  int unfetchable;
  int listed_cpu_jobs;
  int cpu_picks;
  u32 cpu_rows;  // a bit for each row that the CPU pool needs
};

// What a thread knows of its pick.
struct OwnPick {
  int expert;
  u32 place;
  u32 expert_rows;    // a bit for each row that has picked the expert
  int earlier_picks;  // of that expert
  bool is_computed;
  bool leads;
  u16 guess;           // as in Job
  bool is_incomplete;  // whether the prefetcher has only begun on it
  int number;          // among the hits, or among the misses that could be fetched
};

// How the layer's misses are shared out, which every thread works out alike.
struct Shares {
  int incomplete;  // prefetches: none or one
  MissPlan misses;
  int whole_cpu_jobs;
  int cpu_jobs;  // The pool's job for a divided expert comes last.
};

// This needs nothing of the kernel before.
INLINE void prepare_planner(const Moe& a, Planner& planner) {
  FOR_THREADS (expert, EXPERTS) {
    planner.table[expert] = a.table[expert];
    planner.users[expert] = 0;
  }
  if (threadIdx.x == 0) {
    planner.prefetched_pieces = 0;
    planner.backlog = 0;
    planner.hits = 0;
    planner.fetchable = 0;
    planner.unfetchable = 0;
    planner.listed_cpu_jobs = 0;
    planner.cpu_picks = 0;
    planner.cpu_rows = 0;
  }
  if (PREFETCH_BLOCKS != 0 && threadIdx.x < MAX_GUESSES) {
    planner.guessed[threadIdx.x] = a.guesses[a.layer].expert[threadIdx.x];
  }
}

// A warp picks a row's experts, after which lane n has rank n.
INLINE void pick_experts(const Moe& a, Planner& planner, int rows) {
  for (int row = WARP; row < rows; row += WARPS) {
    int* experts = planner.experts + row * USED;
    float* weights = planner.weights + row * USED;
    choose_experts<SUBSTITUTE_FROM>(a, a.logits + row * EXPERTS, planner.table, a.margin, experts, weights);
    if (LANE < USED) {
      bool is_required = SKIP_FROM == 0 || LANE < SKIP_FROM;
      atomicOr(planner.users + experts[LANE], 1u << row | (is_required ? IS_REQUIRED : 0));
    }
  }
}

// Numbers the hits, with the complete prefetches among them, and also the misses that could be fetched.
INLINE OwnPick count_pick(const Moe& a, Planner& planner, int rows) {
  int row = threadIdx.x / USED;
  OwnPick own = {.expert = row < rows ? planner.experts[threadIdx.x] : 0, .guess = MAX_GUESSES};
  u32 users = planner.users[own.expert];
  own.place = planner.table[own.expert];
  own.expert_rows = users & ~IS_REQUIRED;
  own.earlier_picks = count_bits(users & ((1u << row % WORD_BITS) - 1));
  own.is_computed = row < rows && (users & IS_REQUIRED || own.place >= AT_VRAM);
  own.leads = own.is_computed && own.earlier_picks == 0;

  if (PREFETCH_BLOCKS != 0 && own.leads && own.place == AT_LOCKED) {
    UNROLLED (i, MAX_GUESSES) {
      if (planner.guessed[i] == own.expert && i * expert_pieces(a) < planner.prefetched_pieces) {
        own.guess = i;
      }
    }
  }
  bool is_prefetched = own.guess < MAX_GUESSES;
  int missing_pieces = is_prefetched ? (own.guess + 1) * expert_pieces(a) - planner.prefetched_pieces : 0;
  own.is_incomplete = missing_pieces > 0;
  if (own.is_incomplete) {
    planner.backlog = quick_divide(missing_pieces, expert_pieces(a));  // Only one guess can be incomplete.
  } else if (own.leads && own.place >= AT_LOCKED) {
    own.number = atomicAdd(own.place >= AT_VRAM || is_prefetched ? &planner.hits : &planner.fetchable, 1);
  } else if (own.leads) {
    atomicAdd(&planner.unfetchable, 1);
  }
  return own;
}

INLINE Shares share_out(const Moe& a, const Planner& planner, float pcie_share) {
  int incomplete = planner.backlog > 0 ? 1 : 0;
  int room = a.most_fetches - incomplete;
  MissPlan misses = share_misses(a, {planner.fetchable, planner.unfetchable, planner.backlog, room}, pcie_share);
  int whole_cpu_jobs = planner.fetchable + planner.unfetchable - misses.fetches;
  return {incomplete, misses, whole_cpu_jobs, whole_cpu_jobs + (misses.pool_rows != 0 ? 1 : 0)};
}

// A leading pick gives its expert a route and a job, and returns where the expert lands, or else AT_DRIVE.
// The GPU's jobs are the hits, any incomplete prefetch, and then the other fetches.
INLINE u32 make_job(const Moe& a, Planner& planner, const OwnPick& own, const Shares& shares) {
  int route = BY_CPU;
  int number = own.number;
  if (own.place >= AT_VRAM) {
    route = BY_HIT;
  } else if (own.guess < MAX_GUESSES) {
    route = BY_PREFETCH;
    number = own.is_incomplete ? planner.hits : number;
  } else if (own.place == AT_LOCKED && number < shares.misses.fetches) {
    route = shares.misses.pool_rows != 0 && number == shares.misses.fetches - 1 ? BY_BOTH : BY_FETCH;
    number += planner.hits + shares.incomplete;
  } else {
    number = atomicAdd(&planner.listed_cpu_jobs, 1);
  }
  u32 landed = route == BY_PREFETCH || route == BY_FETCH ? claim_landing(a.landings) : AT_DRIVE;
  u32 entry = ROUTES * number + route;
  planner.table[own.expert] = entry;

  auto store_job = [&](Job* job) {
    u32 picks = count_bits(own.expert_rows);
    store_job_head(job, {.expert = (u32)own.expert, .count = picks, .place = own.place, .landed = landed});
    store_job_source(job, {.guess = own.guess, .pool_rows = (u16)(route == BY_BOTH ? shares.misses.pool_rows : 0)});
  };
  store_job(job_of(a, entry));
  if (route == BY_BOTH) {
    store_job(a.host_jobs + shares.whole_cpu_jobs);
  }
  if (route == BY_CPU || route == BY_BOTH) {
    atomicOr(&planner.cpu_rows, own.expert_rows);
  }
  return landed;
}

// A computed pick enters its jobs and, if the CPU computes all of it, the list of results to collect.
// Returns its route as the trace has it.
INLINE int enter_pick(const Moe& a, Planner& planner, const OwnPick& own, const Shares& shares) {
  u32 entry = planner.table[own.expert];
  int route = entry % ROUTES;
  job_of(a, entry)->pick[own.earlier_picks] = threadIdx.x;
  if (route == BY_CPU) {
    a.plan->cpu_pick[atomicAdd(&planner.cpu_picks, 1)] = threadIdx.x;
  }
  if (route == BY_BOTH) {
    a.host_jobs[shares.whole_cpu_jobs].pick[own.earlier_picks] = threadIdx.x;
    return BY_CPU;
  }
  return route;
}

// The whole block gives the CPU pool the end of its list and its inputs.
INLINE void call_pool(const Moe& a, const Planner& planner, int rows, int cpu_jobs) {
  if (threadIdx.x == 0) {
    a.host_jobs[cpu_jobs].count = 0;
  }
  for (int row = 0; row < rows; row++) {
    if (planner.cpu_rows >> row & 1) {
      send_row(a, row);
    }
  }
  ring_bell(a.mailbox, stamp(a.window, a.ticket));
}

INLINE void plan(const Moe& a, int rows) {
  __shared__ Planner planner;
  float pcie_share = *a.pcie_share;
  prepare_planner(a, planner);
  __syncthreads();
  await_inputs();
  if (PREFETCH_BLOCKS != 0 && WARP == WARPS - 1) {
    u32 pieces = stop_prefetching(a);
    if (LANE == 0) {
      planner.prefetched_pieces = pieces;
    }
  }
  pick_experts(a, planner, rows);
  __syncthreads();

  OwnPick own = count_pick(a, planner, rows);
  __syncthreads();

  Shares shares = share_out(a, planner, pcie_share);
  u32 landed = own.leads ? make_job(a, planner, own, shares) : AT_DRIVE;
  __syncthreads();

  int route = own.is_computed ? enter_pick(a, planner, own, shares) : BY_SKIP;
  if (int row = threadIdx.x / USED; row < rows) {
    float weight = planner.weights[threadIdx.x];
    *pick_at(a, row, threadIdx.x % USED) = {.expert = own.expert, .route = route, .landed = landed, .weight = weight};
  }
  if (shares.cpu_jobs != 0) {
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    store_plan_counts(a.plan, {.hits = (u32)planner.hits,
                               .fetches = (u32)(shares.incomplete + shares.misses.fetches),
                               .cpu_picks = (u32)planner.cpu_picks,
                               .prefetched_pieces = planner.prefetched_pieces});
  }
  if (shares.cpu_jobs != 0) {
    call_pool(a, planner, rows, shares.cpu_jobs);
  }
}
