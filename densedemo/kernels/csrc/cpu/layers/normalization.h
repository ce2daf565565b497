// Batch normalisation and Dice, as three layers. Between the first two, the workers exchange their moments.
#pragma once

#include <cmath>

#include "parts.h"

namespace densedemo::layers {

// A worker's moments are three rows: the count of its rows, their mean, and their squared distances from it, summed.
enum MomentRow { kCount, kCentre, kSpread, kMomentRows };

// Calls body(part, span, first row, the end of the rows) for all of a matrix.
template <typename Body>
void ForColumns(const Threads& threads, const Operand& x, int64_t work_a_float, Body body) {
  ForRowBlocks(threads, x.rows(), work_a_float * x.columns(), [&](int part, int64_t first, int64_t count) {
    ForSpans(x.columns(), [&](auto span) { body(part, span, first, first + count); });
  });
}

// Operands: a worker's rows. The output is their moments.
class Moments {
 public:
  static constexpr int kSaved = 0;

  explicit Moments(Arguments& in) : in_(in), x_(in.Next()), share_(x_.rows() ? 1.0f / float(x_.rows()) : 0) {}

  void Forward(const Threads& threads) const {
    const Rows out = in_.Result(kMomentRows, x_.columns());
    std::fill_n(out[kCount], out.pitch, float(x_.rows()));
    std::fill_n(out[kCentre], out.pitch, 0.0f);
    CopyRows(out.From(kCentre), SumOf(threads, out[kCentre], [](Lanes distance) { return distance; }), 1, out.pitch);
    for (int64_t j = 0; j < out.pitch && x_.rows(); ++j) out[kCentre][j] /= float(x_.rows());
    CopyRows(out.From(kSpread), SumOf(threads, out[kCentre], [](Lanes distance) { return distance * distance; }), 1,
             out.pitch);
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) const {
    const Rows slopes = Shaped(upstream, kMomentRows, x_.columns()),
               moments = Shaped(results[0], kMomentRows, x_.columns());
    const Rows x = x_, out = in_.ResultLike(x_);
    ForColumns(threads, x_, 1, [=](int, auto span, int64_t begin, int64_t end) {
      const Lanes of_centre = share_ * span.Load(slopes[kCentre]), twice = 2 * span.Load(slopes[kSpread]);
      const Lanes centre = span.Load(moments[kCentre]);
      for (int64_t i = begin; i < end; ++i) span.Store(out[i], of_centre + twice * (span.Load(x[i]) - centre));
    });
  }

 private:
  // Returns each column's sum of term(x - origin).
  template <typename Term>
  Matrix SumOf(const Threads& threads, const float* origin, Term term) const {
    PartialSums sums(PartsFor(x_.rows()), 1, x_.columns());
    ForColumns(threads, x_, 1, [&](int part, auto span, int64_t begin, int64_t end) {
      const Lanes from = span.Load(origin);
      Lanes sum = {};
      for (int64_t i = begin; i < end; ++i) sum += term(span.Load(x_[i]) - from);
      AddLanes(sums.Of(part).values + span.first, sum);
    });
    return sums.Total();
  }

  const Arguments& in_;
  const Operand x_;
  const float share_;
};

// The rows of the global batch's statistics.
enum StatisticRow { kMean, kVariance, kStatisticRows };

// Operands: all workers' moments. The output is the global batch's statistics, which are 0 if it is empty.
class PoolMoments {
 public:
  static constexpr int kSaved = 0;

  explicit PoolMoments(Arguments& in) : in_(in), moments_(in.Next()), width_(moments_.columns()) {
    RequireFit(width_ > 0 && moments_.rows() % kMomentRows == 0);
    ForWorkers([&](int64_t row) { total_ += *moments_[row + kCount]; });
  }

  void Forward(const Threads&) const {
    const Rows out = in_.Result(kStatisticRows, width_);
    std::fill_n(out.values, kStatisticRows * width_, 0.0f);
    ForWorkers(
        [&](int64_t row) { AddRow(out[kMean], moments_[row + kCentre], ShareOf(*moments_[row + kCount]), width_); });
    ForWorkers([&](int64_t row) {
      for (int64_t j = 0; j < width_; ++j) {
        const float distance = moments_[row + kCentre][j] - out[kMean][j];
        out[kVariance][j] += ShareOf(moments_[row + kSpread][j] + *moments_[row + kCount] * distance * distance);
      }
    });
  }

  void Backward(const Threads&, const Operand& upstream, const Operand* results) const {
    const Rows slopes = Shaped(upstream, kStatisticRows, width_), pooled = Shaped(results[0], kStatisticRows, width_);
    const Rows out = in_.ResultLike(moments_);
    ForWorkers([&](int64_t row) {
      for (int64_t j = 0; j < width_; ++j) {
        const float distance = moments_[row + kCentre][j] - pooled[kMean][j];
        out[row + kCount][j] = 0;
        out[row + kCentre][j] =
            ShareOf(*moments_[row + kCount]) * (slopes[kMean][j] + 2 * distance * slopes[kVariance][j]);
        out[row + kSpread][j] = ShareOf(slopes[kVariance][j]);
      }
    });
  }

 private:
  float ShareOf(float value) const { return total_ ? value / total_ : 0; }

  template <typename Body>
  void ForWorkers(Body body) const {
    for (int64_t row = 0; row < moments_.rows(); row += kMomentRows) body(row);
  }

  const Arguments& in_;
  const Operand moments_;
  const int64_t width_;
  float total_ = 0;
};

// Operands: the inputs, the statistics, gamma, beta, and for Dice its alpha. The option is epsilon.
class Normalize {
 public:
  static constexpr int kSaved = 0;

  explicit Normalize(Arguments& in)
      : in_(in),
        x_(in.Next()),
        width_(x_.columns()),
        statistics_(in.Next(kStatisticRows, width_)),
        gamma_(in.Next(1, width_)),
        beta_(in.Next(1, width_)),
        inverse_deviations_(width_) {
    if (in.remaining()) alpha_ = in.Next(1, width_);
    for (int64_t j = 0; j < width_; ++j)
      inverse_deviations_[j] = 1 / std::sqrt(statistics_[kVariance][j] + in.call.option);
  }

  void Forward(const Threads& threads) const {
    const Rows xs = x_, out = in_.ResultLike(x_);
    ForColumns(threads, x_, 2, [=](int, auto span, int64_t begin, int64_t end) {
      const auto [mean, factor, beta, alpha, is_dice] = SettingsOf(span);
      for (int64_t i = begin; i < end; ++i) {
        const Lanes x = span.Load(xs[i]), normal = (x - mean) * factor + beta;
        span.Store(out[i], is_dice ? x * (alpha + (1 - alpha) * Sigmoid(normal)) : normal);
      }
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    const Rows xs = x_, slopes = Shaped(upstream, x_.rows(), width_), out = in_.ResultLike(x_);
    enum { kOfBeta, kOfFactor, kOfAlpha, kKinds };
    PartialSums sums(PartsFor(x_.rows()), kKinds, width_);
    ForColumns(threads, x_, 3, [=, &sums](int part, auto span, int64_t begin, int64_t end) {
      const auto [mean, factor, beta, alpha, is_dice] = SettingsOf(span);
      Lanes own[kKinds] = {};
      for (int64_t i = begin; i < end; ++i) {
        const Lanes x = span.Load(xs[i]), slope = span.Load(slopes[i]);
        Lanes of_normal = slope, direct = {};
        if (is_dice) {
          const Lanes gate = Sigmoid((x - mean) * factor + beta), closed = slope * x * (1 - gate);
          own[kOfAlpha] += closed;
          of_normal = closed * gate * (1 - alpha);
          direct = slope * (alpha + (1 - alpha) * gate);
        }
        own[kOfBeta] += of_normal;
        own[kOfFactor] += of_normal * (x - mean);
        span.Store(out[i], direct + of_normal * factor);
      }
      for (int k = 0; k < kKinds; ++k) AddLanes(sums.Of(part)[k] + span.first, own[k]);
    });
    const Matrix total = sums.Total();
    const Rows of_statistics = in_.ResultLike(statistics_), of_gamma = in_.ResultLike(gamma_);
    for (int64_t j = 0; j < width_; ++j) {
      const float inverse = inverse_deviations_[j], factor = gamma_.values[j] * inverse;
      of_gamma.values[j] = total[kOfFactor][j] * inverse;
      of_statistics[kMean][j] = -total[kOfBeta][j] * factor;
      of_statistics[kVariance][j] = -0.5f * of_gamma.values[j] * factor * inverse;
    }
    CopyRows(in_.ResultLike(beta_), total.From(kOfBeta), 1, width_);
    if (alpha_) CopyRows(in_.ResultLike(*alpha_), total.From(kOfAlpha), 1, width_);
  }

 private:
  struct Settings {
    Lanes mean, factor, beta, alpha;
    bool is_dice;
  };

  template <typename Span>
  Settings SettingsOf(Span span) const {
    return {span.Load(statistics_[kMean]), span.Load(gamma_.values) * span.Load(inverse_deviations_.data()),
            span.Load(beta_.values), alpha_ ? span.Load(alpha_->values) : Lanes{}, alpha_.has_value()};
  }

  const Arguments& in_;
  const Operand x_;
  const int64_t width_;
  const Operand statistics_, gamma_, beta_;
  std::optional<Operand> alpha_;
  std::vector<float> inverse_deviations_;
};

}  // namespace densedemo::layers
