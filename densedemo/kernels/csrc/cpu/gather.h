// Copies or pools keys' vectors into a feature's output, from a shard or from the owners' reply.
#pragma once

#include <mutex>

#include "shard.h"
#include "tiles.h"

namespace densedemo {

inline void RequireWellFormed(const Feature& feature) {
  if (!feature.splits) return;
  for (int64_t bag = 0; bag < feature.bags; ++bag) {
    Require(IsWellFormed(feature, bag, BagAt(feature, bag)), kMalformedBags);
  }
}

// The next three are sources of vectors. Stored(i) points to key i's vector, or is null; Compute(i, room) then writes
// it.
struct FromReply {
  const float* Stored(int64_t i) const {
    const float* vector = reply + feature->positions[i];
    if (!vector) __builtin_unreachable();  // spares the narrow rows' loop a test
    return vector;
  }
  void Compute(int64_t, float*) const {}
  bool IsInSum(int64_t i) const { return feature->positions[i] == kInSum; }

  const Feature* feature;
  int64_t width;
  const float* reply;
};

struct FromShard {
  const float* Stored(int64_t i) const { return rows[i] == kNoRow ? nullptr : values + rows[i] * width; }
  __attribute__((noinline)) void Compute(int64_t i, float* room) const {
    WriteInitialRow(*table, feature->keys[i], room);
  }
  bool IsInSum(int64_t) const { return false; }

  const Feature* feature;
  int64_t width;
  const TableSpec* table;
  const int64_t* rows;
  const float* values;
};

template <typename Wire>
struct FromNarrowShard {
  const float* Stored(int64_t) const { return nullptr; }
  void Compute(int64_t i, float* room) const {
    const int64_t words = (width + 1) / 2, later = i + kAhead < feature->count ? rows[i + kAhead] : kNoRow;
    if (later != kNoRow) PrefetchRow(values + later * words, int(words));
    if (rows[i] == kNoRow) return WriteInitialRow(*table, feature->keys[i], room);
    WidenRow<Wire>(room, values + rows[i] * words, width);
  }
  bool IsInSum(int64_t) const { return false; }

  const Feature* feature;
  int64_t width;
  const TableSpec* table;
  const int64_t* rows;
  const float* values;
};

template <typename Source, typename Width>
inline void GatherBags(const Source source, int64_t begin, int64_t end, Width width, float* room) {
  const Feature feature = *source.feature;
  const int64_t pitch = PitchOf(feature, width);
  const auto vector = [&](int64_t i) -> const float* {
    if (i + kAhead < feature.count) {
      if (const float* next = source.Stored(i + kAhead)) PrefetchRow(next, width);
    }
    if (const float* row = source.Stored(i)) return row;
    source.Compute(i, room);
    return room;
  };
  if (!IsPooled(feature)) {
    for (int64_t i = begin; i < end; ++i) {
      if (pitch > width && i + kAhead < feature.bags) PrefetchRow(feature.vectors + (i + kAhead) * pitch, width);
      CopyRow(feature.vectors + i * pitch, vector(i), width);
    }
    return;
  }
  for (int64_t number = begin; number < end; ++number) {
    const Bag bag = BagAt(feature, number);
    float in_registers[std::max(kKnownWidth<Width>, 1)];
    float* const output = feature.vectors + number * pitch;
    float* const sum = kKnownWidth<Width> ? in_registers : output;
    for (int j = 0; j < width; ++j) sum[j] = 0;
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (!source.IsInSum(i)) AddRow(sum, vector(i), WeightAt(feature, i), width);
    }
    const float factor = FactorOf(feature, bag);
    for (int j = 0; j < width; ++j) output[j] = sum[j] * factor;
  }
}

// Writes all sources' outputs. Features with equally many bags form a group, whose bags the threads divide.
template <typename Source>
inline void Gather(const Threads& all, std::vector<Source> sources) {
  std::stable_sort(sources.begin(), sources.end(),
                   [](const Source& a, const Source& b) { return a.feature->bags < b.feature->bags; });
  std::vector<std::vector<Source>> groups;
  std::vector<int64_t> work;
  int64_t widest = 0;
  for (const Source& source : sources) {
    const Feature& feature = *source.feature;
    RequireWellFormed(feature);
    if (!feature.bags) continue;
    if (groups.empty() || groups.back()[0].feature->bags != feature.bags) groups.emplace_back(), work.push_back(0);
    groups.back().push_back(source);
    work.back() += std::max(feature.count, feature.bags) * source.width;
    widest = std::max(widest, source.width);
  }
  all.Tasks(work, [&](int g, const Threads& threads) {
    const int64_t bags = groups[g][0].feature->bags;
    threads.Ranges(bags, work[g] / bags, [&](int64_t begin, int64_t end) {
      std::vector<float> room(widest);
      ForTiles(groups[g], begin, end, [&](const Source& source, int64_t first, int64_t last) {
        WithWidth(source.width, [&](auto width) { GatherBags(source, first, last, width, room.data()); });
      });
    });
  });
}

inline void Expand(const Threads& all, const TableSpec* tables, const FeaturesByTable& batch, const float* reply) {
  std::vector<FromReply> sources;
  for (const std::vector<Feature>& features : batch.features) {
    for (const Feature& feature : features) sources.push_back({&feature, tables[feature.table].width, reply});
  }
  Gather(all, std::move(sources));
}

inline void FindRows(const Threads& all, Shard* const* shards, const FeaturesByTable& batch, int64_t* bounds) {
  std::vector<int64_t> work;
  const auto cost = [&](int t) { return Grows(shards[t]->spec) ? 16 : 2; };
  for (int t = 0; t < batch.tables(); ++t) work.push_back(batch.keys[t] * cost(t));
  all.Tasks(work, [&](int t, const Threads& threads) {
    const Shard& shard = *shards[t];
    std::mutex mutex;
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (const Feature& feature : batch.features[t]) {
      threads.Ranges(feature.count, cost(t), [&](int64_t begin, int64_t end) {
        const bool found_all = shard.FindAll(feature.keys + begin, end - begin, feature.rows + begin);
        if (found_all || Grows(shard.spec)) return;
        const std::lock_guard<std::mutex> lock(mutex);
        for (int64_t i = begin; i < end; ++i) {
          if (feature.rows[i] == kNoRow) low = std::min(low, feature.keys[i]), high = std::max(high, feature.keys[i]);
        }
      });
    }
    if (bounds) bounds[2 * t] = low, bounds[2 * t + 1] = high;
  });
}

template <typename Source>
void GatherStored(const Threads& all, Shard* const* shards, const FeaturesByTable& batch, Storage storage) {
  std::vector<Source> sources;
  for (int t = 0; t < batch.tables(); ++t) {
    const Shard& shard = *shards[t];
    if (shard.spec.storage != storage) continue;
    for (const Feature& feature : batch.features[t]) {
      sources.push_back({&feature, shard.spec.width, &shard.spec, feature.rows, shard.store.values.Row(0)});
    }
  }
  if (!sources.empty()) Gather(all, std::move(sources));
}

inline void GatherRows(const Threads& all, Shard* const* shards, const FeaturesByTable& batch) {
  GatherStored<FromShard>(all, shards, batch, Storage::kFloat32);
  GatherStored<FromNarrowShard<Float16>>(all, shards, batch, Storage::kFloat16);
  GatherStored<FromNarrowShard<Bfloat16>>(all, shards, batch, Storage::kBfloat16);
}

// `once_found` may change the rows before they are read.
template <typename Hook>
void Lookup(const Threads& all, Shard* const* shards, const FeaturesByTable& batch, int64_t* bounds, Hook once_found) {
  FindRows(all, shards, batch, bounds);
  once_found();
  GatherRows(all, shards, batch);
}

inline void BagFactors(const Threads&, const Feature& feature, float* factors) {
  RequireWellFormed(feature);
  for (int64_t bag = 0; bag < feature.bags; ++bag) factors[bag] = FactorOf(feature, BagAt(feature, bag));
}

// Calls body(key, its bag, what the bag's gradient is multiplied by for this key).
template <typename Body>
__attribute__((always_inline)) inline void ForEachKey(const Feature& feature, Body body) {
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
