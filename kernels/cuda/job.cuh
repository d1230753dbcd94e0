// The starts of Job, Plan and Pick (window.h, steps.h), each of which the GPU moves with one wide load or store.
#pragma once
#include "kernel.cuh"

struct JobHead {
  u32 expert;
  u32 count;
  u32 place;
  u32 landed;
};

INLINE JobHead load_job_head(const Job* job) {
  uint4 words = *(const uint4*)job;
  return {.expert = words.x, .count = words.y, .place = words.z, .landed = words.w};
}

INLINE void store_job_head(Job* job, JobHead head) {
  *(uint4*)job = {head.expert, head.count, head.place, head.landed};
}

// Where a job's weights come from, and which of them are the pool's.
struct JobSource {
  u16 guess;
  u16 pool_rows;
};

INLINE JobSource load_job_source(const Job* job) {
  u32 word = *(const u32*)&job->guess;
  return {.guess = (u16)word, .pool_rows = (u16)(word >> 16)};
}

// This also clears the counters by which the blocks of experts.cu wait for each other.
INLINE void store_job_source(Job* job, JobSource source) {
  *(uint4*)job->copied = {0, 0, 0, source.guess | (u32)source.pool_rows << 16};
}

struct PlanCounts {
  u32 hits;
  u32 fetches;
  u32 cpu_picks;
  u32 prefetched_pieces;
};

INLINE PlanCounts load_plan_counts(const Plan* plan) {
  uint4 words = *(const uint4*)plan;
  return {.hits = words.x, .fetches = words.y, .cpu_picks = words.z, .prefetched_pieces = words.w};
}

INLINE void store_plan_counts(Plan* plan, PlanCounts counts) {
  *(uint4*)plan = {counts.hits, counts.fetches, counts.cpu_picks, counts.prefetched_pieces};
}

// Returns this layer's entry in the trace, which is Pick[row][layer][rank].
INLINE Pick* pick_at(const Moe& a, int row, int rank) { return a.picks + row * LAYERS * USED + rank; }

INLINE Pick load_pick(const Pick* pick) {
  uint4 words = *(const uint4*)pick;
  return {.expert = (i32)words.x, .route = (i32)words.y, .landed = words.z, .weight = bits_float(words.w)};
}
