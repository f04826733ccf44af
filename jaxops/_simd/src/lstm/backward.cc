#include <deque>
#include <vector>

#include "halves.h"
#include "lstm/cell.h"
#include "lstm/group.h"

namespace jaxops::lstm {
namespace {

constexpr Matrix Weights<Matrix>::* kWeightFields[] = {
    &Weights<Matrix>::kernel, &Weights<Matrix>::recurrent_kernel, &Weights<Matrix>::bias,
    &Weights<Matrix>::peephole};

// `multiply` adds to its result as often as once in 16 slots, so a longer sum would drift.
constexpr Index kSlotsPerSum = 1 << 15;

// Uninitialised room for a part of the weights' gradients.
struct PartialSums {
  explicit PartialSums(const Weights<Matrix>& like) : weights(like) {
    for (auto field : kWeightFields) {
      Matrix& sum = weights.*field;
      if (sum) sum.data = memory.emplace_back(allocate_floats(sum.rows * sum.cols)).get();
    }
  }

  Weights<Matrix> weights;
  std::vector<Floats> memory;
};

void zero_weights(const Weights<Matrix>& weights) {
  for (auto field : kWeightFields) {
    const Matrix matrix = weights.*field;
    for (Index row = 0; row < matrix.rows; ++row) zero_row(matrix, row);
  }
}

void add_weights(Team& team, const Weights<Matrix>& sums, const Weights<Matrix>& terms) {
  for (auto field : kWeightFields) {
    const Matrix sum = sums.*field, term = terms.*field;
    team.for_each(sum.rows, [&](Index row) { add_row(sum[row], 1, term[row], sum.cols); });
  }
}

// The backward pass of one group. The constructor allocates all that `run` needs.
class Backward {
 public:
  Backward(const ThreadPool& pool, const Plan& plan, const Inputs& in,
           const WeightFactors& transposes, const Schedule& schedule, ConstMatrix saved,
           const Outputs<ConstMatrix>& d_out, const Gradients& d_in)
      : in_(in),
        transposes_(transposes),
        schedule_(schedule),
        saved_(saved),
        d_out_(d_out),
        d_in_(d_in),
        team_(pool, plan.team_size, plan.max_joiners),
        d_carry_(schedule, d_out.carry),
        zeros_(in.hidden()),
        x_(schedule.largest_chunk, in.x.cols),
        h_before_(schedule.largest_chunk, in.hidden()),
        d_gates_(schedule.largest_chunk, 4 * in.hidden()),
        d_peephole_(schedule.largest_chunk, in.weights.peephole ? 3 * in.hidden() : 0),
        earlier_(std::ssize(schedule.positions) > kSlotsPerSum ? d_in.weights : Weights<Matrix>{}) {
  }

  Team& team() { return team_; }

  void run() {
    const std::vector<Range>& chunks = schedule_.chunks;
    zero_weights(earlier_.weights);
    for (auto chunk = chunks.rbegin(); chunk != chunks.rend(); ++chunk) {
      for (Index round = chunk->last - 1; round >= chunk->first; --round) {
        run_round(round, schedule_.rows_in(*chunk, round));
      }
      sum_weight_gradients(schedule_.slots(*chunk));
      if (d_in_.x) write_x_gradient(schedule_.slots(*chunk));
    }
    if (chunks.empty()) zero_weights(d_in_.weights);
    if (earlier_.weights.bias) add_weights(team_, d_in_.weights, earlier_.weights);
    d_carry_.write(schedule_, d_in_.carry);
    zero_padding(team_, schedule_, d_in_.x);
  }

 private:
  void run_round(Index round, Range rows) {
    team_.for_each(rows.size(), [&](Index rank) { run_step(round, rank, rows.first + rank); });
    multiply(team_, d_carry_.h.top(rows.size()), d_gates_.slice(rows), transposes_.recurrent);
    d_carry_.clear(in_, schedule_, round);
  }

  void run_step(Index round, Index rank, Index row) {
    const Index position = schedule_.position(round, rank), hidden = in_.hidden();
    if (round >= 2) {  // Two rounds ahead, because this step already reads round - 1.
      prefetch_row(saved_, schedule_.position(round - 2, rank));
      prefetch_row(d_out_.ys, schedule_.position(round - 2, rank));
    }
    if (d_out_.ys) add_row(d_carry_.h[rank], 1, d_out_.ys[position], hidden);
    if (d_out_.cs) add_row(d_carry_.c[rank], 1, d_out_.cs[position], hidden);
    step_backward(in_, {.saved = saved_[position],
                        .c_before = load_previous_carry(round, rank, row),
                        .d_h = d_carry_.h[rank],
                        .d_c = d_carry_.c[rank],
                        .d_gates = d_gates_[row],
                        .d_peephole = d_peephole_[row]});
  }

  // Finds the carry that a step started from. Returns c, and writes h to h_before_[row].
  const float* load_previous_carry(Index round, Index rank, Index row) {
    if (in_.is_cleared(schedule_.position(round, rank))) {
      zero_row(h_before_, row);
      return zeros_.data();
    }
    if (round == 0) {
      copy_row(h_before_, row, in_.carry.h, schedule_.sequences[rank]);
      return in_.carry.c[schedule_.sequences[rank]];
    }
    const Gates before(saved_[schedule_.position(round - 1, rank)], in_.hidden());
    compute_h(in_, before.o, before.c, h_before_[row]);
    return before.c;
  }

  void sum_weight_gradients(Range slots) {
    gather_x(team_, in_, schedule_, slots, x_);
    for (Index row = 0; row < slots.size();) {
      if (summed_ == kSlotsPerSum) {
        add_weights(team_, earlier_.weights, d_in_.weights);
        summed_ = 0;
      }
      const Index count = std::min(slots.size() - row, kSlotsPerSum - summed_);
      sum_rows({row, row + count}, /*accumulate=*/summed_ > 0);
      row += count;
      summed_ += count;
    }
  }

  void sum_rows(Range rows, bool accumulate) {
    const auto sum_over_slots = [&](Matrix sum, ConstMatrix left, ConstMatrix right) {
      multiply(team_, sum, transposed(left.slice(rows)), right.slice(rows),
               accumulate ? sum : Matrix{});
    };
    const float one = 1;
    const ConstMatrix ones = {.data = &one, .rows = rows.last, .cols = 1, .stride = 0};
    const Weights<Matrix>& d = d_in_.weights;
    sum_over_slots(d.kernel, x_, d_gates_);
    sum_over_slots(d.recurrent_kernel, h_before_, d_gates_);
    sum_over_slots(d.bias, ones, d_gates_);
    if (d.peephole) sum_over_slots({d.peephole.data, 1, d_peephole_.cols}, ones, d_peephole_);
  }

  void write_x_gradient(Range slots) {
    const Matrix d_x = x_.top(slots.size());  // This chunk no longer needs x.
    multiply(team_, d_x, d_gates_.top(slots.size()), transposes_.input);
    team_.for_each(slots.size(), [&](Index row) {
      copy_row(d_in_.x, schedule_.positions[slots.first + row], d_x, row);
    });
  }

  const Inputs& in_;
  const WeightFactors& transposes_;
  const Schedule& schedule_;
  const ConstMatrix saved_;
  const Outputs<ConstMatrix>& d_out_;
  const Gradients d_in_;
  Team team_;
  RankedCarry d_carry_;
  const std::vector<float> zeros_;
  Scratch x_, h_before_, d_gates_, d_peephole_;  // A row for each slot of a chunk.
  // `d_in_.weights` holds the sums over the latest `summed_` slots, and `earlier_` the rest.
  Index summed_ = 0;
  const PartialSums earlier_;
};

}  // namespace

void backward(const ThreadPool& pool, const Inputs& in, ConstMatrix saved,
              const Outputs<ConstMatrix>& d_out, const Gradients& d_in) {
  const Plan plan = make_plan(in, pool.size);
  const WeightFactors transposes(pool, in, plan, transposed(in.weights.kernel),
                                 transposed(in.weights.recurrent_kernel));
  Team leaders(pool, plan.groups.size());
  std::deque<Backward> groups;
  std::deque<PartialSums> partials;  // For each group after the first.
  for (const Schedule& schedule : plan.groups) {
    Gradients d_group = d_in;
    if (!groups.empty()) d_group.weights = partials.emplace_back(d_in.weights).weights;
    groups.emplace_back(pool, plan, in, transposes, schedule, saved, d_out, d_group);
  }
  run_groups(leaders, groups);
  for (const PartialSums& partial : partials) add_weights(leaders, d_in.weights, partial.weights);
}

}  // namespace jaxops::lstm
