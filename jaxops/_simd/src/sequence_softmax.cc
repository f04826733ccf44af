#include "sequence_softmax.h"

#include <algorithm>

#include "functions.h"
#include "handler.h"
#include "offsets.h"

namespace jaxops::sequence_softmax {
namespace {

constexpr Index kScoresPerThread = 1 << 14, kTasksPerThread = 4;

// A sequence is a body of whole vectors and a tail of up to kLanes scores. The tail stays in a
// register between passes, so a short sequence is read once, written once, and takes no branch.
struct Sequence {
  // Masked loads and stores are slow, so the tail overruns into later sequences if the scores
  // `available` from the sequence's start allow it.
  Sequence(Index size, Index available)
      : body(std::max<Index>(round_up(size, kLanes) - kLanes, 0)),
        count(size - body),
        can_overrun(available - body >= kLanes) {}

  Vector load_tail(const float* x, float fill) const {
    const Vector tail = can_overrun ? load(x + body) : load_first(x + body, count);
    return lane_numbers() < count ? tail : broadcast(fill);
  }
  void store_tail(float* x, Vector tail) const {
    can_overrun ? store(x + body, tail) : store_first(x + body, tail, count);
  }

  // Sums `tail` and term(i) for each vector of the body. The total is a double because a float
  // would stop growing in a long sequence.
  template <class Term>
  float sum(Vector tail, const Term& term) const {
    constexpr Index kBlock = 256 * kLanes;
    double total = sum_lanes(tail);
    for (Index first = 0; first < body; first += kBlock) {
      Vector block = {};
      for (Index i = first; i < std::min(first + kBlock, body); i += kLanes) block += term(i);
      total += sum_lanes(block);
    }
    return total;
  }

  Index body;
  int count;
  bool can_overrun;
};

// The maximum may drop a NaN, but the sum propagates it.
[[gnu::flatten]] void forward(Sequence s, const float* x, float* y) {
  Vector tail = s.load_tail(x, -kInfinity), highest = tail;
  for (Index i = 0; i < s.body; i += kLanes) highest = larger(highest, load(x + i));
  const float shift = largest_lane(highest);

  tail = exp_of_negative(tail - shift);
  const float total = s.sum(tail, [=](Index i) {
    const Vector weights = exp_of_negative(load(x + i) - shift);
    store(y + i, weights);
    return weights;
  });
  const float scale = 1 / total;
  for (Index i = 0; i < s.body; i += kLanes) store(y + i, load(y + i) * scale);
  s.store_tail(y, tail * scale);
}

[[gnu::flatten]] void backward(Sequence s, const float* y, const float* dy, float* dx) {
  const Vector y_tail = s.load_tail(y, 0), dy_tail = s.load_tail(dy, 0);
  const float mean = s.sum(y_tail * dy_tail, [=](Index i) { return load(y + i) * load(dy + i); });
  for (Index i = 0; i < s.body; i += kLanes) store(dx + i, load(y + i) * (load(dy + i) - mean));
  s.store_tail(dx, y_tail * (dy_tail - mean));
}

// kLanes very short sequences, one per lane, since one alone would leave most lanes idle. Loads and
// stores overrun each sequence by up to kLongest scores.
struct ShortSequences {
  static constexpr int kLongest = 8;
  using Columns = Vector[kLongest];

  explicit ShortSequences(const std::int32_t* first) : offsets(first) {
    for (int lane = 0; lane < kLanes; ++lane) {
      sizes[lane] = offsets[lane + 1] - offsets[lane];
      longest = std::max<int>(longest, sizes[lane]);
    }
  }

  Vector load(const float* x, int i, float fill) const {
    const auto score = [&](int lane) { return x[offsets[lane] + i]; };
    return i < sizes ? make_vector<Vector>(score) : broadcast(fill);
  }

  // Stores in reverse, so that each sequence overwrites the overrun of the previous sequences.
  void store(float* x, const Columns& columns) const {
    for (int i = longest - 1; i >= 0; --i) {
      for (int lane = 0; lane < kLanes; ++lane) x[offsets[lane] + i] = columns[i][lane];
    }
  }

  const std::int32_t* offsets;
  decltype(lane_numbers()) sizes = {};
  int longest = 0;
};

void forward(const ShortSequences& b, const float* x, float* y) {
  ShortSequences::Columns columns;
  Vector shift = broadcast(-kInfinity), total = {};
  for (int i = 0; i < b.longest; ++i) shift = larger(shift, columns[i] = b.load(x, i, -kInfinity));
  for (int i = 0; i < b.longest; ++i) total += columns[i] = exp_of_negative(columns[i] - shift);
  for (int i = 0; i < b.longest; ++i) columns[i] /= total;
  b.store(y, columns);
}

void backward(const ShortSequences& b, const float* y, const float* dy, float* dx) {
  ShortSequences::Columns weights, columns;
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
    if (next - at == kLanes && *stop - *next >= ShortSequences::kLongest) {
      if (const ShortSequences batch(at); batch.longest <= ShortSequences::kLongest) {
        pass(batch, 0);
        at = next;
      }
    }
    for (; at < next; ++at) pass(Sequence(at[1] - at[0], *stop - at[0]), *at);
  }
}

}  // namespace

void run(const ThreadPool& pool, std::span<const std::int32_t> offsets, const float* in,
         const float* dy, float* out) {
  const std::int32_t *first = &offsets.front(), *last = &offsets.back();
  Team team(pool, pool.threads_for(*last - *first, kScoresPerThread));
  const Index tasks = team.size() * kTasksPerThread;
  team.run(tasks, [&](Index task) {
    // A task takes the sequences that start in its part of the scores.
    const Range part = even_part(Range{*first, *last}, tasks, task);
    const auto first_from = [&](Index start) { return std::lower_bound(first, last, start); };
    for_each_sequence(first_from(part.first), first_from(part.last), [&](const auto& s, Index at) {
      if (dy) return backward(s, in + at, dy + at, out + at);
      forward(s, in + at, out + at);
    });
  });
}

}  // namespace jaxops::sequence_softmax

// The inputs are (offsets, x, absent) in the forward pass, and (offsets, y, dy) in the backward.
void jaxops::handle_sequence_softmax(const ThreadPool& pool, Call& call) {
  const bool is_backward = call.bool_attribute("backward");
  const View<const std::int32_t> given = call.input();
  const ConstMatrix in = call.input(), dy = call.input();
  const Matrix out = call.output();
  require(given.rows == 1, "offsets");
  require(in.rows == 1, "the scores");
  require(!is_backward || has_shape(dy, 1, in.cols), "dy");
  require(has_shape(out, 1, in.cols), "the result");
  const Offsets checked(given, in.cols);
  const std::span offsets(checked.data(), given.cols);
  std::fill(out.data, out.data + offsets.front(), 0.0f);
  std::fill(out.data + offsets.back(), out.data + out.cols, 0.0f);
  sequence_softmax::run(pool, offsets, in.data, is_backward ? dy.data : nullptr, out.data);
}
