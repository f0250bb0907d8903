// NCCL's entry points, by its documented contract. Ranks are threads or processes, and meet in a folder.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

constexpr int SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, FLOAT32 = 7, SUM = 0;

bool is_fault(const char* kind) { return !strcmp(getenv("EMULATED_NCCL_FAULT") ?: "", kind); }

void wait_for_ever() {
  for (;;) pause();
}

struct UniqueId {
  char folder[128];
};

struct Communicator {
  std::string folder;
  int count, rank, round = 0, sums = 0;
  // Once the network has failed.
  void* stalled_stream = nullptr;

  std::string file(int of) const { return folder + "/" + std::to_string(round) + "-" + std::to_string(of); }

  // Every rank's values, one after another.
  std::vector<float> exchange(const float* own, size_t len) {
    round++;
    std::ofstream(file(rank) + "~").write((const char*)own, len * sizeof *own);
    std::filesystem::rename(file(rank) + "~", file(rank));
    std::vector<float> all(len * count);
    for (int other = 0; other < count; other++) {
      while (!std::filesystem::exists(file(other))) usleep(1000);
      if (std::filesystem::file_size(file(other)) != len * sizeof *own) abort();
      std::ifstream(file(other)).read((char*)&all[other * len], len * sizeof *own);
    }
    return all;
  }

  // A shard lies apart from the array, or at this rank's place in it.
  bool takes(const float* shard, const float* array, size_t len) const {
    bool is_apart = shard + len <= array || array + len * count <= shard;
    return (is_apart || shard == array + rank * len) && is_allocated(shard, 4 * len) && is_allocated(array, 4 * len * count);
  }
};

}  // namespace

extern "C" {

const char* ncclGetErrorString(int status) {
  if (status == REMOTE_ERROR) return "remote process exited or there was a network error";
  return status == INVALID_USAGE ? "invalid usage" : "invalid argument";
}

int ncclGetVersion(int* version) { return *version = 22809, SUCCESS; }

// Only one rank notices. The others just wait.
int ncclCommGetAsyncError(Communicator* communicator, int* status) {
  bool notices = communicator->stalled_stream && is_fault("error") && communicator->rank == communicator->count - 1;
  return *status = notices ? REMOTE_ERROR : SUCCESS, SUCCESS;
}

// The real one is known to hang too.
int ncclCommAbort(Communicator* communicator) {
  fputs("emulator: NCCL is aborted\n", stderr);
  if (is_fault("stall")) wait_for_ever();
  if (communicator->stalled_stream) set_stalled(communicator->stalled_stream, false);
  return SUCCESS;
}

// In the working directory, which is the test's own.
int ncclGetUniqueId(UniqueId* id) { return mkdtemp(strcpy(id->folder, "nccl-XXXXXX")) ? SUCCESS : INVALID_USAGE; }

int ncclCommInitRank(Communicator** communicator, int count, UniqueId id, int rank) {
  if (is_fault("join")) wait_for_ever();
  *communicator = new Communicator{id.folder, count, rank};
  float device = current_device();
  std::vector<float> devices = (*communicator)->exchange(&device, 1);
  return std::set<float>(devices.begin(), devices.end()).size() == devices.size() ? SUCCESS : INVALID_USAGE;
}

int ncclReduceScatter(const float* from, float* to, size_t len, int type, int op, Communicator* communicator, void* stream) {
  if (type != FLOAT32 || op != SUM || !communicator->takes(to, from, len)) return INVALID_ARGUMENT;
  if (++communicator->sums == 2 && getenv("EMULATED_NCCL_FAULT")) {
    if (is_fault("call")) wait_for_ever();
    return set_stalled(communicator->stalled_stream = stream, true), SUCCESS;
  }
  int count = communicator->count;
  std::vector<float> all = communicator->exchange(from, len * count);
  for (size_t i = 0; i < len; i++) {
    to[i] = 0;
    for (int other = 0; other < count; other++) to[i] += all[(other * count + communicator->rank) * len + i];
  }
  return SUCCESS;
}

int ncclAllGather(const float* from, float* to, size_t len, int type, Communicator* communicator, void*) {
  if (type != FLOAT32 || !communicator->takes(from, to, len)) return INVALID_ARGUMENT;
  std::vector<float> all = communicator->exchange(from, len);
  return memcpy(to, all.data(), all.size() * sizeof *to), SUCCESS;
}
}
