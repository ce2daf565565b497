// Copies or pools keys' vectors into the features' outputs, from shards or from the owners' reply.
#pragma once

#include "../common/segments.h"
#include "shard.cuh"

namespace densedemo {

constexpr int kInFlight = 4;  // rows whose loads a lane issues before it uses the first

DD_KERNEL ResetBounds(int64_t tables, int64_t* bounds) {
  const Team team = Team::OfOne();
  for (int64_t t = team.first; t < tables; t += team.stride) bounds[2 * t] = INT64_MAX, bounds[2 * t + 1] = INT64_MIN;
}

// Only keys outside their table enter its bounds, so a sound batch makes no atomic operation.
DD_DEVICE void CheckKey(const TableSpec& table, int64_t key, int64_t* bounds) {
  if (IsValidKey(table, key)) return;
  atomicMin(reinterpret_cast<long long*>(bounds), static_cast<long long>(key));
  atomicMax(reinterpret_cast<long long*>(bounds + 1), static_cast<long long>(key));
}

DD_DEVICE int BagOfKey(const Feature& feature, int64_t i) {
  if (!feature.splits) return int(i) / int(feature.bag_size);
  return PartitionPoint(int(feature.bags - 1), [=, ends = feature.splits + 1](int bag) { return ends[bag] <= i; });
}

// A source first reads where a key's vector is, and then the vector, so that each can be done for
// several keys at once.
template <bool kMayBeNarrow>
struct FromShard {
  using Tables = const ShardView*;
  static constexpr int kHeavy = kMayBeNarrow;  // it needs more registers
  DD_DEVICE FromShard(Tables shards, const Feature& feature) : shard(shards[feature.table]), feature(feature) {}
  DD_DEVICE int width() const { return shard.width(); }
  DD_DEVICE int64_t Locate(int64_t i) const { return feature.rows[i]; }
  DD_DEVICE Quad Load(int64_t i, int64_t row, int column) const {
    return row == kNoRow ? shard.InitialQuad(feature.keys[i], column) : shard.LoadValues<kMayBeNarrow>(row, column);
  }

  const ShardView shard;
  const Feature& feature;
};

struct FromReply {
  static constexpr int kHeavy = 0;
  struct Tables {
    const TableSpec* specs;
    const float* reply;
  };
  DD_DEVICE FromReply(Tables tables, const Feature& feature)
      : reply(tables.reply), positions(feature.positions), floats(int(tables.specs[feature.table].width)) {}
  DD_DEVICE int width() const { return floats; }
  DD_DEVICE int64_t Locate(int64_t i) const { return positions[i]; }
  DD_DEVICE Quad Load(int64_t, int64_t position, int column) const {
    return position == kInSum ? Quad{} : LoadQuad(reply + position, column, floats);
  }

  const float* reply;
  const int32_t* positions;
  int floats;
};

// Loads the same quad of the vectors of keys first, first + stride and so on, as far as they lie before `end`.
template <typename Source>
DD_DEVICE void LoadSeveral(const Source& source, int64_t first, int64_t stride, int64_t end, int column,
                           Quad (&quads)[kInFlight]) {
  int64_t places[kInFlight];
  DD_UNROLL
  for (int k = 0; k < kInFlight; ++k) places[k] = first + k * stride < end ? source.Locate(first + k * stride) : 0;
  DD_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    quads[k] = first + k * stride < end ? source.Load(first + k * stride, places[k], column) : Quad{};
  }
}

template <typename Source>
DD_KERNEL_OF(4 - Source::kHeavy)
CopyVectors(Grid<Feature> grid, typename Source::Tables tables) {
  const auto [feature, team] = grid.Mine();
  const Source source(tables, feature);
  const int width = source.width();
  for (int64_t first = team.first; first < feature.count; first += int64_t{kInFlight} * team.stride) {
    for (int column = team.first_column(); column < width; column += team.column_stride()) {
      Quad quads[kInFlight];
      LoadSeveral(source, first, team.stride, feature.count, column, quads);
      DD_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int64_t i = first + int64_t{k} * team.stride;
        if (i < feature.count) StoreQuad(feature.vectors + i * PitchOf(feature, width), column, width, quads[k]);
      }
    }
  }
}

// A kernel cannot raise an error without the host waiting for it, so a malformed bag gives NaN.
template <typename Source>
DD_KERNEL_OF(3 - Source::kHeavy)
PoolVectors(Grid<Feature> grid, typename Source::Tables tables) {
  const auto [feature, team] = grid.Mine();
  const Source source(tables, feature);
  const int width = source.width();
  for (int64_t number = team.first; number < feature.bags; number += team.stride) {
    const Bag bag = BagAt(feature, number);
    const bool sound = IsWellFormed(feature, number, bag);
    const float factor = sound ? FactorOf(feature, bag) : NAN;
    for (int column = team.first_column(); column < width; column += team.column_stride()) {
      Quad sum{};
      for (int64_t first = bag.begin; sound && first < bag.end; first += kInFlight) {
        Quad quads[kInFlight];
        LoadSeveral(source, first, 1, bag.end, column, quads);
        DD_UNROLL
        for (int k = 0; k < kInFlight; ++k) {
          if (first + k < bag.end) AddQuad(sum, quads[k], WeightAt(feature, first + k));
        }
      }
      StoreQuad(feature.vectors + number * PitchOf(feature, width), column, width, ScaleQuad(sum, factor));
    }
  }
}

// The features whose vectors are copied, and those whose vectors are pooled.
struct Gather {
  template <typename WidthOf>
  Gather(Stream& stream, const FeaturesByTable& batch, WidthOf width_of) {
    JobList<Feature> to_copy, to_pool;
    for (int t = 0; t < batch.tables(); ++t) {
      for (const Feature& feature : batch.features[t]) {
        if (IsPooled(feature)) {
          to_pool.Add(feature, Spread::Rows(feature.bags, width_of(t), 1));
        } else {
          to_copy.Add(feature, Spread::Rows(feature.count, width_of(t), kInFlight));
        }
      }
    }
    copied = stream.Upload(to_copy);
    pooled = stream.Upload(to_pool);
  }

  template <typename Source>
  void From(Stream& stream, typename Source::Tables tables) const {
    stream.Launch(CopyVectors<Source>, copied, tables);
    stream.Launch(PoolVectors<Source>, pooled, tables);
  }

  Grid<Feature> copied, pooled;
};

inline void Expand(Stream& stream, const TableSpec* specs, const FeaturesByTable& batch, const float* reply) {
  const FromReply::Tables tables{stream.Upload(std::vector<TableSpec>(specs, specs + batch.tables())), reply};
  Gather(stream, batch, [&](int t) { return specs[t].width; }).From<FromReply>(stream, tables);
}

DD_KERNEL FindKeys(Grid<Feature> grid, const ShardView* shards, int64_t* bounds) {
  const auto [feature, team] = grid.Mine();
  const ShardView shard = shards[feature.table];
  for (int64_t i = team.first; i < feature.count; i += team.stride) {
    const int64_t key = feature.keys[i];
    feature.rows[i] = shard.Find(key);
    if (bounds) CheckKey(shard.spec, key, bounds + 2 * feature.table);
  }
}

// The two halves of a lookup. Creating either uploads its descriptors.
struct Finder {
  Finder(Stream& stream, const FeaturesByTable& batch) : tables(batch.tables()) {
    JobList<Feature> jobs;
    for (const std::vector<Feature>& features : batch.features) {
      for (const Feature& feature : features) jobs.Add(feature, Spread::Threads(feature.count));
    }
    by_key = stream.Upload(jobs);
  }

  void Run(Stream& stream, const ShardView* views, int64_t* bounds) const {
    if (bounds) stream.LaunchOver(ResetBounds, tables, bounds);
    stream.Launch(FindKeys, by_key, views, bounds);
  }

  int tables;
  Grid<Feature> by_key;
};

struct RowGather : Gather {
  RowGather(Stream& stream, Shard* const* shards, const FeaturesByTable& batch)
      : Gather(stream, batch, [&](int t) { return shards[t]->spec.width; }),
        views(UploadViews(stream, shards, batch.tables())),
        is_narrow(AnyIsNarrow(shards, batch.tables())) {}

  void Run(Stream& stream) const {
    is_narrow ? From<FromShard<true>>(stream, views) : From<FromShard<false>>(stream, views);
  }

  const ShardView* views;
  bool is_narrow;
};

inline void FindRows(Stream& stream, Shard* const* shards, const FeaturesByTable& batch, int64_t* bounds) {
  Finder(stream, batch).Run(stream, UploadViews(stream, shards, batch.tables()), bounds);
}

inline void GatherRows(Stream& stream, Shard* const* shards, const FeaturesByTable& batch) {
  RowGather(stream, shards, batch).Run(stream);
}

// Does both with one upload. `once_found` may change the rows before they are read.
template <typename Hook>
void Lookup(Stream& stream, Shard* const* shards, const FeaturesByTable& batch, int64_t* bounds, Hook once_found) {
  const RowGather gather(stream, shards, batch);
  Finder(stream, batch).Run(stream, gather.views, bounds);
  once_found();
  gather.Run(stream);
}

struct FactorJob {
  Feature feature;
  float* factors;
};

DD_KERNEL WriteBagFactors(Grid<FactorJob> grid) {
  const auto [job, team] = grid.Mine();
  for (int64_t number = team.first; number < job.feature.bags; number += team.stride) {
    const Bag bag = BagAt(job.feature, number);
    job.factors[number] = IsWellFormed(job.feature, number, bag) ? FactorOf(job.feature, bag) : NAN;
  }
}

inline void BagFactors(Stream& stream, const Feature& feature, float* factors) {
  stream.Launch(WriteBagFactors, GridOf(stream, FactorJob{feature, factors}, Spread::Threads(feature.bags)));
}

}  // namespace densedemo
