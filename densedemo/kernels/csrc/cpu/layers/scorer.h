// The layers of sigmoid units that turn an item's first sums into one score.
#pragma once

#include "weights.h"

namespace densedemo::layers {

constexpr int64_t kItemsAtOnce = 96;  // whose activations stay in the cache through all layers

// An item has a row of `width` floats, with the activations of all layers side by side.
class Scorer {
 public:
  // It takes the remaining operands: each further layer's kernel and bias, and then the score's kernel as a vector.
  Scorer(Arguments& in, int64_t first_units, int parts) : starts_{0, Padded(first_units)} {
    int64_t units = first_units;
    while (in.remaining() > 1) {
      units = kernels_.emplace_back(in.Next(units), parts).units;
      biases_.emplace_back(in.Next(1, units), parts);
      starts_.push_back(starts_.back() + Padded(units));
    }
    score_.emplace(in.Next(1, units), parts);
  }

  int64_t width() const { return starts_.back(); }

  // Each row of `hidden` comes with the first layer's sums at its start.
  void Forward(int64_t rows, Rows hidden, float* scores) const {
    for (size_t layer = 0; layer <= kernels_.size(); ++layer) {
      if (layer)
        kernels_[layer - 1].Forward(rows, Of(hidden, layer - 1), Of(hidden, layer), biases_[layer - 1].AsBias());
      ForUnits(rows, layer,
               [=](int64_t i, int64_t j) { StoreLanes(hidden[i] + j, Sigmoid(LoadLanes(hidden[i] + j))); });
    }
    const Rows last = Of(hidden, kernels_.size());
    for (int64_t i = 0; i < rows; ++i) scores[i] = Dot(last[i], score_->kernel.values, score_->width);
  }

  // Fills `slopes`, whose rows are like those of `hidden`, with the gradients of all layers' sums.
  void Backward(int part, int64_t rows, Rows hidden, const float* of_scores, Rows slopes) {
    const size_t last = kernels_.size();
    const Rows factors{const_cast<float*>(of_scores), 1};
    score_->AddKernelGradient(part, rows, factors, Of(hidden, last));
    score_->Forward(rows, factors, Of(slopes, last));
    for (size_t layer = last;; --layer) {
      ForUnits(rows, layer, [=](int64_t i, int64_t j) {
        const Lanes activation = LoadLanes(hidden[i] + j);
        StoreLanes(slopes[i] + j, LoadLanes(slopes[i] + j) * (activation - activation * activation));
      });
      if (!layer) return;
      biases_[layer - 1].AddBiasGradient(part, rows, Of(slopes, layer));
      kernels_[layer - 1].AddKernelGradient(part, rows, Of(hidden, layer - 1), Of(slopes, layer));
      kernels_[layer - 1].Backward(rows, Of(slopes, layer), Of(slopes, layer - 1));
    }
  }

  void WriteGradients(const Arguments& in) const {
    for (size_t layer = 0; layer < kernels_.size(); ++layer) {
      kernels_[layer].WriteGradient(in);
      biases_[layer].WriteGradient(in);
    }
    score_->WriteGradient(in);
  }

 private:
  Rows Of(Rows rows, size_t layer) const { return rows.From(0, starts_[layer]); }

  template <typename Body>
  void ForUnits(int64_t rows, size_t layer, Body body) const {
    const int64_t begin = starts_[layer], end = starts_[layer + 1];
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = begin; j < end; j += kLanes) body(i, j);
    }
  }

  std::vector<int64_t> starts_;
  std::vector<Weights> kernels_, biases_;
  std::optional<Weights> score_;
};

}  // namespace densedemo::layers
