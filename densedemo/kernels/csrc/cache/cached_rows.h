// The rows of a shard that has a cache, written once for both cores. The kernels work on the `front`, a
// shard whose rows are the cache's slots.
#pragma once

#include "directory.h"
#include "pool.h"
#include "records.h"

namespace densedemo {

// Each core defines this.
std::unique_ptr<Backing> NewBacking(Pool& pool, int64_t words, Traffic& traffic);

// What the host has learnt from the lookups since a table's last update. paging.h says what it is for.
struct SeenKeys {
  std::vector<std::pair<const int64_t*, int64_t>> features;  // the address and the count of each one's keys
  std::vector<int64_t> codes, keys;
  int lookups = 0;
  bool has_inserted = false;
  // The latest lookup's rows, which are still in their slots.
  RowIds ids;
  std::vector<int64_t> packed;
  int64_t uncounted_misses = 0;  // They count if an update follows, though the lookup was not for training.
};

struct CachedRows {
  CachedRows(Executor& executor, std::shared_ptr<Pool> shared, const TableSpec& table,
             const std::vector<int64_t>& state_widths, float state_fill)
      : pool(std::move(shared)),
        state_fill(state_fill),
        layout(table, state_widths),
        front(executor, OfSlots(table)),
        window(executor, OfSlots(table)),
        slots(pool->front, 4 * layout.words() + (layout.has_key ? 0 : sizeof(int64_t))),
        backing(NewBacking(*pool, layout.words(), traffic)) {
    for (Shard* shard : {&front, &window})
      Clear(executor, *shard), ResetState(executor, *shard, state_widths, state_fill);
  }

  RowId NewId() {
    if (free_ids.empty()) {
      Require(has_record.size() < INT32_MAX, "one worker has 2^31 rows of a cached table: use more workers");
      free_ids.push_back(RowId(has_record.size())), has_record.push_back(false);
    }
    const RowId id = free_ids.back();
    free_ids.pop_back();
    return id;
  }

  void FreeId(RowId id) {
    slots.Forget(id), backing->Forget(id);
    has_record[id] = false, free_ids.push_back(id);
  }

  void NoteRecord(RowId id) { has_record[id] = has_written = true; }

  RowIds WithRecords(const RowIds& ids) const {
    RowIds stored;
    std::copy_if(ids.begin(), ids.end(), std::back_inserter(stored), [&](RowId id) { return has_record[id]; });
    return stored;
  }

  const std::shared_ptr<Pool> pool;
  const float state_fill;
  const RecordLayout layout;
  Traffic traffic = {};
  Shard front;
  Shard window;  // for rows that pass by the cache: see windows.h
  Slots slots;
  std::unique_ptr<Backing> backing;
  std::vector<bool> has_record;  // by id
  bool has_written = false;
  RowIds free_ids;
  SeenKeys seen;

 private:
  static TableSpec OfSlots(TableSpec table) {
    table.fixed_rows = -1, table.max_rows = INT32_MAX, table.admit_after = 0;
    return table;
  }
};

// Returns an empty cache. It is freed under its pool's lock, since it gives its share of the budget back.
inline std::shared_ptr<CachedRows> NewCache(Executor& executor, const std::shared_ptr<Pool>& pool,
                                            const TableSpec& table, const std::vector<int64_t>& state_widths = {},
                                            float state_fill = 0) {
  const PoolLocks locks({pool.get()});
  return {new CachedRows(executor, pool, table, state_widths, state_fill), [pool](CachedRows* rows) {
            const std::lock_guard<std::recursive_mutex> lock(pool->mutex);
            delete rows;
          }};
}

// Returns the shard that has the table's width and its optimizer state.
inline Shard& FrontOf(Shard& shard) { return shard.cache ? shard.cache->front : shard; }
inline const Shard& FrontOf(const Shard& shard) { return shard.cache ? shard.cache->front : shard; }

// Frees the ids, slots and records of rows that were erased or reset, once they are worth a pass over the directory.
inline void FreeUnusedIds(Executor& executor, const Shard& shard) {
  if (!shard.cache) return;
  CachedRows& cache = *shard.cache;
  const PoolLocks locks({cache.pool.get()});
  cache.seen = {};
  if (int64_t(cache.has_record.size() - cache.free_ids.size()) <= RowCount(executor, shard) * 17 / 16) return;
  std::vector<bool> stays(cache.has_record.size());
  for (const RowId id : cache.free_ids) stays[id] = true;
  ForEachCode(executor, shard, [&](int64_t, int64_t code) {
    if (code >= 0) stays[code] = true;
  });
  for (RowId id = 0; id < RowId(stays.size()); ++id) {
    if (!stays[id]) cache.FreeId(id);
  }
}

}  // namespace densedemo
