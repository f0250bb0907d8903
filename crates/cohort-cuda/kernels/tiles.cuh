// What products on the tensor cores are made of: tiles in shared memory, and a warp's sums.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 16 / sizeof(Real);

// `count` rows of `width` values in global memory.
struct Patch {
  Real* at;
  long long stride;
  int count, width;

  INLINE Patch from(int row, int col) const { return {at + row * stride + col, stride, count - row, width - col}; }
  INLINE bool has_whole_chunks() const { return width % CHUNK == 0 && stride % CHUNK == 0 && is_aligned(at); }
};

// Rows are a chunk longer than WIDTH, so that a column lies in different banks.
template <int WIDTH> struct TileOf {
  Real* at = (Real*)shared_memory();

  INLINE Real* row(int i) const { return at + i * (WIDTH + CHUNK); }
  INLINE TileOf from(int i) const { return {row(i)}; }
  INLINE TileOf of_warp() const { return from(16 * warp()); }

  // Starts to fill `ROWS` rows from `patch`, where `left` is a multiple of CHUNK. What `patch` lacks becomes 0.
  template <int ROWS, int THREADS_AT_WORK> INLINE void fetch(Patch patch, int top = 0, int left = 0) const {
    constexpr int ACROSS = WIDTH / CHUNK < THREADS_AT_WORK ? WIDTH / CHUNK : THREADS_AT_WORK;
    constexpr int DOWN = THREADS_AT_WORK / ACROSS;
    static_assert(ROWS % DOWN == 0, "every thread has as many chunks");
    int thread = threadIdx.x % THREADS_AT_WORK, first = thread / ACROSS;
    UNROLLED(sweep, WIDTH / CHUNK / ACROSS) {
      int col = (sweep * ACROSS + thread % ACROSS) * CHUNK;
      TileOf to = {row(first) + col};
      Patch from = patch.from(first, col).from(top, left);
      if (!patch.has_whole_chunks()) {
        fetch_slowly(to, from, ROWS, DOWN);
        continue;
      }
      int count = from.width > 0 ? from.count : 0;
      UNROLLED(i, ROWS / DOWN) start_copy(to.row(i * DOWN), from.at + i * DOWN * from.stride, i * DOWN < count);
    }
  }

  RARE static void fetch_slowly(TileOf to, Patch from, int rows, int down) {
#pragma unroll 1
    for (int i = 0; i < rows; i += down) {
      UNROLLED(j, CHUNK) to.row(i)[j] = i < from.count && j < from.width ? from.at[i * from.stride + j] : Real{};
    }
  }
};

// A warp's [16, N] sums, spread over its lanes as the tensor cores have them: a lane has two rows, its "halves".
template <int N> struct Sums {
  float at[N / 8][4] = {};

  INLINE static int col(int slot) { return slot / 2 * 8 + lane() % 4 * 2 + slot % 2; }
  INLINE float& operator()(int half, int slot) { return at[slot / 2][2 * half + slot % 2]; }
};

// Over a lane's values in `Sums<N>`.
#define EACH_SUM(half, slot, N) UNROLLED(half, 2) UNROLLED(slot, (N) / 4)

INLINE int row_of(int half) { return lane() / 4 + 8 * half; }
