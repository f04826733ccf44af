// A stand-in for XLA's thread pool, which is not built with ThreadSanitizer.
#pragma once

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "team.h"

#define CHECK(condition)                                                                       \
  ((condition) ? void()                                                                        \
               : (std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), \
                  std::abort()))

namespace jaxops {

// When a scheduled task starts.
enum class Start {
  kSoon,
  kLate,    // After a delay that differs from task to task.
  kNever,   // Only when the pool is destroyed, after every team is gone.
  kInline,  // On the thread that schedules it, as when XLA's queues are full.
};
constexpr Start kAllStarts[] = {Start::kSoon, Start::kLate, Start::kNever, Start::kInline};

class FakePool : public ThreadPool {
 public:
  FakePool(Index threads, Start start) : start_(start) {
    size = threads;
    schedule = [this](std::function<void()> task) {
      scheduled.fetch_add(1, std::memory_order_relaxed);
      if (start_ == Start::kInline) return task();
      const std::lock_guard lock(mutex_);
      queue_.push_back(std::move(task));
      changed_.notify_one();
    };
    for (Index i = 0; i < threads; ++i) threads_.emplace_back([this, i] { serve(i); });
  }

  ~FakePool() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  std::atomic<Index> scheduled = 0;

 private:
  std::function<void()> next_task() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || (start_ != Start::kNever && !queue_.empty()); });
    if (queue_.empty()) return nullptr;
    std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    return task;
  }

  void serve(Index turn) {
    std::fesetround(FE_TONEAREST);
    while (const std::function<void()> task = next_task()) {
      if (start_ == Start::kLate) {
        std::this_thread::sleep_for(std::chrono::microseconds(++turn % 8 * 300));
      }
      task();
      CHECK(std::fegetround() == FE_TONEAREST);  // A helper must restore the thread's own mode.
    }
  }

  const Start start_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

// Calls body(i) on `count` new threads at once.
inline void run_concurrently(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace jaxops
