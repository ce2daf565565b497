// Views of matrices, and room for them whose rows are whole registers.
#pragma once

#include "../../common/multiples.h"
#include "lanes.h"

namespace densedemo::layers {

constexpr int64_t Padded(int64_t width) { return RoundUp(width, kLanes); }

// Rows of floats that start `pitch` floats apart. With a pitch of 0, one row stands for all.
struct Rows {
  float* operator[](int64_t row) const { return values + row * pitch; }
  Rows From(int64_t row, int64_t column = 0) const { return {values + row * pitch + column, pitch}; }

  float* values;
  int64_t pitch;
};

// A matrix that is read one number at a time, so it may lie in memory by rows or by columns.
struct Strided {
  Strided(float* values, int64_t down, int64_t across) : values(values), down(down), across(across) {}
  Strided(Rows rows) : Strided(rows.values, rows.pitch, 1) {}
  Strided From(int64_t row, int64_t column) const { return {values + row * down + column * across, down, across}; }

  float* values;
  int64_t down, across;
};

inline Strided Transposed(Rows rows) { return {rows.values, 1, rows.pitch}; }

inline void CopyRows(Rows to, Rows from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) CopyFloats(to[i], from[i], columns);
}

// Copies `rows` rows of `from` to as many columns of `to`, in squares of four.
inline void CopyTransposed(Rows to, Rows from, int64_t rows, int64_t columns) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const auto at = [](float* place) -> Four& { return *reinterpret_cast<Four*>(place); };
  const int64_t square_rows = rows / 4 * 4, square_columns = columns / 4 * 4;
  for (int64_t i = 0; i < square_rows; i += 4) {
    for (int64_t j = 0; j < square_columns; j += 4) {
      const Four a = at(from[i] + j), b = at(from[i + 1] + j), c = at(from[i + 2] + j), d = at(from[i + 3] + j);
      at(to[j] + i) = low(low(a, c), low(b, d));
      at(to[j + 1] + i) = high(low(a, c), low(b, d));
      at(to[j + 2] + i) = low(high(a, c), high(b, d));
      at(to[j + 3] + i) = high(high(a, c), high(b, d));
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < square_rows ? square_columns : 0; j < columns; ++j) to[j][i] = from[i][j];
  }
}

// Owns rows that are padded to whole registers, and start as zeros.
class Matrix : public Rows {
 public:
  Matrix(int64_t rows, int64_t columns) : room_(rows * Padded(columns)) {
    values = room_.data();
    pitch = Padded(columns);
  }

  Matrix(int64_t rows, int64_t columns, Rows from) : Matrix(rows, columns) { CopyRows(*this, from, rows, columns); }

  Matrix(Matrix&&) = default;

 private:
  AlignedFloats room_;
};

}  // namespace densedemo::layers
