// The calls that a `vmap` has joined into one. Each has its own set of arrays, such as weights.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "handler.h"

namespace jaxops {

// Each `vmap` gives every array one more leading axis. It has length 1 in an argument that all the
// sets share. Without those axes the first argument must be a matrix, so its rank counts them.
class Sets final : public Call {
 public:
  explicit Sets(Call& call);

  Index count() const { return count_; }

  // From now on, `input` and `output` give this set's arrays, after `skipped` arguments.
  void select(Index set, Index skipped) { set_ = set, input_ = skipped, output_ = 0; }

  Array input() override;
  Array output() override;

  bool bool_attribute(const char* name) const override { return call_.bool_attribute(name); }
  std::int32_t int32_attribute(const char* name) const override {
    return call_.int32_attribute(name);
  }
  std::int64_t int64_attribute(const char* name) const override {
    return call_.int64_attribute(name);
  }
  float float_attribute(const char* name) const override { return call_.float_attribute(name); }

 private:
  Array part_of(const Array& array, bool may_be_shared) const;

  Call& call_;
  std::vector<Array> inputs_, outputs_;  // Those that have been read so far.
  std::span<const Index> shape_;
  Index count_ = 1, set_ = 0, input_ = 0, output_ = 0;
};

// Calls task(set) for each set on the team, and then throws what any of them threw.
void for_each_set(Team& team, Index count, const std::function<void(Index)>& task);

}  // namespace jaxops
