// A recurrent state in registers, and the loop that takes it through a run of rows.
// A line is a column of the state or a row of it, padded with zeros to LINE values. A block has a strip of STRIP lines.
#pragma once
#include "common.cuh"

constexpr int SCAN_THREADS = STRIP / 16 * 32;
static_assert(LINE == 128 && STRIP == 64 && STAGED_ROWS * STRIP == SCAN_THREADS * PACK, "the layouts below");

// The 16 values of a vector that a lane meets. Four neighbouring lanes have the same.
struct Piece {
  float at[16];

  INLINE static int index(int i) { return i / 4 * 32 + lane() / 4 * 4 + i % 4; }

  INLINE Piece(const float* vector) {
    UNROLLED(i, 4) {
      float4 four = *(const float4*)(vector + index(4 * i));
      at[4 * i] = four.x, at[4 * i + 1] = four.y, at[4 * i + 2] = four.z, at[4 * i + 3] = four.w;
    }
  }
};

// A state in global memory: `len` floats for each line, and the lines padded to a multiple of 16. A warp keeps its own
// in the order of its registers.
struct Stored {
  float* at;
  int len = LINE;
  // Whether its lines are whole, and begin at multiples of 16 bytes.
  bool is_wide = true;
};

// A warp's 16 lines. A lane has a piece of four: `at[j]` is of the line `own() ^ 4j`. In that order, the lanes join
// their sums by shuffles alone, and each ends with the sum of its own line.
struct Lines {
  float at[4][16] = {};
  // The state is `at` times this, so that decaying it takes one product.
  float scale = 1;
  // The warp's first line, and how many lines the state has.
  int first, count;

  INLINE Lines(int count, int strip) : first(strip * STRIP + 16 * warp()), count(count) {}

  // Within the strip.
  INLINE static int own() { return 16 * warp() + lane() % 16; }
  INLINE bool is_idle() const { return first >= count; }

  INLINE void settle() {
    UNROLLED(j, 4) UNROLLED(i, 16) at[j][i] *= scale;
    scale = 1;
  }

  INLINE void decay(float factor) {
    scale *= factor;
    if (scale < 1e-9f) settle();
  }

  // With this lane's own line.
  INLINE float dot(const Piece& vector) const {
    float sums[4] = {};
    UNROLLED(i, 16) UNROLLED(j, 4) sums[j] += at[j][i] * vector.at[i];
    UNROLLED(j, 2) sums[j] += of_partner(sums[j + 2], 8);
    sums[0] += of_partner(sums[1], 4);
    return (sums[0] + of_partner(sums[0], 16)) * scale;
  }

  // Each lane says how much of `vector` its own line gets.
  INLINE void add(const Piece& vector, float amount) {
    amount = __fdividef(amount, scale);
    UNROLLED(j, 4) {
      float share = j ? of_partner(amount, 4 * j) : amount;
      UNROLLED(i, 16) at[j][i] += share * vector.at[i];
    }
  }

  template <class Wide, class Single> INLINE void each_stored(Stored state, Wide wide, Single single) {
    if (is_idle()) return;
    float* own = state.at + first * state.len;
    if (state.is_wide) {
      UNROLLED(j, 4) UNROLLED(i, 4) wide(at[j] + 4 * i, ((float4*)own)[(4 * j + i) * 32 + lane()]);
    } else {
      UNROLLED(j, 4) UNROLLED(i, 16) {
        if (Piece::index(i) < state.len) single(at[j][i], own[(j * state.len + Piece::index(i)) * 4 + lane() % 4]);
      }
    }
  }

  template <class Take> INLINE void read(Stored state, Take take) {
    auto wide = [&](float* own, float4 four) {
      take(own[0], four.x), take(own[1], four.y), take(own[2], four.z), take(own[3], four.w);
    };
    each_stored(state, wide, take);
  }

  // Only before the first row.
  INLINE void start_from(Stored state) {
    read(state, [](float& own, float stored) { own = stored; });
  }

  INLINE void absorb(Stored state) {
    settle();
    read(state, [](float& own, float stored) { own += stored; });
  }

  // The sum of the products of the warp's values with those of another state.
  INLINE float overlap(Stored state) {
    float sum = 0;
    read(state, [&](float own, float stored) { sum += own * stored; });
    return over_lanes(sum, Sum()) * scale;
  }

  INLINE void save(Stored state) {
    settle();
    auto wide = [](float* own, float4& stored) { stored = {own[0], own[1], own[2], own[3]}; };
    each_stored(state, wide, [](float own, float& stored) { stored = own; });
  }
};

// The rows that a block is about to scan. Eight threads prepare each, and each of those has a pack of the strip.
struct Stage {
  float vectors[3][STAGED_ROWS][LINE];
  // A value for each line.
  float inputs[2][STAGED_ROWS][STRIP], outputs[2][STAGED_ROWS][STRIP];
  float decay[STAGED_ROWS], beta[STAGED_ROWS], match[STAGED_ROWS];

  INLINE static int row() { return threadIdx.x / 8; }
  INLINE static int col() { return threadIdx.x % 8 * PACK; }

  INLINE void set_input(int i, const Pack& pack) { store(inputs[i][row()] + col(), PACK, pack); }
  INLINE Pack output(int i, int count) const { return load(outputs[i][row()] + col(), count); }

  // Lanes 16 apart have the same line, so each stores one of its results.
  INLINE void set_outputs(int row, float first, float second) {
    outputs[lane() / 16][row][Lines::own()] = lane() < 16 ? first : second;
  }
};

static_assert(sizeof(Stage) == STAGE_BYTES, "the launch code counts on this");

INLINE Stage& stage() { return *(Stage*)shared_memory(); }

// Up to LINE values of a row, among the eight threads that prepare it.
struct Vector {
  Pack strips[2];

  template <class T> INLINE Vector(const T* from, int len) {
    UNROLLED(s, 2) strips[s] = load(from + s * STRIP + Stage::col(), len - s * STRIP - Stage::col());
  }

  INLINE Pack in_strip(int strip) const {
    Pack pack;
    UNROLLED(i, PACK) pack[i] = strip ? strips[1][i] : strips[0][i];
    return pack;
  }

  INLINE float dot(const Vector& other) const {
    float sum = 0;
    UNROLLED(s, 2) UNROLLED(i, PACK) sum += strips[s][i] * other.strips[s][i];
    return over_lanes<8>(sum, Sum());
  }

  INLINE void multiply(float factor) { UNROLLED(s, 2) UNROLLED(i, PACK) strips[s][i] *= factor; }

  INLINE void stage_as(int i) const {
    UNROLLED(s, 2) store(stage().vectors[i][Stage::row()] + s * STRIP + Stage::col(), PACK, strips[s]);
  }
};

// Visits the rows from `start` to `end`, or from the last back. `prepare(row)` stages a row, and gives what to call
// once `step(staged row)` has been through all that are staged. Spare threads prepare the last row again, and their
// call gets `false`.
template <bool BACKWARDS, class Prepare, class Step>
INLINE void scan(const Lines& lines, int start, int end, Prepare prepare, Step step) {
  for (int done = 0; done < end - start; done += STAGED_ROWS) {
    int count = min(STAGED_ROWS, end - start - done), taken = done + min(Stage::row(), count - 1);
    auto finish = prepare(BACKWARDS ? end - 1 - taken : start + taken);
    __syncthreads();
    if (!lines.is_idle()) {
#pragma unroll 1
      for (int row = 0; row < count; row++) step(row);
    }
    __syncthreads();
    finish(Stage::row() < count);
  }
}
