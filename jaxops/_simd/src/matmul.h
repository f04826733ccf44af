// Matrix products.
#pragma once

#include "factor.h"
#include "matrix.h"
#include "team.h"

namespace jaxops {

// With at most this many rows in a, a 16-bit b is widened as it is multiplied, and needs no
// packing.
constexpr int kFewRows = 4;

// out = a @ b + addend. The addend may be absent, or `out` itself, or have a stride of 0.
// The bits of the result do not depend on the size of the team, nor on `from_the_right`. A loop
// should alternate that, so that each product starts on the columns of b that are still in cache.
void multiply(Team& team, const Matrix& out, const Factor& a, const Factor& b,
              const ConstMatrix& addend = {}, bool from_the_right = false);

}  // namespace jaxops
