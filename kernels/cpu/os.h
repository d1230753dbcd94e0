// Every call that the CPU library makes to the operating system. The declarations say what the library relies on.
// Each system has a header with its types and definitions, and needs nothing else.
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

// Reads `count` rows from these offsets of a file, and puts them one after another. The drive is asked for all of them
// before any is waited for. Returns whether all were read. `file` is from Python's handle_for_random_reads().
static bool os_read_rows(int file, u8* out, u64 row_bytes, const u64* offsets, int count);

// Asks the drive for a part of a mapped file, without waiting for it.
static void os_read_ahead(const u8* mapped, u64 bytes);

static const u64 NS_PER_S = 1000000000;

#if defined(__linux__)
#include "os_linux.h"
#elif defined(_WIN32)
#include "os_windows.h"
#else
#error "The CPU library has no definitions for this operating system."
#endif
