// The interpreter: it takes one group of sequences through a program.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "factor.h"
#include "recurrent/loop.h"
#include "recurrent/operations.h"
#include "recurrent/sum.h"

namespace jaxops::recurrent {

// What all the groups of a call share.
struct Pass {
  const Program& program;
  const Sequences& sequences;
  Index team_size;    // The threads that share the work of each group.
  Index max_joiners;  // How many more threads may join a group after finishing their own.
  Index block_rows;
  std::vector<Factor> factors;  // By instruction: a product's matrix.
};

// The constructor allocates all that `run` needs.
class Group {
 public:
  // The first group sums into the program's own arrays if they hold floats, and any other into
  // copies.
  Group(const ThreadPool& pool, const Pass& pass, const Schedule& schedule, bool is_first);

  Team& team() { return team_; }
  void run();

  // This group's part of a kSum, and of the gradient of a kCarry's reset value.
  Matrix sum(Index buffer) const { return buffers_[buffer].sum->total(); }
  const std::vector<double>& d_reset(Index buffer) const { return buffers_[buffer].d_reset; }

 private:
  struct Storage {
    Matrix matrix;  // For kStart, scratch with a row for each slot of a chunk and one more round.
    std::optional<Sum> sum = {};
    std::vector<double> d_reset = {};
  };

  Storage allocate(Index number, bool is_first);

  void run_chunk();
  void run_phase(Phase phase, const Rows& rows);
  void run_rowwise(Range instructions, const Rows& rows);
  void run_product(Index instruction, const Rows& rows);
  void run_sum(Index instruction, const Rows& rows);
  void run_lagged_sum(Index instruction, const Rows& rows);
  void hold_first_round();
  void prefetch_ahead(Range slots) const;
  void reset(Index round);
  void copy_carry(bool is_initial);
  void finish();

  bool is_cleared(Index round, Index rank) const {
    return pass_.sequences.clear && pass_.sequences.clear[schedule_.position(round, rank)];
  }

  // A carry has two halves, which take turns. This is the first row of the one before a round.
  Index carry_before(Index round) const { return round % 2 * schedule_.size(); }

  const Pass& pass_;
  const Program& program_;
  const Schedule& schedule_;
  const Index block_rows_, max_parts_;
  Team team_;
  std::vector<Scratch> scratch_;
  std::vector<Storage> buffers_;
  std::vector<Linked> linked_;
  // For each phase, its products one by one, and the stretches of instructions between them.
  std::array<std::vector<Range>, 3> stretches_;
  Index chunk_ = 0;  // The one at hand.
  // What to prefetch.
  Matrix saved_;
  std::vector<Array> inputs_;
};

}  // namespace jaxops::recurrent
