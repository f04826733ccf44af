// A dense product, at the entries only.
#include <limits>

#include "halves.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

template <class T>
JAXOPS_INLINE float dot(const float* x, View<const T> matrix, Index row) {
  const auto product = [&](Lanes at) { return at.load(x) * load(matrix, row, at); };
  Vector even = {}, odd = {};  // Two sums hide the latency of each.
  Index offset = 0;
  for (; offset + 2 * kLanes <= matrix.cols; offset += 2 * kLanes) {
    even += product({offset, kLanes});
    odd += product({offset + kLanes, kLanes});
  }
  if (offset + kLanes <= matrix.cols) {
    even += product({offset, kLanes});
    offset += kLanes;
  }
  if (offset < matrix.cols) odd += product({offset, static_cast<int>(matrix.cols - offset)});
  return sum_lanes(even + odd);
}

template <class T>
[[gnu::flatten]] void sample_part(Structure structure, Range part, ConstMatrix outer,
                                  View<const T> inner, float* values) {
  Index entry = part.first;
  for (Index row = structure.row_of(entry); entry < part.last; ++row) {
    for (const Index last = std::min(structure.start(row + 1), part.last); entry < last; ++entry) {
      prefetch_row(inner.data, structure.upcoming_index(entry) * inner.stride, inner.cols);
      const Index index = structure.indices[entry];
      if (0 <= index && index < inner.rows) {
        values[entry] = dot(outer[row], inner, index);
      } else {
        values[entry] = index < 0 ? 0.0f : std::numeric_limits<float>::quiet_NaN();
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
    team.run(tasks, [&](Index task) {
      sample_part<T>(structure, even_part(entries, tasks, task), outer, inner, values);
    });
  });
}

}  // namespace jaxops::sparse
