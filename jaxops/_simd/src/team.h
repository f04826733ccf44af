// The thread team: parallel loops on threads borrowed from XLA's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>

#include "range.h"

namespace jaxops {

struct ThreadPool {
  // How many threads to use, if waking a thread is worthwhile only for `per_thread` units of work.
  Index threads_for(Index work, Index per_thread) const {
    return std::clamp<Index>(work / per_thread, 1, size);
  }

  Index size;
  std::function<void(std::function<void()>)> schedule;
};

// The calling thread and size - 1 helper threads from the pool. The helpers spin between loops for
// as long as the team lives, so starting a loop costs far less than waking a thread.
//
// The caller never waits for a helper to start: any free thread steals the remaining tasks. So a
// busy pool cannot deadlock a team, and a task's result must not depend on which thread runs it.
class Team {
 public:
  Team(const ThreadPool& pool, Index size, Index max_joiners = 0);
  Team(const Team&) = delete;
  ~Team();

  Index size() const { return members_ + joiners_.load(std::memory_order_relaxed); }

  // Calls job(), which runs this team's loops, and then returns the helpers to the pool. Meanwhile,
  // up to `max_joiners` other threads may call `join_late`.
  template <class Job>
  void run_joinable(const Job& job) {
    joinable_ = true;
    job();
    release_helpers();
  }

  // Lets an idle thread run this team's tasks until `run_joinable` returns. Returns at once if
  // `run_joinable` has not been called yet, or if the team already has `max_joiners`.
  void join_late();

  // Calls task(i), which must not throw, for each i in [0, count), and ends with a barrier. Each
  // member starts with the same part of every loop, whose data may still be in the member's cache.
  template <class Task>
  void run(Index count, const Task& task) {
    if (size() == 1 || count == 1) {
      for (Index i = 0; i < count; ++i) task(i);
    } else {
      run_parallel(count, &task, [](const void* f, Index i) { (*static_cast<const Task*>(f))(i); });
    }
  }

  // Like `run`, but with one task per thread, for iterations too short to schedule one by one.
  template <class Body>
  void for_each(Index count, const Body& body) {
    const Index parts = std::min(size(), count);
    run(parts, [&](Index part) {
      const Range range = even_part(count, parts, part);
      for (Index i = range.first; i < range.last; ++i) body(i);
    });
  }

 private:
  struct State;
  using Invoke = void (*)(const void* task, Index i);

  void run_parallel(Index count, const void* task, Invoke invoke);
  void release_helpers();

  const Index members_, max_joiners_;
  std::atomic<Index> joiners_ = 0;
  std::atomic<bool> joinable_ = false;
  std::shared_ptr<State> state_;  // A helper may start after the team is gone.
};

}  // namespace jaxops
