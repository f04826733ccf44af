#include "recurrent/program.h"

#include <algorithm>

#include "array.h"

namespace jaxops::recurrent {
namespace {

// Follows a program, and records which columns of each buffer hold a value.
class Checker {
 public:
  explicit Checker(const Program& program) : program_(program) {
    written_.reserve(program.instructions.size());
  }

  void visit(const Instruction& in) {
    require(in.phase >= phase_, "the order of the phases");
    if (in.phase != phase_) forget(Space::kRound);
    if (in.phase != phase_ || in.is_product()) forget(Space::kBlock);
    phase_ = in.phase;
    const int sources = in.is_product() ? visit_product(in) : visit_rowwise(in);
    for (int n = sources; n < kMaxSources; ++n) require(!in.sources[n], "the number of sources");
  }

  void finish() const {
    for (Index n = 0; n < std::ssize(program_.buffers); ++n) {
      const Buffer& buffer = program_.buffers[n];
      require(!is_result(buffer.space) || is_written(n, {0, buffer.width}), "an unwritten result");
    }
  }

 private:
  struct Written {
    Index buffer;
    Range columns;
  };

  // These two return the number of sources.
  int visit_product(const Instruction& in) {
    const auto& [a, b, c, unused] = in.sources;
    if (in.is_sum()) {
      const Array& sum = whole(in.result, Space::kSum);
      require(program_.is_backward && in.phase == Phase::kAfter && in.width == sum.cols, "a sum");
      read(in, a, sum.rows);
      read(in, b, sum.cols);
      mark(in.result, sum.cols);
      if (in.op == kSumOuter) return 2;
      require(space(b) == Space::kChunk, "the space of an operand");
      require(whole(c, Space::kStart).cols == sum.rows, "a sum");
      return 3;
    }
    const Array& matrix = whole(b, Space::kMatrix);
    const bool is_plain = in.op == kProduct;
    require(in.width == (is_plain ? matrix.cols : matrix.rows), "the width of a product");
    read(in, a, is_plain ? matrix.rows : matrix.cols);
    if (c) read(in, c, in.width, /*may_be_result=*/true);
    require(space(in.result) != Space::kBlock, "the space of an operand");
    write(in, in.width);
    return 3;
  }

  int visit_rowwise(const Instruction& in) {
    const Operand first = in.sources[0];
    const int sources = in.op < kFirstElementwise ? 1 : count_sources(in.op);
    require(sources > 0, "an operation");
    if (in.op == kLoad) {
      require(space(first) == Space::kInput, "the space of an operand");
      columns(first, in.width);
    } else {
      for (int n = 0; n < sources; ++n) read(in, in.sources[n], in.op == kBroadcast ? 1 : in.width);
    }
    if (in.op == kStore) {
      require(space(in.result) == Space::kOutput, "the space of an operand");
      mark(in.result, in.width);
    } else {
      write(in, result_width(in));
    }
    return sources;
  }

  static Index result_width(const Instruction& in) {
    return kReduceSum <= in.op && in.op <= kReduceMin ? 1 : in.width;
  }

  void read(const Instruction& in, Operand source, Index width, bool may_be_result = false) const {
    const Space from = space(source);
    const Range range = columns(source, width);
    require(from == Space::kVector || has_rows_now(from), "the space of an operand");
    require(is_argument(from) || is_written(source.buffer, range), "an unwritten source");
    // Vectors overlap at the end of a row, and threads share a product.
    const Index result = in.result.column;
    if (may_be_result && source.column == result) return;
    const bool is_apart = range.last <= result || result + result_width(in) <= range.first;
    require(source.buffer != in.result.buffer || is_apart, "a result that overlaps its source");
  }

  void write(const Instruction& in, Index width) {
    const Space to = space(in.result);
    require(has_rows_now(to) && !is_argument(to), "the space of an operand");
    mark(in.result, width);
  }

  void mark(Operand result, Index width) {
    const Range range = columns(result, width);
    require(!is_result(space(result)) || !find_written(result.buffer, range),
            "a result that is written twice");
    written_.push_back({result.buffer, range});
  }

  Space space(Operand operand) const {
    require(0 <= operand.buffer && operand.buffer < std::ssize(program_.buffers),
            "a buffer's number");
    return program_.buffers[operand.buffer].space;
  }

  // The operand's buffer must exist.
  Range columns(Operand operand, Index width) const {
    const Range range = {operand.column, operand.column + width};
    require(0 <= range.first && range.last <= program_.buffers[operand.buffer].width, "a column");
    return range;
  }

  const Array& whole(Operand operand, Space expected) const {
    require(space(operand) == expected, "the space of an operand");
    require(operand.column == 0, "a column");
    return program_.buffers[operand.buffer].array;
  }

  // Whether the space has evenly spaced rows for the steps of this phase.
  bool has_rows_now(Space s) const {
    if (s == Space::kCarry || s == Space::kNewCarry || s == Space::kRound) {
      return phase_ == Phase::kRound;
    }
    return s == Space::kSaved || s == Space::kChunk || s == Space::kBlock;
  }

  bool is_argument(Space s) const {
    return s == Space::kVector || s == Space::kCarry ||
           (s == Space::kSaved && program_.is_backward);
  }

  bool is_result(Space s) const {
    return s == Space::kOutput || s == Space::kSum || s == Space::kNewCarry ||
           (s == Space::kSaved && !program_.is_backward);
  }

  // The latest write to any of these columns.
  const Written* find_written(Index buffer, Range range) const {
    const auto found = std::find_if(written_.rbegin(), written_.rend(), [=](const Written& w) {
      return w.buffer == buffer && w.columns.first < range.last && range.first < w.columns.last;
    });
    return found == written_.rend() ? nullptr : &*found;
  }

  bool is_written(Index buffer, Range range) const {
    for (Index column = range.first; column < range.last;) {
      const Written* found = find_written(buffer, {column, column + 1});
      if (!found) return false;
      column = found->columns.last;
    }
    return true;
  }

  void forget(Space s) {
    std::erase_if(written_,
                  [&](const Written& w) { return program_.buffers[w.buffer].space == s; });
  }

  const Program& program_;
  std::vector<Written> written_;
  Phase phase_ = Phase::kBefore;
};

}  // namespace

std::vector<Buffer> read_buffers(View<const std::int32_t> table) {
  require(table.cols == 2, "the buffers");
  std::vector<Buffer> buffers;
  buffers.reserve(table.rows);
  for (Index n = 0; n < table.rows; ++n) {
    const std::int32_t space = table[n][0], width = table[n][1];
    require(0 <= space && space < kSpaces && width > 0, "a buffer");
    buffers.push_back({Space(space), width});
  }
  for (Index n = 0; n <= table.rows; ++n) {
    const bool follows_carry = n > 0 && buffers[n - 1].space == Space::kCarry;
    const bool is_new = n < table.rows && buffers[n].space == Space::kNewCarry;
    require(follows_carry == is_new && (!is_new || buffers[n].width == buffers[n - 1].width),
            "a carry's two buffers");
  }
  return buffers;
}

std::vector<Instruction> read_instructions(View<const std::int32_t> table) {
  require(table.cols == 5 + 2 * kMaxSources, "the instructions");
  std::vector<Instruction> instructions;
  instructions.reserve(table.rows);
  for (Index n = 0; n < table.rows; ++n) {
    const std::int32_t* row = table[n];
    Instruction in = {Phase(row[0]), Op(row[1]), row[2], {row[3], row[4]}, {}};
    for (int k = 0; k < kMaxSources; ++k) in.sources[k] = {row[5 + 2 * k], row[6 + 2 * k]};
    require(Phase::kBefore <= in.phase && in.phase <= Phase::kAfter, "a phase");
    require(in.op >= 0, "an operation");
    require(in.width > 0, "a width");
    instructions.push_back(in);
  }
  return instructions;
}

void check(const Program& program) {
  Checker checker(program);
  for (const Instruction& instruction : program.instructions) checker.visit(instruction);
  checker.finish();
}

}  // namespace jaxops::recurrent
