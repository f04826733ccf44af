// An argument or a result of a kernel, of any type.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "matrix.h"
#include "xla/ffi/api/c_api.h"

namespace jaxops {

using Type = XLA_FFI_DataType;

// XLA's enum value for T.
template <class T>
constexpr Type kTypeOf = XLA_FFI_DataType_INVALID;
template <>
inline constexpr Type kTypeOf<bool> = XLA_FFI_DataType_PRED;
template <>
inline constexpr Type kTypeOf<std::int32_t> = XLA_FFI_DataType_S32;
template <>
inline constexpr Type kTypeOf<float> = XLA_FFI_DataType_F32;

// An array seen as a matrix: the last axis is the columns, and the other axes are flattened into
// rows. Python passes an absent array as an empty one, which has null data here.
struct Array {
  void* data = nullptr;
  Type type = XLA_FFI_DataType_INVALID;
  Index rows = 0, cols = 0;

  // The same elements in rows of `width`, as for a table whose rows have several axes.
  Array with_cols(Index width) const { return {data, type, rows * cols / width, width}; }

  // Throws unless the elements are of type T.
  template <class T>
  View<T> as() const {
    if (data && type != kTypeOf<std::remove_const_t<T>>) {
      throw std::invalid_argument("An array has the wrong type.");
    }
    return {static_cast<T*>(data), rows, cols};
  }

  template <class T>
  operator View<T>() const {
    return as<T>();
  }
};

}  // namespace jaxops
