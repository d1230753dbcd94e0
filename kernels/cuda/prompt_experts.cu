// ExactExperts (prompt.h): the experts that few rows of a chunk have picked, with the bits that the CPU pool would
// give.
//
// set_places has listed the jobs. An item is one tile (expert_tile.cuh) of one job, and the blocks take turns with the
// items. They are bound by decoding the weights.
#include "expert_tile.cuh"
#include "halves.cuh"
#include "prompt.h"

// What a block knows of the job that its tile belongs to. expert_tile.cuh says what the members are for.
struct Task {
  const ExactExperts& a;
  const u8* slot;
  int picks;
  const i32* listed_picks;
  float* job_hidden;
  static constexpr u8* keep_in = nullptr;

  METHOD const u8* weights(int matrix) const { return slot + offset_in_slot(matrix); }
  METHOD bool is_being_fetched() const { return false; }
  METHOD void await_fetch() const {}
  METHOD int input_row(int n) const { return listed_picks[n] / USED; }
  METHOD float4 input(int row, int column) const { return load_quad(a.x + (u64)row * WIDTH + column); }
  METHOD float* hidden(int n) const { return job_hidden + n * 2 * FF; }

  // It rounds as from_host does for the pool's results.
  METHOD void store_out(int n, int column, float result) const {
    a.out[(u64)listed_picks[n] * WIDTH + column] = float_to_half(saturated(result));
  }
};

// The whole block calls compute(task, tile) for each of its items.
template <int JOB_TILES, class Compute>
INLINE void each_item(const ExactExperts& a, Compute compute) {
  int items = a.jobs[0].count * JOB_TILES;
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    int job_index = item / JOB_TILES;
    Tile job = a.jobs[1 + job_index];
    Task task = {
        .a = a,
        .slot = a.arena + (u64)(job.place - AT_VRAM) * SLOT_UNIT,
        .picks = job.count,
        .listed_picks = a.order + job.first,
        .job_hidden = a.hidden + (u64)job_index * MOST_EXACT_PICKS * 2 * FF,
    };
    compute(task, item % JOB_TILES);
    __syncthreads();
  }
}

#ifdef BUILD_EXACT_UP
KERNEL void exact_up(const ExactExperts& a) {
  each_item<UP_TILES>(a, [&](const Task& task, int tile) { up_tile(a, task, tile); });
}
#endif

#ifdef BUILD_EXACT_DOWN
KERNEL void exact_down(const ExactExperts& a) {
  each_item<DOWN_TILES>(a, [&](const Task& task, int tile) { down_tile(a, task, tile, /*await_hidden=*/[] {}); });
}
#endif
