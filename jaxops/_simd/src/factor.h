// The operands of a matrix product, and the packed layout of the right-hand operand.
//
// The right-hand operand is cut into blocks that fit the L2 cache, and each block into panels two
// vectors wide.
#pragma once

#include <utility>

#include "array.h"
#include "matrix.h"
#include "memory.h"
#include "team.h"
#include "vector.h"

namespace jaxops {

constexpr int kPanel = 2 * kLanes;
constexpr Index kBlockDepth = 256, kBlockCols = 128;

// One operand of a product: a matrix or its transpose. A right-hand one may have 16 bits.
struct Factor {
  Factor(ConstMatrix m) : data(m.data), rows(m.rows), cols(m.cols), row_stride(m.stride) {}
  Factor(Matrix m) : Factor(ConstMatrix(m)) {}
  Factor(const Array& a)
      : data(a.data), type(a.type), rows(a.rows), cols(a.cols), row_stride(a.cols) {}

  template <class T = float>
  const T* at(Index row, Index col) const {
    return static_cast<const T*>(data) + row * row_stride + col * col_stride;
  }

  // Only for a factor of floats.
  Factor columns(Range range) const {
    Factor part = *this;
    part.data = at(0, range.first);
    part.cols = range.size();
    return part;
  }

  const void* data;
  Type type = kTypeOf<float>;
  Index rows, cols;
  Index row_stride, col_stride = 1;
  const float* packed = nullptr;  // See `pack`.
};

inline Factor transposed(Factor factor) {
  std::swap(factor.rows, factor.cols);
  std::swap(factor.row_stride, factor.col_stride);
  return factor;
}

// A block of a right-hand factor: element (k, j) is in row k of panel j / kPanel.
template <class T>
struct Panels {
  const T* data;
  Index row_stride, panel_stride;
};

// A factor's columns, cut into parts of whole panels. No part exceeds `widest`, rounded up to a
// whole panel. If there are enough panels, the parts divide evenly among the team.
struct ColumnParts {
  ColumnParts(const Factor& b, const Team& team, Index widest)
      : cols(b.cols), count(ceil_div(cols, widest)) {
    if (const Index members = team.size(); members > 1) count = round_up(count, members);
    count = std::min(count, ceil_div(cols, kPanel));
  }

  Range operator[](Index part) const {
    const Range panels = even_part(ceil_div(cols, kPanel), count, part);
    return {panels.first * kPanel, std::min(panels.last * kPanel, cols)};
  }

  Index cols, count;
};

// Copies a block of b into consecutive panels of floats, and pads the last panel with zeros.
Panels<float> pack_block(const Factor& b, Range depth, Range cols, float* to);

// Packs all of b in advance, which is worthwhile if several products read b. Afterwards, b is valid
// only as long as the returned memory.
[[nodiscard]] Floats pack(Team& team, Factor& b);

// Where `pack` put a block.
Panels<float> find_packed_block(const Factor& b, Range depth, Range cols);

}  // namespace jaxops
