// Matrix products.
#pragma once

#include "factor.h"
#include "few_rows.h"
#include "matrix.h"
#include "team.h"

namespace jaxops {

// out = a @ b + addend. The addend may be absent, or `out` itself, or have a stride of 0.
// The bits of the result do not depend on the size of the team, nor on `from_the_right`. A loop
// should alternate that, so that each product starts on the columns of b that are still in cache.
void multiply(Team& team, const Matrix& out, const Factor& a, const Factor& b,
              const ConstMatrix& addend = {}, bool from_the_right = false);

// out = a @ b, for an `out` of 16 bits. The depth must be from 1 to kBlockDepth.
void multiply_and_round(Team& team, const Array& out, const Factor& a, const Factor& b);

}  // namespace jaxops
