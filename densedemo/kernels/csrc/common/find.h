// Reads the rows of given keys without changing the shard. It is a job of ForEach, which lifetime.h describes.
#pragma once

#include <cstring>

#include "access_stats.h"

namespace densedemo {

struct CopyByKey {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    if (kOnCpu && i + 32 < count) view.PrefetchKey(keys[i + 32]);
    const int64_t row = view.Find(keys[i]);
    found[i] = row != kNoRow;
    if (row == kNoRow) return;
    if (matrix == kStats) {
      memcpy(values + i * width, view.StatsAt(row), sizeof(AccessStats));
    } else {
      view.ReadRow(matrix, row, values + i * width);
    }
  }

  ShardView view;
  const int64_t* keys;
  int64_t count, matrix, width;
  bool* found;
  float* values;
  Counter* counters = nullptr;
};

// The first half of that, for a shard whose rows are elsewhere.
struct FindByKey {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const { found[i] = (rows[i] = view.Find(keys[i])) != kNoRow; }

  ShardView view;
  const int64_t* keys;
  int64_t count;
  bool* found;
  int64_t* rows;
  Counter* counters = nullptr;
};

}  // namespace densedemo
