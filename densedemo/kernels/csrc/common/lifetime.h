// Admission, expiry and eviction, written once for both cores. docs/lifetime.md has the definitions.
//
// A key that is stored is either alive or absent, and its AccessStats say which. A lookup hides the rows of absent
// keys. InsertMissing only allocates: a new row is still absent. The update alone makes keys alive, so a step that
// fails leaves no trace. Evict makes keys absent, and frees the memory of all that are.
//
// Each core provides ShardView, ViewOf, ForEach and a few atomic operations. ForEach runs jobs. A job has a `count` of
// items, and is called with each item's number and its thread's CounterSums. Those sums are then added to the job's
// `counters`, unless that is null.
#pragma once

#include "access_stats.h"

namespace densedemo {

// The base of the jobs with an item for each key of a feature. Keys are alive or absent as of `step`.
struct KeyJob {
  KeyJob(const Shard& shard, const Feature& feature, int64_t step)
      : rows(ViewOf(shard)),
        waiting(ViewOf(shard.waiting ? *shard.waiting : shard)),
        feature(feature),
        count(feature.count),
        step(step),
        counters(rows.counters) {}

  DD_DEVICE bool Admits() const { return rows.spec.admit_after > 1; }

  DD_DEVICE bool IsAliveIn(const ShardView& view, int64_t row) const {
    return row >= 0 && IsAlive(rows.spec, LoadRelaxed(&view.StatsAt(row)->seen), step);
  }

  DD_DEVICE void PrefetchStats(const int64_t* numbers, int64_t i) const {
    if (kOnCpu && i + 32 < count) rows.Prefetch(numbers[i + 32]);  // harmless for a key with no row
  }

  // Prefetches for a key without a row: first its slot in the index of waiting keys, and later its stats there.
  DD_DEVICE void PrefetchWaiting(const int64_t* numbers, int64_t i) const {
    if (!kOnCpu || i + 64 >= count || !Admits()) return;
    if (numbers[i + 64] < 0) waiting.PrefetchKey(feature.keys[i + 64]);
    if (numbers[i + 24] >= 0) return;
    if (const int64_t entry = waiting.Find(feature.keys[i + 24]); entry >= 0) waiting.Prefetch(entry);
  }

  ShardView rows, waiting;
  Feature feature;
  int64_t count, step;
  Counter* counters;
};

// Returns a job for each feature of the tables that `chooses` accepts, as of `ahead` steps after their clocks.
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

inline bool ShardHasLifetimes(const Shard& shard) { return HasLifetimes(shard.spec); }

// Replaces the row of each absent key by kNoRow, so that the key reads its initial value.
struct HideAbsent : KeyJob {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    PrefetchStats(feature.rows, i);
    if (!IsAliveIn(rows, feature.rows[i])) feature.rows[i] = kNoRow;
  }
};

inline void HideAbsentRows(Executor& executor, Shard* const* shards, const FeaturesByTable& batch, Purpose purpose) {
  ForEach(executor, JobsFor<HideAbsent>(shards, batch, purpose == Purpose::kTraining, ShardHasLifetimes));
}

// Decides where each key is inserted: among the rows if this step admits it, and else among the waiting keys.
struct SplitByAdmission : KeyJob {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    PrefetchStats(feature.found, i), PrefetchWaiting(feature.found, i);
    to_rows[i] = feature.found[i], to_waiting[i] = kUnwanted;
    if (IsAliveIn(rows, feature.found[i])) return;
    const int64_t entry = waiting.Find(feature.keys[i]);
    const int64_t steps = 1 + (IsAliveIn(waiting, entry) ? waiting.StatsAt(entry)->count : 0);
    if (steps < rows.spec.admit_after) to_rows[i] = kUnwanted, to_waiting[i] = entry;
  }

  int64_t *to_rows, *to_waiting;
};

// Sets or clears the flag that makes an absent row count towards the cap, until its step is applied or undone.
struct FlagPending : KeyJob {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    const int64_t row = pending ? feature.rows[i] : rows.Find(feature.keys[i]);
    if (row == kNoRow || IsAliveIn(rows, row)) return;
    uint32_t* const word = &rows.StatsAt(row)->count;
    StoreRelaxed(word, (LoadRelaxed(word) & ~AccessStats::kPending) | (pending ? AccessStats::kPending : 0));
  }

  bool pending;
};

// Counts the rows that `max_rows` caps: those that are alive, and those that the step under way will make so.
struct CountLiveRows {
  DD_DEVICE void operator()(int64_t row, CounterSums& sums) const {
    if (rows.RowCount() <= rows.spec.max_alive || row >= rows.RowCount()) return;
    const AccessStats stats = *rows.StatsAt(row);
    sums.at[0] += IsAlive(rows.spec, stats.seen, step) || stats.count & AccessStats::kPending;
  }

  ShardView rows;
  int64_t count, step;
  Counter* counters;
};

// Adds a refusal if a table has too many live rows, or had no room for its waiting keys.
struct RoomCheck {
  DD_DEVICE void operator()(int64_t, CounterSums&) const {
    if (alive && int64_t(*alive) > max_alive) refusals[kTableFull] = 1;
    if (of_waiting && of_waiting[kTableFull] + of_waiting[kNoMemory]) refusals[kNoMemory] = 1;
  }

  float* refusals;
  const float* of_waiting;
  const Counter* alive;
  int64_t max_alive, count = 1;
  Counter* counters = nullptr;
};

// Inserts the keys that must wait into the shards of waiting keys. Afterwards `batch` asks rows for the others alone.
inline void InsertWaiting(Executor& executor, Shard* const* shards, FeaturesByTable& batch,
                          std::vector<RoomCheck>& checks) {
  std::vector<Shard*> waiting;
  std::vector<Feature> features;
  std::vector<SplitByAdmission> jobs;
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
  InsertMissing(executor, waiting.data(), FeaturesByTable(all), refusals);
  for (int t = 0; t < batch.tables(); ++t) {
    if (shards[t]->waiting) checks[t].of_waiting = refusals, refusals += kRefusals;
  }
}

// InsertMissing, with admission and with a cap that counts only the live rows.
inline void InsertWithLifetimes(Executor& executor, Shard* const* shards, FeaturesByTable batch, Purpose purpose,
                                float* refusals) {
  const int64_t ahead = purpose != Purpose::kLoading;
  std::vector<RoomCheck> checks;
  for (int t = 0; t < batch.tables(); ++t) {
    checks.push_back({refusals + t * kRefusals, nullptr, nullptr, shards[t]->spec.max_alive});
  }
  if (ahead) InsertWaiting(executor, shards, batch, checks);
  InsertMissing(executor, shards, batch, refusals);

  const auto is_capped = [](const Shard& shard) {
    return ShardHasLifetimes(shard) && shard.spec.max_alive < INT32_MAX;
  };
  ForEach(executor, JobsFor<FlagPending>(shards, batch, ahead, is_capped, true));
  std::vector<CountLiveRows> counts;
  for (int t = 0; t < batch.tables(); ++t) {
    const Shard& shard = *shards[t];
    if (!is_capped(shard) || shard.row_bound() <= shard.spec.max_alive) continue;
    Counter* const alive = executor.FillBytes(executor.Scratch<Counter>(kCounters), 0, kCounters);
    counts.push_back({ViewOf(shard), shard.row_bound(), shard.spec.clock + ahead, alive});
    checks[t].alive = alive;
  }
  ForEach(executor, counts);
  const auto is_idle = [](const RoomCheck& check) { return !check.alive && !check.of_waiting; };
  checks.erase(std::remove_if(checks.begin(), checks.end(), is_idle), checks.end());
  ForEach(executor, checks);
}

// Undoes InsertWithLifetimes. The rows that it created are absent, so the next eviction frees them.
inline void UndoInsert(Executor& executor, const Shard& shard, const int64_t* keys, int64_t count) {
  Feature feature{};
  feature.keys = keys, feature.count = count;
  ForEach(executor, std::vector<FlagPending>{{KeyJob(shard, feature, shard.spec.clock + 1), false}});
}

// Updates the stats of each of a step's keys once. Of the threads that meet a key, the one that changes `seen` does the
// rest. A row that comes back to life starts afresh.
struct RecordAccess : KeyJob {
  DD_DEVICE void operator()(int64_t i, CounterSums& sums) const {
    if (!*scale) return;
    PrefetchStats(feature.rows, i), PrefetchWaiting(feature.rows, i);
    const int64_t row = feature.rows[i];
    const bool waits = row == kNoRow;
    const int64_t entry = waits && Admits() ? waiting.Find(feature.keys[i]) : row;
    if (entry == kNoRow) return;
    AccessStats* const stats = (waits ? waiting : rows).StatsAt(entry);
    const uint32_t now = uint32_t(step + 1);
    const uint32_t before = LoadRelaxed(&stats->seen) == now ? now : Exchange(&stats->seen, now);
    if (before == now || !HasLifetimes(rows.spec)) return;
    uint32_t steps = stats->count & ~AccessStats::kPending;
    const bool was_alive = IsAlive(rows.spec, before, step);
    if (!was_alive && !waits) {
      ++sums.at[kAdmitted], sums.at[kExpired] += before != 0;
      if (before || steps || every_row) rows.ResetRow(row);
    }
    if (!was_alive) steps = waits ? 0 : StepsWaited(feature.keys[i]);
    ++sums.at[kSeen], sums.at[kMissed] += waits || !was_alive;
    stats->count = steps + (steps + 1 < AccessStats::kPending);
  }

  // Removes a key from the waiting ones, and returns the steps that saw it there.
  DD_DEVICE uint32_t StepsWaited(int64_t key) const {
    const int64_t entry = Admits() ? waiting.Find(key) : kNoRow;
    if (!IsAliveIn(waiting, entry)) return 0;
    StoreRelaxed(&waiting.StatsAt(entry)->seen, 0u);
    return waiting.StatsAt(entry)->count;
  }

  bool every_row;      // whether absent rows move too
  const float* scale;  // 0 if the step is skipped
};

// Records the keys of a step. Call it once the clocks have advanced, and before the rows are stepped.
inline void RecordAccesses(Executor& executor, Shard* const* shards, const FeaturesByTable& batch, bool every_row,
                           const float* scale) {
  ForEach(executor, JobsFor<RecordAccess>(
                        shards, batch, 0, [](const Shard& shard) { return shard.has_stats(); }, every_row, scale));
}

// The base of the jobs with an item for each stored row, or for each waiting key.
struct RowJob {
  RowJob(const Shard& shard, bool of_waiting, const int64_t* rank)
      : table(shard.spec),
        view(ViewOf(Chosen(shard, of_waiting))),
        count(Chosen(shard, of_waiting).row_bound()),
        bound{uint64_t(rank[0]), uint64_t(rank[1])},
        by_count(shard.spec.by_count && !of_waiting),
        counters(of_waiting ? nullptr : view.counters) {}

  static const Shard& Chosen(const Shard& shard, bool of_waiting) {
    Require(ShardHasLifetimes(shard) && (shard.waiting || !of_waiting),
            "the table has no lifetimes, or no keys that wait");
    return of_waiting ? *shard.waiting : shard;
  }

  DD_DEVICE Rank RankOf(int64_t row, AccessStats stats) const {
    return Rank::Of(by_count ? stats.count : stats.seen, view.KeyOf(row));
  }

  TableSpec table;
  ShardView view;
  int64_t count;
  Rank bound;
  bool by_count;
  Counter* counters;
};

// Fills the bins of dd_histogram. Its three counters are the digit 0, the expired keys and the absent keys.
struct CountRanks : RowJob {
  DD_DEVICE void operator()(int64_t row, CounterSums& sums) const {
    if (row >= view.RowCount()) return;
    const AccessStats stats = *view.StatsAt(row);
    if (!IsAlive(table, stats.seen, table.clock)) {
      sums.at[1] += stats.seen != 0;
      ++sums.at[2];
      return;
    }
    const Rank rank = RankOf(row, stats);
    if (!rank.AgreesBefore(place, bound)) return;
    // Most keys have a 0 in the early places, and would all contend for that one bin.
    const int digit = rank.DigitAt(place);
    digit ? Add(bins + digit, 1) : void(++sums.at[0]);
  }

  int place;
  Counter* bins;
};

inline void Histogram(Executor& executor, const Shard& shard, bool of_waiting, int64_t place, const int64_t* rank,
                      int64_t* result) {
  Require(uint64_t(place) < Rank::kPlaces, "a rank has no such place");
  Counter* const bins = executor.FillBytes(executor.Scratch<Counter>(kDigits + kCounters), 0, kDigits + kCounters);
  CountRanks job{RowJob(shard, of_waiting, rank), int(place), bins};
  job.counters = bins + kDigits;
  ForEach(executor, std::vector<CountRanks>{job});
  const std::vector<Counter> found = executor.Download(bins, kDigits + 3);
  std::copy_n(found.begin(), kDigits, result);
  result[0] = found[kDigits], result[kDigits] = found[kDigits + 1], result[kDigits + 1] = found[kDigits + 2];
}

// Makes the keys below the bound absent, and lists all absent keys in the form that Erase takes.
struct ListEvicted : RowJob {
  DD_DEVICE void operator()(int64_t row, CounterSums& sums) const {
    stays[row] = 0;
    if (row >= view.RowCount()) return;
    AccessStats& stats = *view.StatsAt(row);
    const bool is_alive = IsAlive(table, stats.seen, table.clock);
    const bool evicts = bound.high || bound.low;
    if (is_alive && !(evicts && RankOf(row, stats) < bound)) return void(stats.count >>= by_count && evicts);
    sums.at[kEvicted] += is_alive, sums.at[kExpired] += !is_alive && stats.seen;
    stats = {0, 1};
    keys[row] = view.KeyOf(row), stays[row] = kNoRow;
  }

  int64_t *keys, *stays;
};

inline void Evict(Executor& executor, Shard& shard, bool of_waiting, const int64_t* rank) {
  const RowJob job(shard, of_waiting, rank);
  int64_t* const keys = executor.Scratch<int64_t>(2 * job.count);
  ForEach(executor, std::vector<ListEvicted>{{job, keys, keys + job.count}});
  if (of_waiting || !shard.snapshot) {  // a snapshot goes by row numbers, which erasing changes
    Erase(executor, of_waiting ? *shard.waiting : shard, keys, keys + job.count, job.count);
  }
}

}  // namespace densedemo
