// Linux's definitions of what os.h declares.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

struct OsThread {
  pthread_t handle;
};

struct OsMonitor {
  pthread_mutex_t lock;
  pthread_cond_t condition;
};

static bool os_start_thread(OsThread* thread, void* (*run)(void*), void* argument) {
  // If a fault's signal is blocked, Linux kills the process without calling the handler.
  sigset_t blocked;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGFPE);
  sigdelset(&blocked, SIGILL);

  // A new thread inherits its creator's mask, so it is never open to the other signals, even for a moment.
  sigset_t callers_mask;
  pthread_sigmask(SIG_SETMASK, &blocked, &callers_mask);
  int error = pthread_create(&thread->handle, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &callers_mask, NULL);
  return error == 0;
}

static void os_join_thread(OsThread* thread) { pthread_join(thread->handle, NULL); }

static void os_pin_thread(OsThread* thread, int cpu) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  pthread_setaffinity_np(thread->handle, sizeof cpus, &cpus);
}

static void os_yield(void) { sched_yield(); }

static void os_init_monitor(OsMonitor* monitor) {
  *monitor = (OsMonitor){.lock = PTHREAD_MUTEX_INITIALIZER, .condition = PTHREAD_COND_INITIALIZER};
}

static void os_lock(OsMonitor* monitor) { pthread_mutex_lock(&monitor->lock); }
static void os_unlock(OsMonitor* monitor) { pthread_mutex_unlock(&monitor->lock); }
static void os_sleep(OsMonitor* monitor) { pthread_cond_wait(&monitor->condition, &monitor->lock); }
static void os_wake_all(OsMonitor* monitor) { pthread_cond_broadcast(&monitor->condition); }

// `wakeup` is an eventfd. The write can fail only if the descriptor was closed before the pool, and then the number
// may already name someone else's file.
static void os_notify(int wakeup) {
  if (eventfd_write(wakeup, 1) != 0) abort();
}

static u64 os_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static void* os_allocate(u64 alignment, u64 bytes) { return aligned_alloc(alignment, bytes); }
static void os_free(void* memory) { free(memory); }

// Reads a row if it is in the file cache. Otherwise it asks the drive for the row, and returns false without waiting.
static bool try_read_row(int file, u8* out, u64 bytes, u64 offset) {
  struct iovec buffer = {.iov_base = out, .iov_len = bytes};
  ssize_t bytes_read = preadv2(file, &buffer, 1, offset, RWF_NOWAIT);
  if (bytes_read < 0 && errno == EAGAIN) posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
  return bytes_read == (ssize_t)bytes;
}

static bool os_read_rows(int file, u8* out, u64 row_bytes, const u64* offsets, int count) {
  bool was_cached[count];
  for (int i = 0; i < count; i++) was_cached[i] = try_read_row(file, out + i * row_bytes, row_bytes, offsets[i]);
  for (int i = 0; i < count; i++) {
    if (!was_cached[i] && pread(file, out + i * row_bytes, row_bytes, offsets[i]) != (ssize_t)row_bytes) return false;
  }
  return true;
}

static void os_read_ahead(const u8* mapped, u64 bytes) {
  u64 memory_page_bytes = getpagesize();
  u64 start = (u64)mapped / memory_page_bytes * memory_page_bytes;
  u64 end = (u64)mapped + bytes;
  for (u64 address = start; address < end; address += READ_AHEAD_BYTES)
    madvise((void*)address, MIN(end - address, READ_AHEAD_BYTES), MADV_WILLNEED);
}
