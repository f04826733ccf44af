// What the forward and backward passes share in running a group of sequences.
#pragma once

#include <deque>

#include "lstm/lstm.h"
#include "lstm/schedule.h"
#include "matmul.h"
#include "vector.h"

namespace jaxops::lstm {

// The two weight matrices as right-hand factors, packed if more than one round will read them.
struct WeightFactors {
  WeightFactors(const ThreadPool& pool, const Inputs& in, const Plan& plan, Factor input_kernel,
                Factor recurrent_kernel)
      : input(input_kernel), recurrent(recurrent_kernel) {
    if (in.steps() == 1) return;
    Team team(pool, plan.threads());
    if (plan.groups.front().chunks.size() > 1) input_memory = pack(team, input);
    recurrent_memory = pack(team, recurrent);
  }

  Factor input, recurrent;
  Floats input_memory, recurrent_memory;
};

// Groups rarely finish together, because lengths and cores are uneven. So a thread that finishes
// its group joins the teams of the other groups.
template <class Group>
void run_groups(Team& leaders, std::deque<Group>& groups) {
  leaders.run(groups.size(), [&](Index index) {
    Group& own = groups[index];
    own.team().run_joinable([&] { own.run(); });
    for (Group& other : groups) other.team().join_late();
  });
}

// The carry of a group, or its gradient, with rows in order of rank.
struct RankedCarry {
  RankedCarry(const Schedule& schedule, Carry<ConstMatrix> from)
      : c(schedule.size(), from.c.cols), h(schedule.size(), from.h.cols) {
    for (Index rank = 0; rank < schedule.size(); ++rank) {
      copy_row(c, rank, from.c, schedule.sequences[rank]);
      copy_row(h, rank, from.h, schedule.sequences[rank]);
    }
  }

  // Zeroes the rows whose step in this round starts a new segment.
  void clear(const Inputs& in, const Schedule& schedule, Index round) {
    for (Index rank = 0; in.clear && rank < schedule.slots(round).size(); ++rank) {
      if (!in.is_cleared(schedule.position(round, rank))) continue;
      zero_row(c, rank);
      zero_row(h, rank);
    }
  }

  void write(const Schedule& schedule, Carry<Matrix> to) const {
    for (Index rank = 0; rank < schedule.size(); ++rank) {
      copy_row(to.c, schedule.sequences[rank], c, rank);
      copy_row(to.h, schedule.sequences[rank], h, rank);
    }
  }

  Scratch c, h;
};

// Prefetches a row for a later round. After a few cache lines, the hardware prefetcher takes over.
inline void prefetch_row(const ConstMatrix& matrix, Index row) {
  constexpr Index kMaxCols = 16 * kFloatsPerLine;
  for (Index col = 0; col < std::min(matrix.cols, kMaxCols); col += kFloatsPerLine) {
    prefetch(matrix[row], col);
  }
}

// Copies the rows of x for a range of slots to the top of `to`, and returns those rows of `to`.
inline Matrix gather_x(Team& team, const Inputs& in, const Schedule& schedule, Range slots,
                       Matrix to) {
  team.for_each(slots.size(),
                [&](Index row) { copy_row(to, row, in.x, schedule.positions[slots.first + row]); });
  return to.top(slots.size());
}

inline void zero_padding(Team& team, const Schedule& schedule, Matrix output) {
  if (!output) return;
  team.for_each(schedule.padding.size(), [&](Index i) { zero_row(output, schedule.padding[i]); });
}

}  // namespace jaxops::lstm
