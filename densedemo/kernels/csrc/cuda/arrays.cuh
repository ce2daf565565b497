// Passes over plain arrays, which involve no table.
#pragma once

#include "../common/wire.h"
#include "exact_sum.cuh"
#include "runtime/quad.cuh"
#include "runtime/stream.cuh"

namespace densedemo {

template <typename Wire>
DD_KERNEL NarrowFloats(int64_t count, const float* __restrict__ values, uint16_t* __restrict__ bits) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) bits[i] = Wire::Narrow(values[i]);
}

template <typename Wire>
DD_KERNEL WidenFloats(int64_t count, const uint16_t* __restrict__ bits, float* __restrict__ values) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) values[i] = Wire::Widen(bits[i]);
}

template <typename Wire>
void Narrow(Stream& stream, const float* values, int64_t count, uint16_t* bits) {
  stream.LaunchOver(NarrowFloats<Wire>, count, values, bits);
}

template <typename Wire>
void Widen(Stream& stream, const uint16_t* bits, int64_t count, float* values) {
  stream.LaunchOver(WidenFloats<Wire>, count, bits, values);
}

// One feature's columns of the packed keys.
struct KeyColumns {
  int first, count;
};

DD_KERNEL CopyKeyColumns(Grid<KeyColumns> grid, const int64_t* packed, int samples, int pitch, int64_t* keys) {
  const auto [columns, team] = grid.Mine();
  for (int64_t i = team.first; i < samples * columns.count; i += team.stride) {
    keys[samples * columns.first + i] = packed[int(i) / columns.count * pitch + columns.first + int(i) % columns.count];
  }
}

inline void UnpackKeys(Stream& stream, const int64_t* packed, int64_t samples, const std::vector<int64_t>& starts,
                       int64_t* keys) {
  JobList<KeyColumns> jobs;
  for (size_t f = 0; f + 1 < starts.size(); ++f) {
    const int count = int(starts[f + 1] - starts[f]);
    jobs.Add({int(starts[f]), count}, Spread::Threads(samples * count));
  }
  stream.Launch(CopyKeyColumns, stream.Upload(jobs), packed, int(samples), int(starts.back()), keys);
}

// Sets `verdict` to NaN if a value is too large or not finite. Without such a value it makes no atomic operation
// there. It adds the values' squares to `squares`, unless that is null.
DD_KERNEL FindTooLarge(Grid<Floats> grid, uint32_t* verdict, ExactSum* squares) {
  const auto [array, team] = grid.Mine();
  bool found = false;
  float own_squares = 0;
  for (int64_t i = int64_t{team.first} * kQuad; i < array.count; i += int64_t{team.stride} * kQuad) {
    const Quad quad = LoadQuad(array.values + i, 0, int(Min<int64_t>(kQuad, array.count - i)));
    DD_UNROLL
    for (int j = 0; j < kQuad; ++j) {
      found |= (BitsOf(quad.at[j]) & kMagnitudeBits) >= kTooLargeBits;
      own_squares += quad.at[j] * quad.at[j];
    }
  }
  if (found) atomicCAS(verdict, 0u, kMagnitudeBits);  // a NaN
  if (squares) squares->AddOverBlock(own_squares);
}

inline Grid<Floats> OverQuads(Stream& stream, const std::vector<Floats>& arrays) {
  JobList<Floats> jobs;
  for (const Floats& array : arrays) jobs.Add(array, Spread::Threads(DivideUp(array.count, kQuad)));
  return stream.Upload(jobs);
}

inline void AllFinite(Stream& stream, const std::vector<Floats>& arrays, float* verdict) {
  stream.Launch(FindTooLarge, OverQuads(stream, arrays), stream.FillBytes(reinterpret_cast<uint32_t*>(verdict), 0, 1),
                static_cast<ExactSum*>(nullptr));
}

}  // namespace densedemo
