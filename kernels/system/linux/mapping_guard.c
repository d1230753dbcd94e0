// Keeps the process alive when a mapped model file is cut short or its drive fails.
//
// Linux answers a read of such a page with SIGBUS, in whichever thread made it, and that ends the process without a
// word. For the mappings that are registered here, the handler puts zeros in the mapping's place and notes the fault.
// The read then goes on, and the engine, which looks at the note before it trusts a result, stops with a message.
// Any other SIGBUS goes to the handler that the host program had.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "../mappings.h"

#define EXPORT __attribute__((visibility("default")))

static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;  // The handler only reads, and takes no lock.
static struct sigaction hosts_action;
static bool is_installed;

// Returns whether the address lay in a registered mapping, which now reads as zeros.
static bool absorb_fault(uintptr_t address) {
  Mapping* mapping = mapping_at(address);
  if (!mapping) return false;
  *mapping->faulted = 1;
  void* start = (void*)mapping->start;
  return mmap(start, mapping->size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t* info, void* context) {
  (void)context;
  bool is_fault = info->si_code > 0;  // A signal that a process has sent has no address.
  if (is_fault && absorb_fault((uintptr_t)info->si_addr)) return;
  sigaction(number, &hosts_action, NULL);
  is_installed = false;
  if (!is_fault) raise(number);  // A fault happens again by itself, when its instruction is repeated.
}

// Registers a mapping, whose faults then set `*faulted`. Returns false if there is no room for it.
EXPORT bool mapping_guard_add(uintptr_t start, size_t size, atomic_int* faulted) {
  pthread_mutex_lock(&registering);
  if (!is_installed) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    is_installed = sigaction(SIGBUS, &action, &hosts_action) == 0;
  }
  bool has_room = add_mapping(start, size, faulted);
  pthread_mutex_unlock(&registering);
  return has_room;
}

// Forgets the mapping that begins at `start`. Call it before unmapping.
EXPORT void mapping_guard_remove(uintptr_t start) {
  pthread_mutex_lock(&registering);
  remove_mapping(start);
  pthread_mutex_unlock(&registering);
}
