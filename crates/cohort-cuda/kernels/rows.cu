// The operations that treat each row on its own, and the sums over rows that their gradients need.
// No kernel adds atomically, so each gives the same bits every time.
#include "common.cuh"

template <class From, class To> INLINE void convert(View<From> from, float factor, View<To> to) {
  await_inputs();
  Place place(to.rows, to.cols);
  if (!place.is_inside) return;
  Pack pack = place.get(from);
  UNROLLED(i, PACK) pack[i] *= factor;
  place.put(to, pack);
}

KERNEL(scale, THREADS, Activations from, float factor, Activations to) { convert(from, factor, to); }
KERNEL(narrow, THREADS, Floats from, Activations to) { convert(from, 1, to); }

KERNEL(add, THREADS, Activations from, Activations to) {
  await_inputs();
  Place place(to.rows, to.cols);
  if (!place.is_inside) return;
  Pack term = place.get(from), sum = place.get(to);
  UNROLLED(i, PACK) sum[i] += term[i];
  place.put(to, sum);
}

// As `Dither::round` in cohort-ops.
INLINE float dithered(float weight, unsigned dither) {
  unsigned hash = (dither ^ dither >> 16) * 0x85ebca6bu;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
  return weight != weight ? weight : __uint_as_float((__float_as_uint(weight) + (hash >> 16)) & 0xffff0000u);
}

// Weights of one tensor, in the compute precision. They are bf16 values before they are stored as such.
INLINE Pack rounded(Place place, Floats from, unsigned dither) {
  Pack pack = place.get(from);
  dither += unsigned(place.row) * from.cols + place.col;
  if (BF16) UNROLLED(i, PACK) pack[i] = dithered(pack[i], dither + i);
  return pack;
}

KERNEL(round_matrix, THREADS, Floats from, unsigned dither, Activations to) {
  await_inputs();
  Place place(to.rows, to.cols);
  if (place.is_inside) place.put(to, rounded(place, from, dither));
}

KERNEL(round_vector, THREADS, Floats from, int rounds, unsigned dither, float plus, Floats to) {
  await_inputs();
  Place place(to.rows, to.cols);
  if (!place.is_inside) return;
  Pack pack = rounds ? rounded(place, from, dither) : place.get(from);
  UNROLLED(i, PACK) pack[i] += plus;
  place.put(to, pack);
}

// The runs of `width` columns in `x` belong to the two halves in turn. They go there, or come from there if `zips`.
KERNEL(deal_runs, THREADS, Activations x, int width, Activations even, Activations odd, int zips) {
  await_inputs();
  Place place(x.rows, width, x.cols / width);
  if (!place.is_inside) return;
  Activations half = place.run % 2 ? odd : even;
  if (zips) place.put(x, place.get(half, place.run / 2 * width), place.run * width);
  else place.put(half, place.get(x, place.run * width), place.run / 2 * width);
}

KERNEL(gather, THREADS, Activations x, const int* rows, Activations out) {
  await_inputs();
  Place place(out.rows, out.cols);
  if (place.is_inside) place.put(out, load(x.row(rows[place.row]) + place.col, place.count));
}

// A block for each row of `d_out`. The first that names a row of `d_x` adds all that name it, in order.
template <class T> INLINE void scatter(const int* rows, Activations d_out, View<T> d_x) {
  await_inputs();
  int first = blockIdx.x, target = rows[first], earlier = 0, last = first;
  for (int i = threadIdx.x; i < d_out.rows; i += blockDim.x) {
    if (rows[i] == target) earlier += i < first, last = max(last, i);
  }
  if (over_block(earlier, Sum())) return;
  last = over_block(last, Max());
  for (int start = warp() * 32 * PACK; start < d_x.cols; start += blockDim.x * PACK) {
    int col = start + lane() * PACK, count = d_x.cols - col;
    Pack sum = load(d_x.row(target) + col, count);
    for (int base = first; base <= last; base += 32) {
      unsigned found = lanes_where(base + lane() <= last && rows[base + lane()] == target);
      for (; found; found &= found - 1) {
        Pack term = load(d_out.row(base + __ffs(found) - 1) + col, count);
        UNROLLED(i, PACK) sum[i] += term[i];
      }
    }
    store(d_x.row(target) + col, count, sum);
  }
}

KERNEL(gather_backward, THREADS, const int* rows, Activations d_out, Activations d_x) { scatter(rows, d_out, d_x); }
KERNEL(embed_backward, THREADS, const int* rows, Activations d_out, Floats d_table) { scatter(rows, d_out, d_table); }

// The run of `width` columns that a row of threads normalises. It is empty beyond the last.
struct Run {
  int index, row, start, width;

  INLINE Run(Activations x, int run_width) {
    int runs = x.cols / run_width;
    index = blockIdx.x * blockDim.y + threadIdx.y;
    row = index / runs;
    start = index % runs * run_width;
    width = row < x.rows ? run_width : 0;
  }

  template <class Visit> INLINE void each(Visit visit) const {
    for (int col = threadIdx.x * PACK; col < width; col += blockDim.x * PACK) visit(col);
  }

  INLINE Pack get(Activations x, int col) const { return load(x.row(row) + start + col, width - col); }
  INLINE void put(Activations x, int col, const Pack& pack) const { store(x.row(row) + start + col, width - col, pack); }
  INLINE float mean(float share) const { return over_block(share, Sum()) / width; }
};

KERNEL(rms_norm, 1024, Activations x, Floats weight, float eps, Activations out) {
  await_inputs();
  Run run(x, weight.cols);
  float squares = 0;
  run.each([&](int col) {
    Pack pack = run.get(x, col);
    UNROLLED(i, PACK) squares += pack[i] * pack[i];
  });
  float inverse = rsqrtf(run.mean(squares) + eps);
  run.each([&](int col) {
    Pack pack = run.get(x, col), w = load(weight.at + col, run.width - col);
    UNROLLED(i, PACK) pack[i] *= inverse * w[i];
    run.put(out, col, pack);
  });
}

// Adds to `d_x`, and leaves each run's inverse root mean square for `norm_weight_sums`.
KERNEL(rms_norm_backward, 1024, Activations x, Floats weight, float eps, Activations d_out, Activations d_x,
       float* inverses) {
  await_inputs();
  Run run(x, weight.cols);
  float squares = 0, along = 0;
  run.each([&](int col) {
    Pack pack = run.get(x, col), d = run.get(d_out, col), w = load(weight.at + col, run.width - col);
    UNROLLED(i, PACK) squares += pack[i] * pack[i], along += pack[i] * d[i] * w[i];
  });
  float inverse = rsqrtf(run.mean(squares) + eps);
  along = run.mean(along) * inverse * inverse;
  if (run.width && threadIdx.x == 0) inverses[run.index] = inverse;
  run.each([&](int col) {
    Pack pack = run.get(x, col), d = run.get(d_out, col), w = load(weight.at + col, run.width - col);
    Pack sum = run.get(d_x, col);
    UNROLLED(i, PACK) sum[i] += inverse * (d[i] * w[i] - along * pack[i]);
    run.put(d_x, col, sum);
  });
}

// Row `r` of `sums` gets the terms of rows `r`, `r + sums.rows` and so on. `add_rows` finishes the sum.
template <class Term> INLINE void partial_sums(int rows, int width, Floats sums, Term term) {
  await_inputs();
  Place place(sums.rows, width, sums.cols / width);
  if (!place.is_inside) return;
  Pack sum = {};
  for (Place from = place; from.row < rows; from.row += sums.rows) {
    Pack pack = term(from);
    UNROLLED(i, PACK) sum[i] += pack[i];
  }
  place.put(sums, sum, place.run * width);
}

KERNEL(bias_sums, THREADS, Activations d_out, Floats sums) {
  partial_sums(d_out.rows, d_out.cols, sums, [&](Place place) { return place.get(d_out); });
}

KERNEL(norm_weight_sums, THREADS, Activations x, int width, Activations d_out, const float* inverses, Floats sums) {
  partial_sums(x.rows, width, sums, [&](Place place) {
    Pack pack = place.get(x, place.run * width), d = place.get(d_out, place.run * width);
    float inverse = inverses[place.row * (x.cols / width) + place.run];
    UNROLLED(i, PACK) pack[i] *= inverse * d[i];
    return pack;
  });
}

// A block for each pack of columns.
KERNEL(add_rows, THREADS, Floats terms, float* total) {
  await_inputs();
  int col = blockIdx.x * PACK, count = terms.cols - col;
  Pack sum = threadIdx.x == 0 ? load(total + col, count) : Pack{};
  for (int row = threadIdx.x; row < terms.rows; row += blockDim.x) {
    Pack term = load(terms.row(row) + col, count);
    UNROLLED(i, PACK) sum[i] += term[i];
  }
  UNROLLED(i, PACK) sum[i] = over_block(sum[i], Sum());
  if (threadIdx.x == 0) store(total + col, count, sum);
}

// A block for each position.
KERNEL(rotations, THREADS, const int* positions, Floats frequencies, float factor, Floats out) {
  await_inputs();
  float* row = out.row(blockIdx.x);
  for (int i = threadIdx.x; i < frequencies.cols; i += blockDim.x) {
    float sin, cos;
    sincosf(positions[blockIdx.x] * frequencies.at[i], &sin, &cos);
    row[i] = factor * cos;
    row[frequencies.cols + i] = factor * sin;
  }
}

// `direction` is 1, or -1 for the backward pass.
KERNEL(rope, THREADS, Activations x, int head_dim, Floats rotations, float direction) {
  await_inputs();
  int half = rotations.cols / 2;
  Place place(x.rows, half, x.cols / head_dim);
  if (!place.is_inside) return;
  int head = place.run * head_dim;
  Pack cos = place.get(rotations), sin = place.get(rotations, half);
  Pack a = place.get(x, head), b = place.get(x, head + half), first, second;
  UNROLLED(i, PACK) {
    first[i] = a[i] * cos[i] - direction * b[i] * sin[i];
    second[i] = b[i] * cos[i] + direction * a[i] * sin[i];
  }
  place.put(x, first, head);
  place.put(x, second, head + half);
}

// As in cohort-ops.
struct Gated {
  Activations gate, x;
  Nonlinearity f;
};

KERNEL(gate, THREADS, Gated gated, Activations out) {
  await_inputs();
  Place place(out.rows, out.cols);
  if (!place.is_inside) return;
  Pack x = place.get(gated.x);
  if (gated.gate.cols == 1) {
    float open = activate(gated.f, widen(*gated.gate.row(place.row))).value;
    UNROLLED(i, PACK) x[i] *= open;
  } else {
    Pack gates = place.get(gated.gate);
    UNROLLED(i, PACK) x[i] *= activate(gated.f, gates[i]).value;
  }
  place.put(out, x);
}

KERNEL(gate_backward, THREADS, Gated gated, Activations d_out, Activations d_gate, Activations d_x) {
  await_inputs();
  Place place(d_out.rows, d_out.cols);
  if (!place.is_inside) return;
  Pack gates = place.get(gated.gate), x = place.get(gated.x), d = place.get(d_out), by_gate, by_x;
  UNROLLED(i, PACK) {
    Activated open = activate(gated.f, gates[i]);
    by_gate[i] = d[i] * x[i] * open.slope;
    by_x[i] = d[i] * open.value;
  }
  place.put(d_gate, by_gate);
  place.put(d_x, by_x);
}

// For a gate of one column. The threads are laid out as for a norm of each row.
KERNEL(row_gate_backward, 1024, Gated gated, Activations d_out, Activations d_gate, Activations d_x) {
  await_inputs();
  Run run(d_out, d_out.cols);
  Activated open = activate(gated.f, run.width ? widen(*gated.gate.row(run.row)) : 0);
  float along = 0;
  run.each([&](int col) {
    Pack x = run.get(gated.x, col), d = run.get(d_out, col);
    UNROLLED(i, PACK) along += d[i] * x[i], d[i] *= open.value;
    run.put(d_x, col, d);
  });
  along = over_block(along, Sum());
  if (run.width && threadIdx.x == 0) set(*d_gate.row(run.row), along * open.slope);
}
