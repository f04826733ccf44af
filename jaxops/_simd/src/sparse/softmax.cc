// The softmax of a sparse matrix's entries along either axis, and its gradient.
// jaxops/_ops/sparse/softmax.py defines it. Spare entries are never read.
#include <algorithm>
#include <span>
#include <vector>

#include "functions.h"
#include "handler.h"
#include "mapped.h"
#include "offsets.h"
#include "sequence_softmax.h"

namespace jaxops::sparse {
namespace {

using Integers = std::span<const std::int32_t>;

// The entries that are not spare. `in` holds the scores, or with `dy` their softmax.
struct Entries {
  const std::int32_t* indices;
  Index count;
  const float *in, *dy;
  float* out;

  // `to` is `from`, with `fill` for padding.
  void mask(const float* from, float fill, float* to) const {
    for (Index e = 0; e < count; ++e) {
      const float value = from[e];  // Read regardless, so that the loop is vectorised.
      to[e] = indices[e] < 0 ? fill : value;
    }
  }

  // Calls body(entry, index) for all but padding.
  template <class Body>
  void for_each_real(const Body& body) const {
    for (Index e = 0; e < count; ++e) {
      if (indices[e] >= 0) body(e, indices[e]);
    }
  }
};

// Each outer row is a sequence, in which padding gets no weight.
void by_offsets(const ThreadPool& pool, Entries e, Integers offsets, bool has_padding) {
  if (!has_padding) return sequence_softmax::run(pool, offsets, e.in, e.dy, e.out);
  const Floats masked = allocate_floats(e.count);
  if (e.dy) {
    e.mask(e.dy, 0, masked.get());
    sequence_softmax::run(pool, offsets, e.in, masked.get(), e.out);
  } else {
    e.mask(e.in, -kInfinity, masked.get());
    sequence_softmax::run(pool, offsets, masked.get(), nullptr, e.out);
  }
  e.mask(e.out, 0, e.out);
}

// The entries that share an index lie anywhere. Their totals are doubles, so as not to drift.
void forward_by_indices(Entries e, Index inner_size) {
  std::vector<float> shifts(inner_size, -kInfinity);
  std::vector<double> totals(inner_size);
  e.for_each_real([&](Index at, Index i) { shifts[i] = std::max(shifts[i], e.in[at]); });
  std::fill_n(e.out, e.count, -kInfinity);
  e.for_each_real([&](Index at, Index i) { e.out[at] = e.in[at] - shifts[i]; });
  for_each_vector(e.count, [=](Lanes at) { at.store(e.out, exp_of_negative(at.load(e.out))); });
  e.for_each_real([&](Index at, Index i) { totals[i] += e.out[at]; });
  e.for_each_real([&](Index at, Index i) { e.out[at] /= static_cast<float>(totals[i]); });
}

void backward_by_indices(Entries e, Index inner_size) {
  std::vector<double> means(inner_size);
  e.for_each_real([&](Index at, Index i) { means[i] += e.in[at] * e.dy[at]; });
  std::fill_n(e.out, e.count, 0.0f);
  e.for_each_real([&](Index at, Index i) { e.out[at] = e.in[at] * (e.dy[at] - means[i]); });
}

struct Softmax {
  Index inner_size;
  bool groups_by_indices;

  void operator()(const ThreadPool& pool, const std::array<Array, 4>& inputs, Matrix out) const {
    const View<const std::int32_t> indices = inputs[0], offsets = inputs[1];
    const ConstMatrix in = inputs[2], dy = inputs[3];
    require(indices.rows == 1, "indices");
    require(offsets.rows == 1, "offsets");
    require(has_shape(in, 1, indices.cols), "the scores");
    require(!dy || has_shape(dy, 1, indices.cols), "dy");
    require(has_shape(out, 1, indices.cols), "the result");

    const bool is_broken = Offsets(offsets, indices.cols).were_repaired() || offsets.data[0] != 0;
    const Index count = is_broken ? 0 : offsets.data[offsets.cols - 1];
    std::int32_t lowest = 0, highest = -1;
    for (const std::int32_t index : Integers(indices.data, count)) {
      lowest = std::min(lowest, index), highest = std::max(highest, index);
    }
    const bool is_lost = is_broken || highest >= inner_size;
    std::fill(out.data + (is_lost ? 0 : count), out.data + out.cols, is_lost ? kNaN : 0.0f);
    if (is_lost) return;

    const Entries entries = {indices.data, count, in.data, dy.data, out.data};
    if (!groups_by_indices) {
      return by_offsets(pool, entries, Integers(offsets.data, offsets.cols), lowest < 0);
    }
    (dy ? backward_by_indices : forward_by_indices)(entries, highest + 1);
  }
};

}  // namespace
}  // namespace jaxops::sparse

// The inputs are indices, offsets, and (x, absent) in the forward pass or (y, dy) in the backward.
void jaxops::handle_sparse_softmax(const ThreadPool& pool, Call& call) {
  for_each_example<4>(
      pool, call,
      sparse::Softmax{call.int64_attribute("inner_size"), call.bool_attribute("by_indices")});
}
