// The softmax of each sequence of a flat array, and its gradient.
#pragma once

#include <cstdint>
#include <span>

#include "team.h"

namespace jaxops::sequence_softmax {

// `in` holds the scores, or with `dy` their softmax. The offsets are sorted and in range, and
// `out` is written only from the first to the last. It may not overlap an input.
void run(const ThreadPool&, std::span<const std::int32_t> offsets, const float* in, const float* dy,
         float* out);

}  // namespace jaxops::sequence_softmax
