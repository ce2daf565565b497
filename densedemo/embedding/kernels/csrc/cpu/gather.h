// Copies or pools keys' vectors into a feature's output, from a shard or from the owners' reply.
#pragma once

#include <mutex>

#include "shard.h"

namespace densedemo {

inline void RequireWellFormed(const Feature& feature) {
  if (!feature.splits) return;
  for (int64_t bag = 0; bag < feature.bags; ++bag) {
    Require(IsWellFormed(feature, bag, BagAt(feature, bag)), kMalformedBags);
  }
}

// stored(i) is where the vector of key i lies. Where it gives null, compute(i, room) writes the vector.
template <typename Stored, typename Compute>
inline void Gather(const Threads& threads, const Feature& feature, int64_t row_width, Stored stored, Compute compute) {
  if (!feature.bags) return;
  RequireWellFormed(feature);
  const int64_t cost = std::max(feature.count, feature.bags) * row_width / feature.bags;
  threads.Ranges(feature.bags, cost, [&](int64_t begin, int64_t end) {
    std::vector<float> spare(row_width);
    WithWidth(row_width, [=, room = spare.data()](auto width) {
      const int64_t pitch = PitchOf(feature, width);
      const auto vector = [&](int64_t i) -> const float* {
        if (i + kAhead < feature.count) {
          if (const float* next = stored(i + kAhead)) PrefetchRow(next, width);
        }
        if (const float* row = stored(i)) return row;
        compute(i, room);
        return room;
      };
      if (!IsPooled(feature)) {
        for (int64_t i = begin; i < end; ++i) CopyRow(feature.vectors + i * pitch, vector(i), width);
        return;
      }
      for (int64_t number = begin; number < end; ++number) {
        const Bag bag = BagAt(feature, number);
        float* sum = feature.vectors + number * pitch;
        std::fill_n(sum, int(width), 0.0f);
        for (int64_t i = bag.begin; i < bag.end; ++i) AddRow(sum, vector(i), WeightAt(feature, i), width);
        if (feature.combiner != Combiner::kSum) ScaleRow(sum, FactorOf(feature, bag), width);
      }
    });
  });
}

inline void Expand(const Threads& all, const TableSpec* tables, const FeaturesByTable& batch, const float* reply) {
  std::vector<Feature> features;
  std::vector<int64_t> work;
  for (const std::vector<Feature>& of_table : batch.features) {
    for (const Feature& feature : of_table) {
      features.push_back(feature);
      work.push_back(std::max(feature.count, feature.bags) * tables[feature.table].width);
    }
  }
  all.Tasks(work, [&](int f, const Threads& threads) {
    const auto stored = [reply, positions = features[f].positions](int64_t i) {
      const float* vector = reply + positions[i];
      if (!vector) __builtin_unreachable();  // spares the narrow rows' loop a test
      return vector;
    };
    Gather(threads, features[f], tables[features[f].table].width, stored, [](int64_t, float*) {});
  });
}

inline void Lookup(const Threads& all, Shard* const* shards, const FeaturesByTable& batch, int64_t* bounds) {
  all.Tasks(WorkOf(batch, shards), [&](int t, const Threads& threads) {
    const Shard& shard = *shards[t];
    std::mutex mutex;
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (const Feature& feature : batch.features[t]) {
      threads.Ranges(feature.count, Grows(shard.spec) ? 8 : 1, [&](int64_t begin, int64_t end) {
        shard.FindAll(feature.keys + begin, end - begin, feature.rows + begin);
        for (int64_t i = begin; !Grows(shard.spec) && i < end; ++i) {
          if (feature.rows[i] != kNoRow) continue;
          const std::lock_guard<std::mutex> lock(mutex);
          low = std::min(low, feature.keys[i]);
          high = std::max(high, feature.keys[i]);
        }
      });
      const auto stored = [rows = feature.rows, values = shard.store.values.Row(0), width = shard.spec.width](
                              int64_t i) { return rows[i] == kNoRow ? nullptr : values + rows[i] * width; };
      Gather(threads, feature, shard.spec.width, stored,
             [&](int64_t i, float* room) { WriteInitialRow(shard.spec, feature.keys[i], room); });
    }
    if (bounds) bounds[2 * t] = low, bounds[2 * t + 1] = high;
  });
}

inline void BagFactors(const Threads&, const Feature& feature, float* factors) {
  RequireWellFormed(feature);
  for (int64_t bag = 0; bag < feature.bags; ++bag) factors[bag] = FactorOf(feature, BagAt(feature, bag));
}

// Calls body(key, its bag, what the bag's gradient is multiplied by for this key).
template <typename Body>
inline void ForEachKey(const Feature& feature, Body body) {
  if (!IsPooled(feature)) {
    for (int64_t i = 0; i < feature.count; ++i) body(i, i, 1.0f);
    return;
  }
  for (int64_t number = 0; number < feature.bags; ++number) {
    const Bag bag = BagAt(feature, number);
    Require(IsWellFormed(feature, number, bag), kMalformedBags);
    const float factor = FactorOf(feature, bag);
    for (int64_t i = bag.begin; i < bag.end; ++i) body(i, number, factor * WeightAt(feature, i));
  }
}

// Whether any key's gradient differs from its bag's.
inline bool ScalesGradients(const Feature& feature) { return feature.weights || feature.combiner != Combiner::kSum; }

}  // namespace densedemo
