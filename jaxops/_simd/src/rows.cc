// The four row operations of a row-sparse step. jaxops/_ops/tables/xla.py defines them.
#include <algorithm>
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

enum class Operation : std::int32_t { kMerge, kGather, kScatter, kScatterAdd };

using Ids = View<const std::int32_t>;  // Has one row.

struct IndexedId {
  std::int32_t id, position;
};

// Drops ids outside [0, limit), and sorts the rest with a stable LSD radix sort.
std::vector<IndexedId> sorted_entries(Ids ids, Index limit) {
  std::vector<IndexedId> entries(ids.cols);
  std::size_t count = 0;
  for (std::int32_t position = 0; position < ids.cols; ++position) {
    const std::int32_t id = ids.data[position];
    entries[count] = {id, position};
    count += (0 <= id) & (id < limit);  // A branch would be mispredicted.
  }
  entries.resize(count);

  constexpr int kMaxDigitBits = 12;  // So that the counters stay in the L1 cache.
  const int bits = std::bit_width(static_cast<std::uint64_t>(limit - 1) | 1);
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  std::vector<IndexedId> scratch(count);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto digit = [=](IndexedId entry) { return entry.id >> shift & ((1 << digit_bits) - 1); };
    std::vector<std::uint32_t> starts(1 << digit_bits);
    for (const IndexedId entry : entries) ++starts[digit(entry)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0u);
    for (const IndexedId entry : entries) scratch[starts[digit(entry)]++] = entry;
    entries.swap(scratch);
  }
  return entries;
}

// Once the ids are sorted, the sums are the product of a sparse matrix of ones with the rows.
void merge(const ThreadPool& pool, Ids ids, Index limit, Array rows, View<std::int32_t> distinct,
           Array sums) {
  require(0 < limit && limit <= INT32_MAX, "limit");
  require(rows.rows == ids.cols, "rows");
  if (distinct.rows != 1 || distinct.cols < std::min(ids.cols, limit)) {
    throw std::invalid_argument("The distinct ids may not fit.");
  }
  require(sums.rows == distinct.cols, "the sums");
  const std::vector<IndexedId> entries = sorted_entries(ids, limit);
  std::vector<std::int32_t> positions(entries.size()), offsets(distinct.cols + 1);
  std::int32_t count = 0, last = -1, end = 0;
  for (const IndexedId entry : entries) {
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

// Calls visit(i, row) for each id, and prefetches rows. `row` is null if the id is out of range.
template <class T, class Visit>
void for_each_row(const ThreadPool& pool, Ids ids, View<T> table, const Visit& visit) {
  constexpr Index kPrefetchDistance = 32;
  const auto in_range = [&](Index i) { return 0 <= ids.data[i] && ids.data[i] < table.rows; };
  const Index floats = table.cols * sizeof(T) / sizeof(float);
  Team team(pool, sparse::count_threads(pool, ids.cols, floats));
  const Index tasks = team.size() * sparse::kTasksPerThread;
  team.run(tasks, [&](Index task) {
    const Range part = even_part(ids.cols, tasks, task);
    for (Index i = part.first; i < part.last; ++i) {
      if (i + kPrefetchDistance < part.last && in_range(i + kPrefetchDistance)) {
        sparse::prefetch_row(table.data, ids.data[i + kPrefetchDistance] * table.stride,
                             table.cols);
      }
      visit(i, in_range(i) ? table[ids.data[i]] : nullptr);
    }
  });
}

// Gather and scatter only copy bytes, so they serve every type.
void gather(const ThreadPool& pool, Ids ids, View<std::byte> table, View<std::byte> rows) {
  for_each_row(pool, ids, table, [&](Index i, const std::byte* row) {
    row ? std::copy_n(row, rows.cols, rows[i]) : std::fill_n(rows[i], rows.cols, std::byte{});
  });
}

void scatter(const ThreadPool& pool, Ids ids, View<std::byte> table, View<std::byte> rows) {
  for_each_row(pool, ids, table, [&](Index i, std::byte* row) {
    if (row) std::copy_n(rows[i], rows.cols, row);
  });
}

template <class T>
void scatter_add(const ThreadPool& pool, Ids ids, View<T> table, ConstMatrix rows) {
  for_each_row(pool, ids, table, [&](Index i, T* row) {
    if (!row) return;
    if constexpr (std::is_same_v<T, float>) {
      add_row(row, 1, rows[i], rows.cols);  // Avoids masked stores, which are slow on AMD.
    } else {
      for_each_vector(rows.cols, [&](Lanes at) {
        const Vector x = load_at(at, row);
        store_first(row + at.offset, x + at.load(rows[i]), at.count);
      });
    }
  });
}

}  // namespace
}  // namespace jaxops::rows

// Reads the arrays in the order of rows.py. A scatter's result aliases the input table.
void jaxops::handle_rows(const ThreadPool& pool, Call& call) {
  using namespace rows;
  const Index limit = call.int64_attribute("limit");  // The number of rows in the table.
  const Index width = call.int64_attribute("width");  // The elements in a row, in any shape.
  const Index item_size = call.int64_attribute("item_size");  // In bytes.
  const auto matrix = [&](Array array) { return array.with_cols(width); };
  const auto bytes = [&](Array array) {
    require(!array.data || array.item_size == item_size, "item_size");
    return View<std::byte>{static_cast<std::byte*>(array.data), matrix(array).rows,
                           width * item_size};
  };
  const Ids ids = call.input();
  require(ids.rows <= 1 && ids.cols <= INT32_MAX, "ids");
  const Array first = call.input(), result = call.output();
  const auto one_for_each_id = [&](Array rows) {
    require(matrix(rows).rows == ids.cols, "rows");
    return matrix(rows);
  };
  switch (Operation(call.int32_attribute("operation"))) {
    case Operation::kMerge:
      return merge(pool, ids, limit, matrix(first), result, matrix(call.output()));
    case Operation::kGather:
      return gather(pool, ids, bytes(first), bytes(one_for_each_id(result)));
    case Operation::kScatter:
      return scatter(pool, ids, bytes(result), bytes(one_for_each_id(call.input())));
    case Operation::kScatterAdd:
      return with_float_type(result.type, [&]<class T>(T) {
        scatter_add(pool, ids, matrix(result).as<T>(), one_for_each_id(call.input()));
      });
  }
  require(false, "operation");
}
