// The driver's entry points. The device's memory is the host's, and work is done as soon as it is queued.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  CAPTURE_UNSUPPORTED = 900,
};

using Graph = std::vector<std::function<void()>>;

struct Stream {
  Graph* recording = nullptr;
  std::atomic<bool> is_stalled = false;
};

struct LaunchConfig {
  Dim grid, block;
  unsigned shared_bytes;
  Stream* stream;
};

constexpr size_t PAGE = 4096;
// The least that a GPU with bf16 tensor cores offers a block.
constexpr int SHARED_BYTES = 99 << 10;

std::recursive_mutex device;
// A device's context is its allocations.
using Allocations = std::map<char*, size_t>;
Allocations of_devices[8];
thread_local Allocations* context;
long updates;
// The context in which the failure came.
Allocations* failed;

void log(const char* event, size_t bytes = 0) {
  static FILE* file = getenv("EMULATED_LOG") ? fopen(getenv("EMULATED_LOG"), "w") : nullptr;
  if (file) fprintf(file, "%s %zu\n", event, bytes), fflush(file);
}

size_t total_bytes() { return setting("EMULATED_MEGABYTES", 4000) * 1'000'000; }

size_t free_bytes() {
  std::lock_guard guard(device);
  size_t free = total_bytes();
  for (auto [_, bytes] : *context) free -= bytes;
  return free;
}

size_t round_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

int transfer(const char* event, void* to, const void* from, const void* on_device, size_t bytes, Stream* stream) {
  if (stream->recording) return CAPTURE_UNSUPPORTED;
  if (!is_allocated(on_device, bytes)) return INVALID_VALUE;
  log(event, bytes);
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

}  // namespace

bool is_allocated(const void* at, size_t bytes) {
  std::lock_guard guard(device);
  auto after = context->upper_bound((char*)at);
  return after != context->begin() && (char*)at + bytes <= std::prev(after)->first + std::prev(after)->second;
}

void set_stalled(void* stream, bool is_stalled) { ((Stream*)stream)->is_stalled = is_stalled; }

int current_device() { return context - of_devices; }

int enqueue(void* stream, std::function<void()> work) {
  std::lock_guard guard(device);
  if (!context) return INVALID_CONTEXT;
  if (context == failed) return ILLEGAL_ADDRESS;
  if (Graph* graph = ((Stream*)stream)->recording) graph->push_back(work);
  else work();
  return SUCCESS;
}

extern "C" {

int cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? NO_DEVICE : SUCCESS;
}

int cuGetErrorString(int, const char** text) { return *text = "emulated", SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = setting("EMULATED_DRIVER", 13000), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = setting("EMULATED_GPUS", 1), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, device, 16), SUCCESS; }

// Under another name, a broken GPU does not count as checked.
int cuDeviceGetName(char* name, int room, int) {
  return snprintf(name, room, getenv("EMULATED_IGNORE_TRANSPOSE") ? "Broken GPU" : "Emulated GPU"), SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  int capability = setting("EMULATED_CAPABILITY", 90);
  // Multiprocessors, the memory's clock and bus, the capability, and shared memory.
  std::map<int, int> values{{16, 1}, {36, 1'000'000}, {37, 64}, {75, capability / 10}, {76, capability % 10}, {97, SHARED_BYTES}};
  return values.count(attribute) ? *value = values[attribute], SUCCESS : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Allocations** primary, int device) { return *primary = of_devices + device, SUCCESS; }
int cuCtxSetCurrent(Allocations* chosen) { return context = chosen, SUCCESS; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return context ? *free = free_bytes(), *total = total_bytes(), SUCCESS : INVALID_CONTEXT;
}

// A buffer begins as NaN, and ends just before a page that cannot be touched.
int cuMemAlloc_v2(char** at, size_t bytes) {
  std::lock_guard guard(device);
  if (!context) return INVALID_CONTEXT;
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > free_bytes()) return OUT_OF_MEMORY;
  size_t mapped = round_up(bytes, PAGE);
  char* start = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + mapped, PAGE, PROT_NONE);
  *at = start + mapped - round_up(bytes, 256);
  memset(*at, 0xff, std::min<size_t>(round_up(bytes, 256), 1 << 20));
  (*context)[*at] = bytes;
  return log("allocate", bytes), SUCCESS;
}

int cuMemFree_v2(char* at) {
  std::lock_guard guard(device);
  munmap(at - size_t(at) % PAGE, round_up(context->at(at), PAGE) + PAGE);
  return context->erase(at), SUCCESS;
}

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, context ? SUCCESS : INVALID_CONTEXT; }
int cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }

int cuStreamSynchronize(Stream* stream) {
  if (stream->is_stalled) fputs("emulator: this wait for a stream would never end\n", stderr), abort();
  return stream->recording ? CAPTURE_UNSUPPORTED : enqueue(stream, [] {});
}

int cuStreamQuery(Stream* stream) { return stream->is_stalled ? NOT_READY : cuStreamSynchronize(stream); }

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return transfer("upload", to, from, to, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return transfer("download", to, from, from, bytes, stream);
}

int cuMemsetD2D8Async(char* at, size_t pitch, unsigned char value, size_t width, size_t height, Stream* stream) {
  if (width > pitch || !is_allocated(at, (height - 1) * pitch + width)) return INVALID_VALUE;
  return enqueue(stream, [=] {
    for (size_t row = 0; row < height; row++) memset(at + row * pitch, value, width);
  });
}

int cuMemsetD8Async(char* at, unsigned char value, size_t bytes, Stream* stream) {
  return cuMemsetD2D8Async(at, bytes, value, bytes, 1, stream);
}

// An image is its length, and then a shared library. The file stays open, so that no two have one path.
int cuModuleLoadData(void** module, const char* image) {
  size_t bytes;
  memcpy(&bytes, image, sizeof bytes);
  static std::map<std::string, void*> loaded;
  std::lock_guard guard(device);
  void*& library = loaded[std::string(image + sizeof bytes, bytes)];
  if (!library) {
    int file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, image + sizeof bytes, bytes) != ssize_t(bytes)) return INVALID_IMAGE;
    library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  }
  return *module = library, library ? SUCCESS : INVALID_IMAGE;
}

int cuModuleUnload(void*) { return SUCCESS; }

static Kernel* gradient_norm;

int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  *kernel = (Kernel*)dlsym(module, (std::string("kernel_") + name).c_str());
  if (!strcmp(name, "sum_of_squares")) gradient_norm = *kernel;
  return *kernel ? SUCCESS : NOT_FOUND;
}

int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value > SHARED_BYTES) return INVALID_VALUE;
  return kernel->most_shared_bytes = value, SUCCESS;
}

int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** parameters, void**) {
  auto [grid, block, shared_bytes, stream] = *config;
  long threads = block.x * block.y * block.z;
  bool fits = threads > 0 && threads <= kernel->most_threads && shared_bytes <= kernel->most_shared_bytes;
  if (!fits || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return INVALID_VALUE;
  std::lock_guard guard(device);
  if (kernel == gradient_norm) log("update"), failed = ++updates == setting("EMULATED_FAILURE", 0) ? context : failed;
  return enqueue(stream, [c = *config, body = kernel->bind(parameters)] { run_grid(c.grid, c.block, c.shared_bytes, body); });
}

int cuStreamBeginCapture_v2(Stream* stream, int) {
  return stream->recording ? INVALID_VALUE : (stream->recording = new Graph, log("record"), SUCCESS);
}

int cuStreamEndCapture(Stream* stream, Graph** graph) {
  return *graph = stream->recording, stream->recording = nullptr, *graph ? SUCCESS : INVALID_VALUE;
}

int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long long) { return *copy = new Graph(*graph), SUCCESS; }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

int cuGraphLaunch(Graph* graph, Stream* stream) {
  log("replay");
  return enqueue(stream, [=] {
    for (auto& work : *graph) work();
  });
}
}
