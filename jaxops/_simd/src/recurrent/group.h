// The interpreter: it takes one group of sequences through a program.
#pragma once

#include <array>
#include <memory>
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
  bool has_one_chunk;           // This implies one group.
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

  // This group's part of a kSum, and of the gradient of a kCarry's reset value. A sum that
  // is already rounded into its result is absent.
  Matrix sum(Index buffer) const { return buffers_[buffer].sum->total(); }
  const std::vector<double>& d_reset(Index buffer) const { return buffers_[buffer].d_reset; }

 private:
  struct Storage {
    Matrix matrix;  // For kStart, scratch with a row for each slot of a chunk and one more round.
    std::unique_ptr<Sum> sum;
    std::vector<double> d_reset;
  };

  Matrix allocate(Index number, bool is_first);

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

  bool is_streamed() const { return schedule_.chunks.size() > 2; }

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
  // The products one by one, and the stretches of instructions between them within a phase.
  std::vector<Range> stretches_;
  std::array<Index, 4> phase_starts_ = {};  // Each phase's first stretch, and then their number.
  Index chunk_ = 0;                         // The current one.
  // What to prefetch.
  Matrix saved_;
  std::vector<const Array*> inputs_;
};

}  // namespace jaxops::recurrent
