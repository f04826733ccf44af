// The right-hand factor is cut into blocks that fit the L2 cache, and each block into panels two
// vectors wide. A tile of the result, a few rows by one or more panels, is summed in registers.
#include "matmul.h"

#include <algorithm>

#include "vector.h"

namespace jaxops {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
constexpr Index kBlockDepth = 256, kBlockCols = 128;
constexpr Index kPrefetchRows = 16;
constexpr Index kStreamDepth = 16;
constexpr Index kLongestStrideInPlace = 640;

// Part of a right-hand factor: element (k, j) is in row k of panel j / kPanel.
struct Panels {
  const float* data;
  Index row_stride, panel_stride;
};

// The operands of a product over one block.
struct Block {
  Matrix out;
  ConstMatrix addend;
  Factor a;
  Panels b;
};

template <int kRows, int kPanels>
void multiply_tile(const Block& block, Index row, Index col) {
  constexpr int kVectors = 2 * kPanels;
  const float* a = block.a.at(row, 0);
  const float* b = block.b.data + col / kPanel * block.b.panel_stride;
  const Index a_row_stride = block.a.row_stride, a_step = block.a.col_stride;
  const Index b_panel_stride = block.b.panel_stride, b_step = block.b.row_stride;
  const Matrix out = block.out;
  const ConstMatrix addend = block.addend;

#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) prefetch(out[row + r], col);

  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (Index k = block.a.cols; k > 0; --k, a += a_step, b += b_step) {
    // The sums leave room for only the shorter side of the tile in registers, so that is inside.
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int r = kRows < kVectors ? n % kRows : n / kVectors;
      const int v = kRows < kVectors ? n / kRows : n % kVectors;
      sums[r][v] +=
          broadcast(a[r * a_row_stride]) * load(b + v / 2 * b_panel_stride + v % 2 * kLanes);
    }
    if (kPanels == 1) prefetch(b, kPrefetchRows * b_step);
  }

  if (col + kPanels * kPanel <= out.cols) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Index j = col + v * kLanes;
        store(out[row + r] + j, addend ? sums[r][v] + load(addend[row + r] + j) : sums[r][v]);
      }
    }
    return;
  }
  // The tile overhangs the last column.
  float tile[kRows][kVectors * kLanes];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(tile[r] + v * kLanes, sums[r][v]);
  }
  for (int r = 0; r < kRows; ++r) {
    for (Index j = col; j < out.cols; ++j) {
      out[row + r][j] = addend ? tile[r][j - col] + addend[row + r][j] : tile[r][j - col];
    }
  }
}

// Covers kRows rows from `col` on. Few rows need wide tiles to keep enough sums in flight.
template <int kRows, int kPanels = kRows == 1               ? 4
                                   : 2 * kRows <= kTileRows ? 2
                                                            : 1>
[[gnu::noinline]] void multiply_strip(const Block& block, Index row, Index col = 0) {
  for (; col + (kPanels - 1) * kPanel < block.out.cols; col += kPanels * kPanel) {
    multiply_tile<kRows, kPanels>(block, row, col);
  }
  if constexpr (kPanels > 1) multiply_strip<kRows, kPanels / 2>(block, row, col);
}

template <int kRows = kTileRows>
void multiply_rows(const Block& block, Range rows) {
  if (rows.size() == kRows) return multiply_strip<kRows>(block, rows.first);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(block, rows);
}

void multiply_block(const Block& block) {
  // Strips of even height: 16 rows run faster as 5 + 5 + 6 than as 6 + 6 + 4.
  const Index rows = block.out.rows, strips = ceil_div(rows, kTileRows);
  for (Index strip = 0; strip < strips; ++strip) {
    multiply_rows(block, even_part(rows, strips, strip));
  }
}

Panels packed_panels(const float* data, Range depth) {
  return {data, kPanel, depth.size() * kPanel};
}

// These two copy `depth` rows of b, starting at `from`, into one whole panel.
void pack_rows(const float* from, Index row_stride, Index depth, float* panel) {
  for (Index k = 0; k < depth; ++k, from += row_stride, panel += kPanel) {
    store(panel, load(from));
    store(panel + kLanes, load(from + kLanes));
  }
}

void pack_columns(const float* from, Index col_stride, Index depth, float* panel) {
  for (Index j = 0; j < kPanel; j += 4) {
    for (Index k = 0; k < depth; k += 4) {
      transpose_4x4(from + j * col_stride + k, col_stride, panel + k * kPanel + j, kPanel);
    }
  }
}

// Copies part of b into consecutive panels, with zeros to fill the last.
Panels pack_block(const Factor& b, Range depth, Range cols, float* to) {
  const bool by_rows = b.col_stride == 1;
  // Go along memory: a few rows across all panels, or all the way down a few columns.
  const Index band = by_rows ? 8 : depth.size();
  for (Index first = depth.first; first < depth.last; first += band) {
    const Index rows = std::min(band, depth.last - first);
    for (Index col = cols.first; col < cols.last; col += kPanel) {
      float* panel = to + (col - cols.first) * depth.size() + (first - depth.first) * kPanel;
      const Index width = std::min<Index>(kPanel, cols.last - col);
      const Index whole = width < kPanel ? 0 : by_rows ? rows : rows / 4 * 4;
      if (by_rows) {
        pack_rows(b.at(first, col), b.row_stride, whole, panel);
      } else {
        pack_columns(b.at(first, col), b.col_stride, whole, panel);
      }
      std::fill(panel + whole * kPanel, panel + rows * kPanel, 0.0f);
      for (Index k = whole; k < rows; ++k) {
        for (Index j = 0; j < width; ++j) panel[k * kPanel + j] = *b.at(first + k, col + j);
      }
    }
  }
  return packed_panels(to, depth);
}

// A packed factor holds all the panels of its first kBlockDepth rows, then those of the next.
Index packed_offset(const Factor& b, Range depth, Index col) {
  return depth.first * round_up(b.cols, kPanel) + col * depth.size();
}

// How many ranges of columns to cut b into: as many for each member of the team.
Index column_parts(const Factor& b, const Team& team, Index widest) {
  return std::min(round_up(ceil_div(b.cols, widest), team.size()), ceil_div(b.cols, kPanel));
}

Range column_part(const Factor& b, Index parts, Index part) {
  const Range panels = even_part(ceil_div(b.cols, kPanel), parts, part);
  return {panels.first * kPanel, std::min(panels.last * kPanel, b.cols)};
}

}  // namespace

Floats pack(Team& team, Factor& b) {
  Floats memory = allocate_floats(b.rows * round_up(b.cols, kPanel));
  const Index parts = column_parts(b, team, kBlockCols);
  team.run(parts, [&](Index part) {
    const Range cols = column_part(b, parts, part);
    for (Index k = 0; k < b.rows; k += kBlockDepth) {
      const Range depth = {k, std::min(k + kBlockDepth, b.rows)};
      pack_block(b, depth, cols, memory.get() + packed_offset(b, depth, cols.first));
    }
  });
  b.packed = memory.get();
  return memory;
}

void multiply(Team& team, Matrix out, const Factor& a, const Factor& b, ConstMatrix addend) {
  // Packing costs more than it saves if b is read only once, or if its rows are close together.
  const bool in_place = !b.packed && b.col_stride == 1;
  const bool streamed = in_place && out.rows <= kTileRows;
  const bool read_in_place = streamed || (in_place && b.row_stride <= kLongestStrideInPlace);
  // A stream is fastest along whole rows, a few at a time.
  const Index block_depth = streamed ? kStreamDepth : kBlockDepth;
  const Index parts = column_parts(b, team, streamed ? b.cols : kBlockCols);

  team.run(parts, [&](Index part) {
    alignas(kCacheLine) float buffer[kBlockDepth * kBlockCols];
    const Range cols = column_part(b, parts, part);
    // Only whole panels can be read in place.
    const Index split = cols.first + (read_in_place ? cols.size() / kPanel * kPanel : 0);

    for (Index k = 0; k < b.rows; k += block_depth) {
      const Range depth = {k, std::min(k + block_depth, b.rows)};
      const auto multiply_columns = [&](Range range, Panels panels) {
        const ConstMatrix so_far = k == 0 ? addend : out;
        multiply_block({.out = out.columns(range),
                        .addend = so_far ? so_far.columns(range) : so_far,
                        .a = a.columns(depth),
                        .b = panels});
      };
      const Range direct = {cols.first, split}, rest = {split, cols.last};
      if (direct.size() > 0) multiply_columns(direct, {b.at(k, cols.first), b.row_stride, kPanel});
      if (rest.size() == 0) continue;
      multiply_columns(rest, b.packed
                                 ? packed_panels(b.packed + packed_offset(b, depth, split), depth)
                                 : pack_block(b, depth, rest, buffer));
    }
  });
}

}  // namespace jaxops
