// Attention over the KV cache: one kernel stores a pass's rows, one serves spans of several rows, two single rows.
#include "attention.cuh"

static_assert(PAGE_TOKENS == 16 && STEP % PAGE_TOKENS == 0, "a page is what one product takes");

// The start of the page that holds the first key in the window of a token at `position`.
INLINE int window_start(int position, int window) { return max(position + 1 - window, 0) / PAGE_TOKENS * PAGE_TOKENS; }

// Whether a token sees the one `distance` places before it.
INLINE bool is_within(Qkv qkv, int distance) { return unsigned(distance) < unsigned(qkv.window); }

// A page is `[kv_head, key or value, token, head_dim]`.
struct Cache {
  Activations pages;
  const Span* spans;
  const int* tables;
  int span_count, head_dim;

  // The keys (part 0) or values (1) from `position`, a page's first, up to `len`.
  INLINE Patch page(Span span, int position, int len, int kv_head, int part) const {
    int page = position < len ? tables[span.table + position / PAGE_TOKENS] : 0;
    return {pages.row(page) + (2 * kv_head + part) * PAGE_TOKENS * head_dim, head_dim, len - position, head_dim};
  }
};

KERNEL(store_keys, THREADS, Qkv qkv, Cache cache) {
  await_inputs();
  Place place(qkv.k.rows, qkv.head_dim, 2 * qkv.k.cols / qkv.head_dim);
  if (!place.is_inside) return;
  int kv_head = place.run / 2, part = place.run % 2;
  Pack pack = place.get(part ? qkv.v : qkv.k, kv_head * qkv.head_dim);
  int index = span_of(cache.spans, cache.span_count, place.row);
  if (index == cache.span_count) return;
  Span span = cache.spans[index];
  int position = span.position + place.row - span.start, token = position % PAGE_TOKENS;
  Patch page = cache.page(span, position - token, position + 1, kv_head, part);
  store(page.at + token * page.stride + place.col, place.count, pack);
}

// A block takes one query head and TILE rows, a span at a time. It leaves 0 in the rows that `attend_single` takes.
// Shared memory: TILE + 4 STEP rows.
KERNEL(attend_spans, TILE_THREADS, Qkv qkv, Cache cache, Activations out) {
  await_inputs();
  int head = blockIdx.x, first = blockIdx.y * TILE, own = first + 16 * warp();
  Tile queries;
  queries.fetch<TILE, TILE_THREADS>(heads_of(qkv.q, first, head, qkv.head_dim));
  close_copy_group();
  await_copies<0>();
  Attention attention;
  for (int index = covering(cache.spans, cache.span_count, first); index < cache.span_count; index++) {
    Span span = cache.spans[index];
    if (span.start >= first + TILE) break;
    if (span.end - span.start < 2) continue;
    int len = span.position + min(span.end, first + TILE) - span.start;
    int positions[2];
    UNROLLED(half, 2) {
      int row = own + row_of(half);
      positions[half] = span.start <= row && row < span.end ? span.position + row - span.start : -1;
    }
    auto after = [&](int key) { return key + STEP < len ? key + STEP : -1; };
    auto fetch = [&](int key, Tile keys, Tile values) {
      UNROLLED(part, 2) UNROLLED(page, STEP / PAGE_TOKENS) {
        Patch heads = cache.page(span, key + page * PAGE_TOKENS, len, head / qkv.group, part);
        (part ? values : keys).from(page * PAGE_TOKENS).fetch<PAGE_TOKENS, TILE_THREADS>(heads);
      }
    };
    __syncthreads();
    int first_key = window_start(span.position + max(first - span.start, 0), qkv.window);
    stream<STEP>(queries.from(TILE), first_key, after, fetch, [&](int key, Tile keys, Tile values) {
      auto is_seen = [&](int half, int slot) { return is_within(qkv, positions[half] - key - Sums<STEP>::col(slot)); };
      add_weighted(attention.out, attention.weigh(dots<STEP>(queries.of_warp(), keys), qkv.scale, is_seen), values);
    });
  }
  __syncthreads();
  attention.finish(queries.of_warp(), heads_of(out, own, head, qkv.head_dim));
}

// What a warp of `attend_single` found, in the place of its keys and values.
struct Finding {
  float out[16][HEAD], peak[16], total[16];
};

// What a block of `attend_single` found for one query head: a running softmax's state.
struct alignas(16) Part {
  float out[HEAD], peak, total;
};

static_assert(sizeof(Part) == (HEAD + 4) * sizeof(float), "the launch code counts on this");
static_assert(MOST_PARTS <= 32, "`join_parts` has a lane for each");

// `[span, query head, most]` parts.
struct Parts {
  Part* at;
  int most, heads, window;

  // How many a span uses. With one, its result goes straight to the output.
  INLINE int count(Span span) const {
    int tokens = span.position + 1 - window_start(span.position, window);
    return span.end - span.start == 1 ? min(most, ceil_div(tokens, PART_TOKENS)) : 0;
  }

  INLINE Part* of(int span, int head) const { return at + (span * heads + head) * most; }
};

// A block takes one part of a span and up to 16 query heads of one key head, so it reads each page once for all of
// them. The warps of all parts take the pages in turn. Shared memory: 16 rows, and 32 for each warp.
// Its bound is that of a whole multiprocessor, which leaves each thread few enough registers for several blocks to fit.
KERNEL(attend_single, 32 * MOST_WARPS, Qkv qkv, Cache cache, Parts parts, Activations out) {
  await_inputs();
  Span span = cache.spans[blockIdx.y];
  int own_part = blockIdx.x % parts.most, part_count = parts.count(span);
  if (own_part >= part_count) return;
  int kv_head = blockIdx.x / parts.most, len = span.position + 1, width = qkv.head_dim;
  int first_head = kv_head * qkv.group + 16 * blockIdx.z, heads = min(16, qkv.group - 16 * int(blockIdx.z));
  int first_col = first_head * width;
  Tile queries;
  auto room_of = [&](int warp) { return queries.from(16 + 32 * warp); };
  Tile keys = room_of(warp()), values = keys.from(16);
  auto fetch = [&](Tile tile, int key, int part) {
    if (key < len) tile.fetch<PAGE_TOKENS, 32>(cache.page(span, key, len, kv_head, part));
    close_copy_group();
  };
  int key = window_start(span.position, qkv.window) + (own_part * warps() + warp()) * PAGE_TOKENS;
  int stride = part_count * warps() * PAGE_TOKENS;
  if (warp() == 0) queries.fetch<16, 32>({qkv.q.row(span.start) + first_col, width, heads, width});
  fetch(keys, key, 0);
  fetch(values, key, 1);
  await_copies<1>();
  __syncthreads();

  Attention attention;
  for (; key < len; key += stride) {
    await_copies<1>();
    __syncwarp();
    Sums<16> scores = dots<16>(queries, keys);
    __syncwarp();
    fetch(keys, key + stride, 0);
    auto is_seen = [&](int, int slot) { return is_within(qkv, span.position - key - scores.col(slot)); };
    scores = attention.weigh(scores, qkv.scale, is_seen);
    await_copies<1>();
    __syncwarp();
    add_weighted(attention.out, scores, values);
    __syncwarp();
    fetch(values, key + stride, 1);
  }

  auto finding = [&](int warp) { return (Finding*)room_of(warp).at; };
  Finding* own = finding(warp());
  attention.gather_totals();
  UNROLLED(half, 2) if (row_of(half) < heads) {
    UNROLLED(slot, HEAD / 4) own->out[row_of(half)][attention.out.col(slot)] = attention.out(half, slot);
    if (lane() % 4 == 0) own->peak[row_of(half)] = attention.peak[half], own->total[row_of(half)] = attention.total[half];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < heads * HEAD / PACK; i += blockDim.x) {
    int head = i / (HEAD / PACK), col = i % (HEAD / PACK) * PACK;
    float peak = LOWEST, total = 0;
    for (int w = 0; w < warps(); w++) peak = fmaxf(peak, finding(w)->peak[head]);
    Pack sum = {};
    for (int w = 0; w < warps(); w++) {
      float factor = fast_exp2(finding(w)->peak[head] - peak);
      total += factor * finding(w)->total[head];
      Pack part = load(finding(w)->out[head] + col, PACK);
      UNROLLED(j, PACK) sum[j] += factor * part[j];
    }
    if (part_count > 1) {
      Part& part = parts.of(blockIdx.y, first_head + head)[own_part];
      store(part.out + col, PACK, sum);
      if (col == 0) part.peak = peak, part.total = total;
    } else {
      float inverse = 1 / total;
      UNROLLED(j, PACK) sum[j] *= inverse;
      store(out.row(span.start) + first_col + head * width + col, width - col, sum);
    }
  }
}

// A block takes one query head of a span that was cut, and a thread one value of it. Parts are added in their order.
KERNEL(join_parts, HEAD, Cache cache, Parts parts, Activations out) {
  await_inputs();
  Span span = cache.spans[blockIdx.y];
  int count = parts.count(span), head = blockIdx.x, col = threadIdx.x;
  if (count < 2) return;
  const Part* found = parts.of(blockIdx.y, head);
  // Every load starts before any is used.
  float values[MOST_PARTS];
  UNROLLED(i, MOST_PARTS) values[i] = i < count ? found[i].out[col] : 0;
  // Lane i weighs part i.
  float peak = lane() < count ? found[lane()].peak : LOWEST, total = lane() < count ? found[lane()].total : 0;
  float factor = fast_exp2(peak - over_lanes(peak, Max())), sum = 0;
  total = over_lanes(factor * total, Sum());
  UNROLLED(i, MOST_PARTS) if (i < count) sum += of_lane(factor, i) * values[i];
  if (col < cache.head_dim) set(out.row(span.start)[head * cache.head_dim + col], sum / total);
}
