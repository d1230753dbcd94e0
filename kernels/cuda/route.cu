// The route step of Moe (steps.h), which comes before experts.cu. It is bound by latency.
#include "matvec.cuh"
#include "plan.cuh"

// The blocks along x that come before those of the shared expert: one plans, and the others quantise a row each.
constexpr int MOST_QUANTISING_BLOCKS = 8;
constexpr int ROUTE_BLOCKS = 1 + MIN(CAPACITY, MOST_QUANTISING_BLOCKS);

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
