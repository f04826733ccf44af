// The thread team and the scratch cache. .ci/thread-sanitize builds and runs this.
//
// The tests synchronise only through relaxed atomics. Anything stronger would give ThreadSanitizer
// a happens-before edge that hides a missing edge in the team.
#include <algorithm>
#include <new>

#include "fake_pool.h"
#include "memory.h"

using namespace jaxops;

namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// More than the cores, so that threads are preempted in the middle of tasks.
const Index kThreads = std::max<Index>(8, std::thread::hardware_concurrency() + 1);

void wait_for(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::yield();
}

// Each loop reads what other tasks wrote in the previous loop, so a task that is lost, repeated or
// not ordered by the barrier shows. The counts include 0, 1, and fewer than the threads.
void run_dependent_loops(Team& team) {
  constexpr Index kSize = 37;
  std::vector<Index> previous(kSize), next(kSize);
  for (Index loop = 0; loop < kSize; ++loop) {
    const Index count = loop * 5 % kSize;
    std::fill(next.begin(), next.end(), 0);
    const auto task = [&](Index i) {
      next[i] += previous[(i + 1) % kSize] + 1;
      if (i == loop / 2) std::this_thread::yield();
    };
    loop % 2 ? team.run(count, task) : team.for_each(count, task);
    for (Index i = 0; i < kSize; ++i) {
      CHECK(next[i] == (i < count ? previous[(i + 1) % kSize] + 1 : 0));
    }
    previous.swap(next);
  }
}

// The caller's tasks wait until another thread has run one, so the work is shared however busy the
// machine is. Every task must see the caller's floating-point environment.
void run_with_help(Team& team) {
  std::vector<Index> values(4 * kThreads);
  const int rounding = std::fegetround();
  const std::thread::id caller = std::this_thread::get_id();
  for (Index loop = 0; loop < 8; ++loop) {
    std::atomic<bool> helped = false;
    std::fill(values.begin(), values.end(), loop);
    team.run(values.size(), [&](Index i) {
      if (std::this_thread::get_id() != caller) helped.store(true, kRelaxed);
      wait_for([&] { return helped.load(kRelaxed); });
      CHECK(std::fegetround() == rounding);
      values[i] += i;
    });
    for (Index i = 0; i < std::ssize(values); ++i) CHECK(values[i] == loop + i);
  }
}

void test_helpers_take_tasks_in_the_callers_rounding_mode() {
  const FakePool pool(kThreads, Start::kSoon);
  std::fesetround(FE_UPWARD);
  Team team(pool, kThreads);
  run_with_help(team);
  std::fesetround(FE_TONEAREST);
}

void test_loops_finish_whenever_helpers_start() {
  for (Start start : kAllStarts) {
    const FakePool pool(kThreads, start);
    for (Index size : {Index{1}, Index{2}, Index{3}, kThreads, 2 * kThreads}) {
      Team team(pool, size);
      run_dependent_loops(team);
    }
  }
}

void test_nested_and_concurrent_teams_share_a_small_pool() {
  for (Start start : kAllStarts) {
    const FakePool pool(4, start);
    run_concurrently(3, [&](int) {
      Team outer(pool, 3);
      outer.run(3, [&](Index) {
        Team inner(pool, 3);
        run_dependent_loops(inner);
      });
    });
  }
}

void test_threads_join_late_up_to_the_limit() {
  const FakePool pool(kThreads, Start::kNever);  // So that only the joiners can help.
  for (Index members : {1, 3}) {
    constexpr Index kJoiners = 2;
    Team team(pool, members, kJoiners);
    team.join_late();  // Too early, so it returns at once.
    CHECK(team.size() == members);
    std::atomic<bool> done = false;
    run_concurrently(kJoiners + 3, [&](int thread) {
      if (thread > 0) return wait_for([&] { return team.join_late(), done.load(kRelaxed); });
      team.run_joinable([&] {
        run_dependent_loops(team);
        wait_for([&] { return team.size() == members + kJoiners; });
        run_with_help(team);
      });
      done.store(true, kRelaxed);
    });
    CHECK(team.size() == members + kJoiners);
  }
}

// If a helper stayed, the pool's destructor would hang.
void test_a_team_that_fails_to_start_releases_its_helpers() {
  const FakePool pool(kThreads, Start::kSoon);
  const auto schedule_only_two = [&](std::function<void()> task) {
    if (pool.scheduled == 2) throw std::bad_alloc();
    pool.schedule(std::move(task));
  };
  try {
    Team team({kThreads, schedule_only_two}, kThreads);
    CHECK(false);
  } catch (const std::bad_alloc&) {
  }
}

// The sizes stay with their thread, are reused between threads, and are numerous enough to be
// evicted.
void test_the_cache_gives_a_buffer_to_one_thread_at_a_time() {
  run_concurrently(kThreads, [](int thread) {
    for (Index i = 0; i < 100; ++i) {
      const Index size = i % 10 == 0 ? 16 : i % 2 ? 32768 : 32768 + i + thread;
      const Floats floats = allocate_floats(size);
      floats[0] = floats[size - 1] = thread;
      if (i % 8 == 1) std::this_thread::yield();
      CHECK(floats[0] == thread && floats[size - 1] == thread);
    }
  });
}

}  // namespace

int main() {
  test_helpers_take_tasks_in_the_callers_rounding_mode();
  test_loops_finish_whenever_helpers_start();
  test_nested_and_concurrent_teams_share_a_small_pool();
  test_threads_join_late_up_to_the_limit();
  test_a_team_that_fails_to_start_releases_its_helpers();
  test_the_cache_gives_a_buffer_to_one_thread_at_a_time();
  std::puts("The thread team passed.");
}
