// The product of two matrices that are small enough to stay in the cache.
//
// Every element is summed in the order of the inner axis, so it does not depend on how rows are divided among calls.
#pragma once

#include <array>
#include <utility>

#include "matrix.h"

#define DD_UNROLLED _Pragma("GCC unroll 8")

namespace densedemo::layers {

struct ProductSize {
  int64_t rows, columns, inner;
};

// A tile's sums, one row of the right matrix and one number of the left must fit in the registers together.
#if defined(__AVX512F__) || defined(DD_AS_IF_AVX512) || defined(__aarch64__)
constexpr int kSums = 24, kTileRegisters = 4;
#else
constexpr int kSums = 12, kTileRegisters = 3;
#endif
constexpr int kTileRows = kSums / kTileRegisters, kTileColumns = kTileRegisters * kLanes;

// The matrices of a product, from the next tile on.
struct Cursor {
  Strided left;
  Rows right, start, out;
};

// Computes `tiles` tiles below each other, and moves the cursor past them.
template <int kRows, int kRegisters>
void MultiplyTiles(int64_t tiles, int64_t inner, Cursor& cursor) {
  auto [left, right, start, out] = cursor;
  for (; tiles; --tiles, left = left.From(kRows, 0), start = start.From(kRows), out = out.From(kRows)) {
    Lanes sums[kRows][kRegisters];
    DD_UNROLLED for (int i = 0; i < kRows; ++i) {
      DD_UNROLLED for (int j = 0; j < kRegisters; ++j) sums[i][j] =
          start.values ? LoadLanes(start[i] + j * kLanes) : Lanes{};
    }
    // A long tile gives the next one's results the time to arrive from memory.
    if (inner * kSums > 1200) {
      DD_UNROLLED for (int i = kRows; i < 2 * kRows; ++i) {
        __builtin_prefetch(out[i] + 15, 1);
        __builtin_prefetch(out[i] + kRegisters * kLanes - 1, 1);
      }
    }
    const float *factors = left.values, *row = right.values;
#pragma GCC unroll 2
    for (int64_t k = inner; k; --k, factors += left.across, row += right.pitch) {
      DD_UNROLLED for (int i = 0; i < kRows; ++i) {
        DD_UNROLLED for (int j = 0; j < kRegisters; ++j) {
          // GCC would round twice in a loop with few sums, and a product would then depend on how threads divide its
          // rows. In a large tile it rounds once by itself, and an explicit instruction would make it spill registers.
          if constexpr (kRows * kRegisters <= 4) {
            sums[i][j] = AddProduct(sums[i][j], factors[i * left.down], LoadLanes(row + j * kLanes));
          } else {
            sums[i][j] += factors[i * left.down] * LoadLanes(row + j * kLanes);
          }
        }
      }
    }
    DD_UNROLLED for (int i = 0; i < kRows; ++i) {
      DD_UNROLLED for (int j = 0; j < kRegisters; ++j) StoreLanes(out[i] + j * kLanes, sums[i][j]);
    }
  }
  cursor = {left, right, start, out};
}

// Computes a panel that is so many registers wide. Its tiles are about equally tall, because one of a row or two would
// wait for its own sums.
template <int kRegisters, size_t... kLower>
void MultiplyPanel(ProductSize size, Cursor cursor, std::index_sequence<kLower...>) {
  static constexpr std::array kOfHeight{MultiplyTiles<kLower + 1, kRegisters>...};
  const uint32_t rows = uint32_t(size.rows), tiles = (rows + kOfHeight.size() - 1) / kOfHeight.size();
  const uint32_t height = rows / tiles, taller = rows % tiles;
  if (taller) kOfHeight[height](taller, size.inner, cursor);
  kOfHeight[height - 1](tiles - taller, size.inner, cursor);
}

template <int kRegisters>
void MultiplyPanel(int64_t registers, ProductSize size, const Cursor& cursor) {
  if constexpr (kRegisters > 1) {
    if (registers < kRegisters) return MultiplyPanel<kRegisters - 1>(registers, size, cursor);
  }
  MultiplyPanel<kRegisters>(size, cursor, std::make_index_sequence<std::min(kSums / kRegisters, 8)>());
}

// Sets out = start + left * right, where `start` may be `out` itself, a bias, or nothing. The rows of all but `left`
// must be padded to whole registers.
inline void Multiply(ProductSize size, Strided left, Rows right, Rows out, Rows start = {}) {
  for (int64_t j = 0, rest = Padded(size.columns) / kLanes; rest && size.rows;) {
    // A panel of one register is slow, so the last two share the registers evenly.
    const int64_t registers = rest == kTileRegisters + 1 ? rest / 2 : std::min<int64_t>(rest, kTileRegisters);
    const Cursor cursor{left, right.From(0, j), start.values ? start.From(0, j) : start, out.From(0, j)};
    MultiplyPanel<kTileRegisters>(registers, size, cursor);
    j += registers * kLanes;
    rest -= registers;
  }
}

}  // namespace densedemo::layers
