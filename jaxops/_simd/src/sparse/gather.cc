// The weighted sum of the rows that each row's entries point to.
#include <limits>

#include "halves.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

constexpr int kTileVectors = 8;  // Of sums that stay in registers.

template <class T>
struct Gather {
  const Structure& structure;
  const float* values;
  View<const T> inner;

  // Sums as many of the columns from `first` on as fit in a tile of this size.
  template <int kVectors>
  void sum_tile(Range entries, Index first, float* out) const {
    if constexpr (kVectors > 1) {
      const bool too_wide = inner.cols - first <= (kVectors - 1) * kLanes;
      if (too_wide) return sum_tile<kVectors - 1>(entries, first, out);
    }
    const Index last = std::min(first + kVectors * kLanes, inner.cols);
    const auto lanes = [=](int v) {
      const Index offset = first + v * kLanes;
      return Lanes{offset, v < kVectors - 1 ? kLanes : static_cast<int>(last - offset)};
    };
    Vector sums[kVectors] = {};
    for (Index entry = entries.first; entry < entries.last; ++entry) {
      prefetch_row(inner, structure.upcoming_index(entry), {first, first + kVectors * kLanes});
      const Index index = structure.index(entry);
      if (index < 0) continue;
      if (index >= inner.rows) {
        std::fill(out + first, out + last, std::numeric_limits<float>::quiet_NaN());
        return;
      }
      const Vector value = broadcast(values[entry]);
#pragma GCC unroll kTileVectors
      for (int v = 0; v < kVectors; ++v) sums[v] += value * load(inner, index, lanes(v));
    }
#pragma GCC unroll kTileVectors
    for (int v = 0; v < kVectors; ++v) lanes(v).store(out, sums[v]);
  }

  void sum(Range entries, float* out) const {
    for (Index first = 0; first < inner.cols; first += kTileVectors * kLanes) {
      sum_tile<kTileVectors>(entries, first, out);
    }
  }

  // The same, for a row so long that the whole team should work on it.
  void sum_in_pieces(Team& team, Range entries, float* out) const {
    const Scratch sums(team.size(), inner.cols);
    team.run(sums.rows,
             [&](Index piece) { sum(even_part(entries, sums.rows, piece), sums[piece]); });
    for_each_vector(inner.cols, [&](Lanes at) {
      Vector total = {};
      for (Index piece = 0; piece < sums.rows; ++piece) total += at.load(sums[piece]);
      at.store(out, total);
    });
  }

  void run(const ThreadPool& pool, Matrix outer) const {
    // A task takes the rows that start in its share of the work, which counts rows and entries.
    const auto work_before = [&](Index row) {
      return structure.start(row) - structure.start(0) + row;
    };
    const Index work = work_before(structure.rows);
    Team team(pool, count_threads(pool, work, inner.cols));
    const Index tasks = team.size() == 1 ? 1 : team.size() * kTasksPerThread;
    const Index share = ceil_div(work, tasks);
    const auto first_row = [&](Index task) {
      return first_where(structure.rows,
                         [&](Index row) { return work_before(row) >= task * share; });
    };
    const auto rows_of = [&](Index task) { return Range{first_row(task), first_row(task + 1)}; };
    const auto is_long = [&](Index row) { return structure.entries(row).size() > share; };

    team.run(tasks, [&](Index task) {
      const Range rows = rows_of(task);
      for (Index row = rows.first; row < rows.last; ++row) {
        if (!is_long(row)) sum(structure.entries(row), outer[row]);
      }
    });
    for (Index task = 0; task < tasks; ++task) {
      const Range rows = rows_of(task);
      const Index row = rows.last - 1;  // A row longer than a share can only be its task's last.
      if (rows.size() && is_long(row)) sum_in_pieces(team, structure.entries(row), outer[row]);
    }
  }
};

}  // namespace

void gather(const ThreadPool& pool, const Structure& structure, const float* values, Array inner,
            Matrix outer) {
  with_float_type(inner.type,
                  [&]<class T>(T) { Gather<T>{structure, values, inner}.run(pool, outer); });
}

}  // namespace jaxops::sparse
