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

#include "range.h"

namespace jaxops::recurrent {

// An array over batch and time is a matrix with one row for each step of each sequence. A step's
// "position" is the index of its row.
struct Sequences {
  Index steps, batch;
  bool reverse, time_major;
  const bool* live;   // By position, or null: false at padding.
  const bool* clear;  // By position, or null: true where a step starts from the reset carry.

  // The position of a sequence's n-th step. With `reverse`, steps count from the end.
  Index position(Index sequence, Index n) const {
    const Index t = reverse ? steps - 1 - n : n;
    return time_major ? t * batch + sequence : sequence * steps + t;
  }
  bool is_live(Index position) const { return !live || live[position]; }
};

// One group's schedule. "Slots" number the live steps round by round, and by rank within a round.
struct Schedule {
  std::vector<Index> sequences;     // By rank.
  std::vector<Index> lengths;       // By rank: the number of live steps.
  std::vector<Index> positions;     // By slot.
  std::vector<Index> round_starts;  // The first slot of each round, and then the number of slots.
  std::vector<Range> chunks;        // Ranges of rounds.
  std::vector<Index> padding;       // The positions that are not live.
  Index largest_chunk = 0;          // In slots.
  Index first_row = 0;              // Where its slots start among those of all groups.

  Index size() const { return sequences.size(); }
  Index rounds() const { return lengths.front(); }
  Range slots(Range some) const { return {round_starts[some.first], round_starts[some.last]}; }
  Range slots(Index round) const { return slots({round, round + 1}); }
  Index position(Index round, Index rank) const { return positions[round_starts[round] + rank]; }
};

// At most `groups` groups, with chunks of at most `chunk_steps` slots, or of one round.
std::vector<Schedule> make_schedules(const Sequences& in, Index groups, Index chunk_steps);

}  // namespace jaxops::recurrent
