// The sparse products' entry point. It reads its arrays in the order of sparse.py.
#include "handler.h"
#include "offsets.h"
#include "sparse/sparse.h"

void jaxops::handle_sparse(const ThreadPool& pool, Call& call) {
  using namespace sparse;
  enum class Part : std::int32_t { kValues, kOuter, kInner };
  const View<const std::int32_t> indices = call.input(), offsets = call.input();
  const Index capacity = indices.rows * indices.cols;
  const Offsets checked(offsets, capacity);
  const Structure structure =
      offsets ? Structure{indices.data, capacity, offsets.cols - 1, checked.data()}
              : Structure{indices.data, capacity, indices.rows, nullptr, 0, indices.cols};
  // `first` and `second` are the two parts other than "want", in the order of `Part`.
  const Array first = call.input(), second = call.input(), initial = call.input();
  Array result = call.output();  // Aliases `initial`, if that is present.
  // A table may have any rank. Read it as a matrix with the rows' width.
  if (initial.data && second.data) result = result.with_cols(second.cols);
  switch (Part(call.int32_attribute("want"))) {
    case Part::kValues:
      return sample(pool, structure, first, second, result.as<float>().data);
    case Part::kOuter:
      return gather(pool, structure, {first.as<const float>().data}, second, result);
    case Part::kInner:
      return scatter(pool, structure, {first.as<const float>().data}, second, result,
                     !initial.data);
  }
}
