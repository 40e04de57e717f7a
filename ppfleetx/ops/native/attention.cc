// Attention in tiles that fit the cache. The score matrix is never stored: the forward pass keeps a running softmax,
// and the backward pass rebuilds each tile from the rows' log-sum-exp.
//
// Heads are first copied into zero-padded buffers, so that oneDNN sees the same few shapes at every length.
#include "attention.h"

namespace {

constexpr Index kBlock = 64;  // queries in a tile; its keys are a multiple of this
constexpr Index kSpan = 256;  // the most keys in a tile
constexpr Index kStride = kSpan + 32;  // not a power of two, or a tile's rows would share cache sets

// A unit of work is every `parts`th block of one head's queries. More parts keep threads evenly loaded.
struct Units {
  Index threads, parts = 1, count;

  explicit Units(const Attention& a) : threads(threads_for(a.batch * a.heads * a.queries * a.keys * 2)) {
    auto uneven = [&](Index units) { return 20 * units < 19 * round_up(units, threads); };
    while (uneven(a.batch * a.heads * parts) && parts < a.queries / (2 * kBlock)) parts++;
    count = a.batch * a.heads * parts;
  }
  // Alternating the order evens out the causal triangle.
  Index owner(Index block) const { return block / parts % 2 ? parts - 1 - block % parts : block % parts; }
};

// Where the products run in float32 although bfloat16 was asked for, their inputs are still rounded.
template <class T>
void round_if_emulated(const Attention& a, T* values, Index size) {
  if (a.bfloat16 && std::is_same_v<T, float>)
    for_lanes(size, [&](Index i, Index n) INLINED {
      store(values + i, rounded(load(values + i, n)), n);
    });
}

// One thread's tiles, with operands of type T.
template <class T>
class Tiles {
 public:
  explicit Tiles(const Attention& a)
      : a(a), dim(a.dim), padded(round_up(a.keys, kBlock)), keys(padded * dim), values(padded * dim),
        keys_across(divide_up(padded, kSpan) * dim * kStride), q(kBlock * dim), scores(kBlock * kStride),
        weights(kBlock * kStride), sums(kBlock * dim), key_ends(a.ends ? padded : 0),
        block_ends(a.ends ? padded / kBlock : 0) {}

 protected:
  static Array array(T* data) { return {data, std::is_same_v<T, float> ? Array::kFloat32 : Array::kBfloat16}; }

  // Copies `count` tokens of a head from `start`, and pads them with zeros to `rows`.
  void pack(const Heads& from, bool rotated, Index head, Index start, Index count, Index rows, T* to) const {
    for (Index i = 0; i < count; i++) {
      Array token = from.at(b, start + i, head), row = array(to + i * dim);
      for (Index byte = 0; byte < dim * token.item_size(); byte += 64)
        __builtin_prefetch((char*)from.at(b, start + i + 8, head).data + byte);
      rotated ? copy_rotated(a, b, start + i, 1, token, row) : copy(token, row, dim);
    }
    std::fill(to + count * dim, to + rows * dim, T{});
    round_if_emulated(a, to, count * dim);
  }

  // Where key `key` lies in a transposed copy, which is stored span by span as [dim, kStride].
  T* across(T* transposed, Index key) const { return transposed + key / kSpan * dim * kStride + key % kSpan; }

  void transpose(const T* from, T* to) const {
    for (Index key = 0; key < padded; key += kBlock) transpose_block(from + key * dim, dim, across(to, key), kStride);
  }

  // Returns whether these are other keys than the last unit's.
  bool select_head(Index batch, Index query_head) {
    bool same = b == batch && head / a.group() == query_head / a.group();
    b = batch, head = query_head;
    if (same) return false;
    pack(a.k, true, head / a.group(), 0, a.keys, padded, keys);
    pack(a.v, false, head / a.group(), 0, a.keys, padded, values);
    transpose(keys, keys_across);
    for (Index key = 0; a.ends && key < padded; key++) {
      // A query always sees its own key.
      key_ends[key] = key < a.keys ? std::clamp(a.ends[b * a.keys + key], key + 1, a.keys) : 0;
      block_ends[key / kBlock] = std::max(key % kBlock ? block_ends[key / kBlock] : 0, key_ends[key]);
    }
    return true;
  }

  // Calls body(key, width) for each tile that some query of this block sees, with its scores computed.
  template <class Body>
  void for_tiles(Index start, Index count, Body body) {
    pack(a.q, true, head, start, count, kBlock, q);
    Index lowest = a.keys;
    for (Index i = 0; i < count; i++) {
      firsts[i] = a.first_key(b, start + i), ends[i] = a.end_key(start + i);
      lowest = std::min(lowest, firsts[i]);
    }
    std::fill(weights + count * kStride, weights + kBlock * kStride, T{});
    std::fill_n((float*)sums, kBlock * dim, 0.f);
    const Index end = round_up(ends[count - 1], kBlock);
    for (Index key = lowest / kBlock * kBlock, width; key < end; key += width) {
      width = std::min(kSpan - key % kSpan, end - key);
      if (a.ends) {
        while (block_ends[key / kBlock] <= start) key += kBlock;
        width = kBlock;
        while ((key + width) % kSpan && key + width < end && block_ends[(key + width) / kBlock] > start) width += kBlock;
      }
      multiply_tile(kBlock, width, dim, {array(q), dim}, {array(across(keys_across, key)), kStride}, scores, kStride,
                    false);
      body(key, width);
    }
  }

  // Row i of the tile's scores, with those of hidden keys at minus infinity.
  INLINE float* masked_scores(Index i, Index key, Index width) {
    float* row = scores + i * kStride;
    const int32_t first = std::clamp<Index>(firsts[i] - key, 0, width), end = std::clamp<Index>(ends[i] - key, 0, width);
    auto hide = [&](int32_t j) INLINED {
      Ints column = lane_numbers() + j;
      store(row + j, (column >= first) & (column < end) ? load(row + j) : splat(-INFINITY));
    };
    for (int32_t j = 0; j < first; j += kLanes) hide(j);
    for (int32_t j = end / kLanes * kLanes; j < width; j += kLanes) hide(j);
    for (int32_t j = 0, query = ends[i] - 1; a.ends && j < width; j += kLanes)
      store(row + j, (Ints)load((float*)(key_ends + key + j)) > query ? load(row + j) : splat(-INFINITY));
    return row;
  }

  const Attention& a;
  const Index dim, padded;
  Buffer<T> keys, values, keys_across, q;
  Buffer<float> scores;
  Buffer<T> weights;
  Buffer<float> sums;
  Buffer<int32_t> key_ends, block_ends;  // `a.ends`, and the largest of each block of keys
  Index b = -1, head = 0, firsts[kBlock], ends[kBlock];

 private:
  // to[dim, kBlock] = from[kBlock, dim]^T
  static void transpose_block(const T* from, Index dim, T* to, Index stride) {
    constexpr Index kSide = 16 / sizeof(T);
    typedef T Row __attribute__((vector_size(16)));
    Index d = 0;
    for (; d + kSide <= dim; d += kSide)
      for (Index key = 0; key < kBlock; key += kSide) {
        Row rows[kSide], next[kSide];
        for (Index i = 0; i < kSide; i++) std::memcpy(&rows[i], from + (key + i) * dim + d, 16);
        // Interleaving the two halves log2(kSide) times transposes a square.
        for (Index pass = 1; pass < kSide; pass *= 2) {
          for (Index i = 0; i < kSide; i++)
            for (Index j = 0; j < kSide; j++) next[i][j] = rows[i / 2 + j % 2 * kSide / 2][j / 2 + i % 2 * kSide / 2];
          std::copy_n(next, kSide, rows);
        }
        for (Index i = 0; i < kSide; i++) std::memcpy(to + (d + i) * stride + key, &rows[i], 16);
      }
    for (; d < dim; d++)
      for (Index key = 0; key < kBlock; key++) to[d * stride + key] = from[key * dim + d];
  }
};

template <class T>
class Forward : Tiles<T> {
  using Base = Tiles<T>;
  using Base::a, Base::array, Base::b, Base::dim, Base::head, Base::sums, Base::weights;

 public:
  using Base::Base, Base::select_head;

  void run_block(Index start, Index count) {
    const float scale = a.scale;
    float tops[kBlock], totals[kBlock] = {};
    std::fill_n(tops, kBlock, -1e30f);
    this->for_tiles(start, count, [&](Index key, Index width) {
      float rescale[kBlock];
      for (Index i = 0; i < count; i++) {
        const float* row = this->masked_scores(i, key, width);
        Floats top = splat(-INFINITY);
        for (Index j = 0; j < width; j += kLanes) top = maximum(top, load(row + j));
        rescale[i] = tops[i];
        tops[i] = std::max(tops[i], max_of(top) * scale);
      }
      for_lanes(count, [&](Index i, Index n) INLINED {
        store(rescale + i, exponential(load(rescale + i, n) - load(tops + i, n)), n);
      });
      for (Index i = 0; i < count; i++) {
        totals[i] = totals[i] * rescale[i] + exponentiate(i, a.row(b, head, start + i), key, width, tops[i]);
        float* sum = sums + i * dim;
        for_lanes(dim, [&](Index d, Index n) INLINED { store(sum + d, load(sum + d, n) * rescale[i], n); });
      }
      multiply_tile(kBlock, dim, width, {array(weights), kStride}, {array(this->values + key * dim), dim}, sums, dim,
                    true);
    });
    for (Index i = 0; i < count; i++) {
      const Array out = a.out.at(b, start + i, head);
      const float *sum = sums + i * dim, share = 1 / totals[i];
      for_lanes(dim, [&](Index d, Index n) INLINED { out.set(d, load(sum + d, n) * share, n); });
      if (a.log_sums) a.log_sums[a.row(b, head, start + i)] = tops[i] + std::log(totals[i]);
    }
  }

 private:
  // Writes row i's weights, after dropout, and returns their sum before it.
  INLINE float exponentiate(Index i, Index row, Index key, Index width, float top) {
    const float *from = this->scores + i * kStride, scale = a.scale;
    T* to = weights + i * kStride;
    const bool drops = a.dropout > 0;
    const DropoutRow mask = drops ? DropoutRow(a.seed, row, a.dropout) : DropoutRow(0, 0, 0);
    Floats total{};
    for (Index j = 0; j < width; j += kLanes) {
      Floats weight = exponential(load(from + j) * scale - top);
      total += weight;
      store(to + j, drops ? weight * mask.factors(key + j) : weight);
    }
    return sum_of(total);
  }
};

template <class T>
class Backward : Tiles<T> {
  using Base = Tiles<T>;
  using Base::a, Base::array, Base::b, Base::dim, Base::head, Base::sums, Base::weights;

 public:
  Backward(const Attention& a, const Heads& gradient, const Heads& q_gradient)
      : Base(a), gradient(gradient), q_gradient(q_gradient),
        values_across(divide_up(this->padded, kSpan) * dim * kStride), incoming(kBlock * dim),
        score_gradients(kBlock * kStride), weight_gradients(kBlock * kStride) {}

  void select_head(Index batch, Index query_head) {
    if (Base::select_head(batch, query_head)) this->transpose(this->values, values_across);
  }

  // Writes the block's query gradients, and adds to `key_sums` and `value_sums`, each [padded, dim].
  void run_block(Index start, Index count, float* key_sums, float* value_sums) {
    this->pack(gradient, false, head, start, count, kBlock, incoming);
    std::fill(score_gradients + count * kStride, score_gradients + kBlock * kStride, T{});
    float expected[kBlock];
    for (Index i = 0; i < count; i++) {
      const Array out = a.out.at(b, start + i, head);
      Floats dot{};
      for_lanes(dim, [&](Index d, Index n) INLINED { dot += out.get(d, n) * load(incoming + i * dim + d, n); });
      expected[i] = sum_of(dot);
    }
    this->for_tiles(start, count, [&](Index key, Index width) {
      multiply_tile(kBlock, width, dim, {array(incoming), dim}, {array(this->across(values_across, key)), kStride},
                    weight_gradients, kStride, false);
      for (Index i = 0; i < count; i++) differentiate(i, a.row(b, head, start + i), key, width, expected[i]);
      multiply_tile(width, dim, kBlock, {array(weights), kStride, true}, {array(incoming), dim},
                    value_sums + key * dim, dim, true);
      multiply_tile(width, dim, kBlock, {array(score_gradients), kStride, true}, {array(this->q), dim},
                    key_sums + key * dim, dim, true);
      multiply_tile(kBlock, dim, width, {array(score_gradients), kStride}, {array(this->keys + key * dim), dim}, sums,
                    dim, true);
    });
    for (Index i = 0; i < count; i++)
      copy_rotated(a, b, start + i, -1, floats(sums + i * dim), q_gradient.at(b, start + i, head));
  }

 private:
  INLINE void differentiate(Index i, Index row, Index key, Index width, float expected) {
    const float *scores = this->masked_scores(i, key, width), *from = weight_gradients + i * kStride;
    const float scale = a.scale, log_sum = a.log_sums[row];
    T *weight_row = weights + i * kStride, *to = score_gradients + i * kStride;
    const bool drops = a.dropout > 0;
    const DropoutRow mask = drops ? DropoutRow(a.seed, row, a.dropout) : DropoutRow(0, 0, 0);
    for (Index j = 0; j < width; j += kLanes) {
      Floats weight = exponential(load(scores + j) * scale - log_sum);
      Floats kept = drops ? weight * mask.factors(key + j) : weight;
      store(weight_row + j, kept);
      store(to + j, (kept * load(from + j) - weight * expected) * scale);
    }
  }

  const Heads &gradient, &q_gradient;
  Buffer<T> values_across, incoming, score_gradients;
  Buffer<float> weight_gradients;
};

// Calls body(start, count) for each block of queries in a unit.
template <class Worker, class Body>
void run_unit(const Attention& a, const Units& units, Index unit, Worker& worker, Body body) {
  worker.select_head(unit / units.parts / a.heads, unit / units.parts % a.heads);
  for (Index start = 0; start < a.queries; start += kBlock)
    if (units.owner(start / kBlock) == unit % units.parts) body(start, std::min(kBlock, a.queries - start));
}

template <class T>
void forward(const Attention& a) {
  const Units units(a);
  parallel_ranges(units.count, units.threads, [&](Index begin, Index end, Index) {
    Forward<T> worker(a);
    for (Index unit = begin; unit < end; unit++)
      run_unit(a, units, unit, worker, [&](Index start, Index count) { worker.run_block(start, count); });
  });
}

template <class T>
void backward(const Attention& a, const Heads& gradient, const Heads& dq, const Heads& dk, const Heads& dv) {
  // The units of one key head add to the same sums. Where they span threads, the thread with the first of them keeps
  // the head open in its slot 1, each later one leaves its share in its slot 0, and these are added in order.
  const Units units(a);
  const Index per_head = a.group() * units.parts, size = round_up(a.keys, kBlock) * a.dim;
  Buffer<float> slots(units.threads * 4 * size);
  auto slot = [&](Index thread, Index which) { return slots + (2 * thread + which) * 2 * size; };
  auto first_unit = [&](Index thread) { return units.count * thread / units.threads; };
  auto write = [&](Index key_head, const float* sums) {
    Index b = key_head / a.kv_heads, head = key_head % a.kv_heads;
    for (Index key = 0; key < a.keys; key++) {
      copy_rotated(a, b, key, -1, floats(sums + key * a.dim), dk.at(b, key, head));
      copy(floats(sums + size + key * a.dim), dv.at(b, key, head), a.dim);
    }
  };
  parallel_ranges(units.count, units.threads, [&](Index begin, Index end, Index thread) {
    Backward<T> worker(a, gradient, dq);
    for (Index unit = begin; unit < end; unit++) {
      const bool opened_here = unit / per_head * per_head >= begin;
      float* sums = slot(thread, opened_here);
      if (unit == begin || unit % per_head == 0) std::fill_n(sums, 2 * size, 0.f);
      run_unit(a, units, unit, worker,
               [&](Index start, Index count) { worker.run_block(start, count, sums, sums + size); });
      if (opened_here && (unit + 1) % per_head == 0) write(unit / per_head, sums);
    }
  });
  parallel_ranges(units.count, units.threads, [&](Index begin, Index end, Index thread) {
    const Index key_head = end / per_head;
    if (end % per_head == 0 || key_head * per_head < begin) return;
    float* sums = slot(thread, 1);
    for (Index next = thread + 1; first_unit(next) < (key_head + 1) * per_head; next++)
      if (first_unit(next) < first_unit(next + 1))
        for_lanes(2 * size, [&](Index i, Index n) INLINED { add_to(sums + i, load(slot(next, 0) + i, n), n); });
    write(key_head, sums);
  });
}

}  // namespace

EXPORT attention(const Attention* a) {
  return guarded([&] { a->bfloat16 && has_bfloat16_products() ? forward<uint16_t>(*a) : forward<float>(*a); });
}

EXPORT attention_backward(const Attention* a, const Heads* gradient, const Heads* dq, const Heads* dk,
                          const Heads* dv) {
  auto run = a->bfloat16 && has_bfloat16_products() ? backward<uint16_t> : backward<float>;
  return guarded([&] { run(*a, *gradient, *dq, *dk, *dv); });
}
