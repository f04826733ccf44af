// Top-k for rows too short to fill vectors: each lane runs an insertion sort on its own row.
#pragma once

#include "matrix.h"
#include "top_k/keys.h"

namespace jaxops::top_k {

constexpr Index kMaxSlots = 2 * kKeyLanes;

// The insertion sort costs width * k, so it beats the general path only for small sizes.
constexpr bool is_short(Index width, Index k) {
  return k <= kMaxSlots && width * (k + 3) <= 72 * kKeyLanes;
}

// Processes the kKeyLanes rows from `first` on.
template <class T>
void select_short_rows(View<const T> x, Index first, Order order, View<T> values,
                       View<std::int32_t> indices) {
  struct Slot {
    Keys key, index;
  };
  const auto choose = [](Keys mask, const Slot& a, const Slot& b) {
    return Slot{mask ? a.key : b.key, mask ? a.index : b.index};
  };
  const Index k = values.cols;
  Slot best[kMaxSlots];
  for (Index column = 0; column < x.cols; ++column) {
    const Slot next = {order.key(load_strided(x[first] + column, x.stride)), splat(column)};
    Index slot = std::min(column, k - 1);
    Slot kept = column < k ? next : choose(next.key > best[slot].key, next, best[slot]);
    for (; slot > 0; --slot) {
      const Slot ahead = best[slot - 1];
      const Keys overtakes = next.key > ahead.key;
      best[slot] = choose(overtakes, ahead, kept);
      kept = choose(overtakes, next, ahead);
    }
    best[0] = kept;
  }
  for (Index slot = 0; slot < k; ++slot) {
    const Keys bits = order.bits(best[slot].key);
    for (int lane = 0; lane < kKeyLanes; ++lane) {
      values[first + lane][slot] = bits[lane];
      indices[first + lane][slot] = best[slot].index[lane];
    }
  }
}

}  // namespace jaxops::top_k
