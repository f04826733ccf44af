// Keys map entries of any type to int32, such that top-k always wants the largest keys.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#include "vector.h"

namespace jaxops::top_k {

// AVX-512 uses AVX2's code: long rows are memory-bound, and short rows cannot fill more lanes.
constexpr int kKeyLanes = std::min(kLanes, 8);

using Key = std::int32_t;
using Keys = Key __attribute__((vector_size(4 * kKeyLanes)));  // Also indices, counts and masks.
using UnsignedKeys = std::uint32_t __attribute__((vector_size(4 * kKeyLanes)));

constexpr Key kLowest = std::numeric_limits<Key>::min(), kHighest = std::numeric_limits<Key>::max();

// Maps the sign-extended bits of an entry, or a vector of them, to keys and back.
struct Order {
  Key magnitude;  // The bits to invert in a negative float. 0 for integers.
  Key flip;       // The top bit for unsigned types, else 0. Inverted to select the smallest k.

  template <class T>
  JAXOPS_INLINE T key(T bits) const {
    return bits ^ ((bits >> 31) & magnitude) ^ flip;
  }
  template <class T>
  JAXOPS_INLINE T bits(T key) const {
    return key ^ flip ^ (((key ^ flip) >> 31) & magnitude);
  }
};

JAXOPS_INLINE Keys splat(Key key) { return key + Keys{}; }

JAXOPS_INLINE Keys load_lanes(const std::int32_t* from) {
  Keys keys;
  std::memcpy(&keys, from, sizeof keys);
  return keys;
}

template <class T>
JAXOPS_INLINE Keys load_strided(const T* from, Index stride) {
  return make_vector<Keys>([&](int lane) { return from[lane * stride]; });
}

JAXOPS_INLINE void store_lanes(std::int32_t* to, Keys keys) { std::memcpy(to, &keys, sizeof keys); }

#if defined(__AVX2__)

constexpr Keys kLane = {0, 1, 2, 3, 4, 5, 6, 7};

JAXOPS_INLINE Keys load_lanes(const std::int16_t* from) {
  return Keys(_mm256_cvtepi16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

JAXOPS_INLINE bool any(Keys mask) { return _mm256_movemask_ps(__m256(mask)); }

// For each mask, the indices of its set lanes, one per byte.
inline constexpr auto kSetLanes = [] {
  std::array<std::uint64_t, 256> table = {};
  for (unsigned mask = 1; mask < 256; ++mask) {
    table[mask] = table[mask & (mask - 1)] << 8 | std::countr_zero(mask);
  }
  return table;
}();

// A compress-store of the masked lanes of a and b. Returns their count. May write a whole vector.
JAXOPS_INLINE int compress(Keys mask, Keys a, Keys b, Key* to_a, Key* to_b) {
  const unsigned set = _mm256_movemask_ps(__m256(mask));
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes[set]));
  store_lanes(to_a, Keys(_mm256_permutevar8x32_epi32(__m256i(a), lanes)));
  store_lanes(to_b, Keys(_mm256_permutevar8x32_epi32(__m256i(b), lanes)));
  return std::popcount(set);
}

#else

constexpr Keys kLane = {0, 1, 2, 3};

JAXOPS_INLINE Keys load_lanes(const std::int16_t* from) {
  std::int16_t narrow __attribute__((vector_size(2 * kKeyLanes)));
  std::memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Keys);
}

JAXOPS_INLINE bool any(Keys mask) {
  return reduce_lanes(mask, [](Keys a, Keys b) { return a | b; })[0];
}

JAXOPS_INLINE int compress(Keys mask, Keys a, Keys b, Key* to_a, Key* to_b) {
  int count = 0;
  for (int lane = 0; lane < kKeyLanes; ++lane) {
    to_a[count] = a[lane];
    to_b[count] = b[lane];
    count -= mask[lane];
  }
  return count;
}

#endif

}  // namespace jaxops::top_k
