// The page faults of fresh memory can cost more than the computation that fills it, and so can the
// allocator in a single small step. So memory is cached for the next call, which in a loop needs
// the same sizes again.
#include "memory.h"

#include <array>
#include <cstdint>
#include <mutex>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jaxops {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr Index kFloatsPerKiB = 1024 / sizeof(float);
constexpr Index kSmallestShared = 128 * kFloatsPerKiB;

// Holds the latest allocations, up to `capacity` floats in all.
class Cache {
 public:
  explicit constexpr Cache(Index capacity) : capacity_(capacity) {}

  float* take(Index size) {
    for (int n = count_ - 1; n >= 0; --n) {
      if (held_[n].size == size) return remove(n);
    }
    return nullptr;
  }

  void put(float* data, Index size) {
    if (size > capacity_) return discard(data);
    while (count_ == std::ssize(held_) || total_ + size > capacity_) discard(remove(0));
    held_[count_++] = {data, size};
    total_ += size;
  }

  void clear() {
    while (count_ > 0) discard(remove(count_ - 1));
  }

 private:
  struct Allocation {
    float* data;
    Index size;
  };

  static void discard(float* data) { operator delete(data, kAlignment); }

  float* remove(int n) {
    const auto [data, size] = held_[n];
    for (--count_; n < count_; ++n) held_[n] = held_[n + 1];
    total_ -= size;
    return data;
  }

  const Index capacity_;
  std::array<Allocation, 64> held_ = {};  // Oldest first.
  int count_ = 0;
  Index total_ = 0;
};

// Small allocations stay with their thread, in whose core's cache they are likely to be.
struct OwnCache : Cache {
  OwnCache() : Cache(1024 * kFloatsPerKiB) {}
  ~OwnCache() { clear(); }
};
thread_local OwnCache own_cache;

std::mutex mutex;
Cache shared_cache(64 * 1024 * kFloatsPerKiB);

float* reuse(Index size) {
  if (size < kSmallestShared) return own_cache.take(size);
  const std::lock_guard lock(mutex);
  return shared_cache.take(size);
}

}  // namespace

void ReleaseFloats::operator()(float* data) const {
  if (size < kSmallestShared) return own_cache.put(data, size);
  const std::lock_guard lock(mutex);
  shared_cache.put(data, size);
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
