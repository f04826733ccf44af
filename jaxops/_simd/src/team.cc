#include "team.h"

#include <atomic>
#include <cfenv>
#include <new>
#include <thread>
#include <vector>

#include "memory.h"

namespace jaxops {
namespace {

// Spins for some microseconds, then yields the core between tries.
template <class Condition>
void wait_until(Condition condition) {
  constexpr int kSpins = 1024;
  for (int tries = 0; tries < kSpins; ++tries) {
    if (condition()) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  while (!condition()) std::this_thread::yield();
}

}  // namespace

// What the team's threads share: the current loop, and each member's queue of unclaimed tasks.
struct Team::State {
  struct alignas(kCacheLine) Queue {
    std::atomic<Index> unclaimed = 0;
  };

  explicit State(Index size) : queues(size) { std::fegetenv(&caller_env); }

  // Runs the tasks in the member's own queue, then steals from the other queues.
  void work(Index member) {
    const Index size = queues.size();
    for (Index i = 0; i < size; ++i) {
      const Index owner = (member + i) % size;
      std::atomic<Index>& unclaimed = queues[owner].unclaimed;
      for (Index left = unclaimed.load(); left > 0; left = unclaimed.load()) {
        if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
        // Read the loop only now: the caller cannot replace it while a claimed task is unfinished.
        invoke(task, even_part(count, size, owner).last - left);
        --unfinished;
      }
    }
  }

  void help(Index member) {
    // Flush denormals exactly when the caller does, or results would depend on the thread.
    std::fenv_t own_env;
    std::fegetenv(&own_env);
    std::fesetenv(&caller_env);
    while (!released) {
      work(member);
      wait_until([&] { return queues[member].unclaimed > 0 || released; });
    }
    std::fesetenv(&own_env);
  }

  std::vector<Queue> queues;
  std::fenv_t caller_env;
  std::atomic<bool> released = false;

  alignas(kCacheLine) std::atomic<Index> unfinished = 0;
  Index count = 0;
  const void* task = nullptr;
  Invoke invoke = nullptr;
};

Team::Team(const ThreadPool& pool, Index size, Index max_joiners)
    : members_(size), max_joiners_(max_joiners) {
  if (size + max_joiners == 1) return;
  state_ = std::make_shared<State>(size);
  try {
    for (Index member = 1; member < size; ++member) {
      pool.schedule([state = state_, member, caller = std::this_thread::get_id()] {
        // A full pool runs this inline on the caller's thread, where helping would never end.
        if (std::this_thread::get_id() != caller) state->help(member);
      });
    }
  } catch (const std::bad_alloc&) {
    release_helpers();
    throw;
  }
}

Team::~Team() { release_helpers(); }

void Team::release_helpers() {
  if (state_) state_->released = true;
}

void Team::join_late() {
  Index joiners = joiners_;
  do {
    if (!joinable_ || joiners == max_joiners_) return;
  } while (!joiners_.compare_exchange_weak(joiners, joiners + 1));
  state_->help(joiners % members_);  // A joiner has no queue, so it starts on a member's.
}

void Team::run_parallel(Index count, const void* task, Invoke invoke) {
  State& state = *state_;
  state.count = count;
  state.task = task;
  state.invoke = invoke;
  state.unfinished.store(count, std::memory_order_relaxed);
  for (Index member = members_ - 1; member >= 0; --member) {
    const Index tasks = even_part(count, members_, member).size();
    state.queues[member].unclaimed.store(tasks, std::memory_order_release);
  }
  state.work(0);
  wait_until([&] { return state.unfinished == 0; });
}

}  // namespace jaxops
