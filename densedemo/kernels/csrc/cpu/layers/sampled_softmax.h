// The cross-entropy of each position's own item against negatives that it picks from a pool of rows.
#pragma once

#include "../../common/sequences.h"
#include "parts.h"
#include "softmax.h"

namespace densedemo::layers {

// Operands: each position's query, its positive and that one's bias; the pool's rows, and their biases. The integers
// are each position's seed, then its key, and then the pool's keys. The option is how many negatives a position picks.
// The output is each position's loss.
class SampledSoftmax {
 public:
  static constexpr int kSaved = 1;  // each negative's share of the softmax

  explicit SampledSoftmax(Arguments& in)
      : in_(in),
        queries_(in.Next()),
        positions_(queries_.rows()),
        width_(queries_.columns()),
        count_(int64_t(in.call.option)),
        positives_(in.Next(positions_, width_)),
        positive_biases_(in.Next(positions_, 1)),
        pool_(in.Next(kAnySize, width_)),
        pool_biases_(in.Next(pool_.rows(), 1)),
        seeds_(in.Integers(2 * positions_ + pool_.rows())),
        rows_(pool_.rows(), width_, pool_) {
    RequireFit(count_ > 0 && pool_.rows() > 0 && pool_.rows() <= UINT32_MAX);
  }

  void Forward(const Threads& threads) const {
    const Rows losses = in_.Result(positions_, 1), shares = in_.Result(positions_, count_);
    const int64_t *const keys = seeds_ + positions_, *const pool_keys = keys + positions_;
    ForPositions(threads, PartsFor(positions_), [&](int, int64_t i, Room& room) {
      float* const logits = room.logits.values;
      for (int64_t j = 0; j < count_; j += kAtOnce) Products(room.query.values, &room.picks[j], logits + j);
      for (int64_t j = 0; j < count_; ++j) {
        logits[j] += pool_keys[room.picks[j]] == keys[i] ? -INFINITY : *pool_biases_[room.picks[j]];
      }
      const float own = Dot(queries_[i], positives_[i], width_) + *positive_biases_[i];
      *losses[i] = Softmax(logits, count_, own) - own;
      CopyFloats(shares[i], logits, count_);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand* results) const {
    Shaped(upstream, positions_, 1);
    const Rows shares = Shaped(results[1], positions_, count_);
    const Rows of_queries = in_.ResultLike(queries_), of_positives = in_.ResultLike(positives_);
    const Rows of_positive_biases = in_.ResultLike(positive_biases_);
    // Each part has sums for the whole pool, and should add to each of their rows many times.
    const int64_t worthwhile = std::max<int64_t>(positions_ * count_ / (48 * pool_.rows()), 1);
    const int parts = int(std::min<int64_t>(PartsFor(positions_, pool_.rows() * width_), worthwhile));
    PartialSums of_pool(parts, pool_.rows(), width_), of_biases(parts, 1, pool_.rows());
    ForPositions(threads, parts, [&](int part, int64_t i, Room& room) {
      float *const slopes = room.logits.values, *const bias_sums = of_biases.Of(part).values, own_slope = 0;
      for (int64_t j = 0; j < count_; ++j) {
        bias_sums[room.picks[j]] += slopes[j] = *upstream[i] * shares[i][j];
        own_slope -= slopes[j];
      }
      AddGradients(room, of_pool.Of(part));
      *of_positive_biases[i] = own_slope;
      AddRow(room.query.values, positives_[i], own_slope, width_);
      CopyFloats(of_queries[i], room.query.values, width_);
      std::transform(queries_[i], queries_[i + 1], of_positives[i], [=](float x) { return own_slope * x; });
    });
    CopyRows(in_.ResultLike(pool_), of_pool.Total(), pool_.rows(), width_);
    std::copy_n(of_biases.Total().values, pool_.rows(), in_.ResultLike(pool_biases_).values);
  }

 private:
  static constexpr int kAtOnce = 4;  // so many sums are independent, and hide each other's latency

  // One position's query, the rows of the pool that it picks, and a number for each of those.
  struct Room {
    Matrix query, logits;
    std::vector<uint32_t> picks;
  };

  template <typename Body>
  void ForPositions(const Threads& threads, int parts, Body body) const {
    ForParts(threads, parts, positions_ * count_ * width_, [&](int part) {
      const uint32_t picks = uint32_t(RoundUp(count_, kAtOnce));
      Room room{{1, width_}, {1, picks}, std::vector<uint32_t>(picks)};
      for (int64_t i = positions_ * part / parts; i < positions_ * (part + 1) / parts; ++i) {
        const uint64_t choices = uint32_t(pool_.rows()), seed = seeds_[i];
        for (uint32_t j = 0; j < picks; ++j) room.picks[j] = uint32_t(ColumnBits(seed, j) * choices >> 32);
        CopyFloats(room.query.values, queries_[i], width_);
        body(part, i, room);
      }
    });
  }

  void Products(const float* query, const uint32_t* picks, float* products) const {
    Lanes sums[kAtOnce] = {};
    for (int64_t k = 0; k < rows_.pitch; k += kLanes) {
      for (int n = 0; n < kAtOnce; ++n) sums[n] += LoadLanes(query + k) * LoadLanes(rows_[picks[n]] + k);
    }
    for (int n = 0; n < kAtOnce; ++n) products[n] = SumOfLanes(sums[n]);
  }

  // Takes the gradients of a position's logits. It adds those of its negatives to `sums`, and replaces its query by
  // that one's gradient.
  void AddGradients(const Room& room, Rows sums) const {
    int64_t first = 0;
    for (; first + kAtOnce * kLanes <= rows_.pitch; first += kAtOnce * kLanes) AddColumns<kAtOnce>(room, sums, first);
    if ((rows_.pitch - first) / kLanes == 3) return AddColumns<3>(room, sums, first);
    for (; first < rows_.pitch; first += kLanes) AddColumns<1>(room, sums, first);
  }

  template <int kRegisters>
  void AddColumns(const Room& room, Rows sums, int64_t first) const {
    const float *const slopes = room.logits.values, *const rows = rows_.values + first;
    const uint32_t* const picks = room.picks.data();
    Lanes query[kRegisters], of_query[kRegisters] = {};
    for (int k = 0; k < kRegisters; ++k) query[k] = LoadLanes(room.query.values + first + k * kLanes);
    for (int64_t j = 0, count = count_; j < count; ++j) {
      const float slope = slopes[j];
      const int64_t start = picks[j] * sums.pitch;
      for (int k = 0; k < kRegisters; ++k) {
        of_query[k] += slope * LoadLanes(rows + start + k * kLanes);
        AddLanes(sums.values + first + start + k * kLanes, slope * query[k]);
      }
    }
    for (int k = 0; k < kRegisters; ++k) StoreLanes(room.query.values + first + k * kLanes, of_query[k]);
  }

  const Arguments& in_;
  const Operand queries_;
  const int64_t positions_, width_, count_;
  const Operand positives_, positive_biases_, pool_, pool_biases_;
  const int64_t* const seeds_;
  const Matrix rows_;  // the pool's, padded
};

}  // namespace densedemo::layers
