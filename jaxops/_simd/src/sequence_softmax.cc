// The softmax of each sequence of a flat array, and its gradient.
#include <limits>

#include "activations.h"
#include "handler.h"
#include "offsets.h"

namespace jaxops::sequence_softmax {
struct Options {
  bool backward;
};
}  // namespace jaxops::sequence_softmax

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxops::sequence_softmax::Options,
                                      StructMember<bool>("backward"));

namespace jaxops::sequence_softmax {
namespace {

constexpr Index kScoresPerThread = 1 << 14, kTasksPerThread = 4;

// A sequence is whole vectors, and then an end of 1 to kLanes scores. The end stays in a register
// from pass to pass, so a short sequence is read once, written once, and takes no branch.
struct Sequence {
  explicit Sequence(Index size) : whole(round_up(size, kLanes) - kLanes), count(size - whole) {}

  Vector load_end(const float* x) const { return load_first(x + whole, count); }
  void store_end(float* x, Vector end) const { store_first(x + whole, end, count); }

  // `end` plus term(i) for each whole vector. A float alone would stop growing in a long sequence.
  template <class Term>
  float sum(Vector end, const Term& term) const {
    constexpr Index kBlock = 256 * kLanes;
    double total = sum_lanes(end);
    for (Index first = 0; first < whole; first += kBlock) {
      Vector block = {};
      for (Index i = first; i < std::min(first + kBlock, whole); i += kLanes) block += term(i);
      total += sum_lanes(block);
    }
    return total;
  }

  Index whole;
  int count;
};

// The maximum may miss a NaN, but the sum does not.
[[gnu::flatten]] void forward(Sequence s, const float* x, float* y) {
  const Vector lowest = broadcast(-std::numeric_limits<float>::infinity());
  Vector end = lane_numbers() < s.count ? s.load_end(x) : lowest, highest = end;
  for (Index i = 0; i < s.whole; i += kLanes) highest = larger(highest, load(x + i));
  const float shift = largest_lane(highest);

  end = exp_of_negative(end - shift);
  const float total = s.sum(end, [=](Index i) {
    const Vector weights = exp_of_negative(load(x + i) - shift);
    store(y + i, weights);
    return weights;
  });
  const float scale = 1 / total;
  for (Index i = 0; i < s.whole; i += kLanes) store(y + i, load(y + i) * scale);
  s.store_end(y, end * scale);
}

[[gnu::flatten]] void backward(Sequence s, const float* y, const float* dy, float* dx) {
  const Vector y_end = s.load_end(y), dy_end = s.load_end(dy);
  const float mean = s.sum(y_end * dy_end, [=](Index i) { return load(y + i) * load(dy + i); });
  for (Index i = 0; i < s.whole; i += kLanes) store(dx + i, load(y + i) * (load(dy + i) - mean));
  s.store_end(dx, y_end * (dy_end - mean));
}

// Takes the offsets, then x, or else y and its gradient.
void handle(const ThreadPool& pool, const Options& options, Arrays& arrays) {
  const View<const std::int32_t> given = arrays.input();
  const ConstMatrix in = arrays.input(), dy = arrays.input();
  const Matrix out = arrays.output();
  const Offsets checked(given, in.cols);
  const std::int32_t *offsets = checked.data(), *last = offsets + given.cols - 1;
  std::fill(out.data, out.data + *offsets, 0.0f);
  std::fill(out.data + *last, out.data + out.cols, 0.0f);

  Team team(pool, std::clamp<Index>(in.cols / kScoresPerThread, 1, pool.size));
  const Index tasks = team.size() * kTasksPerThread;
  team.run(tasks, [&](Index task) {
    // A task takes the sequences that start in its share of the scores.
    const Range share = even_part(Range{*offsets, *last}, tasks, task);
    for (auto* at = std::lower_bound(offsets, last, share.first); *at < share.last; ++at) {
      if (at[1] == at[0]) continue;
      const Sequence sequence(at[1] - at[0]);
      if (options.backward) {
        backward(sequence, in.data + *at, dy.data + *at, out.data + *at);
      } else {
        forward(sequence, in.data + *at, out.data + *at);
      }
    }
  });
}

}  // namespace

JAXOPS_HANDLER(jaxops_sequence_softmax, Options, handle);

}  // namespace jaxops::sequence_softmax
