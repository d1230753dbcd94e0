// Runs a kernel's blocks one after another, and a block's threads as fibers that change at barriers and shuffles.
//
// It stops the process, with a message, on a barrier that cannot complete, on a block that never calls
// await_inputs, and on a write past the block's dynamic shared memory. That memory starts as NaNs, and an
// asynchronous copy arrives only when its thread waits for it.
#include "fibers.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include <utility>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace {
constexpr u32 MAX_THREADS = 1024, STACK_BYTES = 1 << 16, SHARED_BYTES = 1 << 18, GUARD_BYTES = 256;

struct Barrier {
  u32 arrived, generation, alive;
};

using Place = void* [5];  // for the compiler's own setjmp, which is much cheaper than the C library's
Place fibers[MAX_THREADS], launcher;
bool finished[MAX_THREADS], awaited;
std::vector<std::pair<u8*, const u8*>> copies[MAX_THREADS];
Barrier block, warps[MAX_THREADS / 32];
u32 values[MAX_THREADS / 32][2][32], threads, fruitless;
alignas(16) u8 shared[SHARED_BYTES];
void (*kernel)(const void*);
const void* arguments;
const char* kernel_name;

[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "emulator: %s, in block (%u, %u, %u) of %s\n", why, blockIdx.x, blockIdx.y, blockIdx.z, kernel_name);
  abort();
}

[[noreturn]] void resume(Place place) { __builtin_longjmp(place, 1); }

// Resumes the next live thread of this warp, or of the block.
[[noreturn]] void resume_next(bool in_warp) {
  if (++fruitless > 4 * threads) fail("threads wait at different barriers");
  u32 next = threadIdx.x, first = in_warp ? next / 32 * 32 : 0, end = in_warp ? first + 32 : threads;
  do next = next + 1 == end ? first : next + 1;
  while (finished[next]);
  __builtin_longjmp(fibers[threadIdx.x = next], 1);
}

void release_if_full(Barrier& barrier) {
  fruitless = 0;
  if (barrier.arrived == barrier.alive) barrier.arrived = 0, barrier.generation++;
}

void wait_at(Barrier& barrier) {
  volatile u32 generation = barrier.generation;
  barrier.arrived++, release_if_full(barrier);
  while (barrier.generation == generation)
    if (!__builtin_setjmp(fibers[threadIdx.x])) resume_next(&barrier != &block);
}

void fiber() {
  if (!__builtin_setjmp(fibers[threadIdx.x])) resume(launcher);
  while (true) {
    kernel(arguments);
    finished[threadIdx.x] = true, copies[threadIdx.x].clear();
    block.alive--, release_if_full(block);
    if (!__builtin_setjmp(fibers[threadIdx.x])) block.alive ? resume_next(false) : resume(launcher);
  }
}

void make_fibers() {
  for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    if (!__builtin_setjmp(launcher)) setcontext(&context);
  }
}

void run_block(u32 shared_bytes, bool must_await) {
  memset(shared, 0xff, shared_bytes + GUARD_BYTES), memset(finished, 0, sizeof finished);
  block = {0, 0, threads}, awaited = false, threadIdx.x = 0;
  for (Barrier& warp : warps) warp = {0, 0, 32};
  if (!__builtin_setjmp(launcher)) resume(fibers[0]);
  if (must_await && !awaited) fail("await_inputs was not called");
  for (u32 i = 0; i < GUARD_BYTES; i++)
    if (shared[shared_bytes + i] != 0xff) fail("a write went past the shared memory");
}
}  // namespace

void __syncthreads() { wait_at(block); }
u8* dynamic_shared() { return shared; }
void await_inputs() { awaited = true; }

const u32* exchange(u32 value) {
  Barrier& warp = warps[threadIdx.x / 32];
  u32* all = values[threadIdx.x / 32][warp.generation % 2];
  all[threadIdx.x % 32] = value;
  wait_at(warp);
  return all;
}

void copy_async(u8* to, const u8* from) {
  if (((u64)to | (u64)from) % 16) fail("an asynchronous copy is not aligned");
  copies[threadIdx.x].emplace_back(to, from);
}

void wait_for_copies() {
  for (auto [to, from] : copies[threadIdx.x]) memcpy(to, from, 16);
  copies[threadIdx.x].clear();
}

u64 now_ns() {
  sched_yield();  // only spins ask the time, and the pool may need this core to end them
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ull + t.tv_nsec;
}

extern "C" void launch(void (*entry)(const void*), const char* name, const void* entry_arguments, u32 x, u32 y, u32 z,
                       u32 block_threads, u32 shared_bytes, bool must_await) {
  if (!kernel) make_fibers();
  kernel = entry, kernel_name = name, arguments = entry_arguments, gridDim = {x, y, z}, threads = block_threads;
  for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block(shared_bytes, must_await);
}
