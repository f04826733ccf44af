// The LSTM's two entry points. They read their arrays in the order in which lstm.py passes them.
#include "handler.h"
#include "lstm/lstm.h"

namespace jaxops {

using namespace lstm;

static Inputs read_inputs(Call& call) {
  const Options options = {.gate_fn = Activation(call.int32_attribute("gate_fn")),
                           .activation_fn = Activation(call.int32_attribute("activation_fn")),
                           .cell_clip = call.float_attribute("cell_clip"),
                           .dropped_bits = call.int32_attribute("dropped_bits"),
                           .reverse = call.bool_attribute("reverse"),
                           .time_major = call.bool_attribute("time_major"),
                           .max_groups = call.int64_attribute("max_groups"),
                           .max_team = call.int64_attribute("max_team"),
                           .chunk_steps = call.int64_attribute("chunk_steps")};
  return {.options = options,
          .weights = {call.input(), call.input(), call.input(), call.input()},
          .carry = {call.input(), call.input()},
          .x = call.input(),
          .live = call.input().as<const bool>().data,
          .clear = call.input().as<const bool>().data};
}

void handle_lstm_forward(const ThreadPool& pool, Call& call) {
  const Inputs in = read_inputs(call);
  const Outputs<Matrix> out = {
      .carry = {call.output(), call.output()}, .ys = call.output(), .cs = call.output()};
  forward(pool, in, out, /*saved=*/call.output());
}

void handle_lstm_backward(const ThreadPool& pool, Call& call) {
  const Inputs in = read_inputs(call);
  const ConstMatrix saved = call.input();
  const Outputs<ConstMatrix> d_out = {
      .carry = {call.input(), call.input()}, .ys = call.input(), .cs = call.input()};
  const Gradients d_in = {.weights = {call.output(), call.output(), call.output(), call.output()},
                          .carry = {call.output(), call.output()},
                          .x = call.output()};
  backward(pool, in, saved, d_out, d_in);
}

}  // namespace jaxops
