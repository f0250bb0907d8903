// cuBLASLt's entry points, by its documented contract: D = alpha op(A) op(B) + beta C, all column-major.
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator.h"

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15;
constexpr int R_32F = 0, R_16BF = 14, COMPUTE_32F = 68;

struct Layout {
  int type;
  uint64_t rows, cols;
  int64_t leading;

  size_t element_bytes() const { return type == R_16BF ? 2 : 4; }
  bool fits(const void* at) const { return is_allocated(at, ((cols - 1) * leading + rows) * element_bytes()); }

  float get(const void* at, size_t row, size_t col) const {
    uint32_t bits = type == R_16BF ? ((uint16_t*)at)[col * leading + row] << 16 : ((uint32_t*)at)[col * leading + row];
    float value;
    return memcpy(&value, &bits, 4), value;
  }

  void set(void* at, size_t row, size_t col, float value) const {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if (type == R_32F) ((uint32_t*)at)[col * leading + row] = bits;
    else ((uint16_t*)at)[col * leading + row] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  // Its columns one after another, or its rows.
  std::vector<float> lines(const void* at, bool by_row) const {
    std::vector<float> values(rows * cols);
    for (size_t col = 0; col < cols; col++) {
      for (size_t row = 0; row < rows; row++) values[by_row ? row * cols + col : col * rows + row] = get(at, row, col);
    }
    return values;
  }
};

struct Operation {
  int32_t transposes[2] = {};
};

// The alignments that A, B, C and D were promised. An algorithm remembers them.
struct Preference {
  uint32_t alignments[4] = {256, 256, 256, 256};
};

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
int cublasLtCreate(void** handle) { return *handle = handle, SUCCESS; }
int cublasLtDestroy(void*) { return SUCCESS; }

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t cols, int64_t leading) {
  if ((type != R_32F && type != R_16BF) || leading < int64_t(rows)) return INVALID_VALUE;
  return *layout = new Layout{type, rows, cols, leading}, SUCCESS;
}

int cublasLtMatmulDescCreate(Operation** operation, int compute, int scale) {
  return compute == COMPUTE_32F && scale == R_32F ? *operation = new Operation, SUCCESS : NOT_SUPPORTED;
}

int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
  constexpr int TRANSA = 3, TRANSB = 4;
  if ((attribute != TRANSA && attribute != TRANSB) || bytes != 4) return INVALID_VALUE;
  return memcpy(&operation->transposes[attribute - TRANSA], value, bytes), SUCCESS;
}

int cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
  constexpr int MAX_WORKSPACE_BYTES = 1, MIN_ALIGNMENT_A = 5, MIN_ALIGNMENT_D = 8;
  if (bytes != (attribute == MAX_WORKSPACE_BYTES ? 8 : 4)) return INVALID_VALUE;
  if (attribute >= MIN_ALIGNMENT_A && attribute <= MIN_ALIGNMENT_D) {
    memcpy(&preference->alignments[attribute - MIN_ALIGNMENT_A], value, bytes);
  }
  return SUCCESS;
}

int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, SUCCESS; }

int cublasLtMatmulAlgoGetHeuristic(void*, Operation*, Layout* a, Layout* b, Layout* c, Layout* d, Preference* preference,
                                   int, Heuristic* found, int* count) {
  *found = {};
  memcpy(found->algorithm, preference, sizeof *preference);
  return *count = a->type == b->type && c->type == d->type && (a->type == R_16BF || d->type == R_32F), SUCCESS;
}

int cublasLtMatmul(void*, Operation* operation, const float* alpha, const void* A, Layout* a, const void* B, Layout* b,
                   const float* beta, const void* C, Layout* c, void* D, Layout* d, const Preference* algorithm,
                   void* workspace, size_t workspace_bytes, void* stream) {
  auto [turn_a, turn_b] = operation->transposes;
  size_t m = turn_a ? a->cols : a->rows, k = turn_a ? a->rows : a->cols, n = turn_b ? b->rows : b->cols;
  bool is_valid = k == (turn_b ? b->cols : b->rows) && c->rows == m && d->rows == m && c->cols == n && d->cols == n;
  is_valid &= a->fits(A) && b->fits(B) && c->fits(C) && d->fits(D) && (C != D || c->leading == d->leading);
  is_valid &= size_t(workspace) % 256 == 0 && is_allocated(workspace, workspace_bytes);
  const void* operands[] = {A, B, C, D};
  for (int i = 0; i < 4; i++) is_valid &= size_t(operands[i]) % algorithm->alignments[i] == 0;
  if (!is_valid) return INVALID_VALUE;

  bool a_by_row = !turn_a || getenv("EMULATED_IGNORE_TRANSPOSE"), b_by_row = turn_b;
  auto work = [=, a = *a, b = *b, c = *c, d = *d, alpha = *alpha, beta = *beta] {
    std::vector<float> left = a.lines(A, a_by_row), right = b.lines(B, b_by_row);
    for (size_t col = 0; col < n; col++) {
      for (size_t row = 0; row < m; row++) {
        float sum = 0;
        for (size_t i = 0; i < k; i++) sum += left[row * k + i] * right[col * k + i];
        d.set(D, row, col, alpha * sum + (beta ? beta * c.get(C, row, col) : 0));
      }
    }
  };
  return enqueue(stream, work) ? EXECUTION_FAILED : SUCCESS;
}
}
