// Runs a kernel's blocks one after another, and a block's threads as fibers that take turns at barriers and shuffles.
// Its state is global, so only one launch may run at a time.
//
// It also looks for mistakes that a GPU would often let pass. It stops the process, with a message, on a barrier that
// cannot complete, on a block that never calls await_inputs(), and on a write past the block's dynamic shared memory.
// That memory starts as NaNs, and an asynchronous copy arrives only when its thread waits for it.
#include "fibers.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include <vector>

using namespace emulator;

Index threadIdx;
Index blockIdx;
Index gridDim;

namespace {
constexpr u32 MAX_WARPS = MAX_BLOCK_THREADS / WARP_SIZE;
constexpr u32 STACK_BYTES = 64 << 10;
constexpr u32 SHARED_BYTES = 256 << 10;  // more than any card has, with room for the guard
constexpr u32 GUARD_BYTES = 256;
constexpr u8 POISON = 0xff;  // makes a NaN of any width

// If every thread has had this many turns and none has reached a barrier or its end, none ever will.
constexpr u32 IDLE_TURNS_PER_THREAD = 4;

// Where to resume, for the compiler's own setjmp. That is much cheaper than the C library's, or than swapcontext.
using ResumePoint = void* [5];

struct Barrier {
  u32 arrived;
  u32 generation;  // how often it has opened
  u32 members;
};

struct Copy {
  u8* to;
  const u8* from;
  u32 batch;
};

enum class Scope { WARP, BLOCK };

// The launch.
void (*kernel)(const void*);
const void* kernel_arguments;
const char* kernel_name;
u32 threads;
ResumePoint launcher;

// The running block.
alignas(WIDE_BYTES) u8 shared_memory[SHARED_BYTES];
Barrier block_barrier;
Barrier warp_barriers[MAX_WARPS];
u32 exchanged[MAX_WARPS][2][WARP_SIZE];  // in two buffers, since a lane may give its next value before another has read
bool has_awaited_inputs;
u32 idle_turns;

constexpr u64 NS_PER_S = 1000000000;
u64 napped_ns;

// Its threads. The fibers are made once, and serve every block of every launch.
ResumePoint fibers[MAX_BLOCK_THREADS];
bool is_finished[MAX_BLOCK_THREADS];
std::vector<Copy> pending_copies[MAX_BLOCK_THREADS];
u32 closed_batches[MAX_BLOCK_THREADS];

// The compiler's longjmp must not be in the same function as its setjmp.
[[noreturn]] void resume(ResumePoint point) { __builtin_longjmp(point, 1); }

// Resumes the next unfinished thread of the warp or of the block.
[[noreturn]] void resume_next(Scope scope) {
  idle_turns++;
  if (idle_turns > IDLE_TURNS_PER_THREAD * threads) fail("threads wait at different barriers");
  u32 first = scope == Scope::WARP ? threadIdx.x / WARP_SIZE * WARP_SIZE : 0;
  u32 end = scope == Scope::WARP ? first + WARP_SIZE : threads;
  u32 next = threadIdx.x;
  do {
    next = next + 1 == end ? first : next + 1;
  } while (is_finished[next]);
  threadIdx.x = next;
  __builtin_longjmp(fibers[next], 1);
}

void open_if_full(Barrier& barrier) {
  idle_turns = 0;
  if (barrier.arrived == barrier.members) {
    barrier.arrived = 0;
    barrier.generation++;
  }
}

void wait_at(Barrier& barrier, Scope scope) {
  volatile u32 generation = barrier.generation;
  barrier.arrived++;
  open_if_full(barrier);
  while (barrier.generation == generation) {
    if (!__builtin_setjmp(fibers[threadIdx.x])) resume_next(scope);
  }
}

// The life of a fiber. It parks itself at once, and then runs the kernel each time that a block resumes it.
void run_fiber() {
  if (!__builtin_setjmp(fibers[threadIdx.x])) resume(launcher);
  while (true) {
    kernel(kernel_arguments);
    is_finished[threadIdx.x] = true;
    pending_copies[threadIdx.x].clear();

    // As on a GPU, __syncthreads() does not wait for a thread that has ended.
    block_barrier.members--;
    open_if_full(block_barrier);
    if (!__builtin_setjmp(fibers[threadIdx.x])) {
      if (block_barrier.members == 0) resume(launcher);
      resume_next(Scope::BLOCK);
    }
  }
}

// A ucontext is needed only to start each fiber on a stack of its own.
void make_fibers() {
  for (threadIdx.x = 0; threadIdx.x < MAX_BLOCK_THREADS; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = malloc(STACK_BYTES), .ss_flags = 0, .ss_size = STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(launcher)) setcontext(&context);
  }
}

void run_block(u32 shared_bytes, bool must_await_inputs) {
  memset(shared_memory, POISON, shared_bytes + GUARD_BYTES);
  memset(is_finished, 0, sizeof is_finished);
  block_barrier = {.members = threads};
  for (Barrier& barrier : warp_barriers) barrier = {.members = WARP_SIZE};
  has_awaited_inputs = false;
  threadIdx.x = 0;
  if (!__builtin_setjmp(launcher)) resume(fibers[0]);

  if (must_await_inputs && !has_awaited_inputs) fail("await_inputs was not called");
  for (u32 i = 0; i < GUARD_BYTES; i++) {
    if (shared_memory[shared_bytes + i] != POISON) fail("a write went past the shared memory");
  }
}
}  // namespace

void __syncthreads() { wait_at(block_barrier, Scope::BLOCK); }

namespace emulator {
[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "emulator: %s, in block (%u, %u, %u) of %s\n", why, blockIdx.x, blockIdx.y, blockIdx.z, kernel_name);
  abort();
}

u8* dynamic_shared() { return shared_memory; }
void await_inputs() { has_awaited_inputs = true; }

const u32* exchange(u32 value) {
  u32 warp = threadIdx.x / WARP_SIZE;
  u32* values = exchanged[warp][warp_barriers[warp].generation % 2];
  values[threadIdx.x % WARP_SIZE] = value;
  wait_at(warp_barriers[warp], Scope::WARP);
  return values;
}

void copy_async(u8* to, const u8* from) {
  if (((u64)to | (u64)from) % WIDE_BYTES != 0) fail("an asynchronous copy is not aligned");
  pending_copies[threadIdx.x].push_back({.to = to, .from = from, .batch = closed_batches[threadIdx.x]});
}

void close_batch() { closed_batches[threadIdx.x]++; }

void wait_for_batches_but(u32 latest) {
  std::erase_if(pending_copies[threadIdx.x], [&](Copy copy) {
    bool is_awaited = closed_batches[threadIdx.x] - copy.batch > latest;
    if (is_awaited) memcpy(copy.to, copy.from, WIDE_BYTES);
    return is_awaited;
  });
}

void wait_for_copies() {
  close_batch();
  wait_for_batches_but(0);
}

// No other kernel runs during a nap, so it lasts until any deadline has passed.
void nap() { napped_ns += NS_PER_S; }

u64 now_ns() {
  sched_yield();  // only spins ask the time, and the CPU pool may need this core to end them
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * NS_PER_S + now.tv_nsec + napped_ns;
}
}  // namespace emulator

// Runs a whole grid, and returns when its last block has ended. Python calls this.
extern "C" void launch(void (*entry)(const void*), const char* name, const void* arguments, u32 grid_x, u32 grid_y,
                       u32 grid_z, u32 block_threads, u32 shared_bytes, bool must_await_inputs) {
  if (!kernel) make_fibers();
  kernel = entry;
  kernel_name = name;
  kernel_arguments = arguments;
  gridDim = {grid_x, grid_y, grid_z};
  threads = block_threads;
  for (blockIdx.z = 0; blockIdx.z < grid_z; blockIdx.z++) {
    for (blockIdx.y = 0; blockIdx.y < grid_y; blockIdx.y++) {
      for (blockIdx.x = 0; blockIdx.x < grid_x; blockIdx.x++) run_block(shared_bytes, must_await_inputs);
    }
  }
}
