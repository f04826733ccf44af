// The page faults of fresh memory can cost more than the computation that fills it. So large
// allocations are cached for the next call, which in a loop needs the same sizes again.
#include "memory.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <new>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jaxops {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr Index kSmallestCached = (32 << 10) / sizeof(float);
constexpr Index kCacheCapacity = (64 << 20) / sizeof(float);

struct Allocation {
  float* data = nullptr;
  Index size = 0;
};

std::mutex mutex;
std::array<Allocation, 64> cache;  // Newest first.

void discard(Allocation& allocation) {
  operator delete(std::exchange(allocation, {}).data, kAlignment);
}

bool is_cacheable(Index size) { return kSmallestCached <= size && size <= kCacheCapacity; }

float* reuse(Index size) {
  if (!is_cacheable(size)) return nullptr;
  const std::lock_guard lock(mutex);
  const auto allocation =
      std::find_if(cache.begin(), cache.end(), [=](Allocation b) { return b.size == size; });
  if (allocation == cache.end()) return nullptr;
  std::rotate(allocation, allocation + 1, cache.end());
  return std::exchange(cache.back(), {}).data;
}

}  // namespace

void ReleaseFloats::operator()(float* data) const {
  Allocation released = {data, size};
  if (!is_cacheable(size)) return discard(released);
  const std::lock_guard lock(mutex);
  discard(cache.back());
  cache.back() = released;
  std::rotate(cache.begin(), cache.end() - 1, cache.end());
  Index total = 0;
  for (Allocation& allocation : cache) {
    total += allocation.size;
    if (total > kCacheCapacity) discard(allocation);
  }
}

Floats allocate_floats(Index size) {
  float* data = reuse(size);
  if (!data) {
    // The throwing form would abort under AddressSanitizer, where the failure is tested too.
    data = static_cast<float*>(operator new(size * sizeof(float), kAlignment, std::nothrow));
    if (!data) throw std::bad_alloc();
    prefer_huge_pages(data, size * sizeof(float));
  }
  return Floats(data, {size});
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto first = (reinterpret_cast<std::uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const auto last = (reinterpret_cast<std::uintptr_t>(data) + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops
