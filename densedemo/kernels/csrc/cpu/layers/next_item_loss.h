// DIEN's auxiliary loss, which tells each next item of a history from a sampled one.
#pragma once

#include <cmath>

#include "log_loss.h"
#include "scorer.h"

namespace densedemo::layers {

// Operands: the states, the items, the sampled items, the logit's bias, the first layer's kernel for a state, its
// kernel for an item, its bias, and a Scorer's. The output is each sample's loss.
//
// An item and its sampled one are scored together, in neighbouring rows. A sample's first item follows no state of its
// own, and counts for nothing.
class NextItemLoss {
 public:
  static constexpr int kSaved = 2;  // the scores, and the Scorer's activations

  explicit NextItemLoss(Arguments& in)
      : in_(in),
        states_(in.Next()),
        history_(in, states_.rows()),
        items_{in.Next(states_.rows()), in.Next(states_.rows())},
        offset_(in.Next(1, 1)),
        floats_(FloatsOfNext(in, in.remaining())),
        parts_(PartsFor(states_.rows(), floats_)),
        of_state_(in.Next(states_.columns()), parts_),
        of_item_(in.Next(items_[0].columns(), of_state_.units), parts_),
        bias_(in.Next(1, of_state_.units), parts_),
        scorer_(in, of_state_.units, parts_) {
    RequireFit(items_[0].columns() == items_[1].columns());
  }

  void Forward(const Threads& threads) const {
    const Rows losses = in_.Result(history_.samples, 1), scores = in_.Result(states_.rows(), 2);
    const Rows hidden = in_.Result(2 * states_.rows(), scorer_.width());
    history_.ForParts(threads, parts_, floats_ / kLanes, [&](int, int64_t begin, int64_t end) {
      if (const int64_t unscored = history_.First(begin); unscored < history_.First(end)) {
        std::fill(scores[unscored], scores[unscored + 1], 0.0f);
        std::fill(hidden[2 * unscored], hidden[2 * unscored + 2], 0.0f);
      }
      const Matrix earlier(kPairs, bias_.units);
      ForBlocks(begin, end, [&](int64_t first, int64_t count) {
        of_state_.Forward(count, states_.From(first - 1), earlier, bias_.AsBias());
        for (int side : {0, 1})
          of_item_.Forward(count, items_[side].From(first), Side(hidden.From(2 * first), side), earlier);
        scorer_.Forward(2 * count, hidden.From(2 * first), scores[first]);
      });
      for (int64_t s = begin; s < end; ++s) {
        double sum = 0;
        for (int64_t i = history_.First(s) + 1; i < history_.First(s + 1); ++i) {
          sum += Softplus(-Logit(scores[i][0])) + Softplus(Logit(scores[i][1]));
        }
        *losses[s] = float(sum) * ShareOfEach(s);
      }
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) {
    Shaped(upstream, history_.samples, 1);
    const Rows scores = Shaped(results[1], states_.rows(), 2);
    const Rows hidden = Shaped(results[2], 2 * states_.rows(), scorer_.width());
    const Rows of_states = in_.ResultLike(states_), of_items[] = {in_.ResultLike(items_[0]), in_.ResultLike(items_[1])};
    PartialSums of_offset(parts_, 1, 1);
    history_.ForParts(threads, parts_, floats_ / kLanes, [&](int part, int64_t begin, int64_t end) {
      if (history_.First(begin) == history_.First(end)) return;
      std::fill_n(of_states[history_.First(end) - 1], of_states.pitch, 0.0f);
      for (const Rows& out : of_items) std::fill_n(out[history_.First(begin)], out.pitch, 0.0f);
      const Matrix slopes(2 * kPairs, scorer_.width()), earlier(kPairs, bias_.units);
      const Matrix room(kPairs, std::max(of_state_.inputs, of_item_.inputs));
      ForBlocks(begin, end, [&](int64_t first, int64_t count) {
        float of_scores[2 * kPairs];
        ScoreGradients(first, count, upstream, scores, of_scores);
        *of_offset.Of(part).values += std::accumulate(of_scores, of_scores + 2 * count, 0.0f);
        scorer_.Backward(part, 2 * count, hidden.From(2 * first), of_scores, slopes);
        const auto pass_back = [&](Weights& weights, Rows x, Rows of_sums, Rows out) {
          weights.AddKernelGradient(part, count, x, of_sums);
          weights.Backward(count, of_sums, room);
          CopyRows(out, room, count, weights.inputs);
        };
        for (int side : {0, 1})
          pass_back(of_item_, items_[side].From(first), Side(slopes, side), of_items[side].From(first));
        const Rows hits = Side(slopes, 0), misses = Side(slopes, 1), both = earlier;
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t j = 0; j < both.pitch; j += kLanes)
            StoreLanes(both[i] + j, LoadLanes(hits[i] + j) + LoadLanes(misses[i] + j));
        }
        bias_.AddBiasGradient(part, count, both);
        pass_back(of_state_, states_.From(first - 1), both, of_states.From(first - 1));
      });
    });
    *in_.ResultLike(offset_).values = *of_offset.Total().values;
    for (const Weights* weights : {&of_state_, &of_item_, &bias_}) weights->WriteGradient(in_);
    scorer_.WriteGradients(in_);
  }

 private:
  static constexpr int64_t kPairs = kItemsAtOnce / 2;

  static Rows Side(Rows pairs, int side) { return {pairs[side], 2 * pairs.pitch}; }
  float Logit(float score) const { return score + *offset_.values; }
  float ShareOfEach(int64_t s) const { return history_.Length(s) > 1 ? 1.0f / float(history_.Length(s) - 1) : 0; }

  // Calls body(first, count) for all items of these samples but the very first, so that each has a state before it.
  template <typename Body>
  void ForBlocks(int64_t begin, int64_t end, Body body) const {
    const int64_t last = history_.First(end);
    for (int64_t first = history_.First(begin) + 1; first < last; first += kPairs)
      body(first, std::min(kPairs, last - first));
  }

  void ScoreGradients(int64_t first, int64_t count, Rows upstream, Rows scores, float* slopes) const {
    history_.ForRuns(first, count, [&](int64_t s, int64_t run, int64_t length) {
      for (int64_t i = run; i < run + length; ++i) {
        const float factor = i == history_.First(s) ? 0 : *upstream[s] * ShareOfEach(s);
        slopes[2 * (i - first)] = -factor / (1 + std::exp(Logit(scores[i][0])));
        slopes[2 * (i - first) + 1] = factor / (1 + std::exp(-Logit(scores[i][1])));
      }
    });
  }

  const Arguments& in_;
  const Operand states_;
  const Sequences history_;
  const Operand items_[2], offset_;
  const int64_t floats_;
  const int parts_;
  Weights of_state_, of_item_, bias_;
  Scorer scorer_;
};

}  // namespace densedemo::layers
