// The three products of a sparse matrix [outer, inner] with dense matrices of one width.
// jaxops/_ops/sparse/contraction.py defines them, and the rules for an index that is out of range.
#pragma once

#include <algorithm>
#include <cstdint>

#include "array.h"
#include "team.h"
#include "vector.h"

namespace jaxops::sparse {

// The sparsity pattern, in CSR form or with rows of equal length. The indices are unchecked, but
// the offsets are in range and sorted.
struct Structure {
  const std::int32_t* indices;
  Index capacity, rows;
  const std::int32_t* offsets;
  Index first = 0, length = 0;  // With no offsets, row r starts at entry first + r * length.

  Index start(Index row) const { return offsets ? offsets[row] : first + row * length; }
  Range entries(Index row) const { return {start(row), start(row + 1)}; }
  Range entries() const { return {start(0), start(rows)}; }

  Structure slice(Range range) const {
    return {indices,
            capacity,
            range.size(),
            offsets ? offsets + range.first : nullptr,
            start(range.first),
            length};
  }
  Structure as_one_row(Range range) const {
    return {indices, capacity, 1, nullptr, range.first, range.size()};
  }

  // The row that holds an entry, which must be in `entries()`.
  Index row_of(Index entry) const {
    return first_where(rows, [&](Index row) { return start(row + 1) > entry; });
  }

  // The index of an entry some way ahead, for prefetching.
  Index upcoming_index(Index entry) const { return indices[std::min(entry + 24, capacity - 1)]; }
};

// The entries' values. Null data means that every value is 1.
struct Values {
  const float* data;

  float operator[](Index entry) const { return data ? data[entry] : 1.0f; }
};

// A running sum of n equal floats is off by up to n / 2^25, so a longer one is taken in parts.
constexpr Index kLongestSum = 1024;

constexpr Index kTasksPerThread = 8;  // Lets other threads steal from one that starts late.

// How many threads are worth waking for `visits` accesses to rows of this width.
inline Index count_threads(const ThreadPool& pool, Index visits, Index width) {
  constexpr Index kWorkPerThread = 1 << 17, kWorkPerVisit = 16;
  return pool.threads_for(visits * (width + kWorkPerVisit), kWorkPerThread);
}

// Masked loads are slow, so a row's last vector overreads into the next row and the extra lanes are
// dropped. Returns how many rows can be read that way inside the matrix: all but the last few.
template <class T>
std::size_t count_overreadable_rows(View<T> matrix) {
  const Index overrun = round_up(matrix.cols, kLanes) - matrix.cols;
  return std::max<Index>(matrix.rows - ceil_div(overrun, matrix.cols), 0);
}

// Prefetches `count` elements from `array[first]` on. They may lie outside the array.
template <class T>
JAXOPS_INLINE void prefetch_row(const T* array, Index first, Index count) {
  // After a few cache lines, the hardware prefetcher takes over.
  count = std::min<Index>(count, 8 * kCacheLine / sizeof(T));
  for (Index i = 0; i < count; i += kCacheLine / sizeof(T)) prefetch(array, first + i);
  prefetch(array, first + count - 1);
}

// outer[row] = the sum over the row's entries of value * inner[index]. This is SpMM.
void gather(const ThreadPool&, const Structure&, Values, Array inner, Array outer);

// inner[index] += value * outer[row] for every entry, after zeroing `inner` if asked to.
void scatter(const ThreadPool&, const Structure&, Values, Array outer, Array inner, bool from_zero);

// value = dot(outer[row], inner[index]) for every entry. This is SDDMM.
void sample(const ThreadPool&, const Structure&, ConstMatrix outer, Array inner, float* values);

}  // namespace jaxops::sparse
