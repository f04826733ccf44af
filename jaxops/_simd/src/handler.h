// What every kernel needs to be called by XLA.
#pragma once

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "matrix.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// Hands out the arrays of a call in order. An empty array stands for an absent one, and a matrix
// has the array's last axis as its columns. call.py is the other side.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  const bool* flags() { return data<bool>(checked(args_.get<ffi::AnyBuffer>(arg_++)), ffi::PRED); }

  ConstMatrix input() { return as_matrix(checked(args_.get<ffi::AnyBuffer>(arg_++))); }

  Matrix output() {
    const Matrix matrix = as_matrix(*checked(results_.get<ffi::AnyBuffer>(result_++)));
    prefer_huge_pages(matrix.data, matrix.rows * matrix.cols);
    return matrix;
  }

 private:
  template <class T>
  static T checked(ffi::ErrorOr<T> array) {
    if (!array.has_value()) throw std::invalid_argument(array.error().message());
    return *array;
  }

  template <class T>
  static T* data(const ffi::AnyBuffer& array, ffi::DataType type) {
    if (array.element_count() == 0) return nullptr;
    if (array.element_type() != type) throw std::invalid_argument("An array has the wrong type.");
    return static_cast<T*>(array.untyped_data());
  }

  static Matrix as_matrix(const ffi::AnyBuffer& array) {
    float* floats = data<float>(array, ffi::F32);
    if (!floats) return {};
    const Index size = array.element_count(), cols = array.dimensions().back();
    return {floats, size / cols, cols};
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
