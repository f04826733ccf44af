// The LSTM's two entry points. They read their arrays in the order in which lstm.py passes them.
#include "handler.h"
#include "lstm/lstm.h"

namespace jaxops {

using namespace lstm;

static void check_options(const Options& options) {
  for (const Activation function : {options.gate_fn, options.activation_fn}) {
    require(static_cast<std::uint32_t>(function) < 4, "an activation");
  }
  require(FloatType::kFloat32 <= options.h_type && options.h_type <= FloatType::kFloat16, "h_type");
  require(options.max_groups > 0 && options.max_team > 0, "the number of threads");
}

template <class M>
static void check_weights(const Inputs& in, const Weights<M>& weights) {
  const Index hidden = in.hidden();
  require(has_shape(weights.kernel, in.x.cols, 4 * hidden), "kernel");
  require(has_shape(weights.recurrent_kernel, hidden, 4 * hidden), "recurrent_kernel");
  require(has_shape(weights.bias, 1, 4 * hidden), "bias");
  require(in.weights.peephole ? has_shape(weights.peephole, 3, hidden) : !weights.peephole,
          "peephole");
}

template <class M>
static void check_carry(const Inputs& in, const Carry<M>& carry) {
  for (const M& state : {carry.c, carry.h}) {
    require(state && has_shape(state, in.batch(), in.hidden()), "the carry");
  }
}

// An array that is absent, or has a row of `cols` for each step.
static void check_steps(const Inputs& in, ConstMatrix array, Index cols, const char* name) {
  require(!array || has_shape(array, in.x.rows, cols), name);
}

static Inputs read_inputs(Call& call) {
  const Options options = {.gate_fn = Activation(call.int32_attribute("gate_fn")),
                           .activation_fn = Activation(call.int32_attribute("activation_fn")),
                           .cell_clip = call.float_attribute("cell_clip"),
                           .h_type = FloatType(call.int32_attribute("h_type")),
                           .reverse = call.bool_attribute("reverse"),
                           .time_major = call.bool_attribute("time_major"),
                           .max_groups = call.int64_attribute("max_groups"),
                           .max_team = call.int64_attribute("max_team"),
                           .chunk_steps = call.int64_attribute("chunk_steps")};
  check_options(options);
  const Weights<ConstMatrix> weights = {call.input(), call.input(), call.input(), call.input()};
  const Carry<ConstMatrix> carry = {call.input(), call.input()};
  const ConstMatrix x = call.input();
  const auto flags = [&](const char* name) {
    const Array array = call.input();
    require(!array.data || array.size() == x.rows, name);
    return array.as<const bool>().data;
  };
  const Inputs in = {options, weights, carry, x, flags("live"), flags("clear")};
  check_carry(in, carry);
  require(x && x.rows % in.batch() == 0, "x");
  check_weights(in, weights);
  return in;
}

void handle_lstm_forward(const ThreadPool& pool, Call& call) {
  const Inputs in = read_inputs(call);
  const Outputs<Matrix> out = {
      .carry = {call.output(), call.output()}, .ys = call.output(), .cs = call.output()};
  const Matrix saved = call.output();
  check_carry(in, out.carry);
  require(has_shape(out.ys, in.x.rows, in.hidden()), "ys");
  check_steps(in, out.cs, in.hidden(), "cs");
  check_steps(in, saved, 5 * in.hidden(), "saved");
  forward(pool, in, out, saved);
}

void handle_lstm_backward(const ThreadPool& pool, Call& call) {
  const Inputs in = read_inputs(call);
  const ConstMatrix saved = call.input();
  const Outputs<ConstMatrix> d_out = {
      .carry = {call.input(), call.input()}, .ys = call.input(), .cs = call.input()};
  const Gradients d_in = {.weights = {call.output(), call.output(), call.output(), call.output()},
                          .carry = {call.output(), call.output()},
                          .x = call.output()};
  require(has_shape(saved, in.x.rows, 5 * in.hidden()), "saved");
  check_carry(in, d_out.carry);
  check_steps(in, d_out.ys, in.hidden(), "ys");
  check_steps(in, d_out.cs, in.hidden(), "cs");
  check_weights(in, d_in.weights);
  check_carry(in, d_in.carry);
  check_steps(in, d_in.x, in.x.cols, "x");
  backward(pool, in, saved, d_out, d_in);
}

}  // namespace jaxops
