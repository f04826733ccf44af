// The sparse products' entry point. It reads its arrays in the order of sparse.py.
#include "handler.h"
#include "offsets.h"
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

void handle(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const View<const std::int32_t> indices = arrays.input(), offsets = arrays.input();
  const Index capacity = indices.rows * indices.cols;
  const Offsets checked(offsets, capacity);
  const Structure structure =
      offsets ? Structure{indices.data, capacity, offsets.cols - 1, checked.data()}
              : Structure{indices.data, capacity, indices.rows, nullptr, 0, indices.cols};
  // The two parts that are not wanted, in the order of `Part`.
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
