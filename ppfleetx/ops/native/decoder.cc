// A whole forward pass of a dense decoder, for the tokens of any number of sequences, in one parallel region.
//
// Keys and values lie in pages of `kPanel` positions, which sequences may share. For each layer and head, a page holds
// the keys as one panel and then the values as a few, so that attention is matmuls with packed weights too.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "packed.h"

// These four are mirrored in cpu/decoder.py, `Token` as a row of an array.
struct Norm {
  const float *weight, *bias;  // Without a weight there is no norm.
  double epsilon;
  Index centred;
};

struct Layer {
  Norm attention_norm, q_norm, k_norm, attention_out_norm, mlp_norm, mlp_out_norm;
  Packed qkv, out, up, down;
  Index window;  // or 0
  Index rotation;  // a row of `radians`, or -1
  Index interleaved;
  double scale;
};

struct Model {
  Index width, ffn_width, heads, kv_heads, dim, layer_count, rotations;
  const Layer* layers;
  const float *radians, *factors;  // [rotations, dim / 2] and [rotations]
  Packed tokens, positions, head;  // `positions` may have no data
  double embedding_scale;
  Norm norm;
};

struct Token {
  Index id;  // Below zero, -1 - id is a row of the given embeddings.
  Index position;
  Index pages;  // where its sequence's pages start in the list of all
};

namespace {

constexpr Index kTokensAtOnce = 8;  // that attend together

// Threads go through the same phases, and a phase ends when all of its tasks are done, whoever did them. So a core that
// is slow does fewer, and a thread that has lost its core holds up the others only for the task that it has begun.
class Team {
 public:
  explicit Team(Index size) : size_(size), claims_(size) {}

  // One thread's way through the phases.
  struct Member {
    Index number, phase = 0, target = 0;
  };

  // Calls body(part, task, direction) for the member's own part from its first task on, and then for what is left of
  // the other parts from their last task back. A part has tasks(part) of them.
  template <class Tasks, class Body>
  void share(Member& member, Tasks tasks, Body body) {
    for (Index part = 0; part < size_; part++) member.target += tasks(part);
    const Index phase = ++member.phase;
    const int target = member.target;
    for (Index i = 0; i < size_ && (i == 0 || done_ < target); i++) {
      const Index part = (member.number + i) % size_, count = tasks(part);
      int finished = 0;
      for (Index task; (task = claim(part, phase, count, i == 0)) >= 0; finished++) body(part, task, i ? -1 : 1);
      if (finished && (done_ += finished) == target && sleepers_)
        syscall(SYS_futex, &done_, FUTEX_WAKE_PRIVATE, INT32_MAX, 0, 0, 0);
      if (i == 0) spin(target, 100);
    }
    spin(target, 4000);  // about 0.1 ms
    for (int seen; (seen = done_) < target; sleepers_--) {
      sleepers_++;
      syscall(SYS_futex, &done_, FUTEX_WAIT_PRIVATE, seen, 0, 0, 0);
    }
  }

 private:
  // The tasks of a part that nobody has begun.
  struct Left {
    uint64_t phase : 16, begin : 24, end : 24;
  };
  struct alignas(64) Claim {
    std::atomic<Left> left{Left{}};
  };

  // Returns -1 if there is none.
  Index claim(Index part, Index phase, Index count, bool first) {
    for (Left seen = claims_[part].left;;) {
      Left left = seen.phase < phase ? Left{uint64_t(phase), 0, uint64_t(count)} : seen;
      if (left.phase > phase || left.begin == left.end) return -1;
      const Index task = first ? left.begin++ : --left.end;
      if (claims_[part].left.compare_exchange_weak(seen, left)) return task;
    }
  }

  // A function of its own in a profile.
  __attribute__((noinline)) void spin(int target, int times) const {
    while (times-- && done_ < target) __builtin_ia32_pause();
  }

  const Index size_;
  std::vector<Claim> claims_;
  alignas(64) std::atomic<int> done_{0};
  std::atomic<int> sleepers_{0};
};

// Rows that a matmul can read. They are a cache line longer, so that they do not all fall into one set of the cache.
class Activations {
 public:
  Activations(Index rows, Index width) : stride(round_up(width, kGroup) + 16), values_(rows * stride) {
    for (Index row = 0; row < rows; row++) std::fill((*this)[row] + width, (*this)[row + 1], 0.f);
  }
  float* operator[](Index row) const { return values_ + row * stride; }
  const Index stride;

 private:
  Buffer<float> values_;
};

void normalize(const Norm& norm, const float* x, Index width, float* out) {
  if (!norm.weight) return;
  Floats sum{}, squares{};
  if (norm.centred) for_lanes(width, [&](Index i, Index n) INLINED { sum += load(x + i, n); });
  const float mean = sum_of(sum) / width;
  for_lanes(width, [&](Index i, Index n) INLINED {
    Floats value = first_lanes(load(x + i, n) - mean, n);
    squares += value * value;
  });
  const float scale = 1 / std::sqrt(sum_of(squares) / width + float(norm.epsilon));
  for_lanes(width, [&](Index i, Index n) INLINED {
    Floats value = (load(x + i, n) - mean) * scale * load(norm.weight + i, n);
    store(out + i, norm.bias ? value + load(norm.bias + i, n) : value, n);
  });
}

// Turns scores[first:end] into weights, and the rest of their pages into zeros. Returns their sum.
float weigh(float* scores, Index first, Index end, float scale) {
  const Index start = first / kPanel * kPanel, size = round_up(end, kPanel);
  std::fill(scores + start, scores + first, -INFINITY);
  std::fill(scores + end, scores + size, -INFINITY);
  Floats tops = splat(-INFINITY), total{};
  for (Index j = start; j < size; j += kLanes) tops = maximum(tops, load(scores + j));
  const float top = max_of(tops);
  for (Index j = start; j < size; j += kLanes) {
    const Floats weights = exponential((load(scores + j) - top) * scale);
    store(scores + j, weights);
    total += weights;
  }
  return sum_of(total);
}

class Pass {
 public:
  Pass(const Model& model, const Token* tokens, Index count, float* const* pages, Index threads)
      : m(model), tokens_(tokens), count_(count), pages_(pages), threads_(threads), group_(m.heads / m.kv_heads),
        wide_dim_(round_up(m.dim, kPanel)), team_(threads), hidden_(count, m.width), normed_(count, m.width),
        branch_(count, m.width), qkv_(count, (m.heads + 2 * m.kv_heads) * m.dim), attended_(count, m.heads * m.dim),
        inner_(count, m.ffn_width), queries_(count * m.heads * m.dim), angles_(count * m.rotations * m.dim),
        scratch_(threads, scratch_size()) {
    for (Index i = 0, most = std::clamp<Index>(count / threads, 1, kTokensAtOnce); i < count; i++)
      if (!i || pages[tokens[i].pages] != pages[tokens[i - 1].pages] || i - runs_.back() == most) runs_.push_back(i);
    runs_.push_back(count);
  }

  void run(Index thread, const float* embeddings, const Index* wanted, Index wanted_count, float* logits) {
    Team::Member member{thread};
    float* scratch = scratch_[thread];
    auto each = [&](Index count, auto body) {
      team_.share(member, [](Index) { return 1; }, [&](Index part, Index, Index) {
        for (Index i = count * part / threads_, end = count * (part + 1) / threads_; i < end; i++) body(i);
      });
    };
    auto multiply = [&](const Packed& matrix, const Activations& x, Index rows, float* out, Index stride, const Packed& next) {
      Multiplication product(matrix, x[0], x.stride, rows, out, stride, threads_, scratch, next);
      team_.share(member, [&](Index part) { return product.tasks(part); },
                  [&](Index part, Index task, Index direction) { product.run(part, task, direction); });
    };
    // Counted through the heads, as in `place`, so that a thread reads the keys that it has written.
    const Index runs = runs_.size() - 1;
    auto first_run = [&](Index part) { return runs * m.kv_heads * part / threads_; };
    for (Index index = 0; index < m.layer_count; index++) {
      const Layer& layer = m.layers[index];
      each(count_, [&](Index i) {
        index ? add_branch(m.layers[index - 1].mlp_out_norm, i) : embed(i, embeddings);
        normalize(layer.attention_norm, hidden_[i], m.width, normed_[i]);
      });
      multiply(layer.qkv, normed_, count_, qkv_[0], qkv_.stride, layer.out);
      each(count_ * m.kv_heads, [&](Index i) { place(index, i % count_, i / count_, scratch); });
      team_.share(member, [&](Index part) { return first_run(part + 1) - first_run(part); }, [&](Index part, Index task, Index) {
        attend(index, (first_run(part) + task) % runs, (first_run(part) + task) / runs, scratch);
      });
      multiply(layer.out, attended_, count_, branch_[0], branch_.stride, layer.up);
      each(count_, [&](Index i) {
        add_branch(layer.attention_out_norm, i);
        normalize(layer.mlp_norm, hidden_[i], m.width, normed_[i]);
      });
      multiply(layer.up, normed_, count_, inner_[0], inner_.stride, layer.down);
      multiply(layer.down, inner_, count_, branch_[0], branch_.stride,
               index + 1 < m.layer_count ? m.layers[index + 1].qkv : m.head);
    }
    each(wanted_count, [&](Index i) {
      add_branch(m.layers[m.layer_count - 1].mlp_out_norm, wanted[i]);
      normalize(m.norm, hidden_[wanted[i]], m.width, normed_[i]);
    });
    multiply(m.head, normed_, wanted_count, logits, m.head.outputs, m.layers[0].qkv);
  }

 private:
  Index scratch_size() const {
    Index keys = 0;
    for (Index i = 0; i < count_; i++) keys = std::max(keys, tokens_[i].position + 1);
    const Index depth = round_up(std::max({m.width, m.heads * m.dim, m.ffn_width}), kGroup);
    return std::max(kMostRows * depth / 2, kTokensAtOnce * group_ * (round_up(keys, kPanel) + 16 + wide_dim_ + 1));
  }

  // A head's keys in one of a token's pages. Its values follow.
  float* keys_in(const Token& token, Index page, Index layer, Index head) const {
    return pages_[token.pages + page] + (layer * m.kv_heads + head) * (m.dim + wide_dim_) * kPanel;
  }

  void embed(Index i, const float* embeddings) {
    const Token& token = tokens_[i];
    if (token.id < 0) {
      std::copy_n(embeddings + (-1 - token.id) * m.width, m.width, hidden_[i]);
    } else {
      std::fill_n(hidden_[i], m.width, 0.f);
      add_column(m.tokens, token.id, m.embedding_scale, hidden_[i]);
      if (m.positions.data) add_column(m.positions, token.position, 1, hidden_[i]);
    }
    for (Index row = 0, half = m.dim / 2; row < m.rotations; row++) {
      float* angles = angles_ + (i * m.rotations + row) * m.dim;
      for (Index d = 0; d < half; d++) {
        const float angle = float(token.position) * m.radians[row * half + d];
        angles[d] = std::cos(angle) * m.factors[row], angles[half + d] = std::sin(angle) * m.factors[row];
      }
    }
  }

  void add_branch(const Norm& norm, Index i) {
    normalize(norm, branch_[i], m.width, branch_[i]);
    for (Index d = 0; d < m.width; d += kLanes) add_to(hidden_[i] + d, load(branch_[i] + d));
  }

  // A score is the same in any order of the features, so interleaved pairs come out as two halves.
  void turn(const Layer& layer, const Norm& norm, Index i, float* from, float* to) const {
    const Index half = m.dim / 2;
    normalize(norm, from, m.dim, from);
    if (layer.interleaved)
      for (Index d = 0; d < half; d++) to[d] = from[2 * d], to[half + d] = from[2 * d + 1];
    else
      copy(floats(from), floats(to), m.dim);
    if (layer.rotation < 0) return;
    const float* angles = angles_ + (i * m.rotations + layer.rotation) * m.dim;
    for_lanes(half, [&](Index d, Index n) INLINED {
      const Floats first = load(to + d, n), second = load(to + half + d, n);
      const Floats cos = load(angles + d, n), sin = load(angles + half + d, n);
      store(to + d, first * cos - second * sin, n);
      store(to + half + d, second * cos + first * sin, n);
    });
  }

  // Puts a token's key and value for one head into their page, and the queries that read them side by side.
  void place(Index index, Index i, Index head, float* key) {
    const Layer& layer = m.layers[index];
    const Index dim = m.dim, slot = tokens_[i].position % kPanel;
    for (Index g = 0; g < group_; g++)
      turn(layer, layer.q_norm, i, qkv_[i] + (head * group_ + g) * dim, queries_ + ((head * count_ + i) * group_ + g) * dim);
    turn(layer, layer.k_norm, i, qkv_[i] + (m.heads + head) * dim, key);
    float *keys = keys_in(tokens_[i], tokens_[i].position / kPanel, index, head), *values = keys + dim * kPanel;
    const float* value = qkv_[i] + (m.heads + m.kv_heads + head) * dim;
    for (Index d = 0; d < dim; d++) keys[d * kPanel + slot] = key[d];
    for (Index d = 0; d < dim; d += kPanel)
      copy(floats(value + d), floats(values + (d + slot) * kPanel), std::min(kPanel, dim - d));
  }

  static Index first_key(const Layer& layer, const Token& token) {
    return layer.window ? std::max<Index>(token.position + 1 - layer.window, 0) : 0;
  }

  // Consecutive tokens of a run that read the same page. Without `keys`, the run has no more.
  struct Readers {
    Index page, begin, end;
    const char* keys;
  };

  // By page, and then by token.
  Readers readers_after(Readers r, Index index, Index run, Index head, Index pages) const {
    auto keys_of = [&](Index i) {
      const bool reads = first_key(m.layers[index], tokens_[i]) / kPanel <= r.page && r.page * kPanel <= tokens_[i].position;
      return reads ? (const char*)keys_in(tokens_[i], r.page, index, head) : nullptr;
    };
    for (r.keys = nullptr; !r.keys; r.keys = keys_of(r.begin = r.end++)) {
      if (r.end == runs_[run + 1]) r.page++, r.end = runs_[run];
      if (r.page == pages) return r;
    }
    while (r.end < runs_[run + 1] && keys_of(r.end) == r.keys) r.end++;
    return r;
  }

  void attend(Index index, Index run, Index head, float* scratch) {
    const Layer& layer = m.layers[index];
    const Index first = runs_[run], rows = (runs_[run + 1] - first) * group_, dim = m.dim;
    Index first_page = INT32_MAX, pages = 0;
    for (Index i = first; i < runs_[run + 1]; i++) {
      first_page = std::min(first_page, first_key(layer, tokens_[i]) / kPanel);
      pages = std::max(pages, tokens_[i].position / kPanel + 1);
    }
    const Index stride = pages * kPanel + 16, key_bytes = dim * kPanel * sizeof(float);
    float *scores = scratch, *sums = scores + rows * stride, *totals = sums + rows * wide_dim_;
    const Readers start = readers_after({first_page, first, first, nullptr}, index, run, head, pages);

    for (Readers r = start, next; r.keys; r = next) {
      next = readers_after(r, index, run, head, pages);
      multiply_panels(kAsFloat32, {queries_ + (head * count_ + r.begin) * group_ * dim, dim, (r.end - r.begin) * group_, dim,
                                   r.keys, 1, key_bytes, scores + (r.begin - first) * group_ * stride + r.page * kPanel,
                                   stride, false, next.keys ? next.keys : start.keys + key_bytes});
    }
    for (Index row = 0; row < rows; row++) {
      const Token& token = tokens_[first + row / group_];
      totals[row] = weigh(scores + row * stride, first_key(layer, token), token.position + 1, layer.scale);
    }
    std::fill_n(sums, rows * wide_dim_, 0.f);
    for (Readers r = start, next; r.keys; r = next) {
      next = readers_after(r, index, run, head, pages);
      // A page that is not full has one sequence, whose last token here reads the most.
      const Index row = (r.begin - first) * group_, keys = std::min(kPanel, tokens_[r.end - 1].position + 1 - r.page * kPanel);
      for (Index d = 0, bytes = kPanel * kPanel * sizeof(float); d < dim; d += kPanel) {
        const Index offset = key_bytes + d / kPanel * bytes;
        multiply_panels(kAsFloat32, {scores + row * stride + r.page * kPanel, stride, (r.end - r.begin) * group_, keys,
                                     r.keys + offset, 1, bytes, sums + row * wide_dim_ + d, wide_dim_, true,
                                     (next.keys ? next.keys : r.keys) + offset});
      }
    }
    for (Index row = 0; row < rows; row++) {
      float* out = attended_[first + row / group_] + (head * group_ + row % group_) * dim;
      const float share = 1 / totals[row];
      for_lanes(dim, [&](Index d, Index n) INLINED { store(out + d, load(sums + row * wide_dim_ + d, n) * share, n); });
    }
  }

  const Model& m;
  const Token* tokens_;
  const Index count_;
  float* const* pages_;
  const Index threads_, group_, wide_dim_;
  Team team_;
  const Activations hidden_, normed_, branch_, qkv_, attended_, inner_;
  const Buffer<float> queries_, angles_;
  const Activations scratch_;  // a row for each thread
  std::vector<Index> runs_;  // where tokens begin that attend together, since their sequences begin alike
};

}  // namespace

// A sequence's tokens are consecutive. `wanted` rises, and `logits` gets a row for each of its tokens.
EXPORT decoder_pass(const Model* model, const Token* tokens, Index count, float* const* pages, const float* embeddings,
                    const Index* wanted, Index wanted_count, float* logits) {
  return guarded([&] {
    const Index threads = threads_for(count * model->width * model->width);
    Pass pass(*model, tokens, count, pages, threads);
    parallel(threads, [&](Index thread) { pass.run(thread, embeddings, wanted, wanted_count, logits); });
  });
}
