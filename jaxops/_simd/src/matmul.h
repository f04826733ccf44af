// Matrix products.
#pragma once

#include "matrix.h"
#include "memory.h"
#include "team.h"

namespace jaxops {

// One side of a product: a matrix or its transpose.
struct Factor {
  Factor(ConstMatrix m) : data(m.data), rows(m.rows), cols(m.cols), row_stride(m.stride) {}
  Factor(Matrix m) : Factor(ConstMatrix(m)) {}

  const float* at(Index row, Index col) const { return data + row * row_stride + col * col_stride; }

  Factor columns(Range range) const {
    Factor part = *this;
    part.data = at(0, range.first);
    part.cols = range.size();
    return part;
  }

  const float* data;
  Index rows, cols;
  Index row_stride, col_stride = 1;
  const float* packed = nullptr;  // See `pack`.
};

inline Factor transposed(Factor factor) {
  std::swap(factor.rows, factor.cols);
  std::swap(factor.row_stride, factor.col_stride);
  return factor;
}

// Copies a right-hand factor into the order in which `multiply` reads it, which pays if it is used
// more than once. The factor is valid for as long as the memory returned.
[[nodiscard]] Floats pack(Team& team, Factor& b);

// out = a @ b + addend. The addend may be absent, or `out` itself, or have a stride of 0.
// The bits of the result do not depend on the size of the team.
void multiply(Team& team, Matrix out, const Factor& a, const Factor& b, ConstMatrix addend = {});

}  // namespace jaxops
