// Matrices: views of any element type, and scratch matrices of floats.
#pragma once

#include <algorithm>

#include "memory.h"
#include "range.h"

namespace jaxops {

// A row-major matrix that does not own its memory. Null data means that the matrix is absent.
template <class T>
struct View {
  T* data = nullptr;
  Index rows = 0, cols = 0;
  Index stride = cols;

  explicit operator bool() const { return data != nullptr; }
  operator View<const T>() const { return {data, rows, cols, stride}; }

  T* operator[](Index row) const { return data + row * stride; }
  View slice(Range range) const { return {(*this)[range.first], range.size(), cols, stride}; }
  View columns(Range range) const { return {data + range.first, rows, range.size(), stride}; }
  View top(Index count) const { return slice({0, count}); }
};

using Matrix = View<float>;
using ConstMatrix = View<const float>;

inline void copy_row(Matrix to, Index to_row, ConstMatrix from, Index from_row) {
  std::copy_n(from[from_row], to.cols, to[to_row]);
}

inline void zero_row(Matrix matrix, Index row) { std::fill_n(matrix[row], matrix.cols, 0.0f); }

// An uninitialised matrix that owns its memory. The row stride is an odd number of cache lines, so
// that rows of a power-of-two width do not all map to the same cache sets.
class Scratch : public Matrix {
 public:
  Scratch(Index row_count, Index col_count) {
    rows = row_count;
    cols = col_count;
    stride = (ceil_div(cols, kFloatsPerLine) | 1) * kFloatsPerLine;
    memory_ = allocate_floats(rows * stride);
    data = memory_.get();
  }

 private:
  Floats memory_;
};

}  // namespace jaxops
