#include "packed.h"

#include <array>
#include <utility>

namespace {

constexpr Index kTileRows = kLanes == 16 ? 8 : 6, kTileVectors = kLanes == 16 ? 24 : 12, kTilePanels = 4;
constexpr Index kLine = 64;
#ifdef __AVX512BF16__
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

// Few rows wait for memory, which serves several streams faster than one. So they take several panels at once.
constexpr Index most_panels(Index rows) { return rows > 4 ? 1 : std::min(kTilePanels, kTileVectors / 2 / rows); }

constexpr Index step_bytes(Storage storage) { return storage == kAsInt8 ? kPanel : 4 * kPanel; }
constexpr Index steps_in_line(Storage storage) { return storage == kAsInt8 ? kLine / kPanel : 1; }

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

INLINE Floats load_bytes(const char* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return __builtin_convertvector(*(const Bytes*)from, Floats);
#endif
}

// sums[Rows, 2 * Panels] += x[Rows] times one row of each panel, or two in bfloat16.
template <Storage S, Index Rows, Index Panels>
INLINE void add_step(const float* x, Index x_stride, const char* weights, Index panel_bytes, Floats* sums) {
  constexpr bool kPairs = S == kAsBfloat16 && kMultipliesPairs, kSplits = is_half(S) && !kPairs;
  UNROLLED for (Index half = 0; half <= kSplits; half++)
    UNROLLED for (Index p = 0; p < Panels; p++) {
      Floats w[2];
      UNROLLED for (Index v = 0; v < 2; v++) {
        const char* row = weights + p * panel_bytes;
        w[v] = S == kAsInt8 ? load_bytes(row + v * kLanes) : load((const float*)row + v * kLanes);
        if constexpr (kSplits) w[v] = (Floats)(half ? (Bits)w[v] & 0xffff0000 : (Bits)w[v] << 16);
      }
      UNROLLED for (Index r = 0; r < Rows; r++)
        UNROLLED for (Index v = 0; v < 2; v++) {
          Floats& sum = sums[(r * Panels + p) * 2 + v];
#ifdef __AVX512BF16__
          if constexpr (kPairs) sum = _mm512_dpbf16_ps(sum, (__m512bh)w[v], (__m512bh)_mm512_set1_ps(x[r * x_stride]));
#endif
          if constexpr (!kPairs) sum += x[r * x_stride + half] * w[v];
        }
    }
}

// Not matmul.cc's tile, which has six rows and weights in the cache. This one has any few rows, and weights in memory.
// `pace` is the bytes that are fetched, for each line that is read, from each of `t.ahead` and `gap` beyond it.
template <Storage S, Index Rows, Index Panels>
void tile(const Product& t, Index pace, Index gap) {
  constexpr Index kVectors = 2 * Panels, kStepBytes = step_bytes(S), kSteps = steps_in_line(S);
  constexpr Index kFetchAhead = S == kAsInt8 ? 2048 : 1024, kInputs = S == kAsUpperHalves ? 2 : 1;
  const Index x_stride = t.x_stride, panel_bytes = t.panel_bytes, steps = is_half(S) ? t.depth / 2 : t.depth;
  const Index sums_stride = t.sums_stride;
  const float* x = t.x;
  float* const out = t.sums;
  const char *weights = t.weights, *ahead = t.ahead;
  Floats sums[Rows * kVectors];
  auto place = [&](Index i) INLINED { return out + i / kVectors * sums_stride + i % kVectors * kLanes; };
  // At 8 bits, each group is summed by itself and then scaled.
  for (Index r = 0; S == kAsInt8 && r < Rows; r++) std::fill_n(out + r * sums_stride, Panels * kPanel, 0.f);
  for (Index done = 0, count = S == kAsInt8 ? kGroup : steps; done < steps; done += count) {
    const char* scales = weights;
    if constexpr (S == kAsInt8) weights += 2 * kPanel;
    _Pragma("GCC unroll 24") for (Index i = 0; i < Rows * kVectors; i++)
      sums[i] = S == kAsFloat32 && t.accumulate ? load(place(i)) : Floats{};
    _Pragma("GCC unroll 1") for (Index d = 0; d < count; d += kSteps) {
      if constexpr (Panels == 1) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + gap, 0, 2);
        ahead += pace;
      } else {
        UNROLLED for (Index p = 0; p < Panels; p++)
          UNROLLED for (Index byte = 0; byte < kStepBytes; byte += kLine)
            __builtin_prefetch(weights + p * panel_bytes + kFetchAhead + byte);
      }
      _Pragma("GCC unroll 1") for (Index step = 0; step < kSteps; step++, weights += kStepBytes, x += kInputs)
        add_step<S, Rows, Panels>(x, x_stride, weights, panel_bytes, sums);
    }
    _Pragma("GCC unroll 24") for (Index i = 0; i < Rows * kVectors; i++) {
      if constexpr (S == kAsInt8) {
        const Floats scale = load((const uint16_t*)(scales + i % kVectors / 2 * panel_bytes) + i % 2 * kLanes);
        sums[i] = sums[i] * scale + load(place(i));
      }
      store(place(i), sums[i]);
    }
  }
}

constexpr Storage computed_as(Index storage) {
  return storage == kAsBfloat16 && !kMultipliesPairs ? kAsUpperHalves : Storage(storage);
}

template <Index... I>
constexpr auto all_tiles(std::integer_sequence<Index, I...>) {
  return std::array{tile<computed_as(I / kTilePanels / kTileRows), I / kTilePanels % kTileRows + 1,
                         std::min(I % kTilePanels + 1, most_panels(I / kTilePanels % kTileRows + 1))>...};
}
constexpr auto kTiles = all_tiles(std::make_integer_sequence<Index, 4 * kTileRows * kTilePanels>());

// The source's first column in one of a panel's two vectors, and how many it has there.
std::pair<Index, Index> columns_of(const Packed& m, Index panel, Index vector) {
  const Index first = m.gated ? panel * kLanes : panel * kPanel + vector * kLanes;
  return {first + m.gated * vector * m.outputs, std::clamp<Index>(m.outputs - first, 0, kLanes)};
}

void finish_panel(const Packed& m, Index panel, const float* sums, Index rows, float* out, Index out_stride) {
  const auto [first, count] = columns_of(m, panel, 0);
  const auto [second, rest] = columns_of(m, panel, 1);
  const Floats bias[] = {m.bias ? load(m.bias + first, count) : Floats{}, m.bias ? load(m.bias + second, rest) : Floats{}};
  for (Index r = 0; r < rows; r++, sums += kTilePanels * kPanel, out += out_stride) {
    const Floats left = activate(m.activation, load(sums) + bias[0]).value, right = load(sums + kLanes) + bias[1];
    store(out + first, m.gated ? left * right : left, count);
    if (!m.gated) store(out + second, activate(m.activation, right).value, rest);
  }
}

// Writes one vector's columns for a group of inputs.
void store_group(Storage storage, const Floats* values, char* to, Index vector) {
  if (storage == kAsFloat32) {
    for (Index d = 0; d < kGroup; d++) store((float*)to + d * kPanel + vector * kLanes, values[d]);
  } else if (is_half(storage)) {
    for (Index d = 0; d < kGroup; d += 2)
      store((float*)to + d * kLanes + vector * kLanes, (Floats)((Bits)rounded(values[d]) >> 16 | (Bits)rounded(values[d + 1])));
  } else {
    Bits largest{};  // Compared as integers, a NaN is the largest, and so stays in the scale.
    for (Index d = 0; d < kGroup; d++) largest = ((Bits)values[d] & 0x7fffffff) > largest ? (Bits)values[d] & 0x7fffffff : largest;
    Floats scale = (Floats)largest / 127.f;
    scale = scale == scale ? (Floats)(((Bits)scale + 0xffff) & 0xffff0000) : rounded(scale);  // up, so that all fit
    store((uint16_t*)to + vector * kLanes, scale);
    for (Index d = 0; d < kGroup; d++) {
      const Floats whole = (scale > 0.f ? values[d] / scale : Floats{}) + 12582912.f;  // the integer is in the low bits
      *(Bytes*)(to + (2 + d) * kPanel + vector * kLanes) = __builtin_convertvector((Ints)whole, Bytes);
    }
  }
}

}  // namespace

void multiply_panels(Storage storage, Product t) {
  const Index rows = t.rows, blocks = divide_up(rows, kTileRows);
  const Index gap = t.panel_bytes / 2, share = gap / blocks;
  const Index pace = divide_up(step_bytes(storage) * steps_in_line(storage), 2 * blocks);
  for (Index block = 0, size = rows / blocks, larger = rows % blocks; block < blocks; block++) {
    const Index count = size + (block < larger);
    kTiles[(storage * kTileRows + count - 1) * kTilePanels + t.panels - 1](t, pace, gap);
    t.x += count * t.x_stride, t.sums += count * t.sums_stride, t.ahead += share;
  }
}

Multiplication::Multiplication(const Packed& matrix, const float* x, Index x_stride, Index rows, float* out,
                               Index out_stride, Index parts, float* scratch, const Packed& next)
    : m(matrix), next_(next), x_(x), out_(out), scratch_(scratch), x_stride_(x_stride), out_stride_(out_stride),
      rows_(rows), parts_(parts), passes_(divide_up(rows, kMostRows)), together_(most_panels(std::max<Index>(rows, 1))) {}

void Multiplication::run(Index part, Index task, Index direction) {
  alignas(64) float sums[kMostRows * kTilePanels * kPanel];
  const Index start = begin(m, part), gap = apart(part), bytes = m.panel_bytes(), following = task + direction;
  const Index pass = task / gap, panel = start + task % gap, panels = divide_up(begin(m, part + 1) - panel, gap);
  const Index first = rows_ * pass / passes_, rows = rows_ * (pass + 1) / passes_ - first;
  const char* ahead = 0 <= following && following < passes_ * gap ? m.data + (start + following % gap) * bytes
                                                                  : next_.data + begin(next_, part) * next_.panel_bytes();
  Product t{x_ + first * x_stride_, x_stride_, rows, m.depth(), m.data + panel * bytes, panels,
            panels > 1 ? gap * bytes : bytes, sums, kTilePanels * kPanel, false, ahead};
  if (kMultipliesPairs && m.storage == kAsBfloat16) {
    for (Index r = 0; pass != rounded_pass_ && r < rows; r++)
      copy(floats(t.x + r * t.x_stride), {scratch_ + r * t.depth / 2, Array::kBfloat16}, t.depth);
    t.x = scratch_, t.x_stride = t.depth / 2, rounded_pass_ = pass;
  }
  // Other cores have read these lines, and take a while to give them up. GCC's builtin would not ask them to.
  float* out = out_ + first * out_stride_;
  for (Index r = 0; r < rows; r++)
    for (Index v = 0; v < 2 - m.gated; v++) asm("prefetchw (%0)" ::"r"(out + r * out_stride_ + columns_of(m, panel, v).first));
  multiply_panels(m.storage, t);
  for (Index p = 0; p < panels; p++) finish_panel(m, panel + p * gap, sums + p * kPanel, rows, out, out_stride_);
}

void add_column(const Packed& m, Index column, float scale, float* out) {
  const Index lane = column % kPanel;
  auto widened = [](const char* from, Index i) { return load((const uint16_t*)from + i, 1)[0]; };
  for (Index d = 0; d < m.inputs; d++) {
    const char* group = m.data + column / kPanel * m.panel_bytes() + d / kGroup * m.group_bytes();
    const Index row = d % kGroup;
    out[d] += scale * (m.storage == kAsFloat32 ? ((const float*)group)[row * kPanel + lane]
                       : is_half(m.storage)    ? widened(group, (row / 2 * kPanel + lane) * 2 + row % 2)
                                               : int8_t(group[(2 + row) * kPanel + lane]) * widened(group, lane));
  }
}

// The width of a panel, and the bytes that `matrix` needs.
EXPORT packed_sizes(const Packed* matrix, Index* sizes) {
  sizes[0] = kPanel, sizes[1] = matrix->panels() * matrix->panel_bytes();
  return kDone;
}

// Fills `matrix` with source + down[inputs, rank] up[rank, columns]. `source` is [inputs, columns], or its transpose.
EXPORT pack_matrix(const Packed* matrix, Array source, Index transposed, const float* down, const float* up, Index rank) {
  constexpr Index kTogether = 8;  // rows of the correction, whose sums do not wait for each other
  const Packed m = *matrix;
  const Index groups = m.depth() / kGroup, panels = m.panels(), columns = m.outputs * (1 + m.gated);
  return for_rows(groups * panels, kGroup * kPanel, [=](Index task) {
    // In the order in which the source lies.
    const Index group = transposed ? task % groups : task / panels, panel = transposed ? task / groups : task % panels;
    const Index row = group * kGroup, rows = std::min(kGroup, m.inputs - row);
    for (Index vector = 0; vector < 2; vector++) {
      const auto [first, count] = columns_of(m, panel, vector);
      Floats values[kGroup] = {};
      for (Index lane = 0; transposed && lane < count; lane++) {
        float line[kGroup];
        copy(source + ((first + lane) * m.inputs + row), floats(line), rows);
        for (Index d = 0; d < rows; d++) ((float*)values)[d * kLanes + lane] = line[d];
      }
      for (Index d = 0; !transposed && d < rows; d++) values[d] = source.get((row + d) * columns + first, count);
      for (Index d = 0; rank && d < rows; d += kTogether) {
        Floats corrections[kTogether] = {};
        for (Index r = 0; r < rank; r++) {
          const Floats factor = load(up + r * columns + first, count);
          UNROLLED for (Index i = 0; i < kTogether; i++)
            corrections[i] += down[(row + std::min(d + i, rows - 1)) * rank + r] * factor;
        }
        UNROLLED for (Index i = 0; i < kTogether; i++) values[d + i] += d + i < rows ? corrections[i] : Floats{};
      }
      store_group(m.storage, values, m.data + panel * m.panel_bytes() + group * m.group_bytes(), vector);
    }
  });
}
