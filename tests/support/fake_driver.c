// Stands in for libcuda.so.1, libnvidia-ml.so.1 and WSL2's libdxcore.so, as far as listing and opening cards goes. A
// card's LUID has zero bytes in it, as real ones do. The structs are declared as in d3dkmthk.h.
//
// CUDA shows two cards, against their order on the bus. NVML knows a third, which comes before them.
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

static int get_count(int* count) {
  *count = 2;
  return SUCCESS;
}

static int get_device(int* device, int ordinal) {
  *device = ordinal;
  return SUCCESS;
}

static int get_total_memory(uint64_t* total_bytes, int device) {
  *total_bytes = (device == 0 ? 24ull : 12ull) << 30;
  return SUCCESS;
}

static int get_uuid(char* uuid, int device) {
  memset(uuid, 0, 16);
  uuid[1] = 0xa0 + device;
  return SUCCESS;
}

static int get_bus_id(char* bus_id, int length, int device) {
  strcpy(bus_id, device == 0 ? "0000:02:00.0" : "0000:01:00.0");
  return SUCCESS;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, intptr_t* handle) {
  *handle = atoi(bus_id + strlen("0000:"));
  return SUCCESS;
}

int nvmlDeviceGetIndex(intptr_t handle, unsigned* index) {
  *index = handle;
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
  if (!strcmp(name, "cuDeviceGetCount")) *function = get_count;
  if (!strcmp(name, "cuDeviceGet")) *function = get_device;
  if (!strcmp(name, "cuDeviceTotalMem")) *function = get_total_memory;
  if (!strcmp(name, "cuDeviceGetUuid")) *function = get_uuid;
  if (!strcmp(name, "cuDeviceGetPCIBusId")) *function = get_bus_id;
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
