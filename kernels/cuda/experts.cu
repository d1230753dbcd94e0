// The GPU's share of the experts step of Moe (steps.h): experts_up, then experts_down.
//
// A block stages TILE weight rows of job blockIdx.y, from the arena or straight from page-locked RAM, and multiplies
// them with each row that picked the expert. A fetched tile is also written to the job's landing slot, if it has one.
// Bound by decoding for hits and by PCIe for fetches. Eight lanes to a weight row give the order of exact.h.
#include "dot.cuh"

// hidden is [pick][gate, up][FF]. fill(inputs, pick) loads a pick's input, and output(pick) is where its results go.
template <int TYPE, int COLUMNS, class Fill, class Output>
INLINE void multiply(const Moe& a, const Matrix& matrix, u64 stride, int slot_offset, int first, Fill fill,
                     Output output) {
  constexpr int ROW_BYTES = COLUMNS / block_weights(TYPE) * block_bytes(TYPE), SPAN = THREADS / 8;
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

  if (!PLANNED_EARLIER) await_inputs();
  const Job* job = a.jobs + blockIdx.y;
  uint4 head = load_fresh((const uint4*)job);
  int pick = load_fresh(job->pick), count = head.y, rows = MIN(TILE, matrix.rows - first);
  if (!count) return await_inputs();
  auto in_slot = [&](u32 place) {
    return a.arena + (u64)(place - AT_VRAM) * SLOT_UNIT + slot_offset + first * ROW_BYTES;
  };
  const u8* source = head.z >= AT_VRAM ? in_slot(head.z) : matrix.data + head.x * stride + first * ROW_BYTES;
  stage<THREADS>(shared.book, matrix.codebook, codebook_bytes(TYPE), threadIdx.x);
  stage<THREADS>(shared.tile, source, rows * ROW_BYTES, threadIdx.x);
  await_inputs();

  int lane = ACROSS ? threadIdx.x / SPAN : threadIdx.x % 8, own_row = ACROSS ? threadIdx.x % SPAN : threadIdx.x / 8;
  for (int i = 0; i < count; i++) {
    int next = job->pick[MIN(i + 1, count - 1)];
    fill(shared.inputs, pick);
    wait_for_copies();
    __syncthreads();
    const u8* weights[TILE / SPAN];
    float sums[TILE / SPAN][1];
    UNROLLED(p, TILE / SPAN) weights[p] = staged(shared.tile, source) + MIN(p * SPAN + own_row, rows - 1) * ROW_BYTES;
    shared.inputs.template dot<8, TILE / SPAN>(sums, weights, lane, 0, shared.book);
    UNROLLED(p, TILE / SPAN) shared.sums[lane][p * SPAN + own_row] = sums[p][0];
    __syncthreads();
    FOR_THREADS(row, rows) {
      float s[8];
      UNROLLED(k, 8) s[k] = shared.sums[k][row];
      output(pick)[first + row] = pairwise(s);
    }
    pick = next;
  }
  if (head.w >= AT_VRAM) {
    int skew = staged(shared.tile, source) - shared.tile;
    FOR_THREADS(i, CEIL_DIV(skew + rows * ROW_BYTES, 16))((uint4*)(in_slot(head.w) - skew))[i] =
        ((uint4*)shared.tile)[i];
  }
}

using Packed = Inputs<Q8_0, WIDTH, 1>;

INLINE int bytes_of(const Matrix& matrix) { return matrix.rows * matrix.row_bytes; }

#ifdef BUILD_EXPERTS_UP
KERNEL void experts_up(const Moe& a) {
  int side = blockIdx.x % 2, first = blockIdx.x / 2 * TILE;
  auto input = [&](auto& inputs, int pick) {
    if constexpr (sizeof inputs == sizeof(Packed)) {
      stage<THREADS>((u8*)&inputs, (const u8*)((const Packed*)a.packed_x + pick / USED), sizeof inputs, threadIdx.x);
    } else {
      inputs.fill([&](int, int column) { return quad_at(a.x + pick / USED * WIDTH + column); });
    }
  };
  auto output = [&](int pick) { return a.hidden + (2 * pick + side) * FF; };
  if (side && UP_TYPE != GATE_TYPE)
    return multiply<UP_TYPE, WIDTH>(a, a.up, a.up_stride, bytes_of(a.gate), first, input, output);
  Matrix matrix = a.gate;
  if (side) matrix.data = a.up.data;
  multiply<GATE_TYPE, WIDTH>(a, matrix, side ? a.up_stride : a.gate_stride, side * bytes_of(a.gate), first, input,
                             output);
}
#endif

#ifdef BUILD_EXPERTS_DOWN
KERNEL void experts_down(const Moe& a) {
  auto input = [&](auto& inputs, int pick) {
    const float* gate = a.hidden + 2 * pick * FF;
    inputs.fill([&](int, int column) { return gated_quad(gate + column, gate + FF + column); });
  };
  auto output = [&](int pick) { return a.out + pick * WIDTH; };
  multiply<DOWN_TYPE, FF>(a, a.down, a.down_stride, bytes_of(a.gate) + bytes_of(a.up), blockIdx.x * TILE, input,
                          output);
}
#endif
