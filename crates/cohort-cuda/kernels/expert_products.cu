// The three products of a mixture of experts. A block computes TILE_ROWS x TILE_COLS values of one expert's result,
// while its factors pass through shared memory DEPTH terms at a time. The rows of expert `e` begin at `starts[e]`.
#include "tiles.cuh"

constexpr int WARPS_DOWN = TILE_ROWS > 64 ? 2 : 1, WARPS_ACROSS = PRODUCT_THREADS / 32 / WARPS_DOWN;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLS = TILE_COLS / WARPS_ACROSS;

// DEPTH terms of the SIZE rows or columns that a factor gives to a block. They lie as in global memory: the terms of
// a sum run along a row, or down a column if `IS_TURNED`.
template <int SIZE, bool IS_TURNED> struct Slab {
  static constexpr int ROWS = IS_TURNED ? DEPTH : SIZE, COLS = IS_TURNED ? SIZE : DEPTH;
  static constexpr int LEN = ROWS * (COLS + CHUNK);
  TileOf<COLS> tile;

  INLINE static int size(Patch factor) { return IS_TURNED ? factor.width : factor.count; }
  INLINE static int depth(Patch factor) { return IS_TURNED ? factor.count : factor.width; }

  INLINE void fetch(Patch factor, int term) const {
    tile.template fetch<ROWS, PRODUCT_THREADS>(factor, IS_TURNED ? term : 0, IS_TURNED ? 0 : term);
  }

  INLINE const Real* at(int i, int term) const { return IS_TURNED ? tile.row(term) + i : tile.row(i) + term; }

  // Four matrices of 8 x 8. Each eight lanes say where one begins.
  INLINE void load(unsigned (&matrices)[4], int i, int term) const {
    if (IS_TURNED) load_matrices_transposed(matrices, at(i, term + lane() % 8));
    else load_matrices(matrices, at(i + lane() % 8, term));
  }
};

template <class Left, class Right>
INLINE void add_products(Sums<WARP_COLS> (&sums)[WARP_ROWS / 16], Left left, int row, Right right, int col) {
#if BF16
  int low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
  UNROLLED(k, DEPTH / 16) {
    unsigned lefts[WARP_ROWS / 16][4], rights[WARP_COLS / 16][4];
    UNROLLED(m, WARP_ROWS / 16) left.load(lefts[m], row + 16 * m + low, 16 * k + high);
    UNROLLED(n, WARP_COLS / 16) right.load(rights[n], col + 16 * n + high, 16 * k + low);
    UNROLLED(m, WARP_ROWS / 16) UNROLLED(n, WARP_COLS / 16) {
      multiply_add(sums[m].at[2 * n], lefts[m], rights[n][0], rights[n][1]);
      multiply_add(sums[m].at[2 * n + 1], lefts[m], rights[n][2], rights[n][3]);
    }
  }
#else
#pragma unroll 1
  for (int k = 0; k < DEPTH; k++) {
    UNROLLED(m, WARP_ROWS / 16) EACH_SUM(half, slot, WARP_COLS) {
      sums[m](half, slot) += *left.at(row + 16 * m + row_of(half), k) * *right.at(col + sums[m].col(slot), k);
    }
  }
#endif
}

// Writes 16 rows of a warp's sums, or adds them. They pass through shared memory, so that a lane gets whole packs.
template <class T> INLINE void write_sums(Sums<WARP_COLS>& sums, bool adds, View<T> to) {
  constexpr int PITCH = WARP_COLS + 8, PACKS = WARP_COLS / PACK;
  float* staging = (float*)shared_memory() + warp() * 16 * PITCH;
  __syncwarp();
  EACH_SUM(half, slot, WARP_COLS) staging[row_of(half) * PITCH + sums.col(slot)] = sums(half, slot);
  __syncwarp();
#pragma unroll 1
  for (int i = lane(); i < min(16, to.rows) * PACKS; i += 32) {
    int row = i / PACKS, col = i % PACKS * PACK;
    Pack sum = load(staging + row * PITCH + col, PACK), start = adds ? load(to.row(row) + col, to.cols - col) : Pack{};
    UNROLLED(j, PACK) sum[j] += start[j];
    store(to.row(row) + col, to.cols - col, sum);
  }
}

// The factors begin at the block's first row and first column, and `out` at the corner of its tile.
template <bool LEFT_IS_TURNED, bool RIGHT_IS_TURNED, class T>
INLINE void multiply(Patch left, Patch right, bool adds, T* out, long long stride) {
  using Left = Slab<TILE_ROWS, LEFT_IS_TURNED>;
  using Right = Slab<TILE_COLS, RIGHT_IS_TURNED>;
  static_assert(STAGES * (Left::LEN + Right::LEN) * sizeof(Real) <= SHARED_BYTES, "the launch code counts on this");
  auto room = [](unsigned step) { return (Real*)shared_memory() + step % STAGES * (Left::LEN + Right::LEN); };
  int row = warp() / WARPS_ACROSS * WARP_ROWS, col = warp() % WARPS_ACROSS * WARP_COLS;
  int rows = Left::size(left) - row, cols = Right::size(right) - col, steps = ceil_div(Left::depth(left), DEPTH);
  bool is_idle = rows <= 0 || cols <= 0;

  Sums<WARP_COLS> sums[WARP_ROWS / 16];
  // The first turns only fetch. Each later one refills the stage that the turn before it has read.
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; step++) {
    int coming = step + STAGES - 1;
    await_copies<STAGES - 2>();
    __syncthreads();
    if (coming < steps) {
      Left{{room(coming)}}.fetch(left, coming * DEPTH);
      Right{{room(coming) + Left::LEN}}.fetch(right, coming * DEPTH);
    }
    close_copy_group();
    if (step >= 0 && !is_idle) add_products(sums, Left{{room(step)}}, row, Right{{room(step) + Left::LEN}}, col);
  }
  __syncthreads();
  if (is_idle) return;
  UNROLLED(m, WARP_ROWS / 16) {
    write_sums(sums[m], adds, View<T>{out + (row + 16 * m) * stride + col, stride, rows - 16 * m, cols});
  }
}

struct Groups {
  const int* starts;
  int experts;
};

// The rows of tile `blockIdx.y`, which may be none. Expert `e` has the tiles from `starts[e] / TILE_ROWS + e` on. That
// leaves each enough, and bounds their number whatever the routing is.
struct RowTile {
  int expert, first, count;

  INLINE RowTile(Groups groups) {
    int tile = blockIdx.y, begun = 0;
    for (int e = lane(); e < groups.experts; e += 32) begun += groups.starts[e] / TILE_ROWS + e <= tile;
    expert = over_lanes(begun, Sum()) - 1;
    first = groups.starts[expert] + (tile - groups.starts[expert] / TILE_ROWS - expert) * TILE_ROWS;
    count = groups.starts[expert + 1] - first;
  }
};

// `out = x · weightᵀ`, or `x · weight` if `IS_TURNED`.
template <bool IS_TURNED> INLINE void project(Activations x, Activations weight, Groups groups, int adds, Activations out) {
  await_inputs();
  RowTile tile(groups);
  if (tile.count <= 0) return;
  int height = weight.rows / groups.experts, col = blockIdx.x * TILE_COLS;
  Patch rows = {x.row(tile.first), x.stride, tile.count, x.cols};
  Patch matrix = {weight.row(tile.expert * height), weight.stride, height, weight.cols};
  Patch columns = IS_TURNED ? matrix.from(0, col) : matrix.from(col, 0);
  multiply<false, IS_TURNED>(rows, columns, adds, out.row(tile.first) + col, out.stride);
}

KERNEL(expert_outputs, PRODUCT_THREADS, Activations x, Activations weight, Groups groups, int adds, Activations out) {
  project<false>(x, weight, groups, adds, out);
}

KERNEL(expert_input_gradients, PRODUCT_THREADS, Activations d_out, Activations weight, Groups groups, int adds,
       Activations d_x) {
  project<true>(d_out, weight, groups, adds, d_x);
}

// `blockIdx.z` is the expert. One block sums over all of its rows, so the order never changes.
KERNEL(expert_weight_gradients, PRODUCT_THREADS, Activations x, Groups groups, Activations d_out, Floats d_weight) {
  await_inputs();
  int first = groups.starts[blockIdx.z], count = groups.starts[blockIdx.z + 1] - first;
  if (count == 0) return;
  int row = blockIdx.y * TILE_ROWS, col = blockIdx.x * TILE_COLS;
  Patch slopes = {d_out.row(first) + row, d_out.stride, count, d_out.cols - row};
  Patch inputs = {x.row(first) + col, x.stride, count, x.cols - col};
  multiply<true, true>(slopes, inputs, true, d_weight.row(blockIdx.z * d_out.cols + row) + col, d_weight.stride);
}
