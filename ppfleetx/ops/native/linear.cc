// What surrounds a linear layer's products, and the product itself where there are only a few rows.
#include "activation.h"
#include "runtime.h"

namespace {

INLINE void finish_row(const float* sums, const float* bias, Activation activation, Array before, Array out,
                       Index width) {
  for_lanes(width, [&](Index i, Index n) INLINED {
    Floats x = load(sums + i, n);
    if (bias) x += load(bias + i, n);
    if (before) before.set(i, x, n);
    out.set(i, activate(activation, x).value, n);
  });
}

// A product of a few rows is bound by reading the weight. So these kernels read it once, where it lies, and fetch
// ahead. A row's result does not depend on the other rows.
constexpr Index kBlockRows = kLanes == 16 ? 4 : 2, kBlockVectors = 4, kBlockWidth = kBlockVectors * kLanes;
constexpr Index kPanelDepth = 16;

template <class T>
INLINE void fetch(const T* from, Index size) {
  for (Index byte = 0; byte < size * Index(sizeof(T)); byte += 64) __builtin_prefetch((const char*)from + byte, 0, 2);
}

// sums[Rows, Vectors] += x[Rows, depth] weight[depth, Vectors], fetching every `step`th row of `ahead` meanwhile.
template <Index Rows, Index Vectors, class T>
INLINE void add_panel(const float* x, Index k, const T* weight, Index n, Index depth, float* sums, Index stride,
                      Index count, const T* ahead, Index fetched) {
  Floats block[Rows][Vectors];
  for (Index r = 0; r < Rows; r++)
    for (Index v = 0; v < Vectors; v++) block[r][v] = load(sums + r * stride + v * kLanes);
  for (Index d = 0; d < depth; d++) {
    if (d < fetched) fetch(ahead + d * n, Vectors * kLanes);
    for (Index v = 0; v < Vectors; v++) {
      Floats w = load(weight + d * n + v * kLanes, count);
      for (Index r = 0; r < Rows; r++) block[r][v] += x[r * k + d] * w;
    }
  }
  for (Index r = 0; r < Rows; r++)
    for (Index v = 0; v < Vectors; v++) store(sums + r * stride + v * kLanes, block[r][v]);
}

template <Index Vectors, class T>
INLINE void add_panels(const float* x, Index m, Index k, const T* weight, Index n, Index depth, float* sums,
                       Index stride, Index count) {
  // Each block of rows fetches its share of the next panel, which spreads the reads over the arithmetic.
  Index share = divide_up(kPanelDepth, m / kBlockRows + m % kBlockRows), r = 0;
  const T* ahead = weight + kPanelDepth * n;
  for (; r + kBlockRows <= m; r += kBlockRows, ahead += share * n)
    add_panel<kBlockRows, Vectors>(x + r * k, k, weight, n, depth, sums + r * stride, stride, count, ahead, share);
  for (; r < m; r++, ahead += share * n)
    add_panel<1, Vectors>(x + r * k, k, weight, n, depth, sums + r * stride, stride, count, ahead, share);
}

// sums[m, width] = x[m, k] weight[k, width], where the weight's rows lie `n` apart.
template <class T>
void thin_product(const float* x, Index m, Index k, const T* weight, Index n, Index width, float* sums, Index stride) {
  std::fill_n(sums, m * stride, 0.f);
  for (Index d = 0; d < k; d += kPanelDepth) {
    Index depth = std::min(kPanelDepth, k - d), j = 0;
    for (; j + kBlockWidth <= width; j += kBlockWidth)
      add_panels<kBlockVectors>(x + d, m, k, weight + d * n + j, n, depth, sums + j, stride, kLanes);
    for_lanes(width - j, [&](Index i, Index count) INLINED {
      add_panels<1>(x + d, m, k, weight + d * n + j + i, n, depth, sums + j + i, stride, count);
    });
  }
}

template <Index Rows, Index Columns, class T>
INLINE void dot_block(const float* x, const T* weight, Index k, float* sums, Index stride, Index first, Index last) {
  Floats block[Rows][Columns] = {};
  for_lanes(k, [&](Index i, Index count) INLINED {
    for (Index c = 0; c < Columns; c++) {
      if (c >= first && c < last) __builtin_prefetch(weight + (c + 2 * Columns) * k + i, 0, 2);
      Floats w = load(weight + c * k + i, count);
      for (Index r = 0; r < Rows; r++) block[r][c] += load(x + r * k + i, count) * w;
    }
  });
  for (Index r = 0; r < Rows; r++)
    for (Index c = 0; c < Columns; c++) sums[r * stride + c] = sum_of(block[r][c]);
}

template <Index Columns, class T>
INLINE void dot_blocks(const float* x, Index m, const T* weight, Index k, float* sums, Index stride) {
  Index share = divide_up(Columns, m / kBlockRows + m % kBlockRows), r = 0, first = 0;
  for (; r + kBlockRows <= m; r += kBlockRows, first += share)
    dot_block<kBlockRows, Columns>(x + r * k, weight, k, sums + r * stride, stride, first, first + share);
  for (; r < m; r++, first += share)
    dot_block<1, Columns>(x + r * k, weight, k, sums + r * stride, stride, first, first + share);
}

// sums[m, width] = x[m, k] weight[width, k]^T
template <class T>
void thin_product_transposed(const float* x, Index m, Index k, const T* weight, Index width, float* sums,
                             Index stride) {
  Index j = 0;
  for (; j + 4 <= width; j += 4) dot_blocks<4>(x, m, weight + j * k, k, sums + j, stride);
  for (; j < width; j++) dot_blocks<1>(x, m, weight + j * k, k, sums + j, stride);
}

}  // namespace

// out = activation(sums + bias). `before`, if given, gets sums + bias. Either may be `sums` itself.
EXPORT finish_linear(Index rows, Index width, const float* sums, const float* bias, Activation activation, Array before,
                     Array out) {
  return for_rows(rows, width, [=](Index row) {
    finish_row(sums + row * width, bias, activation, before + row * width, out + row * width, width);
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

// A whole linear layer for a few rows. With a bfloat16 weight, `x` is rounded to bfloat16 too.
EXPORT thin_linear(Index m, Index n, Index k, Array x, Array weight, Index transposed, const float* bias,
                   Activation activation, Array before, Array out) {
  return guarded([&] {
    Buffer<float> input(m * k);
    for_lanes(m * k, [&](Index i, Index count) INLINED {
      Floats values = x.get(i, count);
      store(input + i, weight.type == Array::kBfloat16 ? (Floats)(round_bits(values) & 0xffff0000) : values, count);
    });
    constexpr Index kUnit = 32, kMostColumns = 2048;
    parallel_ranges(divide_up(n, kUnit), threads_for(n * k / 4), [&](Index begin, Index end, Index) {
      Index stride = std::min((end - begin) * kUnit, kMostColumns) + 16, last = std::min(end * kUnit, n);
      Buffer<float> sums(m * stride);
      for (Index j = begin * kUnit; j < last; j += kMostColumns) {
        Index width = std::min(kMostColumns, last - j);
        auto run = [&](auto* w) {
          transposed ? thin_product_transposed(input, m, k, w + j * k, width, sums, stride)
                     : thin_product(input, m, k, w + j, n, width, sums, stride);
        };
        weight.type == Array::kBfloat16 ? run((uint16_t*)weight.data) : run((float*)weight.data);
        for (Index r = 0; r < m; r++)
          finish_row(sums + r * stride, bias ? bias + j : nullptr, activation, before + (r * n + j), out + (r * n + j),
                     width);
      }
    });
  });
}

// Keeps `cast` equal to `weight` in bfloat16. Unless `stale`, it is rewritten only if a sample of it differs.
EXPORT refresh_cast(Index size, const float* weight, uint16_t* cast, Index stale) {
  constexpr Index kSamples = 8;
  for (Index sample = 0; sample <= kSamples; sample++) {
    Index count = std::min(size, kLanes), i = (size - count) * sample / kSamples;
    uint16_t fresh[kLanes];
    store(fresh, load(weight + i, count));
    stale |= std::memcmp(fresh, cast + i, 2 * count) != 0;
  }
  if (!stale) return kDone;
  return for_elements(size, [=](Index i, Index n) INLINED { store(cast + i, load(weight + i, n), n); });
}
