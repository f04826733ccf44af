// The entries of a row that may still be among its best k, and how to finish with them.
#pragma once

#include "top_k/keys.h"

namespace jaxops::top_k {

struct Entry {
  Key key;
  std::int32_t index;
};

// In the order of their indices. Both arrays have a vector to spare, and are one allocation.
struct Candidates {
  Key* keys;
  std::int32_t* indices;
  Index size = 0;

  // Which of these keys could still win, if k of the row's keys reach `bar`. Once there are k
  // candidates, a key that only ties with the bar comes too late.
  JAXOPS_INLINE Keys could_win(Keys next, Key bar, Index k) const {
    return size < k ? next >= bar : next > bar;
  }

  // Takes the lanes that the mask has.
  JAXOPS_INLINE void append(Keys mask, Keys new_keys, Keys new_indices) {
    size += compress(mask, new_keys, new_indices, keys + size, indices + size);
  }
};

// How many keys may lie above the result of `find_bar`.
constexpr Index most_above_bar(Index k) { return k + k / 8; }

// A key that at least k of these keys reach, and that few more exceed. The array must have a vector
// to spare, which is overwritten.
Key find_bar(Key* keys, Index size, Index k);

// The best k candidates, best first. The result lies in `spare`, which has room for all the
// candidates and a vector more, or over the candidates themselves.
const Entry* best_first(Candidates candidates, Index k, Entry* spare);

}  // namespace jaxops::top_k
