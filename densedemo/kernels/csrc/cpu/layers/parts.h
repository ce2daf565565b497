// Divides a batch into parts, which threads take as they get free.
//
// The parts depend on the batch alone, and what they add up is joined in their order. So no result depends on the
// number of threads.
#pragma once

#include <optional>

#include "../threads.h"
#include "arguments.h"

namespace densedemo::layers {

// Returns the number of parts for so many rows, if each part keeps so many floats of sums.
inline int PartsFor(int64_t rows, int64_t sums = 0) {
  constexpr int64_t kLeastRows = 256, kMostParts = 32, kMostSums = 1 << 24;
  return int(std::clamp<int64_t>(std::min(rows / kLeastRows, kMostSums / (sums + 1)), 1, kMostParts));
}

template <typename Body>
void ForParts(const Threads& threads, int parts, int64_t work, Body body) {
  std::atomic<int> next{0};
  threads.Each(std::min(parts, threads.For(work)), [&](int) {
    for (int part; (part = next++) < parts;) body(part);
  });
}

// Calls body(part, first row, count) for blocks of rows that are small enough to stay in the cache.
template <typename Body>
void ForRowBlocks(const Threads& threads, int64_t rows, int64_t work_a_row, Body body) {
  constexpr int64_t kRows = 32;
  const int parts = PartsFor(rows);
  ForParts(threads, parts, rows * work_a_row, [&](int part) {
    const int64_t end = rows * (part + 1) / parts;
    for (int64_t i = rows * part / parts; i < end; i += kRows) body(part, i, std::min(kRows, end - i));
  });
}

// A matrix for each part to add to.
class PartialSums {
 public:
  PartialSums(int parts, int64_t rows, int64_t columns) : rows_(rows), columns_(columns), sums_(parts) {}

  Rows Of(int part) { return sums_[part] ? *sums_[part] : sums_[part].emplace(rows_, columns_); }

  Matrix Total() const {
    Matrix total(rows_, columns_);
    for (const std::optional<Matrix>& sum : sums_) {
      if (sum) AddRow(total.values, sum->values, 1.0f, rows_ * total.pitch);
    }
    return total;
  }

 private:
  int64_t rows_, columns_;
  std::vector<std::optional<Matrix>> sums_;
};

// Where each sample's items lie.
class Sequences {
 public:
  Sequences(const Arguments& in, int64_t items) : samples(in.call.split_count - 1), splits_(in.call.splits) {
    RequireFit(samples >= 0 && !splits_[0] && splits_[samples] == items &&
               std::is_sorted(splits_, splits_ + samples + 1));
  }

  int64_t First(int64_t sample) const { return splits_[sample]; }
  int64_t Length(int64_t sample) const { return splits_[sample + 1] - splits_[sample]; }
  int64_t items() const { return splits_[samples]; }

  // Calls body(part, its first sample, the next part's) for parts of whole samples, with about as many items each.
  template <typename Body>
  void ForParts(const Threads& threads, int parts, int64_t work_an_item, Body body) const {
    const auto start = [&](int part) -> int64_t {
      return part == parts ? samples : std::lower_bound(splits_, splits_ + samples, items() * part / parts) - splits_;
    };
    layers::ForParts(threads, parts, items() * work_an_item,
                     [&](int part) { body(part, start(part), start(part + 1)); });
  }

  // Calls body(sample, first item, count) for each sample that has some of these items.
  template <typename Body>
  void ForRuns(int64_t first, int64_t count, Body body) const {
    const int64_t end = first + count;
    for (int64_t s = std::upper_bound(splits_, splits_ + samples, first) - splits_ - 1; first < end; ++s) {
      const int64_t stop = std::min(splits_[s + 1], end);
      if (first < stop) body(s, first, stop - first);
      first = stop;
    }
  }

  const int64_t samples;

 private:
  const int64_t* splits_;
};

}  // namespace densedemo::layers
