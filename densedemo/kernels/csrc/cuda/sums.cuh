// Sums the gradients of equal keys, in an order that depends on the keys alone and with no float atomics.
//
// Each key's target (a row, or a place in the reply) gets an id. A stable sort by id puts the terms of each
// sum side by side, as a run. One team adds up a run of at most kPiece terms. A longer run is cut into
// pieces of kPiece from its start, which are summed side by side; so are their sums, level by level, until
// at most kPiece are left. A key that makes up a whole batch of a million thus takes four rounds.
#pragma once

#include <utility>

#include "../common/wire.h"
#include "gather.cuh"

namespace densedemo {

constexpr int kPieceBits = 5, kPiece = 1 << kPieceBits;

// What is sorted along with an id: which of its table's bags the key is in, and its share of the gradient.
struct Term {
  DD_DEVICE static Term From(uint64_t word) { return {uint32_t(word >> 32), FloatOf(uint32_t(word))}; }
  DD_DEVICE uint64_t Word() const { return uint64_t(bag) << 32 | BitsOf(factor); }

  uint32_t bag;
  float factor;
};

// The gradients of one feature. A table's bags are numbered on across its features.
struct BagGradients {
  const float* vectors;
  int first_bag, pitch;
};

struct Run {
  uint32_t id;         // among its table's
  int64_t begin, end;  // among its table's terms
};

// One table's terms, which lie side by side after the sort.
struct TableTerms {
  int table, width;
  int64_t first, count;
  uint32_t first_id, targets;  // the id `targets` is for keys that have none
  int first_feature, features;
  int64_t first_partial;  // in floats

  // The pieces of a level have 2^bits terms. A window is an aligned stretch of as many, and at most two
  // pieces of long runs start in it: one that goes on with a run, and one that begins a run.
  DD_INLINE int64_t Windows(int bits) const { return ((count - 1) >> bits) + 1; }
  DD_INLINE bool HasLevel(int bits) const { return count > int64_t{1} << bits; }
  DD_INLINE int64_t PartialsBelow(int bits) const {
    int64_t partials = 0;
    for (int lower = kPieceBits; lower < bits && HasLevel(lower); lower += kPieceBits) partials += 2 * Windows(lower);
    return partials;
  }
};

struct SortedTerms {
  DD_DEVICE int64_t FirstRun(const TableTerms& table) const { return SumBefore(run_numbers, table.first); }
  DD_DEVICE int64_t EndRun(const TableTerms& table) const { return SumBefore(run_numbers, table.first + table.count); }

  DD_DEVICE Run RunAt(const TableTerms& table, int64_t number) const {
    const int64_t begin = run_starts[number];
    return {pairs.keys[begin] - table.first_id, begin - table.first, run_starts[number + 1] - table.first};
  }

  DD_DEVICE Run RunAround(const TableTerms& table, int64_t term) const {
    return RunAt(table, run_numbers[table.first + term] - 1);
  }

  // Where the sum of the piece that starts at `begin` is kept.
  DD_DEVICE float* Partial(const TableTerms& table, const Run& run, int bits, int64_t begin) const {
    const int64_t number = table.PartialsBelow(bits) + (begin == run.begin ? table.Windows(bits) : 0) + (begin >> bits);
    return partials + table.first_partial + number * table.width;
  }

  // One quad of the sum of a run's terms from `begin` to `end`: from the sums of pieces of 2^bits
  // terms, or with `bits` 0 from the terms themselves.
  DD_DEVICE Quad Sum(const TableTerms& table, const Run& run, int bits, int64_t begin, int64_t end, int column) const {
    Quad sum{};
    for (int64_t first = begin; first < end; first += int64_t{kInFlight} << bits) {
      uint64_t words[kInFlight];
      DD_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        words[k] = !bits && first + k < end ? pairs.values[table.first + first + k] : Term{0, 1.0f}.Word();
      }
      // All addresses come first: a load between them would hold up the next one.
      const float* rows[kInFlight];
      DD_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int64_t at = first + (int64_t{k} << bits);
        rows[k] = at >= end ? nullptr
                  : bits    ? Partial(table, run, bits, at)
                            : GradientOf(table, Term::From(words[k]).bag);
      }
      Quad quads[kInFlight];
      DD_UNROLL
      for (int k = 0; k < kInFlight; ++k) quads[k] = rows[k] ? LoadQuad(rows[k], column, table.width) : Quad{};
      DD_UNROLL
      for (int k = 0; k < kInFlight; ++k) AddQuad(sum, quads[k], Term::From(words[k]).factor);
    }
    return sum;
  }

  // One quad of a whole run's sum, once all pieces are summed.
  DD_DEVICE Quad Total(const TableTerms& table, const Run& run, int column) const {
    int bits = 0;
    while (run.end - run.begin > int64_t{kPiece} << bits) bits += kPieceBits;
    return Sum(table, run, bits, run.begin, run.end, column);
  }

  DD_DEVICE const float* GradientOf(const TableTerms& table, int64_t bag) const {
    const BagGradients* const own = gradients + table.first_feature;
    const BagGradients feature =
        own[PartitionPoint(table.features - 1, [=](int i) { return own[i + 1].first_bag <= bag; })];
    return feature.vectors + (bag - feature.first_bag) * feature.pitch;
  }

  Pairs pairs;
  uint32_t* run_numbers;  // by term: how many runs have begun, up to and with it
  uint32_t* run_starts;   // and the end of the last
  const BagGradients* gradients;
  float* partials;
};

struct TermJob {
  Feature feature;
  const float* bag_factors;  // null if all are 1
  int64_t first, first_bag;
  uint32_t first_id, targets;
};

// `target_of(feature, i)` is key i's id among its table's, or negative if it has none.
template <typename Targets>
DD_KERNEL WriteTerms(Grid<TermJob> grid, Targets target_of, Pairs out) {
  const auto [job, team] = grid.Mine();
  const Feature& feature = job.feature;
  for (int64_t i = team.first; i < feature.count; i += team.stride) {
    const int bag = BagOfKey(feature, i);
    const float factor = WeightAt(feature, i) * (job.bag_factors ? job.bag_factors[bag] : 1.0f);
    const int64_t target = target_of(feature, i);
    out.keys[job.first + i] = job.first_id + uint32_t(Min<uint64_t>(target, job.targets));
    out.values[job.first + i] = Term{uint32_t(job.first_bag + bag), factor}.Word();
  }
}

DD_KERNEL MarkRuns(int64_t count, SortedTerms terms) {
  const Team team = Team::OfOne();
  const uint32_t* const ids = terms.pairs.keys;
  for (int64_t i = team.first; i < count; i += team.stride) terms.run_numbers[i] = i == 0 || ids[i] != ids[i - 1];
}

DD_KERNEL ListRuns(int64_t count, SortedTerms terms) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) {
    const uint32_t number = terms.run_numbers[i];
    if (number != SumBefore(terms.run_numbers, i)) terms.run_starts[number - 1] = uint32_t(i);
    if (i == count - 1) terms.run_starts[number] = uint32_t(count);
  }
}

// A team for each of the two pieces that may start in each window.
DD_KERNEL_OF(4) SumPieces(Grid<TableTerms> grid, SortedTerms terms, int bits) {
  const auto [table, team] = grid.Mine();
  const int64_t size = int64_t{1} << bits, windows = table.Windows(bits);
  for (int64_t task = team.first; task < 2 * windows; task += team.stride) {
    const bool begins_run = task >= windows;
    const int64_t window = (begins_run ? task - windows : task) << bits;
    const Run run = terms.RunAround(table, begins_run ? Min(window + size, table.count) - 1 : window);
    if (run.id == table.targets || run.end - run.begin <= size || (run.begin >= window) != begins_run) continue;
    const int64_t begin = begins_run ? run.begin : window + ((run.begin - window) & (size - 1));
    if (begin >= run.end) continue;
    float* const partial = terms.Partial(table, run, bits, begin);
    for (int column = team.first_column(); column < table.width; column += team.column_stride()) {
      const Quad sum = terms.Sum(table, run, bits - kPieceBits, begin, Min(begin + size, run.end), column);
      StoreQuad(partial, column, table.width, sum);
    }
  }
}

// How many targets a table has, at most, and their width.
struct TargetSpace {
  int64_t count, width;
};

// Creating one uploads its descriptors. After Sum, a kernel on `by_run` can call `terms.Total`.
class GradientSums {
 public:
  GradientSums(Stream& stream, const FeaturesByTable& batch, const std::vector<TargetSpace>& spaces)
      : count_(batch.total_keys) {
    Describe(stream, batch, spaces);
    by_bag_ = stream.Upload(factor_jobs_);
    by_term_ = stream.Upload(term_jobs_);
    terms = {{},
             stream.Scratch<uint32_t>(count_),
             stream.Scratch<uint32_t>(count_ + 1),
             stream.Upload(gradients_),
             stream.Scratch<float>(partial_floats_)};

    for (int bits = kPieceBits; count_ > int64_t{1} << bits; bits += kPieceBits) {
      JobList<TableTerms> pieces;
      for (const TableTerms& table : tables) {
        if (table.HasLevel(bits)) pieces.Add(table, Spread::Rows(2 * table.Windows(bits), table.width, 1));
      }
      levels_.push_back(stream.Upload(pieces));
    }

    JobList<TableTerms> runs;
    for (const TableTerms& table : tables) {
      // Where keys outnumber targets, runs are long, and each gets a team of its own.
      const int64_t most_runs = Min<int64_t>(table.count, table.targets + int64_t{1});
      runs.Add(table, Spread::Rows(most_runs, table.width, most_runs < table.count ? 1 : 4));
    }
    by_run = stream.Upload(runs);
  }

  // Sorts the terms, and sums the pieces of long runs.
  template <typename Targets>
  void Sum(Stream& stream, Targets target_of) {
    const Sorter sorter(stream, count_, ids);
    stream.Launch(WriteBagFactors, by_bag_);
    stream.Launch(WriteTerms<Targets>, by_term_, target_of, sorter.input());
    terms.pairs = sorter.Sort();
    stream.LaunchOver(MarkRuns, count_, terms);
    stream.InclusiveSum(terms.run_numbers, count_);
    stream.LaunchOver(ListRuns, count_, terms);
    int bits = 0;
    for (const Grid<TableTerms>& level : levels_) stream.Launch(SumPieces, level, terms, bits += kPieceBits);
  }

  std::vector<TableTerms> tables;
  int64_t ids = 0;  // of all tables
  SortedTerms terms;
  Grid<TableTerms> by_run;

 private:
  void Describe(Stream& stream, const FeaturesByTable& batch, const std::vector<TargetSpace>& spaces) {
    const auto needs_factors = [](const Feature& f) { return f.splits || f.combiner != Combiner::kSum; };
    int64_t all_bags = 0, place = 0;
    for (const std::vector<Feature>& features : batch.features) {
      for (const Feature& feature : features) all_bags += needs_factors(feature) ? feature.bags : 0;
    }
    float* factors = stream.Scratch<float>(all_bags);

    for (int t = 0; t < batch.tables(); ++t) {
      Require(ids + spaces[t].count < UINT32_MAX,
              "one GPU has 2^32 rows or more in the tables of a step: use more workers");
      const uint32_t first_id = uint32_t(ids), targets = uint32_t(spaces[t].count);
      const TableTerms& table =
          tables.emplace_back(TableTerms{t, int(spaces[t].width), place, batch.keys[t], first_id, targets,
                                         int(gradients_.size()), int(batch.features[t].size()), partial_floats_});
      ids += spaces[t].count + 1;
      partial_floats_ += DivideUp(table.PartialsBelow(32) * table.width, kQuad) * kQuad;
      int64_t bags = 0;
      for (const Feature& feature : batch.features[t]) {
        float* const own_factors = needs_factors(feature) ? std::exchange(factors, factors + feature.bags) : nullptr;
        if (own_factors) factor_jobs_.Add({feature, own_factors}, Spread::Threads(feature.bags));
        term_jobs_.Add({feature, own_factors, place, bags, first_id, targets}, Spread::Threads(feature.count));
        gradients_.push_back({feature.vectors, int(bags), int(PitchOf(feature, table.width))});
        place += feature.count;
        RequireInt32(bags += feature.bags);
      }
    }
  }

  const int64_t count_;
  JobList<FactorJob> factor_jobs_;
  JobList<TermJob> term_jobs_;
  Grid<FactorJob> by_bag_;
  Grid<TermJob> by_term_;
  std::vector<Grid<TableTerms>> levels_;
  std::vector<BagGradients> gradients_;
  int64_t partial_floats_ = 0;
};

}  // namespace densedemo
