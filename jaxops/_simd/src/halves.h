// bfloat16 and float16. Both are stored in 16 bits, and converted to floats for arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "array.h"
#include "vector.h"

namespace jaxops {

// Calls body(T{}), where T is the C++ type for one of XLA's float types.
template <class Body>
void with_float_type(Type type, const Body& body) {
  if (type == kTypeOf<float>) return body(float{});
  if (type == kTypeOf<BFloat16>) return body(BFloat16{});
  if (type == kTypeOf<Float16>) return body(Float16{});
  throw std::invalid_argument("An array has the wrong type.");
}

JAXOPS_INLINE Vector widen(BFloat16, Bits x) { return Vector(x << 16); }
JAXOPS_INLINE Bits narrow(BFloat16, Vector x) { return Bits(round_mantissa(x, 16)) >> 16; }

// float16 has 13 fewer mantissa bits than float, and an exponent bias that is 112 less. No
// intermediate value may be a denormal float, because XLA sets the processor to flush denormals.
constexpr std::uint32_t kFloat16Rebias = 112 << 23;

JAXOPS_INLINE Vector widen(Float16, Bits x) {
  const Bits normal = ((x & 0x7fff) << 13) + kFloat16Rebias;
  const Bits denormal = Bits(Vector(normal + (1 << 23)) - 0x1p-14f);
  const Bits not_finite = normal + kFloat16Rebias;
  const Bits exponent = x & 0x7c00;
  const Bits magnitude = exponent == 0 ? denormal : exponent == 0x7c00 ? not_finite : normal;
  return Vector(magnitude | (x & 0x8000) << 16);
}

JAXOPS_INLINE Bits narrow(Float16, Vector x) {
  const Vector size = Vector(Bits(x) & 0x7fffffff);
  const Bits normal = (Bits(round_mantissa(size, 13)) - kFloat16Rebias) >> 13;
  const Bits denormal = Bits(size + 0.5f) & 0x7ff;  // The sum rounds to a multiple of 2^-24.
  const Bits not_finite = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits magnitude = size < 0x1p-14f ? denormal : size < 0x1p16f ? normal : not_finite;
  return magnitude | (Bits(x) >> 16 & 0x8000);
}

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

JAXOPS_INLINE Bits zero_extend(Halves x) {
  // GCC would convert each half of the vector on its own.
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

template <class Half>
JAXOPS_INLINE Vector from_halves(Halves x) {
  if constexpr (std::is_same_v<Half, Float16>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(__F16C__) && defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(x));
#endif
  }
  return widen(Half{}, zero_extend(x));
}

template <class Half>
JAXOPS_INLINE Halves to_halves(Vector x) {
  if constexpr (std::is_same_v<Half, Float16>) {
#if defined(__AVX512F__)
    return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && defined(__AVX2__)
    return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
  }
  return __builtin_convertvector(narrow(Half{}, x), Halves);
}

template <class Half>
  requires std::is_enum_v<Half>
JAXOPS_INLINE Vector load(const Half* from) {
  Halves x;
  std::memcpy(&x, from, sizeof(x));
  return from_halves<Half>(x);
}

template <class Half>
JAXOPS_INLINE void store_first(Half* to, Vector x, int count) {
  const Halves halves = to_halves<Half>(x);
  std::memcpy(to, &halves, count * sizeof(Half));
}

// A slow path, for the few loads where a whole vector would overrun the array.
template <class Half>
[[gnu::noinline]] Vector load_first(const Half* from, int count) {
  Half padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load<Half>(padded);
}

// `Lanes::load` for any float type.
template <class T>
JAXOPS_INLINE Vector load_at(Lanes at, const T* row) {
  return at.count == kLanes ? load(row + at.offset) : load_first(row + at.offset, at.count);
}

JAXOPS_INLINE float to_float(float x) { return x; }

template <class Half>
JAXOPS_INLINE float to_float(Half x) {
  return widen(Half{}, Bits{} + static_cast<std::uint16_t>(x))[0];
}

// sum += value * row. The tail is scalar because a masked store would stall the next load of sum.
template <class T>
JAXOPS_INLINE void add_row(float* sum, float value, const T* row, Index size) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) store(sum + i, load(sum + i) + value * load(row + i));
  for (; i < size; ++i) sum[i] += value * to_float(row[i]);
}

template <class T>
inline void load_row(float* to, const T* row, Index size) {
  for_each_vector(size, [=](Lanes at) { at.store(to, load_at(at, row)); });
}

// Rounds a row of floats to T.
template <class T>
inline void store_row(T* to, const float* row, Index size) {
  for_each_vector(size, [=](Lanes at) { store_first(to + at.offset, at.load(row), at.count); });
}

}  // namespace jaxops
