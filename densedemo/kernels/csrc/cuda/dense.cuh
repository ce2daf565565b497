// The dense half of a step: joining its gradients, checking it, and stepping the dense weights. The number of launches
// does not depend on the number of weights.
#pragma once

#include "../common/dense.h"
#include "arrays.cuh"

namespace densedemo {

// A thread for every few elements of each array, which has a `count`.
template <typename Array>
Grid<Array> OverElements(Stream& stream, const std::vector<Array>& arrays) {
  JobList<Array> jobs;
  for (const Array& array : arrays) jobs.Add(array, Spread::Threads(array.count));
  return stream.Upload(jobs);
}

DD_KERNEL CopyFloats(Grid<Piece> grid) {
  const auto [piece, team] = grid.Mine();
  for (int64_t i = team.first; i < piece.count; i += team.stride) piece.to[i] = piece.from ? piece.from[i] : 0.0f;
}

inline void CopyPieces(Stream& stream, const std::vector<Piece>& pieces) {
  stream.Launch(CopyFloats, OverElements(stream, pieces));
}

// What the kernels of one check add up.
struct StepTotals {
  uint32_t overflowed, stopped;
  ExactSum squares;
};

// Runs as one block.
DD_KERNEL WriteVerdict(StepChecks step, StepTotals* totals, float* scale, float* verdict) {
  const Findings own = ExamineChecks(step, threadIdx.x, kBlock, verdict);
  if (own.overflowed) atomicExch(&totals->overflowed, 1u);
  if (own.stopped) atomicExch(&totals->stopped, 1u);
  __syncthreads();
  if (threadIdx.x != 0) return;
  const Findings all{LoadRelaxed(&totals->overflowed) != 0, LoadRelaxed(&totals->stopped) != 0};
  SetVerdict(step, all, totals->squares.Total(), scale, verdict);
}

inline void CheckStep(Stream& stream, StepChecks step, float* scale, float* verdict) {
  step.checks = stream.Upload(std::vector<Flags>(step.checks, step.checks + step.check_count));
  const Grid<Floats> gradients = OverQuads(stream, {step.gradients, step.gradients + step.gradient_count});
  StepTotals* const totals = stream.FillBytes(stream.Scratch<StepTotals>(1), 0, 1);
  stream.Launch(FindTooLarge, gradients, &totals->overflowed, &totals->squares);
  stream.LaunchBlocks(WriteVerdict, 1, 0, step, totals, scale, verdict);
}

template <typename Rule>
DD_KERNEL_OF(4)
StepWeights(Grid<DenseWeight> grid, Step step, const float* scale) {
  const auto [weight, team] = grid.Mine();
  if (!(step.scale = *scale)) return;
  for (int64_t i = team.first; i < weight.count; i += team.stride) StepElement<Rule>(step, weight, i);
}

template <typename Rule>
void StepDense(Stream& stream, const std::vector<DenseWeight>& weights, Step step, const float* scale) {
  stream.Launch(StepWeights<Rule>, OverElements(stream, weights), step, scale);
}

}  // namespace densedemo
