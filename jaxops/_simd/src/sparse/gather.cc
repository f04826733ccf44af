// Sparse times dense: each output row is a weighted sum of the rows that its entries index.
#include "halves.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

constexpr int kTileVectors = 8;  // How many vectors of sums stay in registers.
constexpr Index kTileColumns = kTileVectors * kLanes, kBlockRows = 16;

// The loops below take their arguments by value and are not inlined, so that the compiler keeps
// them in registers.

// Computes the `out.cols` columns that start at column `first`.
template <int kVectors, class T>
[[gnu::noinline]] void sum_tile(Structure structure, Values values, View<const T> inner,
                                Index first, Matrix out) {
  if constexpr (kVectors > 1) {
    const bool too_wide = out.cols <= (kVectors - 1) * kLanes;
    if (too_wide) return sum_tile<kVectors - 1>(structure, values, inner, first, out);
  }
  const auto lanes = [=](int v) {
    return Lanes{v * kLanes, v < kVectors - 1 ? kLanes : static_cast<int>(out.cols - v * kLanes)};
  };
  const std::size_t overreadable_rows = count_overreadable_rows(inner);
  const T* const tile = inner.data + first;

  for (Index row = 0; row < structure.rows; ++row) {
    Vector sums[kVectors] = {};
    const Range entries = structure.entries(row);
    for (Index entry = entries.first; entry < entries.last; ++entry) {
      prefetch_row(tile, structure.upcoming_index(entry) * inner.stride, kVectors * kLanes);
      const Index index = structure.indices[entry];
      const Vector value = broadcast(values[entry]);
      if (static_cast<std::size_t>(index) < overreadable_rows) [[likely]] {
        const T* from = tile + index * inner.stride;
#pragma GCC unroll kTileVectors
        for (int v = 0; v < kVectors; ++v) sums[v] += value * load(from + v * kLanes);
      } else if (index >= inner.rows) {
#pragma GCC unroll kTileVectors
        for (int v = 0; v < kVectors; ++v) sums[v] = broadcast(kNaN);
      } else if (index >= 0) {
        const T* from = tile + index * inner.stride;
#pragma GCC unroll kTileVectors
        for (int v = 0; v < kVectors; ++v) {
          sums[v] += value * load_first(from + v * kLanes, lanes(v).count);
        }
      }
    }
#pragma GCC unroll kTileVectors
    for (int v = 0; v < kVectors; ++v) lanes(v).store(out[row], sums[v]);
  }
}

// A matrix-vector product has one column, so it is scalar code.
template <class T>
[[gnu::noinline]] void sum_column(Structure structure, Values values, View<const T> inner,
                                  Matrix out) {
  for (Index row = 0; row < structure.rows; ++row) {
    float sum = 0;
    const Range entries = structure.entries(row);
    for (Index entry = entries.first; entry < entries.last; ++entry) {
      const Index index = structure.indices[entry];
      if (static_cast<std::size_t>(index) < static_cast<std::size_t>(inner.rows)) [[likely]] {
        sum += values[entry] * to_float(inner.data[index]);
      } else if (index >= 0) {
        sum = kNaN;
      }
    }
    *out[row] = sum;
  }
}

// The first row that is too long for a running sum, or `structure.rows` if none is.
Index first_long_row(Structure structure) {
  constexpr Index kAtOnce = 16;
  for (Index first = 0; first < structure.rows; first += kAtOnce) {
    const Index last = std::min(first + kAtOnce, structure.rows);
    if (structure.start(last) - structure.start(first) <= kLongestSum) continue;
    for (Index row = first; row < last; ++row) {
      if (structure.entries(row).size() > kLongestSum) return row;
    }
  }
  return structure.rows;
}

template <class T>
void sum_short_rows(Structure structure, Values values, View<const T> inner, Index first,
                    Matrix out) {
  if (inner.cols == 1) return sum_column(structure, values, inner, out);
  sum_tile<kTileVectors>(structure, values, inner, first, out);
}

// Pairwise summation of one row.
template <class T>
void sum_halves(Structure row, Values values, View<const T> inner, Index first, Matrix out) {
  if (row.entries().size() <= kLongestSum) return sum_short_rows(row, values, inner, first, out);
  float second[kTileColumns];
  const auto half = [&](Index i) { return row.as_one_row(even_part(row.entries(), 2, i)); };
  sum_halves(half(0), values, inner, first, out);
  sum_halves(half(1), values, inner, first, {second, 1, out.cols});
  add_row(out[0], 1, second, out.cols);
}

template <class T>
void sum_rows(Structure part, Values values, const Array& array, Index first, Matrix out) {
  const View<const T> inner = array;
  for (Index row = 0; row < part.rows;) {
    const Index short_rows = first_long_row(part.slice({row, part.rows}));
    const Range rows = {row, row + std::max<Index>(short_rows, 1)};
    const auto run = short_rows ? sum_short_rows<T> : sum_halves<T>;
    run(part.slice(rows), values, inner, first, out.slice(rows));
    row = rows.last;
  }
}

// The type of `inner` is behind a pointer, so that this is not compiled for every pair of types.
struct Gather {
  Structure structure;
  Values values;
  Array inner;
  decltype(&sum_rows<float>) sum_floats;

  void sum_block(Structure part, Index first, Matrix out) const {
    sum_floats(part, values, inner, first, out);
  }

  template <class Half>
  void sum_block(Structure part, Index first, View<Half> out) const {
    float buffer[kBlockRows * kTileColumns];
    const Matrix sums = {buffer, out.rows, out.cols, kTileColumns};
    sum_block(part, first, sums);
    for (Index row = 0; row < out.rows; ++row) store_row(out[row], sums[row], out.cols);
  }

  template <class To>
  void sum(Structure part, View<To> out) const {
    // Do wide rows a few at a time, so that each column tile reads pages that were just read.
    const bool at_once = std::is_same_v<To, float> && out.cols <= kTileColumns;
    const Index block = at_once ? part.rows : kBlockRows;
    for (Index row = 0; row < part.rows; row += block) {
      const Range rows = {row, std::min(row + block, part.rows)};
      for (Index first = 0; first < out.cols; first += kTileColumns) {
        const Range columns = {first, std::min(first + kTileColumns, out.cols)};
        sum_block(part.slice(rows), first, out.slice(rows).columns(columns));
      }
    }
  }

  // Splits one long row's entries among the whole team.
  template <class To>
  void sum_long_row(Team& team, Range entries, To* out) const {
    const Scratch sums(team.size(), inner.cols);
    team.run(sums.rows, [&](Index part) {
      const Structure row = structure.as_one_row(even_part(entries, sums.rows, part));
      sum(row, sums.slice({part, part + 1}));
    });
    for (Index part = 1; part < sums.rows; ++part) add_row(sums[0], 1, sums[part], sums.cols);
    store_row(out, sums[0], sums.cols);
  }

  template <class To>
  void run(const ThreadPool& pool, View<To> outer) const {
    // Each row and each entry is one unit of work. A task takes the rows that start in its part.
    const auto work_before = [&](Index row) {
      return structure.start(row) - structure.start(0) + row;
    };
    const Index work = work_before(structure.rows);
    Team team(pool, count_threads(pool, work, inner.cols));
    const Index tasks = team.size() == 1 ? 1 : team.size() * kTasksPerThread;
    const Index work_per_task = ceil_div(work, tasks);
    const auto first_row = [&](Index task) {
      return first_where(structure.rows,
                         [&](Index row) { return work_before(row) >= task * work_per_task; });
    };
    const auto rows_of = [&](Index task) { return Range{first_row(task), first_row(task + 1)}; };
    // Only a task's last row can be longer than work_per_task.
    const auto last_row_is_long = [&](Range rows) {
      return rows.size() && structure.entries(rows.last - 1).size() > work_per_task;
    };

    team.run(tasks, [&](Index task) {
      Range rows = rows_of(task);
      rows.last -= last_row_is_long(rows);
      sum(structure.slice(rows), outer.slice(rows));
    });
    for (Index task = 0; task < tasks; ++task) {
      const Range rows = rows_of(task);
      const Index row = rows.last - 1;
      if (last_row_is_long(rows)) sum_long_row(team, structure.entries(row), outer[row]);
    }
  }
};

}  // namespace

void gather(const ThreadPool& pool, const Structure& structure, Values values, Array inner,
            Array outer) {
  Gather gather = {structure, values, inner, nullptr};
  with_float_type(inner.type, [&]<class T>(T) { gather.sum_floats = sum_rows<T>; });
  with_float_type(outer.type, [&]<class T>(T) { gather.run(pool, outer.as<T>()); });
}

}  // namespace jaxops::sparse
