// The arithmetic of one step of one sequence, apart from its matrix products.
#pragma once

#include "activations.h"
#include "halves.h"
#include "lstm/lstm.h"

namespace jaxops::lstm {

// The parts of a row of gates. Only a saved row has c.
template <class T>
struct Gates {
  Gates(T* row, Index hidden)
      : i(row), f(i + hidden), g(f + hidden), o(g + hidden), c(o + hidden) {}

  T *i, *f, *g, *o, *c;
};

JAXOPS_INLINE Vector round_to(FloatType type, Vector x) {
  if (type == FloatType::kFloat32) return x;
  if (type == FloatType::kBFloat16) return round_mantissa(x, 16);
  return widen(Float16{}, narrow(Float16{}, x));
}

// h = o * activation(c), rounded as it would be if the caller held it between two calls.
inline void compute_h(const Inputs& in, const float* o, const float* c, float* h) {
  const Options& options = in.options;
  for_each_vector(in.hidden(), [&](Lanes at) {
    at.store(h, round_to(options.h_type, at.load(o) * activate(options.activation_fn, at.load(c))));
  });
}

// Activates a row of gates in place, and updates c and h. Several short loops are faster than one
// long one, because the processor overlaps more of their iterations.
inline void step_forward(const Inputs& in, float* gate_row, float* c, float* h) {
  const Options& options = in.options;
  const Index hidden = in.hidden();
  const ConstMatrix& peephole = in.weights.peephole;
  const Gates gates(gate_row, hidden);
  const auto add_peephole = [&](float* gate, const float* weight) {
    for_each_vector(
        hidden, [&](Lanes at) { at.store(gate, at.load(gate) + at.load(weight) * at.load(c)); });
  };

  if (peephole) {
    add_peephole(gates.i, peephole[0]);
    add_peephole(gates.f, peephole[1]);
  }
  activate_in_place(options.gate_fn, gates.i, 2 * hidden);  // Covers i and f.
  activate_in_place(options.activation_fn, gates.g, hidden);
  for_each_vector(hidden, [&](Lanes at) {
    const Vector sum = at.load(gates.f) * at.load(c) + at.load(gates.i) * at.load(gates.g);
    at.store(c, options.cell_clip > 0 ? clamp(sum, -options.cell_clip, options.cell_clip) : sum);
  });
  if (peephole) add_peephole(gates.o, peephole[2]);
  activate_in_place(options.gate_fn, gates.o, hidden);
  compute_h(in, gates.o, c, h);
}

// The rows that the backward pass of one step reads and writes. d_x is the gradient of x.
struct BackwardRows {
  const float* saved;
  const float* c_before;
  const float* d_h;
  float* d_c;         // In: for this step's c. Out: for the previous c.
  float* d_gates;     // Out: for the gates before their activation.
  float* d_peephole;  // Out, with peepholes: this step's term of the peephole gradient.
};

inline void step_backward(const Inputs& in, const BackwardRows& rows) {
  const Activation gate_fn = in.options.gate_fn, activation_fn = in.options.activation_fn;
  const float clip = in.options.cell_clip;
  const Index hidden = in.hidden();
  const ConstMatrix& peephole = in.weights.peephole;
  const Gates saved(rows.saved, hidden);
  const Gates d_gates(rows.d_gates, hidden);

  for_each_vector(hidden, [&](Lanes at) {
    const Vector c = at.load(saved.c), o = at.load(saved.o), d_h = at.load(rows.d_h);
    const Vector activated_c = activate(activation_fn, c);
    const Vector d_o = activate_backward(gate_fn, d_h * activated_c, o);
    Vector d_c = at.load(rows.d_c) + activate_backward(activation_fn, d_h * o, activated_c);
    if (peephole) {
      d_c += d_o * at.load(peephole[2]);
      at.store(rows.d_peephole + 2 * hidden, d_o * c);
    }
    if (clip > 0) d_c = ((c > -clip) & (c < clip)) ? d_c : Vector{};
    at.store(d_gates.o, d_o);
    at.store(rows.d_c, d_c);
  });
  for_each_vector(hidden, [&](Lanes at) {
    const Vector i = at.load(saved.i), f = at.load(saved.f), g = at.load(saved.g);
    const Vector c_before = at.load(rows.c_before), d_c = at.load(rows.d_c);
    const Vector d_i = activate_backward(gate_fn, d_c * g, i);
    const Vector d_f = activate_backward(gate_fn, d_c * c_before, f);
    Vector d_c_before = d_c * f;
    if (peephole) {
      d_c_before += d_i * at.load(peephole[0]) + d_f * at.load(peephole[1]);
      at.store(rows.d_peephole, d_i * c_before);
      at.store(rows.d_peephole + hidden, d_f * c_before);
    }
    at.store(d_gates.i, d_i);
    at.store(d_gates.f, d_f);
    at.store(d_gates.g, activate_backward(activation_fn, d_c * i, g));
    at.store(rows.d_c, d_c_before);
  });
}

}  // namespace jaxops::lstm
