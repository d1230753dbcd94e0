// Shares a layer's misses between PCIe and the CPU pool, so that both end together.
#pragma once
#include "kernel.cuh"

// The pool's part of a divided expert (Job in window.h) is a multiple of this many rows of gate and up. That is whole
// tiles on both sides, and keeps the rest aligned for wide loads.
constexpr int POOL_ROWS_UNIT = 32;

// The way to the pool and back takes as long as the two sides together need for this many bytes. The bound on its share
// of an expert keeps the pool in use if experts are small.
constexpr float ROUND_TRIP_BYTES = 1.2e6f;
constexpr float LONGEST_ROUND_TRIP = 0.75f;
constexpr float DIVISION_COST = 0.3f;  // in round trips: the GPU begins on `down` only when the pool has answered

struct Misses {
  int fetchable;    // in page-locked RAM, and not prefetched
  int unfetchable;  // These are the pool's in any case.
  float backlog;    // the share of an expert that PCIe has yet to bring of a prefetch
  int room;         // for fetches
};

struct MissPlan {
  int fetches;    // of the fetchable misses
  int pool_rows;  // if not 0, the last of those is divided
};

// `pcie_share` is the share of PCIe in the two sides' joint speed.
INLINE MissPlan share_misses(const Moe& a, Misses misses, float pcie_share) {
  int count = misses.fetchable + misses.unfetchable;
  if (misses.fetchable == 0) {
    return {};
  }
  float pool_share = 1 - pcie_share;
  float per_expert = quick_divide(1.f, matrix_bytes(&a.gate) + matrix_bytes(&a.up) + matrix_bytes(&a.down));
  float round_trip = MIN(ROUND_TRIP_BYTES * per_expert, LONGEST_ROUND_TRIP);

  // Ideally the pool would take some whole experts, and a fraction of one more.
  float ideal = (count + misses.backlog - round_trip * pcie_share) * pool_share;
  int fetches = count - MAX((int)ideal, misses.unfetchable);
  if (fetches <= 0 || fetches > misses.room) {
    return {.fetches = MIN(MAX(fetches, 0), misses.room)};
  }
  float fraction = MAX(ideal - (count - fetches), 0.f);

  // That last expert can be fetched, divided or left to the pool. The delays are scaled by both sides' shares.
  float unit_share = POOL_ROWS_UNIT * (a.gate.row_bytes + a.up.row_bytes) * per_expert;
  int most_units = MIN(a.gate.rows, WIDTH / 2) / POOL_ROWS_UNIT;  // A pick's products must fit its row of host_out.
  int units = MIN((int)quick_divide(fraction, unit_share), most_units);
  float delay_if_fetched = fraction * pool_share;
  float delay_if_divided = (fraction - units * unit_share + DIVISION_COST * round_trip * pcie_share) * pool_share;
  float delay_if_on_pool = (1 - fraction) * pcie_share;
  if (delay_if_on_pool < MIN(delay_if_fetched, delay_if_divided)) {
    return {.fetches = fetches - 1};
  }
  return {.fetches = fetches, .pool_rows = delay_if_divided < delay_if_fetched ? units * POOL_ROWS_UNIT : 0};
}
