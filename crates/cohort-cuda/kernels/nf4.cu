// Weights in 4 bits, as cohort-ops defines them. A thread takes one word of codes.
#include "common.cuh"

static_assert(PACK == WORD_CODES, "a pack of weights has one word of codes");
constexpr int BLOCK_THREADS = BLOCK / WORD_CODES;

struct Levels {
  float at[16];
};

// A matrix of `cols` columns: all its codes in order, and all its scales.
struct Quantized {
  unsigned* codes;
  float* scales;
  int rows_per_expert, cols;

  INLINE long long word_of(long long row, int col) const { return (row * cols + col) / WORD_CODES; }
};

KERNEL(quantize, THREADS, Floats from, Levels levels, int first_row, Quantized to) {
  await_inputs();
  Place place(from.rows, from.cols);
  Pack weights = place.is_inside ? place.get(from) : Pack{};
  // As bits, NaN is larger than every number.
  unsigned largest = 0;
  UNROLLED(i, PACK) largest = max(largest, __float_as_uint(weights[i]) & 0x7fffffffu);
  float scale = __uint_as_float(over_lanes<BLOCK_THREADS>(largest, Max())), inverse = 1 / scale;
  if (!place.is_inside) return;
  unsigned codes = 0;
  UNROLLED(i, PACK) UNROLLED(level, 15) {
    codes += unsigned(weights[i] * inverse > 0.5f * (levels.at[level] + levels.at[level + 1])) << 4 * i;
  }
  long long word = to.word_of(first_row + place.row, place.col);
  to.codes[word] = codes;
  if (word % BLOCK_THREADS == 0) to.scales[word / BLOCK_THREADS] = scale;
}

// The same rectangle of each expert's matrix, one below the other. With `starts`, experts without rows are left out.
// A thread takes its word in each of BAND rows, since one word on its way is too little to keep the memory busy.
KERNEL(expand, THREADS, Quantized from, Levels levels, int first_row, int rows, int first_col, const unsigned* starts,
       Activations to) {
  await_inputs();
  __shared__ float level_of[16];
  UNROLLED(level, 16) if (threadIdx.x == level) level_of[level] = levels.at[level];
  __syncthreads();
  int expert = blockIdx.y;
  Place band(ceil_div(rows, BAND), to.cols);
  if (!band.is_inside || (starts && starts[expert] == starts[expert + 1])) return;
  unsigned codes[BAND];
  float scales[BAND];
  UNROLLED(i, BAND) {
    long long row = (long long)expert * from.rows_per_expert + first_row + min(band.row * BAND + i, rows - 1);
    long long word = from.word_of(row, first_col + band.col);
    codes[i] = from.codes[word];
    scales[i] = from.scales[word / BLOCK_THREADS];
  }
  UNROLLED(i, BAND) if (int row = band.row * BAND + i; row < rows) {
    Pack weights;
    UNROLLED(j, PACK) weights[j] = level_of[codes[i] >> 4 * j & 15] * scales[i];
    store(to.row(expert * rows + row) + band.col, band.count, weights);
  }
}
