// What the emulator's libraries and the kernels that it compiles know of each other.
#pragma once
#include <cstddef>
#include <cstdlib>
#include <functional>

struct Dim {
  unsigned x, y, z;
};

// A thread of the block that is running. Only one runs at a time.
struct Thread {
  Dim index, block_index, block, grid;
  void* shared;
  void (*await_warp)();
  void (*await_block)();
};

struct Kernel {
  int most_threads;
  // Copies the parameters, and gives what each thread runs.
  std::function<void(const Thread&)> (*bind)(void** parameters);
  size_t most_shared_bytes = 48 << 10;
};

void run_grid(Dim grid, Dim block, size_t shared_bytes, const std::function<void(const Thread&)>& body);

// Runs `work` now, or keeps it if the stream is recording. Gives the driver's status.
int enqueue(void* stream, std::function<void()> work);
// A stalled stream stays busy, as it does while a kernel of NCCL's waits for a rank that is gone.
void set_stalled(void* stream, bool is_stalled);
// On the device whose context is current.
bool is_allocated(const void* at, size_t bytes);
int current_device();

inline long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}
