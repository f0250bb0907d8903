// Writes a line for each kernel and transfer of a CUDA program: its start and end in nanoseconds, and its name.
// The driver loads it into any program that has it in CUDA_INJECTION64_PATH. kernel_times.py builds and uses it.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

static FILE* log_file;

static void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *size = 32 << 20;
  *buffer = static_cast<uint8_t*>(malloc(*size));
  *most_records = 0;
}

template <class Record> static void write_transfer(const CUpti_Activity* record, const char* name) {
  auto transfer = reinterpret_cast<const Record*>(record);
  fprintf(log_file, "%lu %lu %s\n", transfer->start, transfer->end, name);
}

static void take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS;) {
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) write_transfer<CUpti_ActivityMemcpy5>(record, "(transfer)");
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) write_transfer<CUpti_ActivityMemset4>(record, "(clear)");
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    auto kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    fprintf(log_file, "%lu %lu %s\n", kernel->start, kernel->end, kernel->name);
  }
  fflush(log_file);
  free(buffer);
}

extern "C" int InitializeInjection() {
  log_file = fopen(getenv("KERNEL_LOG"), "a");
  if (!log_file) return 0;
  cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
    cuptiActivityEnable(kind);
  }
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
