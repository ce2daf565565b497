// Four consecutive floats of a row, in one 16-byte access where the row's address allows.
// The arithmetic is the same either way, so results do not depend on alignment.
#pragma once

#include "grid.cuh"

namespace densedemo {

struct Quad {
  float at[kQuad];
};

DD_DEVICE bool IsWhole(const float* first, int columns_left) {
  return columns_left >= kQuad && reinterpret_cast<uintptr_t>(first) % sizeof(float4) == 0;
}

// Columns past the width read 0.
DD_DEVICE Quad LoadQuad(const float* row, int column, int width) {
  if (IsWhole(row + column, width - column)) {
    const float4 whole = *reinterpret_cast<const float4*>(row + column);
    return {{whole.x, whole.y, whole.z, whole.w}};
  }
  Quad quad;
  DD_UNROLL
  for (int j = 0; j < kQuad; ++j) quad.at[j] = column + j < width ? row[column + j] : 0.0f;
  return quad;
}

DD_DEVICE void StoreQuad(float* row, int column, int width, const Quad& quad) {
  if (IsWhole(row + column, width - column)) {
    // nvcc would split a plain assignment into four stores.
    __stwb(reinterpret_cast<float4*>(row + column), float4{quad.at[0], quad.at[1], quad.at[2], quad.at[3]});
    return;
  }
  DD_UNROLL
  for (int j = 0; j < kQuad; ++j) {
    if (column + j < width) row[column + j] = quad.at[j];
  }
}

DD_DEVICE Quad QuadOf(float value) { return {{value, value, value, value}}; }

DD_DEVICE void AddQuad(Quad& sum, const Quad& quad, float weight) {
  DD_UNROLL
  for (int j = 0; j < kQuad; ++j) sum.at[j] += weight * quad.at[j];
}

DD_DEVICE Quad ScaleQuad(Quad quad, float factor) {
  DD_UNROLL
  for (int j = 0; j < kQuad; ++j) quad.at[j] *= factor;
  return quad;
}

DD_DEVICE void CopyRow(const Team& team, float* to, const float* from, int width) {
  for (int column = team.first_column(); column < width; column += team.column_stride()) {
    StoreQuad(to, column, width, LoadQuad(from, column, width));
  }
}

}  // namespace densedemo
