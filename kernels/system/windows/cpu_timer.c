// Ends the process once it has used a given amount of CPU time, as ITIMER_PROF does on Linux.
//
// A Python thread could not do this, because the code that runs away may hold the GIL. A job object's time limit is
// checked only now and then, counts no time in the kernel, and cannot be paused.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <windows.h>

#define EXPORT __declspec(dllexport)

static const UINT STATUS_QUOTA_EXCEEDED = 0xC0000044;
static const double FILETIME_TICK_S = 1e-7;
static const double CPU_CLOCK_TICK_S = 1. / 64;  // Windows counts CPU time in steps of this.
static const double MS_PER_S = 1000;

static _Atomic double deadline_s = INFINITY;  // in the process's CPU time
static HANDLE deadline_changed;

static double seconds_of(FILETIME time) {
  return ((uint64_t)time.dwHighDateTime << 32 | time.dwLowDateTime) * FILETIME_TICK_S;
}

static double used_cpu_s(void) {
  FILETIME created, exited, in_kernel, in_user_mode;
  GetProcessTimes(GetCurrentProcess(), &created, &exited, &in_kernel, &in_user_mode);
  return seconds_of(in_kernel) + seconds_of(in_user_mode);
}

// One busy thread uses CPU time no faster than the clock runs, so this sleeps for as long as there is time left.
static DWORD WINAPI watch(void* unused) {
  for (;;) {
    double used_s = used_cpu_s();
    double left_s = deadline_s - used_s;
    if (left_s <= 0) TerminateProcess(GetCurrentProcess(), STATUS_QUOTA_EXCEEDED);
    WaitForSingleObject(deadline_changed, isinf(left_s) ? INFINITE : (DWORD)((left_s + CPU_CLOCK_TICK_S) * MS_PER_S));
  }
}

// Starts the watching thread, with the timer off. Returns false if the system refuses.
EXPORT bool cpu_timer_start(void) {
  deadline_changed = CreateEventW(NULL, FALSE, FALSE, NULL);
  return deadline_changed && CreateThread(NULL, 0, watch, NULL, 0, NULL);
}

// Allows `seconds` more, or turns the timer off if that is 0. Returns what was left before, or 0 if it was off.
EXPORT double cpu_timer_set(double seconds) {
  double used_s = used_cpu_s();
  double left_s = deadline_s - used_s;
  deadline_s = seconds > 0 ? used_s + seconds : INFINITY;
  SetEvent(deadline_changed);
  return isinf(left_s) ? 0 : fmax(left_s, FILETIME_TICK_S);
}
