// Scratch memory.
#pragma once

#include <cstddef>
#include <memory>

#include "range.h"

namespace jaxops {

constexpr std::size_t kCacheLine = 64;
constexpr Index kFloatsPerLine = kCacheLine / sizeof(float);

struct ReleaseFloats {
  Index size;
  void operator()(float* data) const;
};
using Floats = std::unique_ptr<float[], ReleaseFloats>;

// Uninitialised, and aligned to a cache line. Throws std::bad_alloc.
Floats allocate_floats(Index size);

// Asks the OS to back an array with huge pages. Call it before the array is first written.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace jaxops
