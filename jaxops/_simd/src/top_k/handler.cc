// The entry point of top-k. It reads its arrays in the order in which top_k.py passes them.
#include "handler.h"

#include "top_k/top_k.h"

namespace jaxops::top_k {
struct Options {
  bool largest;
};
}  // namespace jaxops::top_k

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxops::top_k::Options, StructMember<bool>("largest"));

namespace jaxops::top_k {
namespace {

void handle(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const Array x = arrays.input(), values = arrays.output(), indices = arrays.output();
  select(pool, x, options.largest, values, indices);
}

}  // namespace

JAXOPS_HANDLER(jaxops_top_k, Options, handle);

}  // namespace jaxops::top_k
