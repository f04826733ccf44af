// The LSTM's two entry points. They read their arrays in the order in which lstm.py passes them.
#include "handler.h"
#include "lstm/lstm.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxops::Activation);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jaxops::lstm::Options, StructMember<jaxops::Activation>("gate_fn"),
    StructMember<jaxops::Activation>("activation_fn"), StructMember<float>("cell_clip"),
    StructMember<int32_t>("dropped_bits"), StructMember<bool>("reverse"),
    StructMember<bool>("time_major"), StructMember<int64_t>("max_groups"),
    StructMember<int64_t>("max_team"), StructMember<int64_t>("chunk_steps"));

namespace jaxops::lstm {
namespace {

Inputs read_inputs(const Options& options, Arrays& arrays) {
  return {.options = options,
          .weights = {arrays.input(), arrays.input(), arrays.input(), arrays.input()},
          .carry = {arrays.input(), arrays.input()},
          .x = arrays.input(),
          .live = arrays.input().as<const bool>().data,
          .clear = arrays.input().as<const bool>().data};
}

void handle_forward(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const Inputs in = read_inputs(options, arrays);
  const Outputs<Matrix> out = {
      .carry = {arrays.output(), arrays.output()}, .ys = arrays.output(), .cs = arrays.output()};
  forward(pool, in, out, /*saved=*/arrays.output());
}

void handle_backward(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const Inputs in = read_inputs(options, arrays);
  const ConstMatrix saved = arrays.input();
  const Outputs<ConstMatrix> d_out = {
      .carry = {arrays.input(), arrays.input()}, .ys = arrays.input(), .cs = arrays.input()};
  const Gradients d_in = {
      .weights = {arrays.output(), arrays.output(), arrays.output(), arrays.output()},
      .carry = {arrays.output(), arrays.output()},
      .x = arrays.output()};
  backward(pool, in, saved, d_out, d_in);
}

}  // namespace

JAXOPS_HANDLER(jaxops_lstm_forward, Options, handle_forward);
JAXOPS_HANDLER(jaxops_lstm_backward, Options, handle_backward);

}  // namespace jaxops::lstm
