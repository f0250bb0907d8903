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

constexpr int SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, FLOAT32 = 7, SUM = 0;

struct UniqueId {
  char folder[128];
};

struct Communicator {
  std::string folder;
  int count, rank, round = 0;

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

const char* ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "invalid argument"; }

// In the working directory, which is the test's own.
int ncclGetUniqueId(UniqueId* id) { return mkdtemp(strcpy(id->folder, "nccl-XXXXXX")) ? SUCCESS : INVALID_USAGE; }

int ncclCommInitRank(Communicator** communicator, int count, UniqueId id, int rank) {
  *communicator = new Communicator{id.folder, count, rank};
  float device = current_device();
  std::vector<float> devices = (*communicator)->exchange(&device, 1);
  return std::set<float>(devices.begin(), devices.end()).size() == devices.size() ? SUCCESS : INVALID_USAGE;
}

int ncclReduceScatter(const float* from, float* to, size_t len, int type, int op, Communicator* communicator, void*) {
  if (type != FLOAT32 || op != SUM || !communicator->takes(to, from, len)) return INVALID_ARGUMENT;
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
