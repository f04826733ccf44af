// Matrix products.
#pragma once

#include "factor.h"
#include "matrix.h"
#include "team.h"

namespace jaxops {

// out = a @ b + addend. The addend may be absent, or `out` itself, or have a stride of 0.
// The bits of the result do not depend on the size of the team.
void multiply(Team& team, Matrix out, const Factor& a, const Factor& b, ConstMatrix addend = {});

}  // namespace jaxops
