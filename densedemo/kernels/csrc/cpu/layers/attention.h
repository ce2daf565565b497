// DIN's attention over ragged histories.
//
// For one query q, the first layer is linear in the item: its kernel is `of_item` + diag(q) * `of_product`. That kernel
// is blended once a sample, so an item costs a quarter of what [q, h, q - h, q * h] would.
#pragma once

#include <cmath>

#include "scorer.h"

namespace densedemo::layers {

// Operands: the items, the queries, each query's own sums in the first layer, `of_item`, `of_product`, and a Scorer's.
// The output is each sample's weighted sum if the option is set, or else each item's weight.
class Attention {
 public:
  static constexpr int kSaved = 2;  // the weights, and the Scorer's activations

  explicit Attention(Arguments& in)
      : in_(in),
        pools_(in.call.option),
        items_(in.Next()),
        width_(items_.columns()),
        history_(in, items_.rows()),
        queries_(in.Next(history_.samples, width_)),
        query_sums_(in.Next(history_.samples)),
        units_(query_sums_.columns()),
        floats_(FloatsOfNext(in, in.remaining())),
        parts_(PartsFor(items_.rows(), floats_)),
        of_item_(in.Next(width_, units_), parts_),
        of_product_(in.Next(width_, units_), parts_),
        scorer_(in, units_, parts_) {}

  void Forward(const Threads& threads) const {
    const Rows output = pools_ ? in_.ResultLike(queries_) : in_.Result(items_.rows(), 1);
    float* const weights = in_.Result(items_.rows(), 1).values;
    const Rows hidden = in_.Result(items_.rows(), scorer_.width());
    history_.ForParts(threads, parts_, floats_ / kLanes, [&](int, int64_t begin, int64_t end) {
      Score(history_.First(begin), history_.First(end), hidden, weights);
      for (int64_t s = begin; s < end; ++s) {
        const int64_t first = history_.First(s), length = history_.Length(s);
        Softmax(weights + first, length);
        if (!pools_) {
          std::copy_n(weights + first, length, output[first]);
          continue;
        }
        std::fill_n(output[s], width_, 0.0f);
        for (int64_t i = first; i < first + length; ++i) AddRow(output[s], items_[i], weights[i], width_);
      }
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) {
    pools_ ? Shaped(upstream, history_.samples, width_) : Shaped(upstream, items_.rows(), 1);
    const float* const weights = Shaped(results[1], items_.rows(), 1).values;
    const Rows hidden = Shaped(results[2], items_.rows(), scorer_.width());
    const Gradients out{in_.ResultLike(items_), in_.ResultLike(queries_), in_.ResultLike(query_sums_)};
    history_.ForParts(threads, parts_, floats_ / kLanes, [&](int part, int64_t begin, int64_t end) {
      std::fill(out.queries[begin], out.queries[end], 0.0f);
      std::fill(out.query_sums[begin], out.query_sums[end], 0.0f);
      const int64_t first = history_.First(begin), last = history_.First(end);
      const std::vector<float> of_scores = ScoreGradients(begin, end, upstream, weights);
      const Matrix slopes(kItemsAtOnce, scorer_.width());
      const Room room{{units_, width_}, {width_, units_}, {kItemsAtOnce, width_}, {1, width_}};
      for (int64_t block = first; block < last; block += kItemsAtOnce) {
        const int64_t rows = std::min(kItemsAtOnce, last - block);
        scorer_.Backward(part, rows, hidden.From(block), &of_scores[block - first], slopes);
        history_.ForRuns(block, rows, [&](int64_t s, int64_t i, int64_t count) {
          FirstLayerBackward(part, s, i, count, slopes.From(i - block), room, out);
          for (int64_t k = i; pools_ && k < i + count; ++k) AddRow(out.items[k], upstream[s], weights[k], width_);
        });
      }
    });
    of_item_.WriteGradient(in_);
    of_product_.WriteGradient(in_);
    scorer_.WriteGradients(in_);
  }

 private:
  struct Gradients {
    Rows items, queries, query_sums;
  };
  struct Room {
    Matrix transposed_kernel, kernel_gradient, item_gradients, query;
  };

  void Score(int64_t first, int64_t last, Rows hidden, float* scores) const {
    const Matrix blended(width_, units_), bias(1, units_);
    const Rows kernel = blended, of_item = of_item_.kernel, of_product = of_product_.kernel;
    for (int64_t block = first; block < last; block += kItemsAtOnce) {
      const int64_t rows = std::min(kItemsAtOnce, last - block);
      history_.ForRuns(block, rows, [&](int64_t s, int64_t i, int64_t count) {
        for (int64_t k = 0, width = width_; k < width; ++k) {
          const float query = queries_[s][k];
          for (int64_t j = k * kernel.pitch; j < (k + 1) * kernel.pitch; j += kLanes) {
            StoreLanes(kernel.values + j, LoadLanes(of_item.values + j) + query * LoadLanes(of_product.values + j));
          }
        }
        CopyFloats(bias.values, query_sums_[s], units_);
        Multiply({count, units_, width_}, items_.From(i), kernel, hidden.From(i), {bias.values, 0});
      });
      scorer_.Forward(rows, hidden.From(block), scores + block);
    }
  }

  static void Softmax(float* scores, int64_t count) {
    if (!count) return;
    const float highest = *std::max_element(scores, scores + count);
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += scores[i] = std::exp(scores[i] - highest);
    ScaleRow(scores, float(1 / sum), count);
  }

  // Returns the gradient of each score of these samples, from before the softmax.
  std::vector<float> ScoreGradients(int64_t begin, int64_t end, Rows upstream, const float* weights) const {
    const int64_t offset = history_.First(begin);
    std::vector<float> slopes(history_.First(end) - offset);
    for (int64_t s = begin; s < end; ++s) {
      const int64_t first = history_.First(s), last = history_.First(s + 1);
      double mean = 0;
      for (int64_t i = first; i < last; ++i) {
        slopes[i - offset] = pools_ ? Dot(upstream[s], items_[i], width_) : *upstream[i];
        mean += weights[i] * slopes[i - offset];
      }
      for (int64_t i = first; i < last; ++i) slopes[i - offset] = weights[i] * (slopes[i - offset] - float(mean));
    }
    return slopes;
  }

  // Takes the gradients of the first layer's sums, for `count` items of sample `s` from `first` on.
  void FirstLayerBackward(int part, int64_t s, int64_t first, int64_t count, Rows slopes, const Room& room,
                          const Gradients& out) {
    const int64_t width = width_, units = units_;
    const Rows transposed = room.transposed_kernel, item_part = of_item_.transposed,
               product_part = of_product_.transposed;
    CopyFloats(room.query.values, queries_[s], width);
    for (int64_t k = 0; k < width; k += kLanes) {
      const Lanes query = LoadLanes(room.query.values + k);
      for (int64_t j = k; j < units * transposed.pitch; j += transposed.pitch) {
        StoreLanes(transposed.values + j, LoadLanes(item_part.values + j) + query * LoadLanes(product_part.values + j));
      }
    }
    Multiply({count, width, units}, slopes, transposed, room.item_gradients);
    CopyRows(out.items.From(first), room.item_gradients, count, width);

    const Rows gradient = room.kernel_gradient, of_product = of_product_.kernel;
    Multiply({width, units, count}, Transposed(items_.From(first)), slopes, gradient);
    float *const item_sums = of_item_.Sums(part).values, *const product_sums = of_product_.Sums(part).values;
    for (int64_t k = 0; k < width; ++k) {
      const float query = queries_[s][k];
      Lanes of_query = {};
      for (int64_t j = k * gradient.pitch; j < (k + 1) * gradient.pitch; j += kLanes) {
        const Lanes slope = LoadLanes(gradient.values + j);
        AddLanes(item_sums + j, slope);
        AddLanes(product_sums + j, query * slope);
        of_query += slope * LoadLanes(of_product.values + j);
      }
      out.queries[s][k] += SumOfLanes(of_query);
    }
    ForSpans(units, [=, sums = out.query_sums[s]](auto span) {
      Lanes sum = span.Load(sums);
      for (int64_t i = 0; i < count; ++i) sum += LoadLanes(slopes[i] + span.first);
      span.Store(sums, sum);
    });
  }

  const Arguments& in_;
  const bool pools_;
  const Operand items_;
  const int64_t width_;
  const Sequences history_;
  const Operand queries_, query_sums_;
  const int64_t units_, floats_;
  const int parts_;
  Weights of_item_, of_product_;
  Scorer scorer_;
};

}  // namespace densedemo::layers
