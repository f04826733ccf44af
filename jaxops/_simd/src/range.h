// Indices, and ranges of them.
#pragma once

#include <cstdint>

namespace jaxops {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// The indices first <= i < last.
struct Range {
  Index first, last;

  Index size() const { return last - first; }
};

// One of `parts` consecutive ranges that cover [0, count) and differ in size by at most one.
inline Range even_part(Index count, Index parts, Index part) {
  if (parts == 1) return {0, count};  // Divisions are slow beside a small step of the time loop.
  return {count * part / parts, count * (part + 1) / parts};
}

inline Range even_part(Range range, Index parts, Index part) {
  const Range within = even_part(range.size(), parts, part);
  return {range.first + within.first, range.first + within.last};
}

// A binary search for the first i in [0, count) where the condition holds, or `count` if none. The
// condition must also hold for every later i.
template <class Condition>
Index first_where(Index count, const Condition& condition) {
  Range left = {0, count};
  while (left.size() > 0) {
    const Index middle = left.first + left.size() / 2;
    left = condition(middle) ? Range{left.first, middle} : Range{middle + 1, left.last};
  }
  return left.first;
}

}  // namespace jaxops
