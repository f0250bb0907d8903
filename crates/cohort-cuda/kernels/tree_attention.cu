// Attention over a token tree, and its backward pass. A block takes one query head and TILE rows.
// Row `j` is seen by the rows `j..ends[j]`. Steps that no row of a block sees are never fetched.
#include "tiles.cuh"

struct Branch {
  int start, end, parent, fork;
};

struct Tree {
  const Branch* branches;
  const int* ends;
  int branch_count, rows;

  INLINE int end_of(int row) const { return row < rows ? ends[row] : 0; }
};

// Calls `use(is_seen, keys, values)` for the steps that this warp's rows see, the last first.
// Above the block's first row, those are the steps that hold one of that row's ancestors.
template <class Use> INLINE void each_step_seen(Qkv qkv, Tree tree, Tile room, Use use) {
  int first = blockIdx.y * TILE, own = first + 16 * warp(), kv_head = blockIdx.x / qkv.group;
  // The ancestors in `branch` end with `last`.
  Branch branch = tree.branches[covering(tree.branches, tree.branch_count, first)];
  int last = first;
  auto before = [&](int key) {
    if (key > first) return key - STEP;
    while (branch.start >= key) {
      if (branch.fork == 0) return -1;
      last = branch.fork - 1;
      branch = tree.branches[branch.parent];
    }
    return min(last, key - 1) / STEP * STEP;
  };
  auto fetch = [&](int key, Tile keys, Tile values) {
    keys.fetch<STEP, TILE_THREADS>(Heads::of(qkv.k, key, kv_head, qkv.head_dim));
    values.fetch<STEP, TILE_THREADS>(Heads::of(qkv.v, key, kv_head, qkv.head_dim));
  };
  stream(room, (min(first + TILE, tree.rows) - 1) / STEP * STEP, before, fetch, [&](int key, Tile keys, Tile values) {
    if (key >= own + 16) return;
    int ends[STEP / 4];
    UNROLLED(slot, STEP / 4) ends[slot] = tree.end_of(key + Sums<STEP>::col(slot));
    auto is_seen = [&](int half, int slot) {
      return key + Sums<STEP>::col(slot) <= own + row_of(half) && own + row_of(half) < ends[slot];
    };
    use(is_seen, keys, values);
  });
}

// Shared memory: TILE + 4 STEP rows.
KERNEL(tree_attention, TILE_THREADS, Qkv qkv, Tree tree, Activations out, Floats log_sums) {
  await_inputs();
  int head = blockIdx.x, first = blockIdx.y * TILE, own = first + 16 * warp();
  Tile queries;
  queries.fetch<TILE, TILE_THREADS>(Heads::of(qkv.q, first, head, qkv.head_dim));
  Attention attention;
  each_step_seen(qkv, tree, queries.from(TILE), [&](auto is_seen, Tile keys, Tile values) {
    add_weighted(attention.out, attention.weigh(dots<STEP>(queries.of_warp(), keys), qkv.scale, is_seen), values);
  });
  attention.finish(queries.of_warp(), Heads::of(out, own, head, qkv.head_dim));
  UNROLLED(half, 2) if (own + row_of(half) < tree.rows && lane() % 4 == 0) {
    log_sums.row(own + row_of(half))[head] = attention.peak[half] / LOG2_E + logf(attention.total[half]);
  }
}

// What the backward pass knows of one query: its log-sum in powers of 2, and the mean slope of its weights.
struct alignas(8) Query {
  float log_sum, mean_slope;

  INLINE float weight(float dot, float scale) const { return fast_exp2(dot * (scale * LOG2_E) - log_sum); }
};

// The gradient by the queries. Leaves `known`, `[heads, rows]`. Shared memory: 2 TILE + 4 STEP rows.
KERNEL(query_gradients, TILE_THREADS, Qkv qkv, Tree tree, Activations out, Floats log_sums, Activations d_out,
       Activations d_q, Query* known) {
  await_inputs();
  int head = blockIdx.x, first = blockIdx.y * TILE, own = first + 16 * warp(), width = qkv.head_dim;
  Tile queries, slopes = queries.from(TILE);
  queries.fetch<TILE, TILE_THREADS>(Heads::of(qkv.q, first, head, width));
  slopes.fetch<TILE, TILE_THREADS>(Heads::of(d_out, first, head, width));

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
  each_step_seen(qkv, tree, slopes.from(TILE), [&](auto is_seen, Tile keys, Tile values) {
    Sums<STEP> scores = dots<STEP>(queries.of_warp(), keys), d = dots<STEP>(slopes.of_warp(), values);
    EACH_SUM(half, slot, STEP) {
      float weight = is_seen(half, slot) ? query[half].weight(scores(half, slot), qkv.scale) : 0;
      d(half, slot) = weight * (d(half, slot) - query[half].mean_slope);
    }
    add_weighted(sums, d, keys);
  });
  write_heads(sums, qkv.scale, qkv.scale, queries.of_warp(), Heads::of(d_q, own, head, width));
}

// What each query head adds to the gradients by the keys and values from row `start` on. A row of `shares` has
// those by the keys, then those by the values. Shared memory: 2 TILE + 4 STEP rows.
KERNEL(key_gradients, TILE_THREADS, Qkv qkv, Tree tree, Activations d_out, const Query* known, int start,
       Activations shares) {
  await_inputs();
  int head = blockIdx.x, first = start + blockIdx.y * TILE, own = first + 16 * warp(), width = qkv.head_dim;
  Tile keys, values = keys.from(TILE);
  keys.fetch<TILE, TILE_THREADS>(Heads::of(qkv.k, first, head / qkv.group, width));
  values.fetch<TILE, TILE_THREADS>(Heads::of(qkv.v, first, head / qkv.group, width));
  int ends[2] = {tree.end_of(own + row_of(0)), tree.end_of(own + row_of(1))};
  int warp_end = over_lanes(max(ends[0], ends[1]), Max());
  int block_end = over_lanes(max(tree.end_of(first + lane()), tree.end_of(first + 32 + lane())), Max());
  static_assert(TILE == 64, "the line above");

  auto after = [&](int row) { return row + STEP < block_end ? row + STEP : -1; };
  auto fetch = [&](int row, Tile queries, Tile slopes) {
    queries.fetch<STEP, TILE_THREADS>(Heads::of(qkv.q, row, head, width));
    slopes.fetch<STEP, TILE_THREADS>(Heads::of(d_out, row, head, width));
  };
  Sums<HEAD> d_keys, d_values;
  stream(values.from(TILE), first, after, fetch, [&](int row, Tile queries, Tile slopes) {
    if (row + STEP <= own || row >= warp_end) return;
    Query query[STEP / 4];
    UNROLLED(slot, STEP / 4) query[slot] = known[head * tree.rows + min(row + Sums<STEP>::col(slot), tree.rows - 1)];
    Sums<STEP> weights = dots<STEP>(keys.of_warp(), queries), d = dots<STEP>(values.of_warp(), slopes);
    EACH_SUM(half, slot, STEP) {
      int seer = row + Sums<STEP>::col(slot);
      bool is_seen = own + row_of(half) <= seer && seer < ends[half];
      weights(half, slot) = is_seen ? query[slot].weight(weights(half, slot), qkv.scale) : 0;
      d(half, slot) = weights(half, slot) * (d(half, slot) - query[slot].mean_slope);
    }
    add_weighted(d_values, weights, slopes);
    add_weighted(d_keys, d, queries);
  });
  write_heads(d_keys, qkv.scale, qkv.scale, keys.of_warp(), Heads::of(shares, own - start, head, width));
  write_heads(d_values, 1, 1, values.of_warp(), Heads::of(shares, own - start, gridDim.x + head, width));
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
