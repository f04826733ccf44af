// The four moves of a row-sparse step, which jaxops/_ops/tables/xla.py defines.
#include <bit>
#include <cstddef>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "halves.h"
#include "handler.h"
#include "sparse/sparse.h"

namespace jaxops::rows {
namespace {

enum class Move : std::int32_t { kMerge, kTake, kPut, kAdd };

using Ids = View<const std::int32_t>;  // One row of them.

struct Entry {
  std::int32_t id, position;
};

// The ids in [0, limit) in order, and equal ones by position. A radix sort, lowest digit first.
std::vector<Entry> sorted_entries(Ids ids, Index limit) {
  std::vector<Entry> entries(ids.cols);
  std::size_t count = 0;
  for (std::int32_t position = 0; position < ids.cols; ++position) {
    const std::int32_t id = ids.data[position];
    entries[count] = {id, position};
    count += (0 <= id) & (id < limit);  // A branch would be mispredicted.
  }
  entries.resize(count);

  constexpr int kMostDigitBits = 12;  // So that the counters stay in the first cache.
  const int bits = std::bit_width(static_cast<std::uint64_t>(limit - 1) | 1);
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMostDigitBits));
  std::vector<Entry> spare(count);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto digit = [=](Entry entry) { return entry.id >> shift & ((1 << digit_bits) - 1); };
    std::vector<std::uint32_t> places(1 << digit_bits);
    for (const Entry entry : entries) ++places[digit(entry)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0u);
    for (const Entry entry : entries) spare[places[digit(entry)]++] = entry;
    entries.swap(spare);
  }
  return entries;
}

// Once the ids are sorted, the sums are the product of a sparse matrix of ones with the rows.
void merge(const ThreadPool& pool, Ids ids, Index limit, Array rows, View<std::int32_t> distinct,
           Array sums) {
  if (distinct.cols < std::min(ids.cols, limit)) {
    throw std::invalid_argument("The distinct ids may not fit.");
  }
  const std::vector<Entry> entries = sorted_entries(ids, limit);
  std::vector<std::int32_t> positions(entries.size()), offsets(distinct.cols + 1);
  std::int32_t count = 0, last = -1, end = 0;
  for (const Entry entry : entries) {
    count += entry.id != std::exchange(last, entry.id);
    distinct.data[count - 1] = entry.id;
    positions[end] = entry.position;
    offsets[count] = ++end;
  }
  for (std::int32_t filler = count; filler < distinct.cols; ++filler) {
    distinct.data[filler] = -1 - filler;
    offsets[filler + 1] = end;
  }
  sparse::gather(pool, {positions.data(), end, distinct.cols, offsets.data()}, {}, rows, sums);
}

// Calls visit(i, row) for each id, with the table's row or else null, and loads the rows ahead.
template <class T, class Visit>
void for_each_row(const ThreadPool& pool, Ids ids, View<T> table, const Visit& visit) {
  constexpr Index kAhead = 32;
  const auto is_real = [&](Index i) { return 0 <= ids.data[i] && ids.data[i] < table.rows; };
  const Index floats = table.cols * sizeof(T) / sizeof(float);
  Team team(pool, sparse::count_threads(pool, ids.cols, floats));
  const Index tasks = team.size() * sparse::kTasksPerThread;
  team.run(tasks, [&](Index task) {
    const Range part = even_part(ids.cols, tasks, task);
    for (Index i = part.first; i < part.last; ++i) {
      if (i + kAhead < part.last && is_real(i + kAhead)) {
        sparse::prefetch_row(table.data, ids.data[i + kAhead] * table.stride, table.cols);
      }
      visit(i, is_real(i) ? table[ids.data[i]] : nullptr);
    }
  });
}

// Taking and putting only copy bytes, so they serve every type.
void take(const ThreadPool& pool, Ids ids, View<std::byte> table, View<std::byte> rows) {
  for_each_row(pool, ids, table, [&](Index i, const std::byte* row) {
    row ? std::copy_n(row, rows.cols, rows[i]) : std::fill_n(rows[i], rows.cols, std::byte{});
  });
}

void put(const ThreadPool& pool, Ids ids, View<std::byte> table, View<std::byte> rows) {
  for_each_row(pool, ids, table, [&](Index i, std::byte* row) {
    if (row) std::copy_n(rows[i], rows.cols, row);
  });
}

template <class T>
void add(const ThreadPool& pool, Ids ids, View<T> table, ConstMatrix rows) {
  for_each_row(pool, ids, table, [&](Index i, T* row) {
    if (!row) return;
    if constexpr (std::is_same_v<T, float>) {
      add_row(row, 1, rows[i], rows.cols);  // With no masked store, which is slow on AMD's cores.
    } else {
      for_each_vector(rows.cols, [&](Lanes at) {
        const bool whole = at.count == kLanes;
        const Vector x = whole ? load(row + at.offset) : load_first(row + at.offset, at.count);
        store_first(row + at.offset, x + at.load(rows[i]), at.count);
      });
    }
  });
}

}  // namespace
}  // namespace jaxops::rows

// It reads its arrays in the order of rows.py. A table that is written is already in the result.
void jaxops::handle_rows(const ThreadPool& pool, Call& call) {
  using namespace rows;
  const Index limit = call.int64_attribute("limit");  // The number of rows in the table.
  const Index width = call.int64_attribute("width");  // The elements in a row, in any shape.
  const Index item_size = call.int64_attribute("item_size");  // In bytes.
  const auto matrix = [&](Array array) {
    return Array{array.data, array.type, array.rows * array.cols / width, width};
  };
  const auto bytes = [&](Array array) {
    return View<std::byte>{static_cast<std::byte*>(array.data), matrix(array).rows,
                           width * item_size};
  };
  const Ids ids = call.input();
  const Array first = call.input(), result = call.output();
  switch (Move(call.int32_attribute("move"))) {
    case Move::kMerge:
      return merge(pool, ids, limit, matrix(first), result, matrix(call.output()));
    case Move::kTake:
      return take(pool, ids, bytes(first), bytes(result));
    case Move::kPut:
      return put(pool, ids, bytes(result), bytes(call.input()));
    case Move::kAdd:
      return with_float_type(result.type, [&]<class T>(T) {
        add(pool, ids, matrix(result).as<T>(), matrix(call.input()));
      });
  }
}
