// The activation functions, on vectors. Each is within a few ulps and propagates NaN.
#pragma once

#include <type_traits>

#include "vector.h"

namespace jaxops {

enum class Activation : std::int32_t { kSigmoid, kRelu, kTanh, kLinear };

// exp(x) = scale * (1 + excess), saturating just short of overflow and of underflow.
struct Exponential {
  JAXOPS_INLINE explicit Exponential(Vector x) {
    // Write x = n log(2) + r. Adding kShift rounds n and leaves n + 127 in the low bits.
    constexpr float kShift = 0x1.8p23f + 127;
    x = clamp(x, kLowest, 88.0f);
    const Vector shifted = x * 1.44269504f + kShift;
    const Vector n = shifted - kShift;
    const Vector r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // log(2), in two parts.
    scale = Vector(Bits(shifted) << 23);

    // A minimax fit of (expm1(r) - r) / r^2 for |r| <= log(2) / 2.
    const Vector r2 = r * r;
    const Vector fit = (0.499999981f + 0.166665432f * r) +
                       r2 * ((0.0416672018f + 0.00836658059f * r) + 0.00138825102f * r2);
    excess = r + r2 * fit;
  }

  static constexpr float kLowest = -87.0f;
  Vector scale, excess;
};

// exp(x) - 1. A tanh computed from this stays accurate near 0, unlike a tanh computed from exp.
JAXOPS_INLINE Vector expm1(Vector x) {
  const Exponential e(x);
  return e.scale * e.excess + (e.scale - 1.0f);
}

// exp(x) for x <= 0. Results under 2e-38 are flushed to 0.
JAXOPS_INLINE Vector exp_of_negative(Vector x) {
  const Exponential e(x);
  return x < Exponential::kLowest ? Vector{} : e.scale * (1.0f + e.excess);
}

JAXOPS_INLINE Vector activate(Activation activation, Vector x) {
  switch (activation) {
    case Activation::kSigmoid:
      return 1.0f / (expm1(-x) + 2.0f);
    case Activation::kRelu:
      return x < 0.0f ? Vector{} : x;
    case Activation::kTanh: {
      const Vector e = expm1(x + x);
      return e / (e + 2.0f);
    }
    case Activation::kLinear:
      break;
  }
  return x;
}

// The gradient at an activation's input, from the gradient at its output y.
JAXOPS_INLINE Vector activate_backward(Activation activation, Vector grad, Vector y) {
  switch (activation) {
    case Activation::kSigmoid:
      return grad * y * (1.0f - y);
    case Activation::kRelu:
      return y <= 0.0f ? Vector{} : grad;
    case Activation::kTanh:
      return grad * (1.0f - y * y);
    case Activation::kLinear:
      break;
  }
  return grad;
}

inline void activate_in_place(Activation activation, float* x, Index size) {
  const auto apply = [=](auto which) {
    for_each_vector(size, [=](Lanes at) { at.store(x, activate(which, at.load(x))); });
  };
  // Sigmoid and tanh are costly, so each gets its own loop with no switch inside.
  switch (activation) {
    case Activation::kSigmoid:
      return apply(std::integral_constant<Activation, Activation::kSigmoid>{});
    case Activation::kTanh:
      return apply(std::integral_constant<Activation, Activation::kTanh>{});
    default:
      return apply(activation);
  }
}

}  // namespace jaxops
