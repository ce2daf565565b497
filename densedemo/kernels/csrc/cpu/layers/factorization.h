// A factorisation machine's sum of the dot products of all pairs of a sample's vectors.
#pragma once

#include "parts.h"

namespace densedemo::layers {

// Operands: each sample's vectors, one after another. The option is their number. The output is each sample's sum.
class Factorization {
 public:
  static constexpr int kSaved = 0;

  explicit Factorization(Arguments& in) : in_(in), vectors_(in.Next()), count_(int64_t(in.call.option)) {
    RequireFit(count_ > 0 && vectors_.rows() % count_ == 0);
  }

  void Forward(const Threads& threads) const {
    const Rows out = in_.Result(vectors_.rows() / count_, 1);
    ForSamples(threads, [&](int64_t sample, Rows vectors) {
      Lanes pairs = {};
      ForSpans(vectors.pitch, [&](auto span) {
        Lanes earlier = {};
        for (int64_t i = 0; i < count_; earlier += span.Load(vectors[i++])) pairs += earlier * span.Load(vectors[i]);
      });
      *out[sample] = SumOfLanes(pairs);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Shaped(upstream, vectors_.rows() / count_, 1);
    const Rows out = in_.ResultLike(vectors_);
    ForSamples(threads, [&](int64_t sample, Rows vectors) {
      ForSpans(vectors.pitch,
               [=, count = count_, slope = *upstream[sample], own = out.From(sample * count_)](auto span) {
                 Lanes total = {};
                 for (int64_t i = 0; i < count; ++i) total += span.Load(vectors[i]);
                 for (int64_t i = 0; i < count; ++i) span.Store(own[i], slope * (total - span.Load(vectors[i])));
               });
    });
  }

 private:
  template <typename Body>
  void ForSamples(const Threads& threads, Body body) const {
    ForRowBlocks(threads, vectors_.rows() / count_, count_ * vectors_.columns(),
                 [&](int, int64_t first, int64_t count) {
                   for (int64_t sample = first; sample < first + count; ++sample)
                     body(sample, vectors_.From(sample * count_));
                 });
  }

  const Arguments& in_;
  const Operand vectors_;
  const int64_t count_;
};

}  // namespace densedemo::layers
