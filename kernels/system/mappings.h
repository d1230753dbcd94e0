// The table of mapped files that each system's mapping_guard.c looks a failed read up in.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_MAPPINGS = 8192 };  // A model needs three for each layer, and a few for each file.

typedef struct {
  _Atomic uintptr_t start;  // 0 while the entry is free
  _Atomic size_t size;
  _Atomic(atomic_int*) faulted;  // the owner's flag
} Mapping;

static Mapping mappings[MAX_MAPPINGS];

// Returns the mapping that holds an address, or null. It needs no lock, so a signal handler can call it.
static Mapping* mapping_at(uintptr_t address) {
  for (Mapping* mapping = mappings; mapping < mappings + MAX_MAPPINGS; mapping++) {
    uintptr_t start = mapping->start;
    if (start && address - start < mapping->size) return mapping;
  }
  return NULL;
}

// Returns false if the table is full. Only one thread at a time may add or remove a mapping.
static bool add_mapping(uintptr_t start, size_t size, atomic_int* faulted) {
  Mapping* mapping = mappings;
  while (mapping < mappings + MAX_MAPPINGS && mapping->start) mapping++;
  if (mapping == mappings + MAX_MAPPINGS) return false;
  mapping->size = size;
  mapping->faulted = faulted;
  mapping->start = start;  // This comes last, since it shows the entry to mapping_at().
  return true;
}

static void remove_mapping(uintptr_t start) {
  Mapping* mapping = mapping_at(start);
  if (mapping) mapping->start = 0;
}
