// The kernels' entry points, and what each of them receives from XLA.
#pragma once

#include <cstdint>

#include "array.h"
#include "team.h"

namespace jaxops {

// The operands, results and attributes of one FFI call. call.py is the Python side. This is an
// interface so that only handler.cc has to compile XLA's C++ header, which is slow.
class Call {
 public:
  // Each returns the next array, in the order in which Python passes them.
  virtual Array input() = 0;
  virtual Array output() = 0;

  virtual bool bool_attribute(const char* name) const = 0;
  virtual std::int32_t int32_attribute(const char* name) const = 0;
  virtual std::int64_t int64_attribute(const char* name) const = 0;
  virtual float float_attribute(const char* name) const = 0;
};

// A kernel may throw std::bad_alloc or std::invalid_argument.
using Kernel = void(const ThreadPool& pool, Call& call);

Kernel handle_extremum, handle_recurrent_backward, handle_recurrent_forward, handle_rows,
    handle_sequence_softmax, handle_sparse, handle_sparse_softmax, handle_top_k;

}  // namespace jaxops
