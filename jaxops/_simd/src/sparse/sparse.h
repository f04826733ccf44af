// The three products of a sparse matrix [outer, inner] with dense matrices of one width.
// jaxops/_ops/sparse/contraction.py defines them, and the rules for an index that is out of range.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "array.h"
#include "team.h"
#include "vector.h"

namespace jaxops::sparse {

// Where the entries are. The indices are unchecked, but the offsets are in range and in order.
class Structure {
 public:
  Structure(View<const std::int32_t> indices, View<const std::int32_t> offsets)
      : rows(offsets.cols - 1),
        capacity(indices.cols),
        indices_(indices.data),
        offsets_(offsets.data) {
    const std::int32_t* end = offsets_ + rows + 1;
    if (offsets_[0] >= 0 && offsets_[rows] <= capacity && std::is_sorted(offsets_, end)) return;
    repaired_.assign(offsets_, end);
    Index highest = 0;
    for (std::int32_t& offset : repaired_) {
      offset = highest = std::clamp<Index>(offset, highest, capacity);
    }
    offsets_ = repaired_.data();
  }
  Structure(const Structure&) = delete;

  const Index rows, capacity;

  Index index(Index entry) const { return indices_[entry]; }
  Index start(Index row) const { return offsets_[row]; }
  Range entries(Index row) const { return {start(row), start(row + 1)}; }
  Range entries() const { return {start(0), start(rows)}; }

  // The row of one of `entries()`.
  Index row_of(Index entry) const {
    return std::upper_bound(offsets_, offsets_ + rows, entry) - offsets_ - 1;
  }

  // The index of an entry that will soon be wanted.
  Index upcoming_index(Index entry) const { return index(std::min(entry + 16, capacity - 1)); }

 private:
  const std::int32_t *indices_, *offsets_;
  std::vector<std::int32_t> repaired_;
};

constexpr Index kTasksPerThread = 8;  // So that a thread that starts late holds nobody up.

// How many threads repay their waking, for so many visits to rows of this width.
inline Index count_threads(const ThreadPool& pool, Index visits, Index width) {
  constexpr Index kWorkPerThread = 1 << 17, kWorkPerVisit = 16;
  return std::clamp<Index>(visits * (width + kWorkPerVisit) / kWorkPerThread, 1, pool.size);
}

// Starts to load a part of a row, which need not exist.
template <class T>
JAXOPS_INLINE void prefetch_row(View<T> matrix, Index row, Range columns) {
  // Beyond this, the processor sees the pattern.
  const Index count = std::min<Index>(columns.size(), 8 * kCacheLine / sizeof(T));
  const Index first = row * matrix.stride + columns.first;
  for (Index i = 0; i < count; i += kCacheLine / sizeof(T)) prefetch(matrix.data, first + i);
  prefetch(matrix.data, first + count - 1);
}

// outer[row] = the sum over the row's entries of value * inner[index].
void gather(const ThreadPool&, const Structure&, const float* values, Array inner, Matrix outer);

// inner[index] += value * outer[row] for every entry, after zeroing `inner` if asked to.
void scatter(const ThreadPool&, const Structure&, const float* values, Array outer, Array inner,
             bool from_zero);

// value = dot(outer[row], inner[index]) for every entry.
void sample(const ThreadPool&, const Structure&, ConstMatrix outer, Array inner, float* values);

}  // namespace jaxops::sparse
