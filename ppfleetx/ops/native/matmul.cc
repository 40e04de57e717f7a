// Large matmuls. A weight's gradient goes to oneDNN, and a layer's result and its input's gradient are computed here.
//
// oneDNN's GEMM reads a weight where it lies, and falls to half its speed when the rows are a multiple of 2 kB apart, as
// most models' are. Here a block of the weight is packed into 32-bit words, each a float32 or two bfloat16 that are
// neighbours along the sum. It is rounded and transposed on the way, so neither takes a pass over memory.
//
// Each element is summed in an order that depends on k alone, so threads take work as they come free.
#include <unistd.h>

#include <atomic>
#include <utility>

#include "activation.h"
#include "runtime.h"

namespace {

enum class Operands { kFloat32, kRounded, kPairs };  // the last two are bfloat16, without and with its instructions

#ifdef __AVX512BF16__
constexpr Operands kBfloat16 = Operands::kPairs;
#else
constexpr Operands kBfloat16 = Operands::kRounded;
#endif

constexpr Index kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kTileColumns = kTileVectors * kLanes;

template <Operands kind>
constexpr Index kPerWord = kind == Operands::kPairs ? 2 : 1;

// Words from values that follow one another along the sum, of which `left` remain.
template <Operands kind>
INLINE Floats words_along(Array from, Index left) {
  Floats first = from.get(0, std::min(left, kLanes));
#ifdef __AVX512BF16__
  if constexpr (kind == Operands::kPairs)
    return (Floats)_mm512_cvtne2ps_pbh(from.get(kLanes, std::clamp<Index>(left - kLanes, 0, kLanes)), first);
#endif
  return kind == Operands::kRounded ? rounded(first) : first;
}

// Words for `count` neighbours, whose next values along the sum lie `stride` further.
template <Operands kind>
INLINE Floats words_across(Array from, Index count, Index stride, Index left) {
  Floats first = from.get(0, count);
#ifdef __AVX512BF16__
  if constexpr (kind == Operands::kPairs) {
    const Ints even_then_odd = lane_numbers() * 0x10001 + (16 << 16);
    const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(from.get(stride, left > 1 ? count : 0), first);
    return (Floats)_mm512_permutexvar_epi16((__m512i)even_then_odd, halves);
  }
#endif
  return kind == Operands::kRounded ? rounded(first) : first;
}

template <Index from, size_t... lane>
INLINE Floats interleaved(Floats a, Floats b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, from + lane / 2 + lane % 2 * kLanes...);
#else
  return __builtin_shuffle(a, b, Ints{from + lane / 2 + lane % 2 * kLanes...});
#endif
}

// Interleaving the two halves log2(kLanes) times transposes a square.
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED for (Index pass = 1; pass < kLanes; pass *= 2) {
    Floats next[kLanes];
    UNROLLED for (Index i = 0; i < kLanes / 2; i++) {
      next[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>());
      next[2 * i + 1] = interleaved<kLanes / 2>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>());
    }
    UNROLLED for (Index i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

// Walks over a block of memory that will be read next, a cache line at a time.
struct Lookahead {
  const char* row = nullptr;
  Index rows = 0, width = 0, stride = 0, offset = 0;  // in bytes

  Lookahead() = default;
  Lookahead(Array from, Index rows, Index width, Index stride)
      : row((char*)from.data), rows(rows), width(width * from.item_size()), stride(stride * from.item_size()) {}

  INLINE void step() {
    if (rows <= 0) return;
    __builtin_prefetch(row + std::min(offset, width - 1), 0, 2);
    if (offset < width) offset += 64;
    else offset = 0, row += stride, rows--;
  }
};

template <bool pairs>
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __AVX512BF16__
  if constexpr (pairs) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

// c[rows, columns] (+)= a b, for sums that fit the registers. `b` is [depth, kTileColumns].
template <bool pairs, Index vectors>
void tile(Index rows, Index columns, Index depth, const float* a, Index a_stride, const float* b, float* c,
          Index c_stride, bool accumulate, Lookahead* ahead) {
  const float* from[kTileRows];
  UNROLLED for (Index i = 0; i < kTileRows; i++) {
    from[i] = a + std::min(i, rows - 1) * a_stride;
    UNROLLED for (Index j = 0; j < vectors * kLanes + 15; j += 16)
      __builtin_prefetch(c + std::min(i, rows - 1) * c_stride + std::min(j, vectors * kLanes - 1), 1);
  }
  Floats sums[kTileRows][vectors] = {};
  auto step = [&](Index k) INLINED {
    Floats right[vectors];
    UNROLLED for (Index j = 0; j < vectors; j++) right[j] = load(b + k * kTileColumns + j * kLanes);
    UNROLLED for (Index i = 0; i < kTileRows; i++) {
      const Floats left = broadcast(from[i] + k);
      UNROLLED for (Index j = 0; j < vectors; j++) sums[i][j] = multiply_add<pairs>(left, right[j], sums[i][j]);
    }
  };
  constexpr Index kBetween = 32 / kTileVectors * (kLanes == 16 ? 1 : 2);  // steps for each prefetch
  Index k = 0;
  while (k + kBetween <= depth) {
    ahead[0].step(), ahead[1].step();
    const Index end = k + kBetween;
    _Pragma("GCC unroll 4") do step(k); while (++k < end);
  }
  for (; k < depth; k++) step(k);
  const Index last = columns - (vectors - 1) * kLanes;
  if (rows == kTileRows && last == kLanes) {
    UNROLLED for (Index i = 0; i < kTileRows; i++, c += c_stride)
      UNROLLED for (Index j = 0; j < vectors; j++)
        store(c + j * kLanes, accumulate ? sums[i][j] + load(c + j * kLanes) : sums[i][j]);
    return;
  }
  Floats edge[kTileRows][vectors];
  UNROLLED for (Index i = 0; i < kTileRows; i++)
    UNROLLED for (Index j = 0; j < vectors; j++) edge[i][j] = sums[i][j];
  for (Index i = 0; i < rows; i++, c += c_stride)
    for_lanes(columns, [&](Index j, Index n) INLINED {
      store(c + j, accumulate ? edge[i][j / kLanes] + load(c + j, n) : edge[i][j / kLanes], n);
    });
}

template <bool pairs, size_t... fewer>
INLINE auto tile_of(Index columns, std::index_sequence<fewer...>) {
  static constexpr decltype(&tile<pairs, 1>) tiles[] = {tile<pairs, fewer + 1>...};
  return tiles[(columns - 1) / kLanes];
}

constexpr Index kDepth = 768;  // the most words of the sum in a block
constexpr Index kMostStrips = 192;  // of kTileRows rows, whose sums a thread keeps to itself

// The right operand's block takes half of the second-level cache.
Index most_columns(Index depth) {
  static const Index cache = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10, 1 << 20);
  return std::clamp<Index>(cache / 8 / depth / kTileColumns * kTileColumns, kTileColumns, 1024);
}

struct Problem {
  Index m, n, k;
  Matrix a, b;
  float* c;  // or null, if only `out` is wanted
  Index c_stride;
  bool accumulate;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Array before = {}, out = {};  // see `finish_row`; their rows are n apart
};

// One thread's share: some rows of a block of columns at a time.
template <Operands kind>
class Worker {
 public:
  Worker(const Problem& p, Index depth, Index width, Index most_rows)
      : p(p), span(depth * kPer), width(width), right(depth * width), left(depth * kTileRows),
        scratch(p.c ? 0 : width * (span < p.k ? most_rows : kTileRows)) {}

  void run(Index begin, Index end, Index column) {
    const Index columns = std::min(width, p.n - column);
    for (Index k = 0; k < p.k; k += span) {
      const Index count = std::min(span, p.k - k), depth = divide_up(count, kPer);
      const bool is_last = k + span >= p.k;
      pack_right(k, count, column, columns);
      Lookahead ahead[2];
      if (!is_last) ahead[1] = block(p.b, k + span, std::min(span, p.k - k - span), column, columns);
      else if (end == p.m) ahead[1] = block(p.b, 0, span, column + width, std::min(width, p.n - column - width));
      for (Index row = begin; row < end; row += kTileRows) {
        const Index rows = std::min(kTileRows, end - row), next = row + rows, stride = p.c ? p.c_stride : width;
        if (next < end) ahead[0] = block(p.a, next, std::min(kTileRows, end - next), k, count);
        else if (!is_last) ahead[0] = block(p.a, begin, rows, k + span, std::min(span, p.k - k - span));
        const auto [a, a_stride] = left_words(row, rows, k, count);
        float* c = p.c ? p.c + row * stride + column : scratch + (span < p.k ? row - begin : 0) * stride;
        for (Index j = 0; j < columns; j += kTileColumns) {
          const Index n = std::min(kTileColumns, columns - j);
          tile_of<kPer == 2>(n, std::make_index_sequence<kTileVectors>())(rows, n, depth, a, a_stride, right + j * depth,
                                                                          c + j, stride, p.accumulate || k, ahead);
        }
        for (Index i = 0, at = row * p.n + column; is_last && p.out && i < rows; i++, at += p.n)
          finish_row(c + i * stride, p.bias ? p.bias + column : nullptr, p.activation, p.before + at, p.out + at,
                     columns);
      }
    }
  }

 private:
  static constexpr Index kPer = kPerWord<kind>;

  static Lookahead block(const Matrix& x, Index row, Index rows, Index column, Index columns) {
    if (x.transposed) return {x.at(row, column), columns, rows, x.stride};
    return {x.at(row, column), columns > 0 ? rows : 0, columns, x.stride};
  }

  // Rows of the left operand as words, and how far apart they lie. Most are words already.
  std::pair<const float*, Index> left_words(Index row, Index rows, Index k, Index count) {
    const Matrix a = p.a;
    if (kind != Operands::kRounded && a.values.item_size() * kPer == 4 && count % kPer == 0 && a.stride % kPer == 0)
      return {(float*)a.at(row, k).data, a.stride / kPer};
    float* to = left;
    for (Index i = 0; i < rows; i++)
      for (Index d = 0; d < count; d += kPer * kLanes, to += kLanes)
        store(to, words_along<kind>(a.at(row + i, k + d), count - d));
    return {left, divide_up(count, kPer * kLanes) * kLanes};
  }

  void pack_right(Index k, Index count, Index column, Index columns) {
    const Matrix b = p.b;
    const Index depth = divide_up(count, kPer);
    float* const to = right;
    auto place = [=](Index d, Index j) INLINED {
      return to + j / kTileColumns * kTileColumns * depth + d * kTileColumns + j % kTileColumns;
    };
    if (!b.transposed) {
      for (Index d = 0; d < depth; d++) {
        const Array from = b.at(k + d * kPer, column), later = b.at(k + (d + 3) * kPer, column);
        for_lanes(columns, [&](size_t j, Index n) INLINED {
          UNROLLED for (Index i = 0; i < kPer; i++) __builtin_prefetch((later + (j + i * b.stride)).data);
          store(place(d, j), words_across<kind>(from + j, n, b.stride, count - d * kPer));
        });
      }
      return;
    }
    for (Index j = 0; j < columns; j += kLanes)
      for (Index d = 0; d < depth; d += kLanes) {
        Floats square[kLanes];
        const Index left = count - d * kPer;
        auto read = [&](Index left) INLINED {
          UNROLLED for (Index i = 0; i < kLanes; i++) {
            const Array from = b.values + ((column + std::min(j + i, columns - 1)) * b.stride + k + d * kPer);
            UNROLLED for (Index half = 0; half < kPer; half++)
              __builtin_prefetch((from + (kLanes * b.stride + half * kLanes)).data, 0, 2);
            square[i] = words_along<kind>(from, left);
          }
        };
        left >= kPer * kLanes ? read(kPer * kLanes) : read(left);
        transpose(square);
        float* const first = place(d, j);
        UNROLLED for (Index i = 0; i < kLanes; i++)
          if (d + i < depth) store(first + i * kTileColumns, square[i]);
      }
  }

  const Problem& p;
  const Index span, width;
  Buffer<float> right, left, scratch;
};

template <Operands kind>
void multiply_blocks(const Problem& p) {
  const Index words = divide_up(p.k, kPerWord<kind>), depth = round_up(divide_up(words, divide_up(words, kDepth)), 16);
  const Index threads = threads_for(p.m * p.n * p.k / 32), strips = divide_up(p.m, kTileRows);
  // Threads that share a block of columns each pack it, which few rows do not repay.
  Index blocks = divide_up(p.n, most_columns(depth));
  if (p.m < 128 * threads) blocks = round_up(blocks, threads);
  const Index width = round_up(divide_up(p.n, blocks), kTileColumns), most = std::min(strips, p.c ? strips : kMostStrips);
  // The work is all strips of each block in turn. A thread's first share is most of its due, and the rest is left in
  // two smaller ones to whoever comes free, so that a core that is slowed by its neighbours holds nobody up.
  const Index rounds = threads > 1 && p.m * blocks >= 384 * threads ? 3 : 1;
  auto boundary = [&](Index share) {
    constexpr double kDealt[] = {0, 0.72, 0.9, 1};
    const Index round = share / threads;
    if (round == rounds) return divide_up(p.n, width) * strips;
    const double before = kDealt[round], after = round + 1 == rounds ? 1 : kDealt[round + 1];
    const double column = p.n * (before + (after - before) * (share % threads) / threads);
    const Index block = column / width;
    return block * strips + Index(strips * (column - block * width) / std::min(width, p.n - block * width) + 0.5);
  };
  std::atomic<Index> taken{threads};
  parallel(threads, [&](Index share) {
    Worker<kind> worker(p, depth, width, most * kTileRows);
    for (; share < rounds * threads; share = taken++)
      for (Index at = boundary(share), end = boundary(share + 1), count; at < end; at += count) {
        const Index strip = at % strips;
        count = std::min({end - at, strips - strip, most});
        worker.run(strip * kTileRows, std::min(p.m, (strip + count) * kTileRows), at / strips * width);
      }
  });
}

void multiply_with_onednn(const Problem& p) {
  const bool casts = p.b.values.type != p.a.values.type;
  const Index rows = p.b.transposed ? p.n : p.k, width = p.b.transposed ? p.k : p.n;
  Buffer<char> cast(casts ? rows * width * p.a.values.item_size() : 0);
  Buffer<float> sums(p.c ? 0 : p.m * p.n);
  const Matrix b = casts ? Matrix{{cast, p.a.values.type}, width, p.b.transposed} : p.b;
  if (casts) for_rows(rows, width, [&](Index i) { copy(p.b.values + i * p.b.stride, b.values + i * width, width); });
  float* c = p.c ? p.c : sums;
  onednn_multiply(p.m, p.n, p.k, p.a, b, c, p.c_stride, p.accumulate);
  if (p.out)
    for_rows(p.m, p.n, [&](Index i) {
      finish_row(c + i * p.c_stride, p.bias, p.activation, p.before + i * p.n, p.out + i * p.n, p.n);
    });
}

int solve(const Problem& p) {
  const bool half = p.a.values.type == Array::kBfloat16;
  const bool too_few_to_pack = !half && !p.b.transposed && p.m < 128 && p.b.values.type == Array::kFloat32;
  return guarded([&] {
    if (p.a.transposed || too_few_to_pack || (half && has_amx()) || !p.m || !p.n || !p.k) multiply_with_onednn(p);
    else if (half) multiply_blocks<kBfloat16>(p);
    else multiply_blocks<Operands::kFloat32>(p);
  });
}

}  // namespace

// c[m, n] (+)= a[m, k] b[k, n], summed in float32. `b` is rounded to the type of `a`.
EXPORT multiply(Index m, Index n, Index k, Array a, Index a_stride, Index a_transposed, Array b, Index b_stride,
                Index b_transposed, float* c, Index c_stride, Index accumulate) {
  const Matrix left{a, a_stride, bool(a_transposed)}, right{b, b_stride, bool(b_transposed)};
  return solve({m, n, k, left, right, c, c_stride, bool(accumulate)});
}

// out = activation(x weight + bias), finished while the sums are in the cache. `before` gets the activation's input.
EXPORT linear(Index m, Index n, Index k, Array x, Array weight, Index transposed, const float* bias,
              Activation activation, Array before, Array out) {
  Problem p{m, n, k, {x, k}, {weight, transposed ? k : n, bool(transposed)}, nullptr, n, false};
  if (out.type == Array::kFloat32) p.c = (float*)out.data;
  if (!p.c || bias || before || activation != Activation::kNone)
    p.bias = bias, p.activation = activation, p.before = before, p.out = out;
  return solve(p);
}
