// The gradient norm and AdamW.
#include "runtime.h"

namespace {

INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kLanes; i++) x[i] = std::sqrt(x[i]);
  return x;
}

double block_squares(Array x, Index size) {
  Floats sum{};
  for_lanes(size, [&](Index i, Index n) INLINED { sum += x.get(i, n) * x.get(i, n); });
  double total = sum_of(sum);
  if (total > 1e-20 && total < 1e30) return total;
  total = 0;  // squares that float32 cannot hold
  for_lanes(size, [&](Index i, Index n) INLINED {
    Floats values = x.get(i, n);
    for (int lane = 0; lane < kLanes; lane++) total += double(values[lane]) * values[lane];
  });
  return total;
}

}  // namespace

EXPORT add_squares(Index size, Array x, double* total) {
  constexpr Index kBlock = 1024;
  return guarded([&] {
    Index threads = threads_for(size / 4);
    Buffer<double> sums(threads);
    parallel_ranges(divide_up(size, kBlock), threads, [&](Index begin, Index end, Index part) {
      double sum = 0;
      for (Index i = begin * kBlock; i < end * kBlock; i += kBlock)
        sum += block_squares(x + i, std::min(kBlock, size - i));
      sums[part] = sum;
    });
    for (Index part = 0; part < threads; part++) *total += sums[part];
  });
}

EXPORT adamw(Index size, float* weight, const float* gradient, float* first, float* second, double lr, double beta1,
             double beta2, double epsilon, double decay, double beta1_pow, double beta2_pow, double gradient_scale) {
  const float keep1 = beta1, take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2, shrink = 1 - lr * decay;
  const float root = std::sqrt(1 - beta2_pow), step = lr * root / (1 - beta1_pow), floor = epsilon * root;
  const float scale = gradient_scale;
  return for_elements(size, [=](Index i, Index n) INLINED {
    Floats g = load(gradient + i, n) * scale;
    Floats m = keep1 * load(first + i, n) + take1 * g, v = keep2 * load(second + i, n) + take2 * g * g;
    store(first + i, m, n);
    store(second + i, v, n);
    store(weight + i, load(weight + i, n) * shrink - step * m / (square_root(v) + floor), n);
  });
}
