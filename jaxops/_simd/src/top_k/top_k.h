// The k largest or smallest entries of each row.
#pragma once

#include "array.h"
#include "team.h"

namespace jaxops::top_k {

// x is [rows, width] with 16 or 32 bits an entry, and both results are [rows, k], 1 <= k <= width.
// Floats are in IEEE 754's total order, and a tie goes to the lower index.
void select(const ThreadPool& pool, const Array& x, bool largest, const Array& values,
            View<std::int32_t> indices);

}  // namespace jaxops::top_k
