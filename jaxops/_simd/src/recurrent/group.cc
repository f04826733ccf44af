#include "recurrent/group.h"

#include <algorithm>

#include "halves.h"
#include "matmul.h"

namespace jaxops::recurrent {
namespace {

// `multiply` adds to its result as often as once in 16 slots, so a longer sum would drift.
constexpr Index kSlotsPerSum = 1 << 15;

void zero(Matrix matrix) {
  for (Index row = 0; row < matrix.rows; ++row) zero_row(matrix, row);
}

}  // namespace

void add_matrix(Team& team, Matrix sum, ConstMatrix term) {
  team.for_each(sum.rows, [&](Index row) { add_row(sum[row], 1, term[row], sum.cols); });
}

Group::Group(const ThreadPool& pool, const Pass& pass, const Schedule& schedule, bool is_first)
    : pass_(pass),
      program_(pass.program),
      schedule_(schedule),
      block_rows_(std::min(pass.block_rows, schedule.largest_chunk)),
      max_parts_(std::min(pass.team_size + pass.max_joiners, schedule.largest_chunk)),
      team_(pool, pass.team_size, pass.max_joiners) {
  buffers_.reserve(program_.buffers.size());
  scratch_.reserve(program_.buffers.size());
  linked_.reserve(program_.instructions.size());
  for (const Buffer& buffer : program_.buffers) buffers_.push_back(allocate(buffer, is_first));
  const auto place = [&](Operand operand) {
    if (!operand) return Place{};
    const Matrix matrix = buffers_[operand.buffer].matrix;
    return Place{matrix.data + operand.column, matrix.stride,
                 program_.buffers[operand.buffer].space};
  };
  for (const Instruction& in : program_.instructions) {
    const Index n = linked_.size();
    linked_.push_back({function_of(in.op), in.width, place(in.result), {}});
    std::transform(in.sources.begin(), in.sources.end(), linked_[n].sources.begin(), place);
    if (in.op == kLoad) inputs_.push_back(buffers_[in.sources[0].buffer].matrix);
    std::vector<Range>& stretches = stretches_[int(in.phase)];
    if (stretches.empty() || in.is_product() || program_.instructions[n - 1].is_product()) {
      stretches.push_back({n, n});
    }
    ++stretches.back().last;
  }
}

Group::Storage Group::allocate(const Buffer& buffer, bool is_first) {
  const auto scratch = [&](Index rows) -> Matrix {
    return scratch_.emplace_back(rows, buffer.width);
  };
  Storage storage = {buffer.array, {}, {}};
  switch (buffer.space) {
    case Space::kVector:
      storage.matrix.stride = 0;
      break;
    case Space::kSum:
      if (!is_first) storage.matrix = allocate_dense(buffer.array);
      if (std::ssize(schedule_.positions) > kSlotsPerSum) {
        storage.earlier = allocate_dense(buffer.array);
      }
      break;
    case Space::kSaved:
      storage.matrix.data = buffer.array[schedule_.first_row];
      saved_ = storage.matrix;
      break;
    case Space::kCarry:
      storage.matrix = scratch(2 * schedule_.size());
      if (program_.is_backward && buffer.reset) storage.d_reset.resize(buffer.width);
      break;
    case Space::kNewCarry:
      storage.matrix = buffers_.back().matrix;
      break;
    // A group with no steps still gets a row, for its instructions to point into.
    case Space::kChunk:
      storage.matrix = scratch(std::max<Index>(schedule_.largest_chunk, 1));
      break;
    case Space::kRound:
      storage.matrix = scratch(schedule_.size());
      break;
    case Space::kBlock:
      storage.matrix = scratch(std::max<Index>(max_parts_ * block_rows_, 1));
      break;
    default:
      break;
  }
  return storage;
}

Matrix Group::allocate_dense(Matrix like) {
  return {dense_.emplace_back(allocate_floats(like.rows * like.cols)).get(), like.rows, like.cols};
}

void Group::run() {
  copy_carry(/*is_initial=*/true);
  for (const Storage& storage : buffers_) zero(storage.earlier);
  const Index chunks = schedule_.chunks.size();
  for (Index n = 0; n < chunks; ++n) {
    run_chunk(schedule_.chunks[program_.is_backward ? chunks - 1 - n : n]);
  }
  copy_carry(/*is_initial=*/false);
  finish();
}

void Group::run_chunk(Range chunk) {
  const Range slots = schedule_.slots(chunk);
  const auto rows_of = [&](Range some) {
    Rows rows = {some.size(), {}, &schedule_.positions[some.first]};
    rows[Space::kSaved] = some.first;
    rows[Space::kChunk] = some.first - slots.first;
    return rows;
  };
  Rows all = rows_of(slots);
  run_phase(Phase::kBefore, all);
  const bool is_backward = program_.is_backward;
  for (Index n = 0; n < chunk.size(); ++n) {
    const Index round = is_backward ? chunk.last - 1 - n : chunk.first + n;
    Rows rows = rows_of(schedule_.slots(round));
    rows[Space::kCarry] = carry_before(round + is_backward);
    rows[Space::kNewCarry] = carry_before(round + !is_backward);
    if (!is_backward) reset(round);
    prefetch_ahead(schedule_.slots(round));
    run_phase(Phase::kRound, rows);
    if (is_backward) reset(round);
  }
  run_phase(Phase::kAfter, all);
  slots_done_ += slots.size();
}

void Group::run_phase(Phase phase, Rows& rows) {
  for (const Range stretch : stretches_[int(phase)]) {
    const Instruction& first = program_.instructions[stretch.first];
    if (!first.is_product()) {
      run_rowwise(stretch, rows);
    } else if (first.op == kSumOuter) {
      run_sum(stretch.first, rows);
    } else {
      run_product(stretch.first, rows);
    }
  }
}

// Each thread takes a few rows at a time through all the instructions, so that they stay in cache.
void Group::run_rowwise(Range instructions, const Rows& rows) {
  const Index parts = std::min(team_.size(), rows.count);
  team_.run(parts, [&](Index part) {
    const Range own = parts == 1 ? Range{0, rows.count} : even_part(rows.count, parts, part);
    for (Index row = own.first; row < own.last; row += block_rows_) {
      Rows block = {std::min(block_rows_, own.last - row), rows.first, rows.positions + row};
      for (int space = int(Space::kSaved); space < int(Space::kBlock); ++space) {
        block.first[space] += row;
      }
      block[Space::kBlock] = part * block_rows_;
      for (Index n = instructions.first; n < instructions.last; ++n) {
        linked_[n].run(linked_[n], block);
      }
    }
  });
}

void Group::run_product(Index instruction, const Rows& rows) {
  const Linked& in = linked_[instruction];
  const Factor& matrix = pass_.factors[instruction];
  multiply(team_, in.result.at(rows, in.width), in.sources[0].at(rows, matrix.rows), matrix,
           in.sources[2].at(rows, in.width), /*from_the_right=*/rows.first[int(Space::kCarry)] > 0);
}

void Group::run_sum(Index instruction, const Rows& rows) {
  const Linked& in = linked_[instruction];
  const Storage& storage = buffers_[program_.instructions[instruction].result.buffer];
  const Matrix sum = storage.matrix;
  const Matrix left = in.sources[0].at(rows, sum.rows), right = in.sources[1].at(rows, sum.cols);
  for (Index row = 0; row < rows.count;) {
    const Index done = slots_done_ + row, summed = done % kSlotsPerSum;
    if (done > 0 && summed == 0) add_matrix(team_, storage.earlier, sum);
    const Range some = {row, std::min(rows.count, row + kSlotsPerSum - summed)};
    multiply(team_, sum, transposed(left.slice(some)), right.slice(some), summed ? sum : Matrix{});
    row = some.last;
  }
}

// Narrow rows are too short for the hardware prefetcher. So this fetches the start of what a later
// round saves, and of the inputs that the next chunk loads.
void Group::prefetch_ahead(Range slots) const {
  const auto fetch = [](const float* row, Index size) {
    for (Index j = 0; j < size; j += kFloatsPerLine) prefetch(row, j);
    asm volatile("");  // GCC drops a function that does nothing else.
  };
  const Index direction = program_.is_backward ? -1 : 1, count = schedule_.positions.size();
  const Index later = slots.first + 2 * direction * slots.size();
  if (saved_ && 0 <= later && later < count) {
    fetch(saved_[later], std::min(slots.size() * saved_.cols, 64 * kFloatsPerLine));
  }
  const Index first = slots.first + direction * schedule_.largest_chunk;
  const Index last = std::min(first + std::min<Index>(slots.size(), 16), count);
  for (const Matrix& input : inputs_) {
    for (Index slot = std::max<Index>(first, 0); slot < last; ++slot) {
      fetch(input[schedule_.positions[slot]], std::min(input.cols, 4 * kFloatsPerLine));
    }
  }
}

// Where a step starts a segment, this replaces the carry before it, or diverts that one's gradient.
void Group::reset(Index round) {
  const bool* clear = pass_.sequences.clear;
  for (Index rank = 0; clear && rank < schedule_.slots(round).size(); ++rank) {
    if (!clear[schedule_.position(round, rank)]) continue;
    const Index row = carry_before(round) + rank;
    for (Index n = 0; n < std::ssize(buffers_); ++n) {
      const Buffer& buffer = program_.buffers[n];
      if (buffer.space != Space::kCarry) continue;
      auto& [carry, earlier, d_reset] = buffers_[n];
      for (Index j = 0; j < std::ssize(d_reset); ++j) d_reset[j] += carry[row][j];
      if (buffer.reset && !program_.is_backward) {
        copy_row(carry, row, buffer.reset, 0);
      } else {
        zero_row(carry, row);
      }
    }
  }
}

void Group::copy_carry(bool is_initial) {
  for (Index n = 0; n < std::ssize(buffers_); ++n) {
    const Buffer& buffer = program_.buffers[n];
    if (buffer.space != (is_initial ? Space::kCarry : Space::kNewCarry)) continue;
    for (Index rank = 0; rank < schedule_.size(); ++rank) {
      const bool is_at_start = is_initial != program_.is_backward;
      const Index row = carry_before(is_at_start ? 0 : schedule_.lengths[rank]) + rank;
      if (is_initial) {
        copy_row(buffers_[n].matrix, row, buffer.array, schedule_.sequences[rank]);
      } else {
        copy_row(buffer.array, schedule_.sequences[rank], buffers_[n].matrix, row);
      }
    }
  }
}

// Completes the sums, and zeroes the results that no step has written.
void Group::finish() {
  const std::vector<Index>& padding = schedule_.padding;
  for (Index n = 0; n < std::ssize(buffers_); ++n) {
    const Space space = program_.buffers[n].space;
    const Matrix matrix = buffers_[n].matrix;
    if (space == Space::kOutput) {
      team_.for_each(padding.size(), [&](Index i) { zero_row(matrix, padding[i]); });
    } else if (space == Space::kSaved && !program_.is_backward) {
      team_.for_each(padding.size(), [&](Index i) { zero_row(matrix, slots_done_ + i); });
    } else if (space == Space::kSum && slots_done_ == 0) {
      zero(matrix);
    } else if (buffers_[n].earlier) {
      add_matrix(team_, matrix, buffers_[n].earlier);
    }
  }
}

}  // namespace jaxops::recurrent
