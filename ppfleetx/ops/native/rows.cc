// Norms, and operations on single elements.
#include "activation.h"
#include "runtime.h"

// out = scale * a + b, where `b` may be absent and `out` may be either of them.
EXPORT scale_add(Index size, double scale, Array a, Array b, Array out) {
  return for_elements(size, [=, factor = float(scale)](Index i, Index n) INLINED {
    Floats x = factor * a.get(i, n);
    out.set(i, b ? x + b.get(i, n) : x, n);
  });
}

// The same call with the same seed is the backward pass.
EXPORT dropout(Index size, Array x, double probability, Index seed, Array out) {
  constexpr Index kBlock = 4096;
  return for_rows(divide_up(size, kBlock), kBlock, [=](Index block) {
    const DropoutRow mask(seed, block, probability);
    const Array from = x + block * kBlock, to = out + block * kBlock;
    for_lanes(std::min(kBlock, size - block * kBlock),
              [&](Index i, Index n) INLINED { to.set(i, from.get(i, n) * mask.factors(i), n); });
  });
}

// activation(gate) * up, where a row is [gate | up].
EXPORT glu(Index rows, Index width, Activation activation, Array gate_up, Array out) {
  return for_rows(rows, 2 * width, [=](Index row) {
    const Array gate = gate_up + 2 * row * width, up = gate + width, to = out + row * width;
    for_lanes(width, [&, activation = activation](Index i, Index n) INLINED {
      to.set(i, activate(activation, gate.get(i, n)).value * up.get(i, n), n);
    });
  });
}

EXPORT glu_backward(Index rows, Index width, Activation activation, Array gate_up, Array gradient, Array out) {
  return for_rows(rows, 2 * width, [=](Index row) {
    const Array gate = gate_up + 2 * row * width, from = gradient + row * width, to = out + 2 * row * width;
    for_lanes(width, [&, width = width, activation = activation](Index i, Index n) INLINED {
      Activated opened = activate(activation, gate.get(i, n));
      Floats g = from.get(i, n);
      to.set(i, g * opened.slope * gate.get(width + i, n), n);
      to.set(width + i, g * opened.value, n);
    });
  });
}

// Layer norm (`centred`) or RMS norm of x + residual. `total`, if given, gets that sum. `moments` gets each row's mean
// and reciprocal deviation.
EXPORT norm(Index rows, Index width, Array x, Array residual, const float* weight, const float* bias, double epsilon,
            Index centred, float* total, float* moments, Array out) {
  return for_rows(rows, 2 * width, [=](Index row) {
    const Array from = x + row * width, skip = residual + row * width, to = out + row * width;
    const Array input = total ? floats(total + row * width) : from;
    Floats sum{}, squares{};
    for_lanes(width, [&](Index i, Index n) INLINED {
      Floats value = skip ? from.get(i, n) + skip.get(i, n) : from.get(i, n);
      if (total) input.set(i, value, n);
      sum += value;
    });
    float mean = centred ? sum_of(sum) / width : 0;
    for_lanes(width, [&](Index i, Index n) INLINED {
      Floats value = first_lanes(input.get(i, n) - mean, n);
      squares += value * value;
    });
    float scale = 1 / std::sqrt(sum_of(squares) / width + float(epsilon));
    for_lanes(width, [&, weight = weight, bias = bias](Index i, Index n) INLINED {
      Floats value = (input.get(i, n) - mean) * scale * load(weight + i, n);
      to.set(i, bias ? value + load(bias + i, n) : value, n);
    });
    if (moments) moments[2 * row] = mean, moments[2 * row + 1] = scale;
  });
}

// `x` and `residual` have the same gradient, each in its own type. Any output may be absent, as may `total_gradient`.
EXPORT norm_backward(Index rows, Index width, Array total, const float* moments, const float* weight, Index centred,
                     Array gradient, Array total_gradient, Array x_gradient, Array residual_gradient,
                     float* weight_gradient, Index add_to_weight, float* bias_gradient, Index add_to_bias) {
  return guarded([&] {
    Index threads = threads_for(2 * rows * width);
    ColumnSums weight_sums(threads, width), bias_sums(threads, width);
    parallel_ranges(rows, threads, [&, weight, width](Index begin, Index end, Index part) {
      float *weight_sum = weight_sums.of(part), *bias_sum = bias_sums.of(part);
      for (Index row = begin; row < end; row++) {
        const Index at = row * width;
        const Array input = total + at, from = gradient + at, skip = total_gradient + at;
        const Array first = x_gradient + at, second = residual_gradient + at;
        const float mean = moments[2 * row], scale = moments[2 * row + 1];
        Floats sum{}, dot{};
        for_lanes(width, [&](Index i, Index n) INLINED {
          Floats normed = (input.get(i, n) - mean) * scale, g = from.get(i, n);
          add_to(weight_sum + i, g * normed);
          add_to(bias_sum + i, g);
          g *= load(weight + i, n);
          sum += g;
          dot += g * normed;
        });
        const float shift = centred ? sum_of(sum) / width : 0, slope = sum_of(dot) / width * scale;
        for_lanes(width, [&](Index i, Index n) INLINED {
          Floats g = (from.get(i, n) * load(weight + i, n) - shift - (input.get(i, n) - mean) * slope) * scale;
          if (skip) g += skip.get(i, n);
          if (first) first.set(i, g, n);
          if (second) second.set(i, g, n);
        });
      }
    });
    weight_sums.write(weight_gradient, add_to_weight);
    bias_sums.write(bias_gradient, add_to_bias);
  });
}

static INLINE float reciprocal_rms(Array x, Index width, float epsilon) {
  Floats squares{};
  for_lanes(width, [&](Index i, Index n) INLINED { squares += x.get(i, n) * x.get(i, n); });
  return 1 / std::sqrt(sum_of(squares) / width + epsilon);
}

// The RMS norm of each query and key head, in rows that hold [q | k | v].
EXPORT norm_heads(Index rows, Index dim, Index heads, Index kv_heads, double epsilon, Array qkv, const float* q_weight,
                  const float* k_weight, Array out) {
  const Index normed = heads + kv_heads, width = (normed + kv_heads) * dim;
  return for_rows(rows, width, [=](Index row) {
    Array from = qkv + row * width, to = out + row * width;
    for (Index head = 0; head < normed; head++, from = from + dim, to = to + dim) {
      const float *weight = head < heads ? q_weight : k_weight, scale = reciprocal_rms(from, dim, epsilon);
      for_lanes(dim, [&](Index i, Index n) INLINED { to.set(i, from.get(i, n) * scale * load(weight + i, n), n); });
    }
    copy(from, to, kv_heads * dim);
  });
}

EXPORT norm_heads_backward(Index rows, Index dim, Index heads, Index kv_heads, double epsilon, Array qkv,
                           const float* q_weight, const float* k_weight, Array gradient, Array out, float* q_gradient,
                           Index add_to_q, float* k_gradient, Index add_to_k) {
  return guarded([&] {
    const Index normed = heads + kv_heads, width = (normed + kv_heads) * dim, threads = threads_for(rows * width);
    ColumnSums q_sums(threads, dim), k_sums(threads, dim);
    parallel_ranges(rows, threads, [=, &q_sums, &k_sums](Index begin, Index end, Index part) {
      for (Index at = begin * width; at < end * width; at += kv_heads * dim) {
        for (Index head = 0; head < normed; head++, at += dim) {
          const Array input = qkv + at, from = gradient + at, to = out + at;
          const float *weight = head < heads ? q_weight : k_weight, scale = reciprocal_rms(input, dim, epsilon);
          float* sum = (head < heads ? q_sums : k_sums).of(part);
          Floats dot{};
          for_lanes(dim, [&](Index i, Index n) INLINED {
            const Floats product = from.get(i, n) * input.get(i, n) * scale;
            add_to(sum + i, product);
            dot += product * load(weight + i, n);
          });
          const float slope = sum_of(dot) / dim * scale;
          for_lanes(dim, [&](Index i, Index n) INLINED {
            to.set(i, (from.get(i, n) * load(weight + i, n) - input.get(i, n) * slope) * scale, n);
          });
        }
        copy(gradient + at, out + at, kv_heads * dim);
      }
    });
    q_sums.write(q_gradient, add_to_q);
    k_sums.write(k_gradient, add_to_k);
  });
}

// Adds each token's gradient to its id's row. Threads own rows, so that a repeated id is summed in order.
EXPORT embedding_backward(Index tokens, Index width, const Index* ids, Array gradient, float* table) {
  return guarded([&] {
    Index threads = threads_for(tokens * width);
    parallel(threads, [=](Index part) {
      for (Index token = 0; token < tokens; token++) {
        if (ids[token] % threads != part) continue;
        const Array from = gradient + token * width;
        float* row = table + ids[token] * width;
        for_lanes(width, [&](Index i, Index n) INLINED { add_to(row + i, from.get(i, n), n); });
      }
    });
  });
}
