// Numbers, views and reductions. The launch code defines BF16, and the constants that it shares with the kernels.
#pragma once
#include "hardware.cuh"

struct bf16 {
  unsigned short bits;
};

// The type of activations and of matrices.
#if BF16
using Real = bf16;
#else
using Real = float;
#endif

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE void set(float& to, float x) { to = x; }
INLINE void set(bf16& to, float x) { to.bits = bf16_pair(x, 0); }

constexpr float LOG2_E = 1.4426950408889634f;
// Below every score, and finite, so that the difference of two is never NaN.
constexpr float LOWEST = -1e30f;

INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

// As in cohort-ops.
enum Nonlinearity { IDENTITY, SIGMOID, SILU, GELU };

struct Activated {
  float value, slope;
};

INLINE Activated activate(Nonlinearity f, float x) {
  if (f == IDENTITY) return {x, 1};
  // (1 + tanh(u)) / 2 is the sigmoid of 2u, so GELU is SiLU with a cubic inside.
  float linear = f == GELU ? 1.5957691216057308f : 1, square = f == GELU ? 0.044715f * linear * x * x : 0;
  float open = sigmoid(x * (linear + square)), slope = open * (1 - open) * (linear + 3 * square);
  return f == SIGMOID ? Activated{open, slope} : Activated{x * open, open + x * slope};
}

template <class T> struct View {
  T* at;
  long long stride;
  int rows, cols;

  INLINE T* row(int i) const { return at + i * stride; }
};

using Activations = View<Real>;
using Floats = View<float>;

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE int warps() { return blockDim.x / 32; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE bool is_aligned(const void* at) { return (unsigned long long)at % 16 == 0; }

// What a thread moves at once: sixteen bytes of bf16.
struct Pack {
  float at[PACK];

  INLINE float& operator[](int i) { return at[i]; }
  INLINE float operator[](int i) const { return at[i]; }
};

static_assert(PACK == 8, "the wide loads and stores below");

// The first `count` values, or a whole pack. The rest are 0.
template <class T> INLINE Pack load(const T* from, int count) {
  Pack pack;
  bool is_whole = count >= PACK && is_aligned(from);
  if constexpr (sizeof(T) == 2) {
    // Unpacked outside the branch, so that the next load need not wait for this one.
    auto bits = [&](int i) { return i < count ? unsigned(from[i].bits) : 0; };
    auto pair = [&](int i) { return bits(i) | bits(i + 1) << 16; };
    uint4 wide = is_whole ? *(const uint4*)from : uint4{pair(0), pair(2), pair(4), pair(6)};
    unsigned pairs[] = {wide.x, wide.y, wide.z, wide.w};
    UNROLLED(i, PACK) pack[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  } else if (is_whole) {
    float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
    pack = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else {
    UNROLLED(i, PACK) pack[i] = i < count ? from[i] : 0;
  }
  return pack;
}

template <class T> INLINE void store(T* to, int count, const Pack& p) {
  if (count < PACK || !is_aligned(to)) {
    UNROLLED(i, PACK) if (i < count) set(to[i], p[i]);
  } else if constexpr (sizeof(T) == 2) {
    *(uint4*)to = {bf16_pair(p[0], p[1]), bf16_pair(p[2], p[3]), bf16_pair(p[4], p[5]), bf16_pair(p[6], p[7])};
  } else {
    ((float4*)to)[0] = {p[0], p[1], p[2], p[3]};
    ((float4*)to)[1] = {p[4], p[5], p[6], p[7]};
  }
}

// The pack that falls to this thread, in a launch with a thread for each pack of `rows` x `runs` x `width` values.
struct Place {
  int row, run, col, count;
  bool is_inside;

  INLINE Place(int rows, int width, int runs = 1) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x, packs = ceil_div(width, PACK);
    col = index % packs * PACK;
    run = index / packs % runs;
    row = index / packs / runs;
    count = width - col;
    is_inside = row < rows;
  }

  template <class T> INLINE Pack get(View<T> x, int shift = 0) const { return load(x.row(row) + col + shift, count); }

  template <class T> INLINE void put(View<T> x, const Pack& pack, int shift = 0) const {
    store(x.row(row) + col + shift, count, pack);
  }
};

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T> INLINE T operator()(T a, T b) const { return max(a, b); }
};

// Over each run of `LANES` lanes. All of them get the result, and sums never change their order.
template <int LANES = 32, class T, class Join> INLINE T over_lanes(T value, Join join) {
#pragma unroll
  for (int bits = 1; bits < LANES; bits *= 2) value = join(value, of_partner(value, bits));
  return value;
}

// Over the threads of a block that has one row of them, or over each row of a block that is one warp wide.
template <class T, class Join> INLINE T over_block(T value, Join join, T nothing = 0) {
  __shared__ T of_warps[32];
  value = over_lanes(value, join);
  if (warps() == 1) return value;
  __syncthreads();
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  return over_lanes(lane() < warps() ? of_warps[lane()] : nothing, join);
}

// Over the earlier threads of a block that has one row of them.
template <class T> INLINE T sum_before(T value) {
  __shared__ T of_warps[32];
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    T earlier = of_lane(sum, max(lane() - distance, 0));
    if (lane() >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane() == 31) of_warps[warp()] = sum;
  __syncthreads();
  return sum - value + over_lanes(lane() < warp() ? of_warps[lane()] : 0, Sum());
}

// The first of some ordered records whose `end` lies beyond `row`, or `count`.
template <class Record> INLINE int covering(const Record* records, int count, int row) {
  int low = 0;
  while (low < count) {
    int middle = (low + count) / 2;
    if (records[middle].end > row) count = middle;
    else low = middle + 1;
  }
  return low;
}
