// A blocked matrix product (GEMM). The outer loop is over blocks of the right-hand factor (see
// factor.h), and the next is over strips of a few output rows. The microkernel sums one tile, which
// is one or more panels of a strip, in registers.
#include "matmul.h"

#include <algorithm>

#include "halves.h"
#include "vector.h"

namespace jaxops {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
constexpr Index kPrefetchRows = 16;    // The prefetch distance within a panel.
constexpr Index kPrefetchBytes = 256;  // And along the rows of a block that is read only once.
constexpr Index kStreamDepth = 16;     // The depth of a block that one or two rows read.
constexpr Index kLongestStrideInPlace = 640;  // Rows further apart than this are packed.
constexpr Index kNarrowestInBands = 256;      // Fewer columns of floats are faster in tiles.
constexpr Index kWidestInBands = 2048;        // The sums of so many columns stay in the L1 cache.

// Few rows need a wide tile to keep enough sums in flight.
constexpr int panels_in_tile(int rows) { return rows == 1 ? 4 : 2 * rows <= kTileRows ? 2 : 1; }

// The operands of a product over one block.
template <class T>
struct Block {
  Matrix out;
  ConstMatrix addend;
  Factor a;
  Panels<T> b;
  bool is_streamed = false;    // No later strip reads b.
  View<const char> next = {};  // The bytes of b that will be packed after this block.
};

// The loops over the tile are unrolled so that each sum has a register of its own.
template <int kRows, int kPanels, class T>
void multiply_tile(const Block<T>& block, Index row, Index col) {
  constexpr int kVectors = 2 * kPanels, kAhead = kPrefetchBytes / sizeof(T);
  const float* a = block.a.at(row, 0);
  const T* b = block.b.data + col / kPanel * block.b.panel_stride;
  const Index a_row_stride = block.a.row_stride, a_step = block.a.col_stride;
  const Index b_panel_stride = block.b.panel_stride, b_step = block.b.row_stride;
  const Index depth = block.a.cols;
  const Matrix out = block.out;
  const ConstMatrix addend = block.addend;
  const bool is_streamed = block.is_streamed;
  // Each of the first tiles fetches one cache line of every row of the next block.
  const Index line = (row / kRows * ceil_div(out.cols, kPanel) + col / kPanel) * kCacheLine;
  const char* const next = line < block.next.cols ? block.next.data + line : nullptr;
  const Index next_stride = block.next.stride;

#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int j = 0; j < kPanels * kPanel; j += kFloatsPerLine) prefetch(out[row + r], col + j);
  }

  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (Index k = depth; k > 0; --k, a += a_step, b += b_step) {
    // Beside the sums, only the tile's shorter side fits in registers, so that side varies fastest.
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int r = kRows < kVectors ? n % kRows : n / kVectors;
      const int v = kRows < kVectors ? n / kRows : n % kVectors;
      sums[r][v] +=
          broadcast(a[r * a_row_stride]) * load(b + v / 2 * b_panel_stride + v % 2 * kLanes);
    }
    if (next) prefetch<kToL2>(next, (depth - k) * next_stride);
    if (kPanels == 1 && is_streamed) {
      for (int j = 0; j < kPanel; j += kCacheLine / sizeof(T)) prefetch(b, kAhead + j);
    } else if (kPanels == 1) {
      prefetch(b, kPrefetchRows * b_step);
    }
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
    for_each_vector(out.cols - col, [&](Lanes at) {
      const Vector sum = at.load(tile[r]);
      at.store(out[row + r] + col, addend ? sum + at.load(addend[row + r] + col) : sum);
    });
  }
}

// Computes kRows rows from column `col` on, with narrower tiles for the last columns.
template <int kRows, int kPanels = panels_in_tile(kRows), class T>
[[gnu::noinline]] void multiply_strip(const Block<T>& block, Index row, Index col = 0) {
  for (; col + (kPanels - 1) * kPanel < block.out.cols; col += kPanels * kPanel) {
    multiply_tile<kRows, kPanels>(block, row, col);
  }
  if constexpr (kPanels > 1) multiply_strip<kRows, kPanels / 2>(block, row, col);
}

// Dispatches to the `multiply_strip` that is compiled for this many rows.
template <int kRows, class T>
void multiply_rows(const Block<T>& block, Range rows) {
  if (rows.size() == kRows) return multiply_strip<kRows>(block, rows.first);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(block, rows);
}

template <class T>
void multiply_block(const Block<T>& block) {
  // Balance the strips' heights: 16 rows run faster as 5 + 5 + 6 than as 6 + 6 + 4.
  const Index rows = block.out.rows, strips = ceil_div(rows, kTileRows);
  for (Index strip = 0; strip < strips; ++strip) {
    multiply_rows<kTileRows>(block, even_part(rows, strips, strip));
  }
}

// One product's operands, from which its blocks are cut.
struct Product {
  template <class T>
  Block<T> block(Range depth, Range cols, Panels<T> panels) const {
    const ConstMatrix so_far = depth.first == 0 ? addend : out;
    return {out.columns(cols), so_far ? so_far.columns(cols) : so_far, a.columns(depth), panels};
  }

  const Matrix& out;
  const Factor &a, &b;
  const ConstMatrix& addend;
};

// Not inlined, so that only this path has a large stack frame.
[[gnu::noinline]] void pack_and_multiply(const Product& p, Range depth, Range cols) {
  alignas(kCacheLine) float buffer[kBlockDepth * kBlockCols];
  Block block = p.block(depth, cols, pack_block(p.b, depth, cols, buffer));
  const bool is_last = depth.last == p.b.rows;
  const Index row = is_last ? 0 : depth.last, col = is_last ? cols.last : cols.first;
  if (p.b.col_stride == 1 && col < p.b.cols) {
    with_float_type(p.b.type, [&]<class T>(T) {
      const Index size = sizeof(T), width = std::min(cols.size(), p.b.cols - col);
      block.next = {reinterpret_cast<const char*>(p.b.at<T>(row, col)), 0, width * size,
                    p.b.row_stride * size};
    });
  }
  multiply_block(block);
}

template <class T>
void multiply_in_place(const Product& p, Range depth, Range cols) {
  // Pack a partial last panel, because reading it in place would overrun the row.
  const Range whole = {cols.first, cols.first + cols.size() / kPanel * kPanel};
  const Panels<T> panels = {p.b.at<T>(depth.first, cols.first), p.b.row_stride, kPanel};
  Block block = p.block(depth, whole, panels);
  block.is_streamed = p.out.rows <= kTileRows;
  multiply_block(block);
  if (whole.last < cols.last) pack_and_multiply(p, depth, {whole.last, cols.last});
}

// The task that takes this one's place if each member runs its own share in reverse.
Index mirrored(Index task, Index count, Index members) {
  if (members == 1) return count - 1 - task;
  const Range share = even_part(count, members, ((task + 1) * members - 1) / count);
  return share.first + share.last - 1 - task;
}

}  // namespace

void multiply(Team& team, const Matrix& out, const Factor& a, const Factor& b,
              const ConstMatrix& addend, bool from_the_right) {
  const bool is_float = b.type == kTypeOf<float>;
  const bool suits_tiles = is_float && b.col_stride == 1 && b.cols < kNarrowestInBands;
  if (out.rows <= kFewRows && a.col_stride == 1 && !b.packed && !suits_tiles) {
    const ColumnParts parts(b, team, kWidestInBands);
    return team.run(parts.count, [&](Index n) { multiply_few_rows(out, a, b, addend, parts[n]); });
  }

  // Packing costs more than it saves if b is read only once, or if its rows are close together.
  const bool row_major = !b.packed && b.col_stride == 1;
  const bool read_once = row_major && out.rows <= kTileRows;
  // Unpacked, 16-bit rows are half as far apart, but each strip must widen them again.
  const bool is_close =
      is_float ? b.row_stride <= kLongestStrideInPlace
               : b.row_stride <= 2 * kLongestStrideInPlace && out.rows <= 4 * kTileRows;
  const bool in_place = read_once || (row_major && is_close);
  // If b is read only once, streaming a few whole rows at a time is fastest.
  // More rows of a need a deeper block to repay loading and storing their sums.
  const Index stream_depth = kStreamDepth * (out.rows > 4 ? 4 : out.rows > 2 ? 2 : 1);
  const Index block_depth = read_once ? stream_depth : kBlockDepth;
  const ColumnParts parts(b, team, read_once ? b.cols : kBlockCols);

  const Product product = {out, a, b, addend};
  const Index members = team.size();
  team.run(parts.count, [&](Index task) {
    const Index part = from_the_right ? mirrored(task, parts.count, members) : task;
    for (Index k = 0; k < b.rows; k += block_depth) {
      const Range depth = {k, std::min(k + block_depth, b.rows)}, cols = parts[part];
      if (b.packed) {
        multiply_block(product.block(depth, cols, find_packed_block(b, depth, cols)));
      } else if (in_place) {
        with_float_type(b.type, [&]<class T>(T) { multiply_in_place<T>(product, depth, cols); });
      } else {
        pack_and_multiply(product, depth, cols);
      }
    }
  });
}

void multiply_and_round(Team& team, const Array& out, const Factor& a, const Factor& b) {
  const ColumnParts parts(b, team, kBlockCols);
  team.run(parts.count, [&](Index part) {
    alignas(kCacheLine) float buffer[kBlockDepth * kBlockCols], sums[kTileRows * kBlockCols];
    const Range cols = parts[part];
    Block<float> block = {
        {sums, 0, cols.size(), kBlockCols}, {}, a, pack_block(b, {0, b.rows}, cols, buffer)};
    for (Index row = 0; row < out.rows; row += kTileRows) {
      block.out.rows = std::min<Index>(kTileRows, out.rows - row);
      block.a.data = a.at(row, 0);
      multiply_block(block);
      with_float_type(out.type, [&]<class T>(T) {
        for (Index r = 0; r < block.out.rows; ++r) {
          store_row(out.as<T>()[row + r] + cols.first, block.out[r], cols.size());
        }
      });
    }
  });
}

}  // namespace jaxops
