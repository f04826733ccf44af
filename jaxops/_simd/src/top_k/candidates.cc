// Unlike quickselect, nothing here picks a pivot from the data, so there is no slow worst case.
#include "top_k/candidates.h"

#include <functional>
#include <numeric>
#include <utility>

namespace jaxops::top_k {
namespace {

// Comparing all pairs is branch-free, which makes it the fastest method up to these sizes.
constexpr Index kPairwiseThreshold = 5 * kKeyLanes, kPairwiseSelect = 7 * kKeyLanes;
constexpr Index kPairwiseSort = 24 * kKeyLanes;

// Returns the k-th largest key, which is the smallest key that fewer than k keys exceed.
Key threshold_by_pairs(const Key* keys, Index size, Index k) {
  Keys threshold = splat(kHighest);
  for (Index i = 0; i < size; i += kKeyLanes) {
    const Keys own = load_lanes(keys + i);
    Keys above = {};
    for (Index j = 0; j < size; j += kKeyLanes) {
      for (int lane = 0; lane < kKeyLanes; ++lane) above -= keys[j + lane] > own;
    }
    threshold = smaller(threshold, above < Key(k) ? own : threshold);
  }
  return smallest_lane(threshold);
}

// Bisects the range of values that holds the k-th largest key, at most 32 times. Each new bound
// snaps to the nearest key, so keys with few distinct values need few iterations.
Key threshold_by_bisection(const Key* keys, Index size, Index k) {
  Keys lowest = splat(keys[0]), highest = lowest;
  for (Index i = 0; i < size; i += kKeyLanes) {
    lowest = smaller(lowest, load_lanes(keys + i));
    highest = larger(highest, load_lanes(keys + i));
  }
  Key low = smallest_lane(lowest), high = largest_lane(highest);
  while (low < high) {
    const Key middle = std::midpoint(high, low);  // Rounds up.
    // Modulo 2^32, `distance` is least for the nearest key above, and most for the nearest below.
    UnsignedKeys least = ~UnsignedKeys{}, most = {};
    Keys below = {};
    for (Index i = 0; i < size; i += kKeyLanes) {
      const Keys next = load_lanes(keys + i);
      const UnsignedKeys distance = UnsignedKeys(next) - std::uint32_t(middle);
      least = smaller(least, distance);
      most = larger(most, distance);
      below -= next < middle;
    }
    const Index reached = round_up(size, kKeyLanes) - std::uint32_t(sum_lanes(below));
    if (reached < k) {
      high = middle + largest_lane(most);
    } else {
      low = middle + smallest_lane(least);
      if (reached <= max_above_threshold(k)) break;
    }
  }
  return low;
}

void prune(Candidates& candidates, Index k) {
  const Key threshold = find_threshold(candidates.keys, candidates.size, k);
  Candidates kept = {candidates.keys, candidates.indices};
  for (Index i = 0; i < candidates.size; i += kKeyLanes) {
    const Keys next = load_lanes(kept.keys + i), valid = kLane < Key(candidates.size - i);
    kept.append(kept.could_win(next, threshold, k) & valid, next, load_lanes(kept.indices + i));
  }
  candidates = kept;
}

// A rank sort: a candidate's rank is the number of candidates that precede it.
void rank_sort(const Candidates& candidates, Entry* sorted) {
  const auto [keys, indices, size] = candidates;
  const Index last = (size - 1) / kKeyLanes * kKeyLanes;
  store_lanes(keys + size, splat(kLowest));
  for (Index i = 0; i < size; i += kKeyLanes) {
    const Keys own = load_lanes(keys + i);
    Keys rank = splat(i);
    for (Index j = 0; j < i; j += kKeyLanes) {
      for (int lane = 0; lane < kKeyLanes; ++lane) rank += keys[j + lane] < own;
    }
    for (int lane = 0; lane < kKeyLanes; ++lane) {
      rank -= (keys[i + lane] > own) | ((keys[i + lane] == own) & (lane < kLane));
    }
    for (Index j = i + kKeyLanes; j <= last; j += kKeyLanes) {
      for (int lane = 0; lane < kKeyLanes; ++lane) rank -= keys[j + lane] > own;
    }
    for (int lane = 0; lane < kKeyLanes; ++lane) {
      sorted[rank[lane]] = {keys[i + lane], indices[i + lane]};
    }
  }
}

// A stable radix sort by distance from the largest key. It skips bits that are 0 in every distance.
const Entry* radix_sort(const Candidates& candidates, Entry* from) {
  constexpr int kSmallDigit = 8, kLargeDigit = 11;
  const auto [keys, indices, size] = candidates;
  Key highest = kLowest;
  for (Index i = 0; i < size; ++i) highest = std::max(highest, keys[i]);
  const auto distance = [highest](Key key) { return std::uint32_t(highest) - key; };
  std::uint32_t used = 0;
  for (Index i = 0; i < size; ++i) {
    used |= distance(keys[i]);
    from[i] = {keys[i], indices[i]};
  }
  Entry* to = reinterpret_cast<Entry*>(keys);
  const int widest = size < (1 << kLargeDigit) ? kSmallDigit : kLargeDigit;
  while (used) {
    const int shift = std::countr_zero(used), bits = std::bit_width(used) - shift;
    const std::uint32_t mask = (1u << ceil_div(bits, ceil_div(bits, widest))) - 1;
    const auto digit = [&](Entry entry) { return distance(entry.key) >> shift & mask; };
    std::uint32_t starts[1 << kLargeDigit];
    std::fill_n(starts, mask + 1, 0);
    for (Index i = 0; i < size; ++i) ++starts[digit(from[i])];
    std::exclusive_scan(starts, starts + mask + 1, starts, 0u);
    for (Index i = 0; i < size; ++i) {
      const Entry entry = from[i];
      to[starts[digit(entry)]++] = entry;
    }
    std::swap(from, to);
    used &= ~(mask << shift);
  }
  return from;
}

// If the candidates are already sorted, or strictly reversed, copies the top k and returns true.
bool copy_if_sorted(const Candidates& candidates, Index k, Entry* sorted) {
  const auto [keys, indices, size] = candidates;
  if (std::is_sorted(keys, keys + size, std::greater())) {
    for (Index i = 0; i < k; ++i) sorted[i] = {keys[i], indices[i]};
  } else if (std::adjacent_find(keys, keys + size, std::greater_equal()) == keys + size) {
    for (Index i = 0; i < k; ++i) sorted[i] = {keys[size - 1 - i], indices[size - 1 - i]};
  } else {
    return false;
  }
  return true;
}

}  // namespace

Key find_threshold(Key* keys, Index size, Index k) {
  store_lanes(keys + size, splat(kLowest));
  return size <= kPairwiseThreshold ? threshold_by_pairs(keys, size, k)
                                    : threshold_by_bisection(keys, size, k);
}

const Entry* sort_top_k(Candidates candidates, Index k, Entry* scratch) {
  if (candidates.size > kPairwiseSelect) {
    if (copy_if_sorted(candidates, k, scratch)) return scratch;
    if (candidates.size > k + k / 2) prune(candidates, k);
    if (candidates.size > kPairwiseSort) return radix_sort(candidates, scratch);
  }
  rank_sort(candidates, scratch);
  return scratch;
}

}  // namespace jaxops::top_k
