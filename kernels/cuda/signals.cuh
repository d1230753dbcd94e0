// How a block signals to the host and to other blocks, and how it waits for them. window.h describes the protocol.
//
// Apart from the prefetcher's, these are the only two spins on the GPU. Each has a deadline, so that no failure can
// hang the card. The kernel then runs on with stale data, and the host discards the window or runs it again.
#pragma once
#include "kernel.cuh"

// A block that waits for other blocks asks after each such turn whether the window is out of patience, and then waits
// for one turn more. That ends within the 2 s that a display driver allows. A long gap between two looks at the clock
// means that the card ran another program, and does not count in full.
constexpr u32 TURN_NS = 400000000;
constexpr u32 LONGEST_GAP_NS = 10000000;

// Looking at the clock or the fault slows a spin down, so a spin does that only once in this many polls.
constexpr int HOST_POLLS_PER_CHECK = 256;
constexpr int BLOCK_POLLS_PER_CHECK = 1024;

INLINE u32 read_fault(Mailbox* mailbox) { return *(volatile u32*)&mailbox->fault; }
INLINE void report_fault(Mailbox* mailbox, u32 fault) { *(volatile u32*)&mailbox->fault = fault; }
INLINE u64 timed_out_serial(Mailbox* mailbox) { return *(volatile u64*)&mailbox->timed_out; }
INLINE void note_window_begun(Mailbox* mailbox) { *(volatile u64*)&mailbox->began_ns = now_ns(); }

INLINE bool is_out_of_patience(Mailbox* mailbox) {
  u64 began_ns = *(volatile u64*)&mailbox->began_ns;
  u64 patience_ns = *(volatile u64*)&mailbox->patience_ns;
  return now_ns() - began_ns > patience_ns;
}

// The whole block rings the doorbell. A host that sees the stamp also sees everything that the block wrote before.
INLINE void ring_bell(Mailbox* mailbox, u64 stamp) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    *(volatile u64*)&mailbox->bell = stamp;
  }
}

// The whole block waits for the CPU pool's answer to a ticket, for a time-out, or for any fault.
// Reads of one address in RAM take turns, at about 2 us each, and stall the multiprocessor's other loads. So only a few
// blocks may wait at once.
INLINE void await_answer(Mailbox* mailbox, u64 wanted_stamp) {
  if (threadIdx.x == 0) {
    for (u32 polls = 1; load_from_host(&mailbox->answer) < wanted_stamp; polls++) {
      if (polls % HOST_POLLS_PER_CHECK != 0) {
        continue;
      }
      if (read_fault(mailbox) != FAULT_NONE) {
        break;
      }
      if (is_out_of_patience(mailbox)) {
        *(volatile u64*)&mailbox->timed_out = serial_of(wanted_stamp);
        __threadfence_system();  // The host must see this before any result of the window.
        break;
      }
    }
  }
  __syncthreads();
}

// Counts one more piece of work as done, after everything that this thread wrote or waited for.
INLINE void count_done(u32* counter) {
  fence();
  atomicAdd(counter, 1u);
}

// The whole block waits until earlier blocks of the same kernel have counted `wanted` pieces of work as done.
// Those blocks may be waiting for the pool, so this spin outlasts await_answer(). It does not read the fault, since the
// work that it waits for ends by itself after one.
INLINE void await_count(const u32* counter, u32 wanted, Mailbox* mailbox) {
  if (threadIdx.x == 0) {
    bool is_last_turn = false;
    u32 waited_ns = 0;      // in this turn
    u32 checked_at_ns = 0;  // The first check counts as a long gap. Most waits are over before it.
    for (u32 polls = 1; load_from_block(counter) < wanted; polls++) {
      if (polls % BLOCK_POLLS_PER_CHECK != 0) {
        continue;
      }
      u32 gap_ns = (u32)now_ns() - checked_at_ns;
      checked_at_ns += gap_ns;
      waited_ns += MIN(gap_ns, LONGEST_GAP_NS);
      if (waited_ns < TURN_NS) {
        continue;
      }
      if (is_last_turn) {
        report_fault(mailbox, FAULT_GPU_LATE);
        break;
      }
      is_last_turn = is_out_of_patience(mailbox);
      waited_ns = 0;
    }
  }
  __syncthreads();
}

// Joins two stages in one launch, which saves a launch and lets the second stage start on its weights early.
//
// The blocks of the first stage come first in the grid, and each of them calls arrive(). Each block of the second stage
// calls await(). Both follow await_inputs(). The counter is 0 before the launch, and the last call makes it 0 again.
struct Handover {
  u32* counter;
  u32 producers;
  u32 consumers;
  Mailbox* mailbox;

  METHOD void arrive() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      fence();
      atomicInc(counter, producers + consumers - 1);
    }
  }

  METHOD void await() const {
    await_count(counter, producers, mailbox);
    if (threadIdx.x == 0) {
      atomicInc(counter, producers + consumers - 1);
    }
  }
};
