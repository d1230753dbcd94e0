// The route and combine steps of Moe (steps.h). Both are bound by latency.
#include "dot.cuh"

INLINE Pick* pick_at(const Moe& a, int row, int rank) { return a.picks + row * LAYERS * USED + rank; }

#ifdef BUILD_ROUTE
constexpr int PICKS = CAPACITY * USED;

// One warp takes a row's best experts, in order, and their softmax.
INLINE void choose(const float* logits, const u32* table, float margin, int* experts, float* weights) {
  u32 keys[CEIL_DIV(EXPERTS, 32)];
  UNROLLED(i, CEIL_DIV(EXPERTS, 32)) keys[i] = 32 * i + LANE < EXPERTS ? MAX(ordered(logits[32 * i + LANE]), 1u) : 0;
  auto best_left = [&](u32 least_place) {
    u32 key = 0, expert = 0;
    UNROLLED(i, CEIL_DIV(EXPERTS, 32)) {
      if (keys[i] > key && (!least_place || table[32 * i + LANE] >= least_place)) key = keys[i], expert = 32 * i + LANE;
    }
    return warp_max((u64)key << 32 | ~expert);
  };
  u64 own = 0;
  auto take = [&](u64 best, int rank) {
    UNROLLED(i, CEIL_DIV(EXPERTS, 32)) if (32 * i + LANE == ranked_index(best)) keys[i] = 0;
    if (LANE == rank) own = best;
  };
  for (int rank = 0; rank < USED; rank++) take(best_left(AT_DRIVE), rank);
  for (int rank = SUBSTITUTE_FROM; SUBSTITUTE_FROM && rank < USED; rank++) {
    u64 pick = warp_max(LANE == rank ? own : 0), cached = best_left(AT_VRAM);
    if (table[ranked_index(pick)] < AT_VRAM && ranked_value(pick) - ranked_value(cached) <= margin) take(cached, rank);
  }
  float top = ranked_value(warp_max(own));
  float share = LANE < USED ? exact_exp(ranked_value(own) - top) : 0.f, total = lane_sum(share);
  if (LANE < USED) experts[LANE] = ranked_index(own), weights[LANE] = share / total;
}

// Each block but the first quantises a row for the experts. The first has a thread to a pick. An expert's first pick
// speaks for it and makes its job. Which misses are fetched varies from run to run, and cannot change the result.
KERNEL void route(const Moe& a) {
  __shared__ u32 table[EXPERTS];
  __shared__ int experts[PICKS], routes[PICKS], fetchable, hits, host_jobs;
  __shared__ float weights[PICKS];
  int rows = a.window->rows, picks = rows * USED, pick = threadIdx.x;
  if (int row = blockIdx.x - 1; row >= 0) {
    await_inputs();
    auto& packed = ((Inputs<Q8_0, WIDTH, 1>*)a.packed_x)[row];
    if (row < rows) packed.fill([&](int, int column) { return quad_at(a.x + row * WIDTH + column); });
    return;
  }
  float pcie_share = *a.pcie_share;
  FOR_THREADS(i, EXPERTS) table[i] = a.table[i];
  if (pick == 0) fetchable = hits = host_jobs = 0;
  await_inputs();
  for (int row = WARP; row < rows; row += WARPS)
    choose(a.logits + row * EXPERTS, table, a.margin, experts + row * USED, weights + row * USED);
  __syncthreads();

  int expert = pick < picks ? experts[pick] : 0, speaker = pick, turn = 0;
  if (CAPACITY > 1 && pick < picks)
    for (int other = pick - 1; other >= 0; other--) speaker = experts[other] == expert ? other : speaker;
  bool speaks = pick < picks && speaker == pick;
  u32 place = table[expert], landed = AT_DRIVE;
  if (SKIP_FROM && speaks && place < AT_VRAM) {
    speaks = false;
    for (int other = pick; other < picks; other++) speaks |= experts[other] == expert && other % USED < SKIP_FROM;
    routes[pick] = BY_SKIP;
  }
  if (speaks && place >= AT_LOCKED) turn = atomicAdd(place == AT_LOCKED ? &fetchable : &hits, 1);
  __syncthreads();

  // The CPU takes as many as it finishes before the link would.
  int fetches = MIN(MAX(fetchable - (int)((fetchable + 1) * (1 - pcie_share)), 0), (int)a.most_fetches);
  if (speaks) {
    int route = place >= AT_VRAM ? BY_HIT : place == AT_LOCKED && turn < fetches ? BY_FETCH : BY_CPU, count = 0;
    if (route == BY_FETCH && a.landings->count > 0)
      if (int left = atomicAdd(&a.landings->count, -1); left > 0) landed = a.landings->place[left - 1];
    Job* job = route == BY_CPU ? a.host_jobs + atomicAdd(&host_jobs, 1) : a.jobs + turn + (route == BY_FETCH) * hits;
    for (int other = pick; other < (CAPACITY > 1 ? picks : pick + 1); other++)
      if (experts[other] == expert) job->pick[count++] = other;
    *(uint4*)job = {(u32)expert, (u32)count, place, landed};
    if (route != BY_CPU) *(uint4*)job->copied = {};
    routes[pick] = route;
  }
  if (pick == 0) *(uint2*)a.job_counts = {(u32)hits, (u32)fetches};
  __syncthreads();

  if (pick < picks) *pick_at(a, pick / USED, pick % USED) = {expert, routes[speaker], landed, weights[pick]};
  if (!host_jobs) return;
  if (pick == 0) a.host_jobs[host_jobs].count = 0;
  FOR_THREADS(i, rows * WIDTH / 4)((float4*)a.host_x)[i] = ((const float4*)a.x)[i];
  ring_bell(a.mailbox, stamp(a.window, a.ticket));
}
#endif

#ifdef BUILD_COMBINE
// A thread to a column of row blockIdx.y. Until it waits, it reads only the plan and what the pool wrote.
KERNEL void combine(const Moe& a) {
  int row = blockIdx.y, column = MIN((int)(blockIdx.x * THREADS + threadIdx.x), WIDTH - 1);
  if (row >= a.window->rows) return await_inputs();
  float weights[USED], values[USED] = {}, sums[STREAMS], gates[STREAMS], y = 0;
  u32 on_cpu = 0, on_gpu = 0;
  UNROLLED(rank, USED) {
    uint4 pick = load_fresh((const uint4*)pick_at(a, row, rank));
    on_cpu |= (pick.y == BY_CPU) << rank, on_gpu |= (pick.y < BY_CPU) << rank, weights[rank] = bits_float(pick.w);
  }
  if (on_cpu) await_answer(a.mailbox, stamp(a.window, a.ticket));
  UNROLLED(rank, USED)
  if (on_cpu >> rank & 1) values[rank] = load_fresh(a.host_out + (row * USED + rank) * WIDTH + column);
  await_inputs();

  float* residual = a.residual + row * STREAMS * WIDTH + column;
  UNROLLED(s, STREAMS) sums[s] = residual[s * WIDTH], gates[s] = a.gates ? a.gates[row * STREAMS + s] : 1.f;
  UNROLLED(rank, USED) if (on_gpu >> rank & 1) values[rank] = a.out[(row * USED + rank) * WIDTH + column];
  if (HAS_SHARED) y = sigmoid(a.shared_gate[row]) * a.shared[row * WIDTH + column];
  UNROLLED(rank, USED) y = fmaf(weights[rank], values[rank], y);
  if (blockIdx.x * THREADS + threadIdx.x < WIDTH)
    UNROLLED(s, STREAMS) residual[s * WIDTH] = fmaf(gates[s], a.scale * y, sums[s]);
}
#endif
