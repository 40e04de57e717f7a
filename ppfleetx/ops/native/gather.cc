// Gathering rows. Each row of a result is summed by one thread, in a fixed order.
#include "runtime.h"

// out[i] is the sum of scales[j] * x[sources[j]] over j from offsets[i] to offsets[i + 1]. `scales` may be absent.
EXPORT sum_rows(Index rows, Index width, const Index* offsets, const Index* sources, const float* scales, Array x,
                Array out) {
  return for_rows(rows, width, [=](Index row) {
    const Array to = out + row * width;
    const Index first = offsets[row], end = offsets[row + 1];
    for_lanes(width, [&, sources = sources, scales = scales, x = x, width = width](Index i, Index n) INLINED {
      Floats sum{};
      for (Index j = first; j < end; j++) sum += (scales ? scales[j] : 1.f) * x.get(sources[j] * width + i, n);
      to.set(i, sum, n);
    });
  });
}

// out[i] is the dot product of a[i] and b[sources[i]].
EXPORT dot_rows(Index rows, Index width, Array a, const Index* sources, Array b, float* out) {
  return for_rows(rows, width, [=](Index row) {
    const Array left = a + row * width, right = b + sources[row] * width;
    Floats sum{};
    for_lanes(width, [&](Index i, Index n) INLINED { sum += left.get(i, n) * right.get(i, n); });
    out[row] = sum_of(sum);
  });
}
