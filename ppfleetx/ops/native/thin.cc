// Linear layers for a few rows, as in decoding.
//
// They are bound by reading the weight, so they read it once, where it lies, and fetch ahead of the arithmetic.
// oneDNN would first copy it. A row's result does not depend on the other rows.
#include "activation.h"
#include "runtime.h"

namespace {

constexpr Index kBlockRows = kLanes == 16 ? 4 : 2, kBlockVectors = 4, kPanelDepth = 16;
constexpr Index kLine = 64, kFetchAhead = 8192;

// Calls body(rows, first) for blocks that cover `m` rows, with `rows` as a compile-time constant.
template <class Body>
INLINE void for_row_blocks(Index m, Body body) {
  Index r = 0;
  for (; r + kBlockRows <= m; r += kBlockRows) body(std::integral_constant<Index, kBlockRows>(), r);
  for (; r < m; r++) body(std::integral_constant<Index, 1>(), r);
}

// Fetches the weight in the order of its addresses, which memory serves fastest, spread evenly over the arithmetic.
class Fetcher {
 public:
  // For `m` rows, where a step of one block of rows reads `bytes`.
  Fetcher(const void* start, Index m, Index bytes)
      : next_((uintptr_t)start), pace_(divide_up(bytes, m / kBlockRows + m % kBlockRows)) {}
  void restart(const void* start) { next_ = (uintptr_t)start; }
  INLINE void step() {
    Index byte = 0;
    do __builtin_prefetch((void*)(next_ + byte), 0, 2);
    while ((byte += kLine) < pace_);
    next_ += pace_;
  }

 private:
  uintptr_t next_;
  Index pace_;
};

// sums[Rows, Vectors] += x[Rows, depth] weight[depth, Vectors]
template <Index Rows, Index Vectors, class T>
INLINE void add_panel(const float* x, Index k, const T* weight, Index n, Index depth, Index count, float* sums,
                      Index stride, Fetcher& fetcher) {
  Floats block[Rows * Vectors];
  UNROLLED for (Index i = 0; i < Rows * Vectors; i++) block[i] = load(sums + i / Vectors * stride + i % Vectors * kLanes);
  for (Index d = 0; d < depth; d++) {
    if (Vectors > 1) fetcher.step();
    UNROLLED for (Index v = 0; v < Vectors; v++) {
      Floats w = load(weight + d * n + v * kLanes, count);
      UNROLLED for (Index r = 0; r < Rows; r++) block[r * Vectors + v] += x[r * k + d] * w;
    }
  }
  UNROLLED for (Index i = 0; i < Rows * Vectors; i++) store(sums + i / Vectors * stride + i % Vectors * kLanes, block[i]);
}

// sums[m, n] = x[m, begin:end] weight[begin:end, n]
template <class T>
void multiply_rows(const float* x, Index m, Index k, const T* weight, Index n, Index begin, Index end, float* sums,
                   Index stride) {
  constexpr Index kWidth = kBlockVectors * kLanes;
  std::fill_n(sums, m * stride, 0.f);
  Fetcher fetcher(weight, m, kWidth * sizeof(T));
  for (Index d = begin; d < end; d += kPanelDepth) {
    const T* panel = weight + d * n;
    Index depth = std::min(kPanelDepth, end - d), j = 0;
    fetcher.restart(panel + depth * n);
    for (; j + kWidth <= n; j += kWidth)
      for_row_blocks(m, [&](auto rows, Index r) INLINED {
        add_panel<rows, kBlockVectors>(x + r * k + d, k, panel + j, n, depth, kLanes, sums + r * stride + j, stride,
                                       fetcher);
      });
    for (; j < n; j += kLanes)
      for_row_blocks(m, [&](auto rows, Index r) INLINED {
        add_panel<rows, 1>(x + r * k + d, k, panel + j, n, depth, std::min(kLanes, n - j), sums + r * stride + j,
                           stride, fetcher);
      });
  }
}

template <Index Rows, Index Columns, class T>
INLINE void dot_block(const float* x, const T* weight, Index k, float* sums, Index stride, Fetcher& fetcher) {
  Floats block[Rows * Columns] = {};
  for_lanes(k, [&](Index i, Index count) INLINED {
    fetcher.step();
    UNROLLED for (Index c = 0; c < Columns; c++) {
      Floats w = load(weight + c * k + i, count);
      UNROLLED for (Index r = 0; r < Rows; r++) block[r * Columns + c] += load(x + r * k + i, count) * w;
    }
  });
  UNROLLED for (Index i = 0; i < Rows * Columns; i++) sums[i / Columns * stride + i % Columns] = sum_of(block[i]);
}

// sums[m, begin:end] = x[m, k] weight[begin:end, k]^T
template <class T>
void multiply_columns(const float* x, Index m, Index k, const T* weight, Index begin, Index end, float* sums,
                      Index stride) {
  constexpr Index kColumns = 4;
  Fetcher fetcher(weight, m, kColumns * kLanes * sizeof(T));
  Index j = begin;
  for (; j + kColumns <= end; j += kColumns) {
    fetcher.restart((char*)(weight + (j + kColumns) * k) + kFetchAhead);
    for_row_blocks(m, [&](auto rows, Index r) INLINED {
      dot_block<rows, kColumns>(x + r * k, weight + j * k, k, sums + r * stride + j, stride, fetcher);
    });
  }
  for (; j < end; j++)
    for (Index r = 0; r < m; r++) dot_block<1, 1>(x + r * k, weight + j * k, k, sums + r * stride + j, stride, fetcher);
}

}  // namespace

// With a bfloat16 weight, `x` is rounded to bfloat16 too.
EXPORT thin_linear(Index m, Index n, Index k, Array x, Array weight, Index transposed, const float* bias,
                   Activation activation, Array before, Array out) {
  return guarded([&] {
    const bool half = weight.type == Array::kBfloat16;
    Buffer<float> input(m * k);
    for_lanes(m * k, [&](Index i, Index count) INLINED {
      store(input + i, half ? rounded(x.get(i, count)) : x.get(i, count), count);
    });
    // Each thread reads consecutive rows of the weight. Unless it is transposed, that leaves partial sums to add.
    const Index threads = std::min(threads_for(n * k / 4), divide_up(transposed ? n : k, 4 * kPanelDepth));
    const Index parts = transposed ? 1 : threads, stride = round_up(n, 2 * kLanes) + kLanes;
    Buffer<float> sums(parts * m * stride);
    parallel_ranges(transposed ? n : k, threads, [&](Index begin, Index end, Index part) {
      auto run = [&](auto* values) {
        transposed ? multiply_columns(input, m, k, values, begin, end, sums, stride)
                   : multiply_rows(input, m, k, values, n, begin, end, sums + part * m * stride, stride);
      };
      half ? run((uint16_t*)weight.data) : run((float*)weight.data);
    });
    for_rows(m, n * parts, [&](Index r) {
      float* row = sums + r * stride;
      for (Index part = 1; part < parts; part++)
        for (Index i = 0; i < n; i += kLanes) add_to(row + i, load(row + part * m * stride + i));
      finish_row(row, bias, activation, before + r * n, out + r * n, n);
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
