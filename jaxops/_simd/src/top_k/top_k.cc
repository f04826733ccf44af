// The k largest or smallest entries of each row.
//
// A row is cut into tiles of some vectors each, and a lane of a tile is a group. One pass finds the
// maximum of each group. The k-th largest of those is a bar that k entries are sure to reach, so
// the second pass opens only about k tiles, whatever the order of the row.
#include <atomic>
#include <cmath>
#include <deque>

#include "handler.h"
#include "memory.h"
#include "top_k/candidates.h"
#include "top_k/short_rows.h"

namespace jaxops::top_k {
namespace {

// Work is counted in entries read. Less than a thread's takes less time than waking one.
constexpr Index kWorkPerThread = 1 << 16;
constexpr Index kWorkPerClaim = 1 << 15;
constexpr Index kShortestTiled = 3 * kKeyLanes + 1;
constexpr Index kSparseDepth = 8;  // From here on, a branch round the empty vectors pays.

// How every row is cut up. The entries after the last whole vector belong to no tile.
struct Plan {
  Index width, k;
  Index whole;      // The entries in whole vectors.
  Index tile = 0;   // The entries in a tile, except the last.
  Index tiles = 0;  // With none, every entry is a candidate.
  Index capacity;   // For the candidates.

  Plan(Index row_width, Index best) : width(row_width), k(best) {
    whole = width / kKeyLanes * kKeyLanes;
    // More groups make the bar dearer to find, and fewer make more to open.
    const Index depth = std::min<Index>(std::sqrt(width / k) + 1, whole / (2 * k));
    Index most = width;
    if (width >= kShortestTiled && depth > 1) {
      tile = depth * kKeyLanes;
      tiles = ceil_div(whole, tile);
      // The groups above the bar, the ties with it, and the entries in no tile.
      most = std::min(width, most_above_bar(k) * depth + k + 2 * kKeyLanes);
    }
    capacity = round_up(most, kKeyLanes) + kKeyLanes;
  }

  Range entries_of(Index t) const { return {t * tile, std::min((t + 1) * tile, whole)}; }
};

// What it takes to do one row at a time.
struct Worker {
  Floats memory;
  Key *keys, *indices, *maxima;
  Entry* spare;
  Team team;  // Shares the first pass.

  Worker(const Plan& plan, const ThreadPool& pool, Index threads)
      : memory(allocate_floats(4 * plan.capacity + (plan.tiles + 1) * kKeyLanes)),
        keys(reinterpret_cast<Key*>(memory.get())),
        indices(keys + plan.capacity),
        maxima(keys + 4 * plan.capacity),
        spare(reinterpret_cast<Entry*>(keys + 2 * plan.capacity)),
        team(pool, threads) {}
};

// T is the signed integer as wide as an entry.
template <class T>
struct Selection {
  Plan plan;
  Order order;
  View<const T> x;
  View<T> values;
  View<std::int32_t> indices;

  void find_maxima(const T* row, Range tiles, Key* maxima) const {
    const Order local = order;  // A member would be read again after every store.
    for (Index t = tiles.first; t < tiles.last; ++t) {
      const auto [first, last] = plan.entries_of(t);
      Keys best = splat(kLowest);
#pragma GCC unroll 4
      for (Index i = first; i < last; i += kKeyLanes) {
        best = larger(best, local.key(load_lanes(row + i)));
      }
      store_lanes(maxima + t * kKeyLanes, best);
    }
  }

  // A vector that may run on into the next row, but not past the end of x.
  JAXOPS_INLINE Keys last_keys(const T* from) const {
    const Index left = x.data + x.rows * x.cols - from;
    if (left >= kKeyLanes) [[likely]] {
      return order.key(load_lanes(from));
    }
    T padded[kKeyLanes] = {};
    std::copy_n(from, left, padded);
    return order.key(load_lanes(padded));
  }

  JAXOPS_INLINE Candidates take_all(const T* row, Worker& worker) const {
    for (Index i = 0; i < plan.width; i += kKeyLanes) {
      store_lanes(worker.keys + i, last_keys(row + i));
      store_lanes(worker.indices + i, kLane + Key(i));
    }
    return {worker.keys, worker.indices, plan.width};
  }

  JAXOPS_INLINE Candidates take_likely(const T* row, Worker& worker) const {
    const Index k = plan.k, tiles = plan.tiles;
    Key* const maxima = worker.maxima;
    if (const Index parts = worker.team.size(); parts == 1) {
      find_maxima(row, {0, tiles}, maxima);
    } else {
      const Index tasks = 8 * parts;  // So that a helper that wakes late still finds some.
      worker.team.run(tasks,
                      [&](Index i) { find_maxima(row, even_part(tiles, tasks, i), maxima); });
    }
    const Key bar = find_bar(maxima, tiles * kKeyLanes, k);

    const Order local = order;
    const bool sparse = plan.tile >= kSparseDepth * kKeyLanes;
    Candidates found = {worker.keys, worker.indices};
    for (Index t = 0; t < tiles; ++t) {
      if (sparse && !any(found.could_win(load_lanes(maxima + t * kKeyLanes), bar, k))) continue;
      const auto [first, last] = plan.entries_of(t);
      for (Index i = first; i < last; i += kKeyLanes) {
        const Keys keys = local.key(load_lanes(row + i)), mask = found.could_win(keys, bar, k);
        if (!sparse || any(mask)) found.append(mask, keys, kLane + Key(i));
      }
    }
    if (const Key rest = plan.width - plan.whole) {
      const Keys keys = last_keys(row + plan.whole);
      found.append(found.could_win(keys, bar, k) & (kLane < rest), keys, kLane + Key(plan.whole));
    }
    return found;
  }

  void select_rows(Range rows, Worker& worker) const {
    const Order local = order;
    const Index k = plan.k;
    Index r = rows.first;
    for (; is_short(plan.width, k) && r + kKeyLanes <= rows.last; r += kKeyLanes) {
      select_short_rows(x, r, local, values, indices);
    }
    for (; r < rows.last; ++r) {
      const T* row = x.data + r * x.cols;
      const Candidates found = plan.tiles ? take_likely(row, worker) : take_all(row, worker);
      const Entry* best = best_first(found, k, worker.spare);
      for (Index i = 0; i < k; ++i) {
        values.data[r * k + i] = local.bits(best[i].key);
        indices.data[r * k + i] = best[i].index;
      }
    }
  }

  void run(const ThreadPool& pool) const {
    // A result costs far more than an entry that is only read.
    const Index work_per_row = plan.width + 32 * plan.k;
    const Index threads = pool.threads_for(x.rows * work_per_row, kWorkPerThread);
    const Index count = std::min(threads, x.rows);
    const Index per_row =
        std::clamp<Index>(plan.tiles * plan.tile / kWorkPerThread, 1, threads / count);
    Team team(pool, count);
    std::deque<Worker> workers;
    for (Index i = 0; i < count; ++i) workers.emplace_back(plan, pool, per_row);

    const Index together = is_short(plan.width, plan.k) ? kKeyLanes : 1;
    const Index claim = round_up(ceil_div(kWorkPerClaim, work_per_row), together);
    std::atomic<Index> next = 0;
    team.run(count, [&](Index i) {
      for (Index first; (first = next.fetch_add(claim)) < x.rows;) {
        select_rows({first, std::min(first + claim, x.rows)}, workers[i]);
      }
    });
  }
};

template <class T>
void select_as(const ThreadPool& pool, Order order, const Array& x, const Array& values,
               View<std::int32_t> indices) {
  const Selection<T> selection = {Plan(x.cols, values.cols),
                                  order,
                                  {static_cast<const T*>(x.data), x.rows, x.cols},
                                  {static_cast<T*>(values.data), values.rows, values.cols},
                                  indices};
  selection.run(pool);
}

}  // namespace
}  // namespace jaxops::top_k

// x is [rows, width] with 16 or 32 bits an entry, and both results are [rows, k], 1 <= k <= width.
// Floats are in IEEE 754's total order, and a tie goes to the lower index.
void jaxops::handle_top_k(const ThreadPool& pool, Call& call) {
  using namespace top_k;
  const Array x = call.input(), values = call.output();
  const View<std::int32_t> indices = call.output();
  if (values.type != x.type || values.rows != x.rows || indices.rows != x.rows ||
      indices.cols != values.cols || values.cols > x.cols || x.cols > kHighest) {
    throw std::invalid_argument("The arrays of top-k do not fit together.");
  }
  const Key flip = call.bool_attribute("largest") ? 0 : ~0;
  switch (x.type) {
    case XLA_FFI_DataType_F32:
      return select_as<std::int32_t>(pool, {kHighest, flip}, x, values, indices);
    case XLA_FFI_DataType_S32:
      return select_as<std::int32_t>(pool, {0, flip}, x, values, indices);
    case XLA_FFI_DataType_U32:
      return select_as<std::int32_t>(pool, {0, flip ^ kLowest}, x, values, indices);
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return select_as<std::int16_t>(pool, {0x7fff, flip}, x, values, indices);
    case XLA_FFI_DataType_S16:
      return select_as<std::int16_t>(pool, {0, flip}, x, values, indices);
    case XLA_FFI_DataType_U16:
      return select_as<std::int16_t>(pool, {0, flip ^ kLowest}, x, values, indices);
    default:
      throw std::invalid_argument("An array has the wrong type.");
  }
}
