// The native threads, and the library's only calls to the operating system.
//
// The leader runs steps, which hand out items through parallel(). Items are claimed one by one, and a job ends when
// its items have, so a thread that is slow or descheduled delays nobody unless it holds one. Threads spin while a
// window is in flight and for a moment afterwards, and then sleep.
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { LINGER_NS = 2000000, SCRATCH_BYTES = 512 << 20 };  // scratch is address space until it is used

typedef struct Pool Pool;
typedef void (*Work)(const void* context, int item);

typedef struct {
  void (*step)(Pool*, const void* arguments);
  const void* arguments;
} Call;

// One window's work.
typedef struct {
  const Call* calls;
  int call_count, serving;
  const Window* window;
  Mailbox* mailbox;
} Task;

struct Pool {
  _Alignas(128) _Atomic u64 claims;  // the number of items in the high half, the next item in the low
  Work work;
  const void* context;
  _Alignas(128) _Atomic u32 finished;
  _Alignas(128) _Atomic u32 active, closing;  // `active` counts the windows in flight
  Task tasks[2], *task;
  u32 started;
  int done_fd, thread_count;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  _Alignas(128) u8* scratch;
  u64 scratch_used;
  _Atomic u64 expert_bytes, expert_ns;
  pthread_t threads[];
};

static u64 now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ull + t.tv_nsec;
}

static int read_at(int file, u8* out, u64 bytes, u64 offset) {
  return pread(file, out, bytes, offset) == (ssize_t)bytes;
}

static void relax(u32 spin) {
  if (spin % 256 == 255) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static void set_fault(Mailbox* mailbox, u32 fault) { __atomic_store_n(&mailbox->fault, fault, __ATOMIC_RELEASE); }
static u32 fault_of(const Mailbox* mailbox) { return __atomic_load_n(&mailbox->fault, __ATOMIC_ACQUIRE); }

// Memory that lasts until the step ends. For the leader only.
static void* scratch(Pool* pool, u64 bytes) {
  u8* start = pool->scratch + pool->scratch_used;
  pool->scratch_used += ROUND_UP(bytes, 128);
  assert(pool->scratch_used <= SCRATCH_BYTES);
  return start;
}

static int take_item(Pool* pool) {
  u64 claims = atomic_load_explicit(&pool->claims, memory_order_relaxed);
  if ((u32)claims >= claims >> 32) return 0;
  claims = atomic_fetch_add(&pool->claims, 1);
  if ((u32)claims >= claims >> 32) return 0;
  pool->work(pool->context, (u32)claims);
  atomic_fetch_add(&pool->finished, 1);
  return 1;
}

static void parallel(Pool* pool, int items, Work work, const void* context) {
  if (items == 1) return work(context, 0);
  pool->work = work, pool->context = context;
  atomic_store_explicit(&pool->finished, 0, memory_order_relaxed);
  atomic_store_explicit(&pool->claims, (u64)items << 32, memory_order_release);
  for (u32 spin = 0; pool->finished < (u32)items; spin++)
    if (!take_item(pool)) relax(spin);
}

// Returns once a window is in flight, or 0 when the pool closes.
static int await_window(Pool* pool) {
  u64 since = now_ns();
  while (!pool->active && !pool->closing && now_ns() - since < LINGER_NS) sched_yield();
  if (pool->active) return 1;
  pthread_mutex_lock(&pool->lock);
  while (!pool->active && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
  return !pool->closing;
}

static void run_call(Pool* pool, const Call* call) {
  pool->scratch_used = 0;
  if (call->step) call->step(pool, call->arguments);
}

// The pool's side of window.h's protocol.
static void serve(Pool* pool) {
  Mailbox* mailbox = pool->task->mailbox;
  for (u64 first = stamp(pool->task->window, 0), bell = first; bell - first < TICKET_END;) {
    run_call(pool, pool->task->calls + (bell - first));
    __atomic_store_n(&mailbox->answer, bell, __ATOMIC_RELEASE);
    u64 answered = bell, since = now_ns();
    for (u32 spin = 0; (bell = __atomic_load_n(&mailbox->bell, __ATOMIC_ACQUIRE)) <= answered; spin++) {
      if (spin % 1024 == 1023 && now_ns() - since > DEADLINE_S * 1000000000ull) set_fault(mailbox, FAULT_GPU_LATE);
      if (fault_of(mailbox)) return;
      relax(spin);
    }
  }
}

static void* lead(void* argument) {
  Pool* pool = argument;
  for (u32 n = 0; await_window(pool); n++) {
    const Task* task = pool->task = pool->tasks + n % 2;
    if (task->serving) serve(pool);
    for (int i = 0; !task->serving && i < task->call_count && !fault_of(task->mailbox); i++)
      run_call(pool, task->calls + i);
    pool->active--;
    u64 one = 1;
    if (write(pool->done_fd, &one, sizeof one) != sizeof one) abort();
  }
  return 0;
}

static void* follow(void* argument) {
  Pool* pool = argument;
  while (await_window(pool))
    for (u32 spin = 0; pool->active; spin++)
      if (!take_item(pool)) relax(spin);
  return 0;
}

static void wake_all(Pool* pool, _Atomic u32* count) {
  pthread_mutex_lock(&pool->lock);
  ++*count;
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->lock);
}

// Waits for a window in flight, which a fault in the mailbox cuts short.
EXPORT void pool_close(Pool* pool) {
  wake_all(pool, &pool->closing);
  FOR(i, pool->thread_count) pthread_join(pool->threads[i], 0);
  free(pool->scratch), free(pool);
}

// Starts a thread for each of `cpus`. The end of each window adds 1 to the eventfd `done_fd`. Null on failure.
EXPORT Pool* pool_open(const i32* cpus, int count, int pinned, int done_fd) {
  Pool* pool = aligned_alloc(128, ROUND_UP(sizeof(Pool) + count * sizeof(pthread_t), 128));
  if (!pool) return 0;
  *pool = (Pool){.done_fd = done_fd, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
  pool->scratch = aligned_alloc(128, SCRATCH_BYTES);
  sigset_t all, before;
  sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, &before);
  for (int i = 0; pool->scratch && i < count && !pthread_create(&pool->threads[i], 0, i ? follow : lead, pool); i++) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[i], &set);
    pool->thread_count++;
    if (pinned) pthread_setaffinity_np(pool->threads[i], sizeof set, &set);  // a refusal only costs speed
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
  if (pool->thread_count == count) return pool;
  pool_close(pool);
  return 0;
}

// Runs the calls in order, or if `serving`, runs call n when the GPU rings ticket n. Returns at once.
// At most two windows may be in flight.
EXPORT void pool_start(Pool* pool, const Call* calls, int count, int serving, const Window* window, Mailbox* mailbox) {
  pool->tasks[pool->started++ % 2] = (Task){calls, count, serving, window, mailbox};
  wake_all(pool, &pool->active);
}

// The bytes of experts computed so far, and the nanoseconds that took.
EXPORT void pool_totals(const Pool* pool, u64* out) { out[0] = pool->expert_bytes, out[1] = pool->expert_ns; }
