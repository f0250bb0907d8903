// What attention is made of: tiles of heads, two products of them, and a running softmax.
// A warp owns 16 rows. Patch are padded with zeros to HEAD values, and other rows pass by a step at a time.
#pragma once
#include "sequences.cuh"
#include "tiles.cuh"

constexpr int TILE_THREADS = TILE / 16 * 32;
// The window of a layer that has none.
constexpr int ENDLESS = 0x7fffffff;

struct Qkv {
  Activations q, k, v;
  int head_dim, group;
  float scale;
  int window;
};

using Tile = TileOf<HEAD>;

INLINE Patch heads_of(Activations x, int first_row, int head, int head_dim) {
  return {x.row(first_row) + head * head_dim, x.stride, x.rows - first_row, head_dim};
}

// Each of 16 rows of `a` with each of N rows of `b`.
template <int N> INLINE Sums<N> dots(Tile a, Tile b) {
  Sums<N> sums;
#if BF16
  UNROLLED(k, HEAD / 16) {
    unsigned left[4], right[4];
    load_matrices(left, a.row(lane() % 16) + 16 * k + lane() / 16 * 8);
    UNROLLED(n, N / 16) {
      load_matrices(right, b.row(16 * n + lane() / 16 * 8 + lane() % 8) + 16 * k + lane() / 8 % 2 * 8);
      multiply_add(sums.at[2 * n], left, right[0], right[1]);
      multiply_add(sums.at[2 * n + 1], left, right[2], right[3]);
    }
  }
#else
  for (int k = 0; k < HEAD; k++) {
    EACH_SUM(half, slot, N) sums(half, slot) += a.row(row_of(half))[k] * b.row(sums.col(slot))[k];
  }
#endif
  return sums;
}

// Adds N rows of `b` by their weights.
template <int N> INLINE void add_weighted(Sums<HEAD>& sums, Sums<N> weights, Tile b) {
#if BF16
  UNROLLED(k, N / 16) {
    unsigned left[4], right[4];
    UNROLLED(i, 4) left[i] = bf16_pair(weights(i % 2, 4 * k + i / 2 * 2), weights(i % 2, 4 * k + i / 2 * 2 + 1));
    UNROLLED(n, HEAD / 16) {
      load_matrices_transposed(right, b.row(16 * k + lane() % 16) + 16 * n + lane() / 16 * 8);
      multiply_add(sums.at[2 * n], left, right[0], right[1]);
      multiply_add(sums.at[2 * n + 1], left, right[2], right[3]);
    }
  }
#else
  for (int owner = 0; owner < 4; owner++) {
    EACH_SUM(half, from, N) {
      float weight = of_lane(weights(half, from), lane() / 4 * 4 + owner);
      const Real* row = b.row(from / 2 * 8 + owner * 2 + from % 2);
      UNROLLED(slot, HEAD / 4) sums(half, slot) += weight * row[sums.col(slot)];
    }
  }
#endif
}

// Writes a warp's sums, each half times its factor. They pass through the warp's own 16 rows of `staging`.
INLINE void write_heads(Sums<HEAD>& sums, float first_factor, float second_factor, Tile staging, Patch to) {
  __syncwarp();
  EACH_SUM(half, slot, HEAD) {
    set(staging.row(row_of(half))[sums.col(slot)], sums(half, slot) * (half ? second_factor : first_factor));
  }
  __syncwarp();
  for (int i = lane(); i < 16 * HEAD / PACK; i += 32) {
    int row = i / (HEAD / PACK), col = i % (HEAD / PACK) * PACK;
    if (row < to.count) store(to.at + row * to.stride + col, to.width - col, load(staging.row(row) + col, PACK));
  }
}

// The softmax-weighted sum of the values seen so far. Scores are in powers of 2, and `total` is one lane's share.
struct Attention {
  Sums<HEAD> out;
  float peak[2] = {LOWEST, LOWEST}, total[2] = {};

  // Turns dots into weights, where `is_seen(half, slot)`. The caller adds the values by them to `out`.
  template <int N, class IsSeen> INLINE Sums<N> weigh(Sums<N> dots, float scale, IsSeen is_seen) {
    UNROLLED(half, 2) {
      float highest = peak[half];
      UNROLLED(slot, N / 4) {
        dots(half, slot) = is_seen(half, slot) ? dots(half, slot) * (scale * LOG2_E) : 2 * LOWEST;
        highest = fmaxf(highest, dots(half, slot));
      }
      highest = over_lanes<4>(highest, Max());
      float factor = fast_exp2(peak[half] - highest);
      peak[half] = highest;
      total[half] *= factor;
      UNROLLED(slot, HEAD / 4) out(half, slot) *= factor;
      UNROLLED(slot, N / 4) total[half] += dots(half, slot) = fast_exp2(dots(half, slot) - highest);
    }
    return dots;
  }

  INLINE void gather_totals() { UNROLLED(half, 2) total[half] = over_lanes<4>(total[half], Sum()); }

  // A row that saw nothing is 0.
  INLINE void finish(Tile staging, Patch to) {
    gather_totals();
    write_heads(out, 1 / fmaxf(total[0], 1e-9f), 1 / fmaxf(total[1], 1e-9f), staging, to);
  }
};

// Goes from `step` by `next` until that is negative. `use(step, a, b)` reads two tiles of ROWS rows that
// `fetch(step, a, b)` has filled, while the following two arrive. All four lie in `room`.
template <int ROWS, class Next, class Fetch, class Use>
INLINE void stream(Tile room, int step, Next next, Fetch fetch, Use use) {
  fetch(step, room, room.from(ROWS));
  close_copy_group();
  for (int turn = 0; step >= 0; turn ^= 1) {
    Tile arrived = room.from(turn * 2 * ROWS), spare = room.from((turn ^ 1) * 2 * ROWS);
    int following = next(step);
    await_copies<0>();
    __syncthreads();
    if (following >= 0) fetch(following, spare, spare.from(ROWS));
    close_copy_group();
    use(step, arrived, arrived.from(ROWS));
    step = following;
  }
}
