// Sums each row's gradients over features, workers and lookups, and steps the row once.
//
// A row belongs to one thread, which adds its gradients in an order that the keys alone decide.
#pragma once

#include "../common/rules.h"
#include "terms.h"

namespace densedemo {

// Steps a shard's rows by one rule. The calls are virtual so that tables of any widths can take turns.
class Stepper {
 public:
  virtual ~Stepper() = default;
  // These two take the terms of the bags before `end`.
  virtual UpdateSums StepTerms(const Feature& feature, TermRange& terms, int64_t end) const = 0;
  virtual void AddTerms(const Feature& feature, TermRange& terms, int64_t end, float* sums) const = 0;
  // The rows are distinct. With a pitch of 0 all have the same gradient.
  virtual UpdateSums StepRows(const int64_t* rows, int64_t count, const float* gradients, int64_t pitch) const = 0;
};

// `Wire` is the type of 16-bit values, or void.
template <typename Rule, typename Width, typename Wire = void>
class StepperOf final : public Stepper {
 public:
  StepperOf(const Shard& shard, const Step& step, Width width)
      : shard_(shard), step_(step), width_(width), values_(shard.store.values.Row(0)) {
    for (size_t i = 0; i < shard.store.state.size(); ++i) state_[i] = shard.store.state[i].Row(0);
  }

  UpdateSums StepTerms(const Feature& feature, TermRange& terms, int64_t end) const override {
    const StepperOf self = *this;  // in registers
    const Term* const first = terms.next;
    Squares squares;
    ForTerms(feature, terms, end, [&](const Term& term, const Term& later, const float* gradient) {
      self.Prefetch(later.target);
      self.StepRow(term.target, gradient, term.factor, squares);
    });
    return {terms.next - first, squares.Total()};
  }

  void AddTerms(const Feature& feature, TermRange& terms, int64_t end, float* sums) const override {
    ForTerms(feature, terms, end, [=, width = width_](const Term& term, const Term& later, const float* gradient) {
      PrefetchRow(sums + later.target * width, width);
      AddRow(sums + term.target * width, gradient, term.factor, width);
    });
  }

  UpdateSums StepRows(const int64_t* rows, int64_t count, const float* gradients, int64_t pitch) const override {
    constexpr int64_t kRowsInAFloat = 1 << 12;  // more would lose the digits of the later ones
    const StepperOf self = *this;
    UpdateSums sums;
    for (int64_t first = 0; first < count; first += kRowsInAFloat) {
      Squares squares;
      for (int64_t i = first; i < std::min(first + kRowsInAFloat, count); ++i) {
        if (i + kAhead < count && rows[i + kAhead] != kNoRow) self.Prefetch(rows[i + kAhead]);
        if (rows[i] != kNoRow) self.StepRow(rows[i], gradients + i * pitch, 1.0f, squares), ++sums.rows;
      }
      sums.squares += squares.Total();
    }
    return sums;
  }

 private:
  static constexpr int kStates = Rule::kColumnStates;
  static constexpr bool kNarrow = !std::is_void_v<Wire>;

  int words() const { return kNarrow ? (width_ + 1) / 2 : width_; }

  static float ValueAt(const float* values, int column) {
    if constexpr (kNarrow) return Wire::Widen(reinterpret_cast<const Half*>(values)[column]);
    return values[column];
  }

  float PenalisedSquares(const Step step, const float* gradient, const float* values) const {
    float sum = 0;
    for (int j = 0; j < int(width_); ++j) {
      const float slope = WithPenalty(step, step.scale * gradient[j], ValueAt(values, j));
      sum += slope * slope;
    }
    return sum;
  }

  template <typename Body>
  __attribute__((always_inline)) void ForTerms(const Feature& feature, TermRange& terms, int64_t end, Body body) const {
    const float* const gradients = feature.vectors;
    const Width width = width_;
    const int64_t pitch = PitchOf(feature, width);
    const bool one_key_a_bag = feature.count <= feature.bags;
    const Term *term = terms.next, *const stop = terms.end;
    for (; term < stop && term->bag < end; ++term) {
      const Term& later = term[std::min<int64_t>(kAhead, stop - term - 1)];
      if (one_key_a_bag || later.bag != (&later - (&later > term))->bag)
        PrefetchRow(gradients + later.bag * pitch, width);
      body(*term, later, gradients + term->bag * pitch);
    }
    terms.next = term;
  }

  __attribute__((always_inline)) void Prefetch(int64_t row) const {
    PrefetchRow(values_ + row * words(), words());
    if (kNarrow && Grows(shard_.spec)) __builtin_prefetch(&shard_.index.keys()[row]);
    for (int i = 0; i < kStates; ++i) PrefetchRow(state_[i] + row * width_, width_);
    if constexpr (Rule::kRowState) __builtin_prefetch(state_[kStates] + row);
  }

  __attribute__((always_inline)) void StepRow(int64_t row, const float* gradient, float factor,
                                              Squares& all_squares) const {
    Step step = step_;
    step.scale *= factor;
    all_squares.Add(gradient, step.scale, width_);
    const int width = width_;
    if constexpr (Rule::kRowState) {
      const float squares = step.twice_l2 ? PenalisedSquares(step, gradient, values_ + row * words())
                                          : SumOfSquares(gradient, step.scale, width_);
      step.rate = Rule::StepRow(step, squares / float(width), state_[kStates][row]);
    }
    const auto state = [&](int i) { return i < kStates ? state_[i] + row * width : nullptr; };
    if constexpr (kNarrow) {
      const Dither dither(shard_.spec, shard_.KeyOf(row));
      StepHalves(step, dither, gradient, reinterpret_cast<Half*>(values_ + row * words()), state(0), state(1), width_);
    } else {
      StepColumns(step, gradient, values_ + row * width, state(0), state(1), width_);
    }
  }

  static void StepHalves(const Step step, const Dither dither, const float* __restrict gradient,
                         Half* __restrict values, float* __restrict first, float* __restrict second, Width width) {
    float unused[2] = {};
    const auto stepped = [&](int j, float value) {
      StepWeight<Rule>(step, step.scale * gradient[j], value, kStates > 0 ? first[j] : unused[0],
                       kStates > 1 ? second[j] : unused[1]);
      return value;
    };
    if constexpr (std::is_same_v<Wire, Float16>) {
      for (int start = 0; start < int(width); start += kColumnsAtOnce) {
        const int count = std::min(kColumnsAtOnce, int(width) - start);
        float wide[kColumnsAtOnce];
        WidenHalves<Wire>(wide, values + start, count);
#pragma omp simd
        for (int j = 0; j < count; ++j) wide[j] = Wire::Dithered(stepped(start + j, wide[j]), dither[start + j]);
        ToFloat16<true>(values + start, wide, count);
      }
    } else {
#pragma omp simd
      for (int j = 0; j < int(width); ++j) values[j] = Wire::Round(stepped(j, Wire::Widen(values[j])), dither[j]);
    }
  }

  static void StepColumns(const Step step, const float* __restrict gradient, float* __restrict values,
                          float* __restrict first, float* __restrict second, Width width) {
    float unused[2] = {};
#pragma omp simd
    for (int j = 0; j < int(width); ++j) {
      StepWeight<Rule>(step, step.scale * gradient[j], values[j], kStates > 0 ? first[j] : unused[0],
                       kStates > 1 ? second[j] : unused[1]);
    }
  }

  const Shard& shard_;
  const Step step_;
  const Width width_;
  float* const values_;
  float* state_[kMaxStates] = {};
};

inline std::unique_ptr<Stepper> StepperFor(const Shard& shard, RuleChoice choice, const Step& step) {
  std::unique_ptr<Stepper> stepper;
  Rules::With(choice.number, [&](auto rule) {
    using Rule = decltype(rule);
    if (shard.spec.storage == Storage::kFloat16) {
      stepper = std::make_unique<StepperOf<Rule, int, Float16>>(shard, step, shard.spec.width);
    } else if (shard.spec.storage == Storage::kBfloat16) {
      stepper = std::make_unique<StepperOf<Rule, int, Bfloat16>>(shard, step, shard.spec.width);
    } else {
      WithWidth(shard.spec.width,
                [&](auto width) { stepper = std::make_unique<StepperOf<Rule, decltype(width)>>(shard, step, width); });
    }
  });
  return stepper;
}

// One of the equal shares into which a table's rows are divided.
struct Share {
  const Shard& shard;
  const Stepper& stepper;
  const std::vector<Feature>& features;
  uint32_t part, parts;
  UpdateSums stepped = {};

  // Whether no row repeats, as in the keys that a single worker has sent.
  bool is_distinct() const { return features.size() == 1 && features[0].distinct && !IsPooled(features[0]); }
};

// Steps the rows of these shares. Their features take turns, a tile at a time.
inline void StepShares(Share* begin, Share* end) {
  struct Turn {
    const Feature* feature;
    int64_t width;
    Share& share;
    TermRange once, repeated;
    float* sums;
  };
  struct Summed {
    Share& share;
    Terms terms;
    AlignedFloats sums;
  };
  std::vector<Turn> turns;
  std::deque<Summed> all_summed;
  for (Share* share = begin; share < end; ++share) {
    const int64_t width = share->shard.spec.width;
    if (share->is_distinct()) {
      const Feature& feature = share->features[0];
      const int64_t first = feature.count * share->part / share->parts, pitch = PitchOf(feature, width);
      const int64_t count = feature.count * (share->part + 1) / share->parts - first;
      share->stepped += share->stepper.StepRows(feature.rows + first, count, feature.vectors + first * pitch, pitch);
      continue;
    }
    Terms terms(share->features, share->shard.rows(), share->part, share->parts);
    const size_t floats = terms.summed_rows.size() * width;
    Summed& summed = all_summed.emplace_back(Summed{*share, std::move(terms), AlignedFloats(floats)});
    for (size_t f = 0; f < share->features.size(); ++f) {
      turns.push_back(
          {&share->features[f], width, *share, summed.terms.once[f], summed.terms.repeated[f], summed.sums.data()});
    }
  }
  ForTiles(turns, 0, INT32_MAX, [](Turn& turn, int64_t, int64_t last) {
    turn.share.stepper.AddTerms(*turn.feature, turn.repeated, last, turn.sums);
    turn.share.stepped += turn.share.stepper.StepTerms(*turn.feature, turn.once, last);
  });
  for (Summed& summed : all_summed) {
    const std::vector<int64_t>& rows = summed.terms.summed_rows;
    Share& share = summed.share;
    share.stepped += share.stepper.StepRows(rows.data(), rows.size(), summed.sums.data(), share.shard.spec.width);
  }
}

// Steps the rows outside the batch with a gradient of zero, for a rule that moves every row.
inline void StepUntouched(const Threads& threads, const Shard& shard, const Stepper& stepper,
                          const std::vector<Feature>& features) {
  std::vector<bool> touched(shard.rows());
  for (const Feature& feature : features) {
    for (int64_t i = 0; i < feature.count; ++i) {
      if (feature.rows[i] != kNoRow) touched[feature.rows[i]] = true;
    }
  }
  const std::vector<float> zeros(shard.spec.width);
  threads.Ranges(shard.rows(), 2 * shard.spec.width, [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = 1024;
    int64_t rows[kBlock];
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      for (int64_t i = 0; i < count; ++i) rows[i] = touched[first + i] ? kNoRow : first + i;
      stepper.StepRows(rows, count, zeros.data(), 0);
    }
  });
}

inline void Update(const Threads& all, Shard* const* shards, const Optimizer* optimizers,
                   const std::vector<RuleChoice>& rules, const FeaturesByTable& batch, const float* scale) {
  if (!*scale) return;
  const std::vector<int64_t> by_table = WorkOf(batch, shards);
  const int64_t total = std::accumulate(by_table.begin(), by_table.end(), int64_t{1}), threads = all.For(2 * total);
  std::vector<std::unique_ptr<Stepper>> steppers;
  std::vector<Share> shares;
  std::vector<int64_t> work, untouched;
  for (int t = 0; t < batch.tables(); ++t) {
    steppers.push_back(StepperFor(*shards[t], rules[t], StepFrom(optimizers[t].settings, *scale)));
    const uint32_t parts = uint32_t(std::min(1 + 2 * threads * by_table[t] / total, threads));
    for (uint32_t part = 0; part < parts && batch.keys[t]; ++part) {
      shares.push_back({*shards[t], *steppers[t], batch.features[t], part, parts});
      work.push_back(2 * by_table[t] / parts);
    }
    untouched.push_back(rules[t].every_row ? 2 * shards[t]->rows() * shards[t]->spec.width : 0);
  }
  all.Runs(work, [&](int begin, int end) { StepShares(&shares[begin], shares.data() + end); });
  for (const Share& share : shares) share.shard.update_sums += share.stepped;
  all.Tasks(untouched, [&](int t, const Threads& threads) {
    if (untouched[t]) StepUntouched(threads, *shards[t], *steppers[t], batch.features[t]);
  });
}

}  // namespace densedemo
