// Adds each row to the rows that its entries point to.
//
// Every thread reads all the entries, and keeps those that point into its own range of rows. So no
// two write to one row, and a row's terms add up in the order of the entries.
#include <atomic>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "halves.h"
#include "sparse/sparse.h"

namespace jaxops::sparse {
namespace {

struct Term {
  std::int32_t from, to;
  float value;
};
using Terms = std::span<const Term>;

template <class T>
struct Scatter {
  Structure structure;
  Values values;
  View<const T> outer;

  // Calls take(Terms) with all the terms for these rows, a block at a time.
  template <class Take>
  void find_terms(Range rows, const Take& take) const {
    constexpr std::size_t kBlock = 512;
    Term block[kBlock];
    std::size_t count = 0;
    for (std::int32_t from = 0; from < structure.rows; ++from) {
      const Range entries = structure.entries(from);
      for (Index entry = entries.first; entry < entries.last; ++entry) {
        const Index to = structure.indices[entry];
        block[count] = {from, static_cast<std::int32_t>(to), values[entry]};
        count += (rows.first <= to) & (to < rows.last);  // A branch would be mispredicted.
        if (count == kBlock) take(Terms(block, std::exchange(count, 0)));
      }
    }
    take(Terms(block, count));
  }

  JAXOPS_INLINE void add(Term term, float* sum) const {
    const View<const T> from = outer;  // A copy, which the stores cannot be changing.
    for_each_vector(from.cols, [=](Lanes at) {
      at.store(sum, at.load(sum) + term.value * load(from, term.from, at));
    });
  }

  void add_to(Matrix inner, Range rows) const {
    find_terms(rows, [&](Terms terms) {
      for (std::size_t i = 0; i < terms.size(); ++i) {
        if (i + 8 < terms.size())
          prefetch_row(inner.data, terms[i + 8].to * inner.stride, inner.cols);
        add(terms[i], inner[terms[i].to]);
      }
    });
  }

  // A 16-bit row may be rounded only once, so its terms are brought together first.
  template <class Half>
  void add_to(View<Half> inner, Range rows) const {
    std::vector<Term> terms;
    find_terms(rows, [&](Terms block) { terms.insert(terms.end(), block.begin(), block.end()); });
    std::stable_sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.to < b.to; });
    const Scratch sum(1, inner.cols);
    for (std::size_t i = 0; i < terms.size();) {
      const Index to = terms[i].to;
      const View<const Half> before = inner.slice(rows);  // Other rows are other threads'.
      for_each_vector(inner.cols,
                      [&](Lanes at) { at.store(sum[0], load(before, to - rows.first, at)); });
      for (; i < terms.size() && terms[i].to == to; ++i) {
        if (i + 8 < terms.size()) {
          prefetch_row(outer.data, terms[i + 8].from * outer.stride, outer.cols);
          prefetch_row(inner.data, terms[i + 8].to * inner.stride, inner.cols);
        }
        add(terms[i], sum[0]);
      }
      for_each_vector(inner.cols, [&](Lanes at) { store(inner, to, at, at.load(sum[0])); });
    }
  }
};

}  // namespace

void scatter(const ThreadPool& pool, const Structure& structure, Values values, Array outer,
             Array inner, bool from_zero) {
  const Index visits = structure.entries().size() + (from_zero ? inner.rows : 0);
  // With narrow rows, the time goes on reading the entries, which more threads would only repeat.
  Team team(pool, std::min(count_threads(pool, visits, inner.cols), ceil_div(inner.cols, 8)));
  std::atomic<bool> out_of_memory = false;
  with_float_type(outer.type, [&]<class From>(From) {
    with_float_type(inner.type, [&]<class To>(To) {
      const View<To> sums = inner;
      team.run(team.size(), [&](Index part) {
        const Range rows = even_part(sums.rows, team.size(), part);
        if (from_zero) std::fill(sums[rows.first], sums[rows.last], To{});
        try {
          Scatter<From>{structure, values, outer}.add_to(sums, rows);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
      });
    });
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace jaxops::sparse
