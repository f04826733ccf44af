// One group's part of the gradient of a matrix or a vector.
#pragma once

#include <algorithm>

#include "halves.h"
#include "matmul.h"

namespace jaxops::recurrent {

inline void add_matrix(Team& team, Matrix sum, ConstMatrix term) {
  team.for_each(sum.rows, [&](Index row) { add_row(sum[row], 1, term[row], sum.cols); });
}

// A sum of outer products, which does not drift however many there are.
class Sum {
 public:
  // The first part sums into `result` if that holds floats, and otherwise a part has a matrix of
  // its own. But if `add` gets all the terms at once, a short sum is rounded straight into 16 bits.
  Sum(const Array& result, bool is_first, bool is_at_once, Index most_terms) : result_(result) {
    if (result.is_half() && is_at_once && most_terms <= kBlockDepth) return;
    total_ = is_first && !result.is_half() ? result.as<float>() : allocate_like(result, memory_[0]);
    if (most_terms > kTermsPerPart) earlier_ = allocate_like(result, memory_[1]);
  }

  Index rows() const { return result_.rows; }
  Matrix total() const { return total_; }

  // Each pair of rows is a term.
  void add(Team& team, ConstMatrix left, ConstMatrix right) {
    if (!total_) return multiply_and_round(team, result_, transposed(left), right);
    for (Index row = 0; row < left.rows;) {
      const Index summed = terms_ % kTermsPerPart;
      if (terms_ == kTermsPerPart) zero(earlier_);
      if (terms_ > 0 && summed == 0) add_matrix(team, earlier_, total_);
      const Range some = {row, std::min(left.rows, row + kTermsPerPart - summed)};
      multiply(team, total_, transposed(left.slice(some)), right.slice(some),
               summed ? total_ : Matrix{});
      row = some.last;
      terms_ += some.size();
    }
  }

  void finish(Team& team) {
    if (terms_ == 0) zero(total_);
    if (terms_ > kTermsPerPart) add_matrix(team, total_, earlier_);
  }

 private:
  // `multiply` adds to its result as often as once in 16 terms, so a longer part would drift.
  static constexpr Index kTermsPerPart = 1 << 15;

  static Matrix allocate_like(const Array& like, Floats& memory) {
    memory = allocate_floats(like.rows * like.cols);
    return {memory.get(), like.rows, like.cols};
  }

  static void zero(Matrix matrix) { std::fill_n(matrix.data, matrix.rows * matrix.cols, 0.0f); }

  const Array& result_;
  Floats memory_[2];
  Matrix total_, earlier_;  // Until `finish`, the latest part and the sum of the others.
  Index terms_ = 0;
};

}  // namespace jaxops::recurrent
