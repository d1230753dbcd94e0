// The route and combine steps of Moe (steps.h). Both are bound by latency.
#include "dot.cuh"

INLINE Pick* pick_at(const Moe& a, int row, int rank) { return a.picks + row * LAYERS * USED + rank; }

#ifdef BUILD_ROUTE
#include "choose.cuh"
#include "matvec.cuh"

constexpr int PICKS = CAPACITY * USED, ROUTE_BLOCKS = 1 + MIN(CAPACITY, 4);

// A thread to a pick. An expert's first pick speaks for it and makes its job. Which misses are fetched varies from run
// to run, and cannot change the result.
INLINE void plan(const Moe& a, int rows) {
  constexpr u32 IS_WANTED = 1u << 31;
  __shared__ u32 table[EXPERTS], users[EXPERTS], host_rows;  // a bit for each row
  __shared__ int experts[PICKS], fetchable, hits, host_jobs, host_picks;
  __shared__ float weights[PICKS];
  int pick = threadIdx.x, row = pick / USED;
  float pcie_share = *a.pcie_share;
  FOR_THREADS(i, EXPERTS) table[i] = a.table[i], users[i] = 0;
  if (pick == 0) fetchable = hits = host_jobs = host_picks = host_rows = 0;
  __syncthreads();
  await_inputs();
  for (int r = WARP; r < rows; r += WARPS) {
    choose<SUBSTITUTE_FROM>(a.logits + r * EXPERTS, table, a.margin, experts + r * USED, weights + r * USED);
    if (LANE < USED)
      atomicOr(users + experts[r * USED + LANE], 1u << r | (!SKIP_FROM || LANE < SKIP_FROM ? IS_WANTED : 0));
  }
  __syncthreads();

  int expert = row < rows ? experts[pick] : 0, earlier = count_bits(users[expert] & (1u << row % 32) - 1), turn = 0;
  u32 place = table[expert], landed = AT_DRIVE, own_rows = users[expert] & ~IS_WANTED;
  bool runs = row < rows && (users[expert] & IS_WANTED || place >= AT_VRAM), speaks = runs && !earlier;
  if (speaks && place >= AT_LOCKED) turn = atomicAdd(place == AT_LOCKED ? &fetchable : &hits, 1);
  __syncthreads();

  // The CPU takes as many as it finishes before the link would, given that its way there and back is longer by
  // 0.4 of an expert. `table` now gets each expert's job and route.
  int fetches = MIN(MAX(fetchable - (int)((fetchable + 0.6f) * (1 - pcie_share)), 0), (int)a.most_fetches);
  auto job_of = [&](u32 entry) { return (entry % 4 == BY_CPU ? a.host_jobs : a.jobs) + entry / 4; };
  if (speaks) {
    int route = place >= AT_VRAM ? BY_HIT : place == AT_LOCKED && turn < fetches ? BY_FETCH : BY_CPU;
    if (route == BY_FETCH && a.landings->count > 0)
      if (int left = atomicAdd(&a.landings->count, -1); left > 0) landed = a.landings->place[left - 1];
    if (route == BY_CPU) turn = atomicAdd(&host_jobs, 1), atomicOr(&host_rows, own_rows);
    Job* job = job_of(table[expert] = 4 * (turn + (route == BY_FETCH) * hits) + route);
    *(uint4*)job = {(u32)expert, (u32)count_bits(own_rows), place, landed};
    if (route != BY_CPU) *(uint4*)job->copied = {};
  }
  __syncthreads();

  if (runs) job_of(table[expert])->pick[earlier] = pick;
  if (row < rows)
    *pick_at(a, row, pick % USED) = {expert, runs ? (i32)table[expert] % 4 : BY_SKIP, landed, weights[pick]};
  if (runs && table[expert] % 4 == BY_CPU) a.plan->cpu_pick[atomicAdd(&host_picks, 1)] = pick;
  if (host_jobs) __syncthreads();
  if (pick == 0) *(uint4*)a.plan = {(u32)hits, (u32)fetches, (u32)host_picks};
  if (!host_jobs) return;
  if (pick == 0) a.host_jobs[host_jobs].count = 0;
  for (int r = 0; r < rows; r++) {
    if (!(host_rows >> r & 1)) continue;
    float4 x[CEIL_DIV(WIDTH / 4, THREADS)];
    UNROLLED(i, CEIL_DIV(WIDTH / 4, THREADS))
    x[i] = quad_at(a.x + r * WIDTH + MIN(4 * (i * THREADS + pick), WIDTH - 4));
    UNROLLED(i, CEIL_DIV(WIDTH / 4, THREADS))
    if (int quad = i * THREADS + pick; quad < WIDTH / 4) ((float4*)a.host_x)[r * (WIDTH / 4) + quad] = x[i];
  }
  ring_bell(a.mailbox, stamp(a.window, a.ticket));
}

// The first block plans, and the next quantise a row each for the experts. The rest finish the shared expert.
KERNEL void route(const Moe& a) {
  int rows = a.window->rows;
#define PART(i, type, lanes, batch, first, blocks)                                                             \
  if (int block = blockIdx.x - ROUTE_BLOCKS; block >= 0)                                                       \
    return matvec<type, SHARED_FF, lanes, batch>(                                                              \
        {a.shared_down, WIDTH, 0, rows, block, blocks},                                                        \
        [&](int row, int at) { return at += row * SHARED_FF, gated_quad(a.shared_x + at, a.shared_up + at); }, \
        [&](int row, int item, const float* results) { a.shared[row * WIDTH + item] = results[0]; });
  PARTS
  int row = blockIdx.y * ROWS + blockIdx.x - 1;
  if (blockIdx.x + blockIdx.y == 0) return plan(a, rows);
  await_inputs();
  if (blockIdx.x == 0 || blockIdx.x > ROWS || row >= rows) return;
  ((Inputs<Q8_0, WIDTH, 1>*)a.packed_x)[row].fill([&](int, int column) { return quad_at(a.x + row * WIDTH + column); });
}
#endif

#ifdef BUILD_COMBINE
// A thread to a column of row blockIdx.y.
KERNEL void combine(const Moe& a) {
  int row = blockIdx.y, column = MIN((int)(blockIdx.x * THREADS + threadIdx.x), WIDTH - 1);
  if (row >= a.window->rows) return await_inputs();
  float weights[USED], values[USED] = {}, sums[STREAMS], gates[STREAMS], y = 0;
  u32 computed = 0;
  UNROLLED(rank, USED) {
    uint4 pick = load_fresh((const uint4*)pick_at(a, row, rank));
    computed |= (pick.y != BY_SKIP) << rank, weights[rank] = bits_float(pick.w);
  }
  await_inputs();

  float* residual = a.residual + row * STREAMS * WIDTH + column;
  UNROLLED(s, STREAMS) sums[s] = residual[s * WIDTH], gates[s] = a.gates ? a.gates[row * STREAMS + s] : 1.f;
  UNROLLED(rank, USED) if (computed >> rank & 1) values[rank] = a.out[(row * USED + rank) * WIDTH + column];
  if (SHARED_FF) y = sigmoid(a.shared_gate[row]) * a.shared[row * WIDTH + column];
  UNROLLED(rank, USED) y = fmaf(weights[rank], values[rank], y);
  if (blockIdx.x * THREADS + threadIdx.x < WIDTH)
    UNROLLED(s, STREAMS) residual[s * WIDTH] = fmaf(gates[s], a.scale * y, sums[s]);
}
#endif
