// Begin, Embed, Norm, CopyRows and Finish (steps.h): the small steps around a window's layers, all bound by latency.
//
// A grid is sized for the most rows that its graph can take, so the blocks past the window's last row do nothing.
#include "collectives.cuh"
#include "quads.cuh"
#include "signals.cuh"
#include "weights.cuh"

#ifdef BUILD_BEGIN
// The biases end the struct, and stay in RAM. A lane copies each of the words before them.
constexpr int SAMPLING_WORDS = (sizeof(Sampling) - sizeof(Sampling::bias_token) - sizeof(Sampling::bias)) / sizeof(u32);
static_assert(SAMPLING_WORDS <= WARP_SIZE);

// A warp takes a run. The runs go to the last warps, since the first have the rows.
INLINE void copy_sampling(const Begin& a) {
  int run = WARPS - 1 - WARP;
  if (run < a.window->runs && LANE < SAMPLING_WORDS) {
    int slot = a.window->row[a.window->run[run].first].slot;
    ((u32*)(a.sampling + slot))[LANE] = load_fresh((const u32*)(a.host_sampling + slot) + LANE);
  }
}

// Fills in the tokens that the window before has chosen, and notes each row's token and page for its slot.
INLINE void note_rows(const Begin& a) {
  FOR_THREADS (index, a.window->rows) {
    Row row = a.window->row[index];
    i32 token = token_of(row, a.host_earlier);
    a.window->row[index].token = token;
    a.history[row.slot * PAGES * PAGE_TOKENS + row.position] = token;
    a.page_table[row.slot * PAGES + row.position / PAGE_TOKENS] = row.page;
  }
}

// Brings what the host has written for this window into VRAM. Each thread copies four words of the experts' placement,
// and the first block does the rest. As the first kernel of its graph, it has no inputs to await.
KERNEL void begin(const Begin& a) {
  constexpr int PLACEMENT_PIECES = PLACEMENT_WORDS / (WIDE_BYTES / (int)sizeof(u32));
  int piece = blockIdx.x * THREADS + threadIdx.x;
  if (piece < PLACEMENT_PIECES) {
    ((uint4*)a.placement)[piece] = load_fresh((const uint4*)a.host_placement + piece);
  }
  if (blockIdx.x != 0) {
    return;
  }

  __shared__ u64 timed_out;
  if (threadIdx.x == THREADS - 1) {  // It has no part of the window to copy.
    note_window_begun(a.mailbox);
    timed_out = timed_out_serial(a.mailbox);
  }
  FOR_THREADS (i, sizeof(Window) / sizeof(u64)) {
    ((u64*)a.window)[i] = load_fresh((const u64*)a.host_window + i);
  }
  __syncthreads();
  if (timed_out != 0 && timed_out != a.window->serial) {  // The window before has left rows to replay that are wrong.
    a.window->rows = 0;
    a.window->runs = 0;
    a.window->outputs = 0;
    return;
  }
  copy_sampling(a);
  note_rows(a);
}
#endif

#ifdef BUILD_EMBED
// A block takes a row, and writes its token's embedding to every stream of residual[row][STREAMS][WIDTH].
KERNEL void embed(const Embed& a) {
  await_inputs();
  u32 row = blockIdx.x;
  if (row >= a.window->rows) {
    return;
  }
  auto store = [&](int quad, float4 values) {
    UNROLLED (stream, STREAMS) {
      ((float4*)a.residual)[(row * STREAMS + stream) * (WIDTH / QUAD) + quad] = values;
    }
  };
  Row own = a.window->row[row];
  if (is_picture_row(a.pictures, own.slot, own.position)) {
    FOR_THREADS (quad, WIDTH / QUAD) {
      store(quad, float_weights<F16>((const u8*)(a.host_picture_rows + row * WIDTH), quad));
    }
    return;
  }
  each_quad<TABLE_TYPE, WIDTH>(a.table, own.token,
                               [&](int quad, float4 values) { store(quad, times(values, a.scale)); });
}
#endif

#ifdef BUILD_RMS_NORM
// A block takes a row of residual[row][WIDTH].
KERNEL void rms_norm(const Norm& a) {
  await_inputs();
  u32 row = blockIdx.x;
  if (row >= a.window->rows) {
    return;
  }
  normalise<WIDTH>(a.x + row * WIDTH, a.residual + row * WIDTH, a.weight, a.eps);
}
#endif

#ifdef BUILD_COPY_ROWS
// The rows lie together, and a thread copies four words of them. It may copy up to three words past the last row.
KERNEL void copy_rows(const CopyRows& a) {
  await_inputs();
  u32 quad = blockIdx.x * THREADS + threadIdx.x;
  if (quad * QUAD < a.window->rows * a.row_words) {
    ((uint4*)a.copy)[quad] = load_fresh((const uint4*)a.source + quad);
  }
}
#endif

#ifdef BUILD_FINISH
// One block copies the trace of picks to RAM, and tells the host that the window has ended.
KERNEL void finish(const Finish& a) {
  static_assert(sizeof(Pick) == sizeof(uint4));
  await_inputs();
  FOR_THREADS (pick, DRAFT_PICKS + a.window->rows * ROW_PICKS) {
    ((uint4*)a.host_picks)[pick] = ((const uint4*)a.picks)[pick];
  }
  ring_bell(a.mailbox, stamp(a.window, TICKET_END));
}
#endif
