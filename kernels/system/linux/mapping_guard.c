// Keeps the process alive when a mapped model file is cut short or its drive fails.
//
// Linux answers a read of such a page with SIGBUS, in whichever thread made it, and that ends the process without a
// word. For the mappings that are registered here, the handler puts zeros in the mapping's place and notes the fault.
// The read then goes on, and the engine, which looks at the note before it trusts a result, stops with a message.
// Any other SIGBUS goes to the handler that the host program had.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#define EXPORT __attribute__((visibility("default")))

enum { MAX_MAPPINGS = 8192 };  // A model needs three for each layer, and a few for each file.

typedef struct {
  _Atomic uintptr_t start;  // 0 while the entry is free
  _Atomic size_t size;
  _Atomic(atomic_int*) faulted;  // the owner's flag
} Mapping;

static Mapping mappings[MAX_MAPPINGS];
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;  // The handler only reads, and takes no lock.
static struct sigaction hosts_action;
static bool is_installed;

// Returns whether the address lay in a registered mapping, which now reads as zeros.
static bool absorb_fault(uintptr_t address) {
  for (Mapping* mapping = mappings; mapping < mappings + MAX_MAPPINGS; mapping++) {
    uintptr_t start = mapping->start;
    size_t size = mapping->size;
    if (start && address - start < size) {
      *mapping->faulted = 1;
      return mmap((void*)start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    }
  }
  return false;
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
  Mapping* mapping = mappings;
  while (mapping < mappings + MAX_MAPPINGS && mapping->start) mapping++;
  bool has_room = mapping < mappings + MAX_MAPPINGS;
  if (has_room) {
    mapping->size = size;
    mapping->faulted = faulted;
    mapping->start = start;  // This comes last, since it shows the entry to the handler.
  }
  pthread_mutex_unlock(&registering);
  return has_room;
}

// Forgets the mapping that begins at `start`. Call it before unmapping.
EXPORT void mapping_guard_remove(uintptr_t start) {
  pthread_mutex_lock(&registering);
  for (Mapping* mapping = mappings; mapping < mappings + MAX_MAPPINGS; mapping++) {
    if (mapping->start == start) mapping->start = 0;
  }
  pthread_mutex_unlock(&registering);
}
