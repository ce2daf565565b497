// The dense half of a step: joining its gradients, checking it, and stepping the dense weights.
#pragma once

#include "../common/dense.h"
#include "arrays.h"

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

inline void CheckStep(const Threads& all, const StepChecks& step, float* scale, float* verdict) {
  float probe;
  AllFinite(all, {step.gradients, step.gradients + step.gradient_count}, &probe);
  Findings found = ExamineChecks(step, 0, 1, verdict);
  found.overflowed |= probe != 0;
  SetVerdict(step, found, scale, verdict);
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
