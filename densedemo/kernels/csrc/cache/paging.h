// Brings the rows of a lookup or an update into their caches.
//
// The host chooses the slots, so it must learn the batch's rows, and on a GPU that is a wait. An update is spared a
// second one if it has just the features that were looked up before it, since the host still knows those.
#pragma once

#include <unordered_map>

#include "cached_rows.h"

namespace densedemo {

inline bool AnyIsCached(Shard* const* shards, int64_t count) {
  return std::any_of(shards, shards + count, [](Shard* shard) { return bool(shard->cache); });
}

inline std::vector<Pool*> PoolsOf(Shard* const* shards, int64_t count) {
  std::vector<Pool*> pools;
  for (int64_t t = 0; t < count; ++t) {
    if (shards[t]->cache) pools.push_back(shards[t]->cache->pool.get());
  }
  return pools;
}

// Gives each key the slot of its row. Of the threads that meet a fresh row, the one that gives it its id fills the
// slot.
struct BindSlots {
  static int64_t Pack(RowId id, int64_t slot) { return int64_t(uint32_t(id + 1)) << 32 | uint32_t(slot); }

  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    PrefetchIdWord(directory, feature.rows, i, count);
    const int64_t row = feature.rows[i], slot = slots[i] = row < 0 ? kNoRow : int32_t(packed[i]);
    if (row < 0) return;
    uint32_t* const word = IdWord(directory, row);
    if (IdIn(LoadRelaxed(word)) != kNoId || IdIn(Exchange(word, uint32_t(packed[i] >> 32))) != kNoId) return;
    *front.KeyWord(slot) = feature.keys[i];
    front.ResetRow(slot);
  }

  ShardView directory, front;
  Feature feature;
  const int64_t* packed;
  int64_t* slots;
  int64_t count;
  Counter* counters = nullptr;
};

// The cached tables of one call. It holds their pools for as long as it lasts.
class Paging {
 public:
  Paging(Executor& executor, Shard* const* shards, const FeaturesByTable& batch)
      : executor_(executor), batch_(batch), locks_(PoolsOf(shards, batch.tables())) {
    for (int t = 0; t < batch.tables(); ++t) {
      fronts_.push_back(&FrontOf(*shards[t]));
      if (shards[t]->cache) tables_.push_back({t, *shards[t], *shards[t]->cache});
    }
  }

  Shard* const* fronts() const { return fronts_.data(); }

  // These three need the features' `rows`.
  void AdmitForLookup(Purpose purpose) {
    const bool trains = purpose == Purpose::kTraining;
    for (const Table& table : tables_) {
      if (trains) table.cache.pool->RequireRoom();
    }
    Download(trains);
    ForTables([&](Table& table) {
      GiveIds(table, false);
      const int64_t misses = Want(table);
      table.cache.traffic[kMisses] += trains * misses;
      SeenKeys& seen = table.cache.seen;
      seen.ids.clear();
      if (!trains || seen.has_inserted || seen.lookups == kMostLookups) seen = {};
      if (trains && MayRemember(table)) Remember(table, seen);
      seen.uncounted_misses = trains ? 0 : misses;
    });
    Admit(trains);
    for (Table& table : tables_) table.cache.seen.ids = std::move(table.ids), table.cache.seen.packed = table.packed;
  }

  void AdmitForUpdate() {
    const bool knows = std::all_of(tables_.begin(), tables_.end(), [&](const Table& table) {
      return MayRemember(table) && table.cache.seen.features == FeaturesOf(table);
    });
    if (!knows) Download(false);
    ForTables([&](Table& table) {
      SeenKeys seen = std::exchange(table.cache.seen, {});
      if (knows) table.codes = std::move(seen.codes), table.keys = std::move(seen.keys);
      GiveIds(table, knows && Grows(table.directory.spec));
      table.is_in_place = !table.ids.empty() && table.ids == seen.ids;
      if (table.is_in_place) table.packed = std::move(seen.packed);
      table.cache.traffic[kMisses] += table.is_in_place ? seen.uncounted_misses : Want(table);
    });
    const auto is_in_place = [](const Table& table) { return table.is_in_place; };
    if (!std::all_of(tables_.begin(), tables_.end(), is_in_place)) Admit(true);
    for (Table& table : tables_) table.cache.slots.MarkWantedDirty(), table.cache.slots.StateNeed(true);
    for (Table& table : tables_) table.cache.pool->NoteStep();
  }

  void Prefetch() {
    Download(false);
    ForTables([](Table& table) {
      for (const int64_t code : table.codes) table.ids.push_back(code < 0 ? kNoId : RowId(code));
      table.cache.backing->Prefetch(table.cache.WithRecords(table.cache.slots.Touch(table.ids)));
    });
  }

  // While all rows are in their caches, there is nothing to read ahead.
  bool AnyHasWrittenBack() const {
    return std::any_of(tables_.begin(), tables_.end(), [](const Table& table) { return table.cache.has_written; });
  }

  // Returns the batch for `fronts`, with slots in place of the cached tables' rows.
  FeaturesByTable Bind() {
    FeaturesByTable by_slot = batch_;
    std::vector<BindSlots> jobs;
    for (Table& table : tables_) {
      table.cache.front.spec.clock = table.directory.spec.clock;
      const int64_t* packed = executor_.Upload(table.packed);
      int64_t* slots = executor_.Scratch<int64_t>(table.packed.size());
      for (Feature& feature : by_slot.features[table.number]) {
        jobs.push_back({ViewOf(table.directory), ViewOf(table.cache.front), feature, packed, slots, feature.count});
        feature.rows = slots, packed += feature.count, slots += feature.count;
      }
    }
    locks_.Moving([&] { ForEach(executor_, jobs); });
    return by_slot;
  }

 private:
  static constexpr int kMostLookups = 16;  // A frozen table has no update that would end the list.

  // The first lists go by key, over all of the table's features.
  struct Table {
    int number;
    Shard& directory;
    CachedRows& cache;
    std::vector<int64_t> codes = {}, keys = {}, packed = {};
    RowIds ids = {};
    bool is_in_place = false;  // whether an update has just the rows of the latest lookup
    int64_t claimed = 0;
    Placed out = {}, in = {};
    Records records = {};
  };

  // The host's work, which the native core spreads over its threads.
  template <typename Work>
  void ForTables(Work work) {
    constexpr int64_t kCost = 32;
    if (tables_.empty()) return;
    std::vector<int64_t> costs;
    for (const Table& table : tables_) costs.push_back(kCost * batch_.keys[table.number]);
    locks_.Moving([&] { executor_.OnHost(costs, [&](int i) { work(tables_[i]); }); });
  }

  // The host cannot tell which keys a step admits. And a cache in host memory needs the wait, for the copies to end.
  static bool MayRemember(const Table& table) {
    return !kOnCpu && !table.cache.pool->disk && !HasLifetimes(table.directory.spec);
  }

  decltype(SeenKeys::features) FeaturesOf(const Table& table) const {
    decltype(SeenKeys::features) features;
    for (const Feature& feature : batch_.features[table.number]) features.push_back({feature.keys, feature.count});
    return features;
  }

  void Remember(const Table& table, SeenKeys& seen) const {
    for (const auto& feature : FeaturesOf(table)) seen.features.push_back(feature);
    seen.codes.insert(seen.codes.end(), table.ids.begin(), table.ids.end());
    seen.keys.insert(seen.keys.end(), table.keys.begin(), table.keys.end());
    ++seen.lookups;
  }

  // One copy brings all tables' codes, and if asked the keys of those whose update may create rows.
  void Download(bool with_keys) {
    const auto has_keys = [&](const Table& table) {
      return with_keys && MayRemember(table) && Grows(table.directory.spec);
    };
    int64_t count = 0;
    for (const Table& table : tables_) count += batch_.keys[table.number] * (1 + has_keys(table));
    std::vector<int64_t> words(count);
    executor_.IntoHost(words.data(), count, [&](int64_t* out) {
      std::vector<ReadCodes> jobs;
      for (const Table& table : tables_) {
        const int64_t to_keys = has_keys(table) ? batch_.keys[table.number] : 0;
        for (const Feature& f : batch_.features[table.number]) {
          jobs.push_back({ViewOf(table.directory), f.rows, 0, f.count, out, f.keys, to_keys ? out + to_keys : nullptr});
          out += f.count;
        }
        out += to_keys;
      }
      ForEach(executor_, jobs);
    });
    auto next = words.begin();
    for (Table& table : tables_) {
      const int64_t keys = batch_.keys[table.number];
      table.codes.assign(next, next + keys), next += keys;
      if (has_keys(table)) table.keys.assign(next, next + keys), next += keys;
    }
  }

  // Fresh rows get new ids. With `by_key`, so do the keys that had no row when they were looked up.
  static void GiveIds(Table& table, bool by_key) {
    std::unordered_map<int64_t, RowId> fresh;
    table.ids.resize(table.codes.size());
    for (size_t i = 0; i < table.ids.size(); ++i) {
      const int64_t code = table.codes[i];
      if (code >= 0 || (code == kNoRow && !by_key)) {
        table.ids[i] = RowId(code);
        continue;
      }
      const auto [entry, is_new] = fresh.try_emplace(by_key ? table.keys[i] : code);
      table.ids[i] = is_new ? entry->second = table.cache.NewId() : entry->second;
    }
  }

  // Returns the number of rows that are missing.
  static int64_t Want(Table& table) {
    const RowIds& missing = table.cache.slots.Want(table.ids);
    table.cache.backing->Prefetch(table.cache.WithRecords(missing));
    return missing.size();
  }

  void Admit(bool trains) {
    for (Table& table : tables_) table.cache.slots.StateNeed(trains);
    for (Table& table : tables_) table.claimed = table.cache.slots.Claim(true);
    ForTables([&](Table& table) {
      Slots& slots = table.cache.slots;
      PlanMoves(table, slots.Admit(table.claimed));
      table.packed.clear(), table.packed.reserve(table.ids.size());
      for (const RowId id : table.ids) table.packed.push_back(BindSlots::Pack(id, slots.Find(id)));
    });
    locks_.Moving([&] { MoveRows(); });
    ForTables([](Table& table) { table.cache.backing->Commit(); });
  }

  // A row without a record is fresh, and is filled when it is bound.
  static void PlanMoves(Table& table, Moves moves) {
    CachedRows& cache = table.cache;
    table.out = std::move(moves.written_back);
    for (const RowId id : table.out.ids) cache.NoteRecord(id);
    for (size_t i = 0; i < moves.admitted.ids.size(); ++i) {
      const RowId id = moves.admitted.ids[i];
      const int64_t slot = moves.admitted.slots[i];
      cache.has_record[id] ? table.in.Add(id, slot) : cache.slots.MarkDirty(slot);
    }
    table.records = cache.backing->Exchange(table.in.ids, table.out.ids, true);
    cache.traffic[kBytesFetched] += 4 * cache.layout.words() * table.in.ids.size();
    cache.traffic[kBytesWrittenBack] += 4 * cache.layout.words() * table.out.ids.size();
  }

  // All tables' rows leave in one launch, and come in another.
  void MoveRows() {
    std::vector<CopyRecords> out, in;
    for (const Table& t : tables_) {
      out.push_back(CopyJob(executor_, t.cache.front, t.cache.layout, t.out.slots, t.records.written, true));
    }
    ForEach(executor_, out);
    for (const Table& t : tables_) {
      ResizeSlots(executor_, t.cache.front, t.claimed);
      in.push_back(CopyJob(executor_, t.cache.front, t.cache.layout, t.in.slots, t.records.read, false));
    }
    ForEach(executor_, in);
  }

  Executor& executor_;
  const FeaturesByTable& batch_;
  const PoolLocks locks_;
  std::vector<Shard*> fronts_;
  std::vector<Table> tables_;
};

// Notes that rows may have been created since the lookups that the host remembers.
inline void NoteInsertion(Shard* const* shards, int64_t count) {
  const PoolLocks locks(PoolsOf(shards, count));
  for (int64_t t = 0; t < count; ++t) {
    if (shards[t]->cache) shards[t]->cache->seen.has_inserted = true;
  }
}

}  // namespace densedemo
