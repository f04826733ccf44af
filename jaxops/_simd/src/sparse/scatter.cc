// A scatter-add: adds each row, weighted, to the rows that its entries index.
//
// Every thread reads all the entries, and keeps those that index its own range of output rows. So
// no two threads write to the same row, and a row's terms are summed in the order of the entries.
#include <algorithm>
#include <atomic>
#include <new>
#include <random>
#include <span>
#include <unordered_map>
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
constexpr std::size_t kBlockTerms = 512;

// Calls take(Terms) with all the terms for these rows, a block at a time.
template <class Take>
[[gnu::noinline]] void find_terms(Structure structure, Values values, Range rows,
                                  const Take& take) {
  Term block[kBlockTerms];
  std::size_t count = 0;
  for (std::int32_t from = 0; from < structure.rows; ++from) {
    const Range entries = structure.entries(from);
    for (Index entry = entries.first; entry < entries.last; ++entry) {
      const std::int32_t to = structure.indices[entry];
      block[count] = {from, to, values[entry]};
      count += (rows.first <= to) & (to < rows.last);  // A branch would be mispredicted.
      if (count == kBlockTerms) take(Terms(block, std::exchange(count, 0)));
    }
  }
  take(Terms(block, count));
}

// All the terms for these rows, in order of the row that each is added to.
std::vector<Term> sorted_terms(Structure structure, Values values, Range rows) {
  std::vector<Term> terms;
  find_terms(structure, values, rows,
             [&](Terms block) { terms.insert(terms.end(), block.begin(), block.end()); });
  std::stable_sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.to < b.to; });
  return terms;
}

template <class From, class To>
JAXOPS_INLINE void prefetch_after(Terms terms, std::size_t i, View<From> outer, View<To> inner) {
  if (i + 8 >= terms.size()) return;
  const Term term = terms[i + 8];
  if (term.from != terms[i + 7].from)
    prefetch_row(outer.data, term.from * outer.stride, outer.cols);
  prefetch_row(inner.data, term.to * inner.stride, inner.cols);
}

template <class T>
[[gnu::noinline]] void add_terms(Terms terms, View<const T> outer, Matrix inner) {
  if (inner.cols == 1) {
    for (const Term term : terms)
      inner.data[term.to] += term.value * to_float(outer.data[term.from]);
    return;
  }
  for (std::size_t i = 0; i < terms.size(); ++i) {
    prefetch_after(terms, i, outer, inner);
    add_row(inner[terms[i].to], terms[i].value, outer[terms[i].from], inner.cols);
  }
}

// The earlier part of a long sum of rows, kept in doubles so that the floats can start again.
class Subtotal {
 public:
  void take_from(float* row, Index size) {
    sums_.resize(size);
    for (Index i = 0; i < size; ++i) sums_[i] += std::exchange(row[i], 0.0f);
  }
  void add_to(float* row) const {
    for (std::size_t i = 0; i < sums_.size(); ++i) row[i] += sums_[i];
  }

 private:
  std::vector<double> sums_;
};

// Counting every row's terms would cost as much as adding them. So one term of each block is
// drawn, and a row that keeps being drawn is emptied into a subtotal each time. On average that is
// once in a block's worth of its own terms, wherever they lie.
class LongRows {
 public:
  LongRows(Matrix sums, Index terms) : sums_(sums), draws_(terms / 128 | 1) {}

  // Call it once the terms have been added. Inlined, it would slow down the loop that finds them.
  [[gnu::noinline]] void draw_from(Terms terms) {
    if (terms.size() < kBlockTerms) return;
    const std::int32_t to = terms[random_() % kBlockTerms].to;
    if (std::uint8_t& count = draws_[to % draws_.size()]; count < kFreeDraws) {
      ++count;
    } else {
      subtotals_[to].take_from(sums_[to], sums_.cols);
    }
  }

  void finish() const {
    for (const auto& [to, subtotal] : subtotals_) subtotal.add_to(sums_[to]);
  }

 private:
  static constexpr int kFreeDraws = 3;

  const Matrix sums_;
  std::vector<std::uint8_t> draws_;  // Rows share these counters.
  std::unordered_map<std::int32_t, Subtotal> subtotals_;
  std::minstd_rand random_;  // Its seed is fixed, so the results repeat.
};

template <class T>
void scatter_part(Structure structure, Values values, View<const T> outer, Matrix inner,
                  Range rows) {
  LongRows long_rows(inner, structure.entries().size());
  find_terms(structure, values, rows, [&](Terms terms) {
    add_terms(terms, outer, inner);
    long_rows.draw_from(terms);
  });
  long_rows.finish();
}

// A 16-bit row must be rounded only once, so its terms are grouped and summed in floats first.
template <class T, class Half>
void scatter_part(Structure structure, Values values, View<const T> outer, View<Half> inner,
                  Range rows) {
  const std::vector<Term> terms = sorted_terms(structure, values, rows);
  const Scratch scratch(1, inner.cols);
  float* const sum = scratch[0];
  for (std::size_t i = 0; i < terms.size();) {
    const Index to = terms[i].to;
    zero_row(scratch, 0);
    Subtotal subtotal;
    for (Index count = 1; i < terms.size() && terms[i].to == to; ++i, ++count) {
      prefetch_after(terms, i, outer, inner);
      add_row(sum, terms[i].value, outer[terms[i].from], inner.cols);
      if (count % kLongestSum == 0) [[unlikely]] {
        subtotal.take_from(sum, inner.cols);
      }
    }
    subtotal.add_to(sum);
    add_row(sum, 1.0f, inner[to], inner.cols);
    store_row(inner[to], sum, inner.cols);
  }
}

}  // namespace

void scatter(const ThreadPool& pool, const Structure& structure, Values values, Array outer,
             Array inner, bool from_zero) {
  const Index visits = structure.entries().size() + (from_zero ? inner.rows : 0);
  // With narrow rows, reading the entries dominates, and every extra thread would repeat that.
  Team team(pool, std::min(count_threads(pool, visits, inner.cols), ceil_div(inner.cols, 8)));
  std::atomic<bool> out_of_memory = false;
  with_float_type(outer.type, [&]<class From>(From) {
    with_float_type(inner.type, [&]<class To>(To) {
      const View<const From> addends = outer;
      const View<To> sums = inner;
      team.run(team.size(), [&](Index part) {
        const Range rows = even_part(sums.rows, team.size(), part);
        if (from_zero) std::fill(sums[rows.first], sums[rows.last], To{});
        try {
          scatter_part(structure, values, addends, sums, rows);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
      });
    });
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace jaxops::sparse
