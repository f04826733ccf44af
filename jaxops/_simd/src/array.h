// An argument or a result of a kernel, of any type.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "matrix.h"
#include "xla/ffi/api/c_api.h"

namespace jaxops {

using Type = XLA_FFI_DataType;

// halves.h converts these.
enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// XLA's enum value for T.
template <class T>
constexpr Type kTypeOf = XLA_FFI_DataType_INVALID;
template <>
inline constexpr Type kTypeOf<bool> = XLA_FFI_DataType_PRED;
template <>
inline constexpr Type kTypeOf<std::int32_t> = XLA_FFI_DataType_S32;
template <>
inline constexpr Type kTypeOf<float> = XLA_FFI_DataType_F32;
template <>
inline constexpr Type kTypeOf<BFloat16> = XLA_FFI_DataType_BF16;
template <>
inline constexpr Type kTypeOf<Float16> = XLA_FFI_DataType_F16;

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse(const char* name) {
  throw std::invalid_argument(
      std::string("A jaxops kernel got the wrong shape, type or value for ") + name + ".");
}

// Kernels check no bounds, so each handler first requires that what it was given fits together.
inline void require(bool fits, const char* name) {
  if (!fits) refuse(name);
}

// For an `Array` or a `View`.
inline bool has_shape(const auto& matrix, Index rows, Index cols) {
  return matrix.rows == rows && matrix.cols == cols;
}

// An array seen as a matrix: the last axis is the columns, and the other axes are flattened into
// rows. Python passes an absent array as an empty one, which has null data here.
struct Array {
  void* data = nullptr;
  Type type = XLA_FFI_DataType_INVALID;
  Index rows = 0, cols = 0;
  Index item_size = 0;                // In bytes.
  std::span<const Index> shape = {};  // As XLA has it.

  Index size() const { return rows * cols; }
  char* bytes(Index row, Index col = 0) const {
    return static_cast<char*>(data) + (row * cols + col) * item_size;
  }
  bool is_half() const { return type == kTypeOf<BFloat16> || type == kTypeOf<Float16>; }

  // The same elements in rows of `width`, as for a table whose rows have several axes.
  Array with_cols(Index width) const {
    require(width > 0 && size() % width == 0, "the width of a row");
    return {data, type, size() / width, width, item_size};
  }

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
