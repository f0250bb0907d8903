// The gated delta rule, a token at a time and in f32. With unit keys k and scaled unit queries q, a token does this:
//
//   A = decay S      recalled = A'k      written = beta (v - recalled)      S = A + k written'      out = S'q
//
// The state's columns are independent, so blocks take strips of them. The backward pass needs no state for each
// token. It scans the columns down the tree for `recalled`, and back for the gradient by v. Once both are known the rows
// are independent too, so it scans those down and back for the gradients by q and k.
#include "tree_walk.cuh"

// As `Delta` in cohort-ops.
struct Delta {
  Activations q, k, v, a, b;
  float* decay;
  int key_dim, value_dim, group;
  float unit_eps;

  INLINE Real* of_key_head(Activations x, int row, int head) const { return x.row(row) + head / group * key_dim; }
  INLINE Real* of_value_head(Activations x, int row, int head) const { return x.row(row) + head * value_dim; }
  INLINE float inverse_length(const Vector& x) const { return rsqrtf(x.dot(x) + unit_eps); }
  INLINE float query_scale() const { return rsqrtf(key_dim); }
};

// One token's scalars, in one value head.
struct Gates {
  float beta, biased, rate;

  INLINE Gates(const Delta& delta, int row, int head)
      : beta(sigmoid(widen(delta.b.row(row)[head]))),
        biased(widen(delta.a.row(row)[head]) + delta.decay[delta.a.cols + head]),
        rate(-expf(delta.decay[head])) {}

  INLINE float log_decay() const { return rate * (fmaxf(biased, 0) + log1pf(expf(-fabsf(biased)))); }
};

// One token's inputs to one value head. Making it stages its scalars.
struct Token {
  Vector q, k;
  float beta, match;

  INLINE Token(const Delta& delta, int row, int head)
      : q(delta.of_key_head(delta.q, row, head), delta.key_dim), k(delta.of_key_head(delta.k, row, head), delta.key_dim) {
    Gates gates(delta, row, head);
    q.multiply(delta.inverse_length(q) * delta.query_scale());
    k.multiply(delta.inverse_length(k));
    beta = gates.beta;
    match = q.dot(k);
    if (Stage::col() > 0) return;
    stage().decay[Stage::row()] = expf(gates.log_decay());
    stage().beta[Stage::row()] = beta;
    stage().match[Stage::row()] = match;
  }
};

// A block's strip of a head's columns.
struct Columns {
  const Delta& delta;
  int head;
  Lines lines;
  // Of the pack that this thread stages.
  int col, count;

  INLINE Columns(const Delta& delta, int head, int strip)
      : delta(delta), head(head), lines(delta.value_dim, strip), col(strip * STRIP + Stage::col()),
        count(delta.value_dim - col) {}

  INLINE Pack get(Activations x, int row) const { return load(delta.of_value_head(x, row, head) + col, count); }
  INLINE void put(Activations x, int row, const Pack& pack) const {
    store(delta.of_value_head(x, row, head) + col, count, pack);
  }

  INLINE Token prepare(int row, const Pack& input) const {
    Token token(delta, row, head);
    token.k.stage_as(0);
    token.q.stage_as(1);
    stage().set_input(0, input);
    return token;
  }

  // The input is v. The outputs are A'k and A'q.
  INLINE void step(int row) {
    Piece k(stage().vectors[0][row]), q(stage().vectors[1][row]);
    lines.decay(stage().decay[row]);
    float recalled = lines.dot(k), read = lines.dot(q);
    lines.add(k, stage().beta[row] * (stage().inputs[0][row][Lines::own()] - recalled));
    stage().set_outputs(row, recalled, read);
  }

  // The lines hold F, the gradient that later tokens give to S. The input is the gradient by `out`. The outputs are
  // F'k and the gradient by `written`.
  INLINE void step_back(int row) {
    Piece k(stage().vectors[0][row]), q(stage().vectors[1][row]);
    float d_out = stage().inputs[0][row][Lines::own()];
    float later = lines.dot(k), d_written = later + stage().match[row] * d_out;
    lines.add(q, d_out);
    lines.add(k, -stage().beta[row] * d_written);
    lines.decay(stage().decay[row]);
    stage().set_outputs(row, later, d_written);
  }

  // A `prepare` for the forward pass.
  INLINE auto writing(Activations out) const {
    return [this, out](int row) {
      Pack v = get(delta.v, row);
      Token token = prepare(row, v);
      return [this, out, row, v, weight = token.match * token.beta](bool is_real) {
        Pack recalled = stage().output(0, count), sum = stage().output(1, count);
        UNROLLED(i, PACK) sum[i] += weight * (v[i] - recalled[i]);
        if (is_real) put(out, row, sum);
      };
    };
  }
};

// The scans' bound is that of three blocks, which leaves each thread few enough registers for three to fit.
constexpr int SCAN_BOUND = 3 * SCAN_THREADS;

// The grid is `[strips, heads, spans]`.
KERNEL(delta_spans, SCAN_BOUND, Delta delta, StateCache cache, Activations out) {
  await_inputs();
  Span span = cache.spans[blockIdx.z];
  StateSlots slots = cache.slots[blockIdx.z];
  if (span.start == span.end) return;
  Columns columns(delta, blockIdx.y, blockIdx.x);
  auto in_slot = [&](int slot) {
    float* at = cache.states.row(slot) + blockIdx.y * delta.key_dim * ceil_div(delta.value_dim, 16) * 16;
    return Stored{at, delta.key_dim, delta.key_dim == LINE && is_aligned(at)};
  };
  if (span.position > 0) columns.lines.start_from(in_slot(slots.from));
  scan<false>(columns.lines, span.start, span.end, columns.writing(out), [&](int row) { columns.step(row); });
  columns.lines.save(in_slot(slots.to));
}

KERNEL(delta_tree, SCAN_BOUND, Delta delta, Walk walk, Activations out) {
  await_inputs();
  Job<false> job(walk);
  Columns columns(delta, job.head, job.strip);
  job.run(columns.lines, columns.writing(out), [&](int row) { columns.step(row); });
}

// One strip's part of a token's scalar gradients.
struct Terms {
  // The gradient by its log-decay, less those by its children's: d_out·A'q - d_v·A'k - written·F'k. A token's effect on
  // its own output would cancel in this, and is left out so that its rounding cannot drown a head that forgets fast.
  float decay;
  float beta;
};

// What the backward's kernels leave each other in one turn.
struct Notes {
  // A row for each head and token: first `recalled`, and later `written`.
  Floats values;
  // `[heads, tokens, 2]`.
  Terms* terms;
  // `[heads, tokens + 1]`.
  double* running_sums;
  // Every `interval`th row is an anchor. It has the state of its parent, and a float for each 16 columns of that: their
  // part of the gradient by its log-decay.
  Floats anchor_states, anchor_slopes;
  int tokens, interval;

  INLINE int anchor_of(int in_turn, int row) const { return in_turn * ceil_div(tokens, interval) + row / interval; }
  INLINE float* values_of(int in_turn, int row) const { return values.row(in_turn * tokens + row); }
  INLINE Terms& terms_of(int in_turn, int row, int strip) const { return terms[(in_turn * tokens + row) * 2 + strip]; }
};

KERNEL(recall_values, SCAN_BOUND, Delta delta, Walk walk, Activations d_out, Notes notes) {
  await_inputs();
  Job<false> job(walk);
  Columns columns(delta, job.head, job.strip);
  auto prepare = [&](int row) {
    Pack d = columns.get(d_out, row);
    columns.prepare(row, columns.get(delta.v, row));
    return [&, row, d](bool is_real) {
      Pack read = stage().output(1, columns.count);
      float term = 0;
      UNROLLED(i, PACK) term += d[i] * read[i];
      term = over_lanes<8>(term, Sum());
      if (!is_real) return;
      store(notes.values_of(job.in_turn, row) + columns.col, columns.count, stage().output(0, columns.count));
      if (Stage::col() == 0) notes.terms_of(job.in_turn, row, job.strip).decay = term;
    };
  };
  auto anchor = [&](int row) { columns.lines.save({notes.anchor_states.row(notes.anchor_of(job.in_turn, row))}); };
  job.run(columns.lines, prepare, [&](int row) { columns.step(row); }, notes.interval, anchor);
}

KERNEL(value_gradients, SCAN_BOUND, Delta delta, Walk walk, Activations d_out, Notes notes, Activations d_v) {
  await_inputs();
  Job<true> job(walk);
  Columns columns(delta, job.head, job.strip);
  auto prepare = [&](int row) {
    Pack v = columns.get(delta.v, row), recalled = load(notes.values_of(job.in_turn, row) + columns.col, columns.count);
    float beta = columns.prepare(row, columns.get(d_out, row)).beta;
    return [&, row, v, recalled, beta](bool is_real) {
      Pack later = stage().output(0, columns.count), d_written = stage().output(1, columns.count), written, by_v;
      float lost = 0, by_beta = 0;
      UNROLLED(i, PACK) {
        written[i] = beta * (v[i] - recalled[i]);
        by_v[i] = beta * d_written[i];
        lost += by_v[i] * recalled[i] + written[i] * later[i];
        by_beta += d_written[i] * (v[i] - recalled[i]);
      }
      lost = over_lanes<8>(lost, Sum());
      by_beta = over_lanes<8>(by_beta, Sum());
      if (!is_real) return;
      columns.put(d_v, row, by_v);
      store(notes.values_of(job.in_turn, row) + columns.col, columns.count, written);
      Terms& terms = notes.terms_of(job.in_turn, row, job.strip);
      if (Stage::col() == 0) terms = {terms.decay - lost, by_beta};
    };
  };
  auto anchor = [&](int row) {
    int index = notes.anchor_of(job.in_turn, row);
    float slope = columns.lines.overlap({notes.anchor_states.row(index)});
    if (lane() == 0 && !columns.lines.is_idle()) notes.anchor_slopes.row(index)[columns.lines.first / 16] = slope;
  };
  job.run(columns.lines, prepare, [&](int row) { columns.step_back(row); }, notes.interval, anchor);
}

// Scans a strip of the state's rows, and adds to the gradients by the scaled unit queries and by the unit keys.
// Going down, the lines hold S. Going back, they hold F, and only the keys get anything.
template <bool BACKWARDS>
INLINE void scan_rows(const Delta& delta, const Walk& walk, Activations d_out, Notes notes, const Delta& d_delta) {
  await_inputs();
  Job<BACKWARDS> job(walk);
  Lines lines(delta.key_dim, job.strip);
  int col = job.strip * STRIP + Stage::col(), count = delta.key_dim - col;
  auto add_to = [&](Activations x, int row, const Pack& term) {
    Real* at = delta.of_key_head(x, row, job.head) + col;
    Pack sum = load(at, count);
    UNROLLED(i, PACK) sum[i] += term[i];
    store(at, count, sum);
  };
  auto prepare = [&](int row) {
    Vector written(notes.values_of(job.in_turn, row), delta.value_dim);
    Vector d(delta.of_value_head(d_out, row, job.head), delta.value_dim);
    written.stage_as(0);
    d.stage_as(1);
    Vector(delta.of_value_head(d_delta.v, row, job.head), delta.value_dim).stage_as(2);
    // The gradient by q·k, through which a token reads what it has just written.
    float d_match = written.dot(d);
    Token token(delta, row, job.head);
    stage().set_input(0, token.k.in_strip(job.strip));
    if (BACKWARDS) stage().set_input(1, token.q.in_strip(job.strip));
    return [&, row, d_match](bool is_real) {
      if (!is_real) return;
      Pack sum = stage().output(0, count), partner = load(stage().inputs[BACKWARDS][Stage::row()] + Stage::col(), PACK);
      UNROLLED(i, PACK) sum[i] += d_match * partner[i];
      add_to(BACKWARDS ? d_delta.k : d_delta.q, row, sum);
      if (!BACKWARDS) add_to(d_delta.k, row, stage().output(1, count));
    };
  };
  job.run(lines, prepare, [&](int row) {
    auto written = stage().vectors[0][row], d = stage().vectors[1][row], d_v = stage().vectors[2][row];
    float k = stage().inputs[0][row][Lines::own()];
    if (BACKWARDS) {
      stage().set_outputs(row, lines.dot(written), 0);
      lines.add(d, stage().inputs[1][row][Lines::own()]);
      lines.add(d_v, -k);
      lines.decay(stage().decay[row]);
    } else {
      lines.decay(stage().decay[row]);
      float by_q = lines.dot(d), by_k = -lines.dot(d_v);
      lines.add(written, k);
      stage().set_outputs(row, by_q, by_k);
    }
  });
}

KERNEL(reading_gradients, SCAN_BOUND, Delta delta, Walk walk, Activations d_out, Notes notes, Delta d_delta) {
  scan_rows<false>(delta, walk, d_out, notes, d_delta);
}

KERNEL(writing_gradients, SCAN_BOUND, Delta delta, Walk walk, Activations d_out, Notes notes, Delta d_delta) {
  scan_rows<true>(delta, walk, d_out, notes, d_delta);
}

// A block for each head of the turn. The gradient by a token's log-decay is the sum of the terms in its subtree.
// Their rounding would add up along a branch, so the sum stops at the nearest anchors, and takes their gradients.
KERNEL(gate_gradients, 1024, Delta delta, Walk walk, Notes notes, Delta d_delta) {
  await_inputs();
  Tree tree = walk.tree;
  int head = walk.head(blockIdx.x);
  auto terms_of = [&](int row) {
    Terms first = notes.terms_of(blockIdx.x, row, 0);
    Terms second = delta.value_dim > STRIP ? notes.terms_of(blockIdx.x, row, 1) : Terms{};
    return Terms{first.decay + second.decay, first.beta + second.beta};
  };

  double *before = notes.running_sums + blockIdx.x * (tree.rows + 1), sum = 0;
  int share = ceil_div(tree.rows, blockDim.x), start = threadIdx.x * share, end = min(start + share, tree.rows);
  for (int row = start; row < end; row++) sum += terms_of(row).decay;
  sum = sum_before(sum);
  if (threadIdx.x == 0) before[0] = 0;
  for (int row = start; row < end; row++) before[row + 1] = sum += terms_of(row).decay;
  __syncthreads();

  float by_log_rate = 0, by_bias = 0;
  for (int row = threadIdx.x; row < tree.rows; row += blockDim.x) {
    auto next_anchor = [&](int row) { return ceil_div(row, notes.interval) * notes.interval; };
    double subtree = before[tree.ends[row]] - before[row];
    for (int anchor = next_anchor(row); anchor < tree.ends[row]; anchor = next_anchor(tree.ends[anchor])) {
      Pack slopes = load(notes.anchor_slopes.row(notes.anchor_of(blockIdx.x, anchor)), ceil_div(delta.value_dim, 16));
      float slope = 0;
      UNROLLED(i, PACK) slope += slopes[i];
      subtree += slope - (before[tree.ends[anchor]] - before[anchor]);
    }
    float d_log_decay = subtree;
    Gates gates(delta, row, head);
    float d_a = d_log_decay * gates.rate * sigmoid(gates.biased);
    set(d_delta.a.row(row)[head], d_a);
    set(d_delta.b.row(row)[head], terms_of(row).beta * gates.beta * (1 - gates.beta));
    by_log_rate += d_log_decay * gates.log_decay();
    by_bias += d_a;
  }
  by_log_rate = over_block(by_log_rate, Sum());
  by_bias = over_block(by_bias, Sum());
  if (threadIdx.x == 0) d_delta.decay[head] += by_log_rate, d_delta.decay[delta.a.cols + head] += by_bias;
}

// Takes the gradients back through the scaling to unit length, in place. A block has STAGED_ROWS rows of one key head:
// of the queries if `blockIdx.z` is 0, and else of the keys.
KERNEL(unit_gradients, SCAN_THREADS, Delta delta, Delta d_delta) {
  await_inputs();
  int row = blockIdx.x * STAGED_ROWS + Stage::row(), head = blockIdx.y * delta.group;
  int len = row < delta.q.rows ? delta.key_dim : 0;
  Real* at = delta.of_key_head(blockIdx.z ? d_delta.k : d_delta.q, row, head);
  Vector unit(delta.of_key_head(blockIdx.z ? delta.k : delta.q, row, head), len), d(at, len);
  float inverse = delta.inverse_length(unit), factor = blockIdx.z ? inverse : inverse * delta.query_scale();
  unit.multiply(inverse);
  float along = unit.dot(d);
  UNROLLED(s, 2) {
    UNROLLED(i, PACK) d.strips[s][i] = factor * (d.strips[s][i] - along * unit.strips[s][i]);
    store(at + s * STRIP + Stage::col(), len - s * STRIP - Stage::col(), d.strips[s]);
  }
}
