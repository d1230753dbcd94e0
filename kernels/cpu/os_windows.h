// Windows' definitions of what os.h declares. Only 32 bits of a handle or a socket count, so each comes as an int.
#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOUSER
#include <stdlib.h>
#include <winsock2.h>

enum {
  // A CPU's number is this times its processor group, plus its number there (kernels/system/windows/cpus.py).
  GROUP_CPUS = 64,
  // Steps keep rows on the stack, so threads get as much as on Linux. It is only address space until it is used.
  THREAD_STACK_BYTES = 8 << 20,
};

struct OsThread {
  HANDLE handle;
  void* (*run)(void*);
  void* argument;
};

struct OsMonitor {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
};

static DWORD WINAPI enter_thread(void* thread) {
  OsThread* self = thread;
  self->run(self->argument);
  return 0;
}

// Nothing has to be kept from the thread, since Windows starts one of its own for each Ctrl-C.
static bool os_start_thread(OsThread* thread, void* (*run)(void*), void* argument) {
  thread->run = run;
  thread->argument = argument;
  thread->handle =
      CreateThread(NULL, THREAD_STACK_BYTES, enter_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread->handle != NULL;
}

static void os_join_thread(OsThread* thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
}

static void os_pin_thread(OsThread* thread, int cpu) {
  GROUP_AFFINITY affinity = {.Mask = (KAFFINITY)1 << cpu % GROUP_CPUS, .Group = cpu / GROUP_CPUS};
  SetThreadGroupAffinity(thread->handle, &affinity, NULL);
}

static void os_yield(void) { SwitchToThread(); }

static void os_init_monitor(OsMonitor* monitor) {
  *monitor = (OsMonitor){.lock = SRWLOCK_INIT, .condition = CONDITION_VARIABLE_INIT};
}

static void os_lock(OsMonitor* monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static void os_unlock(OsMonitor* monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static void os_wake_all(OsMonitor* monitor) { WakeAllConditionVariable(&monitor->condition); }

static void os_sleep(OsMonitor* monitor) {
  SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}

// `wakeup` is one of a pair of sockets. As on Linux, the call can fail only if that was closed before the pool.
static void os_notify(int wakeup) {
  const char signal = 1;
  if (send(wakeup, &signal, sizeof signal, 0) != sizeof signal) abort();
}

static u64 os_now_ns(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  // Whole seconds are taken out first, or the product would overflow within an hour.
  u64 ticks = now.QuadPart;
  u64 ticks_per_s = frequency.QuadPart;
  return ticks / ticks_per_s * NS_PER_S + ticks % ticks_per_s * NS_PER_S / ticks_per_s;
}

// Windows aligns every allocation to 64 KiB, which is more than anyone asks for.
static void* os_allocate(u64 alignment, u64 bytes) {
  return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static void os_free(void* memory) {
  if (memory) VirtualFree(memory, 0, MEM_RELEASE);
}

// Returns whether the read is done or under way. If so, the caller closes `read->hEvent`.
static bool start_read(HANDLE file, u8* out, u64 bytes, u64 offset, OVERLAPPED* read) {
  *read = (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = offset >> 32};
  read->hEvent = CreateEventW(NULL, TRUE, FALSE, NULL);
  if (!read->hEvent) return false;
  if (ReadFile(file, out, bytes, NULL, read) || GetLastError() == ERROR_IO_PENDING) return true;
  CloseHandle(read->hEvent);
  return false;
}

// Every read that has started is waited for, even after a failure, since it writes to this thread's stack.
static bool os_read_rows(int file, u8* out, u64 row_bytes, const u64* offsets, int count) {
  HANDLE handle = LongToHandle(file);
  OVERLAPPED reads[count];
  int started = 0;
  while (started < count && start_read(handle, out + started * row_bytes, row_bytes, offsets[started], &reads[started]))
    started++;
  bool are_all_read = started == count;
  for (int i = 0; i < started; i++) {
    DWORD bytes_read;
    if (!GetOverlappedResult(handle, &reads[i], &bytes_read, TRUE) || bytes_read != row_bytes) are_all_read = false;
    CloseHandle(reads[i].hEvent);
  }
  return are_all_read;
}

static void os_read_ahead(const u8* mapped, u64 bytes) {
  WIN32_MEMORY_RANGE_ENTRY range = {.VirtualAddress = (void*)mapped, .NumberOfBytes = bytes};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}
