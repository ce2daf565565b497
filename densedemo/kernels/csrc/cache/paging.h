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
    Download(trains);
    for (Table& table : tables_) {
      GiveIds(table, false);
      SeenKeys& seen = table.cache.seen;
      if (!trains || seen.has_inserted || seen.lookups == kMostLookups) seen = {};
      if (trains && MayRemember(table)) Remember(table, seen);
    }
    Admit(trains, false);
  }

  void AdmitForUpdate() {
    const bool knows = std::all_of(tables_.begin(), tables_.end(), [&](const Table& table) {
      return MayRemember(table) && table.cache.seen.features == FeaturesOf(table);
    });
    if (!knows) Download(false);
    for (Table& table : tables_) {
      SeenKeys seen = std::exchange(table.cache.seen, {});
      if (knows) table.codes = std::move(seen.codes), table.keys = std::move(seen.keys);
      GiveIds(table, knows && Grows(table.directory.spec));
    }
    Admit(true, true);
  }

  void Prefetch() {
    Download(false);
    locks_.Moving([&] {
      for (Table& table : tables_) {
        RowIds missing;
        for (const int64_t code : table.codes) {
          if (code >= 0 && !table.cache.slots.Touch(RowId(code))) missing.push_back(RowId(code));
        }
        std::sort(missing.begin(), missing.end());
        missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
        table.cache.backing->Prefetch(table.cache.WithRecords(missing));
      }
    });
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

  // The lists go by key, over all of the table's features.
  struct Table {
    int number;
    Shard& directory;
    CachedRows& cache;
    std::vector<int64_t> codes = {}, keys = {}, packed = {};
    RowIds ids = {};
  };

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

  void Admit(bool trains, bool changes) {
    for (Table& table : tables_) {
      const RowIds& missing = table.cache.slots.Want(table.ids);
      table.cache.traffic[kMisses] += trains * missing.size();
      table.cache.backing->Prefetch(table.cache.WithRecords(missing));
    }
    for (const Table& table : tables_) table.cache.pool->RequireRoom();
    locks_.Moving([&] { MoveRows(); });
    for (Table& table : tables_) {
      table.packed.reserve(table.ids.size());
      for (const RowId id : table.ids) {
        const int64_t slot = table.cache.slots.Find(id);
        table.packed.push_back(BindSlots::Pack(id, slot));
        if (changes && id != kNoId) table.cache.slots.MarkDirty(slot);
      }
    }
  }

  // All tables' rows leave in one launch, and come in another.
  void MoveRows() {
    struct Transfer {
      Placed out, in;
      Records records;
    };
    std::deque<Transfer> transfers;
    std::vector<CopyRecords> out, in;
    for (Table& table : tables_) {
      CachedRows& cache = table.cache;
      Moves moves = cache.slots.Admit(true);
      Transfer& transfer = transfers.emplace_back(Transfer{std::move(moves.written_back), {}, {}});
      for (const RowId id : transfer.out.ids) cache.has_record[id] = true;
      for (size_t i = 0; i < moves.admitted.ids.size(); ++i) {
        const RowId id = moves.admitted.ids[i];
        const int64_t slot = moves.admitted.slots[i];
        cache.has_record[id] ? transfer.in.Add(id, slot) : cache.slots.MarkDirty(slot);
      }
      transfer.records = cache.backing->Exchange(transfer.in.ids, transfer.out.ids, true);
      cache.traffic[kBytesFetched] += 4 * cache.layout.words() * transfer.in.ids.size();
      cache.traffic[kBytesWrittenBack] += 4 * cache.layout.words() * transfer.out.ids.size();
      out.push_back(CopyJob(executor_, cache.front, cache.layout, transfer.out.slots, transfer.records.written, true));
    }
    ForEach(executor_, out);
    for (Table& table : tables_) {
      CachedRows& cache = table.cache;
      const Transfer& transfer = transfers[in.size()];
      ResizeSlots(executor_, cache.front, cache.slots.size());
      in.push_back(CopyJob(executor_, cache.front, cache.layout, transfer.in.slots, transfer.records.read, false));
    }
    ForEach(executor_, in);
    for (Table& table : tables_) table.cache.backing->Commit();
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
