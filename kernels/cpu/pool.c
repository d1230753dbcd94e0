// The native threads, and the library's only calls to the operating system.
//
// The leader runs steps, which hand out items through parallel(). Each thread gets a stretch of them, so that it reads
// memory in order and claims from a cache line of its own, and then takes what is left of the others'. Items are
// claimed one by one, and a job ends when its items have, so a thread that is slow or descheduled delays nobody unless
// it holds one. Threads spin while a window is in flight and for a moment afterwards, and then sleep.
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { LINGER_NS = 5000000, SCRATCH_BYTES = 512 << 20 };  // scratch is address space until it is used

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

typedef struct {
  _Alignas(128) _Atomic u64 claims;  // the end of the stretch in the high half, its next item in the low
  Work work;
  const void* context;
  Pool* pool;
  pthread_t thread;
} Worker;

struct Pool {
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
  Worker workers[];
};

static u64 now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ull + t.tv_nsec;
}

static int read_at(int file, u8* out, u64 bytes, u64 offset) {
  return pread(file, out, bytes, offset) == (ssize_t)bytes;
}

// If the bytes are not in the file cache, only asks the drive for them, and returns 0.
static int try_read_at(int file, u8* out, u64 bytes, u64 offset) {
  ssize_t count = preadv2(file, &(struct iovec){out, bytes}, 1, offset, RWF_NOWAIT);
  if (count < 0 && errno == EAGAIN) posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
  return count == (ssize_t)bytes;
}

static void read_ahead(const u8* mapped, u64 bytes) {
  for (u64 at = (u64)mapped / 4096 * 4096, end = (u64)mapped + bytes; at < end; at += READ_AHEAD_BYTES)
    madvise((void*)at, MIN(end - at, READ_AHEAD_BYTES), MADV_WILLNEED);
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

static int is_item(u64 claims) { return (u32)claims < claims >> 32; }
static int has_items(Worker* worker) { return is_item(atomic_load_explicit(&worker->claims, memory_order_relaxed)); }

// Does a thread's own stretch, and then the rest of each other one.
static void work_off(Worker* own) {
  Pool* pool = own->pool;
  FOR(i, pool->thread_count) {
    Worker* from = pool->workers + (own - pool->workers + i) % pool->thread_count;
    u32 done = 0;
    for (u64 claims; has_items(from) && is_item(claims = atomic_fetch_add(&from->claims, 1)); done++)
      from->work(from->context, (u32)claims);
    if (done) atomic_fetch_add(&pool->finished, done);
  }
}

static void parallel(Pool* pool, int items, Work work, const void* context) {
  if (items == 1) return work(context, 0);
  atomic_store_explicit(&pool->finished, 0, memory_order_relaxed);
  FOR(i, pool->thread_count) {
    Worker* worker = pool->workers + i;
    u64 first = CEIL_DIV((u64)items * i, pool->thread_count), end = CEIL_DIV((u64)items * (i + 1), pool->thread_count);
    worker->work = work, worker->context = context;
    atomic_store_explicit(&worker->claims, end << 32 | first, memory_order_release);
  }
  work_off(pool->workers);
  for (u32 spin = 0; pool->finished < (u32)items; spin++) relax(spin);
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
  Pool* pool = ((Worker*)argument)->pool;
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
  Worker* own = argument;
  Pool* pool = own->pool;
  while (await_window(pool))
    for (u32 spin = 0; pool->active; spin++) has_items(own) ? work_off(own) : relax(spin);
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
  FOR(i, pool->thread_count) pthread_join(pool->workers[i].thread, 0);
  free(pool->scratch), free(pool);
}

// Starts a thread for each of `cpus`. The end of each window adds 1 to the eventfd `done_fd`. Null on failure.
EXPORT Pool* pool_open(const i32* cpus, int count, int pinned, int done_fd) {
  Pool* pool = aligned_alloc(128, sizeof(Pool) + count * sizeof(Worker));
  if (!pool) return 0;
  *pool = (Pool){.done_fd = done_fd, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
  pool->scratch = aligned_alloc(128, SCRATCH_BYTES);
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGBUS);  // If a fault's signal is blocked, Linux kills the process without calling the handler.
  pthread_sigmask(SIG_BLOCK, &all, &before);
  for (int i = 0; pool->scratch && i < count; i++) {
    Worker* worker = pool->workers + i;
    *worker = (Worker){.pool = pool};
    if (pthread_create(&worker->thread, 0, i ? follow : lead, worker)) break;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[i], &set);
    pool->thread_count++;
    if (pinned) pthread_setaffinity_np(worker->thread, sizeof set, &set);  // a refusal only costs speed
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
