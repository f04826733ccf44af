// Exports the kernels as handlers for XLA's foreign function interface (FFI).
#include "handler.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

template <class T>
T checked(ffi::ErrorOr<T> value) {
  if (!value.has_value()) throw std::invalid_argument(value.error().message());
  return *value;
}

Array as_array(const ffi::AnyBuffer& buffer) {
  const Index size = buffer.element_count();
  const std::span<const Index> shape(buffer.dimensions().begin(), buffer.dimensions().size());
  if (size == 0) return {.shape = shape};
  const Index cols = shape.empty() ? 1 : shape.back();
  return {buffer.untyped_data(),
          static_cast<Type>(buffer.element_type()),
          size / cols,
          cols,
          static_cast<Index>(buffer.size_bytes()) / size,
          shape};
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::Dictionary attributes, ffi::RemainingArgs args, ffi::RemainingRets results)
      : attributes_(attributes), args_(args), results_(results) {}

  Array input() override { return as_array(checked(args_.get<ffi::AnyBuffer>(arg_++))); }

  Array output() override {
    const ffi::AnyBuffer buffer = *checked(results_.get<ffi::AnyBuffer>(result_++));
    prefer_huge_pages(buffer.untyped_data(), buffer.size_bytes());
    return as_array(buffer);
  }

  bool bool_attribute(const char* name) const override { return get<bool>(name); }
  std::int32_t int32_attribute(const char* name) const override { return get<std::int32_t>(name); }
  std::int64_t int64_attribute(const char* name) const override { return get<std::int64_t>(name); }
  float float_attribute(const char* name) const override { return get<float>(name); }

 private:
  template <class T>
  T get(const char* name) const {
    return checked(attributes_.get<T>(name));
  }

  ffi::Dictionary attributes_;
  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::size_t arg_ = 0, result_ = 0;
};

// Returns a handler that calls the kernel and turns its exceptions into errors for Python to raise.
// The handler is never freed, because XLA may call it until the process ends.
const ffi::Ffi* make_handler(Kernel* kernel) {
  const auto run = [kernel](ffi::ThreadPool xla_pool, ffi::Dictionary attributes,
                            ffi::RemainingArgs args, ffi::RemainingRets results) -> ffi::Error {
    try {
      const ThreadPool pool = {
          .size = std::max<Index>(xla_pool.num_threads(), 1),
          .schedule = [&](std::function<void()> task) { xla_pool.Schedule(std::move(task)); }};
      XlaCall call(attributes, args, results);
      kernel(pool, call);
      return ffi::Error::Success();
    } catch (const std::bad_alloc&) {
      return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a jaxops kernel's scratch."};
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(error.what());
    }
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attrs()
      .RemainingArgs()
      .RemainingRets()
      .To(run)
      .release();
}

}  // namespace

// Exports handle_NAME as jaxops_NAME, which library.py looks up.
#define JAXOPS_HANDLER(name)                                              \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* jaxops_##name( \
      XLA_FFI_CallFrame* frame) {                                         \
    static const ffi::Ffi* const handler = make_handler(handle_##name);   \
    return handler->Call(frame);                                          \
  }

JAXOPS_HANDLER(extremum)
JAXOPS_HANDLER(recurrent_backward)
JAXOPS_HANDLER(recurrent_forward)
JAXOPS_HANDLER(rows)
JAXOPS_HANDLER(sequence_softmax)
JAXOPS_HANDLER(sparse)
JAXOPS_HANDLER(sparse_softmax)
JAXOPS_HANDLER(top_k)

}  // namespace jaxops
