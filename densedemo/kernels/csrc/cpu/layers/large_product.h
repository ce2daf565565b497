// The product of two matrices of any size, in blocks that are copied to where the cache holds them.
//
// docs/kernels.md says why this is not oneDNN's sgemm.
#pragma once

#include "../threads.h"
#include "product.h"

namespace densedemo::layers {

// A panel of the right block stays in the first-level cache, and the left block in the second.
constexpr int64_t kBlockInner = kTileColumns > 24 ? 96 : 192, kBlockRows = 96,
                  kBlockColumns = RoundUp(512, kTileColumns);

// Room for a block of the left matrix. Its rows are no power of two apart, so they do not evict each other.
class LeftBlock {
 public:
  explicit LeftBlock(int64_t inner) : room_(kBlockRows, std::min(inner, kBlockInner) + 16) {}

  Rows Fill(Strided from, int64_t rows, int64_t inner) const {
    from.across == 1 ? CopyRows(room_, {from.values, from.down}, rows, inner)
                     : CopyTransposed(room_, {from.values, from.across}, inner, rows);
    return room_;
  }

 private:
  Matrix room_;
};

// Room for a block of the right matrix, as panels that are one tile wide.
class RightBlock {
 public:
  RightBlock(int64_t inner, int64_t columns)
      : height_(std::min(inner, kBlockInner)),
        room_(height_, RoundUp(std::min(columns, kBlockColumns), kTileColumns)) {}

  Rows Panel(int64_t column) const { return {room_.values + column * height_, kTileColumns}; }

  // Columns past the last keep earlier numbers, whose products go unused.
  void Fill(Strided from, int64_t inner, int64_t columns) {
    if (from.across != 1) {
      for (int64_t j = 0; j < columns; j += kTileColumns) {
        const int64_t width = std::min<int64_t>(columns - j, kTileColumns);
        CopyTransposed(Panel(j), {from.From(0, j).values, from.across}, width, inner);
      }
      return;
    }
    const int64_t whole = columns / kTileColumns * kTileColumns;
    for (int64_t first = 0; first < inner; first += kRowsAtOnce) {
      for (int64_t j = 0; j < whole; j += kTileColumns) {
        for (int64_t k = first; k < std::min(first + kRowsAtOnce, inner); ++k) {
          CopyRow(Panel(j)[k], from.From(k, j).values, kTileColumns);
        }
      }
    }
    if (whole < columns) CopyRows(Panel(whole), {from.From(0, whole).values, from.down}, inner, columns - whole);
  }

 private:
  static constexpr int64_t kRowsAtOnce = 4;  // few enough for the processor to prefetch each
  int64_t height_;
  Matrix room_;
};

// Sets out = bias + left * right on one thread, and calls finish(block, rows, columns) for each block of the result.
template <typename Finish>
void MultiplyInBlocks(ProductSize size, Strided left, Strided right, Rows out, Rows bias, Finish finish) {
  LeftBlock lefts(size.inner);
  RightBlock rights(size.inner, size.columns);
  const Matrix edge(kBlockRows, kTileColumns);  // for a last panel that ends inside a register
  for (int64_t j = 0; j < size.columns; j += kBlockColumns) {
    const int64_t columns = std::min(size.columns - j, kBlockColumns);
    const int64_t depths = std::max<int64_t>((size.inner + kBlockInner - 1) / kBlockInner, 1);
    for (int64_t depth = 0; depth < depths; ++depth) {
      const int64_t k = size.inner * depth / depths, inner = size.inner * (depth + 1) / depths - k;
      rights.Fill(right.From(k, j), inner, columns);
      for (int64_t i = 0; i < size.rows; i += kBlockRows) {
        const int64_t rows = std::min(size.rows - i, kBlockRows);
        const Rows block = lefts.Fill(left.From(i, k), rows, inner);
        for (int64_t c = 0; c < columns; c += kTileColumns) {
          const int64_t width = std::min<int64_t>(columns - c, kTileColumns);
          const Rows place = out.From(i, j + c), to = width % kLanes ? Rows(edge) : place;
          if (depth && width % kLanes) CopyRows(edge, place, rows, width);
          Multiply({rows, width, inner}, block, rights.Panel(c), to, depth ? to : bias.From(0, j + c));
          if (width % kLanes) CopyRows(place, edge, rows, width);
        }
        if (depth + 1 == depths) finish(out.From(i, j), rows, columns);
      }
    }
  }
}

// Does the same on all threads. Each takes a rectangle of the result, as square as can be, which copies least.
template <typename Finish>
void MultiplyLarge(const Threads& threads, ProductSize size, Strided left, Strided right, Rows out, const Matrix& bias,
                   Finish finish) {
  const int parts = threads.For(size.rows * Padded(size.columns) * size.inner / kLanes);
  const int64_t panels = (size.columns + kTileColumns - 1) / kTileColumns;
  const auto copied = [&](int across) { return size.rows * across + size.columns * (parts / across); };
  int across = 1;
  for (int other = 2; other <= std::min<int64_t>(parts, panels); ++other) {
    if (parts % other == 0 && copied(other) < copied(across)) across = other;
  }
  threads.Each(parts, [&](int part) {
    const auto row = [&](int64_t n) { return size.rows * n / (parts / across); };
    const auto column = [&](int64_t n) { return std::min(panels * n / across * kTileColumns, size.columns); };
    const int64_t i = row(part / across), j = column(part % across);
    const ProductSize own{row(part / across + 1) - i, column(part % across + 1) - j, size.inner};
    MultiplyInBlocks(own, left.From(i, 0), right.From(0, j), out.From(i, j), {bias.values + j, 0}, finish);
  });
}

inline void MultiplyLarge(const Threads& threads, ProductSize size, Strided left, Strided right, Rows out) {
  MultiplyLarge(threads, size, left, right, out, Matrix(1, size.columns), [](Rows, int64_t, int64_t) {});
}

}  // namespace densedemo::layers
