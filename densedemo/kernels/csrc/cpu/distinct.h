// Makes the numbers in some arrays distinct, and tells each place where its number went.
#pragma once

#include <mutex>

#include "key_index.h"
#include "threads.h"

namespace densedemo {

// Call Add for each array, then Find, Place for each distinct key, and WritePositions.
class DistinctKeys {
 public:
  struct Array {
    const int64_t* keys;
    int32_t* positions;
    int64_t count;
  };

  void Add(const Array& array) {
    arrays_.push_back(array);
    total_ += array.count;
  }

  void Find(const Threads& threads) {
    if (!total_) return;
    FindBounds(threads);
    // Keys that lie close together index an array, which beats hashing and runs on all threads.
    direct_ = uint64_t(high) - uint64_t(low) < uint64_t(4 * total_);
    if (!direct_) {
      KeyIndex index(std::min<int64_t>(total_, 1 << 17));
      for (const Array& array : arrays_) index.InsertAll(array.keys, array.count, array.positions);
      keys.assign(index.keys().begin(), index.keys().end());
      offsets_.resize(keys.size());
      return;
    }
    offsets_.assign(high - low + 1, 0);
    ForRanges(threads, [seen = offsets_.data(), low = low](Array array, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        int32_t* flag = seen + (array.keys[i] - low);
        if (!__atomic_load_n(flag, __ATOMIC_RELAXED)) __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
      }
    });
    for (size_t i = 0; i < offsets_.size(); ++i) {
      if (offsets_[i]) keys.push_back(low + int64_t(i));
    }
  }

  // Gives the i-th distinct key its position.
  void Place(int64_t i, int32_t position) { offsets_[direct_ ? keys[i] - low : i] = position; }

  void WritePositions(const Threads& threads) const {
    ForRanges(threads,
              [offsets = offsets_.data(), low = low, direct = direct_](Array array, int64_t begin, int64_t end) {
                if (direct) {
                  for (int64_t i = begin; i < end; ++i) array.positions[i] = offsets[array.keys[i] - low];
                } else {
                  for (int64_t i = begin; i < end; ++i) array.positions[i] = offsets[array.positions[i]];
                }
              });
  }

  std::vector<int64_t> keys;
  int64_t low = INT64_MAX, high = INT64_MIN;

 private:
  template <typename Body>
  void ForRanges(const Threads& threads, Body body) const {
    for (const Array& array : arrays_) {
      threads.Ranges(array.count, 1, [&](int64_t begin, int64_t end) { body(array, begin, end); });
    }
  }

  void FindBounds(const Threads& threads) {
    std::mutex mutex;
    ForRanges(threads, [&](Array array, int64_t begin, int64_t end) {
      int64_t least = INT64_MAX, most = INT64_MIN;
      for (int64_t i = begin; i < end; ++i) {
        least = std::min(least, array.keys[i]);
        most = std::max(most, array.keys[i]);
      }
      const std::lock_guard<std::mutex> lock(mutex);
      low = std::min(low, least);
      high = std::max(high, most);
    });
  }

  std::vector<Array> arrays_;
  std::vector<int32_t> offsets_;  // by key - low if direct, else by the key's number
  int64_t total_ = 0;
  bool direct_ = false;
};

}  // namespace densedemo
