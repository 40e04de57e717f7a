// Activation functions, each with its derivative. The compiler drops whichever of the two is unused.
#pragma once

#include "simd.h"

// In the order of `ACTIVATIONS` in reference.py.
enum class Activation : Index { kNone, kGelu, kGeluTanh, kRelu, kSilu };

struct Activated {
  Floats value, slope;
};

INLINE Activated activate(Activation kind, Floats x) {
  switch (kind) {
    case Activation::kGelu: {
      // Abramowitz and Stegun's 7.1.26 gives the normal distribution's tail within 1e-7.
      Floats t = 1.f / (1.f + 0.231641888f * maximum(x, -x));
      Floats bell = exponential(-0.5f * x * x);
      Floats tail = ((((0.530702715f * t - 0.726576014f) * t + 0.710706871f) * t - 0.142248368f) * t + 0.127414796f) *
                    t * bell;
      Floats below = x < 0.f ? tail : 1.f - tail;
      return {x * below, below + x * bell * 0.398942280f};
    }
    case Activation::kGeluTanh: {
      Floats gate = sigmoid(x * (1.595769122f + 0.0713548163f * x * x));
      return {x * gate, gate + x * gate * (1.f - gate) * (1.595769122f + 0.214064449f * x * x)};
    }
    case Activation::kRelu:
      return {x < 0.f ? Floats{} : x, x > 0.f ? splat(1.f) : Floats{}};
    case Activation::kSilu: {
      Floats gate = sigmoid(x);
      return {x * gate, gate + x * gate * (1.f - gate)};
    }
    default:
      return {x, splat(1.f)};
  }
}

// out = activation(sums + bias). `before`, if given, gets sums + bias. Either may be `sums` itself.
INLINE void finish_row(const float* sums, const float* bias, Activation activation, Array before, Array out,
                       Index width) {
  for_lanes(width, [&](Index i, Index n) INLINED {
    Floats x = load(sums + i, n);
    if (bias) x += load(bias + i, n);
    if (before) before.set(i, x, n);
    out.set(i, activate(activation, x).value, n);
  });
}
