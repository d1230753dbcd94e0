// The protocol by which experts cross PCIe before their layer has picked them.
//
// PCIe is idle from the end of one layer's fetches until the next layer's routing. So each layer guesses the next one's
// misses (guess.cuh), and the prefetcher (prefetcher.cu) copies those into a buffer, best first. It is a kernel that
// runs beside the window's graph, on a few multiprocessors of its own.
//
// 1. Once a layer's own fetches have been copied, it writes the next layer's Guesses and raises `request` to
//    start_request(next layer).
// 2. The buffer is cut into pieces, which the prefetcher's warps take in turn. After each, a warp's `progress` names
//    the request, and says below which piece all of its own have arrived.
// 3. When that next layer is routed, it takes the least progress, and raises `request` to stop_request(layer). It
//    multiplies a picked expert where it lies in the buffer, after fetching any pieces that have not arrived.
//
// The layers take turns with two buffers, so the next layer's guesses can come while this layer reads its own.
//
// No layer waits for the prefetcher, so it may be late, or not run at all. A piece of a buffer is always prefetched by
// the same warp, so a warp that is still on an earlier request cannot spoil a piece that counts as arrived.
#pragma once
#include "kernel.cuh"

// Returns an expert's entry in the table of `host_copies` (Moe in steps.h), which is 0 if the file's pages are locked.
INLINE u32 locked_copy_of(const u8* host_copies, u32 expert) {
  return host_copies ? ((const u32*)host_copies)[expert] : 0;
}

// Returns where a matrix lies in page-locked RAM, from that entry and the matrix's offset in an expert slot.
INLINE const u8* locked_matrix(const u8* host_copies, u32 copy, u32 offset, const u8* in_file) {
  return copy != 0 ? host_copies + (u64)copy * SLOT_UNIT + offset : in_file;
}

constexpr int PIECE_LOADS = 4;  // that a lane has in flight
constexpr int WARP_LOAD_BYTES = WARP_SIZE * WIDE_BYTES;
constexpr int PIECE_BYTES = PIECE_LOADS * WARP_LOAD_BYTES;

// A matrix's pieces start on whole cache lines of its source, because split lines cost PCIe a fifth more. So the matrix
// begins this far into its first piece.
INLINE u32 line_skew(const u8* source) { return (u32)(u64)source & (CACHE_LINE_BYTES - 1); }

// Returns the pieces that a matrix is given in the buffer.
CONSTANT u32 pieces_for(u32 bytes) { return CEIL_DIV(bytes + CACHE_LINE_BYTES - 1, PIECE_BYTES); }

constexpr int PREFETCH_BLOCK_WARPS = 32;
constexpr int PREFETCH_WARPS = PREFETCH_BLOCKS * PREFETCH_BLOCK_WARPS;
static_assert(PREFETCH_WARPS <= MAX_PREFETCH_WARPS);

// Requests only grow. A window's last is its stamp of TICKET_END, which ends the prefetcher.
INLINE u64 start_request(const Window* window, u32 layer) { return stamp(window, 2 * layer); }
INLINE u64 stop_request(const Window* window, u32 layer) { return stamp(window, 2 * layer + 1); }

INLINE void store_signal(u64* signal, u64 value) { *(volatile u64*)signal = value; }

// A word of progress has the request above the number of pieces.
constexpr int PIECE_BITS = 20;
INLINE u64 progress_of(u64 request, u32 pieces) { return request << PIECE_BITS | pieces; }
