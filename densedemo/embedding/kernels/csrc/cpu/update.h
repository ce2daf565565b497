// Sums each row's gradients over features, workers and lookups, and steps the row once.
#pragma once

#include <memory>

#include "../common/rules.h"
#include "distinct.h"
#include "gather.h"

namespace densedemo {

// A table's gradients, grouped by row and otherwise in the order of the keys.
struct GradientsByRow {
  GradientsByRow(const Threads& threads, const std::vector<Feature>& features, int64_t keys, int64_t width)
      : sources(new const float*[keys]),
        factors(std::any_of(features.begin(), features.end(), ScalesGradients) ? new float[keys] : nullptr) {
    const std::unique_ptr<int32_t[]> groups(new int32_t[keys]);
    DistinctKeys distinct;
    int32_t* next = groups.get();
    for (const Feature& feature : features) {
      distinct.Add({feature.rows, next, feature.count});
      next += feature.count;
    }
    distinct.Find(threads);
    for (size_t i = 0; i < distinct.keys.size(); ++i) distinct.Place(i, int32_t(i));
    distinct.WritePositions(threads);
    rows = std::move(distinct.keys);

    // A counting sort, which leaves each group's start one place further down than it counted it.
    starts.resize(rows.size() + 2);
    for (int64_t i = 0; i < keys; ++i) ++starts[groups[i] + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    next = groups.get();
    for (const Feature& feature : features) {
      ForEachKey(feature, [&](int64_t i, int64_t bag, float factor) {
        const int32_t place = starts[next[i] + 1]++;
        sources[place] = feature.vectors + bag * PitchOf(feature, width);
        if (factors) factors[place] = factor;
      });
      next += feature.count;
    }
  }

  // The gradient of rows[i] sums sources[starts[i]] to sources[starts[i + 1] - 1], each times its factor.
  std::vector<int64_t> rows;
  std::vector<int32_t> starts;
  std::unique_ptr<const float*[]> sources;
  std::unique_ptr<float[]> factors;  // null if all are 1
};

template <typename Rule, typename Width>
class Stepper {
 public:
  Stepper(const Shard& shard, const Step& step, Width width)
      : shard_(shard), step_(step), width_(width), values_(shard.store.values.Row(0)) {
    for (size_t i = 0; i < shard.store.state.size(); ++i) state_[i] = shard.store.state[i].Row(0);
  }

  // For a feature whose rows are distinct, and have a gradient each.
  void StepDistinct(const Threads& threads, const Feature& feature) const {
    threads.Ranges(feature.count, 2 * width_ + 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (i + kAhead / 2 < end) Prefetch(feature.rows[i + kAhead / 2]);
        StepRow(feature.rows[i], feature.vectors + i * width_);
      }
    });
  }

  void StepGroups(const Threads& threads, const GradientsByRow& in) const {
    const int64_t count = in.rows.size(), total = in.starts.back();
    const auto source = [&](int64_t k) {
      if (k + kAhead / 2 < total) PrefetchRow(in.sources[k + kAhead / 2], width_);
      return in.sources[k];
    };
    // Rows differ in their number of gradients, so threads take small runs as they get free.
    constexpr int64_t kRun = 512;
    std::atomic<int64_t> next{0};
    threads.Each(threads.For((total + 2 * count) * width_), [&](int) {
      std::vector<float> sum(width_);
      for (int64_t begin; (begin = next.fetch_add(kRun)) < count;) {
        for (int64_t i = begin; i < std::min(begin + kRun, count); ++i) {
          if (i + kAhead / 2 < count) Prefetch(in.rows[i + kAhead / 2]);
          const int64_t first = in.starts[i], end = in.starts[i + 1];
          const float* gradient = source(first);
          if (end > first + 1 || in.factors) {
            CopyRow(sum.data(), gradient, width_);
            if (in.factors) ScaleRow(sum.data(), in.factors[first], width_);
            for (int64_t k = first + 1; k < end; ++k) {
              AddRow(sum.data(), source(k), in.factors ? in.factors[k] : 1, width_);
            }
            gradient = sum.data();
          }
          StepRow(in.rows[i], gradient);
        }
      }
    });
  }

  void StepUntouched(const Threads& threads, const std::vector<Feature>& features) const {
    std::vector<bool> touched(shard_.rows());
    for (const Feature& feature : features) {
      for (int64_t i = 0; i < feature.count; ++i) {
        if (feature.rows[i] != kNoRow) touched[feature.rows[i]] = true;
      }
    }
    const std::vector<float> zeros(width_);
    threads.Ranges(shard_.rows(), 2 * width_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!touched[row]) StepRow(row, zeros.data());
      }
    });
  }

 private:
  static constexpr int kStates = Rule::kColumnStates;

  __attribute__((always_inline)) void Prefetch(int64_t row) const {
    if (row == kNoRow) return;
    PrefetchRow(values_ + row * width_, width_);
    for (int i = 0; i < kStates; ++i) PrefetchRow(state_[i] + row * width_, width_);
    if constexpr (Rule::kRowState) __builtin_prefetch(state_[kStates] + row);
  }

  __attribute__((always_inline)) void StepRow(int64_t row, const float* gradient) const {
    if (row == kNoRow) return;
    Step step = step_;
    const int width = width_;
    if constexpr (Rule::kRowState) {
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int j = 0; j < width; ++j) squares += (step.scale * gradient[j]) * (step.scale * gradient[j]);
      step.rate = Rule::StepRow(step, squares / float(width), state_[kStates][row]);
    }
    const auto state = [&](int i) { return i < kStates ? state_[i] + row * width : nullptr; };
    StepColumns(step, gradient, values_ + row * width, state(0), state(1));
  }

  void StepColumns(const Step step, const float* __restrict gradient, float* __restrict values, float* __restrict first,
                   float* __restrict second) const {
    float unused = 0;
    for (int j = 0; j < width_; ++j) {
      Rule::StepColumn(step, step.scale * gradient[j], values[j], kStates > 0 ? first[j] : unused,
                       kStates > 1 ? second[j] : unused);
    }
  }

  const Shard& shard_;
  const Step step_;
  const Width width_;
  float* const values_;
  float* state_[kMostStates] = {};
};

inline void Update(const Threads& all, Shard* const* shards, const Optimizer* optimizers,
                   const std::vector<RuleChoice>& rules, const FeaturesByTable& batch) {
  std::vector<int64_t> work = WorkOf(batch, shards);
  for (int t = 0; t < batch.tables(); ++t) {
    work[t] = 2 * (work[t] + (rules[t].every_row ? shards[t]->rows() * shards[t]->spec.width : 0));
  }
  all.Tasks(work, [&](int t, const Threads& threads) {
    const Shard& shard = *shards[t];
    const std::vector<Feature>& features = batch.features[t];
    std::unique_ptr<GradientsByRow> groups;
    if (!(features.size() == 1 && features[0].distinct && !IsPooled(features[0]))) {
      groups = std::make_unique<GradientsByRow>(threads, features, batch.keys[t], shard.spec.width);
    }
    Rules::With(rules[t].number, [&](auto rule) {
      WithWidth(shard.spec.width, [&](auto width) {
        const Stepper<decltype(rule), decltype(width)> stepper(shard, StepFrom(optimizers[t].settings), width);
        groups ? stepper.StepGroups(threads, *groups) : stepper.StepDistinct(threads, features[0]);
        if constexpr (decltype(rule)::kEveryRow) stepper.StepUntouched(threads, features);
      });
    });
  });
}

}  // namespace densedemo
