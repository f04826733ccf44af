// Runs a kernel with one result for each example of a `vmap`, on XLA's own arrays.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "handler.h"
#include "sets.h"

namespace jaxops {

// Calls kernel(pool, inputs, result). Threads go first to separate examples, which share no result,
// as far as both the examples and the pool divide evenly. The first input is a matrix: see `Sets`.
template <int kInputs, class Body>
void for_each_example(const ThreadPool& pool, Call& call, const Body& kernel) {
  constexpr Index kElementsPerThread = 1 << 14;
  struct Example {
    std::array<Array, kInputs> inputs;
    Array result;
  };
  Sets sets(call);
  std::vector<Example> examples(sets.count());
  Index elements = 0;
  for (Index i = 0; i < sets.count(); ++i) {
    sets.select(i, 0);
    for (Array& input : examples[i].inputs) input = sets.input();
    examples[i].result = sets.output();
    elements += std::max(examples[i].inputs[0].size(), examples[i].result.size());
  }
  const bool is_small = elements < 2 * kElementsPerThread;
  Team team(pool, is_small ? 1 : std::gcd(pool.size, sets.count()));
  const ThreadPool part = {pool.size / team.size(), pool.schedule};
  for_each_set(team, sets.count(),
               [&](Index i) { kernel(part, examples[i].inputs, examples[i].result); });
}

}  // namespace jaxops
