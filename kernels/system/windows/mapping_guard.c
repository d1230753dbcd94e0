// Keeps the process alive when the drive of a mapped model file fails or is unplugged.
//
// Windows answers a read of such a page with an exception, in whichever thread made it, and that ends the process. For
// the views that are registered here, the handler puts zeros in the view's place and notes the fault. The read then
// goes on, and the engine, which looks at the note before it trusts a result, stops with a message. Any other exception
// goes on to the host program's handlers.
#include <windows.h>

#include "../mappings.h"

#define EXPORT __declspec(dllexport)

// The entries of a page fault's ExceptionInformation.
enum { FAULT_KIND = 0, FAULT_ADDRESS = 1 };

static SRWLOCK lock = SRWLOCK_INIT;  // Threads that fault while a view is being replaced wait for this.
static void* handler;

// Replaces the view by reserved addresses, unless that has been done, and makes one of their pages readable. Committing
// them all could fail, as a view may be larger than RAM. So a read of each further page comes here too.
static bool show_zeros(Mapping* mapping, void* address) {
  void* start = (void*)mapping->start;
  *mapping->faulted = 1;
  bool was_a_view = UnmapViewOfFile(start);
  if (was_a_view && !VirtualAlloc(start, mapping->size, MEM_RESERVE, PAGE_READONLY)) return false;
  return VirtualAlloc(address, 1, MEM_COMMIT, PAGE_READONLY);
}

static LONG WINAPI on_exception(EXCEPTION_POINTERS* exception) {
  const EXCEPTION_RECORD* record = exception->ExceptionRecord;
  DWORD code = record->ExceptionCode;
  bool is_page_fault = code == EXCEPTION_IN_PAGE_ERROR || code == EXCEPTION_ACCESS_VIOLATION;
  if (!is_page_fault || record->ExceptionInformation[FAULT_KIND] != EXCEPTION_READ_FAULT)
    return EXCEPTION_CONTINUE_SEARCH;

  uintptr_t address = record->ExceptionInformation[FAULT_ADDRESS];
  AcquireSRWLockExclusive(&lock);
  Mapping* mapping = mapping_at(address);
  bool is_absorbed = mapping && show_zeros(mapping, (void*)address);
  ReleaseSRWLockExclusive(&lock);
  return is_absorbed ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

// Registers a view, whose faults then set `*faulted`. Returns false if there is no room for it.
EXPORT bool mapping_guard_add(uintptr_t start, size_t size, atomic_int* faulted) {
  AcquireSRWLockExclusive(&lock);
  if (!handler) handler = AddVectoredExceptionHandler(/*First=*/TRUE, on_exception);
  bool has_room = add_mapping(start, size, faulted);
  ReleaseSRWLockExclusive(&lock);
  return has_room;
}

// Forgets the view that begins at `start`. Call it before unmapping.
EXPORT void mapping_guard_remove(uintptr_t start) {
  AcquireSRWLockExclusive(&lock);
  remove_mapping(start);
  ReleaseSRWLockExclusive(&lock);
}
