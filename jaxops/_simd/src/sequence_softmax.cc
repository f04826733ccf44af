// The softmax of each sequence of a flat array, and its gradient.
#include <algorithm>
#include <limits>

#include "activations.h"
#include "handler.h"
#include "offsets.h"

namespace jaxops::sequence_softmax {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr Index kScoresPerThread = 1 << 14, kTasksPerThread = 4;

// A sequence is whole vectors, and then an end of up to kLanes scores. The end stays in a register
// from pass to pass, so a short sequence is read once, written once, and takes no branch.
struct Sequence {
  // Masked loads and stores are slow. With `room` for it, the end runs on into later sequences.
  Sequence(Index size, Index room)
      : whole(std::max<Index>(round_up(size, kLanes) - kLanes, 0)),
        count(size - whole),
        has_room(room - whole >= kLanes) {}

  Vector load_end(const float* x, float fill) const {
    const Vector end = has_room ? load(x + whole) : load_first(x + whole, count);
    return lane_numbers() < count ? end : broadcast(fill);
  }
  void store_end(float* x, Vector end) const {
    has_room ? store(x + whole, end) : store_first(x + whole, end, count);
  }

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
  bool has_room;
};

// The maximum may miss a NaN, but the sum does not.
[[gnu::flatten]] void forward(Sequence s, const float* x, float* y) {
  Vector end = s.load_end(x, kLowest), highest = end;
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
  const Vector y_end = s.load_end(y, 0), dy_end = s.load_end(dy, 0);
  const float mean = s.sum(y_end * dy_end, [=](Index i) { return load(y + i) * load(dy + i); });
  for (Index i = 0; i < s.whole; i += kLanes) store(dx + i, load(y + i) * (load(dy + i) - mean));
  s.store_end(dx, y_end * (dy_end - mean));
}

// kLanes very short sequences, one to a lane. Alone, each would leave most of its lanes idle. They
// read and write up to kLongest scores past their ends.
struct Bundle {
  static constexpr int kLongest = 8;
  using Columns = Vector[kLongest];

  explicit Bundle(const std::int32_t* first) : offsets(first) {
    for (int lane = 0; lane < kLanes; ++lane) {
      sizes[lane] = offsets[lane + 1] - offsets[lane];
      longest = std::max<int>(longest, sizes[lane]);
    }
  }

  Vector load(const float* x, int i, float fill) const {
    const auto score = [&](int lane) { return x[offsets[lane] + i]; };
    return i < sizes ? make_vector<Vector>(score) : broadcast(fill);
  }

  // Backwards, so that a sequence overwrites what the one before it wrote past its end.
  void store(float* x, const Columns& columns) const {
    for (int i = longest - 1; i >= 0; --i) {
      for (int lane = 0; lane < kLanes; ++lane) x[offsets[lane] + i] = columns[i][lane];
    }
  }

  const std::int32_t* offsets;
  decltype(lane_numbers()) sizes = {};
  int longest = 0;
};

void forward(const Bundle& b, const float* x, float* y) {
  Bundle::Columns columns;
  Vector shift = broadcast(kLowest), total = {};
  for (int i = 0; i < b.longest; ++i) shift = larger(shift, columns[i] = b.load(x, i, kLowest));
  for (int i = 0; i < b.longest; ++i) total += columns[i] = exp_of_negative(columns[i] - shift);
  for (int i = 0; i < b.longest; ++i) columns[i] /= total;
  b.store(y, columns);
}

void backward(const Bundle& b, const float* y, const float* dy, float* dx) {
  Bundle::Columns weights, columns;
  Vector mean = {};
  for (int i = 0; i < b.longest; ++i) {
    weights[i] = b.load(y, i, 0);
    columns[i] = b.load(dy, i, 0);
    mean += weights[i] * columns[i];
  }
  for (int i = 0; i < b.longest; ++i) columns[i] = weights[i] * (columns[i] - mean);
  b.store(dx, columns);
}

// Calls pass(sequences, start) for the sequences from offset `at` up to offset `stop`, in order.
template <class Pass>
void for_each_sequence(const std::int32_t* at, const std::int32_t* stop, const Pass& pass) {
  while (at < stop) {
    const std::int32_t* next = at + std::min<Index>(kLanes, stop - at);
    if (next - at == kLanes && *stop - *next >= Bundle::kLongest) {
      if (const Bundle bundle(at); bundle.longest <= Bundle::kLongest) {
        pass(bundle, 0);
        at = next;
      }
    }
    for (; at < next; ++at) pass(Sequence(at[1] - at[0], *stop - at[0]), *at);
  }
}

}  // namespace
}  // namespace jaxops::sequence_softmax

// Takes the offsets, then x, or else y and its gradient.
void jaxops::handle_sequence_softmax(const ThreadPool& pool, Call& call) {
  using namespace sequence_softmax;
  const bool is_backward = call.bool_attribute("backward");
  const View<const std::int32_t> given = call.input();
  const ConstMatrix in = call.input(), dy = call.input();
  const Matrix out = call.output();
  const Offsets checked(given, in.cols);
  const std::int32_t *offsets = checked.data(), *last = offsets + given.cols - 1;
  std::fill(out.data, out.data + *offsets, 0.0f);
  std::fill(out.data + *last, out.data + out.cols, 0.0f);

  Team team(pool, pool.threads_for(in.cols, kScoresPerThread));
  const Index tasks = team.size() * kTasksPerThread;
  team.run(tasks, [&](Index task) {
    // A task takes the sequences that start in its share of the scores.
    const Range share = even_part(Range{*offsets, *last}, tasks, task);
    const auto first_from = [&](Index start) { return std::lower_bound(offsets, last, start); };
    for_each_sequence(first_from(share.first), first_from(share.last),
                      [&](const auto& s, Index at) {
                        if (is_backward)
                          return backward(s, in.data + at, dy.data + at, out.data + at);
                        forward(s, in.data + at, out.data + at);
                      });
  });
}
