// Takes the place of the kernels' hardware.cuh, and adds what NVRTC has built in. The layouts are the PTX manual's.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <tuple>
#include <vector>

#include "emulator.h"

static const Thread* running;
#define threadIdx (running->index)
#define blockIdx (running->block_index)
#define blockDim (running->block)
#define gridDim (running->grid)
#define __shared__ static
#define INLINE inline
#define RARE

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using std::max;
using std::min;

template <class To, class From> To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline unsigned bf16_pair(float low, float high) {
  auto round = [](float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

struct Copy {
  uint4* to;
  const uint4* from;
  int group;
};

static struct ThreadState {
  bool has_awaited;
  int exchanges, closed_groups;
  std::vector<Copy> copies;
} states[1024];

inline int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }
inline ThreadState& state() { return states[thread_number()]; }
inline void await_inputs() { state().has_awaited = true; }
inline void* shared_memory() { return running->shared; }

inline void wait_with(void (*barrier)()) {
  const Thread* self = running;
  barrier();
  running = self;
}

inline void __syncthreads() { wait_with(running->await_block); }
inline void __syncwarp() { wait_with(running->await_warp); }

// Every lane's `value`. Two boards take turns, so that a lane may post again while others still read.
template <class T> const T* exchange(T value) {
  static T boards[2][32];
  T* board = boards[state().exchanges++ % 2];
  board[thread_number() % 32] = value;
  __syncwarp();
  return board;
}

template <class T> T of_lane(T value, int lane) { return exchange(value)[lane]; }
template <class T> T of_partner(T value, int bits) { return of_lane(value, thread_number() % 32 ^ bits); }

inline unsigned lanes_where(bool holds) {
  const bool* all = exchange(holds);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= unsigned(all[lane]) << lane;
  return mask;
}

inline int take_ticket(int* count) { return (*count)++; }
inline void raise_flag(int* flag) { *flag = 1; }

// Blocks run one after another. A GPU may do the same, so a wait for one that has not begun would never end there.
inline void await_flag(const int* flag) {
  if (*flag != 1) fputs("emulator: a block waits for a flag that no earlier block has raised\n", stderr), abort();
}

// A copy spoils its place at once and arrives as late as it may, so that a missing wait or barrier shows.
inline void start_copy(void* to, const void* from, bool is_present) {
  static const uint4 zeros = {};
  *(uint4*)to = {~0u, ~0u, ~0u, ~0u};
  state().copies.push_back({(uint4*)to, is_present ? (const uint4*)from : &zeros, state().closed_groups});
}

inline void close_copy_group() { state().closed_groups++; }

template <int LEFT> void await_copies() {
  auto& copies = state().copies;
  auto due = copies.begin();
  for (; due != copies.end() && due->group < state().closed_groups - LEFT; due++) *due->to = *due->from;
  copies.erase(copies.begin(), due);
}

struct alignas(16) MatrixRow {
  unsigned short at[8];
};

// Lane 4r + c gets row r's columns 2c and 2c + 1 of each matrix, or of its transpose.
inline void load_matrices(unsigned (&m)[4], const void* row, bool transposed = false) {
  const MatrixRow* rows = exchange(*(const MatrixRow*)row);
  int r = thread_number() % 32 / 4, c = thread_number() % 4 * 2;
  for (int i = 0; i < 4; i++) {
    auto at = [&](int col) -> unsigned { return transposed ? rows[8 * i + col].at[r] : rows[8 * i + r].at[col]; };
    m[i] = at(c) | at(c + 1) << 16;
  }
}

inline void load_matrices_transposed(unsigned (&m)[4], const void* row) { load_matrices(m, row, true); }

inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  const Fragments* lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b_low, b_high}});
  for (int i = 0; i < 4; i++) {
    int row = thread_number() % 32 / 4 + i / 2 * 8, col = thread_number() % 4 * 2 + i % 2;
    for (int pair = 0; pair < 8; pair++) {
      unsigned left = lanes[row % 8 * 4 + pair % 4].a[row / 8 + pair / 4 * 2];
      unsigned right = lanes[col * 4 + pair % 4].b[pair / 4];
      c[i] += __uint_as_float(left << 16) * __uint_as_float(right << 16) +
              __uint_as_float(left & 0xffff0000) * __uint_as_float(right & 0xffff0000);
    }
  }
}

template <class... P> std::function<void(const Thread&)> bound(void (*kernel)(P...), void** parameters) {
  std::tuple<P...> copies{*(P*)*parameters++...};
  return [=](const Thread& thread) {
    running = &thread;
    state().has_awaited = false, state().exchanges = 0, state().copies.clear();
    std::apply(kernel, copies);
    if (!state().has_awaited) abort();
  };
}

#define KERNEL(name, most_threads, ...)                                       \
  static void name(__VA_ARGS__);                                              \
  __attribute__((visibility("default"))) Kernel kernel_##name{most_threads, [](void** p) { return bound(name, p); }}; \
  static void name(__VA_ARGS__)
