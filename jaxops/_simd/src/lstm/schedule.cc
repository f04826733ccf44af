#include "lstm/schedule.h"

#include <algorithm>
#include <numeric>

namespace jaxops::lstm {
namespace {

std::vector<Index> count_live_steps(const Inputs& in) {
  std::vector<Index> lengths(in.batch(), in.steps());
  if (!in.live) return lengths;
  for (Index sequence = 0; sequence < in.batch(); ++sequence) {
    for (Index n = 0; n < in.steps(); ++n) lengths[sequence] -= !in.live[in.position(sequence, n)];
  }
  return lengths;
}

// Cuts the batch into at most `parts` ranges with about as many live steps in each.
std::vector<Range> split_batch(const std::vector<Index>& lengths, Index parts) {
  const Index batch = lengths.size();
  const Index total = std::accumulate(lengths.begin(), lengths.end(), Index{0});
  std::vector<Range> ranges;
  Index first = 0, last = 0, taken = 0;
  for (Index part = 1; part < parts; ++part) {
    while (last < batch && taken + lengths[last] / 2 < total * part / parts) {
      taken += lengths[last++];
    }
    if (first < last) ranges.push_back({first, last});
    first = last;
  }
  if (first < batch) ranges.push_back({first, batch});
  return ranges;
}

Schedule make_schedule(const Inputs& in, const std::vector<Index>& lengths, Range group) {
  Schedule s;
  s.sequences.resize(group.size());
  std::iota(s.sequences.begin(), s.sequences.end(), group.first);
  std::stable_sort(s.sequences.begin(), s.sequences.end(),
                   [&](Index a, Index b) { return lengths[a] > lengths[b]; });

  const Index rounds = lengths[s.sequences.front()];
  s.round_starts.resize(rounds + 1);
  for (Index round = 0, running = s.size(); round < rounds; ++round) {
    while (lengths[s.sequences[running - 1]] <= round) --running;
    s.round_starts[round + 1] = s.round_starts[round] + running;
  }

  s.positions.resize(s.round_starts.back());
  for (Index rank = 0; rank < s.size(); ++rank) {
    for (Index n = 0, round = 0; n < in.steps(); ++n) {
      const Index position = in.position(s.sequences[rank], n);
      if (in.is_live(position)) {
        s.positions[s.round_starts[round++] + rank] = position;
      } else {
        s.padding.push_back(position);
      }
    }
  }

  for (Index first = 0; first < rounds; first = s.chunks.back().last) {
    Index last = first + 1;
    while (last < rounds && s.slots({first, last + 1}).size() <= in.options.chunk_steps) ++last;
    s.chunks.push_back({first, last});
    s.largest_chunk = std::max(s.largest_chunk, s.slots({first, last}).size());
  }
  return s;
}

}  // namespace

Plan make_plan(const Inputs& in, Index threads) {
  const std::vector<Index> lengths = count_live_steps(in);
  Plan plan;
  for (Range group : split_batch(lengths, std::min(threads, in.options.max_groups))) {
    plan.groups.push_back(make_schedule(in, lengths, group));
  }
  plan.team_size = std::min(threads / std::ssize(plan.groups), in.options.max_team);
  plan.max_joiners = plan.groups.size() == 1 ? 0 : in.options.max_team - plan.team_size;
  return plan;
}

}  // namespace jaxops::lstm
