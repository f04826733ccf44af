#include "few_rows.h"

#include <algorithm>

#include "halves.h"

namespace jaxops {
namespace {

constexpr int kBand = kRegisters == 32 ? 6 : 4;  // The rows of b that are read side by side.
constexpr int kDots = kRegisters == 32 ? 4 : 2;  // The same, if b is transposed.

// Adds kDepth rows of b, from row k on, to out. Their factors in a stay in registers.
template <int kRows, int kDepth, class T>
[[gnu::noinline]] void add_band(const Matrix& out, const Factor& a, const Factor& b, Index k,
                                Range cols) {
  Vector factors[kRows][kDepth];
#pragma GCC unroll 32
  for (int n = 0; n < kRows * kDepth; ++n) {
    factors[n / kDepth][n % kDepth] = broadcast(*a.at(n / kDepth, k + n % kDepth));
  }
  const T* const band = b.at<T>(k, cols.first);
  float* const to = out.data + cols.first;
  const Index b_stride = b.row_stride, out_stride = out.stride;
  for_each_vector(cols.size(), [&](Lanes at) {
    Vector sums[kRows];
#pragma GCC unroll 8
    for (int d = 0; d < kDepth; ++d) {
      const Vector weights = load_at(at, band + d * b_stride);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        sums[r] = (d ? sums[r] : at.load(to + r * out_stride)) + factors[r][d] * weights;
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) at.store(to + r * out_stride, sums[r]);
  });
}

// Adds the dot products of a's rows with up to kDots columns of b.
template <int kRows, class T>
[[gnu::noinline]] void add_dots(const Matrix& out, const Factor& a, const Factor& b, Range cols) {
  const T* columns[kDots];
  for (int j = 0; j < kDots; ++j) columns[j] = b.at<T>(0, std::min(cols.first + j, cols.last - 1));
  Vector sums[kRows][kDots] = {};
  for_each_vector(b.rows, [&](Lanes at) {
#pragma GCC unroll 4
    for (int j = 0; j < kDots; ++j) {
      const Vector weights = load_at(at, columns[j]);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][j] += at.load(a.at(r, 0)) * weights;
    }
  });
#pragma GCC unroll 16
  for (int n = 0; n < kRows * kDots; ++n) {
    const int r = n / kDots, j = n % kDots;
    if (j < cols.size()) out[r][cols.first + j] += sum_lanes(sums[r][j]);
  }
}

// Dispatches to the code that is compiled for this many rows.
template <int kRows, class T>
void add_product(const Matrix& out, const Factor& a, const Factor& b, Range cols) {
  if constexpr (kRows > 1) {
    if (out.rows < kRows) return add_product<kRows - 1, T>(out, a, b, cols);
  }
  if (b.col_stride == 1) {
    Index k = 0;
    for (; k + kBand <= b.rows; k += kBand) add_band<kRows, kBand, T>(out, a, b, k, cols);
    for (; k < b.rows; ++k) add_band<kRows, 1, T>(out, a, b, k, cols);
    return;
  }
  for (Index col = cols.first; col < cols.last; col += kDots) {
    add_dots<kRows, T>(out, a, b, {col, std::min(col + kDots, cols.last)});
  }
}

}  // namespace

void multiply_few_rows(const Matrix& out, const Factor& a, const Factor& b,
                       const ConstMatrix& addend, Range cols) {
  for (Index row = 0; row < out.rows && addend.data != out.data; ++row) {
    addend ? copy_row(out.columns(cols), row, addend.columns(cols), row)
           : zero_row(out.columns(cols), row);
  }
  if (out.rows == 0) return;
  with_float_type(b.type, [&]<class T>(T) { add_product<kFewRows, T>(out, a, b, cols); });
}

}  // namespace jaxops
