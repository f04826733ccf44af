// What every kernel needs to be called by XLA.
#pragma once

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "matrix.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

// Defines a function that the Python side can look up by name.
#define JAXOPS_HANDLER(symbol, function, binding)                                      \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, binding)

namespace jaxops {

namespace ffi = xla::ffi;

// An empty array stands for an absent one, here and in `Arrays`.
using Flags = ffi::Buffer<ffi::PRED>;

// Hands out the float32 arrays of a call in order, as matrices whose columns are the last axis.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  ConstMatrix input() { return as_matrix(checked(args_.get<Buffer>(next_arg_++))); }

  Matrix output() {
    const Matrix matrix = as_matrix(*checked(results_.get<Buffer>(next_result_++)));
    prefer_huge_pages(matrix.data, matrix.rows * matrix.cols);
    return matrix;
  }

 private:
  using Buffer = ffi::Buffer<ffi::F32>;

  template <class T>
  static T checked(ffi::ErrorOr<T> array) {
    if (!array.has_value()) throw std::invalid_argument(array.error().message());
    return *array;
  }

  static Matrix as_matrix(const Buffer& array) {
    const Index size = array.element_count();
    if (size == 0) return {};
    const Index cols = array.dimensions().back();
    return {array.typed_data(), size / cols, cols};
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::size_t next_arg_ = 0, next_result_ = 0;
};

inline const bool* as_flags(const Flags& array) {
  return array.element_count() == 0 ? nullptr : array.typed_data();
}

// Calls kernel(ThreadPool), and turns what it throws into an error for Python to raise.
template <class Kernel>
ffi::Error run_kernel(ffi::ThreadPool& pool, Kernel kernel) {
  try {
    kernel(ThreadPool{std::max<Index>(pool.num_threads(), 1),
                      [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "Out of memory for a jaxops kernel's scratch."};
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace jaxops
