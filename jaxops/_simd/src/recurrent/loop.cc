#include "recurrent/loop.h"

#include <algorithm>
#include <deque>

#include "recurrent/group.h"

namespace jaxops::recurrent {
namespace {

constexpr Index kLargestCached = 1 << 18;  // The floats that stay in an L2 cache.

// Fills `pass.factors`, and packs those that a group will read often enough.
std::vector<Floats> prepare_factors(const ThreadPool& pool, Pass& pass,
                                    const std::vector<Schedule>& schedules) {
  // A transpose is the most costly to read unpacked, and a few rows lose the least.
  const bool has_few_rows = schedules[0].size() <= kFewRows;
  const Index most_unpacked = pass.program.is_backward ? 1 : has_few_rows ? 10 : 4;
  const bool has_rounds = pass.sequences.steps > most_unpacked;
  const bool has_chunks = schedules[0].chunks.size() > 1;
  Team team(pool, has_rounds ? std::min(pool.size, std::ssize(schedules) * pass.team_size) : 1);
  std::vector<Floats> memory;
  pass.factors.reserve(pass.program.instructions.size());
  for (const Instruction& in : pass.program.instructions) {
    Factor& factor = pass.factors.emplace_back(Matrix{});
    if (in.op != kProduct && in.op != kTransposedProduct) continue;
    const Factor matrix = pass.program.buffers[in.sources[1].buffer].array;
    factor = in.op == kProduct ? matrix : transposed(matrix);
    // Packed, a large 16-bit matrix would take twice as long to read.
    const bool is_streamed = in.phase == Phase::kRound && matrix.type != kTypeOf<float> &&
                             has_few_rows && matrix.rows * matrix.cols > kLargestCached;
    if (is_streamed) continue;
    if (in.phase == Phase::kRound ? has_rounds : has_chunks) memory.push_back(pack(team, factor));
  }
  return memory;
}

void round_into(Team& team, const Array& result, ConstMatrix sum) {
  with_float_type(result.type, [&]<class T>(T) {
    const View<T> to = result;
    team.for_each(sum.rows, [&](Index row) { store_row(to[row], sum[row], sum.cols); });
  });
}

void add_up(Team& team, const Program& program, const std::deque<Group>& groups) {
  for (Index n = 0; n < std::ssize(program.buffers); ++n) {
    const Buffer& buffer = program.buffers[n];
    for (Index g = 1; buffer.space == Space::kSum && g < std::ssize(groups); ++g) {
      add_matrix(team, groups[0].sum(n), groups[g].sum(n));
    }
    if (buffer.space == Space::kSum && buffer.array.is_half() && groups[0].sum(n)) {
      round_into(team, buffer.array, groups[0].sum(n));
    }
    const bool has_d_reset = program.is_backward && buffer.space == Space::kCarry;
    for (Index j = 0; has_d_reset && j < buffer.reset.cols; ++j) {
      double total = 0;
      for (const Group& group : groups) total += group.d_reset(n)[j];
      buffer.reset[0][j] = total;
    }
  }
}

}  // namespace

void run_loop(const ThreadPool& pool, const Program& program, const Sequences& sequences,
              const Options& options) {
  const std::vector<Schedule> schedules =
      make_schedules(sequences, options.groups, options.chunk_steps);
  const Index count = schedules.size(), max_team = std::min(options.max_team, pool.size);
  const Index team_size = std::clamp<Index>(pool.size / count, 1, max_team);
  const Index max_joiners = count == 1 ? 0 : max_team - team_size;
  const bool has_one_chunk = count == 1 && schedules[0].chunks.size() == 1;
  Pass pass = {program, sequences, team_size, max_joiners, options.block_rows, has_one_chunk, {}};
  const std::vector<Floats> packed = prepare_factors(pool, pass, schedules);

  Team leaders(pool, std::min(count, pool.size));
  std::deque<Group> groups;
  for (const Schedule& schedule : schedules)
    groups.emplace_back(pool, pass, schedule, groups.empty());
  // Groups rarely finish together, because lengths and cores are uneven. So a thread that finishes
  // its group joins the teams of the other groups.
  leaders.run(count, [&](Index index) {
    Group& own = groups[index];
    own.team().run_joinable([&] { own.run(); });
    for (Group& other : groups) other.team().join_late();
  });
  const auto needs_rounding = [](const Buffer& b) {
    return b.space == Space::kSum && b.array.is_half();
  };
  Team rounders(pool,
                count == 1 && std::ranges::any_of(program.buffers, needs_rounding) ? team_size : 1);
  add_up(count == 1 ? rounders : leaders, program, groups);
  // Last first, so that in the next call each group gets the scratch that its core has cached.
  while (!groups.empty()) groups.pop_back();
}

}  // namespace jaxops::recurrent
