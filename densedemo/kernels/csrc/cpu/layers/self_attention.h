// Causal self-attention over ragged sequences, as SASRec and HSTU have it.
//
// A few queries at a time meet the keys up to their own. The backward pass computes their weights again, so memory
// grows with a sequence's length, and never with its square.
#pragma once

#include "pointwise.h"
#include "product.h"
#include "softmax.h"

namespace densedemo::layers {

// One head of one item. The item is number `place` of its sequence, and so sees `place + 1` keys.
struct Query {
  int64_t item, place, head;
};

// A weighing has two steps on rows that are padded to whole registers. `Forward` turns a query's products with the keys
// into weights. `Backward` does the same, and also turns the weights' gradients into those of the products.

// SASRec's weighing: a softmax, and then dropout. The integers are a seed for each item and head, if there is a rate.
class SoftmaxWeighing {
 public:
  SoftmaxWeighing(Arguments& in, int64_t items, int64_t heads, int64_t width, int)
      : heads_(heads),
        scale_(1 / std::sqrt(float(width))),
        mask_(in.call.rate),
        seeds_(in.Integers(in.call.rate ? items * heads : 0)) {}

  void Forward(Query query, float* row) const {
    Shares(query, row);
    for (int64_t j = 0; seeds_ && j <= query.place; j += kLanes) StoreLanes(row + j, Kept(query, j, row));
  }

  void Backward(int, Query query, float* row, float* slopes) {
    Shares(query, row);
    FillPadding(slopes, query.place + 1, 0);
    Lanes sums = {};
    for (int64_t j = 0; j <= query.place; j += kLanes) sums += Kept(query, j, row) * LoadLanes(slopes + j);
    const float mean = SumOfLanes(sums);
    for (int64_t j = 0; j <= query.place; j += kLanes) {
      const Lanes weights = Kept(query, j, row);
      StoreLanes(slopes + j, scale_ * (weights * LoadLanes(slopes + j) - mean * LoadLanes(row + j)));
      StoreLanes(row + j, weights);
    }
  }

  void WriteGradients(const Arguments&) const {}

 private:
  void Shares(Query query, float* row) const {
    for (int64_t j = 0; j <= query.place; j += kLanes) StoreLanes(row + j, scale_ * LoadLanes(row + j));
    Softmax(row, query.place + 1);
  }

  Lanes Kept(Query query, int64_t first, const float* shares) const {
    const Lanes lanes = LoadLanes(shares + first);
    return seeds_ ? Dropped(mask_, seeds_[query.item * heads_ + query.head], first, lanes) : lanes;
  }

  const int64_t heads_;
  const float scale_;
  const DropoutMask mask_;
  const int64_t* const seeds_;
};

// HSTU's weighing: SiLU of the product and two biases, over the longest length allowed. Its operands are the bias of
// each distance, and that of each bucket of time if the integers are the items' times.
class HstuWeighing {
 public:
  HstuWeighing(Arguments& in, int64_t items, int64_t, int64_t, int parts)
      : of_distance_(in.Next(1)), longest_(of_distance_.columns()), sums_(parts, 1, longest_ + kTimeBuckets) {
    RequireFit(longest_ > 0);
    if (in.remaining()) of_time_ = in.Next(1, kTimeBuckets);
    times_ = in.Integers(of_time_ ? items : 0);
    reversed_.assign(std::make_reverse_iterator(of_distance_.values + longest_),
                     std::make_reverse_iterator(of_distance_.values));
  }

  void Forward(Query query, float* row) const {
    AddBiases(query, row);
    const float scale = 1.0f / longest_;
    for (int64_t j = 0; j <= query.place; j += kLanes) StoreLanes(row + j, scale * SiluAt(LoadLanes(row + j)).value);
  }

  void Backward(int part, Query query, float* row, float* slopes) {
    AddBiases(query, row);
    const float scale = 1.0f / longest_;
    for (int64_t j = 0; j <= query.place; j += kLanes) {
      const auto [value, slope] = SiluAt(LoadLanes(row + j));
      StoreLanes(row + j, scale * value);
      StoreLanes(slopes + j, scale * slope * LoadLanes(slopes + j));
    }
    float* const sums = sums_.Of(part).values;
    const auto [far, near] = Distances(query);
    for (int64_t j = 0; j < far; ++j) *sums += slopes[j];
    AddRow(sums + longest_ - near, slopes + far, 1.0f, near);
    ForBuckets(query, [=](int bucket, int64_t first, int64_t end) {
      sums[longest_ + bucket] += std::accumulate(slopes + first, slopes + end, 0.0f);
    });
  }

  void WriteGradients(const Arguments& in) const {
    const Matrix total = sums_.Total();
    std::reverse_copy(total.values, total.values + longest_, in.ResultLike(of_distance_).values);
    if (of_time_) std::copy_n(total.values + longest_, kTimeBuckets, in.ResultLike(*of_time_).values);
  }

 private:
  // Returns how many of a query's keys share the bias of the longest distance, and how many follow those.
  std::pair<int64_t, int64_t> Distances(Query query) const {
    const int64_t near = std::min(query.place + 1, longest_);
    return {query.place + 1 - near, near};
  }

  // Calls body(bucket, first key, end) for each run of keys whose times are in one bucket.
  template <typename Body>
  void ForBuckets(Query query, Body body) const {
    if (!times_) return;
    const int64_t *const times = times_ + query.item - query.place, now = times[query.place];
    for (int64_t first = 0, end; first <= query.place; first = end) {
      const int bucket = TimeBucket(now, times[first]);
      for (end = first + 1; end <= query.place && TimeBucket(now, times[end]) == bucket;) ++end;
      body(bucket, first, end);
    }
  }

  void AddBiases(Query query, float* row) const {
    const auto [far, near] = Distances(query);
    for (int64_t j = 0; j < far; ++j) row[j] += reversed_[0];
    AddRow(row + far, &reversed_[longest_ - near], 1.0f, near);
    ForBuckets(query, [&](int bucket, int64_t first, int64_t end) {
      std::for_each(row + first, row + end, [bias = of_time_->values[bucket]](float& score) { score += bias; });
    });
  }

  const Operand of_distance_;
  const int64_t longest_;
  std::optional<Operand> of_time_;
  const int64_t* times_;
  std::vector<float> reversed_;  // It has the biases of the distances in the order of the keys, as `sums_` does.
  PartialSums sums_;
};

// Operands: the queries, the keys and the values, each with its heads side by side, and then the weighing's. The option
// is the number of heads.
template <typename Weighing>
class SelfAttention {
 public:
  static constexpr int kSaved = 0;

  explicit SelfAttention(Arguments& in)
      : in_(in),
        queries_(in.Next()),
        keys_(in.Next(queries_.rows(), queries_.columns())),
        values_(in.Next(queries_.rows(), queries_.columns())),
        sequences_(in, queries_.rows()),
        heads_(std::max<int64_t>(in.call.option, 1)),
        width_(queries_.columns() / heads_),
        parts_(PartsFor(queries_.rows())),
        weighing_(in, queries_.rows(), heads_, width_, parts_) {
    RequireFit(width_ > 0 && width_ * heads_ == queries_.columns());
  }

  void Forward(const Threads& threads) const {
    const Rows out = in_.ResultLike(queries_);
    ForParts(threads, [&](int, int64_t longest, auto for_heads) {
      const Matrix transposed_keys(width_, longest), values(longest, width_);
      const Matrix weights(kBlock, longest), sums(kBlock, width_);
      for_heads([&](Head head) {
        CopyTransposed(transposed_keys, head.Of(keys_), head.length, width_);
        CopyRows(values, head.Of(values_), head.length, width_);
        for (int64_t first = 0; first < head.length; first += kBlock) {
          const int64_t end = std::min(first + kBlock, head.length), rows = end - first;
          Multiply({rows, end, width_}, head.Of(queries_, first), transposed_keys, weights);
          for (int64_t i = first; i < end; ++i) {
            weighing_.Forward(head.QueryAt(i), weights[i - first]);
            std::fill(weights[i - first] + i + 1, weights[i - first] + end, 0.0f);
          }
          Multiply({rows, width_, end}, weights, values, sums);
          CopyRows(head.Of(out, first), sums, rows, width_);
        }
      });
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) {
    Shaped(upstream, queries_.rows(), queries_.columns());
    const Rows out[] = {in_.ResultLike(queries_), in_.ResultLike(keys_), in_.ResultLike(values_)};
    ForParts(threads, [&](int part, int64_t longest, auto for_heads) {
      const Matrix transposed_keys(width_, longest), transposed_values(width_, longest), keys(longest, width_);
      const Matrix of_keys(longest, width_), of_values(longest, width_), block(kBlock, width_);
      const Matrix weights(kBlock, longest), slopes(kBlock, longest);
      for_heads([&](Head head) {
        CopyTransposed(transposed_keys, head.Of(keys_), head.length, width_);
        CopyTransposed(transposed_values, head.Of(values_), head.length, width_);
        CopyRows(keys, head.Of(keys_), head.length, width_);
        for (const Matrix* sums : {&of_keys, &of_values}) std::fill((*sums)[0], (*sums)[head.length], 0.0f);
        for (int64_t first = 0; first < head.length; first += kBlock) {
          const int64_t end = std::min(first + kBlock, head.length), rows = end - first;
          Multiply({rows, end, width_}, head.Of(queries_, first), transposed_keys, weights);
          Multiply({rows, end, width_}, head.Of(upstream, first), transposed_values, slopes);
          for (int64_t i = first; i < end; ++i) {
            weighing_.Backward(part, head.QueryAt(i), weights[i - first], slopes[i - first]);
            for (float* row : {weights[i - first], slopes[i - first]}) std::fill(row + i + 1, row + end, 0.0f);
          }
          Multiply({rows, width_, end}, slopes, keys, block);
          CopyRows(head.Of(out[0], first), block, rows, width_);
          CopyRows(block, head.Of(queries_, first), rows, width_);
          Multiply({end, width_, rows}, Transposed(slopes), block, of_keys, of_keys);
          CopyRows(block, head.Of(upstream, first), rows, width_);
          Multiply({end, width_, rows}, Transposed(weights), block, of_values, of_values);
        }
        CopyRows(head.Of(out[1]), of_keys, head.length, width_);
        CopyRows(head.Of(out[2]), of_values, head.length, width_);
      });
    });
    weighing_.WriteGradients(in_);
  }

 private:
  static constexpr int64_t kBlock = 24;  // the queries that are weighed at once

  // One head of one sequence.
  struct Head {
    Rows Of(Rows items, int64_t place = 0) const { return items.From(first + place, column); }
    Query QueryAt(int64_t place) const { return {first + place, place, number}; }

    int64_t first, length, number, column;
  };

  // Calls body(part, its longest length, a function that calls its argument with each Head of the part).
  template <typename Body>
  void ForParts(const Threads& threads, Body body) const {
    sequences_.ForParts(threads, parts_, 16 * queries_.columns(), [&](int part, int64_t begin, int64_t end) {
      int64_t longest = 0;
      for (int64_t s = begin; s < end; ++s) longest = std::max(longest, sequences_.Length(s));
      body(part, longest, [&](auto each) {
        for (int64_t s = begin; s < end; ++s) {
          for (int64_t h = 0; h < heads_; ++h) each(Head{sequences_.First(s), sequences_.Length(s), h, h * width_});
        }
      });
    });
  }

  const Arguments& in_;
  const Operand queries_, keys_, values_;
  const Sequences sequences_;
  const int64_t heads_, width_;
  const int parts_;
  Weighing weighing_;
};

using SoftmaxAttention = SelfAttention<SoftmaxWeighing>;
using HstuAttention = SelfAttention<HstuWeighing>;

}  // namespace densedemo::layers
