// The binary cross-entropy of logits.
#pragma once

#include <cmath>

#include "../threads.h"
#include "arguments.h"

namespace densedemo::layers {

inline float Softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Operands: the logits and their labels. The output is each logit's loss.
class LogLoss {
 public:
  static constexpr int kSaved = 0;

  explicit LogLoss(Arguments& in) : in_(in), logits_(in.Next(kAnySize, 1)), labels_(in.Next(logits_.rows(), 1)) {}

  void Forward(const Threads&) const {
    const Rows out = in_.ResultLike(logits_);
    for (int64_t i = 0; i < logits_.rows(); ++i) {
      const float logit = *logits_[i], label = *labels_[i];
      *out[i] = Softplus(-std::abs(logit)) + logit * (float(logit > 0) - label);
    }
  }

  void Backward(const Threads&, const Operand& upstream, const Operand*) const {
    Shaped(upstream, logits_.rows(), 1);
    const Rows of_logits = in_.ResultLike(logits_), of_labels = in_.ResultLike(labels_);
    for (int64_t i = 0; i < logits_.rows(); ++i) {
      const float logit = *logits_[i], label = *labels_[i], smaller = 1 / (1 + std::exp(std::abs(logit)));
      *of_logits[i] = *upstream[i] * (logit > 0 ? 1 - label - smaller : smaller - label);
      *of_labels[i] = *upstream[i] * -logit;
    }
  }

 private:
  const Arguments& in_;
  const Operand logits_, labels_;
};

}  // namespace densedemo::layers
