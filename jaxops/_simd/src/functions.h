// Elementary functions of vectors. Each is within a few ulps, and right for NaN and infinities.
// As in XLA, denormal numbers count as zero.
#pragma once

#include <cstddef>
#include <limits>

#include "vector.h"

namespace jaxops {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;  // log(2), in two parts.

JAXOPS_INLINE Vector abs(Vector x) { return Vector(Bits(x) & 0x7fffffff); }
JAXOPS_INLINE Vector with_sign_of(Vector x, Vector size) {
  return Vector((Bits(x) & 0x80000000) | (Bits(size) & 0x7fffffff));
}

// Both propagate NaN.
JAXOPS_INLINE Vector maximum(Vector a, Vector b) { return a == a ? larger(a, b) : a; }
JAXOPS_INLINE Vector minimum(Vector a, Vector b) { return a == a ? smaller(a, b) : a; }

// To the nearest even.
JAXOPS_INLINE Vector round(Vector x) {
  return abs(x) < 0x1p23f ? with_sign_of(x, (abs(x) + 0x1p23f) - 0x1p23f) : x;
}
JAXOPS_INLINE Vector floor(Vector x) { return round(x) > x ? round(x) - 1.0f : round(x); }

JAXOPS_INLINE Vector sqrt(Vector x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// The constant term comes first.
template <std::size_t kTerms>
JAXOPS_INLINE Vector polynomial(Vector x, const float (&coefficients)[kTerms]) {
  Vector sum = broadcast(coefficients[kTerms - 1]);
#pragma GCC unroll 16
  for (std::size_t n = 2; n <= kTerms; ++n) sum = sum * x + coefficients[kTerms - n];
  return sum;
}

// exp(x) = scale * (1 + excess), saturating just short of overflow and of underflow.
struct Exponential {
  JAXOPS_INLINE explicit Exponential(Vector x) {
    // Write x = n log(2) + r. Adding kShift rounds n and leaves n + 127 in the low bits.
    constexpr float kShift = 0x1.8p23f + 127;
    x = clamp(x, kLowest, kHighest);
    const Vector shifted = x * 1.44269504f + kShift;
    const Vector n = shifted - kShift;
    const Vector r = (x - n * kLog2High) - n * kLog2Low;
    scale = Vector(Bits(shifted) << 23);

    // A minimax fit of (expm1(r) - r) / r^2 for |r| <= log(2) / 2.
    const Vector r2 = r * r;
    const Vector fit = (0.499999981f + 0.166665432f * r) +
                       r2 * ((0.0416672018f + 0.00836658059f * r) + 0.00138825102f * r2);
    excess = r + r2 * fit;
  }

  static constexpr float kLowest = -87.0f, kHighest = 88.0f;
  Vector scale, excess;
};

JAXOPS_INLINE Vector saturating_expm1(Vector x) {
  const Exponential e(x);
  return e.scale * e.excess + (e.scale - 1.0f);
}

// exp(x) for x <= 0. Results under 2e-38 are flushed to 0.
JAXOPS_INLINE Vector exp_of_negative(Vector x) {
  const Exponential e(x);
  return x < Exponential::kLowest ? Vector{} : e.scale * (1.0f + e.excess);
}

// `Exponential` saturates just before overflow, so above its limit compute e * function(x - 1).
template <class Saturating>
JAXOPS_INLINE Vector up_to_overflow(Vector x, Saturating function) {
  const Vector y = function(x > Exponential::kHighest ? x - 1.0f : x);
  return x > Exponential::kHighest ? y * 2.71828183f : y;
}
JAXOPS_INLINE Vector exp(Vector x) {
  return up_to_overflow(x, [](Vector y) { return exp_of_negative(y); });
}
JAXOPS_INLINE Vector expm1(Vector x) {
  return up_to_overflow(x, [](Vector y) { return saturating_expm1(y); });
}

JAXOPS_INLINE Vector logistic(Vector x) {
  const Exponential e(-x);
  return 1.0f / (e.scale * e.excess + (e.scale + 1.0f));
}

// This stays accurate near 0, unlike a tanh computed from exp.
JAXOPS_INLINE Vector tanh(Vector x) {
  const Vector e = saturating_expm1(x + x);
  return e / (e + 2.0f);
}

JAXOPS_INLINE Vector log(Vector x) {
  // Write x = 2^n m, with m within a factor of sqrt(2) of 1. Then log(m) = 2 atanh(s).
  constexpr std::uint32_t kOne = 0x3f800000, kRootOfHalf = 0x3f3504f3;
  const Bits exponent = (Bits(x) + (kOne - kRootOfHalf)) >> 23;
  const Vector n = Vector(exponent | Bits(broadcast(0x1p23f))) - (0x1p23f + 127);
  const Vector f = Vector(Bits(x) - (exponent << 23) + kOne) - 1.0f;
  const Vector s = f / (f + 2.0f), s2 = s * s;
  const Vector series = s2 * polynomial(s2, {2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9});
  const Vector y = n * kLog2High + (n * kLog2Low + (f - s * (f - series)));  // 2 s = f - s f.
  const Vector not_positive = x == 0.0f ? broadcast(-kInfinity) : broadcast(kNaN);
  return x > 0.0f ? (x < kInfinity ? y : x) : not_positive;
}

JAXOPS_INLINE Vector log1p(Vector x) {
  const Vector sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
  return log(sum) + (lost == lost ? lost : Vector{});
}

// erfc(x) for x >= 0.
JAXOPS_INLINE Vector erfc_of_positive(Vector x) {
  x = clamp(x, 0.0f, 10.0f);
  // A fit of erfc(x) exp(x^2) / t.
  const Vector t = 2.0f / (x + 2.0f);
  const Vector fit =
      polynomial(t - 0.5f, {0.510791372f, 0.687160843f, 0.558939141f, 0.145749419f, -0.171870973f,
                            -0.103142509f, 0.0954708217f, 0.0490112697f, -0.0601087077f});
  // exp would magnify the rounding of x^2, but the square of x's leading bits is exact.
  const Vector high = Vector(Bits(x) & 0xfffff000), rest = (high - x) * (high + x);
  const Vector exp_of_rest = polynomial(rest, {1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24});
  return exp_of_negative(-high * high) * (exp_of_rest * t * fit);
}

JAXOPS_INLINE Vector erfc(Vector x) {
  const Vector y = erfc_of_positive(abs(x));
  return x < 0.0f ? 2.0f - y : y;
}

JAXOPS_INLINE Vector erf(Vector x) {
  // A fit of erf(x) / x for |x| <= 1.
  const Vector fit = polynomial(x * x, {1.12837917f, -0.376126256f, 0.112835822f, -0.0268536911f,
                                        0.00518809889f, -0.000800818934f, 7.84725918e-05f});
  return abs(x) < 1.0f ? x * fit : with_sign_of(x, 1.0f - erfc_of_positive(abs(x)));
}

}  // namespace jaxops
