// Chooses each token's experts, and sorts the choices by expert. No count leaves the device.
#include "common.cuh"

constexpr int UNCHOSEN = -1;

// As `Routing` in cohort-ops.
struct Routing {
  View<int> choices;
  int *starts, *row_of_choice, *choice_of_row, *token_of_row;
  int keeps_choices, renormalises;
};

struct alignas(8) Choice {
  int expert;
  float weight;
};

// Greater for a higher logit, and among equals for the lower expert. NaN has a rank too, so that a row which only pads a
// pass still chooses experts that exist.
INLINE unsigned long long rank_of(float logit, int expert) {
  unsigned bits = __float_as_uint(logit);
  return (unsigned long long)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | unsigned(MOST_EXPERTS - expert);
}

// A warp's softmax over the experts that count for one token. Lanes with no choice give a negative `chosen`.
struct Shares {
  const Real* logits;
  float peak = LOWEST, total = 0;

  INLINE Shares(Activations all, int token, int chosen, bool only_chosen) : logits(all.row(token)) {
    int first = only_chosen ? chosen : lane(), end = !only_chosen ? all.cols : chosen < 0 ? chosen : chosen + 1;
    for (int expert = first; expert < end; expert += 32) peak = fmaxf(peak, widen(logits[expert]));
    peak = over_lanes(peak, Max());
    for (int expert = first; expert < end; expert += 32) total += fast_exp(widen(logits[expert]) - peak);
    total = over_lanes(total, Sum());
  }

  INLINE float of(int expert) const { return fast_exp(widen(logits[expert]) - peak) / total; }
};

// A warp for each token, and a lane for each of its choices. Lists all choices by their numbers.
KERNEL(choose_experts, THREADS, Activations logits, Routing routing, Choice* list) {
  await_inputs();
  int token = blockIdx.x * warps() + warp(), k = routing.choices.cols;
  if (token >= logits.rows) return;
  int* choices = routing.choices.row(token);
  int chosen = routing.keeps_choices && lane() < k ? choices[lane()] : UNCHOSEN;
  if (of_lane(chosen, 0) == UNCHOSEN) {
    unsigned long long last = ~0ull;
    for (int j = 0; j < k; j++) {
      unsigned long long best = 0;
      for (int expert = lane(); expert < logits.cols; expert += 32) {
        unsigned long long rank = rank_of(widen(logits.row(token)[expert]), expert);
        if (rank < last) best = max(best, rank);
      }
      last = over_lanes(best, Max());
      if (lane() == j) choices[j] = chosen = MOST_EXPERTS - int(unsigned(last));
    }
  }
  Shares shares(logits, token, chosen, routing.renormalises);
  if (lane() < k) list[token * k + lane()] = {chosen, shares.of(chosen)};
}

// A block for each expert. Each warp counts in a stretch of the list, and then places the expert's choices from it.
KERNEL(group_choices, 1024, const Choice* list, Routing routing, Activations weights) {
  await_inputs();
  int expert = blockIdx.x, stretch = ceil_div(weights.rows, blockDim.x) * 32;
  int start = warp() * stretch, end = min(start + stretch, weights.rows), lower = 0, own = 0;
#pragma unroll 8
  for (int i = start + lane(); i < end; i += 32) lower += list[i].expert < expert, own += list[i].expert == expert;
  lower = over_block(lower, Sum());
  int row = lower + of_lane(sum_before(own), 0);
  if (threadIdx.x == 0) routing.starts[expert] = lower;
  if (threadIdx.x == 0 && expert == 0) routing.starts[gridDim.x] = weights.rows;

  constexpr int AT_ONCE = 4;
  for (int base = start; base < end; base += 32 * AT_ONCE) {
    // Every load starts before any is used.
    Choice choices[AT_ONCE];
    UNROLLED(j, AT_ONCE) choices[j] = base + 32 * j + lane() < end ? list[base + 32 * j + lane()] : Choice{UNCHOSEN, 0};
    UNROLLED(j, AT_ONCE) {
      unsigned found = lanes_where(choices[j].expert == expert);
      if (choices[j].expert == expert) {
        int number = base + 32 * j + lane(), place = row + __popc(found & ((1u << lane()) - 1));
        routing.row_of_choice[number] = place;
        routing.choice_of_row[place] = number;
        routing.token_of_row[place] = number / routing.choices.cols;
        set(*weights.row(place), choices[j].weight);
      }
      row += __popc(found);
    }
  }
}

// A warp for each token.
KERNEL(route_backward, THREADS, Activations logits, Routing routing, Activations d_weights, Activations d_logits) {
  await_inputs();
  int token = blockIdx.x * warps() + warp(), k = routing.choices.cols;
  if (token >= logits.rows) return;
  int chosen = lane() < k ? routing.choices.row(token)[lane()] : UNCHOSEN;
  Shares shares(logits, token, chosen, routing.renormalises);
  float share = lane() < k ? shares.of(chosen) : 0;
  float d_share = lane() < k ? widen(*d_weights.row(routing.row_of_choice[token * k + lane()])) : 0;
  float mean = over_lanes(share * d_share, Sum());
  for (int expert = lane(); expert < logits.cols; expert += 32) {
    set(d_logits.row(token)[expert], routing.renormalises ? 0 : -shares.of(expert) * mean);
  }
  __syncwarp();
  if (lane() < k) set(d_logits.row(token)[chosen], share * (d_share - mean));
}

// `start` may be `out`, or have no rows.
KERNEL(sum_choices, THREADS, Activations x, const int* row_of_choice, Activations start, Activations out) {
  await_inputs();
  Place place(out.rows, out.cols);
  if (!place.is_inside) return;
  int k = x.rows / out.rows;
  Pack sum = start.rows ? place.get(start) : Pack{};
  for (int j = 0; j < k; j++) {
    Pack term = load(x.row(row_of_choice[place.row * k + j]) + place.col, place.count);
    UNROLLED(i, PACK) sum[i] += term[i];
  }
  place.put(out, sum);
}
