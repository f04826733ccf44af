// A vector of floats, as wide as the instruction set that this file is compiled for.
//
// Arithmetic, comparisons and `?:` come from the vector extensions of GCC and Clang, so the
// kernels are written once for every width.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "range.h"

#define JAXOPS_INLINE [[gnu::always_inline]] inline

namespace jaxops {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));  // Casts reinterpret.
using UnalignedVector = float __attribute__((vector_size(4 * kLanes), aligned(4)));

JAXOPS_INLINE Vector broadcast(float x) { return x - Vector{}; }
JAXOPS_INLINE Vector load(const float* from) {
  return *reinterpret_cast<const UnalignedVector*>(from);
}
JAXOPS_INLINE void store(float* to, Vector x) { *reinterpret_cast<UnalignedVector*>(to) = x; }

// These touch only the first `count` floats, 0 <= count <= kLanes. The other lanes load as zero.
#if defined(__AVX512F__)
JAXOPS_INLINE Vector load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
JAXOPS_INLINE void store_first(float* to, Vector x, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}
#else
JAXOPS_INLINE Vector load_first(const float* from, int count) {
  Vector x = {};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane < count ? from[lane] : 0.0f;
  return x;
}
JAXOPS_INLINE void store_first(float* to, Vector x, int count) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = x[lane];
  }
}
#endif

// NaN passes through.
JAXOPS_INLINE Vector clamp(Vector x, float low, float high) {
  x = broadcast(low) > x ? broadcast(low) : x;
  return broadcast(high) < x ? broadcast(high) : x;
}

// Rounds to nearest even at a mantissa that is `dropped_bits` >= 1 shorter than float's.
JAXOPS_INLINE Vector round_mantissa(Vector x, int dropped_bits) {
  const Bits odd = (Bits(x) >> dropped_bits) & 1;
  const Bits rounded = (Bits(x) + ((1u << (dropped_bits - 1)) - 1) + odd) & (~0u << dropped_bits);
  return x == x ? Vector(rounded) : x;
}

// A place in a loop over arrays of one length: the `count` floats from `offset` on.
struct Lanes {
  Index offset;
  int count;

  JAXOPS_INLINE Vector load(const float* array) const {
    return count == kLanes ? jaxops::load(array + offset) : load_first(array + offset, count);
  }
  JAXOPS_INLINE void store(float* array, Vector x) const {
    count == kLanes ? jaxops::store(array + offset, x) : store_first(array + offset, x, count);
  }
};

// Calls body(Lanes) over [0, size). Inlining leaves the main loop with whole vectors only.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(Index size, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(Lanes{offset, kLanes});
  if (offset < size) body(Lanes{offset, static_cast<int>(size - offset)});
}

}  // namespace jaxops
