// Cross-entropy on one chunk of logits, whose memory is reused for their gradient.
//
// The gradient is weight * (softmax - one_hot). The first pass leaves exp(logit - largest) in each row. Scaling by
// `sum` turns the gradient into (those values - sum * one_hot) * weight / sum, so the second pass changes one element
// of a row and leaves the factor weight / sum to the caller, who applies it to the far smaller hidden states.
#include "runtime.h"

// `exponentials` is absent or starts where `logits` does; in either type its rows start where theirs do. A label
// outside [0, width) belongs to another rank, and gives `picked` 0.
EXPORT softmax_rows(Index rows, Index width, const float* logits, Index stride, const Index* labels, Array exponentials,
                    float* largest, float* log_sums, float* picked) {
  return for_rows(rows, 4 * width, [=](Index row) {
    const float* from = logits + row * stride;
    const Array to = {exponentials ? (void*)from : nullptr, exponentials.type};
    picked[row] = labels[row] >= 0 && labels[row] < width ? from[labels[row]] : 0;
    Floats tops = splat(-INFINITY), sum{};
    for_lanes(width, [&](Index i, Index n) INLINED {
      tops = maximum(tops, first_lanes(load(from + i, n), n, -INFINITY));
    });
    const float top = max_of(tops);
    for_lanes(width, [&](Index i, Index n) INLINED {
      Floats value = first_lanes(exponential(load(from + i, n) - top), n);
      sum += value;
      if (to) to.set(i, value, n);
    });
    largest[row] = top;
    log_sums[row] = top + std::log(sum_of(sum));
  });
}

// `log_sums` now covers the whole vocabulary. `stride` counts float32 elements.
EXPORT softmax_gradient(Index rows, Index width, Array exponentials, Index stride, const Index* labels,
                        const float* largest, const float* log_sums, const float* picked, const float* weights,
                        float* factors) {
  return for_rows(rows, 1, [=](Index row) {
    const Array values = {(float*)exponentials.data + row * stride, exponentials.type};
    float sum = std::exp(log_sums[row] - largest[row]);
    if (sum > 1e12f) {  // another rank holds far larger logits
      for_lanes(width, [&](Index i, Index n) INLINED { values.set(i, values.get(i, n) / sum, n); });
      sum = 1;
    }
    if (labels[row] >= 0 && labels[row] < width)
      values.set(labels[row], splat(sum * std::expm1(picked[row] - log_sums[row])), 1);
    factors[row] = weights[row] / sum;
  });
}

EXPORT scale_rows(Index rows, Index width, Array x, const float* factors, Array out) {
  return for_rows(rows, width, [=](Index row) {
    const Array from = x + row * width, to = out + row * width;
    for_lanes(width, [&, factor = factors[row]](Index i, Index n) INLINED { to.set(i, from.get(i, n) * factor, n); });
  });
}
