// Attention over a token tree, and its backward pass. A block takes one query head and TILE rows.
// Row `j` is seen by the rows `j..ends[j]`, as far as their windows reach. Steps that no row of a block sees are never
// fetched.
#include "attention.cuh"

static_assert(TILE <= 64 && TILE % STEP == 0 && TILE % BACKWARD_STEP == 0, "a block's rows are whole steps");

// Every warp looks at all rows of the block that begins at `first`, two to a lane.
INLINE int row_in_lane(int first, int i) { return first + (32 * i + lane()) % TILE; }

// Hides the scores of queries and keys that lie too far apart for the window. Without one, no position is read.
template <int N, class Distance> INLINE Sums<N> windowed(Sums<N> scores, Qkv qkv, Distance distance) {
  if (qkv.window == ENDLESS) return scores;
  float minus_infinity = __uint_as_float(0xff800000);
  EACH_SUM(half, slot, N) if (distance(half, slot) >= qkv.window) scores(half, slot) = minus_infinity;
  return scores;
}

// Calls `use(scores, is_seen, keys, values)` for the steps of ROWS keys that this warp's rows see, the last first.
// Above the block's first row, those are the steps that hold one of that row's ancestors, and that a window reaches.
template <int ROWS, class Use> INLINE void each_step_seen(Qkv qkv, Tree tree, Tile queries, Tile room, Use use) {
  int first = blockIdx.y * TILE, own = first + 16 * warp(), kv_head = blockIdx.x / qkv.group;
  // The ancestors in `branch` end with `last`.
  Branch branch = tree.branches[tree.branch_of(first)];
  int last = first;
  auto before = [&](int key) {
    if (key > first) return key - ROWS;
    for (;;) {
      while (branch.start >= key) {
        if (branch.fork == 0) return -1;
        last = branch.fork - 1;
        branch = tree.branches[branch.parent];
      }
      int ancestor = min(last, key - 1);
      key = ancestor / ROWS * ROWS;
      if (qkv.window == ENDLESS) return key;
      // A block can hold the end of one branch and the start of the next, whose windows lie far apart.
      bool reaches = false, sees = false;
      UNROLLED(i, 2) {
        int distance = tree.position_of(row_in_lane(first, i)) - tree.positions[ancestor];
        reaches |= distance < qkv.window;
        sees |= distance < qkv.window && distance > -ROWS;
      }
      if (lanes_where(sees)) return key;
      if (!lanes_where(reaches)) return -1;
    }
  };
  auto fetch = [&](int key, Tile keys, Tile values) {
    keys.fetch<ROWS, TILE_THREADS>(heads_of(qkv.k, key, kv_head, qkv.head_dim));
    values.fetch<ROWS, TILE_THREADS>(heads_of(qkv.v, key, kv_head, qkv.head_dim));
  };
  int last_step = (min(first + TILE, tree.rows) - 1) / ROWS * ROWS;
  stream<ROWS>(room, last_step, before, fetch, [&](int key, Tile keys, Tile values) {
    if (key >= own + 16) return;
    int ends[ROWS / 4];
    UNROLLED(slot, ROWS / 4) ends[slot] = tree.end_of(key + Sums<ROWS>::col(slot));
    Sums<ROWS> scores = windowed(dots<ROWS>(queries.of_warp(), keys), qkv, [&](int half, int slot) {
      return tree.position_of(own + row_of(half)) - tree.position_of(key + Sums<ROWS>::col(slot));
    });
    auto is_seen = [&](int half, int slot) {
      return key + Sums<ROWS>::col(slot) <= own + row_of(half) && own + row_of(half) < ends[slot];
    };
    use(scores, is_seen, keys, values);
  });
}

// Shared memory: TILE + 4 STEP rows.
KERNEL(tree_attention, TILE_THREADS, Qkv qkv, Tree tree, Activations out, Floats log_sums) {
  await_inputs();
  int head = blockIdx.x, first = blockIdx.y * TILE, own = first + 16 * warp();
  Tile queries;
  queries.fetch<TILE, TILE_THREADS>(heads_of(qkv.q, first, head, qkv.head_dim));
  Attention attention;
  each_step_seen<STEP>(qkv, tree, queries, queries.from(TILE), [&](auto scores, auto is_seen, Tile keys, Tile values) {
    add_weighted(attention.out, attention.weigh(scores, qkv.scale, is_seen), values);
  });
  attention.finish(queries.of_warp(), heads_of(out, own, head, qkv.head_dim));
  UNROLLED(half, 2) if (own + row_of(half) < tree.rows && lane() % 4 == 0) {
    log_sums.row(own + row_of(half))[head] = attention.peak[half] / LOG2_E + logf(attention.total[half]);
  }
}

// What the backward pass knows of one query: its log-sum in powers of 2, and the mean slope of its weights.
struct alignas(8) Query {
  float log_sum, mean_slope;

  INLINE float weight(float dot, float scale) const { return fast_exp2(dot * (scale * LOG2_E) - log_sum); }
};

// The gradient by the queries. Leaves `known`, `[heads, rows]`. Shared memory: 2 TILE + 4 BACKWARD_STEP rows.
KERNEL(query_gradients, TILE_THREADS, Qkv qkv, Tree tree, Activations out, Floats log_sums, Activations d_out,
       Activations d_q, Query* known) {
  await_inputs();
  int head = blockIdx.x, first = blockIdx.y * TILE, own = first + 16 * warp(), width = qkv.head_dim;
  Tile queries, slopes = queries.from(TILE);
  queries.fetch<TILE, TILE_THREADS>(heads_of(qkv.q, first, head, width));
  slopes.fetch<TILE, TILE_THREADS>(heads_of(d_out, first, head, width));

  Query query[2];
  UNROLLED(half, 2) {
    int row = min(own + row_of(half), tree.rows - 1);
    float mean = 0;
    UNROLLED(part, HEAD / PACK / 4) {
      int col = (4 * part + lane() % 4) * PACK;
      Pack value = load(out.row(row) + head * width + col, width - col);
      Pack slope = load(d_out.row(row) + head * width + col, width - col);
      UNROLLED(i, PACK) mean += value[i] * slope[i];
    }
    query[half] = {log_sums.row(row)[head] * LOG2_E, over_lanes<4>(mean, Sum())};
    if (own + row_of(half) < tree.rows && lane() % 4 == 0) known[head * tree.rows + row] = query[half];
  }

  Sums<HEAD> sums;
  Tile room = slopes.from(TILE);
  each_step_seen<BACKWARD_STEP>(qkv, tree, queries, room, [&](auto scores, auto is_seen, Tile keys, Tile values) {
    Sums<BACKWARD_STEP> d = dots<BACKWARD_STEP>(slopes.of_warp(), values);
    EACH_SUM(half, slot, BACKWARD_STEP) {
      float weight = is_seen(half, slot) ? query[half].weight(scores(half, slot), qkv.scale) : 0;
      d(half, slot) = weight * (d(half, slot) - query[half].mean_slope);
    }
    add_weighted(sums, d, keys);
  });
  write_heads(sums, qkv.scale, qkv.scale, queries.of_warp(), heads_of(d_q, own, head, width));
}

// What each query head adds to the gradients by the keys and values from row `start` on. A row of `shares` has
// those by the keys, then those by the values. Shared memory: 2 TILE + 4 BACKWARD_STEP rows.
// Where the registers cannot hold both sums, KEY_BLOCKS is 2, and `blockIdx.z` chooses one.
KERNEL(key_gradients, TILE_THREADS, Qkv qkv, Tree tree, Activations d_out, const Query* known, int start,
       Activations shares) {
  await_inputs();
  constexpr int ROWS = BACKWARD_STEP;
  int head = blockIdx.x, first = start + blockIdx.y * TILE, own = first + 16 * warp(), width = qkv.head_dim;
  bool has_keys = KEY_BLOCKS == 1 || blockIdx.z == 0, has_values = KEY_BLOCKS == 1 || blockIdx.z == 1;
  Tile keys, values = keys.from(TILE);
  keys.fetch<TILE, TILE_THREADS>(heads_of(qkv.k, first, head / qkv.group, width));
  if (has_keys) values.fetch<TILE, TILE_THREADS>(heads_of(qkv.v, first, head / qkv.group, width));
  int ends[2] = {tree.end_of(own + row_of(0)), tree.end_of(own + row_of(1))};
  int warp_end = over_lanes(max(ends[0], ends[1]), Max());
  int block_end = over_lanes(max(tree.end_of(row_in_lane(first, 0)), tree.end_of(row_in_lane(first, 1))), Max());

  auto sees_a_key = [&](int row) {
    bool sees = false;
    UNROLLED(i, 2) {
      int key = row_in_lane(first, i);
      sees |= row < tree.end_of(key) && tree.positions[row] - tree.position_of(key) < qkv.window;
    }
    return lanes_where(sees) != 0;
  };
  auto after = [&](int row) {
    row += ROWS;
    // What lies beyond a row's window lies beyond those of its descendants.
    while (qkv.window != ENDLESS && row < block_end && !sees_a_key(row)) row = tree.ends[row];
    return row < block_end ? row / ROWS * ROWS : -1;
  };
  auto fetch = [&](int row, Tile queries, Tile slopes) {
    queries.fetch<ROWS, TILE_THREADS>(heads_of(qkv.q, row, head, width));
    slopes.fetch<ROWS, TILE_THREADS>(heads_of(d_out, row, head, width));
  };
  Sums<HEAD> sums[2 / KEY_BLOCKS], &d_keys = sums[0], &d_values = sums[2 / KEY_BLOCKS - 1];
  stream<ROWS>(values.from(TILE), first, after, fetch, [&](int row, Tile queries, Tile slopes) {
    if (row + ROWS <= own || row >= warp_end) return;
    Query query[ROWS / 4];
    UNROLLED(slot, ROWS / 4) query[slot] = known[head * tree.rows + min(row + Sums<ROWS>::col(slot), tree.rows - 1)];
    Sums<ROWS> weights = windowed(dots<ROWS>(keys.of_warp(), queries), qkv, [&](int half, int slot) {
      return tree.position_of(row + Sums<ROWS>::col(slot)) - tree.position_of(own + row_of(half));
    });
    Sums<ROWS> d = has_keys ? dots<ROWS>(values.of_warp(), slopes) : Sums<ROWS>{};
    EACH_SUM(half, slot, ROWS) {
      int seer = row + Sums<ROWS>::col(slot);
      bool is_seen = own + row_of(half) <= seer && seer < ends[half];
      weights(half, slot) = is_seen ? query[slot].weight(weights(half, slot), qkv.scale) : 0;
      d(half, slot) = weights(half, slot) * (d(half, slot) - query[slot].mean_slope);
    }
    if (has_values) add_weighted(d_values, weights, slopes);
    if (has_keys) add_weighted(d_keys, d, queries);
  });
  if (has_keys) write_heads(d_keys, qkv.scale, qkv.scale, keys.of_warp(), heads_of(shares, own - start, head, width));
  if (has_values) write_heads(d_values, 1, 1, values.of_warp(), heads_of(shares, own - start, gridDim.x + head, width));
}

// Sums the shares of the query heads that read each key head.
KERNEL(add_shares, THREADS, Activations shares, int head_dim, Activations d_k, Activations d_v) {
  await_inputs();
  int kv_heads = d_k.cols / head_dim, group = shares.cols / d_k.cols / 2;
  Place place(shares.rows, head_dim, 2 * kv_heads);
  if (!place.is_inside) return;
  Pack sum = {};
  for (int member = 0; member < group; member++) {
    Pack share = place.get(shares, (place.run * group + member) * head_dim);
    UNROLLED(i, PACK) sum[i] += share[i];
  }
  place.put(place.run < kv_heads ? d_k : d_v, sum, place.run % kv_heads * head_dim);
}
