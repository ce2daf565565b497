// Sorts a table's keys into those whose row no other key has, and the rest.
//
// The first kind can be stepped straight from their gradients. The gradients of the rest are summed first.
#pragma once

#include <memory>

#include "gather.h"

namespace densedemo {

// A key's share of its bag's gradient.
struct Term {
  int64_t target;  // its row, or the number of its sum
  int32_t bag;
  float factor;
};

// Terms of one feature, in the order of their bags.
struct TermRange {
  const Term *next, *end;
};

template <typename T>
using Uninitialised = std::unique_ptr<T[]>;

// The terms of those rows that hash to `part` of `parts`. No loop here branches on a key.
class Terms {
 public:
  Terms(const std::vector<Feature>& features, int64_t table_rows, uint32_t part, uint32_t parts) {
    const auto is_mine = [=](int64_t row) { return (row != kNoRow) & ((Hash(row) & 0xFFFF) * parts >> 16 == part); };
    int64_t room = 0;
    for (const Feature& feature : features) {
      RequireInt32(feature.bags);
      room += parts == 1 ? feature.count : std::count_if(feature.rows, feature.rows + feature.count, is_mine);
    }
    once_.reset(new Term[room + 1]);
    std::vector<int64_t> ends;
    Term* next = once_.get();
    for (const Feature& feature : features) {
      next = parts == 1 ? Collect(feature, next, [](int64_t row) { return row != kNoRow; })
                        : Collect(feature, next, is_mine);
      ends.push_back(next - once_.get());
    }
    const int64_t count = next - once_.get();
    Separate(ends, NumberSums(count, table_rows).get());
  }

  std::vector<TermRange> once, repeated;  // by feature
  std::vector<int64_t> summed_rows;       // by the number of their sum

 private:
  static uint32_t Hash(int64_t row) { return uint32_t(uint64_t(row) * kGolden >> 32); }

  template <typename Predicate>
  __attribute__((noinline)) static Term* Collect(const Feature feature, Term* __restrict next, Predicate is_mine) {
    ForEachKey(feature, [&](int64_t i, int64_t bag, float factor) {
      const int64_t row = feature.rows[i];
      *next = {row, int32_t(bag), factor};
      next += is_mine(row);
    });
    return next;
  }

  // Returns for each term the number of its row's sum, or -1 if it is the row's only term.
  Uninitialised<int32_t> NumberSums(int64_t count, int64_t table_rows) {
    Uninitialised<int32_t> firsts(new int32_t[count]), numbers(new int32_t[count]);
    table_rows <= 4 * count ? FindFirsts<true>(count, table_rows, firsts.get())
                            : FindFirsts<false>(count, 4 * count, firsts.get());
    for (int32_t i = 0; i < count; ++i) numbers[i] = 0, numbers[firsts[i]] = firsts[i] != i;
    summed_rows.resize(count / 2 + 1);
    int32_t sums = 0;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t begins_sum = numbers[i];
      summed_rows[sums] = once_[i].target;
      numbers[i] = sums | (begins_sum - 1);
      numbers[i] = numbers[firsts[i]];
      sums += begins_sum;
    }
    summed_rows.resize(sums);
    return numbers;
  }

  // Finds the first term of each term's row. A small table has a slot for every row, and a large one hashes them.
  template <bool kDirect>
  void FindFirsts(int64_t count, uint64_t size, int32_t* __restrict firsts) const {
    constexpr uint32_t kFree = INT32_MAX;
    std::vector<uint32_t> slots(size, kFree);
    const Term* __restrict terms = once_.get();
    const auto home = [=](int64_t i) { return kDirect ? terms[i].target : Hash(terms[i].target) * (size / 2) >> 31; };
    for (uint32_t i = 0; i < count; ++i) {
      if (i + kAhead < count) __builtin_prefetch(&slots[home(i + kAhead)]);
      uint64_t at = home(i);
      while (!kDirect && terms[std::min(slots[at], i)].target != terms[i].target) at = at + 1 == size ? 0 : at + 1;
      firsts[i] = slots[at] = std::min(slots[at], i);
    }
  }

  // Moves the terms of repeated rows to `repeated_`, and closes the gaps in `once_`.
  void Separate(const std::vector<int64_t>& ends, const int32_t* __restrict sums) {
    repeated_.reset(new Term[(ends.empty() ? 0 : ends.back()) + 1]);
    Term *alone = once_.get(), *shared = repeated_.get();
    int64_t i = 0;
    for (int64_t end : ends) {
      const Term *first_alone = alone, *first_shared = shared;
      for (; i < end; ++i) {
        const Term term = once_[i];
        *alone = term;
        *shared = {sums[i], term.bag, term.factor};
        alone += sums[i] < 0;
        shared += sums[i] >= 0;
      }
      once.push_back({first_alone, alone});
      repeated.push_back({first_shared, shared});
    }
  }

  Uninitialised<Term> once_, repeated_;
};

}  // namespace densedemo
