// Stands in for both libcuda.so.1 and WSL2's libdxcore.so, as far as opening a card goes. Its card's LUID has zero
// bytes in it, as real ones do. The structs are declared as in d3dkmthk.h.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 801, ADAPTER = 77, MAJOR = 75, MINOR = 76 };
static const char LUID[8] = {0, 0x35, 1};

static int succeed(void) { return SUCCESS; }

static int get_version(int* version) {
  *version = 13010;
  return SUCCESS;
}

static int get_attribute(int* value, int attribute) {
  *value = attribute == MAJOR ? 8 : attribute == MINOR ? 6 : 0;
  return SUCCESS;
}

static int get_name(char* name) {
  strcpy(name, "a fake card");
  return SUCCESS;
}

static int get_luid(char* luid) {
  if (!getenv("FAKE_WDDM")) return NOT_SUPPORTED;
  memcpy(luid, LUID, sizeof LUID);
  return SUCCESS;
}

static int get_memory(uint64_t* free_bytes, uint64_t* total_bytes) {
  *free_bytes = 11ull << 30;
  *total_bytes = 12ull << 30;
  return SUCCESS;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  *function = succeed;
  if (!strcmp(name, "cuGetProcAddress")) *function = cuGetProcAddress_v2;
  if (!strcmp(name, "cuDriverGetVersion")) *function = get_version;
  if (!strcmp(name, "cuDeviceGetAttribute")) *function = get_attribute;
  if (!strcmp(name, "cuDeviceGetName")) *function = get_name;
  if (!strcmp(name, "cuDeviceGetLuid")) *function = get_luid;
  if (!strcmp(name, "cuMemGetInfo")) *function = get_memory;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

typedef struct {
  struct {
    uint32_t low;
    int32_t high;
  } luid;
  uint32_t adapter;
} OpenAdapterFromLuid;

typedef struct {
  void* process;
  uint32_t adapter;
  enum { LOCAL, NON_LOCAL } segment_group;
  uint64_t budget, current_usage, current_reservation, available_for_reservation;
  uint32_t physical_adapter_index;
} QueryVideoMemoryInfo;

int D3DKMTOpenAdapterFromLuid(OpenAdapterFromLuid* opening) {
  opening->adapter = ADAPTER;
  return memcmp(&opening->luid, LUID, sizeof LUID);
}

int D3DKMTQueryVideoMemoryInfo(QueryVideoMemoryInfo* query) {
  query->budget = (query->segment_group == LOCAL ? 10ull : 32ull) << 30;
  query->current_usage = 1ull << 30;
  return query->adapter != ADAPTER || query->process;
}

int D3DKMTCloseAdapter(const uint32_t* adapter) { return *adapter != ADAPTER; }
