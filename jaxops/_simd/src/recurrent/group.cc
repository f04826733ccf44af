#include "recurrent/group.h"

#include <algorithm>
#include <cstring>

#include "matmul.h"

namespace jaxops::recurrent {

Group::Group(const ThreadPool& pool, const Pass& pass, const Schedule& schedule, bool is_first)
    : pass_(pass),
      program_(pass.program),
      schedule_(schedule),
      block_rows_(std::min(pass.block_rows, schedule.largest_chunk)),
      max_parts_(std::min(pass.team_size + pass.max_joiners, schedule.largest_chunk)),
      team_(pool, pass.team_size, pass.max_joiners),
      buffers_(program_.buffers.size()) {
  scratch_.reserve(program_.buffers.size());
  linked_.reserve(program_.instructions.size());
  stretches_.reserve(program_.instructions.size());
  for (Index n = 0; n < std::ssize(buffers_); ++n) buffers_[n].matrix = allocate(n, is_first);
  const auto link = [&](Place& place, Operand operand) {
    if (!operand || !buffers_[operand.buffer].matrix) return;
    const Matrix& matrix = buffers_[operand.buffer].matrix;
    place = {matrix.data + operand.column, matrix.stride, program_.buffers[operand.buffer].space};
  };
  for (const Instruction& in : program_.instructions) {
    const Index n = linked_.size();
    const auto [buffer, column] = in.op == kLoad ? in.sources[0] : in.result;
    const Array& array = program_.buffers[buffer].array;
    // Filled in place: copying a record that was just written would stall the processor.
    Linked& linked = linked_.emplace_back();
    linked.run = function_of(in.op, array.type);
    linked.width = in.width, linked.array = &array, linked.column = column;
    link(linked.result, in.result);
    for (int k = 0; k < kMaxSources; ++k) link(linked.sources[k], in.sources[k]);
    if (in.op == kLoad && is_streamed()) inputs_.push_back(&array);
    const Instruction& before = program_.instructions[std::max<Index>(n - 1, 0)];
    if (n == 0 || in.is_product() || before.is_product() || in.phase != before.phase) {
      stretches_.push_back({n, n});
    }
    ++stretches_.back().last;
    for (int later = int(in.phase) + 1; later < std::ssize(phase_starts_); ++later) {
      phase_starts_[later] = stretches_.size();
    }
  }
}

Matrix Group::allocate(Index number, bool is_first) {
  const Buffer& buffer = program_.buffers[number];
  // A group with no steps still gets a row, for its instructions to point into.
  const auto scratch = [&](Index rows) -> Matrix {
    return scratch_.emplace_back(std::max<Index>(rows, 1), buffer.width);
  };
  const auto holds_a_round = [=](const Instruction& in) {
    return in.op == kSumLagged && in.sources[1].buffer == number;
  };
  const Index size = schedule_.size(), slots = schedule_.largest_chunk;
  switch (buffer.space) {
    case Space::kVector:
      return {buffer.array.as<float>().data, 1, buffer.width, 0};
    case Space::kSum:
      buffers_[number].sum = std::make_unique<Sum>(buffer.array, is_first, pass_.has_one_chunk,
                                                   schedule_.positions.size());
      return {};
    case Space::kStart:
      return scratch(slots + size);
    case Space::kSaved:
      return saved_ = buffer.array.as<float>().slice({schedule_.first_row, buffer.array.rows});
    case Space::kCarry:
      buffers_[number].d_reset.resize(program_.is_backward * buffer.reset.cols);
      return scratch(2 * size);
    case Space::kNewCarry:
      return buffers_[number - 1].matrix;
    case Space::kChunk:
      return scratch(slots + size * std::ranges::any_of(program_.instructions, holds_a_round));
    case Space::kRound:
      return scratch(size);
    case Space::kBlock:
      return scratch(max_parts_ * block_rows_);
    default:
      return {};
  }
}

void Group::run() {
  copy_carry(/*is_initial=*/true);
  const Index chunks = schedule_.chunks.size();
  for (Index n = 0; n < chunks; ++n) {
    chunk_ = program_.is_backward ? chunks - 1 - n : n;
    run_chunk();
  }
  copy_carry(/*is_initial=*/false);
  finish();
}

void Group::run_chunk() {
  const Range chunk = schedule_.chunks[chunk_];
  const Range slots = schedule_.slots(chunk);
  const auto rows_of = [&](Range some) {
    Rows rows = {some.size(), {}, &schedule_.positions[some.first]};
    rows[Space::kSaved] = some.first;
    rows[Space::kChunk] = some.first - slots.first;
    return rows;
  };
  const Rows all = rows_of(slots);
  run_phase(Phase::kBefore, all);
  const bool is_backward = program_.is_backward;
  for (Index n = 0; n < chunk.size(); ++n) {
    const Index round = is_backward ? chunk.last - 1 - n : chunk.first + n;
    Rows rows = rows_of(schedule_.slots(round));
    rows[Space::kCarry] = carry_before(round + is_backward);
    rows[Space::kNewCarry] = carry_before(round + !is_backward);
    if (!is_backward) reset(round);
    if (is_streamed()) prefetch_ahead(schedule_.slots(round));
    run_phase(Phase::kRound, rows);
    if (is_backward) reset(round);
  }
  run_phase(Phase::kAfter, all);
  if (is_backward && chunk_ > 0) hold_first_round();
}

void Group::run_phase(Phase phase, const Rows& rows) {
  for (Index n = phase_starts_[int(phase)]; n < phase_starts_[int(phase) + 1]; ++n) {
    const Range stretch = stretches_[n];
    const Instruction& first = program_.instructions[stretch.first];
    if (!first.is_product()) {
      run_rowwise(stretch, rows);
    } else if (first.op == kSumOuter) {
      run_sum(stretch.first, rows);
    } else if (first.op == kSumLagged) {
      run_lagged_sum(stretch.first, rows);
    } else {
      run_product(stretch.first, rows);
    }
  }
}

// Each thread takes a few rows at a time through all the instructions, so that they stay in cache.
void Group::run_rowwise(Range instructions, const Rows& rows) {
  const Index parts = std::min(team_.size(), rows.count);
  team_.run(parts, [&](Index part) {
    const Range own = even_part(rows.count, parts, part);
    for (Index row = own.first; row < own.last; row += block_rows_) {
      Rows block = {std::min(block_rows_, own.last - row), rows.first, rows.positions + row};
      // The spaces from kSaved to kRound have a row for each step.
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
  const bool is_odd_round = rows.first[int(Space::kCarry)] > 0;
  multiply(team_, in.result.at(rows, in.width), in.sources[0].at(rows, matrix.rows), matrix,
           in.sources[2].at(rows, in.width), /*from_the_right=*/is_odd_round);
}

void Group::run_sum(Index instruction, const Rows& rows) {
  const auto& sources = linked_[instruction].sources;
  Sum& sum = *buffers_[program_.instructions[instruction].result.buffer].sum;
  sum.add(team_, sources[0].at(rows, sum.rows()), sources[1].at(rows, linked_[instruction].width));
}

// A round's b goes with the a of the round before. So the b of a chunk's first round waits for the
// chunk before, which runs next.
void Group::run_lagged_sum(Index instruction, const Rows& rows) {
  const Instruction& in = program_.instructions[instruction];
  const Buffer& start = program_.buffers[in.sources[2].buffer];
  const Matrix lagged = buffers_[in.sources[2].buffer].matrix;
  const Matrix a = linked_[instruction].sources[0].at(rows, start.width);
  const Matrix b = linked_[instruction].sources[1].at(rows, in.width);
  const Range chunk = schedule_.chunks[chunk_];
  const Range rounds = {chunk.first + (chunk_ > 0), std::min(chunk.last + 1, schedule_.rounds())};
  const Index base = schedule_.round_starts[chunk.first];
  team_.for_each(rounds.size(), [&](Index n) {
    const Index round = rounds.first + n;
    const Range slots = schedule_.slots(round);
    for (Index rank = 0, row = slots.first - base; rank < slots.size(); ++rank, ++row) {
      if (is_cleared(round, rank)) {
        start.reset ? copy_row(lagged, row, start.reset, 0) : zero_row(lagged, row);
      } else if (round == 0) {
        copy_row(lagged, row, start.array, schedule_.sequences[rank]);
      } else {
        copy_row(lagged, row, a, schedule_.round_starts[round - 1] - base + rank);
      }
    }
  });
  const Range terms = {schedule_.slots(rounds).first - base, schedule_.slots(rounds).last - base};
  buffers_[in.result.buffer].sum->add(team_, lagged.slice(terms), b.slice(terms));
}

// Moves the b of this chunk's first round to just after the rows that the chunk before will fill.
void Group::hold_first_round() {
  const Index count = schedule_.slots(schedule_.chunks[chunk_].first).size();
  const Index end = schedule_.slots(schedule_.chunks[chunk_ - 1]).size();
  for (const Instruction& in : program_.instructions) {
    if (in.op != kSumLagged) continue;
    const auto [buffer, column] = in.sources[1];
    const Matrix b = buffers_[buffer].matrix.columns({column, column + in.width});
    team_.for_each(count, [&](Index row) { copy_row(b, end + row, b, row); });
  }
}

// Narrow rows are too short for the hardware prefetcher. So this fetches the start of what a later
// round saves, and of the inputs that the next chunk loads.
void Group::prefetch_ahead(Range slots) const {
  const auto fetch = [](const void* row, Index bytes, Index most_lines) {
    bytes = std::min<Index>(bytes, most_lines * kCacheLine);
    for (Index j = 0; j < bytes; j += kCacheLine) prefetch(static_cast<const char*>(row), j);
    asm volatile("");  // GCC drops a function that does nothing else.
  };
  const Index direction = program_.is_backward ? -1 : 1, count = schedule_.positions.size();
  const Index later = slots.first + 2 * direction * slots.size();
  if (saved_ && 0 <= later && later < count) {
    fetch(saved_[later], slots.size() * saved_.cols * sizeof(float), 64);
  }
  const Index first = slots.first + direction * schedule_.largest_chunk;
  const Index last = std::min(first + std::min<Index>(slots.size(), 16), count);
  for (const Array* input : inputs_) {
    for (Index slot = std::max<Index>(first, 0); slot < last; ++slot) {
      fetch(input->bytes(schedule_.positions[slot]), input->cols * input->item_size, 4);
    }
  }
}

// Where a step starts a segment, the forward pass replaces the carry with the reset carry. The
// backward pass moves the carry's gradient to the reset carry's.
void Group::reset(Index round) {
  for (Index rank = 0; pass_.sequences.clear && rank < schedule_.slots(round).size(); ++rank) {
    if (!is_cleared(round, rank)) continue;
    const Index row = carry_before(round) + rank;
    for (Index n = 0; n < std::ssize(buffers_); ++n) {
      const Buffer& buffer = program_.buffers[n];
      if (buffer.space != Space::kCarry) continue;
      auto& [carry, sum, d_reset] = buffers_[n];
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
    const Array& array = program_.buffers[n].array;
    if (space == Space::kOutput) {
      team_.for_each(padding.size(), [&](Index i) {
        std::memset(array.bytes(padding[i]), 0, array.cols * array.item_size);
      });
    } else if (space == Space::kSaved && !program_.is_backward) {
      const Index slots = schedule_.positions.size();
      team_.for_each(padding.size(), [&](Index i) { zero_row(buffers_[n].matrix, slots + i); });
    } else if (space == Space::kSum) {
      buffers_[n].sum->finish(team_);
    }
  }
}

}  // namespace jaxops::recurrent
