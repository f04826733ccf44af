// The right-hand factor is cut into blocks that fit the L2 cache, and each block into panels two
// vectors wide. A tile of the result, a few rows by one or more panels, is summed in registers.
#include "matmul.h"

#include <algorithm>

#include "vector.h"

namespace jaxops {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
#ifndef BD
#define BD 256
#endif
#ifndef BC
#define BC 128
#endif
#ifndef PF
#define PF 16
#endif
constexpr Index kBlockDepth = BD, kBlockCols = BC;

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
  for (int r = 0; r < kRows; ++r) __builtin_prefetch(out[row + r] + col, 1);

  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (Index k = block.a.cols; k > 0; --k, a += a_step, b += b_step) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector scale = broadcast(a[r * a_row_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += scale * load(b + v / 2 * b_panel_stride + v % 2 * kLanes);
      }
    }
    if (PF && kPanels == 1) __builtin_prefetch(b + PF * kPanel);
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
void multiply_strip(const Block& block, Index row, Index col = 0) {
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

// Copies part of b into consecutive panels, with zeros to fill the last.
Panels pack_block(const Factor& b, Range depth, Range cols, float* to) {
  const Index panel_stride = depth.size() * kPanel;
  for (Index col = cols.first; col < cols.last; col += kPanel) {
    float* panel = to + (col - cols.first) * depth.size();
    const Index width = std::min<Index>(kPanel, cols.last - col);
    for (Index k = depth.first; k < depth.last; ++k, panel += kPanel) {
      const float* from = b.at(k, col);
      if (width == kPanel && b.col_stride == 1) {
        store(panel, load(from));
        store(panel + kLanes, load(from + kLanes));
      } else {
        for (Index j = 0; j < kPanel; ++j) panel[j] = j < width ? from[j * b.col_stride] : 0.0f;
      }
    }
  }
  return {to, kPanel, panel_stride};
}

// A packed factor holds all the panels of its first kBlockDepth rows, then those of the next.
Index packed_offset(const Factor& b, Range depth, Index col) {
  return depth.first * round_up(b.cols, kPanel) + col * depth.size();
}

Range depth_from(Index k, const Factor& b) { return {k, std::min(k + kBlockDepth, b.rows)}; }

// How many ranges of columns to cut b into: none wider than a block, and as many for each member.
Index column_parts(const Factor& b, const Team& team) {
  return std::min(round_up(ceil_div(b.cols, kBlockCols), team.size()), ceil_div(b.cols, kPanel));
}

Range column_part(const Factor& b, Index parts, Index part) {
  const Range panels = even_part(ceil_div(b.cols, kPanel), parts, part);
  return {panels.first * kPanel, std::min(panels.last * kPanel, b.cols)};
}

}  // namespace

Floats pack(Team& team, Factor& b) {
  Floats memory = allocate_floats(b.rows * round_up(b.cols, kPanel));
  const Index parts = column_parts(b, team);
  team.run(parts, [&](Index part) {
    const Range cols = column_part(b, parts, part);
    for (Index k = 0; k < b.rows; k += kBlockDepth) {
      const Range depth = depth_from(k, b);
      pack_block(b, depth, cols, memory.get() + packed_offset(b, depth, cols.first));
    }
  });
  b.packed = memory.get();
  return memory;
}

void multiply(Team& team, Matrix out, const Factor& a, const Factor& b, ConstMatrix addend) {
  const Index parts = column_parts(b, team);
  team.run(parts, [&](Index part) {
    alignas(kCacheLine) float buffer[kBlockDepth * kBlockCols];
    const Range cols = column_part(b, parts, part);
    Block block = {{out.data + cols.first, out.rows, cols.size(), out.stride}, addend, a, {}};
    if (addend) block.addend.data += cols.first;
    for (Index k = 0; k < b.rows; k += kBlockDepth) {
      const Range depth = depth_from(k, b);
      block.a.data = a.at(0, k);
      block.a.cols = depth.size();
      block.b = b.packed ? Panels{b.packed + packed_offset(b, depth, cols.first), kPanel,
                                  depth.size() * kPanel}
                         : pack_block(b, depth, cols, buffer);
      multiply_block(block);
      block.addend = block.out;
    }
  });
}

}  // namespace jaxops
