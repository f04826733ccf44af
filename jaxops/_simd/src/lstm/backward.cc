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
        d_peephole_(schedule.largest_chunk, in.weights.peephole ? 3 * in.hidden() : 0) {}

  Team& team() { return team_; }

  void run() {
    const std::vector<Range>& chunks = schedule_.chunks;
    for (auto chunk = chunks.rbegin(); chunk != chunks.rend(); ++chunk) {
      for (Index round = chunk->last - 1; round >= chunk->first; --round) {
        run_round(round, schedule_.rows_in(*chunk, round));
      }
      sum_weight_gradients(schedule_.slots(*chunk), /*accumulate=*/chunk != chunks.rbegin());
      if (d_in_.x) write_x_gradient(schedule_.slots(*chunk));
    }
    if (chunks.empty()) zero_weight_gradients();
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

  void sum_weight_gradients(Range slots, bool accumulate) {
    const auto sum_over_slots = [&](Matrix sum, ConstMatrix left, ConstMatrix right) {
      multiply(team_, sum, transposed(left.top(slots.size())), right.top(slots.size()),
               accumulate ? sum : Matrix{});
    };
    const float one = 1;
    const ConstMatrix ones = {.data = &one, .rows = slots.size(), .cols = 1, .stride = 0};
    const Weights<Matrix>& d = d_in_.weights;
    sum_over_slots(d.kernel, gather_x(team_, in_, schedule_, slots, x_), d_gates_);
    sum_over_slots(d.recurrent_kernel, h_before_, d_gates_);
    sum_over_slots(d.bias, ones, d_gates_);
    if (d.peephole) sum_over_slots({d.peephole.data, 1, d_peephole_.cols}, ones, d_peephole_);
  }

  void zero_weight_gradients() {
    for (auto field : kWeightFields) {
      const Matrix gradient = d_in_.weights.*field;
      for (Index row = 0; row < gradient.rows; ++row) zero_row(gradient, row);
    }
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
};

// Each group after the first sums its weight gradients into one of these.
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

}  // namespace

void backward(const ThreadPool& pool, const Inputs& in, ConstMatrix saved,
              const Outputs<ConstMatrix>& d_out, const Gradients& d_in) {
  const Plan plan = make_plan(in, pool.size);
  const WeightFactors transposes(pool, in, plan, transposed(in.weights.kernel),
                                 transposed(in.weights.recurrent_kernel));
  Team leaders(pool, plan.groups.size());
  std::deque<Backward> groups;
  std::deque<PartialSums> partials;
  for (const Schedule& schedule : plan.groups) {
    Gradients d_group = d_in;
    if (!groups.empty()) d_group.weights = partials.emplace_back(d_in.weights).weights;
    groups.emplace_back(pool, plan, in, transposes, schedule, saved, d_out, d_group);
  }
  run_groups(leaders, groups);

  for (auto field : kWeightFields) {
    const Matrix total = d_in.weights.*field;
    leaders.for_each(total.rows, [&](Index row) {
      for (const PartialSums& partial : partials) {
        add_row(total[row], 1, (partial.weights.*field)[row], total.cols);
      }
    });
  }
}

}  // namespace jaxops::lstm
