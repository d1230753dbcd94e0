// The CPU pool: the native threads that run steps.
//
// Python hands the pool a task, which is the list of steps for one window, and returns at once. The first thread, the
// leader, runs the steps. A step cuts its work into items and calls parallel(), where the other threads join in.
//
// Each thread is given a range of the items, so that it reads memory in order and claims from a cache line of its own.
// When its range is done, it takes what is left of the other ranges. Items are claimed one by one, and parallel()
// returns when the items are done, not when the threads are. So a thread that is slow or descheduled delays nobody,
// unless it holds an item.
//
// A layer's experts take about as long as waking a thread would, so the threads spin while a task is in flight and for
// a moment afterwards. Only then do they sleep.
#include <assert.h>
#include <stdatomic.h>

#include "os.h"

enum {
  // What different threads write lies two cache lines apart, because CPUs fetch lines in pairs.
  SHARING_BYTES = 2 * CACHE_LINE_BYTES,
  // Far more than any step needs. It is only address space until it is used.
  SCRATCH_BYTES = 512 << 20,
  // One window may be queued behind another (window.h).
  MAX_TASKS = 2,
  // Longer than Python takes between two windows, so the threads stay awake through a reply.
  LINGER_NS = 5000000,
  // System calls and the clock cost far more than a spin, so a spinning thread makes them only this often.
  SPINS_PER_YIELD = 256,
  SPINS_PER_CLOCK_READ = 1024,
};

typedef struct Pool Pool;

// Does one item of a step's work. Calls for different items run at the same time.
typedef void (*Work)(const void* context, int item);

// A step with its arguments, as Python lays it out. A ticket that has no work for the pool has a null step.
typedef struct {
  void (*step)(Pool* pool, const void* arguments);
  const void* arguments;
} Call;

// The pool's work for one window. Python owns all that it points to.
typedef struct {
  const Call* calls;
  int call_count;
  bool serving;  // whether call n waits for the GPU to ring ticket n; otherwise the calls run one after another
  const Window* window;
  Mailbox* mailbox;
} Task;

// One thread, and the range of items that it was given.
typedef struct {
  // The range's end is in the high half, and its next item in the low half. One addition then claims an item, and
  // tells whether the item exists, even if the leader has meanwhile handed out a new range.
  _Alignas(SHARING_BYTES) _Atomic u64 range;
  Work work;
  const void* context;
  Pool* pool;
  OsThread thread;
} Worker;

struct Pool {
  // Every thread writes this during parallel().
  _Alignas(SHARING_BYTES) _Atomic u32 items_done;

  // Every thread reads these while it spins. They change about once a window.
  _Alignas(SHARING_BYTES) _Atomic u32 tasks_in_flight;
  _Atomic bool closing;
  Task tasks[MAX_TASKS];  // a ring, which Python fills
  u32 tasks_started;
  const Task* current_task;
  int done_wakeup;
  int thread_count;
  OsMonitor sleepers;  // held to start a task or to close, so that no thread falls asleep just afterwards

  // Only the leader writes these.
  _Alignas(SHARING_BYTES) u8* scratch;
  u64 scratch_used_bytes;
  _Atomic u64 expert_bytes;
  _Atomic u64 expert_ns;

  Worker workers[];  // the leader comes first
};

// ---- What a step can use. A step runs on the leader, and its items may call only set_fault().

static void set_fault(Mailbox* mailbox, u32 fault) { __atomic_store_n(&mailbox->fault, fault, __ATOMIC_RELEASE); }

static bool has_fault(const Mailbox* mailbox) {
  return __atomic_load_n(&mailbox->fault, __ATOMIC_ACQUIRE) != FAULT_NONE;
}

// Returns memory that lasts until the step ends.
static void* scratch(Pool* pool, u64 bytes) {
  u8* start = pool->scratch + pool->scratch_used_bytes;
  pool->scratch_used_bytes += ROUND_UP(bytes, SHARING_BYTES);
  assert(pool->scratch_used_bytes <= SCRATCH_BYTES);
  return start;
}

static float* float_scratch(Pool* pool, u64 count) { return scratch(pool, count * sizeof(float)); }

// One turn of a spin loop. `spins` counts the turns so far.
static void relax(u32 spins) {
  if (spins % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) os_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static u64 item_range(u32 first, u32 end) { return (u64)end << 32 | first; }
static u32 next_item(u64 range) { return (u32)range; }
static bool is_exhausted(u64 range) { return next_item(range) >= range >> 32; }

// Only reads, so threads that look at a finished range do not take its cache line from each other.
static bool has_items(Worker* worker) {
  return !is_exhausted(atomic_load_explicit(&worker->range, memory_order_relaxed));
}

// Does the items of the calling thread's range, and then what is left of each other range.
static void do_items(Worker* self) {
  Pool* pool = self->pool;
  int own_index = self - pool->workers;
  for (int i = 0; i < pool->thread_count; i++) {
    Worker* owner = &pool->workers[(own_index + i) % pool->thread_count];
    u32 done = 0;
    while (has_items(owner)) {
      u64 range = atomic_fetch_add(&owner->range, 1);
      if (is_exhausted(range)) break;
      owner->work(owner->context, next_item(range));
      done++;
    }
    if (done > 0) atomic_fetch_add(&pool->items_done, done);
  }
}

// Calls work(context, item) for each item from 0 to items - 1, on all the threads, and returns when all are done.
static void parallel(Pool* pool, int items, Work work, const void* context) {
  if (items == 1) {
    work(context, 0);
    return;
  }
  atomic_store_explicit(&pool->items_done, 0, memory_order_relaxed);
  for (int i = 0; i < pool->thread_count; i++) {
    Worker* worker = &pool->workers[i];
    // Rounding up gives the leader an item when there are fewer items than threads.
    u32 first = CEIL_DIV((u64)items * i, pool->thread_count);
    u32 end = CEIL_DIV((u64)items * (i + 1), pool->thread_count);
    worker->work = work;
    worker->context = context;
    atomic_store_explicit(&worker->range, item_range(first, end), memory_order_release);
  }
  do_items(&pool->workers[0]);
  for (u32 spins = 0; pool->items_done < (u32)items; spins++) relax(spins);
}

// ---- The threads

static bool is_idle(Pool* pool) { return pool->tasks_in_flight == 0 && !pool->closing; }

// Returns true once a task is in flight, or false when the pool closes with none. The leader must run even a task that
// it first sees after the closing, since a follower that saw it earlier spins until it has ended.
static bool await_task(Pool* pool) {
  u64 since_ns = os_now_ns();
  while (is_idle(pool) && os_now_ns() - since_ns < LINGER_NS) os_yield();
  if (pool->tasks_in_flight > 0) return true;
  os_lock(&pool->sleepers);
  while (is_idle(pool)) os_sleep(&pool->sleepers);
  os_unlock(&pool->sleepers);
  return !pool->closing || pool->tasks_in_flight > 0;
}

static void run_call(Pool* pool, const Call* call) {
  pool->scratch_used_bytes = 0;
  if (call->step) call->step(pool, call->arguments);
}

static void run_in_order(Pool* pool, const Task* task) {
  for (int i = 0; i < task->call_count && !has_fault(task->mailbox); i++) run_call(pool, &task->calls[i]);
}

// Spins until the GPU rings a later stamp than `*rung`, and leaves the new stamp there. Returns false on a fault.
static bool await_bell(Mailbox* mailbox, u64* rung) {
  u64 since_ns = os_now_ns();
  for (u32 spins = 0;; spins++) {
    u64 bell = __atomic_load_n(&mailbox->bell, __ATOMIC_ACQUIRE);
    if (bell > *rung) {
      *rung = bell;
      return true;
    }
    bool reads_clock = spins % SPINS_PER_CLOCK_READ == SPINS_PER_CLOCK_READ - 1;
    if (reads_clock && os_now_ns() - since_ns > DEADLINE_S * NS_PER_S) set_fault(mailbox, FAULT_GPU_LATE);
    if (has_fault(mailbox)) return false;
    relax(spins);
  }
}

// The pool's side of the protocol in window.h. Ticket 0 needs no bell.
static void serve_gpu(Pool* pool, const Task* task) {
  u64 first_stamp = stamp(task->window, 0);
  u64 rung = first_stamp;
  while (rung - first_stamp < TICKET_END) {
    run_call(pool, &task->calls[rung - first_stamp]);
    __atomic_store_n(&task->mailbox->answer, rung, __ATOMIC_RELEASE);
    if (!await_bell(task->mailbox, &rung)) return;
  }
}

static void* run_leader(void* worker) {
  Pool* pool = ((Worker*)worker)->pool;
  for (u32 tasks_done = 0; await_task(pool); tasks_done++) {
    const Task* task = &pool->tasks[tasks_done % MAX_TASKS];
    pool->current_task = task;
    if (task->serving)
      serve_gpu(pool, task);
    else
      run_in_order(pool, task);
    pool->tasks_in_flight--;
    os_notify(pool->done_wakeup);
  }
  return NULL;
}

static void* run_follower(void* worker) {
  Worker* self = worker;
  Pool* pool = self->pool;
  while (await_task(pool)) {
    for (u32 spins = 0; pool->tasks_in_flight > 0; spins++) {
      if (has_items(self))
        do_items(self);
      else
        relax(spins);
    }
  }
  return NULL;
}

// ---- What Python calls, from one thread at a time

// Ends the threads and frees the pool. It waits for a task in flight, which a fault in the mailbox cuts short.
EXPORT void pool_close(Pool* pool) {
  os_lock(&pool->sleepers);
  pool->closing = true;
  os_wake_all(&pool->sleepers);
  os_unlock(&pool->sleepers);
  for (int i = 0; i < pool->thread_count; i++) os_join_thread(&pool->workers[i].thread);
  os_free(pool->scratch);
  os_free(pool);
}

// Starts a thread for each of `cpus`, which runs only there if `pinned`. The end of each task adds one to the counter
// `done_wakeup`. Returns null if the system refuses memory or a thread.
EXPORT Pool* pool_open(const i32* cpus, int count, int pinned, int done_wakeup) {
  Pool* pool = os_allocate(SHARING_BYTES, sizeof(Pool) + count * sizeof(Worker));
  if (!pool) return NULL;
  *pool = (Pool){.done_wakeup = done_wakeup, .scratch = os_allocate(SHARING_BYTES, SCRATCH_BYTES)};
  os_init_monitor(&pool->sleepers);
  for (int i = 0; pool->scratch && i < count; i++) {
    Worker* worker = &pool->workers[i];
    *worker = (Worker){.pool = pool};
    if (!os_start_thread(&worker->thread, i == 0 ? run_leader : run_follower, worker)) break;
    pool->thread_count++;
    if (pinned) os_pin_thread(&worker->thread, cpus[i]);
  }
  if (pool->thread_count < count) {
    pool_close(pool);
    return NULL;
  }
  return pool;
}

// Queues a task and returns at once. At most MAX_TASKS may be in flight.
EXPORT void pool_start(Pool* pool, const Call* calls, int count, int serving, const Window* window, Mailbox* mailbox) {
  pool->tasks[pool->tasks_started % MAX_TASKS] = (Task){
      .calls = calls,
      .call_count = count,
      .serving = serving,
      .window = window,
      .mailbox = mailbox,
  };
  pool->tasks_started++;
  os_lock(&pool->sleepers);
  pool->tasks_in_flight++;
  os_wake_all(&pool->sleepers);
  os_unlock(&pool->sleepers);
}

// Writes two numbers: the bytes of experts that the pool has multiplied so far, and the nanoseconds that this took.
EXPORT void pool_totals(const Pool* pool, u64* out) {
  out[0] = pool->expert_bytes;
  out[1] = pool->expert_ns;
}
