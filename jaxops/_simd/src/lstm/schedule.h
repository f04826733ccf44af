// The order in which steps are computed, and by which threads.
//
// The batch is cut into groups of sequences, and groups never wait for each other. A group runs in
// rounds: round n computes the n-th live (unpadded) step of every sequence that has one. A
// sequence's rank is its place when the group is sorted longest first. The sequences in a round
// always have the lowest ranks, so each round is one dense product whatever the padding.
// Consecutive rounds form a chunk. Products that do not depend on the previous step run once per
// chunk.
#pragma once

#include <vector>

#include "lstm/lstm.h"

namespace jaxops::lstm {

// One group's schedule. "Slots" number the live steps round by round, and by rank within a round.
struct Schedule {
  std::vector<Index> sequences;     // By rank.
  std::vector<Index> positions;     // By slot.
  std::vector<Index> round_starts;  // The first slot of each round, and then the number of slots.
  std::vector<Range> chunks;        // Ranges of rounds.
  std::vector<Index> padding;       // The positions that are not live.
  Index largest_chunk = 0;          // In slots.

  Index size() const { return sequences.size(); }
  Range slots(Range rounds) const {
    return {round_starts[rounds.first], round_starts[rounds.last]};
  }
  Range slots(Index round) const { return slots({round, round + 1}); }
  Index position(Index round, Index rank) const { return positions[round_starts[round] + rank]; }

  // Whether a sequence has a step in the round after this one.
  bool continues(Index round, Index rank) const {
    return round + 2 < std::ssize(round_starts) && rank < slots(round + 1).size();
  }

  // A round's rows in a matrix that has a row for each slot of the chunk.
  Range rows_in(Range chunk, Index round) const {
    const Index base = round_starts[chunk.first];
    return {round_starts[round] - base, round_starts[round + 1] - base};
  }
};

struct Plan {
  std::vector<Schedule> groups;
  Index team_size;    // The threads that share the work of each group.
  Index max_joiners;  // How many more threads may join a group after finishing their own.

  Index threads() const { return groups.size() * team_size; }
};

Plan make_plan(const Inputs& in, Index threads);

}  // namespace jaxops::lstm
