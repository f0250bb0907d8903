// The answers of CUDA 12.4, which knows no GPU after Hopper. The other entry points are the emulator's own.
#include <cstring>
#include <iterator>

constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90};

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 4, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), 0; }
int nvrtcGetSupportedArchs(int* all) { return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), 0; }
size_t cublasLtGetVersion() { return 120405; }
}
