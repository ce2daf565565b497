// Admission, expiry and eviction, written once for both cores. docs/lifetime.md has the definitions.
//
// A lookup hides the rows of absent keys. A claim only allocates: a new row's mark says that it is absent still.
// The update alone changes marks, so a step that fails leaves no trace. A cut evicts keys, and sweeps absent ones out.
//
// A core gives this file ShardView, ViewOf, ForEach and a few atomic operations. A job of ForEach has a `count`
// of items, is called with each and with its thread's Sums, and names the `tally` that those are added to.
#pragma once

#include "marks.h"

namespace densedemo {

struct KeyJob {
  KeyJob(const Shard& shard, const Feature& feature, int64_t step)
      : rows(ViewOf(shard)),
        waiting(ViewOf(shard.waiting ? *shard.waiting : shard)),
        feature(feature),
        count(feature.count),
        step(step),
        tally(rows.tally) {}

  DD_DEVICE bool Admits() const { return rows.spec.admit_after > 1; }

  DD_DEVICE bool IsAliveIn(const ShardView& view, int64_t row) const {
    return row >= 0 && IsAlive(rows.spec, LoadRelaxed(&view.MarkAt(row)->seen), step);
  }

  DD_DEVICE void PrefetchMark(const int64_t* numbers, int64_t i) const {
    if (kOnCpu && i + 32 < count) rows.Prefetch(numbers[i + 32]);  // of no row, it does no harm
  }

  // For keys without a row: first a key's slot in the index of those that wait, and then its mark.
  DD_DEVICE void PrefetchWaiting(const int64_t* numbers, int64_t i) const {
    if (!kOnCpu || i + 64 >= count || !Admits()) return;
    if (numbers[i + 64] < 0) waiting.PrefetchKey(feature.keys[i + 64]);
    if (numbers[i + 24] >= 0) return;
    if (const int64_t entry = waiting.Find(feature.keys[i + 24]); entry >= 0) waiting.Prefetch(entry);
  }

  ShardView rows, waiting;
  Feature feature;
  int64_t count, step;
  Counter* tally;
};

// A job for each feature of the tables that `chooses` takes.
template <typename Job, typename Choice, typename... More>
std::vector<Job> JobsFor(Shard* const* shards, const FeaturesByTable& batch, int64_t ahead, Choice chooses,
                         More... more) {
  std::vector<Job> jobs;
  for (int t = 0; t < batch.tables(); ++t) {
    if (!chooses(*shards[t])) continue;
    for (const Feature& feature : batch.features[t]) {
      jobs.push_back({KeyJob(*shards[t], feature, shards[t]->spec.clock + ahead), more...});
    }
  }
  return jobs;
}

inline bool HasLifetimes(const Shard& shard) { return ComesAndGoes(shard.spec); }

struct HideAbsent : KeyJob {
  DD_DEVICE void operator()(int64_t i, Sums&) const {
    PrefetchMark(feature.rows, i);
    if (!IsAliveIn(rows, feature.rows[i])) feature.rows[i] = kNoRow;
  }
};

inline void HideAbsentRows(Executor& executor, Shard* const* shards, const FeaturesByTable& batch, Purpose purpose) {
  ForEach(executor, JobsFor<HideAbsent>(shards, batch, purpose == Purpose::kTraining, HasLifetimes));
}

// Says where each key is to be claimed: among the rows if this step admits it, and else among the waiting keys.
struct Triage : KeyJob {
  DD_DEVICE void operator()(int64_t i, Sums&) const {
    PrefetchMark(feature.found, i), PrefetchWaiting(feature.found, i);
    to_rows[i] = feature.found[i], to_waiting[i] = kUnwanted;
    if (IsAliveIn(rows, feature.found[i])) return;
    const int64_t entry = waiting.Find(feature.keys[i]);
    const int64_t steps = 1 + (IsAliveIn(waiting, entry) ? waiting.MarkAt(entry)->count : 0);
    if (steps < rows.spec.admit_after) to_rows[i] = kUnwanted, to_waiting[i] = entry;
  }

  int64_t *to_rows, *to_waiting;
};

struct FlagClaimed : KeyJob {
  DD_DEVICE void operator()(int64_t i, Sums&) const {
    const int64_t row = claimed ? feature.rows[i] : rows.Find(feature.keys[i]);
    if (row == kNoRow || IsAliveIn(rows, row)) return;
    uint32_t* const word = &rows.MarkAt(row)->count;
    StoreRelaxed(word, (LoadRelaxed(word) & ~Mark::kClaimed) | (claimed ? Mark::kClaimed : 0));
  }

  bool claimed;
};

// Counts the rows that a cap is about: those alive, and those about to be.
struct Census {
  DD_DEVICE void operator()(int64_t row, Sums& sums) const {
    if (rows.RowCount() <= rows.spec.most_alive || row >= rows.RowCount()) return;
    const Mark mark = *rows.MarkAt(row);
    sums.at[0] += IsAlive(rows.spec, mark.seen, step) || mark.count & Mark::kClaimed;
  }

  ShardView rows;
  int64_t count, step;
  Counter* tally;
};

struct Verdict {
  DD_DEVICE void operator()(int64_t, Sums&) const {
    if (alive && int64_t(*alive) > most_alive) refusals[kTableFull] = 1;
    if (of_waiting && of_waiting[kTableFull] + of_waiting[kNoMemory]) refusals[kNoMemory] = 1;
  }

  float* refusals;
  const float* of_waiting;
  const Counter* alive;
  int64_t most_alive, count = 1;
  Counter* tally = nullptr;
};

// Claims an entry for each key that must wait. Afterwards `batch` wants rows for the other keys alone.
inline void ClaimWaiting(Executor& executor, Shard* const* shards, FeaturesByTable& batch,
                         std::vector<Verdict>& verdicts) {
  std::vector<Shard*> waiting;
  std::vector<Feature> features;
  std::vector<Triage> jobs;
  for (int t = 0; t < batch.tables(); ++t) {
    if (!shards[t]->waiting) continue;
    int64_t* words = executor.Scratch<int64_t>(3 * batch.keys[t]);
    for (Feature& feature : batch.features[t]) {
      jobs.push_back({KeyJob(*shards[t], feature, shards[t]->spec.clock + 1), words, words + feature.count});
      Feature& entry = features.emplace_back(feature);
      entry.table = waiting.size(), entry.found = words + feature.count, entry.rows = words + 2 * feature.count;
      feature.found = words, words += 3 * feature.count;
    }
    waiting.push_back(shards[t]->waiting.get());
  }
  if (waiting.empty()) return;
  ForEach(executor, jobs);
  float* refusals = executor.Scratch<float>(kRefusals * waiting.size());
  const Batch all{features.data(), int64_t(features.size()), int64_t(waiting.size()), Purpose::kLoading};
  Claim(executor, waiting.data(), FeaturesByTable(all), refusals);
  for (int t = 0; t < batch.tables(); ++t) {
    if (shards[t]->waiting) verdicts[t].of_waiting = refusals, refusals += kRefusals;
  }
}

inline void ClaimWithLifetimes(Executor& executor, Shard* const* shards, FeaturesByTable batch, Purpose purpose,
                               float* refusals) {
  const int64_t ahead = purpose != Purpose::kLoading;
  std::vector<Verdict> verdicts;
  for (int t = 0; t < batch.tables(); ++t) {
    verdicts.push_back({refusals + t * kRefusals, nullptr, nullptr, shards[t]->spec.most_alive});
  }
  if (ahead) ClaimWaiting(executor, shards, batch, verdicts);
  Claim(executor, shards, batch, refusals);

  const auto is_capped = [](const Shard& shard) { return HasLifetimes(shard) && shard.spec.most_alive < INT32_MAX; };
  ForEach(executor, JobsFor<FlagClaimed>(shards, batch, ahead, is_capped, true));
  std::vector<Census> censuses;
  for (int t = 0; t < batch.tables(); ++t) {
    const Shard& shard = *shards[t];
    if (!is_capped(shard) || shard.most_rows() <= shard.spec.most_alive) continue;
    Counter* const alive = executor.FillBytes(executor.Scratch<Counter>(kTallies), 0, kTallies);
    censuses.push_back({ViewOf(shard), shard.most_rows(), shard.spec.clock + ahead, alive});
    verdicts[t].alive = alive;
  }
  ForEach(executor, censuses);
  const auto is_idle = [](const Verdict& verdict) { return !verdict.alive && !verdict.of_waiting; };
  verdicts.erase(std::remove_if(verdicts.begin(), verdicts.end(), is_idle), verdicts.end());
  ForEach(executor, verdicts);
}

// What undoes a claim. The rows that it created are absent, and go with the next sweep.
inline void Unclaim(Executor& executor, const Shard& shard, const int64_t* keys, int64_t count) {
  Feature feature{};
  feature.keys = keys, feature.count = count;
  ForEach(executor, std::vector<FlagClaimed>{{KeyJob(shard, feature, shard.spec.clock + 1), false}});
}

// Marks each of a step's keys once. Of the threads that meet a key, the one that changes `seen` does the rest.
struct Note : KeyJob {
  DD_DEVICE void operator()(int64_t i, Sums& sums) const {
    if (!*scale) return;
    PrefetchMark(feature.rows, i), PrefetchWaiting(feature.rows, i);
    const int64_t row = feature.rows[i];
    const bool waits = row == kNoRow;
    const int64_t entry = waits && Admits() ? waiting.Find(feature.keys[i]) : row;
    if (entry == kNoRow) return;
    Mark* const mark = (waits ? waiting : rows).MarkAt(entry);
    const uint32_t now = uint32_t(step + 1);
    const uint32_t before = LoadRelaxed(&mark->seen) == now ? now : Exchange(&mark->seen, now);
    if (before == now || !ComesAndGoes(rows.spec)) return;
    uint32_t steps = mark->count & ~Mark::kClaimed;
    const bool was_alive = IsAlive(rows.spec, before, step);
    if (!was_alive && !waits) {
      ++sums.at[kAdmitted], sums.at[kExpired] += before != 0;
      if (before || steps || every_row) rows.ResetRow(row);
    }
    if (!was_alive) steps = waits ? 0 : StepsWaited(feature.keys[i]);
    ++sums.at[kSeen], sums.at[kMissed] += waits || !was_alive;
    mark->count = steps + (steps + 1 < Mark::kClaimed);
  }

  // The key waits no more.
  DD_DEVICE uint32_t StepsWaited(int64_t key) const {
    const int64_t entry = Admits() ? waiting.Find(key) : kNoRow;
    if (!IsAliveIn(waiting, entry)) return 0;
    StoreRelaxed(&waiting.MarkAt(entry)->seen, 0u);
    return waiting.MarkAt(entry)->count;
  }

  bool every_row;      // whether absent rows move too
  const float* scale;  // 0 if the step is skipped
};

// Call it once the clocks have advanced, and before rows are stepped.
inline void NoteKeys(Executor& executor, Shard* const* shards, const FeaturesByTable& batch, bool every_row,
                     const float* scale) {
  ForEach(executor,
          JobsFor<Note>(shards, batch, 0, [](const Shard& shard) { return shard.has_marks(); }, every_row, scale));
}

struct RowJob {
  RowJob(const Shard& shard, bool of_waiting, int64_t high, int64_t low)
      : table(shard.spec),
        view(ViewOf(Chosen(shard, of_waiting))),
        count(Chosen(shard, of_waiting).most_rows()),
        bound{uint64_t(high), uint64_t(low)},
        by_count(shard.spec.by_count && !of_waiting),
        tally(of_waiting ? nullptr : view.tally) {}

  static const Shard& Chosen(const Shard& shard, bool of_waiting) {
    Require(HasLifetimes(shard) && (shard.waiting || !of_waiting), "the table's keys do not come and go so");
    return of_waiting ? *shard.waiting : shard;
  }

  DD_DEVICE Rank RankOf(int64_t row, Mark mark) const {
    return Rank::Of(by_count ? mark.count : mark.seen, view.KeyOf(row));
  }

  TableSpec table;
  ShardView view;
  int64_t count;
  Rank bound;
  bool by_count;
  Counter* tally;
};

struct CountRanks : RowJob {
  DD_DEVICE void operator()(int64_t row, Sums& sums) const {
    if (row >= view.RowCount()) return;
    const Mark mark = *view.MarkAt(row);
    if (!IsAlive(table, mark.seen, table.clock)) return sums.at[1] += mark.seen != 0, void(++sums.at[2]);
    const Rank rank = RankOf(row, mark);
    if (!rank.AgreesBefore(place, bound)) return;
    // Early places are the same in most keys, which would all wait for one counter.
    const int digit = rank.DigitAt(place);
    digit ? Add(bins + digit, 1) : void(++sums.at[0]);
  }

  int place;
  Counter* bins;
};

inline void Histogram(Executor& executor, const Shard& shard, const int64_t* words, int64_t* result) {
  Require(uint64_t(words[1]) < Rank::kPlaces, "a rank has no such place");
  Counter* const bins = executor.FillBytes(executor.Scratch<Counter>(kDigits + kTallies), 0, kDigits + kTallies);
  CountRanks job{RowJob(shard, words[0], words[2], words[3]), int(words[1]), bins};
  job.tally = bins + kDigits;
  ForEach(executor, std::vector<CountRanks>{job});
  const std::vector<Counter> found = executor.Download(bins, kDigits + 3);
  std::copy_n(found.begin(), kDigits, result);
  result[0] = found[kDigits], result[kDigits] = found[kDigits + 1], result[kDigits + 1] = found[kDigits + 2];
}

// Lists the absent keys as Erase takes them.
struct Evict : RowJob {
  DD_DEVICE void operator()(int64_t row, Sums& sums) const {
    stays[row] = 0;
    if (row >= view.RowCount()) return;
    Mark& mark = *view.MarkAt(row);
    const bool is_alive = IsAlive(table, mark.seen, table.clock);
    const bool evicts = bound.high || bound.low;
    if (is_alive && !(evicts && RankOf(row, mark) < bound)) return void(mark.count >>= by_count && evicts);
    sums.at[kEvicted] += is_alive, sums.at[kExpired] += !is_alive && mark.seen;
    mark = {0, 1};
    keys[row] = view.KeyOf(row), stays[row] = kNoRow;
  }

  int64_t *keys, *stays;
};

inline void Cut(Executor& executor, Shard& shard, const int64_t* words) {
  const RowJob job(shard, words[0], words[1], words[2]);
  int64_t* const keys = executor.Scratch<int64_t>(2 * job.count);
  ForEach(executor, std::vector<Evict>{{job, keys, keys + job.count}});
  if (words[0] || !shard.snapshot) {  // a snapshot goes by row numbers, which erasing changes
    Erase(executor, words[0] ? *shard.waiting : shard, keys, keys + job.count, job.count);
  }
}

}  // namespace densedemo
