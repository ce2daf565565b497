// Which keys make up a bag, and how a combiner scales their sum.
#pragma once

#include <cmath>
#include <vector>

#include "errors.h"

namespace densedemo {

struct Bag {
  int64_t begin, end;
};

// False where each vector is simply its key's row.
DD_INLINE bool IsPooled(const Feature& feature) { return feature.splits || feature.weights || feature.bag_size != 1; }

DD_INLINE Bag BagAt(const Feature& feature, int64_t number) {
  if (feature.splits) return {feature.splits[number], feature.splits[number + 1]};
  return {number * feature.bag_size, (number + 1) * feature.bag_size};
}

// Whether the splits around this bag are those of a partition of the keys.
DD_INLINE bool IsWellFormed(const Feature& feature, int64_t number, Bag bag) {
  return (number == 0 ? bag.begin == 0 : bag.begin >= 0) && bag.begin <= bag.end &&
         (number == feature.bags - 1 ? bag.end == feature.count : bag.end <= feature.count);
}

DD_INLINE int64_t PitchOf(const Feature& feature, int64_t width) { return feature.pitch ? feature.pitch : width; }

DD_INLINE float WeightAt(const Feature& feature, int64_t key) { return feature.weights ? feature.weights[key] : 1.0f; }

// Returns what the combiner multiplies a bag's weighted sum by, or 0 if its weights add up to 0.
DD_INLINE float FactorOf(const Feature& feature, Bag bag) {
  if (feature.combiner == Combiner::kSum) return 1.0f;
  const bool mean = feature.combiner == Combiner::kMean;
  float total = float(bag.end - bag.begin);
  if (feature.weights) {
    total = 0;
    for (int64_t i = bag.begin; i < bag.end; ++i) total += feature.weights[i] * (mean ? 1.0f : feature.weights[i]);
  }
  return total == 0 ? 0.0f : 1.0f / (mean ? total : sqrtf(total));
}

constexpr const char* kMalformedBags = "the bags of a feature do not divide its keys";

// A batch's features, by table and otherwise in their order.
struct FeaturesByTable {
  explicit FeaturesByTable(const Batch& batch) : features(batch.table_count), keys(batch.table_count) {
    for (int64_t i = 0; i < batch.feature_count; ++i) {
      const Feature& feature = batch.features[i];
      Require(0 <= feature.table && feature.table < batch.table_count, "a feature names no table");
      Require(feature.splits ? feature.bags > 0 || !feature.count : feature.bags * feature.bag_size == feature.count,
              kMalformedBags);
      features[feature.table].push_back(feature);
      keys[feature.table] += feature.count;
      total_keys += feature.count;
    }
    RequireInt32(total_keys);
  }

  int tables() const { return int(features.size()); }

  std::vector<std::vector<Feature>> features;
  std::vector<int64_t> keys;  // of each table
  int64_t total_keys = 0;
};

}  // namespace densedemo
