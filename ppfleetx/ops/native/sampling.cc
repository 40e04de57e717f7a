// Choosing and scoring tokens as generation/sampling.py does, in float64 too.
#include "runtime.h"

// A row of the table in generation/picking.py. A token below zero is to be chosen.
struct Pick {
  double row, token, temperature, top_k, top_p, draw, scored;
  double best, logprob, rank;  // `best` is NaN if any logit is
};

namespace {

constexpr Index kHalf = kLanes / 2, kBlock = 256;
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef int64_t Longs __attribute__((vector_size(4 * kLanes)));
typedef float HalfFloats __attribute__((vector_size(2 * kLanes)));

INLINE Doubles widened(const float* from) { return __builtin_convertvector(*(const HalfFloats*)from, Doubles); }

INLINE double total_of(Doubles x) {
  double total = 0;
  for (Index i = 0; i < kHalf; i++) total += x[i];
  return total;
}

// For x up to 0, and zero below e^-700.
INLINE Doubles wide_exponential(Doubles x) {
  const Doubles shifted = x * 1.4426950408889634 + 6755399441055744., whole = shifted - 6755399441055744.;
  const Doubles r = x - whole * 0.6931471803691238 - whole * 1.9082149292705877e-10;
  Doubles series{};
  double term = 1 / 479001600.;
  UNROLLED for (int n = 12; n >= 0; term *= n--) series = series * r + term;
  return x < -700. ? Doubles{} : series * (Doubles)(((Longs)shifted + 1023) << 52);
}

// One row, padded to whole blocks with minus infinity.
class Row {
 public:
  explicit Row(Index size) : size_(size), padded_(round_up(size, kBlock)), logits_(padded_), weights_(padded_) {
    std::fill(logits_ + size_, logits_ + padded_, -INFINITY);
  }

  void pick(const float* source, Pick& p) {
    Floats tops = splat(-INFINITY);
    Ints broken{};
    std::copy_n(source, size_, (float*)logits_);
    for (Index i = 0; i < padded_; i += kLanes) {
      const Floats x = load(logits_ + i);
      tops = maximum(tops, x), broken |= x != x;
    }
    p.best = best_ = max_of(tops) + sum_of((Floats)broken);
    if (!std::isfinite(best_)) return;
    const bool draws = p.token < 0 && p.temperature > 0;
    const double normaliser = p.scored ? weigh(1, -INFINITY) : 0;
    if (draws) {
      float least = -INFINITY;
      if (p.top_k > 0 && p.top_k < size_) least = cut([&](float x) { return count_from(x) >= p.top_k; });
      const bool is_weighed = p.scored && p.temperature == 1 && least == -INFINITY;
      double total = is_weighed ? normaliser : weigh(p.temperature, least);
      if (p.top_p < 1) {
        least = std::max(least, cut([&](float x) { return weight_from(x, 0, padded_) >= p.top_p * total; }));
        total = weight_from(least, 0, padded_);
      }
      p.token = find(least, p.draw * total);
    } else if (p.token < 0) {
      p.token = std::find(source, source + size_, best_) - source;
    }
    if (!p.scored) return;
    const float own = source[Index(p.token)];
    p.logprob = double(own) - best_ - std::log(normaliser);
    p.rank = 1 + count_from(std::nextafter(own, INFINITY));
  }

 private:
  double weigh(double temperature, float least) {
    Doubles total{};
    for (Index i = 0; i < padded_; i += kHalf) {
      const Doubles x = widened(logits_ + i), below = x - double(best_);
      total += *(Doubles*)(weights_ + i) = x >= double(least) ? wide_exponential(below / temperature) : Doubles{};
    }
    return total_of(total);
  }

  Index count_from(float least) const {
    Ints counts{};
    for (Index i = 0; i < padded_; i += kLanes) counts -= load(logits_ + i) >= least;
    Index count = 0;
    for (Index i = 0; i < kLanes; i++) count += counts[i];
    return count;
  }

  double weight_from(float least, Index begin, Index end) const {
    Doubles totals[4] = {};
    for (Index i = begin; i < end; i += 4 * kHalf)
      UNROLLED for (Index j = 0; j < 4; j++)
        totals[j] += widened(logits_ + i + j * kHalf) >= double(least) ? *(Doubles*)(weights_ + i + j * kHalf) : Doubles{};
    return total_of(totals[0] + totals[1] + totals[2] + totals[3]);
  }

  // The highest logit that leaves enough at or above it, by bisection over the floats in their order.
  template <class Enough>
  float cut(Enough enough) const {
    auto value = [](Index order) { return ((Floats)(Bits{} + uint32_t(order < 0 ? 0x80000000 - order : order)))[0]; };
    Index low = -0x7f800000, high = 0x7f800000;
    while (high - low > 1) (enough(value((low + high) / 2)) ? low : high) = (low + high) / 2;
    return value(low);
  }

  // The first token at which the weights pass `target`. If rounding leaves none, the last that has any weight.
  Index find(float least, double target) const {
    Index last = 0, token = 0;
    double before = 0, covered = 0;
    for (Index block = 0; block < padded_ && covered <= target; block += kBlock)
      if (const double weight = weight_from(least, block, block + kBlock)) last = block, before = covered, covered += weight;
    for (Index i = last; i < last + kBlock && before <= target; i++)
      if (logits_[i] >= least && weights_[i] > 0) token = i, before += weights_[i];
    return token;
  }

  const Index size_, padded_;
  const Buffer<float> logits_;
  const Buffer<double> weights_;
  float best_;
};

}  // namespace

EXPORT pick_tokens(const float* logits, Index size, Pick* picks, Index count) {
  return guarded([&] {
    parallel_ranges(count, std::min(count, threads_for(count * size)), [&](Index begin, Index end, Index) {
      Row row(size);
      for (Index i = begin; i < end; i++) row.pick(logits + Index(picks[i].row) * size, picks[i]);
    });
  });
}
