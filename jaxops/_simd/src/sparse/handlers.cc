// The sparse products' entry point. It reads its arrays in the order in which sparse.py passes
// them.
#include <vector>

#include "handler.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {

enum class Part : std::int32_t { kValues, kOuter, kInner };

struct Options {
  Part want;
};

}  // namespace jaxops::sparse

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxops::sparse::Part);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxops::sparse::Options,
                                      StructMember<jaxops::sparse::Part>("want"));

namespace jaxops::sparse {
namespace {

// Offsets clamp to the entries, and one that falls counts as the highest before it.
const std::int32_t* repair(View<const std::int32_t> offsets, Index capacity,
                           std::vector<std::int32_t>& copy) {
  const std::int32_t *first = offsets.data, *last = first + offsets.cols;
  if (*first >= 0 && last[-1] <= capacity && std::is_sorted(first, last)) return first;
  copy.assign(first, last);
  Index highest = 0;
  for (std::int32_t& offset : copy) offset = highest = std::clamp<Index>(offset, highest, capacity);
  return copy.data();
}

void handle(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const View<const std::int32_t> indices = arrays.input(), offsets = arrays.input();
  const Index capacity = indices.rows * indices.cols;
  std::vector<std::int32_t> repaired;
  const Structure structure =
      offsets
          ? Structure{indices.data, capacity, offsets.cols - 1, repair(offsets, capacity, repaired)}
          : Structure{indices.data, capacity, indices.rows, nullptr, 0, indices.cols};
  const Array first = arrays.input(), second = arrays.input(), initial = arrays.input();
  const Array result = arrays.output();  // Where there is an initial value, this holds it.
  switch (options.want) {
    case Part::kValues:
      return sample(pool, structure, first, second, result.as<float>().data);
    case Part::kOuter:
      return gather(pool, structure, {first.as<const float>().data}, second, result);
    case Part::kInner:
      return scatter(pool, structure, {first.as<const float>().data}, second, result,
                     !initial.data);
  }
}

}  // namespace

JAXOPS_HANDLER(jaxops_sparse, Options, handle);

}  // namespace jaxops::sparse
