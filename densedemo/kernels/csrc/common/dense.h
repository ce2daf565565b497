// What both cores share of a step's dense half: the verdict, and the step of one dense weight.
#pragma once

#include "rules.h"
#include "wire.h"

namespace densedemo {

// What the checks of a step have found.
struct Findings {
  bool overflowed, stopped;
};

// Copies a part of the summary to the verdict and examines it, with the same part of each check. The part is every
// `stride`-th number from `first`, so that threads can share the work. The gradients are not examined here.
DD_INLINE Findings ExamineChecks(const StepChecks& step, int64_t first, int64_t stride, float* verdict) {
  Findings found{false, step.halted != 0};
  for (int64_t i = first; i < step.summary.count; i += stride) {
    const float value = verdict[kVerdictFields + i] = step.summary.values[i];
    found.overflowed |= i < step.totals && (BitsOf(value) & kMagnitudeBits) >= kInfinityBits;
    found.stopped |= i >= step.totals && i < step.totals + step.stops && value > 0;
  }
  for (int64_t c = 0; c < step.check_count; ++c) {
    const Flags check = step.checks[c];
    for (int64_t i = first; i < check.count; i += stride) found.stopped |= check.values[i];
  }
  return found;
}

// Writes the scale and the fields of the verdict.
DD_INLINE void SetVerdict(const StepChecks& step, Findings found, double squares, float* scale, float* verdict) {
  const float samples = step.summary.values[step.totals + step.stops];
  const bool steps = !found.overflowed && !found.stopped && samples > 0;
  *scale = verdict[kScale] = steps ? 1 / (samples * step.loss_factor) : 0.0f;
  verdict[kOverflowed] = found.overflowed;
  verdict[kStopped] = found.stopped;
  verdict[kSquares] = float(squares);
}

template <typename Rule>
DD_INLINE void StepElement(const Step& step, const DenseWeight& weight, int64_t i) {
  float value = weight.values[i], first = 0, second = 0;
  if constexpr (Rule::kColumnStates > 0) first = weight.first_state[i];
  if constexpr (Rule::kColumnStates > 1) second = weight.second_state[i];
  StepWeight<Rule>(step, weight.gradient[i] * step.scale, value, first, second);
  weight.values[i] = value;
  if constexpr (Rule::kColumnStates > 0) weight.first_state[i] = first;
  if constexpr (Rule::kColumnStates > 1) weight.second_state[i] = second;
}

}  // namespace densedemo
