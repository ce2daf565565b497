// The softmax of a row of scores that is padded to whole registers.
#pragma once

#include <cmath>

#include "lanes.h"

namespace densedemo::layers {

// Gives the numbers between a row's end and that of its last register this value.
inline void FillPadding(float* row, int64_t count, float value) {
  for (int64_t j = count; j % kLanes; ++j) row[j] = value;
}

// Turns scores into their shares of a softmax, with zeros in the padding, and returns the logarithm of its divisor.
// The score `further` takes part without being in the row. A score of minus infinity gets no share at all.
inline float Softmax(float* row, int64_t count, float further = -INFINITY) {
  FillPadding(row, count, -INFINITY);
  Lanes highest_of_lanes = Lanes{} + further, sums = {};
  for (int64_t j = 0; j < count; j += kLanes) {
    const Lanes scores = LoadLanes(row + j);
    highest_of_lanes = scores > highest_of_lanes ? scores : highest_of_lanes;
  }
  float highest = further;
  for (int j = 0; j < kLanes; ++j) highest = std::max(highest, float(highest_of_lanes[j]));
  for (int64_t j = 0; j < count; j += kLanes) {
    const Lanes below = LoadLanes(row + j) - highest, raised = below == -INFINITY ? Lanes{} : Exp(below);
    StoreLanes(row + j, raised);
    sums += raised;
  }
  const float sum = SumOfLanes(sums) + std::exp(further - highest);
  for (int64_t j = 0; j < count; j += kLanes) StoreLanes(row + j, LoadLanes(row + j) * (1 / sum));
  return highest + std::log(sum);
}

}  // namespace densedemo::layers
