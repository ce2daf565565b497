// A GRU over ragged sequences, and DIEN's AUGRU.
//
// Samples are independent, so a thread takes a group of them through all of their items, with the states in its cache.
// Samples are grouped by length, the longest first, so that most of a group goes on to the group's last step.
#pragma once

#include "weights.h"

namespace densedemo::layers {

// Operands: the items, the kernel, the bias, the recurrent kernel, and for an AUGRU each item's attention. The weights'
// columns are those of the update gate, the reset gate and the candidate. The output is the state after each item if
// the option is set, or else each sample's last state.
class Gru {
 public:
  static constexpr int kSaved = 1;  // a row of Fields for each item, in the order in which the steps take them

  explicit Gru(Arguments& in)
      : in_(in),
        returns_all_(in.call.option),
        items_(in.Next()),
        sequences_(in, items_.rows()),
        group_size_(std::clamp<int64_t>(sequences_.samples / 16 / 12, 1, 4) * 12),
        groups_((sequences_.samples + group_size_ - 1) / group_size_),
        parts_(int(std::min<int64_t>(PartsFor(items_.rows(), FloatsOfNext(in, 3)), std::max<int64_t>(groups_, 1)))),
        kernel_(in.Next(items_.columns()), parts_, kGates),
        units_(kernel_.units),
        bias_(in.Next(1, kGates * units_), parts_, kGates),
        recurrent_(in.Next(units_, kGates * units_), parts_, kGates),
        order_(sequences_.samples),
        places_(sequences_.samples + 1) {
    if (in.remaining()) attention_ = in.Next(items_.rows(), 1);
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int64_t a, int64_t b) { return sequences_.Length(a) > sequences_.Length(b); });
    for (size_t i = 0; i < order_.size(); ++i) places_[i + 1] = places_[i] + sequences_.Length(order_[i]);
  }

  void Forward(const Threads& threads) const {
    const Rows output = in_.Result(OutputRows(), units_), saved = in_.Result(items_.rows(), kFields * Padded(units_));
    ForGroups(threads, [&](int, const int64_t* samples, int64_t size, int64_t place, int64_t) {
      const Matrix x(size, kernel_.inputs), states(size, units_), terms(size, kernel_.width),
          of_states(size, kernel_.width);
      for (int64_t step = 0, active = size; (active = Active(samples, active, step)); ++step, place += active) {
        Gather(x, samples, active, step, 1);
        kernel_.Forward(active, x, terms, bias_.AsBias());
        recurrent_.Forward(active, states, of_states);
        for (int64_t i = 0; i < active; ++i) {
          const int64_t item = sequences_.First(samples[i]) + step;
          StepForward(terms[i], of_states[i], AttentionOf(item), states[i], saved[place + i]);
          if (returns_all_) CopyFloats(output[item], states[i], units_);
        }
      }
      for (int64_t i = 0; !returns_all_ && i < size; ++i) CopyFloats(output[samples[i]], states[i], units_);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) {
    Shaped(upstream, OutputRows(), units_);
    const Rows saved = Shaped(results[1], items_.rows(), kFields * Padded(units_)), of_items = in_.ResultLike(items_);
    std::vector<float> of_attention(items_.rows());
    ForGroups(threads, [&](int part, const int64_t* samples, int64_t size, int64_t, int64_t place) {
      const Matrix x(size, kernel_.inputs), slopes(size, units_), of_terms(size, kernel_.width),
          of_states(size, kernel_.width);
      for (int64_t i = 0; !returns_all_ && i < size; ++i) CopyFloats(slopes[i], upstream[samples[i]], units_);
      for (int64_t step = sequences_.Length(samples[0]) - 1; step >= 0; --step) {
        const int64_t active = Active(samples, size, step);
        place -= active;
        for (int64_t i = 0; i < active; ++i) {
          const int64_t item = sequences_.First(samples[i]) + step;
          if (returns_all_) AddRow(slopes[i], upstream[item], 1.0f, units_);
          if (returns_all_ && step) PrefetchRow(upstream[item - 1], units_);
          if (place >= active) PrefetchRow(saved[place + i - active], saved.pitch);
          of_attention[item] = StepBackward(saved[place + i], AttentionOf(item), slopes[i], of_terms[i], of_states[i]);
        }
        Gather(x, samples, active, step, -1);
        kernel_.AddKernelGradient(part, active, x, of_terms);
        bias_.AddBiasGradient(part, active, of_terms);
        recurrent_.AddKernelGradient(part, active, saved.From(place, kEarlier * Padded(units_)), of_states);
        recurrent_.Backward(active, of_states, slopes, slopes);
        kernel_.Backward(active, of_terms, x);
        for (int64_t i = 0; i < active; ++i)
          CopyFloats(of_items[sequences_.First(samples[i]) + step], x[i], kernel_.inputs);
      }
    });
    for (const Weights* weights : {&kernel_, &bias_, &recurrent_}) weights->WriteGradient(in_);
    if (attention_) std::copy(of_attention.begin(), of_attention.end(), in_.ResultLike(*attention_).values);
  }

 private:
  static constexpr int kGates = 3;
  // The gates, the state's term in the candidate, and the state before the item.
  enum Field { kUpdate, kReset, kCandidate, kStateTerm, kEarlier, kFields };

  int64_t OutputRows() const { return returns_all_ ? items_.rows() : sequences_.samples; }
  float AttentionOf(int64_t item) const { return attention_ ? attention_->values[item] : 1; }

  // Calls body(part, a group's samples, their number, its first saved row, the next group's).
  template <typename Body>
  void ForGroups(const Threads& threads, Body body) const {
    ForParts(threads, parts_, items_.rows() * units_ * kernel_.width / 4, [&](int part) {
      for (int64_t group = part; group < groups_; group += parts_) {
        const int64_t begin = group * group_size_, end = std::min(begin + group_size_, sequences_.samples);
        body(part, &order_[begin], end - begin, places_[begin], places_[end]);
      }
    });
  }

  // Returns how many of a group's first `count` samples have an item in this step.
  int64_t Active(const int64_t* samples, int64_t count, int64_t step) const {
    while (count && sequences_.Length(samples[count - 1]) <= step) --count;
    return count;
  }

  // Copies a step's items, and prefetches those of the step that comes next in this `direction`.
  void Gather(Rows to, const int64_t* samples, int64_t active, int64_t step, int direction) const {
    for (int64_t i = 0; i < active; ++i) {
      const int64_t item = sequences_.First(samples[i]) + step;
      CopyFloats(to[i], items_[item], kernel_.inputs);
      PrefetchRow(items_[std::clamp<int64_t>(item + direction, 0, items_.rows() - 1)], kernel_.inputs);
    }
  }

  // Moves one state on by an item, given the item's and the state's terms in the three gates.
  void StepForward(const float* terms, const float* of_state, float attention, float* state, float* saved) const {
    const int64_t gate = Padded(units_);
    for (int64_t j = 0; j < 2 * gate; j += kLanes)
      StoreLanes(saved + j, Sigmoid(LoadLanes(terms + j) + LoadLanes(of_state + j)));
    for (int64_t j = 0; j < gate; j += kLanes) {
      const Lanes earlier = LoadLanes(state + j), term = LoadLanes(of_state + kCandidate * gate + j);
      const Lanes candidate =
          Tanh(LoadLanes(terms + kCandidate * gate + j) + LoadLanes(saved + kReset * gate + j) * term);
      StoreLanes(state + j, earlier + attention * LoadLanes(saved + j) * (candidate - earlier));
      StoreLanes(saved + kCandidate * gate + j, candidate);
      StoreLanes(saved + kStateTerm * gate + j, term);
      StoreLanes(saved + kEarlier * gate + j, earlier);
    }
  }

  // Turns the gradient of a state into those of the terms, and into the part that bypasses the gates. Returns that of
  // the attention.
  float StepBackward(const float* saved, float attention, float* slopes, float* of_terms, float* of_state) const {
    const int64_t gate = Padded(units_);
    Lanes of_attention = {};
    for (int64_t j = 0; j < gate; j += kLanes) {
      const auto field = [=](Field name) { return LoadLanes(saved + name * gate + j); };
      const Lanes slope = LoadLanes(slopes + j), update = field(kUpdate), reset = field(kReset);
      const Lanes candidate = field(kCandidate), moved = slope * update * (candidate - field(kEarlier));
      const Lanes taken = slope * attention * update, of_candidate = taken * (1 - candidate * candidate);
      const Lanes of_update = attention * moved * (1 - update);
      const Lanes of_reset = of_candidate * reset * field(kStateTerm) * (1 - reset);
      of_attention += moved;
      StoreLanes(slopes + j, slope - taken);
      for (float* out : {of_terms, of_state}) {
        StoreLanes(out + kUpdate * gate + j, of_update);
        StoreLanes(out + kReset * gate + j, of_reset);
      }
      StoreLanes(of_terms + kCandidate * gate + j, of_candidate);
      StoreLanes(of_state + kCandidate * gate + j, of_candidate * reset);
    }
    return SumOfLanes(of_attention);
  }

  const Arguments& in_;
  const bool returns_all_;
  const Operand items_;
  const Sequences sequences_;
  const int64_t group_size_, groups_;
  const int parts_;
  Weights kernel_;
  const int64_t units_;
  Weights bias_, recurrent_;
  std::optional<Operand> attention_;
  std::vector<int64_t> order_, places_;  // the samples by length, and the number of items before each of those
};

}  // namespace densedemo::layers
