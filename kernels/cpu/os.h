// Every call that the CPU library makes to the operating system. The declarations say what the library relies on, and
// the definitions below them are for Linux. Another system needs its own types and definitions, and nothing else.
#pragma once
#include "target.h"
#include "window.h"

typedef struct OsThread OsThread;

// A lock, with a condition that threads can sleep on.
typedef struct OsMonitor OsMonitor;

// Starts a thread, or returns false if the system refuses. Signals belong to the host program, so the thread takes only
// those that its own faults raise. Their handlers then run, such as the one that reports a truncated model file.
static bool os_start_thread(OsThread* thread, void* (*run)(void*), void* argument);
static void os_join_thread(OsThread* thread);

// Asks that the thread run on one logical CPU only. A refusal is ignored, because it costs nothing but speed.
static void os_pin_thread(OsThread* thread, int cpu);

// Lets another thread have this CPU, if one is waiting for it.
static void os_yield(void);

static void os_init_monitor(OsMonitor* monitor);
static void os_lock(OsMonitor* monitor);
static void os_unlock(OsMonitor* monitor);

// Gives up the lock while it sleeps, and holds it again on return. It may return without a call of os_wake_all().
static void os_sleep(OsMonitor* monitor);
static void os_wake_all(OsMonitor* monitor);

// Adds one to the counter that Python's event loop waits on.
static void os_notify(int wakeup);

// A clock that never steps back.
static u64 os_now_ns(void);

// Returns memory that takes no RAM until it is touched, or null. `bytes` is a multiple of `alignment`.
static void* os_allocate(u64 alignment, u64 bytes);
static void os_free(void* memory);

// Reads from a position in a file, waiting for the drive if need be. Returns whether all the bytes were read.
static bool os_read_at(int file, u8* out, u64 bytes, u64 offset);

// Reads as os_read_at() does, but never waits. If the bytes are not in the file cache, it asks the drive for them and
// returns false.
static bool os_try_read_at(int file, u8* out, u64 bytes, u64 offset);

// Asks the drive for a part of a mapped file, without waiting for it.
static void os_read_ahead(const u8* mapped, u64 bytes);

static const u64 NS_PER_S = 1000000000;

#ifdef __linux__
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

static bool os_read_at(int file, u8* out, u64 bytes, u64 offset) {
  return pread(file, out, bytes, offset) == (ssize_t)bytes;
}

static bool os_try_read_at(int file, u8* out, u64 bytes, u64 offset) {
  struct iovec buffer = {.iov_base = out, .iov_len = bytes};
  ssize_t bytes_read = preadv2(file, &buffer, 1, offset, RWF_NOWAIT);
  if (bytes_read < 0 && errno == EAGAIN) posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
  return bytes_read == (ssize_t)bytes;
}

static void os_read_ahead(const u8* mapped, u64 bytes) {
  u64 memory_page_bytes = getpagesize();
  u64 start = (u64)mapped / memory_page_bytes * memory_page_bytes;
  u64 end = (u64)mapped + bytes;
  for (u64 address = start; address < end; address += READ_AHEAD_BYTES)
    madvise((void*)address, MIN(end - address, READ_AHEAD_BYTES), MADV_WILLNEED);
}

#else
#error "The CPU library has no definitions for this operating system."
#endif
