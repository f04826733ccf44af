#include "sets.h"

#include <algorithm>
#include <exception>

namespace jaxops {

Sets::Sets(Call& call) : call_(call) {
  inputs_.reserve(16), outputs_.reserve(8);  // Enough for most cells.
  inputs_.push_back(call.input()), outputs_.push_back(call.output());
  const Index axes = std::max<Index>(std::ssize(inputs_[0].shape) - 2, 0);
  require(axes <= std::ssize(outputs_[0].shape), "the axes of a vmap");
  shape_ = outputs_[0].shape.first(axes);
  for (Index length : shape_) count_ *= length;
}

Array Sets::input() {
  if (input_ == std::ssize(inputs_)) inputs_.push_back(call_.input());
  return part_of(inputs_[input_++], /*may_be_shared=*/true);
}

Array Sets::output() {
  if (output_ == std::ssize(outputs_)) outputs_.push_back(call_.output());
  return part_of(outputs_[output_++], /*may_be_shared=*/false);
}

Array Sets::part_of(const Array& array, bool may_be_shared) const {
  if (!array.data || shape_.empty()) return array;
  require(array.shape.size() > shape_.size(), "the axes of a vmap");
  Index part = 0, parts = 1;
  for (Index axis = std::ssize(shape_) - 1, rest = set_; axis >= 0; rest /= shape_[axis--]) {
    const Index length = array.shape[axis];
    require(length == shape_[axis] || (length == 1 && may_be_shared), "the axes of a vmap");
    if (length > 1) part += rest % length * parts;
    parts *= length;
  }
  if (parts == 1) return array;
  const Index rows = array.rows / parts;
  return {array.bytes(part * rows), array.type, rows, array.cols, array.item_size};
}

void for_each_set(Team& team, Index count, const std::function<void(Index)>& task) {
  if (count == 1) return task(0);
  std::vector<std::exception_ptr> errors(count);
  team.run(count, [&](Index set) {
    try {
      task(set);
    } catch (...) {
      errors[set] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace jaxops
