// One block waits for a counter, so that a test can see when that spin gives up.
#include "signals.cuh"

struct Waiter {
  const u32* counter;
  Mailbox* mailbox;
};

KERNEL void waiter(const Waiter& a) {
  if (threadIdx.x == 0) {
    note_window_begun(a.mailbox);
  }
  await_count(a.counter, 1, a.mailbox);
}
