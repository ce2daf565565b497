// The dense half of a step: joining its gradients, checking it, and stepping the dense weights.
#pragma once

#include "../common/dense.h"
#include "arrays.h"
#include "rows.h"

namespace densedemo {

// Calls body(array, begin, end) for ranges that cover the elements of all arrays, each of which has a `count`.
template <typename Array, typename Body>
void ForRanges(const Threads& all, const std::vector<Array>& arrays, int64_t cost, Body body) {
  std::vector<int64_t> starts{0};
  for (const Array& array : arrays) starts.push_back(starts.back() + array.count);
  // Within an array, threads split at multiples of this, so the same elements are vectorised on any number of threads.
  constexpr int64_t kBlock = 1024;
  all.Ranges(starts.back(), cost, [&](int64_t begin, int64_t end) {
    for (size_t a = 0; a < arrays.size(); ++a) {
      const auto within = [&](int64_t place) {
        return std::min((std::max<int64_t>(place - starts[a], 0) + kBlock - 1) / kBlock * kBlock, arrays[a].count);
      };
      if (within(begin) < within(end)) body(arrays[a], within(begin), within(end));
    }
  });
}

inline void CopyPieces(const Threads& all, const std::vector<Piece>& pieces) {
  ForRanges(all, pieces, 1, [](const Piece& piece, int64_t begin, int64_t end) {
    piece.from ? std::copy(piece.from + begin, piece.from + end, piece.to + begin)
               : std::fill_n(piece.to + begin, end - begin, 0.0f);
  });
}

// Squares some floats, and in the same pass finds whether any is too large. Only a sum that is not finite can hide one.
inline double SumOfSquares(const float* values, int64_t count, bool& too_large) {
  constexpr int kAtOnce = 4 * kLanes;  // enough sums in flight for an addition's latency
  Lanes lanes[4] = {};
  int64_t i = 0;
  for (; i + kAtOnce <= count; i += kAtOnce) {
    for (int j = 0; j < 4; ++j) lanes[j] += LoadLanes(values + i + j * kLanes) * LoadLanes(values + i + j * kLanes);
  }
  float sum = SumOfLanes((lanes[0] + lanes[1]) + (lanes[2] + lanes[3]));
  for (; i < count; ++i) sum += values[i] * values[i];
  if ((BitsOf(sum) & kMagnitudeBits) >= kInfinityBits) too_large |= AnyTooLarge(values, count);
  return sum;
}

inline void CheckStep(const Threads& all, const StepChecks& step, float* scale, float* verdict) {
  // Blocks of a fixed size make the sum the same on any number of threads.
  constexpr int64_t kBlock = 1 << 14;
  struct Block {
    Floats floats;
    double squares = 0;
    bool too_large = false;
  };
  std::vector<Block> blocks;
  int64_t total = 0;
  for (const Floats* array = step.gradients; array < step.gradients + step.gradient_count; ++array) {
    for (int64_t i = 0; i < array->count; i += kBlock)
      blocks.push_back({{array->values + i, std::min(kBlock, array->count - i)}});
    total += array->count;
  }
  all.Ranges(blocks.size(), total / std::max<int64_t>(blocks.size(), 1), [&](int64_t begin, int64_t end) {
    for (Block* block = blocks.data() + begin; block < blocks.data() + end; ++block)
      block->squares = SumOfSquares(block->floats.values, block->floats.count, block->too_large);
  });
  Findings found = ExamineChecks(step, 0, 1, verdict);
  double squares = 0;
  for (const Block& block : blocks) squares += block.squares, found.overflowed |= block.too_large;
  SetVerdict(step, found, squares, scale, verdict);
}

template <typename Rule>
void StepDense(const Threads& all, const std::vector<DenseWeight>& weights, Step step, const float* scale) {
  if (!(step.scale = *scale)) return;
  ForRanges(all, weights, 2 + 2 * Rule::kColumnStates, [=](const DenseWeight weight, int64_t begin, int64_t end) {
    const Step own = step;  // in registers
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) StepElement<Rule>(own, weight, i);
  });
}

}  // namespace densedemo
