// The instructions that work row by row: all but the products.
#pragma once

#include "recurrent/program.h"

namespace jaxops::recurrent {

// The steps at hand.
struct Rows {
  Index count;
  std::array<Index, kSpaces> first;  // Their first row in each space.
  const Index* positions;

  Index& operator[](Space space) { return first[int(space)]; }
};

// An operand's first column, in memory.
struct Place {
  float* data = nullptr;
  Index stride = 0;
  Space space = Space::kVector;

  Matrix at(const Rows& rows, Index cols) const {
    return {data + rows.first[int(space)] * stride, rows.count, cols, stride};
  }
};

// An instruction with the addresses of one group's buffers.
struct Linked {
  using Function = void(const Linked&, const Rows&);

  Function* run;  // Null for a product.
  Index width;
  Place result;
  std::array<Place, kMaxSources> sources;
  const Array* array = nullptr;  // What a kLoad reads or a kStore writes, from this column on.
  Index column = 0;
};

// `type` is that of the `array`.
Linked::Function* function_of(Op op, Type type);

}  // namespace jaxops::recurrent
