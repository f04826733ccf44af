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

// Both passes take the flags, and then the forward pass's arrays.
auto bind_inputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attrs<Options>()
      .Arg<Flags>()
      .Arg<Flags>()
      .RemainingArgs()
      .RemainingRets();
}

Inputs read_inputs(Options options, Flags live, Flags clear, Arrays& arrays) {
  return {.options = options,
          .weights = {arrays.input(), arrays.input(), arrays.input(), arrays.input()},
          .carry = {arrays.input(), arrays.input()},
          .x = arrays.input(),
          .live = as_flags(live),
          .clear = as_flags(clear)};
}

ffi::Error handle_forward(ffi::ThreadPool xla_pool, Options options, Flags live, Flags clear,
                          ffi::RemainingArgs args, ffi::RemainingRets results) {
  return run_kernel(xla_pool, [&](const ThreadPool& pool) {
    Arrays arrays(args, results);
    const Inputs in = read_inputs(options, live, clear, arrays);
    const Outputs<Matrix> out = {
        .carry = {arrays.output(), arrays.output()}, .ys = arrays.output(), .cs = arrays.output()};
    forward(pool, in, out, /*saved=*/arrays.output());
  });
}

ffi::Error handle_backward(ffi::ThreadPool xla_pool, Options options, Flags live, Flags clear,
                           ffi::RemainingArgs args, ffi::RemainingRets results) {
  return run_kernel(xla_pool, [&](const ThreadPool& pool) {
    Arrays arrays(args, results);
    const Inputs in = read_inputs(options, live, clear, arrays);
    const ConstMatrix saved = arrays.input();
    const Outputs<ConstMatrix> d_out = {
        .carry = {arrays.input(), arrays.input()}, .ys = arrays.input(), .cs = arrays.input()};
    const Gradients d_in = {
        .weights = {arrays.output(), arrays.output(), arrays.output(), arrays.output()},
        .carry = {arrays.output(), arrays.output()},
        .x = arrays.output()};
    backward(pool, in, saved, d_out, d_in);
  });
}

}  // namespace

JAXOPS_HANDLER(jaxops_lstm_forward, handle_forward, bind_inputs());
JAXOPS_HANDLER(jaxops_lstm_backward, handle_backward, bind_inputs());

}  // namespace jaxops::lstm
