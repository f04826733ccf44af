// The LSTM over whole sequences.
//
// An array over batch and time is a matrix with one row for each step of each sequence. A step's
// "position" is the index of its row.
#pragma once

#include <cstdint>

#include "matrix.h"
#include "team.h"

namespace jaxops {
enum class Activation : std::int32_t;  // activations.h depends on the vector width.
}

namespace jaxops::lstm {

enum class FloatType : std::int32_t { kFloat32, kBFloat16, kFloat16 };

// The static options. lstm.py describes them.
struct Options {
  Activation gate_fn, activation_fn;
  float cell_clip;
  FloatType h_type;
  bool reverse, time_major;
  Index max_groups, max_team, chunk_steps;
};

// Shapes are for B sequences of T steps, I features and H hidden units. Gates are i, f, g, o.
template <class M>
struct Weights {
  M kernel;            // [I, 4H]
  M recurrent_kernel;  // [H, 4H]
  M bias;              // [1, 4H]
  M peephole;          // [3, H] or absent
};

template <class M>
struct Carry {
  M c, h;  // [B, H]
};

struct Inputs {
  Options options;
  Weights<ConstMatrix> weights;
  Carry<ConstMatrix> carry;
  ConstMatrix x;      // [T B, I]
  const bool* live;   // [T B] or null: false at padding.
  const bool* clear;  // [T B] or null: true where a step starts from zeros.

  Index batch() const { return carry.c.rows; }
  Index hidden() const { return carry.c.cols; }
  Index steps() const { return x.rows / batch(); }

  // The position of a sequence's n-th step. With `reverse`, steps count from the end.
  Index position(Index sequence, Index n) const {
    const Index t = options.reverse ? steps() - 1 - n : n;
    return options.time_major ? t * batch() + sequence : sequence * steps() + t;
  }
  bool is_live(Index position) const { return !live || live[position]; }
  bool is_cleared(Index position) const { return clear && clear[position]; }
};

// The results of the forward pass, or the gradients with respect to them.
template <class M>
struct Outputs {
  Carry<M> carry;
  M ys, cs;  // [T B, H] or absent
};

struct Gradients {
  Weights<Matrix> weights;
  Carry<Matrix> carry;
  Matrix x;  // Absent if not wanted.
};

// `saved` is [T B, 5H]: the four gates and c. It is absent if no backward pass will follow.
void forward(const ThreadPool& pool, const Inputs& in, const Outputs<Matrix>& out, Matrix saved);

void backward(const ThreadPool& pool, const Inputs& in, ConstMatrix saved,
              const Outputs<ConstMatrix>& d_out, const Gradients& d_in);

}  // namespace jaxops::lstm
