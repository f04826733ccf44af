#include "factor.h"

#include <algorithm>

#include "halves.h"

namespace jaxops {
namespace {

// These copy `depth` rows of b, starting at `from`, into a panel. Columns past `width` get 0.
template <class T>
void pack_rows(const T* from, Index row_stride, Index depth, int width, float* panel) {
  const int left = std::min(width, kLanes), right = width - left;
  for (Index k = 0; k < depth; ++k, from += row_stride, panel += kPanel) {
    store(panel, left == kLanes ? load(from) : load_first(from, left));
    store(panel + kLanes, right == kLanes ? load(from + left) : load_first(from + left, right));
  }
}

void pack_columns(const float* from, Index col_stride, Index depth, int width, float* panel) {
  if (width < kPanel) std::fill_n(panel, depth * kPanel, 0.0f);
  const Index whole_cols = width / 4 * 4, whole_rows = depth / 4 * 4;
  for (Index j = 0; j < whole_cols; j += 4) {
    for (Index k = 0; k < whole_rows; k += 4) {
      transpose_4x4(from + j * col_stride + k, col_stride, panel + k * kPanel + j, kPanel);
    }
  }
  for (Index j = 0; j < width; ++j) {
    for (Index k = j < whole_cols ? whole_rows : 0; k < depth; ++k) {
      panel[k * kPanel + j] = from[j * col_stride + k];
    }
  }
}

template <class Half>
void pack_columns(const Half* from, Index col_stride, Index depth, int width, float* panel) {
  alignas(kCacheLine) float wide[kPanel][kBlockDepth];
  for (int j = 0; j < width; ++j) load_row(wide[j], from + j * col_stride, depth);
  pack_columns(static_cast<const float*>(wide[0]), kBlockDepth, depth, width, panel);
}

Panels<float> consecutive_panels(const float* data, Range depth) {
  return {data, kPanel, depth.size() * kPanel};
}

// A packed factor holds all the panels of its first kBlockDepth rows, then those of the next.
Index packed_offset(const Factor& b, Range depth, Range cols) {
  return depth.first * round_up(b.cols, kPanel) + cols.first * depth.size();
}

template <class T>
void pack_panels(const Factor& b, Range depth, Range cols, float* to) {
  const bool by_rows = b.col_stride == 1;
  // Read in memory order: a few rows across all panels, or a few columns from top to bottom.
  const Index band = by_rows ? 8 : depth.size();
  for (Index first = depth.first; first < depth.last; first += band) {
    const Index rows = std::min(band, depth.last - first);
    for (Index col = cols.first; col < cols.last; col += kPanel) {
      float* panel = to + (col - cols.first) * depth.size() + (first - depth.first) * kPanel;
      const int width = std::min<Index>(kPanel, cols.last - col);
      if (by_rows) {
        pack_rows(b.at<T>(first, col), b.row_stride, rows, width, panel);
      } else {
        pack_columns(b.at<T>(first, col), b.col_stride, rows, width, panel);
      }
    }
  }
}

}  // namespace

Panels<float> pack_block(const Factor& b, Range depth, Range cols, float* to) {
  with_float_type(b.type, [&]<class T>(T) { pack_panels<T>(b, depth, cols, to); });
  return consecutive_panels(to, depth);
}

Floats pack(Team& team, Factor& b) {
  Floats memory = allocate_floats(b.rows * round_up(b.cols, kPanel));
  const ColumnParts parts(b, team, kBlockCols);
  team.run(parts.count, [&](Index part) {
    for (Index k = 0; k < b.rows; k += kBlockDepth) {
      const Range depth = {k, std::min(k + kBlockDepth, b.rows)}, cols = parts[part];
      pack_block(b, depth, cols, memory.get() + packed_offset(b, depth, cols));
    }
  });
  b.packed = memory.get();
  return memory;
}

Panels<float> find_packed_block(const Factor& b, Range depth, Range cols) {
  return consecutive_panels(b.packed + packed_offset(b, depth, cols), depth);
}

}  // namespace jaxops
