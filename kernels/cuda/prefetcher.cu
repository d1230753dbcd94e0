// The prefetcher of prefetch.cuh, which Begin (steps.h) starts. It is bound by PCIe.
#include "prefetch.cuh"

static_assert(WARPS == PREFETCH_BLOCK_WARPS && WARPS * PIECE_BYTES <= SHARED_BYTES);

// The prefetcher leaves a window that keeps it waiting for this long.
constexpr u64 FIRST_PATIENCE_NS = 3000000;
constexpr u64 PATIENCE_NS = 20000000;

// A driver is free to run a graph's branches one after the other. Then the window stands still while the prefetcher
// waits for it. So after a few windows without a request, it waits for the first only now and then.
constexpr u64 MOST_SILENT_WINDOWS = 8;
constexpr u64 WINDOWS_PER_RETRY = 256;

// Returns to the whole block what its first thread finds.
template <class Find>
INLINE u64 found_by_first_thread(Find find) {
  u64* shared = (u64*)dynamic_shared();
  __syncthreads();
  if (threadIdx.x == 0) {
    *shared = find();
  }
  __syncthreads();
  u64 found = *shared;
  __syncthreads();
  return found;
}

// The whole block waits for a request later than `known`. Returns `known` if none comes in time.
INLINE u64 await_request(const PrefetchSignals* signals, u64 known, u64 patience_ns) {
  return found_by_first_thread([&] {
    u64 deadline_ns = now_ns() + patience_ns;
    u64 request = load_from_block(&signals->request);
    while (request <= known && now_ns() < deadline_ns) {
      nap();
      request = load_from_block(&signals->request);
    }
    return MAX(request, known);
  });
}

// The warp copies one piece of a matrix. It goes through shared memory, which holds more bytes in flight than L1 does.
INLINE void copy_piece(GuessedMatrix matrix, u32 piece) {
  u8* staged = dynamic_shared() + WARP * PIECE_BYTES + WIDE_BYTES * LANE;
  u32 skew = line_skew(matrix.source);
  u32 first = PIECE_BYTES * (piece - matrix.first_piece) + WIDE_BYTES * LANE - skew;  // before the matrix, it wraps
  UNROLLED (i, PIECE_LOADS) {
    if (u32 at = first + WARP_LOAD_BYTES * i; at < matrix.bytes) {
      copy_async(staged + WARP_LOAD_BYTES * i, matrix.source + at);
    }
  }
  wait_for_copies();
  UNROLLED (i, PIECE_LOADS) {
    if (u32 at = first + WARP_LOAD_BYTES * i; at < matrix.bytes) {
      *(uint4*)(matrix.target + at) = *(uint4*)(staged + WARP_LOAD_BYTES * i);
    }
  }
}

// The warp copies its pieces of a layer's guesses, until they are done or there is a later request.
INLINE void serve(const Begin& a, const Guesses& guesses, u64 request) {
  PrefetchSignals* signals = a.prefetch_signals;
  u32 warp = WARP * PREFETCH_BLOCKS + blockIdx.x;
  u32 piece = warp;
  auto report_progress = [&] {
    sync_warp();
    if (LANE == 0) {
      fence();
      store_signal(signals->progress + warp, progress_of(request, piece));
    }
  };

  report_progress();
  for (int index = 0; index < MAX_GUESSES * EXPERT_MATRICES && guesses.matrix[index].bytes != 0; index++) {
    GuessedMatrix matrix = guesses.matrix[index];
    while (piece < matrix.first_piece + pieces_for(matrix.bytes)) {
      copy_piece(matrix, piece);
      piece += PREFETCH_WARPS;
      u32 is_outdated = load_fresh(&signals->request) != request;
      report_progress();
      if (shuffle(is_outdated, 0)) {
        return;
      }
    }
  }
}

KERNEL void prefetcher(const Begin& a) {
  PrefetchSignals* signals = a.prefetch_signals;
  u64 serial = found_by_first_thread([&] { return load_fresh(&a.host_window->serial); });
  u64 first_stamp = serial * (TICKET_END + 1);
  u64 silent_windows = load_fresh(&signals->silent_windows);
  bool expects_request = silent_windows < MOST_SILENT_WINDOWS || serial % WINDOWS_PER_RETRY == 0;

  u64 served = first_stamp;
  u64 request = await_request(signals, served, expects_request ? FIRST_PATIENCE_NS : 0);
  if (blockIdx.x + threadIdx.x == 0) {
    signals->silent_windows = request == served ? silent_windows + 1 : 0;
  }
  while (request != served && request < first_stamp + TICKET_END) {
    u32 ticket = request - first_stamp;
    if (ticket % 2 == 0) {
      serve(a, a.guesses[ticket / 2], request);
    }
    served = request;
    request = await_request(signals, served, PATIENCE_NS);
  }
}
