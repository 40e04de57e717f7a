// Grouped matmuls: rows offsets[i] to offsets[i + 1] meet matrix i of a stack.
#include <atomic>
#include <vector>

#include "activation.h"
#include "runtime.h"

EXPORT multiply(Index m, Index n, Index k, Array a, Index a_stride, Index a_transposed, Array b, Index b_stride,
                Index b_transposed, float* c, Index c_stride, Index accumulate);
EXPORT linear(Index m, Index n, Index k, Array x, Array weight, Index transposed, const float* bias,
              Activation activation, Array before, Array out);
EXPORT thin_linear(Index m, Index n, Index k, Array x, Array weight, Index transposed, const float* bias,
                   Activation activation, Array before, Array out);

namespace {

// Calls body(group, first row, rows) for each group that has rows. A small matmul is not worth dividing, so threads take
// whole groups, the largest first. The sizes alone decide which those are, so a result does not depend on timing.
template <class Body>
int for_groups(Index groups, const Index* offsets, Index row_work, Body body) {
  auto rows = [=](Index group) { return offsets[group + 1] - offsets[group]; };
  auto run = [&](Index group) {
    if (int status = body(group, offsets[group], rows(group))) throw Status(status);
  };
  return guarded([&] {
    const Index threads = threads_for(offsets[groups] * row_work / 32);
    std::vector<Index> small;
    for (Index group = 0; group < groups; group++)
      if (4 * threads * rows(group) > offsets[groups]) run(group);
      else if (rows(group)) small.push_back(group);
    std::sort(small.begin(), small.end(), [&](Index a, Index b) { return rows(a) > rows(b); });
    std::atomic<size_t> taken{0};
    parallel(threads, [&](Index) {
      const OneThread alone;
      for (size_t next; (next = taken++) < small.size();) run(small[next]);
    });
  });
}

}  // namespace

// As `linear`. Groups of up to `most_thin` rows go to `thin_linear`.
EXPORT grouped_linear(Index groups, const Index* offsets, Index most_thin, Index n, Index k, Array x, Array weight,
                      Index transposed, const float* bias, Activation activation, Array before, Array out) {
  return for_groups(groups, offsets, n * k, [=](Index group, Index at, Index m) {
    return (m <= most_thin ? thin_linear : linear)(m, n, k, x + at * k, weight + group * n * k, transposed,
                                                   bias ? bias + group * n : nullptr, activation, before + at * n,
                                                   out + at * n);
  });
}

// out[i] (+)= the transpose of group i's `x`, times its `gradient`.
EXPORT grouped_weight_gradient(Index groups, const Index* offsets, Index n, Index k, Array x, Array gradient, float* out,
                               Index accumulate) {
  for (Index group = 0; !accumulate && group < groups; group++)
    if (offsets[group] == offsets[group + 1]) std::fill_n(out + group * n * k, n * k, 0.f);
  return for_groups(groups, offsets, n * k, [=](Index group, Index at, Index m) {
    return multiply(k, n, m, x + at * k, k, true, gradient + at * n, n, false, out + group * n * k, n, accumulate);
  });
}
