// What surrounds a linear layer's products.
#include "activation.h"
#include "runtime.h"

EXPORT activate_all(Index size, Array before, Activation activation, Array out) {
  return for_elements(size, [=](Index i, Index n) INLINED {
    out.set(i, activate(activation, before.get(i, n)).value, n);
  });
}

// The gradient before the activation goes to `out`, and its sum over rows to `bias_gradient`. Either may be absent.
EXPORT unfinish_linear(Index rows, Index width, Array gradient, Array before, Activation activation, Array out,
                       float* bias_gradient, Index accumulate) {
  return guarded([&] {
    Index threads = threads_for(rows * width);
    ColumnSums sums(threads, width);
    parallel_ranges(rows, threads, [=, &sums](Index begin, Index end, Index part) {
      float* sum = sums.of(part);
      for (Index row = begin; row < end; row++) {
        Array from = gradient + row * width, input = before + row * width, to = out + row * width;
        for_lanes(width, [=](Index i, Index n) INLINED {
          Floats g = from.get(i, n);
          if (input) g *= activate(activation, input.get(i, n)).slope;
          if (to) to.set(i, g, n);
          if (bias_gradient) add_to(sum + i, g);
        });
      }
    });
    sums.write(bias_gradient, accumulate);
  });
}
