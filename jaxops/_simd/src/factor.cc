#include "factor.h"

#include <algorithm>

namespace jaxops {
namespace {

// These two copy `depth` rows of b, starting at `from`, into a panel. Zeros follow the `width`.
void pack_rows(const float* from, Index row_stride, Index depth, int width, float* panel) {
  const Lanes left = {0, std::min(width, kLanes)}, right = {left.count, width - left.count};
  for (Index k = 0; k < depth; ++k, from += row_stride, panel += kPanel) {
    store(panel, left.load(from));
    store(panel + kLanes, right.load(from));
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

Panels consecutive_panels(const float* data, Range depth) {
  return {data, kPanel, depth.size() * kPanel};
}

// A packed factor holds all the panels of its first kBlockDepth rows, then those of the next.
Index packed_offset(const Factor& b, Range depth, Range cols) {
  return depth.first * round_up(b.cols, kPanel) + cols.first * depth.size();
}

}  // namespace

Panels pack_block(const Factor& b, Range depth, Range cols, float* to) {
  const bool by_rows = b.col_stride == 1;
  // Read in memory order: a few rows across all panels, or a few columns from top to bottom.
  const Index band = by_rows ? 8 : depth.size();
  for (Index first = depth.first; first < depth.last; first += band) {
    const Index rows = std::min(band, depth.last - first);
    for (Index col = cols.first; col < cols.last; col += kPanel) {
      float* panel = to + (col - cols.first) * depth.size() + (first - depth.first) * kPanel;
      const int width = std::min<Index>(kPanel, cols.last - col);
      if (by_rows) {
        pack_rows(b.at(first, col), b.row_stride, rows, width, panel);
      } else {
        pack_columns(b.at(first, col), b.col_stride, rows, width, panel);
      }
    }
  }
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

Panels find_packed_block(const Factor& b, Range depth, Range cols) {
  return consecutive_panels(b.packed + packed_offset(b, depth, cols), depth);
}

}  // namespace jaxops
