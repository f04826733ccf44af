// Candidates are the entries of a row that may still be in its top k.
#pragma once

#include "top_k/keys.h"

namespace jaxops::top_k {

struct Entry {
  Key key;
  std::int32_t index;
};

// Sorted by index. The two arrays are one allocation, and each has one vector of padding.
struct Candidates {
  Key* keys;
  std::int32_t* indices;
  Index size = 0;

  // Masks the keys that could be in the top k, given that k of the row's keys are >= `threshold`.
  // Ties go to the lower index, so once there are k candidates, a key equal to the threshold loses.
  JAXOPS_INLINE Keys could_win(Keys next, Key threshold, Index k) const {
    return size < k ? next >= threshold : next > threshold;
  }

  // Appends the masked lanes.
  JAXOPS_INLINE void append(Keys mask, Keys new_keys, Keys new_indices) {
    size += compress(mask, new_keys, new_indices, keys + size, indices + size);
  }
};

// How many keys may lie above the result of `find_threshold`.
constexpr Index max_above_threshold(Index k) { return k + k / 8; }

// Returns a threshold such that at least k keys are >= it, and at most max_above_threshold(k) are >
// it. Overwrites one vector of padding after the keys.
Key find_threshold(Key* keys, Index size, Index k);

// Returns the top k candidates, largest first. The result is in `scratch`, or overwrites the
// candidates. `scratch` must have room for all the candidates plus one vector.
const Entry* sort_top_k(Candidates candidates, Index k, Entry* scratch);

}  // namespace jaxops::top_k
