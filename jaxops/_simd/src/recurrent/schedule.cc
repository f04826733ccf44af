#include "recurrent/schedule.h"

#include <algorithm>
#include <numeric>

namespace jaxops::recurrent {
namespace {

std::vector<Index> count_live_steps(const Sequences& in) {
  std::vector<Index> lengths(in.batch, in.steps);
  if (!in.live) return lengths;
  for (Index sequence = 0; sequence < in.batch; ++sequence) {
    for (Index n = 0; n < in.steps; ++n) lengths[sequence] -= !in.live[in.position(sequence, n)];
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

Schedule make_schedule(const Sequences& in, const std::vector<Index>& lengths, Range group,
                       Index chunk_steps) {
  Schedule s;
  s.sequences.resize(group.size());
  std::iota(s.sequences.begin(), s.sequences.end(), group.first);
  const auto is_longer = [&](Index a, Index b) { return lengths[a] > lengths[b]; };
  if (in.live) std::stable_sort(s.sequences.begin(), s.sequences.end(), is_longer);
  s.lengths.reserve(s.size());
  for (Index sequence : s.sequences) s.lengths.push_back(lengths[sequence]);

  const Index rounds = s.rounds();
  s.round_starts.resize(rounds + 1);
  for (Index round = 0, running = s.size(); round < rounds; ++round) {
    while (s.lengths[running - 1] <= round) --running;
    s.round_starts[round + 1] = s.round_starts[round] + running;
  }

  s.positions.resize(s.round_starts.back());
  for (Index rank = 0; rank < s.size(); ++rank) {
    for (Index n = 0, round = 0; n < in.steps; ++n) {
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
    while (last < rounds && s.slots({first, last + 1}).size() <= chunk_steps) ++last;
    s.chunks.push_back({first, last});
    s.largest_chunk = std::max(s.largest_chunk, s.slots({first, last}).size());
  }
  return s;
}

}  // namespace

std::vector<Schedule> make_schedules(const Sequences& in, Index groups, Index chunk_steps) {
  const std::vector<Index> lengths = count_live_steps(in);
  std::vector<Schedule> schedules;
  for (Range group : split_batch(lengths, groups)) {
    schedules.push_back(make_schedule(in, lengths, group, chunk_steps));
    schedules.back().first_row = group.first * in.steps;
  }
  return schedules;
}

}  // namespace jaxops::recurrent
