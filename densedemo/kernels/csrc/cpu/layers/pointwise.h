// Layers that work on each row by itself: dropout, SiLU, and scaling to a length.
#pragma once

#include <cmath>

#include "../../common/sequences.h"
#include "parts.h"

namespace densedemo::layers {

// Returns a register of a row after dropout, given the column that it starts at.
inline Lanes Dropped(const DropoutMask& mask, int64_t seed, int64_t first, Lanes values) {
  Words columns;
  for (int j = 0; j < kLanes; ++j) columns[j] = j;
  return mask.Keeps(seed, columns + uint32_t(first)) ? values * mask.scale : Lanes{};
}

// The base of a layer whose one operand and whose output have the same shape.
class RowByRow {
 public:
  static constexpr int kSaved = 0;

  explicit RowByRow(Arguments& in) : in_(in), x_(in.Next()), width_(x_.columns()) {}

 protected:
  // Calls body(the row's number, its place in the result).
  template <typename Body>
  void ForRows(const Threads& threads, Body body) const {
    const Rows out = in_.ResultLike(x_);
    ForRowBlocks(threads, x_.rows(), 4 * width_, [&](int, int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) body(i, out[i]);
    });
  }

  const Arguments& in_;
  const Operand x_;
  const int64_t width_;
};

// The integers are each row's seed.
class Dropout : public RowByRow {
 public:
  explicit Dropout(Arguments& in) : RowByRow(in), seeds_(in.Integers(x_.rows())) {}

  void Forward(const Threads& threads) const { Apply(threads, x_); }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Apply(threads, Shaped(upstream, x_.rows(), width_));
  }

 private:
  void Apply(const Threads& threads, Rows values) const {
    ForRows(threads, [&, mask = DropoutMask(in_.call.rate)](int64_t i, float* out) {
      ForOverlappingSpans(
          width_, [&](auto span) { span.Store(out, Dropped(mask, seeds_[i], span.first, span.Load(values[i]))); });
    });
  }

  const int64_t* const seeds_;
};

class Silu : public RowByRow {
 public:
  using RowByRow::RowByRow;

  void Forward(const Threads& threads) const {
    ForRows(threads, [&](int64_t i, float* out) {
      ForOverlappingSpans(width_, [&](auto span) { span.Store(out, SiluAt(span.Load(x_[i])).value); });
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Shaped(upstream, x_.rows(), width_);
    ForRows(threads, [&](int64_t i, float* out) {
      ForOverlappingSpans(width_,
                          [&](auto span) { span.Store(out, SiluAt(span.Load(x_[i])).slope * span.Load(upstream[i])); });
    });
  }
};

// If the option is set, each row gets a mean of 0 and a variance of 1. Otherwise it gets a length of 1.
class NormalizeRows : public RowByRow {
 public:
  using RowByRow::RowByRow;

  void Forward(const Threads& threads) const {
    ForRows(threads, [&](int64_t i, float* out) { Normalize(x_[i], out); });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Shaped(upstream, x_.rows(), width_);
    ForRows(threads, [&](int64_t i, float* out) {
      const float *const slopes = upstream[i], factor = Normalize(x_[i], out);
      const float mean = MeanOf(slopes), along = Dot(slopes, out, width_) * weight_;
      for (int64_t j = 0, width = width_; j < width; ++j) out[j] = factor * (slopes[j] - mean - along * out[j]);
    });
  }

 private:
  float MeanOf(const float* row) const {
    if (!centres_) return 0;
    Lanes sums = {};
    int64_t j = 0;
    for (; j + kLanes <= width_; j += kLanes) sums += LoadLanes(row + j);
    return std::accumulate(row + j, row + width_, SumOfLanes(sums)) * weight_;
  }

  // Returns what the centred row was multiplied by.
  float Normalize(const float* row, float* out) const {
    std::transform(row, row + width_, out, [mean = MeanOf(row)](float x) { return x - mean; });
    const float factor = 1 / std::sqrt(Dot(out, out, width_) * weight_ + epsilon_);
    ScaleRow(out, factor, width_);
    return factor;
  }

  const bool centres_ = in_.call.option;
  const float weight_ = centres_ ? 1.0f / width_ : 1.0f, epsilon_ = centres_ ? 1e-6f : 1e-12f;
};

}  // namespace densedemo::layers
