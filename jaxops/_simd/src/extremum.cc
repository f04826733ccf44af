// The maximum or the minimum along the middle axis of [outer, length, inner]. NaN propagates.
#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

#include "halves.h"
#include "handler.h"

namespace jaxops::extremum {
namespace {

struct Options {
  std::int64_t length, inner;
  std::int32_t mantissa_bits;
  bool largest;
};

constexpr Index kElementsPerThread = 1 << 17, kTasksPerThread = 4;
constexpr Index kPrefetchBytes = 2048;  // The hardware prefetcher stops at page boundaries.
constexpr Index kBlockColumns = 2048;   // So that a block's running maxima stay in the L1 cache.

// Reads floats as the signed integers T and maps them to keys, so that every reduction is an
// integer maximum. Reading an element twice is harmless, so a loop's last vector overlaps the one
// before.
template <class T>
struct Reducer {
  static constexpr int kCount = std::min(sizeof(Vector), std::size_t{32}) / sizeof(T);
  typedef T Signed __attribute__((vector_size(kCount * sizeof(T))));
  typedef std::make_unsigned_t<T> Unsigned __attribute__((vector_size(kCount * sizeof(T))));

  const T* end;  // The end of the input array.
  T flip;        // All ones for a minimum.
  T nans;        // How many bit patterns of each sign are NaN.

  // Makes the bits of floats compare like the floats. This function is its own inverse.
  JAXOPS_INLINE static Signed mirror_negatives(Signed x) {
    return x ^ Signed(Unsigned(x >> (8 * sizeof(T) - 1)) >> 1);
  }

  JAXOPS_INLINE static Signed load_bits(const T* from) {
    prefetch(from, kPrefetchBytes / sizeof(T));
    Signed x;
    std::memcpy(&x, from, sizeof(x));
    return x;
  }

  // NaNs sort at both ends. The subtraction wraps the lowest ones round to the top, so NaN wins.
  JAXOPS_INLINE Signed to_keys(Signed x) const {
    return Signed(Unsigned(mirror_negatives(x) ^ flip) - Unsigned(Signed{} + nans));
  }

  JAXOPS_INLINE Signed load_keys(const T* from) const { return to_keys(load_bits(from)); }

  JAXOPS_INLINE Signed from_keys(Signed x) const {
    return mirror_negatives(Signed(Unsigned(x) + Unsigned(Signed{} + nans)) ^ flip);
  }

  // The lanes from `count` on are unspecified.
  JAXOPS_INLINE Signed load_first_keys(const T* from, Index count) const {
    if (end - from >= kCount) [[likely]]
      return load_keys(from);
    T padded[kCount] = {};
    std::copy_n(from, count, padded);
    return load_keys(padded);
  }

  // The result is the signed maximum, the unsigned maximum or the unsigned minimum of the raw bits.
  // Tracking all three takes half the instructions of computing keys.
  JAXOPS_INLINE Signed of_long_row(const T* x, Index size) const {
    Signed most_positive = load_bits(x + size - kCount);
    Unsigned most_negative = Unsigned(most_positive), nearest_zero = most_negative;
#pragma GCC unroll 4
    for (Index i = 0; i + kCount < size; i += kCount) {
      const Unsigned next = Unsigned(load_bits(x + i));
      most_positive = larger(most_positive, Signed(next));
      most_negative = larger(most_negative, next);
      nearest_zero = smaller(next, nearest_zero);
    }
    return larger(to_keys(most_positive),
                  larger(to_keys(Signed(most_negative)), to_keys(Signed(nearest_zero))));
  }

  JAXOPS_INLINE Signed of_short_row(const T* x, Index size) const {
    if (size < kCount) {
      const Signed lowest = Signed{} + std::numeric_limits<T>::min();
      return lane_numbers<Signed>() < static_cast<T>(size) ? load_first_keys(x, size) : lowest;
    }
    return larger(load_keys(x), load_keys(x + size - kCount));
  }

  JAXOPS_INLINE T of_row(const T* x, Index size) const {
    const Signed best = size > 2 * kCount ? of_long_row(x, size) : of_short_row(x, size);
    return from_keys(reduce_lanes(best, larger))[0];
  }

  void of_columns(View<const T> x, T* out) const {
    const Reducer copy = *this;  // A local copy cannot alias the stores below.
    const Index last = ceil_div(x.cols, kCount) - 1;
    Signed best[kBlockColumns / kCount];
    std::fill_n(best, last + 1, Signed{} + std::numeric_limits<T>::min());
    for (Index row = 0; row < x.rows; row += 4) {
      const auto next = [&](Index i) { return x[std::min(row + i, x.rows - 1)]; };
      const T *a = next(0), *b = next(1), *c = next(2), *d = next(3);
      const auto update = [&](Index v, const auto& read) {
        const Index i = v * kCount;
        best[v] = larger(
            best[v], larger(larger(read(a + i), read(b + i)), larger(read(c + i), read(d + i))));
      };
      for (Index v = 0; v < last; ++v)
        update(v, [&](const T* from) { return copy.load_keys(from); });
      update(last,
             [&](const T* from) { return copy.load_first_keys(from, x.cols - last * kCount); });
    }
    for (Index v = 0; v <= last; ++v) best[v] = from_keys(best[v]);
    std::memcpy(out, best, x.cols * sizeof(T));
  }
};

// Reduces `rows` of each matrix in x. A unit is one block of columns of one matrix.
template <class T>
void reduce_units(Reducer<T> reducer, const T* x, Options shape, Range rows, Range units, T* out) {
  if (shape.inner == 1) {
    for (Index unit = units.first; unit < units.last; ++unit) {
      out[unit] = reducer.of_row(x + unit * shape.length + rows.first, rows.size());
    }
    return;
  }
  const Index blocks = ceil_div(shape.inner, kBlockColumns);
  for (Index unit = units.first; unit < units.last; ++unit) {
    const Index outer = unit / blocks, first = unit % blocks * kBlockColumns;
    const View<const T> matrix = {x + outer * shape.length * shape.inner, shape.length,
                                  shape.inner};
    const Range columns = {first, std::min(first + kBlockColumns, shape.inner)};
    reducer.of_columns(matrix.slice(rows).columns(columns), out + outer * shape.inner + first);
  }
}

template <class T>
void reduce(Team& team, const T* x, Index results, Options shape, T* out) {
  const Index units = results / shape.inner * ceil_div(shape.inner, kBlockColumns);
  const Index tasks = team.size() * kTasksPerThread;
  const Reducer<T> reducer = {x + results * shape.length, T(shape.largest ? 0 : -1),
                              T((1 << shape.mantissa_bits) - 1)};
  if (units >= tasks || team.size() == 1 || shape.length <= tasks) {
    return team.run(tasks, [&](Index task) {
      reduce_units(reducer, x, shape, {0, shape.length}, even_part(units, tasks, task), out);
    });
  }
  // There are fewer units than tasks, so each task reduces some rows of every unit.
  std::vector<T> partial(tasks * results);
  team.run(tasks, [&](Index task) {
    const Range rows = even_part(shape.length, tasks, task);
    reduce_units(reducer, x, shape, rows, {0, units}, &partial[task * results]);
  });
  shape.length = tasks;
  shape.inner = results;
  reduce(team, partial.data(), results, shape, out);
}

}  // namespace
}  // namespace jaxops::extremum

void jaxops::handle_extremum(const ThreadPool& pool, Call& call) {
  using namespace extremum;
  const Options options = {call.int64_attribute("length"), call.int64_attribute("inner"),
                           call.int32_attribute("mantissa_bits"), call.bool_attribute("largest")};
  const Array x = call.input(), out = call.output();
  const int bits = x.type == kTypeOf<float> ? 23 : x.type == kTypeOf<Float16> ? 10 : 7;
  require(bits != 7 || x.type == kTypeOf<BFloat16>, "x");
  require(options.mantissa_bits == bits, "mantissa_bits");
  require(options.length > 0 && x.size() % options.length == 0, "length");
  require(out.type == x.type && out.size() == x.size() / options.length, "the result");
  require(options.inner > 0 && out.size() % options.inner == 0, "inner");
  Team team(pool, pool.threads_for(x.size(), kElementsPerThread));
  const auto run = [&]<class T>(T) {
    reduce(team, static_cast<const T*>(x.data), out.size(), options, static_cast<T*>(out.data));
  };
  x.type == kTypeOf<float> ? run(std::int32_t{}) : run(std::int16_t{});
}
