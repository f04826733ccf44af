// Products of a few rows, whose time goes on reading b. So they read it once, where it lies and in
// the order of memory, and widen 16 bits on the way.
#pragma once

#include "factor.h"

namespace jaxops {

constexpr int kFewRows = 4;

// These columns of out = a @ b + addend, for a row-major a of at most kFewRows rows.
void multiply_few_rows(const Matrix& out, const Factor& a, const Factor& b,
                       const ConstMatrix& addend, Range cols);

}  // namespace jaxops
