// The k largest or smallest entries of each row.
//
// A row is cut into tiles of several vectors, and the entries in one lane of a tile form a group.
// The first pass finds each group's maximum. At least k entries are >= the k-th largest maximum,
// which is the threshold. So the second pass rereads only about k tiles, whatever the row's order.
#include <atomic>
#include <cmath>
#include <deque>

#include "handler.h"
#include "memory.h"
#include "top_k/candidates.h"
#include "top_k/short_rows.h"

namespace jaxops::top_k {
namespace {

// Work is counted in entries read. Less than kWorkPerThread is not worth waking a thread for.
constexpr Index kWorkPerThread = 1 << 16;
constexpr Index kWorkPerChunk = 1 << 15;
constexpr Index kShortestTiled = 3 * kKeyLanes + 1;
constexpr Index kMinDepthToSkip = 8;  // From this tile depth on, branching past empty masks pays.

// How rows are cut into tiles. The entries after the last whole vector belong to no tile.
struct Tiling {
  Index width, k;
  Index body;       // The entries in whole vectors.
  Index tile = 0;   // The entries in a tile, except the last.
  Index tiles = 0;  // With no tiles, every entry is a candidate.
  Index capacity;   // The length of the candidates' arrays.

  Tiling(Index row_width, Index best) : width(row_width), k(best) {
    body = width / kKeyLanes * kKeyLanes;
    // Shallow tiles make the threshold costlier to find. Deep tiles make the second pass longer.
    const Index depth = std::min<Index>(std::sqrt(width / k) + 1, body / (2 * k));
    Index most = width;
    if (width >= kShortestTiled && depth > 1) {
      tile = depth * kKeyLanes;
      tiles = ceil_div(body, tile);
      // The groups above the threshold, the ties with the threshold, and the entries in no tile.
      most = std::min(width, max_above_threshold(k) * depth + k + 2 * kKeyLanes);
    }
    capacity = round_up(most, kKeyLanes) + kKeyLanes;
  }

  Range entries_of(Index t) const { return {t * tile, std::min((t + 1) * tile, body)}; }
};

// The scratch and the threads for processing one row at a time.
struct Worker {
  Floats memory;
  Key *keys, *indices, *maxima;
  Entry* scratch;
  Team team;  // Shares the first pass.

  Worker(const Tiling& tiling, const ThreadPool& pool, Index threads)
      : memory(allocate_floats(4 * tiling.capacity + (tiling.tiles + 1) * kKeyLanes)),
        keys(reinterpret_cast<Key*>(memory.get())),
        indices(keys + tiling.capacity),
        maxima(keys + 4 * tiling.capacity),
        scratch(reinterpret_cast<Entry*>(keys + 2 * tiling.capacity)),
        team(pool, threads) {}
};

// T is the signed integer as wide as an entry.
template <class T>
struct Selection {
  Tiling tiling;
  Order order;
  View<const T> x;
  View<T> values;
  View<std::int32_t> indices;

  void find_maxima(const T* row, Range tiles, Key* maxima) const {
    const Order local = order;  // A member would be reloaded after every store.
    for (Index t = tiles.first; t < tiles.last; ++t) {
      const auto [first, last] = tiling.entries_of(t);
      Keys best = splat(kLowest);
#pragma GCC unroll 4
      for (Index i = first; i < last; i += kKeyLanes) {
        best = larger(best, local.key(load_lanes(row + i)));
      }
      store_lanes(maxima + t * kKeyLanes, best);
    }
  }

  // Loads a vector that may overread into the next row, but never past the end of x.
  JAXOPS_INLINE Keys load_keys_safely(const T* from) const {
    const Index left = x.data + x.rows * x.cols - from;
    if (left >= kKeyLanes) [[likely]] {
      return order.key(load_lanes(from));
    }
    T padded[kKeyLanes] = {};
    std::copy_n(from, left, padded);
    return order.key(load_lanes(padded));
  }

  JAXOPS_INLINE Candidates collect_all(const T* row, Worker& worker) const {
    for (Index i = 0; i < tiling.width; i += kKeyLanes) {
      store_lanes(worker.keys + i, load_keys_safely(row + i));
      store_lanes(worker.indices + i, kLane + Key(i));
    }
    return {worker.keys, worker.indices, tiling.width};
  }

  JAXOPS_INLINE Candidates collect_above_threshold(const T* row, Worker& worker) const {
    const Index k = tiling.k, tiles = tiling.tiles;
    Key* const maxima = worker.maxima;
    if (const Index parts = worker.team.size(); parts == 1) {
      find_maxima(row, {0, tiles}, maxima);
    } else {
      const Index tasks = 8 * parts;  // Leaves tasks for a helper that starts late.
      worker.team.run(tasks,
                      [&](Index i) { find_maxima(row, even_part(tiles, tasks, i), maxima); });
    }
    const Key threshold = find_threshold(maxima, tiles * kKeyLanes, k);

    const Order local = order;
    const bool skip = tiling.tile >= kMinDepthToSkip * kKeyLanes;
    Candidates found = {worker.keys, worker.indices};
    for (Index t = 0; t < tiles; ++t) {
      if (skip && !any(found.could_win(load_lanes(maxima + t * kKeyLanes), threshold, k))) continue;
      const auto [first, last] = tiling.entries_of(t);
      for (Index i = first; i < last; i += kKeyLanes) {
        const Keys keys = local.key(load_lanes(row + i)),
                   mask = found.could_win(keys, threshold, k);
        if (!skip || any(mask)) found.append(mask, keys, kLane + Key(i));
      }
    }
    if (const Key rest = tiling.width - tiling.body) {
      const Keys keys = load_keys_safely(row + tiling.body);
      found.append(found.could_win(keys, threshold, k) & (kLane < rest), keys,
                   kLane + Key(tiling.body));
    }
    return found;
  }

  void select_rows(Range rows, Worker& worker) const {
    const Order local = order;
    const Index k = tiling.k;
    Index r = rows.first;
    for (; is_short(tiling.width, k) && r + kKeyLanes <= rows.last; r += kKeyLanes) {
      select_short_rows(x, r, local, values, indices);
    }
    for (; r < rows.last; ++r) {
      const T* row = x.data + r * x.cols;
      const Candidates found =
          tiling.tiles ? collect_above_threshold(row, worker) : collect_all(row, worker);
      const Entry* best = sort_top_k(found, k, worker.scratch);
      for (Index i = 0; i < k; ++i) {
        values.data[r * k + i] = local.bits(best[i].key);
        indices.data[r * k + i] = best[i].index;
      }
    }
  }

  void run(const ThreadPool& pool) const {
    // Each of the k results costs far more than an entry that is only read.
    const Index work_per_row = tiling.width + 32 * tiling.k;
    const Index threads = pool.threads_for(x.rows * work_per_row, kWorkPerThread);
    const Index count = std::min(threads, x.rows);
    const Index per_row =
        std::clamp<Index>(tiling.tiles * tiling.tile / kWorkPerThread, 1, threads / count);
    Team team(pool, count);
    std::deque<Worker> workers;
    for (Index i = 0; i < count; ++i) workers.emplace_back(tiling, pool, per_row);

    const Index together = is_short(tiling.width, tiling.k) ? kKeyLanes : 1;
    const Index chunk = round_up(ceil_div(kWorkPerChunk, work_per_row), together);
    std::atomic<Index> next = 0;
    team.run(count, [&](Index i) {
      for (Index first; (first = next.fetch_add(chunk)) < x.rows;) {
        select_rows({first, std::min(first + chunk, x.rows)}, workers[i]);
      }
    });
  }
};

template <class T>
void select_as(const ThreadPool& pool, Order order, const Array& x, const Array& values,
               View<std::int32_t> indices) {
  const Selection<T> selection = {Tiling(x.cols, values.cols),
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
