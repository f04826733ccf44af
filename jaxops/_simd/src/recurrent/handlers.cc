// The time loop's entry points. They read their arrays in the order in which recurrent.py passes
// them: some of their own, and then those of the program's buffers.
#include <limits>

#include "handler.h"
#include "recurrent/loop.h"
#include "sets.h"

namespace jaxops {
namespace {

using namespace recurrent;

void bind_array(Call& call, Buffer& buffer, const Sequences& sequences, bool is_backward) {
  const auto bind = [&](const Array& array, Index rows, const char* name) {
    const bool may_be_half = buffer.space <= Space::kSum && buffer.space != Space::kVector;
    require(array.type == kTypeOf<float> || (may_be_half && array.is_half()), name);
    require(has_shape(array, rows ? rows : array.rows, buffer.width), name);
    buffer.array = array;
  };
  const Index positions = sequences.steps * sequences.batch, any = 0;
  switch (buffer.space) {
    case Space::kMatrix:
      return bind(call.input(), any, "a matrix");
    case Space::kVector:
      return bind(call.input(), 1, "a vector");
    case Space::kInput:
      return bind(call.input(), positions, "an input");
    case Space::kOutput:
      return bind(call.output(), positions, "an output");
    case Space::kSum:
      return bind(call.output(), any, "a sum");
    case Space::kSaved:
      return bind(is_backward ? call.input() : call.output(), positions, "saved");
    case Space::kStart:
    case Space::kCarry:
      bind(call.input(), sequences.batch, "the carry");
      buffer.reset = is_backward && buffer.space == Space::kCarry ? call.output() : call.input();
      return require(!buffer.reset || has_shape(buffer.reset, 1, buffer.width), "the reset carry");
    case Space::kNewCarry:
      return bind(call.output(), sequences.batch, "the last carry");
    default:
      return;
  }
}

const bool* read_flags(Call& call, const Sequences& sequences, const char* name) {
  const Array array = call.input();
  require(!array.data || array.size() == sequences.steps * sequences.batch, name);
  return array.as<const bool>().data;
}

// The order of the saved rows depends on the groups, so the forward pass reports their number.
Index count_groups(const ThreadPool& pool, Call& call, Index most, bool is_backward) {
  const View<std::int32_t> groups = is_backward ? call.input() : call.output();
  require(groups && has_shape(groups, 1, 1), "the number of groups");
  if (!is_backward) *groups.data = std::min(pool.size, most);
  require(0 < *groups.data && *groups.data <= most, "the number of groups");
  return *groups.data;
}

// One set's call.
struct Job {
  Program program;
  Sequences sequences;
  Options options;
};

// What all the sets share: a job with no arrays, and with the most groups allowed.
Job read_outline(Call& call, bool is_backward) {
  const Index steps = call.int64_attribute("steps"), batch = call.int64_attribute("batch");
  require(steps > 0 && batch > 0 && steps <= std::numeric_limits<Index>::max() / batch,
          "the sizes");
  Job job = {{is_backward, read_buffers(call.input()), read_instructions(call.input())},
             {steps, batch, call.bool_attribute("reverse"), call.bool_attribute("time_major"),
              nullptr, nullptr},
             {.groups = std::min(call.int64_attribute("max_groups"), batch),
              .max_team = call.int64_attribute("max_team"),
              .chunk_steps = call.int64_attribute("chunk_steps"),
              .block_rows = call.int64_attribute("block_rows")}};
  require(job.options.max_team > 0, "the number of threads");
  require(job.options.block_rows > 0, "block_rows");
  // Without an input, nothing would bound `steps` and `batch`.
  const auto is_input = [](const Buffer& buffer) { return buffer.space == Space::kInput; };
  require(std::ranges::any_of(job.program.buffers, is_input), "an input");
  return job;
}

void bind_arrays(const ThreadPool& pool, Call& call, Job& job) {
  auto& [program, sequences, options] = job;
  sequences.live = read_flags(call, sequences, "live");
  sequences.clear = read_flags(call, sequences, "clear");
  options.groups = count_groups(pool, call, options.groups, program.is_backward);
  for (Buffer& buffer : program.buffers) bind_array(call, buffer, sequences, program.is_backward);
}

// Threads go first to separate sets, which share nothing. Each set gets an equal part of the pool.
void handle_pass(const ThreadPool& pool, Call& call, bool is_backward) {
  constexpr Index kTables = 2;  // The arguments that hold the program.
  Sets sets(call);
  if (sets.count() == 0) return;
  const Index sets_per_thread = call.int64_attribute("sets_per_thread");
  require(sets_per_thread > 0, "the number of threads");
  Team team(pool, pool.threads_for(sets.count(), sets_per_thread));
  const ThreadPool part = {pool.size / team.size(), pool.schedule};
  std::vector<Job> jobs;
  jobs.reserve(sets.count());
  jobs.push_back(read_outline(sets, is_backward));
  jobs.resize(sets.count(), jobs[0]);
  for (Index set = 0; set < sets.count(); ++set) {
    sets.select(set, kTables);
    bind_arrays(part, sets, jobs[set]);
  }
  check(jobs[0].program);  // The arrays of every set have the same shapes.
  for_each_set(team, sets.count(), [&](Index set) {
    run_loop(part, jobs[set].program, jobs[set].sequences, jobs[set].options);
  });
}

}  // namespace

void handle_recurrent_forward(const ThreadPool& pool, Call& call) {
  handle_pass(pool, call, false);
}
void handle_recurrent_backward(const ThreadPool& pool, Call& call) {
  handle_pass(pool, call, true);
}

}  // namespace jaxops
