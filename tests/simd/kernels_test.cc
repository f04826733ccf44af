// Every kernel, at sizes that take several threads. .ci/thread-sanitize builds and runs this.
//
// A kernel must give the same bits however its helpers are scheduled as when one thread runs all
// its tasks. The Python tests check that those bits are right.
#include <map>
#include <string>

#include "fake_pool.h"
#include "handler.h"
#include "recurrent/program.h"

using namespace jaxops;

namespace {

constexpr Index kThreads = 6;

// Owns an array's memory.
struct Buffer {
  Type type = XLA_FFI_DataType_INVALID;
  Index rows = 0, cols = 0;
  std::string bytes = {};
  std::vector<Index> shape = {};

  Array view() {
    if (bytes.empty()) return {};
    return {bytes.data(), type, rows, cols, std::ssize(bytes) / (rows * cols), shape};
  }
  bool operator==(const Buffer&) const = default;
};
const Buffer kAbsent;

template <class T>
Buffer filled(Index rows, Index cols, const std::function<T(Index)>& element) {
  Buffer buffer = {kTypeOf<T>, rows, cols, std::string(rows * cols * sizeof(T), 0)};
  T* const data = reinterpret_cast<T*>(buffer.bytes.data());
  for (Index i = 0; i < rows * cols; ++i) data[i] = element(i);
  return buffer;
}

Buffer floats(Index rows, Index cols) {
  return filled<float>(rows, cols, [](Index i) { return i * i % 65521 / 131072.0f - 0.25f; });
}

Buffer bfloat16s(Index rows, Index cols) {
  return {XLA_FFI_DataType_BF16, rows, cols, std::string(rows * cols * 2, 0x3e)};
}

// As under a `vmap`.
Buffer stacked(const Buffer& one, Index sets) {
  Buffer all = {one.type, sets * one.rows, one.cols, {}, {sets, one.rows, one.cols}};
  for (Index set = 0; set < sets; ++set) all.bytes += one.bytes;
  return all;
}

Buffer ints(Index count, const std::function<std::int32_t(Index)>& element) {
  return filled<std::int32_t>(1, count, element);
}

using Attributes = std::map<std::string, Index>;

struct Case {
  const char* name;
  Kernel* kernel;
  Attributes attributes;
  std::vector<Buffer> inputs, outputs;
};

class FakeCall final : public Call {
 public:
  explicit FakeCall(Case& c) : outputs(c.outputs), case_(c) {}

  Array input() override { return case_.inputs.at(input_++).view(); }
  Array output() override { return outputs.at(output_++).view(); }
  bool bool_attribute(const char* name) const override { return int64_attribute(name); }
  std::int32_t int32_attribute(const char* name) const override { return int64_attribute(name); }
  std::int64_t int64_attribute(const char* name) const override {
    return case_.attributes.at(name);
  }
  float float_attribute(const char* name) const override { return int64_attribute(name); }

  std::vector<Buffer> outputs;

 private:
  Case& case_;
  int input_ = 0, output_ = 0;
};

std::vector<Buffer> run(const ThreadPool& pool, Case& c) {
  FakeCall call(c);
  c.kernel(pool, call);
  return std::move(call.outputs);
}

// Returns the outputs.
std::vector<Buffer> check(Case c) {
  std::fprintf(stderr, "%s\n", c.name);
  const FakePool one_thread(kThreads, Start::kInline);
  const std::vector<Buffer> expected = run(one_thread, c);
  CHECK(one_thread.scheduled > 0);  // Otherwise the case is too small to test anything.
  CHECK(expected != c.outputs);
  CHECK(run(FakePool(kThreads, Start::kSoon), c) == expected);
  const FakePool shared(kThreads, Start::kLate);
  run_concurrently(2, [&](int) { CHECK(run(shared, c) == expected); });
  return expected;
}

using Table = std::vector<std::vector<std::int32_t>>;

// Absent operands fill up the shorter rows.
Buffer encode(const Table& table, Index cols) {
  return filled<std::int32_t>(table.size(), cols, [&](Index i) {
    const auto& row = table[i / cols];
    return i % cols < std::ssize(row) ? row[i % cols] : -1;
  });
}

// Two passes that between them use each kind of scratch, product and sum.
//
// Sequence 0 is far longer than the others. So with several groups, the threads of the other groups
// finish early and join its group.
void check_recurrent(const char* name, Index max_groups, Index max_team, Index sets = 1,
                     Buffer (*numbers)(Index, Index) = floats) {
  using namespace recurrent;
  constexpr int kSteps = 24, kBatch = 6, kWidth = 19, kRows = kSteps * kBatch;
  const Attributes attributes = {
      {"steps", kSteps},  {"batch", kBatch},          {"reverse", 0},
      {"time_major", 1},  {"max_groups", max_groups}, {"max_team", max_team},
      {"chunk_steps", 8}, {"block_rows", 2},          {"sets_per_thread", 1}};
  const Buffer matrix = numbers(kWidth, kWidth), vector = floats(1, kWidth);
  const Buffer carry = floats(kBatch, kWidth), x = numbers(kRows, kWidth);
  const Buffer live =
      filled<bool>(kSteps, kBatch, [](Index i) { return i % kBatch == 0 || i < 4 * kBatch; });
  const Buffer clear = filled<bool>(kSteps, kBatch, [](Index i) { return i % 17 == 0; });

  // The sets share all their arguments, but for those that come from the forward pass.
  const auto check_sets = [&](Case c) {
    for (Buffer& input : c.inputs) input = input.shape.empty() ? stacked(input, 1) : input;
    for (Buffer& output : c.outputs) output = stacked(output, sets);
    return check(c);
  };

  enum { kW, kX, kY, kSaved, kOld, kNew, kChunk, kRound, kBlock, kStart, kSum, kLagged };
  Table buffers;
  for (Space space : {Space::kMatrix, Space::kInput, Space::kOutput, Space::kSaved, Space::kCarry,
                      Space::kNewCarry, Space::kChunk, Space::kRound, Space::kBlock, Space::kStart,
                      Space::kSum, Space::kSum}) {
    buffers.push_back({int(space), kWidth});
  }
  Table program;
  const auto add = [&](Phase phase, int op, std::initializer_list<int> operands) {
    auto& row = program.emplace_back(std::vector{int(phase), op, kWidth});
    for (int buffer : operands) row.insert(row.end(), {buffer, 0});
  };
  const int copy = kFirstElementwise;

  add(Phase::kBefore, kLoad, {kChunk, kX});
  add(Phase::kRound, kProduct, {kRound, kOld, kW, kChunk});
  add(Phase::kRound, copy, {kBlock, kRound});
  add(Phase::kRound, copy, {kNew, kBlock});
  add(Phase::kRound, copy, {kSaved, kOld});
  add(Phase::kRound, kStore, {kY, kNew});
  const Table forward_buffers(buffers.begin(), buffers.begin() + kStart);
  const std::vector<Buffer> results = check_sets(
      {name,
       handle_recurrent_forward,
       attributes,
       {encode(forward_buffers, 2), encode(program, 13), live, clear, matrix, x, carry, vector},
       {ints(1, [](Index) { return 0; }), x, floats(kRows, kWidth), carry}});

  program.clear();
  add(Phase::kRound, kLoad, {kBlock, kX});
  add(Phase::kRound, copy, {kChunk, kBlock});
  add(Phase::kRound, kTransposedProduct, {kNew, kOld, kW, kChunk});
  add(Phase::kAfter, kSumOuter, {kSum, kSaved, kChunk});
  add(Phase::kAfter, kSumLagged, {kLagged, kSaved, kChunk, kStart});
  add(Phase::kAfter, kStore, {kY, kChunk});
  check_sets({"  and its backward pass",
              handle_recurrent_backward,
              attributes,
              {encode(buffers, 2), encode(program, 13), live, clear, results[0], matrix, x,
               results[2], carry, carry, vector},
              {x, vector, carry, matrix, matrix}});
}

void check_reductions() {
  const Buffer x = floats(1, 1 << 18);
  const auto top_k = [&](const char* name, Index rows) {
    const Buffer indices = filled<std::int32_t>(rows, 4, [](Index) { return -1; });
    check({name,
           handle_top_k,
           {{"largest", 1}},
           {{x.type, rows, x.cols / rows, x.bytes}},
           {floats(rows, 4), indices}});
  };
  top_k("top-k, rows shared among threads", 64);
  top_k("top-k, a team for each row", 2);

  const auto extremum = [&](const char* name, Index length, Index inner) {
    const Attributes attributes = {
        {"length", length}, {"inner", inner}, {"mantissa_bits", 23}, {"largest", 1}};
    check({name, handle_extremum, attributes, {x}, {floats(1, x.cols / length)}});
  };
  extremum("maximum of many rows", 1024, 1);
  extremum("maximum of long columns", x.cols / 64, 64);

  // Vector stores overrun these short sequences, but must stay out of another task's sequences.
  const Buffer offsets = ints(10000, [](Index i) { return i * 5 + i % 3 + i / 50 * 11; });
  const Buffer scores = floats(1, 53000);
  check({"sequence softmax",
         handle_sequence_softmax,
         {{"backward", 0}},
         {offsets, scores, kAbsent},
         {scores}});
  check({"  and its backward pass",
         handle_sequence_softmax,
         {{"backward", 1}},
         {offsets, scores, scores},
         {scores}});
}

void check_sparse() {
  constexpr Index kRows = 500, kEntries = 8000, kWidth = 19;
  const Buffer indices = ints(kEntries, [](Index i) { return i * i % kRows; });
  // The last row is long enough to be split among the team.
  const Buffer offsets = ints(kRows + 1, [](Index i) { return i < kRows ? 8 * i : kEntries; });
  const Buffer values = floats(1, kEntries), dense = floats(kRows, kWidth);
  const auto product = [&](const char* name, Index want, const Buffer& first,
                           const Buffer& result) {
    check({name,
           handle_sparse,
           {{"want", want}},
           {indices, offsets, first, dense, kAbsent},
           {result}});
  };
  product("sparse sample", 0, dense, values);
  product("sparse gather", 1, values, dense);
  product("sparse scatter", 2, values, dense);
  product("sparse scatter in bfloat16", 2, values, bfloat16s(kRows, kWidth));

  const Buffer two_rows = ints(kEntries, [](Index i) { return i % 2 * (kRows - 1); });
  check({"sparse scatter into long sums",
         handle_sparse,
         {{"want", 2}},
         {two_rows, offsets, values, dense, kAbsent},
         {dense}});

  const Buffer distinct = ints(kEntries, [](Index i) { return i * 7 % kEntries; });
  const Buffer table = floats(kEntries, kWidth);
  const auto operation = [&](Index which) {
    return Attributes{
        {"operation", which}, {"limit", kEntries}, {"width", kWidth}, {"item_size", 4}};
  };
  check({"rows: merge", handle_rows, operation(0), {indices, table}, {distinct, table}});
  check({"rows: gather", handle_rows, operation(1), {distinct, table}, {table}});
  check({"rows: scatter", handle_rows, operation(2), {distinct, table, table}, {table}});
  check({"rows: scatter-add", handle_rows, operation(3), {distinct, table, table}, {table}});
}

}  // namespace

int main() {
  check_recurrent("time loop, one group with a team", 1, kThreads);
  check_recurrent("time loop, a thread for each group", kThreads, 1);
  check_recurrent("time loop, groups that threads join late", kThreads, 3);
  check_recurrent("time loop, groups with teams that threads join late", 2, kThreads);
  check_recurrent("time loop, a thread for each set of weights", 1, 1, 7);
  check_recurrent("time loop, sets with groups and teams", 2, kThreads, 2);
  check_recurrent("time loop in bfloat16", 1, kThreads, 1, bfloat16s);
  check_reductions();
  check_sparse();
  std::puts("The kernels passed.");
}
