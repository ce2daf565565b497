// The rows of a shard that has a cache, written once for both cores.
//
// Such a shard is only a directory. It has the keys, their stats and their row numbers, like any other, so admission,
// expiry and deltas work as they do without a cache. But in place of its values each row has one word, with its id.
// The kernels work on the `front`, a shard whose rows are the cache's slots.
//
// Whatever gives a row its initial values leaves a zero in that word. The row is then *fresh*: it has no id, no slot
// and no record until it is next used. So a new table of any size is ready at once.
#pragma once

#include "../common/lifetime.h"
#include "pool.h"

namespace densedemo {

constexpr int kCopiers = kOnCpu ? 1 : 32;  // the threads that copy one row

// Each core defines this.
std::unique_ptr<Backing> NewBacking(Pool& pool, int64_t words, Traffic& traffic);

DD_DEVICE uint32_t* IdWord(const ShardView& directory, int64_t row) {
  return reinterpret_cast<uint32_t*>(directory.Words(0, row));
}

DD_DEVICE void PrefetchIdWord(const ShardView& directory, const int64_t* rows, int64_t i, int64_t count) {
  if (kOnCpu && rows && i + 32 < count && rows[i + 32] >= 0) directory.PrefetchWords(rows[i + 32]);
}

// Returns kNoId for a fresh row, whose zero may have either sign.
DD_INLINE RowId IdIn(uint32_t word) { return RowId(word & kMagnitudeBits) - 1; }

// The words of a record: those of each matrix, and last the key, by which 16-bit values are rounded.
struct RecordLayout {
  RecordLayout(const TableSpec& spec, const std::vector<int64_t>& state_widths)
      : matrices{int(WordsOf(spec))}, has_key(spec.storage != Storage::kFloat32) {
    std::copy(state_widths.begin(), state_widths.end(), matrices + 1);
  }

  int64_t words() const { return std::accumulate(matrices, std::end(matrices), int64_t{2} * has_key); }

  RecordLayout ValuesAlone() const {
    RecordLayout values = *this;
    values.matrices[1] = 0, values.has_key = false;
    return values;
  }

  int matrices[1 + kMaxStates];
  bool has_key;
};

// Copies between some rows of a shard and their records. It passes over a null record.
struct CopyRecords {
  DD_DEVICE void operator()(int64_t item, CounterSums&) const {
    float* record = records[item / kCopiers];
    if (!record) return;
    if (kOnCpu && item + 8 < count) shard.PrefetchWords(rows[item + 8]);
    const int64_t row = rows[item / kCopiers];
    const int lane = int(item % kCopiers);
    for (int m = 0; m <= kMaxStates && layout.matrices[m]; record += layout.matrices[m++]) {
      Copy(shard.Words(m, row), record, layout.matrices[m], lane);
    }
    if (layout.has_key) Copy(reinterpret_cast<float*>(shard.KeyWord(row)), record, 2, lane);
  }

  DD_DEVICE void Copy(float* in_shard, float* in_record, int words, int lane) const {
    float *const to = to_records ? in_record : in_shard, *const from = to_records ? in_shard : in_record;
    if (kOnCpu) return void(memcpy(to, from, words * sizeof(float)));
    for (int j = lane; j < words; j += kCopiers) to[j] = from[j];
  }

  ShardView shard;
  RecordLayout layout;
  const int64_t* rows;
  float* const* records;
  int64_t count;
  bool to_records;
  Counter* counters = nullptr;
};

// The lists must outlast the job.
inline CopyRecords CopyJob(Executor& executor, const Shard& shard, RecordLayout layout,
                           const std::vector<int64_t>& rows, const std::vector<float*>& records, bool to_records) {
  return {ViewOf(shard), layout, executor.Upload(rows), executor.Upload(records), kCopiers * int64_t(rows.size()),
          to_records};
}

// Tells the host about some rows. A row's code is its id, kNoRow, or below that for a fresh row, by its number.
struct ReadCodes {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    PrefetchIdWord(directory, rows, i, count);
    const int64_t row = rows ? rows[i] : first_row + i;
    const RowId id = row < 0 || row >= directory.RowCount() ? kNoId : IdIn(*IdWord(directory, row));
    codes[i] = row < 0 ? kNoRow : id == kNoId ? kNoRow - 1 - row : id;
    if (keys_out) keys_out[i] = keys[i];
  }

  ShardView directory;
  const int64_t* rows;  // or null for consecutive ones
  int64_t first_row, count;
  int64_t* codes;
  const int64_t* keys = nullptr;
  int64_t* keys_out = nullptr;
  Counter* counters = nullptr;
};

inline std::vector<int64_t> CodesOf(Executor& executor, const Shard& shard, const int64_t* rows, int64_t first_row,
                                    int64_t count) {
  std::vector<int64_t> codes(count);
  executor.IntoHost(codes.data(), count, [&](int64_t* out) {
    ForEach(executor, std::vector<ReadCodes>{{ViewOf(shard), rows, first_row, count, out}});
  });
  return codes;
}

// What the host has learnt from the lookups since a table's last update. paging.h says what it is for.
struct SeenKeys {
  std::vector<std::pair<const int64_t*, int64_t>> features;  // the address and the count of each one's keys
  std::vector<int64_t> codes, keys;
  int lookups = 0;
  bool has_inserted = false;
  // The latest lookup's rows, which are still in their slots.
  RowIds ids;
  std::vector<int64_t> packed;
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

// Calls use(row, code) for every row of a directory.
template <typename Use>
void ForEachCode(Executor& executor, const Shard& shard, Use use) {
  constexpr int64_t kPiece = 1 << 20;
  for (int64_t first = 0, end = RowCount(executor, shard); first < end; first += kPiece) {
    int64_t row = first;
    for (const int64_t code : CodesOf(executor, shard, nullptr, first, std::min(kPiece, end - first))) use(row++, code);
  }
}

// Frees the ids, slots and records of rows that were erased or reset, once they are worth a pass over the directory.
inline void FreeUnusedIds(Executor& executor, const Shard& shard) {
  if (!shard.cache) return;
  CachedRows& cache = *shard.cache;
  const PoolLocks locks({cache.pool.get()});
  cache.seen = {};
  if (int64_t(cache.has_record.size() - cache.free_ids.size()) <= RowCount(executor, shard) * 17 / 16) return;
  std::vector<bool> stays(cache.has_record.size());
  for (const RowId id : cache.free_ids) stays[id] = true;
  ForEachCode(executor, shard, [&](int64_t, int64_t code) { code < 0 || (stays[code] = true); });
  for (RowId id = 0; id < RowId(stays.size()); ++id) {
    if (!stays[id]) cache.FreeId(id);
  }
}

}  // namespace densedemo
