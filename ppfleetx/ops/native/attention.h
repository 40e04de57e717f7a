// The arguments of attention, and what its forward and backward passes share.
#pragma once

#include "runtime.h"

// A [batch, length, heads, dim] tensor whose last axis is contiguous.
struct Heads {
  Array values;
  Index batch_stride, token_stride, head_stride;

  Array at(Index batch, Index token, Index head) const {
    return values + (batch * batch_stride + token * token_stride + head * head_stride);
  }
};

// Mirrored by `Attention` in library.py.
struct Attention {
  Index batch, queries, keys, heads, kv_heads, dim;
  Heads q, k, v, out;
  float* log_sums;  // [batch, heads, queries], or null
  const Index* starts;  // [batch, queries], or null
  Index causal;
  const float *cos, *sin;  // [batch or 1, length, dim / 2], or null; only where queries == keys
  Index angle_batch_stride;
  double scale, dropout;
  Index seed;
  Index bfloat16;  // whether the products' operands are rounded
  const Index* ends;  // [batch, keys], or null: the first query that no longer sees each key. Only the tiles take it

  Index group() const { return heads / kv_heads; }
  Index row(Index b, Index head, Index query) const { return (b * heads + head) * queries + query; }
  Index end_key(Index query) const { return causal ? query + keys - queries + 1 : keys; }
  Index first_key(Index b, Index query) const {
    return starts ? std::clamp<Index>(starts[b * queries + query], 0, end_key(query) - 1) : 0;
  }
};

// Rotates each pair (x[i], x[i + half]). A `sign` of -1 undoes that, which is also the backward pass.
INLINE void rotate(Array from, const float* cos, const float* sin, float sign, Index half, Array to) {
  for_lanes(half, [&](Index i, Index n) INLINED {
    Floats first = from.get(i, n), second = from.get(half + i, n), c = load(cos + i, n), s = sign * load(sin + i, n);
    to.set(i, first * c - second * s, n);
    to.set(half + i, second * c + first * s, n);
  });
}

// Copies one head's query or key, through the token's rotation if there is one.
INLINE void copy_rotated(const Attention& a, Index b, Index token, float sign, Array from, Array to) {
  Index angle = b * a.angle_batch_stride + token * (a.dim / 2);
  a.cos ? rotate(from, a.cos + angle, a.sin + angle, sign, a.dim / 2, to) : copy(from, to, a.dim);
}
