// The causal convolution of a recurrent layer. A block takes BAND columns, and each of its warps a row at a time.
// A state is the last `taps.cols - 1` rows of `x`, the earliest first.
#include "sequences.cuh"

static_assert(BAND == 32 * PACK, "a warp has a pack to a lane");

// A thread's pack of columns, and their taps. Shared memory: BAND floats for each tap.
struct Band {
  int col, count, width;

  INLINE Band(Floats taps) : col(blockIdx.x * BAND + lane() * PACK), count(taps.rows - col), width(taps.cols) {
    for (int i = threadIdx.x; i < BAND; i += blockDim.x) {
      int column = blockIdx.x * BAND + i;
      for (int lag = 0; lag < width; lag++) shared(lag)[i] = column < taps.rows ? taps.row(column)[width - 1 - lag] : 0;
    }
    __syncthreads();
  }

  INLINE static float* shared(int lag) { return (float*)shared_memory() + lag * BAND; }
  INLINE Pack get(Activations x, int row) const { return load(x.row(row) + col, count); }
  INLINE void put(Activations x, int row, const Pack& pack) const { store(x.row(row) + col, count, pack); }

  // Adds `x` times the taps that look `lag` rows back.
  INLINE void add_tapped(Pack& sum, const Pack& x, int lag) const {
    Pack taps = load(shared(lag) + lane() * PACK, PACK);
    UNROLLED(i, PACK) sum[i] += taps[i] * x[i];
  }

  template <class Visit> INLINE void each_row(int rows, Visit visit) const {
    if (count <= 0) return;
    for (int row = blockIdx.y * warps() + warp(); row < rows; row += gridDim.y * warps()) visit(row);
  }

  INLINE Pack filter(Activations x, Tree tree, int row) const {
    Pack sum = {};
    for (int lag = 0; lag < width && row >= 0; lag++, row = tree.parent_of(row)) add_tapped(sum, get(x, row), lag);
    return sum;
  }

  // The gradient by what `filter` gives.
  INLINE Pack slope(Activations x, Tree tree, Activations d_out, int row) const {
    Pack d = get(d_out, row), sum = filter(x, tree, row);
    UNROLLED(i, PACK) d[i] *= activate(SILU, sum[i]).slope;
    return d;
  }

  INLINE void put_activated(Activations out, int row, Pack sum) const {
    UNROLLED(i, PACK) sum[i] = activate(SILU, sum[i]).value;
    put(out, row, sum);
  }
};

KERNEL(convolve_tree, THREADS, Activations x, Floats taps, Tree tree, Activations out) {
  await_inputs();
  Band band(taps);
  band.each_row(x.rows, [&](int row) { band.put_activated(out, row, band.filter(x, tree, row)); });
}

// The input `offset` rows after a span's first. Those before it lie in its state, which has `kept` rows.
INLINE Pack input_of(Activations x, StateCache cache, int index, int kept, int offset, int col) {
  Span span = cache.spans[index];
  if (offset >= 0) return load(x.row(span.start + offset) + col, x.cols - col);
  if (span.position == 0) return {};
  return load(cache.states.row(cache.slots[index].from) + (kept + offset) * x.cols + col, x.cols - col);
}

KERNEL(convolve_spans, THREADS, Activations x, Floats taps, StateCache cache, Activations out) {
  await_inputs();
  Band band(taps);
  band.each_row(x.rows, [&](int row) {
    int index = span_of(cache.spans, cache.span_count, row);
    if (index == cache.span_count) return;
    int offset = row - cache.spans[index].start;
    Pack sum = {};
    for (int lag = 0; lag < band.width; lag++) {
      band.add_tapped(sum, input_of(x, cache, index, band.width - 1, offset - lag, band.col), lag);
    }
    band.put_activated(out, row, sum);
  });
}

// A thread for each pack of each span. A state's rows only move to earlier places, so it can be updated where it lies.
KERNEL(keep_last_rows, THREADS, Activations x, int kept, StateCache cache) {
  await_inputs();
  Place place(cache.span_count, x.cols);
  if (!place.is_inside) return;
  int len = cache.spans[place.row].end - cache.spans[place.row].start;
  if (len == 0) return;
  float* state = cache.states.row(cache.slots[place.row].to) + place.col;
  for (int i = 0; i < kept; i++) {
    store(state + i * x.cols, place.count, input_of(x, cache, place.row, kept, len - kept + i, place.col));
  }
}

// Each warp leaves its share of the taps' gradient in a row of `sums`. `blockIdx.z` chooses TAPS_AT_ONCE of the lags.
KERNEL(tap_sums, THREADS, Activations x, Floats taps, Tree tree, Activations d_out, Floats sums) {
  await_inputs();
  Band band(taps);
  int first_lag = blockIdx.z * TAPS_AT_ONCE;
  Pack totals[TAPS_AT_ONCE] = {};
  band.each_row(x.rows, [&](int row) {
    Pack d = band.slope(x, tree, d_out, row);
    for (int lag = 0; lag < first_lag && row >= 0; lag++) row = tree.parent_of(row);
    UNROLLED(lag, TAPS_AT_ONCE) if (row >= 0) {
      Pack input = band.get(x, row);
      UNROLLED(i, PACK) totals[lag][i] += d[i] * input[i];
      row = tree.parent_of(row);
    }
  });
  float* own = sums.row(blockIdx.y * warps() + warp());
  UNROLLED(lag, TAPS_AT_ONCE) UNROLLED(i, PACK) {
    int tap = band.width - 1 - first_lag - lag;
    if (tap >= 0 && i < band.count) own[(band.col + i) * band.width + tap] = totals[lag][i];
  }
}

// Takes `d_out` back through SiLU, in place.
KERNEL(filter_slopes, THREADS, Activations x, Floats taps, Tree tree, Activations d_out) {
  await_inputs();
  Band band(taps);
  band.each_row(x.rows, [&](int row) { band.put(d_out, row, band.slope(x, tree, d_out, row)); });
}

// A row collects from itself and from the descendants whose taps reach it.
KERNEL(collect_slopes, THREADS, Activations slopes, Floats taps, Tree tree, Activations d_x) {
  await_inputs();
  Band band(taps);
  band.each_row(d_x.rows, [&](int row) {
    int end = tree.ends[row], position = tree.positions[row];
    Pack sum = {};
    for (int reader = row; reader < end;) {
      int lag = tree.positions[reader] - position;
      band.add_tapped(sum, band.get(slopes, reader), lag);
      reader = lag + 1 < band.width ? reader + 1 : tree.ends[reader];
    }
    band.put(d_x, row, sum);
  });
}
