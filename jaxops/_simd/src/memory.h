// Scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "range.h"

namespace jaxops {

constexpr std::size_t kCacheLine = 64;

// Asks for huge pages under an array that is about to be written for the first time. Faulting it
// in 4 KiB at a time can take longer than computing it.
inline void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] Index size) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto first = (reinterpret_cast<std::uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const auto last = reinterpret_cast<std::uintptr_t>(data + size) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

struct FreeFloats {
  void operator()(float* data) const { operator delete(data, std::align_val_t{kCacheLine}); }
};
using Floats = std::unique_ptr<float[], FreeFloats>;

// Uninitialised, and aligned to a cache line. Throws std::bad_alloc.
inline Floats allocate_floats(Index size) {
  Floats floats(
      static_cast<float*>(operator new(size * sizeof(float), std::align_val_t{kCacheLine})));
  prefer_huge_pages(floats.get(), size);
  return floats;
}

}  // namespace jaxops
