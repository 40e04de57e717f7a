// Attention for a few queries, which reads a cache where it lies; and rotary positions by themselves.
#include "attention.h"

namespace {

// `Count` query heads that share their keys and values, so that each is read once.
template <Index Count>
void attend(const Attention& a, Index b, Index query, Index head, float* q, float* scores) {
  const Index dim = a.dim, first = a.first_key(b, query), keys = a.end_key(query) - first;
  const Index stride = round_up(keys, kLanes), key_stride = a.k.token_stride, value_stride = a.v.token_stride;
  const Array k = a.k.at(b, first, head / a.group()), v = a.v.at(b, first, head / a.group());
  for (Index h = 0; h < Count; h++) copy(a.q.at(b, query, head + h), floats(q + h * dim), dim);
  for (Index key = 0; key < keys; key++) {
    Floats dots[Count] = {};
    for_lanes(dim, [&](Index d, Index n) INLINED {
      __builtin_prefetch((k + ((key + 8) * key_stride + d)).data);
      __builtin_prefetch((v + (key * value_stride + d)).data, 0, 2);
      Floats values = k.get(key * key_stride + d, n);
      UNROLLED for (Index h = 0; h < Count; h++) dots[h] += load(q + h * dim + d, n) * values;
    });
    UNROLLED for (Index h = 0; h < Count; h++) scores[h * stride + key] = sum_of(dots[h]) * float(a.scale);
  }
  float shares[Count];
  for (Index h = 0; h < Count; h++) {
    float* row = scores + h * stride;
    std::fill(row + keys, row + stride, -INFINITY);
    Floats tops = splat(-INFINITY), total{};
    for (Index j = 0; j < stride; j += kLanes) tops = maximum(tops, load(row + j));
    const float top = max_of(tops);
    for (Index j = 0; j < stride; j += kLanes) {
      store(row + j, exponential(load(row + j) - top));
      total += load(row + j);
    }
    shares[h] = 1 / sum_of(total);
    if (a.log_sums) a.log_sums[a.row(b, head + h, query)] = top - std::log(shares[h]);
  }
  for_lanes(dim, [&](Index d, Index n) INLINED {
    Floats sums[Count] = {};
    for (Index key = 0; key < keys; key++) {
      Floats values = v.get(key * value_stride + d, n);
      UNROLLED for (Index h = 0; h < Count; h++) sums[h] += scores[h * stride + key] * values;
    }
    UNROLLED for (Index h = 0; h < Count; h++) a.out.at(b, query, head + h).set(d, sums[h] * shares[h], n);
  });
}

}  // namespace

// No dropout and no rotation. The operands are used as they are, and the arithmetic is float32.
EXPORT thin_attention(const Attention* problem) {
  const Attention& a = *problem;
  const Index rows = a.batch * a.queries * a.heads;
  return guarded([&] {
    parallel_ranges(rows, threads_for(rows * a.keys * a.dim / 2), [&](Index begin, Index end, Index) {
      Buffer<float> q(4 * a.dim), scores(4 * round_up(a.keys, kLanes));
      constexpr decltype(&attend<1>) kernels[] = {attend<1>, attend<2>, attend<3>, attend<4>};
      for (Index row = begin, count; row < end; row += count) {
        const Index head = row % a.heads, token = row / a.heads;
        count = std::min({Index(4), end - row, a.group() - head % a.group()});
        kernels[count - 1](a, token / a.queries, token % a.queries, head, q, scores);
      }
    });
  });
}

// A whole decoding step: the new keys are rotated and stored with the values in the cache's last columns.
EXPORT cached_attention(const Attention* problem, const Heads* keys, const Heads* values) {
  Attention a = *problem;
  for (Index b = 0; b < a.batch; b++)
    for (Index token = 0, column = a.keys - a.queries; token < a.queries; token++, column++) {
      for (Index h = 0; h < a.heads; h++) copy_rotated(a, b, token, 1, a.q.at(b, token, h), a.out.at(b, token, h));
      for (Index h = 0; h < a.kv_heads; h++) {
        copy_rotated(a, b, token, 1, keys->at(b, token, h), a.k.at(b, column, h));
        copy(values->at(b, token, h), a.v.at(b, column, h), a.dim);
      }
    }
  a.q = a.out;  // A head's query is read before its result is written.
  return thin_attention(&a);
}

EXPORT rotary(Index batch, Index length, Index heads, Index dim, const Heads* x, const float* cos, const float* sin,
              Index angle_batch_stride, double sign, Array out) {
  return for_rows(batch * length, heads * dim, [=](Index row) {
    const Index b = row / length, token = row % length, angle = b * angle_batch_stride + token * (dim / 2);
    for (Index head = 0; head < heads; head++)
      rotate(x->at(b, token, head), cos + angle, sin + angle, sign, dim / 2, out + (row * heads + head) * dim);
  });
}
