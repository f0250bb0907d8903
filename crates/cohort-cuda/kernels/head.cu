// What becomes of a row of logits: a log-probability, its gradient, or a drawn token. A block takes each row.
#include "common.cuh"

// As in cohort-ops.
struct Score {
  float logp, entropy, log_sum;
};
struct Slope {
  float logp, entropy;
};
struct Draw {
  float temperature, top_p;
  unsigned top_k;
  float min_p;
  unsigned random;

  INLINE double quantile() const { return (random + 0.5) / 0x1p32; }

  INLINE void again() {
    random += 0x9e3779b9u;
    random = (random ^ random >> 16) * 0x85ebca6bu;
    random = (random ^ random >> 13) * 0xc2b2ae35u;
    random ^= random >> 16;
  }
};

// A range of ids is cut into a piece for each warp. All but the last have this length.
INLINE int piece_len(int start, int end) {
  int len = ceil_div(end - start, warps());
  return len > PACK ? ceil_div(len, PACK) * PACK : len;
}

// Shows this thread's share of `row[start..end]`, which lies in its warp's piece, to `visit(id, pack, count)`.
// Two loads are in flight at a time.
template <class Visit> INLINE void each_pack(const Real* row, int start, int end, Visit visit) {
  int piece = piece_len(start, end);
  start += warp() * piece;
  end = min(start + piece, end);
  for (int id = start + lane() * PACK; id < end; id += 2 * 32 * PACK) {
    int next = id + 32 * PACK;
    Pack first = load(row + id, end - id), second = load(row + next, end - next);
    // The usual case is spelt out so that it compiles without a test for each value.
    if (end - next >= PACK) {
      visit(id, first, PACK);
      visit(next, second, PACK);
    } else {
      visit(id, first, end - id);
      if (next < end) visit(next, second, end - next);
    }
  }
}

// With each logit as `x = (logit - peak) * scale`: the sum of exp(x), and of x exp(x).
struct Softmax {
  float scale, peak = LOWEST, total = 0, moment = 0;

  INLINE float shifted(float logit) const { return (logit - peak) * scale; }
  INLINE float logp(float logit) const { return shifted(logit) - logf(total); }

  INLINE void raise_peak(float higher) {
    float shift = fmaxf((peak - higher) * scale, LOWEST), factor = fast_exp(shift);
    moment = factor * moment + factor * shift * total;
    total *= factor;
    peak = higher;
  }

  // Takes in `row[start..end]`. Every thread holds the whole result, before and after. Gives its own term of `total`.
  INLINE float add(const Real* row, int start, int end) {
    if (threadIdx.x) total = moment = 0;
    each_pack(row, start, end, [&](int, const Pack& logits, int count) {
      float highest = peak;
      UNROLLED(i, PACK) if (i < count) highest = fmaxf(highest, logits[i]);
      raise_peak(highest);
      UNROLLED(i, PACK) if (i < count) {
        float x = shifted(logits[i]), weight = fast_exp(x);
        total += weight;
        moment += weight * x;
      }
    });
    raise_peak(over_block(peak, Max(), LOWEST));
    float term = total;
    total = over_block(total, Sum());
    moment = over_block(moment, Sum());
    return term;
  }
};

KERNEL(log_probs, 1024, Activations logits, const int* tokens, float scale, Score* scores) {
  await_inputs();
  const Real* row = logits.row(blockIdx.x);
  Softmax softmax{scale};
  softmax.add(row, 0, logits.cols);
  if (threadIdx.x) return;
  float log_total = logf(softmax.total), logp = softmax.logp(widen(row[tokens[blockIdx.x]]));
  scores[blockIdx.x] = {logp, log_total - softmax.moment / softmax.total, softmax.peak * scale + log_total};
}

KERNEL(log_probs_backward, 1024, Activations logits, const int* tokens, float scale, const Score* scores,
       const Slope* slopes) {
  await_inputs();
  Real* row = logits.row(blockIdx.x);
  Score score = scores[blockIdx.x];
  Slope slope = slopes[blockIdx.x];
  int token = tokens[blockIdx.x];
  // Measured from the target, whose log-probability is known exactly: `log_sum` is large and so has fewer digits.
  float target = widen(row[token]);
  __syncthreads();
  each_pack(row, 0, logits.cols, [&](int id, Pack pack, int count) {
    UNROLLED(i, PACK) {
      float logp = (pack[i] - target) * scale + score.logp, own = id + i == token ? slope.logp : 0;
      pack[i] = scale * (own - fast_exp(logp) * (slope.logp + slope.entropy * (logp + score.entropy)));
    }
    store(row + id, count, pack);
  });
}

constexpr float UNKNOWN = -1;

// The first id at which the running sum of `weight(id, logit)` reaches `goal(sum of all)`. Never one of weight 0.
// Each round cuts the range into a piece for each warp, and goes on in one of them. The first round need not read the
// row if the caller knows the `sum` of this thread's share.
template <class Weight, class Goal>
INLINE int locate(const Real* row, int len, Weight weight, Goal goal, float sum = UNKNOWN) {
  __shared__ float sums[32];
  int start = 0, end = len;
  double missing = 0;
  for (; end - start > 1; sum = UNKNOWN) {
    if (sum == UNKNOWN) {
      sum = 0;
      each_pack(row, start, end, [&](int id, const Pack& logits, int count) {
        UNROLLED(i, PACK) if (i < count) sum += weight(id + i, logits[i]);
      });
    }
    sum = over_lanes(sum, Sum());
    __syncthreads();
    if (lane() == 0) sums[warp()] = sum;
    __syncthreads();

    // Lane w looks at piece w.
    double own = lane() < warps() ? sums[lane()] : 0, through = own;
    for (int gap = 1; gap < 32; gap *= 2) {
      double earlier = of_lane(through, max(lane() - gap, 0));
      if (lane() >= gap) through += earlier;
    }
    if (end - start == len) missing = goal(of_lane(through, 31));
    unsigned weighty = lanes_where(own > 0), enough = lanes_where(own > 0 && through >= missing);
    int chosen = enough ? __ffs(enough) - 1 : 31 - __clz(weighty | 1);
    missing -= of_lane(through - own, chosen);
    int piece = piece_len(start, end);
    start += chosen * piece;
    end = min(start + piece, end);
  }
  return start;
}

// The ids that may be drawn: those above a logit, and those at it up to an id.
struct Kept {
  float logit;
  int last_id;

  INLINE bool has(int id, float other) const { return other > logit || (other == logit && id <= last_id); }
};

constexpr int RANK_BITS = 8 * sizeof(Real);

// Orders as the logits do.
INLINE unsigned rank_of(float logit) {
  unsigned bits = __float_as_uint(logit + 0.0f);
  return (bits >> 31 ? ~bits : bits | 1u << 31) >> (32 - RANK_BITS);
}

INLINE float logit_of(unsigned rank) {
  unsigned bits = rank << (32 - RANK_BITS);
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits & ~0u << (32 - RANK_BITS));
}

// The `k` likeliest. The last one's logit is found four bits at a time, so nothing is sorted.
INLINE Kept likeliest(const Real* row, int len, int k) {
  unsigned rank = 0;
  int missing = k;
  for (int shift = RANK_BITS - 4; shift >= 0; shift -= 4) {
    int counts[16] = {};
    each_pack(row, 0, len, [&](int, const Pack& logits, int count) {
      UNROLLED(i, PACK) {
        unsigned digit = (rank_of(logits[i]) ^ rank) >> shift;
        if (digit >= 16 || i >= count) continue;
        UNROLLED(d, 16) if (d == digit) counts[d]++;
      }
    });
    UNROLLED(d, 16) counts[d] = over_block(counts[d], Sum());
    unsigned chosen = 0;
    int left = missing;
    UNROLLED(d, 16) if (counts[15 - d] > 0 && left > 0) chosen = 15 - d, missing = left, left -= counts[15 - d];
    rank |= chosen << shift;
  }
  float logit = logit_of(rank);
  auto is_tied = [&](int, float other) { return float(other == logit); };
  return {logit, locate(row, len, is_tied, [&](double) { return missing; })};
}

KERNEL(sample, 1024, Activations logits, const Draw* draws, int decodable, int* tokens, float* logp) {
  await_inputs();
  const Real* row = logits.row(blockIdx.x);
  Draw draw = draws[blockIdx.x];
  Softmax softmax{draw.temperature == 0 ? 1 : 1 / draw.temperature};
  float own_weight = softmax.add(row, 0, decodable);
  auto weight = [softmax](float logit) { return fast_exp(softmax.shifted(logit)); };

  int token;
  if (draw.temperature == 0) {
    auto is_peak = [&](int, float logit) { return float(logit == softmax.peak); };
    token = locate(row, decodable, is_peak, [](double) { return 1; });
  } else {
    Kept kept{LOWEST, decodable};
    bool has_top_k = draw.top_k > 0 && draw.top_k < decodable;
    if (has_top_k) kept = likeliest(row, decodable, draw.top_k);
    float least = LOWEST;
    auto kept_weight = [&](int id, float logit) {
      return kept.has(id, logit) && softmax.shifted(logit) >= least ? weight(logit) : 0;
    };
    double mass = softmax.total;
    auto at_quantile = [&](double all) { return draw.quantile() * (mass = all); };
    if (has_top_k && draw.top_p < 1) locate(row, decodable, kept_weight, at_quantile);
    double nucleus = draw.top_p * mass;
    if (draw.min_p > 0) least = logf(draw.min_p);
    bool keeps_all = !has_top_k && draw.min_p == 0;
    token = locate(row, decodable, kept_weight, at_quantile, keeps_all ? own_weight : UNKNOWN);
    // One pass weighs the likelier tokens, and draws among them in case they weigh too much.
    while (draw.top_p < 1) {
      kept = {widen(row[token]), token - 1};
      draw.again();
      mass = 0;
      int next = locate(row, decodable, kept_weight, at_quantile);
      if (!(mass > 0 && mass >= nucleus)) break;
      token = next;
    }
  }
  if (decodable < logits.cols) softmax.add(row, decodable, logits.cols);
  if (threadIdx.x == 0) tokens[blockIdx.x] = token, logp[blockIdx.x] = softmax.logp(widen(row[token]));
}
