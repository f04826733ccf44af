// Parallel loops on threads borrowed from XLA.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>

#include "range.h"

namespace jaxops {

struct ThreadPool {
  // How many threads to use, if it takes `per_thread` of the work to repay waking one.
  Index threads_for(Index work, Index per_thread) const {
    return std::clamp<Index>(work / per_thread, 1, size);
  }

  Index size;
  std::function<void(std::function<void()>)> schedule;
};

// The calling thread and size - 1 helpers from the pool. The helpers spin between loops for as
// long as the team lives, so that starting a loop costs far less than waking a thread.
//
// Nothing waits for a helper to arrive: whoever is free takes the tasks that are left. A busy pool
// therefore cannot deadlock a team, and a task's result must not depend on which thread runs it.
class Team {
 public:
  Team(const ThreadPool& pool, Index size, Index max_guests = 0);
  Team(const Team&) = delete;
  ~Team();

  Index size() const { return members_ + guests_.load(std::memory_order_relaxed); }

  // Calls job(), which runs this team's loops, and then sends the helpers back to the pool.
  template <class Job>
  void lead(const Job& job) {
    has_leader_ = true;
    job();
    dismiss();
  }

  // For a thread that has run out of work: takes tasks as a guest until `lead` returns. Returns at
  // once if that has not been called, or if the team is full.
  void visit();

  // Calls task(i), which must not throw, for each i in [0, count) and waits for all. A member
  // starts on the same share of every loop, whose data may still be in its cache.
  template <class Task>
  void run(Index count, const Task& task) {
    if (size() == 1 || count == 1) {
      for (Index i = 0; i < count; ++i) task(i);
    } else {
      share(count, &task, [](const void* f, Index i) { (*static_cast<const Task*>(f))(i); });
    }
  }

  // The same for calls too short to be handed out one by one.
  template <class Body>
  void for_each(Index count, const Body& body) {
    const Index parts = std::min(size(), count);
    run(parts, [&](Index part) {
      const Range range = even_part(count, parts, part);
      for (Index i = range.first; i < range.last; ++i) body(i);
    });
  }

 private:
  struct Board;
  using Call = void (*)(const void* task, Index i);

  void share(Index count, const void* task, Call call);
  void dismiss();

  const Index members_, max_guests_;
  std::atomic<Index> guests_ = 0;
  std::atomic<bool> has_leader_ = false;
  std::shared_ptr<Board> board_;  // A helper may start after the team is gone.
};

}  // namespace jaxops
