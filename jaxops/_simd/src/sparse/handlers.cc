// The sparse products' entry point. It reads its arrays in the order of sparse.py.
#include <cstring>

#include "halves.h"
#include "handler.h"
#include "mapped.h"
#include "offsets.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

enum class Part : std::int32_t { kValues, kOuter, kInner };

// `result` aliases `initial`, if that is present.
void contract(const ThreadPool& pool, Part want, const std::array<Array, 5>& inputs, Array result) {
  const View<const std::int32_t> indices = inputs[0], offsets = inputs[1];
  const Index capacity = indices.rows * indices.cols;
  require(0 < capacity && capacity <= INT32_MAX, "indices");
  require(!offsets || (offsets.rows == 1 && offsets.cols > 1), "offsets");
  const Offsets checked(offsets, capacity);
  const Structure structure =
      offsets ? Structure{indices.data, capacity, offsets.cols - 1, checked.data()}
              : Structure{indices.data, capacity, indices.rows, nullptr, 0, indices.cols};
  // `first` and `second` are the two parts other than "want", in the order of `Part`.
  const Array first = inputs[2], second = inputs[3], initial = inputs[4];
  const Index width = second.cols;
  require(width > 0, "the dense operand");
  if (initial.data) {
    require(initial.type == result.type && initial.size() == result.size(), "initial");
    result = result.with_cols(width);  // A table may have any rank.
  }
  // Bad offsets lose entries, so the result is NaN, which is all ones in each float type.
  if (offsets && (checked.were_repaired() || offsets.data[0] != 0)) {
    return with_float_type(result.type, [&]<class T>(T) {
      std::memset(result.data, 0xff, result.size() * sizeof(T));
    });
  }
  const auto values = [&] {
    require(!first.data || first.size() == capacity, "values");
    return Values{first.as<const float>().data};
  };
  switch (want) {
    case Part::kValues:
      require(has_shape(first, structure.rows, width), "outer");
      require(result.size() == capacity, "the result");
      return sample(pool, structure, first, second, result.as<float>().data);
    case Part::kOuter:
      require(has_shape(result, structure.rows, width), "the result");
      return gather(pool, structure, values(), second, result);
    case Part::kInner:
      require(second.rows == structure.rows, "outer");
      require(result.cols == width, "the result");
      return scatter(pool, structure, values(), second, result, !initial.data);
  }
  require(false, "want");
}

}  // namespace
}  // namespace jaxops::sparse

void jaxops::handle_sparse(const ThreadPool& pool, Call& call) {
  const auto want = sparse::Part(call.int32_attribute("want"));
  for_each_example<5>(pool, call, [=](const ThreadPool& part, const auto& inputs, Array result) {
    sparse::contract(part, want, inputs, result);
  });
}
