#include "team.h"

#include <atomic>
#include <cfenv>
#include <new>
#include <thread>
#include <vector>

#include "memory.h"

namespace jaxops {
namespace {

// Spins for some microseconds, then lets other threads have the core between tries.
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

// Where the caller posts a loop and members claim its tasks.
struct Team::Board {
  struct alignas(kCacheLine) Share {
    std::atomic<Index> unclaimed = 0;
  };

  explicit Board(Index size) : shares(size) { std::fegetenv(&float_mode); }

  // Runs the member's own share, then whatever is left of the others.
  void work(Index member) {
    const Index size = shares.size();
    for (Index i = 0; i < size; ++i) {
      const Index owner = (member + i) % size;
      std::atomic<Index>& unclaimed = shares[owner].unclaimed;
      for (Index left = unclaimed.load(); left > 0; left = unclaimed.load()) {
        if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
        // The loop is read only now: it cannot end or be replaced while this claim is unfinished.
        call(task, even_part(count, size, owner).last - left);
        --unfinished;
      }
    }
  }

  void help(Index member) {
    // Treat denormals as the caller does, or the result would depend on who ran a task.
    std::fenv_t own_mode;
    std::fegetenv(&own_mode);
    std::fesetenv(&float_mode);
    while (!dismissed) {
      work(member);
      wait_until([&] { return shares[member].unclaimed > 0 || dismissed; });
    }
    std::fesetenv(&own_mode);
  }

  std::vector<Share> shares;
  std::fenv_t float_mode;
  std::atomic<bool> dismissed = false;

  alignas(kCacheLine) std::atomic<Index> unfinished = 0;
  Index count = 0;
  const void* task = nullptr;
  Call call = nullptr;
};

Team::Team(const ThreadPool& pool, Index size, Index max_guests)
    : members_(size), max_guests_(max_guests) {
  if (size + max_guests == 1) return;
  board_ = std::make_shared<Board>(size);
  try {
    for (Index member = 1; member < size; ++member) {
      pool.schedule([board = board_, member, caller = std::this_thread::get_id()] {
        // A full pool runs its tasks on the spot, where a helper would wait for ever.
        if (std::this_thread::get_id() != caller) board->help(member);
      });
    }
  } catch (const std::bad_alloc&) {
    dismiss();
    throw;
  }
}

Team::~Team() { dismiss(); }

void Team::dismiss() {
  if (board_) board_->dismissed = true;
}

void Team::visit() {
  Index guests = guests_;
  do {
    if (!has_leader_ || guests == max_guests_) return;
  } while (!guests_.compare_exchange_weak(guests, guests + 1));
  board_->help(guests % members_);  // A guest has no share of its own, so it splits a member's.
}

void Team::share(Index count, const void* task, Call call) {
  Board& board = *board_;
  board.count = count;
  board.task = task;
  board.call = call;
  board.unfinished.store(count, std::memory_order_relaxed);
  for (Index member = members_ - 1; member >= 0; --member) {
    const Index tasks = even_part(count, members_, member).size();
    board.shares[member].unclaimed.store(tasks, std::memory_order_release);
  }
  board.work(0);
  wait_until([&] { return board.unfinished == 0; });
}

}  // namespace jaxops
