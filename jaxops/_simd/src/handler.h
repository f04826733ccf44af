// What every kernel needs to be called by XLA.
#pragma once

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "array.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// Hands out the arrays of a call in order. call.py is the other side.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  Array input() { return as_array(checked(args_.get<ffi::AnyBuffer>(arg_++))); }

  Array output() {
    const ffi::AnyBuffer buffer = *checked(results_.get<ffi::AnyBuffer>(result_++));
    prefer_huge_pages(buffer.untyped_data(), buffer.size_bytes());
    return as_array(buffer);
  }

 private:
  template <class T>
  static T checked(ffi::ErrorOr<T> buffer) {
    if (!buffer.has_value()) throw std::invalid_argument(buffer.error().message());
    return *buffer;
  }

  static Array as_array(const ffi::AnyBuffer& buffer) {
    const Index size = buffer.element_count();
    if (size == 0) return {};
    const Index cols = buffer.dimensions().size() ? buffer.dimensions().back() : 1;
    return {buffer.untyped_data(), static_cast<Type>(buffer.element_type()), size / cols, cols};
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::size_t arg_ = 0, result_ = 0;
};

// Calls a kernel, and turns what it throws into an error for Python to raise.
template <class Options, void (*kernel)(const ThreadPool&, const Options&, Arrays&)>
ffi::Error run_kernel(ffi::ThreadPool xla_pool, Options options, ffi::RemainingArgs args,
                      ffi::RemainingRets results) {
  try {
    const ThreadPool pool = {
        .size = std::max<Index>(xla_pool.num_threads(), 1),
        .schedule = [&](std::function<void()> task) { xla_pool.Schedule(std::move(task)); }};
    Arrays arrays(args, results);
    kernel(pool, options, arrays);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a jaxops kernel's scratch."};
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace jaxops

// Exports kernel(const ThreadPool&, const Options&, Arrays&) under a name that library.py looks up.
#define JAXOPS_HANDLER(symbol, Options, kernel)                                        \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                       \
      symbol, (run_kernel<Options, kernel>),                                           \
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs<Options>().RemainingArgs().RemainingRets())
