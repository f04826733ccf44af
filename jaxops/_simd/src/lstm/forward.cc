#include <deque>

#include "lstm/cell.h"
#include "lstm/group.h"

namespace jaxops::lstm {
namespace {

// The forward pass of one group. The constructor allocates all that `run` needs.
class Forward {
 public:
  Forward(const ThreadPool& pool, const Plan& plan, const Inputs& in, const WeightFactors& factors,
          const Schedule& schedule, const Outputs<Matrix>& out, Matrix saved)
      : in_(in),
        factors_(factors),
        schedule_(schedule),
        out_(out),
        saved_(saved),
        team_(pool, plan.team_size, plan.max_joiners),
        carry_(schedule, in.carry),
        x_(schedule.largest_chunk, in.x.cols),
        gates_(schedule.largest_chunk, 4 * in.hidden()) {}

  Team& team() { return team_; }

  void run() {
    for (Range chunk : schedule_.chunks) {
      const Matrix x = gather_x(team_, in_, schedule_, schedule_.slots(chunk), x_);
      ConstMatrix bias = in_.weights.bias;
      bias.stride = 0;
      multiply(team_, gates_.top(x.rows), x, factors_.input, bias);
      for (Index round = chunk.first; round < chunk.last; ++round) {
        run_round(round, gates_.slice(schedule_.rows_in(chunk, round)));
      }
    }
    carry_.write(schedule_, out_.carry);
    for (Matrix output : {out_.ys, out_.cs, saved_}) zero_padding(team_, schedule_, output);
  }

 private:
  // On entry, `gates` holds x @ kernel + bias.
  void run_round(Index round, Matrix gates) {
    carry_.clear(in_, schedule_, round);
    multiply(team_, gates, carry_.h.top(gates.rows), factors_.recurrent, gates);
    team_.for_each(gates.rows, [&](Index rank) { run_step(round, rank, gates[rank]); });
  }

  void run_step(Index round, Index rank, float* gates) {
    if (saved_ && schedule_.continues(round, rank)) {
      prefetch_row(saved_, schedule_.position(round + 1, rank));
    }
    step_forward(in_, gates, carry_.c[rank], carry_.h[rank]);
    const Index position = schedule_.position(round, rank), hidden = in_.hidden();
    copy_row(out_.ys, position, carry_.h, rank);
    if (out_.cs) copy_row(out_.cs, position, carry_.c, rank);
    if (saved_) {
      std::copy_n(gates, 4 * hidden, saved_[position]);
      std::copy_n(carry_.c[rank], hidden, saved_[position] + 4 * hidden);
    }
  }

  const Inputs& in_;
  const WeightFactors& factors_;
  const Schedule& schedule_;
  const Outputs<Matrix>& out_;
  const Matrix saved_;
  Team team_;
  RankedCarry carry_;
  Scratch x_, gates_;  // A row for each slot of a chunk.
};

}  // namespace

void forward(const ThreadPool& pool, const Inputs& in, const Outputs<Matrix>& out, Matrix saved) {
  const Plan plan = make_plan(in, pool.size);
  const WeightFactors factors(pool, in, plan, in.weights.kernel, in.weights.recurrent_kernel);
  Team leaders(pool, plan.groups.size());
  std::deque<Forward> groups;
  for (const Schedule& schedule : plan.groups) {
    groups.emplace_back(pool, plan, in, factors, schedule, out, saved);
  }
  run_groups(leaders, groups);
}

}  // namespace jaxops::lstm
