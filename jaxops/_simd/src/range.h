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
  return {count * part / parts, count * (part + 1) / parts};
}

}  // namespace jaxops
