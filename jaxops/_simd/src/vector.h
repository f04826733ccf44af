// A vector of floats, as wide as the instruction set that this file is compiled for.
//
// Arithmetic, comparisons and `?:` come from the vector extensions of GCC and Clang, so the
// kernels are written once for every width.
#pragma once

#if defined(JAXOPS_ANY_WIDTH)
#error "This source is compiled once for all vector widths. See CMakeLists.txt."
#endif

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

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

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));  // Casts keep the bits.

// These must be typedefs: Clang ignores `aligned` on the type in a `using`, and then emits loads
// that crash on unaligned rows.
typedef float UnalignedVector __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef float UnalignedFour __attribute__((vector_size(16), aligned(4)));
static_assert(alignof(UnalignedVector) == 4 && alignof(UnalignedFour) == 4);

JAXOPS_INLINE Vector broadcast(float x) { return x - Vector{}; }
JAXOPS_INLINE Vector load(const float* from) {
  return *reinterpret_cast<const UnalignedVector*>(from);
}
JAXOPS_INLINE void store(float* to, Vector x) { *reinterpret_cast<UnalignedVector*>(to) = x; }

constexpr int kToL1 = 3, kToL2 = 2;

// The address may lie past the end of the array, where pointer arithmetic would be undefined.
template <int kLocality = kToL1, class T>
JAXOPS_INLINE void prefetch(const T* array, Index offset) {
  const auto address = reinterpret_cast<std::uintptr_t>(array) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// These touch only the first `count` floats, 0 <= count <= kLanes. The other lanes load as zero.
#if defined(__AVX512F__)
JAXOPS_INLINE Vector load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
JAXOPS_INLINE void store_first(float* to, Vector x, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}
#elif defined(__AVX2__)
JAXOPS_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
JAXOPS_INLINE Vector load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
JAXOPS_INLINE void store_first(float* to, Vector x, int count) {
  _mm256_maskstore_ps(to, first_lanes(count), x);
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

JAXOPS_INLINE void transpose_4x4(const float* from, Index from_stride, float* to, Index to_stride) {
  using Four = UnalignedFour;
  const auto row = [&](int i) { return *reinterpret_cast<const Four*>(from + i * from_stride); };
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const Four even_low = low(row(0), row(2)), even_high = high(row(0), row(2));
  const Four odd_low = low(row(1), row(3)), odd_high = high(row(1), row(3));
  *reinterpret_cast<Four*>(to) = low(even_low, odd_low);
  *reinterpret_cast<Four*>(to + to_stride) = high(even_low, odd_low);
  *reinterpret_cast<Four*>(to + 2 * to_stride) = low(even_high, odd_high);
  *reinterpret_cast<Four*>(to + 3 * to_stride) = high(even_high, odd_high);
}

// The helpers from here to `clamp` take any vector type V.
template <class V>
using Element = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);

// {f(0), f(1), ...}. Compilers turn this into a shuffle more reliably than a loop.
template <class V, class F>
JAXOPS_INLINE V make_vector(F f) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return V{f(lane)...};
  }(std::make_integer_sequence<int, kLanesOf<V>>());
}

// 0, 1, 2 and so on.
template <class V = decltype(Vector{} < Vector{})>
JAXOPS_INLINE V lane_numbers() {
  V numbers = {};
  for (int lane = 0; lane < kLanesOf<V>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Lane by lane. Both may drop a NaN.
inline constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
inline constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };

// A horizontal reduction, with the result in lane 0. It combines the 16-byte parts of x in order,
// and then the lanes within a part.
template <class V, class Combine>
[[gnu::flatten]] JAXOPS_INLINE V reduce_lanes(V x, Combine combine) {
  constexpr int kPartLanes = 16 / sizeof(Element<V>);
  const auto swap_lanes = [](V v, int distance) {
    return make_vector<V>([=](int lane) { return v[lane ^ distance]; });
  };
  V y = x;
#pragma GCC unroll 4
  for (int i = kPartLanes; i < kLanesOf<V>; i += kPartLanes) y = combine(y, swap_lanes(x, i));
#pragma GCC unroll 4
  for (int i = kPartLanes / 2; i > 0; i /= 2) y = combine(y, swap_lanes(y, i));
  return y;
}

JAXOPS_INLINE auto sum_lanes(auto x) {
  return reduce_lanes(x, [](auto a, auto b) { return a + b; })[0];
}
JAXOPS_INLINE auto largest_lane(auto x) { return reduce_lanes(x, larger)[0]; }
JAXOPS_INLINE auto smallest_lane(auto x) { return reduce_lanes(x, smaller)[0]; }

// Propagates NaN.
JAXOPS_INLINE Vector clamp(Vector x, float low, float high) {
  // GCC turns the portable form into blends, which make a sigmoid a third slower.
#if defined(__AVX512F__)
  x = _mm512_maskz_max_ps(0xffff, broadcast(low), x);
  return _mm512_maskz_min_ps(0xffff, broadcast(high), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(broadcast(high), _mm256_max_ps(broadcast(low), x));
#else
  x = broadcast(low) > x ? broadcast(low) : x;
  return broadcast(high) < x ? broadcast(high) : x;
#endif
}

// Drops the lowest `dropped_bits` >= 1 bits of the mantissa, rounding to nearest even. The exponent
// keeps float's range.
JAXOPS_INLINE Vector round_mantissa(Vector x, int dropped_bits) {
  const Bits odd = (Bits(x) >> dropped_bits) & 1;
  const Bits rounded = (Bits(x) + ((1u << (dropped_bits - 1)) - 1) + odd) & (~0u << dropped_bits);
  return x == x ? Vector(rounded) : x;
}

// One iteration of a vector loop over equally long arrays: the `count` floats from `offset` on.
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

// Calls body(Lanes) over [0, size). Once inlined, the main loop has no masked loads or stores.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(Index size, const Body& body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(Lanes{offset, kLanes});
  if (offset < size) body(Lanes{offset, static_cast<int>(size - offset)});
}

}  // namespace jaxops
