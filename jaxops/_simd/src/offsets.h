// Offsets that cut an array into consecutive ranges.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "matrix.h"

namespace jaxops {

// A caller's offsets, made safe: each is clamped to [0, total], and a decreasing offset is raised
// to the running maximum.
class Offsets {
 public:
  Offsets(View<const std::int32_t> given, Index total) : data_(given.data) {
    const std::int32_t* end = data_ + given.cols;
    if (!given || (*data_ >= 0 && end[-1] <= total && std::is_sorted(data_, end))) return;
    repaired_.assign(data_, end);
    Index highest = 0;
    for (auto& offset : repaired_) offset = highest = std::clamp<Index>(offset, highest, total);
    data_ = repaired_.data();
  }
  Offsets(const Offsets&) = delete;

  const std::int32_t* data() const { return data_; }
  bool were_repaired() const { return !repaired_.empty(); }

 private:
  const std::int32_t* data_;
  std::vector<std::int32_t> repaired_;
};

}  // namespace jaxops
