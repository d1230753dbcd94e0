// Stands in for both of ROCm's libraries, and runs the kernels on the emulator. It is built against HIP's own header,
// so each function of the runtime has its real signature. The stand-in for hiprtc passes a kernel's source on as its
// code.
//
// Nothing in a stream runs until somebody asks about it. The stand-in refuses what a real runtime would get wrong or
// refuse: RAM that is not coherent, a block with over 64 KiB, a kernel on another card's stream, a pointer into another
// card's VRAM, and a capture whose branch is not joined.
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// What the test sets, by way of ctypes.
struct StandInCard {
  char name[64];
  char target[32];
  int wave_size;
  int is_integrated;
  int gib;
  char luid[8];
};

struct Built {
  void (*entry)(const void*);
  size_t arguments_bytes;
};

struct StandIn {
  int version;
  int cards;
  StandInCard card[4];
  size_t lockable_bytes;
  int spoils_graphs;  // Then a graph that has run before leaves out a kernel.
  void (*build)(const char* source, const char* target, Built* built);
  void (*launch)(void (*entry)(const void*), const char* name, const void* arguments, unsigned x, unsigned y,
                 unsigned z, unsigned threads, unsigned shared_bytes, bool must_await_inputs);
  // These count what has happened.
  int live_handles;
  int graph_launches;
  size_t locked_bytes;
};

extern "C" {
StandIn stand_in;
}

using Work = std::function<void()>;

struct ihipGraph {
  std::vector<Work> work;
  int open_branches;
};

struct hipGraphExec {
  std::vector<Work> work;
  int launches;
};

struct ihipStream_t {
  int device;
  std::deque<Work> queue;
  size_t done;
  hipGraph_t capture;

  void advance_to(size_t count) {
    for (; done < count; done++) {
      Work work = std::move(queue.front());
      queue.pop_front();
      work();
    }
  }

  size_t queued() const { return done + queue.size(); }
  void add(Work work) { capture ? capture->work.push_back(work) : queue.push_back(work); }
};

struct ihipEvent_t {
  hipStream_t stream;
  size_t position;
  bool was_asked;
};

struct ihipModuleSymbol_t {
  int device;
  std::string target;
  std::string source;
  std::string name;
  Built built;
};

struct ihipModule_t {
  ihipModuleSymbol_t function;
};

namespace {
constexpr size_t BLOCK_SHARED_BYTES = 64 << 10;
constexpr size_t ALIGNMENT = 4096;
constexpr int POISON = 0xff;
constexpr int IN_RAM = -1;

struct Allocation {
  size_t bytes;
  int device;
};

std::recursive_mutex one_call_at_a_time;
thread_local int current_device;
std::map<const char*, Allocation> allocations;
#define ALONE std::lock_guard<std::recursive_mutex> guard(one_call_at_a_time)

template <class T>
hipError_t create(T** handle, T value) {
  ALONE;
  *handle = new T(std::move(value));
  stand_in.live_handles++;
  return hipSuccess;
}

template <class T>
hipError_t destroy(T* handle) {
  ALONE;
  delete handle;
  stand_in.live_handles--;
  return hipSuccess;
}

hipError_t allocate(void** pointer, size_t bytes, int device) {
  *pointer = memset(aligned_alloc(ALIGNMENT, bytes / ALIGNMENT * ALIGNMENT + ALIGNMENT), POISON, bytes);
  allocations[(char*)*pointer] = {bytes, device};
  stand_in.live_handles++;
  return hipSuccess;
}

hipError_t release(void* pointer, bool is_ram) {
  ALONE;
  auto found = allocations.find((char*)pointer);
  if (found == allocations.end() || (found->second.device == IN_RAM) != is_ram) return hipErrorInvalidValue;
  if (is_ram) stand_in.locked_bytes -= found->second.bytes;
  allocations.erase(found);
  free(pointer);
  stand_in.live_handles--;
  return hipSuccess;
}

const Allocation* allocation_at(const void* pointer) {
  auto after = allocations.upper_bound((const char*)pointer);
  if (after == allocations.begin()) return nullptr;
  auto& [start, allocation] = *std::prev(after);
  return pointer < start + allocation.bytes ? &allocation : nullptr;
}

bool can_reach(int device, const void* pointer) {
  const Allocation* allocation = allocation_at(pointer);
  return !allocation || allocation->device == IN_RAM || allocation->device == device;
}
}  // namespace

// ---- Cards ----

const char* hipGetErrorName(hipError_t error) {
  if (error == hipErrorNoDevice) return "hipErrorNoDevice";
  return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorInvalidValue";
}

hipError_t hipRuntimeGetVersion(int* version) {
  *version = stand_in.version;
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = stand_in.cards;
  return stand_in.cards ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  const StandInCard& card = stand_in.card[device];
  *properties = {};
  strcpy(properties->name, card.name);
  strcpy(properties->gcnArchName, card.target);
  memset(properties->uuid.bytes, '0' + device, sizeof properties->uuid.bytes);
  memcpy(properties->luid, card.luid, sizeof card.luid);
  properties->totalGlobalMem = (size_t)card.gib << 30;
  properties->sharedMemPerBlock = BLOCK_SHARED_BYTES;
  properties->warpSize = card.wave_size;
  properties->multiProcessorCount = 1;
  properties->integrated = card.is_integrated;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  current_device = device;
  return device < stand_in.cards ? hipSuccess : hipErrorInvalidDevice;
}

// ---- Memory ----

hipError_t hipMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  ALONE;
  *total_bytes = (size_t)stand_in.card[current_device].gib << 30;
  *free_bytes = *total_bytes;
  for (auto& [_, allocation] : allocations) *free_bytes -= allocation.device == current_device ? allocation.bytes : 0;
  return hipSuccess;
}

hipError_t hipMalloc(void** pointer, size_t bytes) {
  ALONE;
  size_t free_bytes, total_bytes;
  (void)hipMemGetInfo(&free_bytes, &total_bytes);
  return bytes > free_bytes ? hipErrorOutOfMemory : allocate(pointer, bytes, current_device);
}

hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned flags) {
  ALONE;
  if (flags != (hipHostMallocCoherent | hipHostMallocMapped | hipHostMallocPortable)) return hipErrorInvalidValue;
  if (stand_in.locked_bytes + bytes > stand_in.lockable_bytes) return hipErrorOutOfMemory;
  stand_in.locked_bytes += bytes;
  return allocate(pointer, bytes, IN_RAM);
}

hipError_t hipFree(void* pointer) { return release(pointer, /*is_ram=*/false); }
hipError_t hipHostFree(void* pointer) { return release(pointer, /*is_ram=*/true); }

hipError_t hipHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return hipSuccess;
}

hipError_t hipMemcpy(void* target, const void* source, size_t bytes, hipMemcpyKind kind) {
  ALONE;
  memcpy(target, source, bytes);
  return kind == hipMemcpyDefault ? hipSuccess : hipErrorInvalidValue;
}

// A copy with RAM that the runtime does not know is done before the call returns.
hipError_t hipMemcpyAsync(void* target, const void* source, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  ALONE;
  if (kind != hipMemcpyDefault || !can_reach(stream->device, target) || !can_reach(stream->device, source)) {
    return hipErrorInvalidValue;
  }
  stream->add([=] { memcpy(target, source, bytes); });
  return allocation_at(target) && allocation_at(source) ? hipSuccess : hipStreamSynchronize(stream);
}

// ---- Streams and events. The first question about any work finds it not ready. ----

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return flags == hipStreamNonBlocking ? create(stream, {.device = current_device}) : hipErrorInvalidValue;
}

hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream); }

hipError_t hipStreamSynchronize(hipStream_t stream) {
  ALONE;
  stream->advance_to(stream->queued());
  return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) {
  ALONE;
  bool was_idle = stream->queue.empty();
  stream->advance_to(stream->queued());
  return was_idle ? hipSuccess : hipErrorNotReady;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return create(event, {}); }
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  ALONE;
  *event = {.stream = stream, .position = stream->queued()};
  return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
  ALONE;
  if (!std::exchange(event->was_asked, true)) return hipErrorNotReady;
  event->stream->advance_to(event->position);
  return hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  ALONE;
  hipStream_t awaited = event->stream;
  if (!awaited->capture) {
    stream->add([awaited, position = event->position] { awaited->advance_to(position); });
  } else if (!stream->capture) {
    stream->capture = awaited->capture;
    stream->capture->open_branches++;
  } else {
    awaited->capture = nullptr;
    stream->capture->open_branches--;
  }
  return hipSuccess;
}

// ---- Kernels and graphs. A graph's branches run one after the other. ----

hipError_t hipModuleLoadData(hipModule_t* module, const void* code) {
  const char* source = strchr((const char*)code, '\n');
  std::string target((const char*)code, source);
  if (target != stand_in.card[current_device].target) return hipErrorNoBinaryForGpu;
  return create(module, {{.device = current_device, .target = target, .source = source + 1}});
}

hipError_t hipModuleUnload(hipModule_t module) { return destroy(module); }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = &module->function;
  module->function.name = name;
  std::string entry = "ENTRY(" + module->function.name.substr(strlen("strata_")) + ",";
  return module->function.source.find(entry) == std::string::npos ? hipErrorNotFound : hipSuccess;
}

// A kernel is built when it is first launched, since most tests need no prefill kernel.
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned block_y, unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  ALONE;
  bool is_block_valid = block_y * block_z == 1 && shared_bytes <= BLOCK_SHARED_BYTES;
  bool is_own_card = function->device == stream->device && stream->device == current_device;
  if (!is_block_valid || !is_own_card || x * y * z == 0 || extra) return hipErrorInvalidValue;
  if (!function->built.entry) stand_in.build(function->source.c_str(), function->target.c_str(), &function->built);
  if (!function->built.entry) return hipErrorInvalidImage;

  std::vector<void*> arguments(function->built.arguments_bytes / sizeof(void*) + 1);
  memcpy(arguments.data(), parameters[0], function->built.arguments_bytes);
  for (void* word : arguments) {
    if (!can_reach(stream->device, word)) return hipErrorInvalidValue;
  }
  stream->add([=] {
    stand_in.launch(function->built.entry, function->name.c_str(), arguments.data(), x, y, z, threads, shared_bytes,
                    /*must_await_inputs=*/false);
  });
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) { return create(&stream->capture, {}); }

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  return (*graph)->open_branches == 0 ? hipSuccess : hipErrorStreamCaptureUnjoined;
}

hipError_t hipGraphInstantiate(hipGraphExec_t* instance, hipGraph_t graph, hipGraphNode_t*, char*, size_t) {
  return create(instance, {.work = graph->work});
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  ALONE;
  stand_in.graph_launches++;
  bool is_spoilt = stand_in.spoils_graphs && instance->launches++ > 0;
  for (size_t i = 0; i < instance->work.size(); i++) {
    if (!is_spoilt || i != instance->work.size() / 2) stream->add(instance->work[i]);
  }
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t instance) { return destroy(instance); }

// ---- hiprtc. A program is its code: the target on a line of its own, and then the source. ----

extern "C" {
int hiprtcCreateProgram(std::string** program, const char* source, const char*, int, const char**, const char**) {
  *program = new std::string(source);
  return 0;
}

int hiprtcCompileProgram(std::string* program, int count, const char** options) {
  *program = std::string(strchr(options[count - 1], '=') + 1) + "\n" + *program;
  return 0;
}

int hiprtcGetCodeSize(std::string* program, size_t* bytes) {
  *bytes = program->size();
  return 0;
}

int hiprtcGetCode(std::string* program, char* code) {
  program->copy(code, program->size());
  return 0;
}

int hiprtcDestroyProgram(std::string** program) {
  delete *program;
  return 0;
}
}
