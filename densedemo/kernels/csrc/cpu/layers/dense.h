// A dense layer with its bias and activation.
#pragma once

#include "large_product.h"
#include "parts.h"

namespace densedemo::layers {

// Operands: the inputs, the kernel, and perhaps a bias. The option is the activation.
class Dense {
 public:
  static constexpr int kSaved = 0;
  enum Activation { kLinear, kRelu, kTanh };

  explicit Dense(Arguments& in)
      : in_(in),
        activation_(int(in.call.option)),
        x_(in.Next()),
        kernel_(in.Next(x_.columns())),
        units_(kernel_.columns()) {
    if (in.remaining()) bias_ = in.Next(1, units_);
  }

  void Forward(const Threads& threads) const {
    const Matrix bias = bias_ ? Matrix(1, units_, *bias_) : Matrix(1, units_);
    const Rows y = in_.Result(x_.rows(), units_);
    const auto finish = [&](Rows block, int64_t rows, int64_t columns) {
      if (activation_ == kLinear) return;
      WithActivation([=](auto activate, auto) {
        for (int64_t i = 0; i < rows; ++i) {
          ForSpans(columns, [=](auto span) { span.Store(block[i], activate(span.Load(block[i]))); });
        }
      });
    };
    if (units_ != 1) return MultiplyLarge(threads, {x_.rows(), units_, x_.columns()}, x_, kernel_, y, bias, finish);
    // A logit's kernel is a vector, which would fill one lane of a product's tiles.
    ForRowBlocks(threads, x_.rows(), x_.columns(), [&](int, int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) *y[i] = *bias.values + Dot(x_[i], kernel_.values, x_.columns());
      finish(y.From(first), 1, count);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) const {
    const int64_t rows = x_.rows(), inputs = x_.columns(), units = units_;
    const Rows y = Shaped(results[0], rows, units), of_y = Shaped(upstream, rows, units);
    const bool is_linear = activation_ == kLinear;
    const std::unique_ptr<float[]> room(is_linear ? nullptr : new float[rows * units]);
    const Rows slopes = is_linear ? of_y : Rows{room.get(), units};
    PartialSums of_bias(PartsFor(rows), 1, units);
    ForRowBlocks(threads, rows, 3 * units, [&](int part, int64_t first, int64_t count) {
      WithActivation([=, sums = of_bias.Of(part).values](auto, auto slope_at) {
        for (int64_t i = first; i < first + count; ++i) {
          ForSpans(units, [=](auto span) {
            const Lanes slope = slope_at(span.Load(y[i]), span.Load(of_y[i]));
            if (!is_linear) span.Store(slopes[i], slope);
            AddLanes(sums + span.first, slope);
          });
        }
      });
    });
    if (units == 1) {
      BackwardOfOneUnit(threads, slopes.values);
    } else {
      MultiplyLarge(threads, {rows, inputs, units}, slopes, Transposed(kernel_), in_.ResultLike(x_));
      MultiplyLarge(threads, {inputs, units, rows}, Transposed(x_), slopes, in_.ResultLike(kernel_));
    }
    if (bias_) CopyRows(in_.ResultLike(*bias_), of_bias.Total(), 1, units);
  }

 private:
  void BackwardOfOneUnit(const Threads& threads, const float* slopes) const {
    const int64_t inputs = x_.columns();
    const Rows of_x = in_.ResultLike(x_);
    PartialSums of_kernel(PartsFor(x_.rows()), 1, inputs);
    ForRowBlocks(threads, x_.rows(), 2 * inputs, [&](int part, int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) {
        AddRow(of_kernel.Of(part).values, x_[i], slopes[i], inputs);
        std::transform(kernel_.values, kernel_.values + inputs, of_x[i],
                       [slope = slopes[i]](float w) { return slope * w; });
      }
    });
    CopyFloats(in_.ResultLike(kernel_).values, of_kernel.Total().values, inputs);
  }

  // Calls body(the activation, the function that turns its output and that one's gradient into its input's gradient).
  template <typename Body>
  void WithActivation(Body body) const {
    switch (activation_) {
      case kRelu:
        return body([](Lanes x) { return x < 0 ? Lanes{} : x; },
                    [](Lanes y, Lanes slope) { return y > 0 ? slope : Lanes{}; });
      case kTanh:
        return body([](Lanes x) { return Tanh(x); }, [](Lanes y, Lanes slope) { return slope * (1 - y * y); });
      default:
        return body([](Lanes x) { return x; }, [](Lanes, Lanes slope) { return slope; });
    }
  }

  const Arguments& in_;
  const int activation_;
  const Operand x_, kernel_;
  const int64_t units_;
  std::optional<Operand> bias_;
};

}  // namespace densedemo::layers
