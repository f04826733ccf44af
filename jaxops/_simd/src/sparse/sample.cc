// A sampled dense-dense product: computes only the elements in the sparsity pattern.
#include "halves.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

// The dot product of two rows. It overreads `y` up to a whole vector. `x_tail` is the last vector
// of x, padded with zeros, and `tail_mask` selects the lanes that are not padding.
template <class T>
JAXOPS_INLINE float dot(const float* x, const T* y, Index size, Vector x_tail, Bits tail_mask) {
  const Index last = round_up(size, kLanes) - kLanes;
  Vector even = x_tail * Vector(Bits(load(y + last)) & tail_mask), odd = {};  // Hides FMA latency.
  Index i = 0;
  for (; i + kLanes < last; i += 2 * kLanes) {
    odd += load(x + i) * load(y + i);
    even += load(x + i + kLanes) * load(y + i + kLanes);
  }
  if (i < last) odd += load(x + i) * load(y + i);
  return sum_lanes(even + odd);
}

constexpr Index kLongestDot = 2 * kLanes * kLongestSum;

// For a row that cannot be overread, or is too long for `dot`.
template <class T>
[[gnu::noinline]] float careful_dot(const float* x, const T* y, Index size) {
  double total = 0;
  for (; size >= kLongestDot; size -= kLongestDot, x += kLongestDot, y += kLongestDot) {
    total += dot(x, y, kLongestDot, load(x + kLongestDot - kLanes), ~Bits{});
  }
  Vector sum = {};
  for_each_vector(size, [&](Lanes at) { sum += at.load(x) * load_first(y + at.offset, at.count); });
  return total + sum_lanes(sum);
}

// Takes its arguments by value, so that the compiler keeps them in registers.
template <bool kOneColumn, class T>
void sample_part(Structure structure, Range part, ConstMatrix outer, View<const T> inner,
                 float* values) {
  const Index last_vector = round_up(inner.cols, kLanes) - kLanes;
  const Lanes tail = {last_vector, static_cast<int>(inner.cols - last_vector)};
  const Bits tail_mask = Bits(lane_numbers() < tail.count);
  const std::size_t easy_rows = inner.cols <= kLongestDot ? count_overreadable_rows(inner) : 0;

  Index entry = part.first;
  for (Index row = structure.row_of(entry); entry < part.last; ++row) {
    const float* x = outer[row];
    const Vector x_tail = kOneColumn ? broadcast(*x) : tail.load(x);
    for (const Index last = std::min(structure.start(row + 1), part.last); entry < last; ++entry) {
      if (!kOneColumn)
        prefetch_row(inner.data, structure.upcoming_index(entry) * inner.stride, inner.cols);
      const Index index = structure.indices[entry];
      if (static_cast<std::size_t>(index) < easy_rows) [[likely]] {
        values[entry] = kOneColumn ? x_tail[0] * to_float(inner.data[index])
                                   : dot(x, inner[index], inner.cols, x_tail, tail_mask);
      } else {
        values[entry] = index < 0             ? 0.0f
                        : index >= inner.rows ? kNaN
                                              : careful_dot(x, inner[index], inner.cols);
      }
    }
  }
}

}  // namespace

void sample(const ThreadPool& pool, const Structure& structure, ConstMatrix outer, Array inner,
            float* values) {
  const Range entries = structure.entries();
  std::fill(values, values + entries.first, 0.0f);
  std::fill(values + entries.last, values + structure.capacity, 0.0f);
  Team team(pool, count_threads(pool, entries.size(), inner.cols));
  const Index tasks = team.size() * kTasksPerThread;
  with_float_type(inner.type, [&]<class T>(T) {
    const auto run = inner.cols == 1 ? sample_part<true, T> : sample_part<false, T>;
    team.run(tasks, [&](Index task) {
      run(structure, even_part(entries, tasks, task), outer, inner, values);
    });
  });
}

}  // namespace jaxops::sparse
