// The gradient's norm, and AdamW. A flat array can have more values than an `int` counts.
#include "common.cuh"

// As `AdamStep` in cohort-ops.
struct AdamStep {
  float gradient_scale, decay, mean_rate, variance_rate, step_size, deviation_scale, eps;
};

// Four values at a time: with f32, a warp then reads and writes without gaps.
template <class Visit> INLINE void each_quartet(long long len, Visit visit) {
  long long threads = gridDim.x * blockDim.x;
  for (long long at = 4 * (long long)(blockIdx.x * blockDim.x + threadIdx.x); at < len; at += 4 * threads) {
    visit(at, int(min(len - at, 4ll)));
  }
}

struct alignas(16) Quartet {
  float at[4];

  INLINE static Quartet of(const float* from, int count) {
    if (count == 4 && is_aligned(from)) return *(const Quartet*)from;
    Quartet quartet;
    UNROLLED(i, 4) quartet.at[i] = i < count ? from[i] : 0;
    return quartet;
  }

  INLINE void write(float* to, int count) const {
    if (count == 4 && is_aligned(to)) *(Quartet*)to = *this;
    else UNROLLED(i, 4) if (i < count) to[i] = at[i];
  }
};

// Leaves one sum for each block.
KERNEL(sum_of_squares, THREADS, const float* x, long long len, double* sums) {
  await_inputs();
  double sum = 0;
  each_quartet(len, [&](long long at, int count) {
    Quartet values = Quartet::of(x + at, count);
    UNROLLED(i, 4) sum += double(values.at[i]) * values.at[i];
  });
  sum = over_block(sum, Sum());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL(adamw, THREADS, float* weights, float* gradients, float* means, float* variances, long long len, AdamStep step) {
  await_inputs();
  each_quartet(len, [&](long long at, int count) {
    Quartet weight = Quartet::of(weights + at, count), gradient = Quartet::of(gradients + at, count);
    Quartet mean = Quartet::of(means + at, count), variance = Quartet::of(variances + at, count);
    UNROLLED(i, 4) {
      float g = gradient.at[i] * step.gradient_scale, &w = weight.at[i], &m = mean.at[i], &v = variance.at[i];
      m += step.mean_rate * (g - m);
      v += step.variance_rate * (g * g - v);
      w -= step.decay * w + step.step_size * m / (sqrtf(v) * step.deviation_scale + step.eps);
    }
    weight.write(weights + at, count);
    Quartet{}.write(gradients + at, count);
    mean.write(means + at, count);
    variance.write(variances + at, count);
  });
}
