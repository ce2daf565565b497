// Reads and writes a cached shard's rows outside a step, without disturbing what the cache holds.
//
// The rows come a piece at a time into the `window`, a small shard on which a core's own functions then work.
#pragma once

#include <numeric>

#include "cached_rows.h"

namespace densedemo {

// Gives the window's rows their keys and their initial values.
struct FillWindow {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    if (rows[i] < 0) return;
    *window.KeyWord(i) = directory.KeyOf(rows[i]);
    window.ResetRow(i);
  }

  ShardView directory, window;
  const int64_t* rows;
  int64_t count;
  Counter* counters = nullptr;
};

struct WriteIds {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    if (rows[i] >= 0) *IdWord(directory, rows[i]) = uint32_t(ids[i] + 1);
  }

  ShardView directory;
  const int64_t* rows;
  const RowId* ids;
  int64_t count;
  Counter* counters = nullptr;
};

// Some rows of a shard, in a window. Row -1 leaves a gap.
class Window {
 public:
  // With another cache as `to`, only the values are taken over, and Store writes them there.
  Window(const PoolLocks& locks, Executor& executor, const Shard& directory, CachedRows& to, const int64_t* rows,
         int64_t first, int64_t count)
      : first(first),
        count(count),
        shard(to.window),
        locks_(locks),
        executor_(executor),
        directory_(directory),
        to_(to),
        rows_(rows) {
    numbers_.resize(count);
    std::iota(numbers_.begin(), numbers_.end(), 0);
    codes_ = CodesOf(executor, directory, rows, 0, count);
    ResizeSlots(executor, shard, count);
    ForEach(executor, std::vector<FillWindow>{{ViewOf(directory), ViewOf(shard), rows, count}});
    Load(*directory.cache);
  }

  // The numbers of its own rows.
  const int64_t* rows() const { return executor_.Upload(numbers_); }
  const std::vector<int64_t>& host_rows() const { return numbers_; }

  // Writes the rows, which must be distinct, straight to the backing.
  void Store() {
    locks_.Moving([&] { WriteRecords(); });
  }

  const int64_t first, count;  // among all the rows that were asked for
  Shard& shard;

 private:
  void WriteRecords() {
    RowIds ids, written;
    for (const int64_t code : codes_) {
      ids.push_back(code < kNoRow ? to_.NewId() : RowId(code));
      if (code == kNoRow) continue;
      written.push_back(ids.back()), to_.slots.Forget(ids.back()), to_.NoteRecord(ids.back());
    }
    executor_.Synchronize();  // The backing may move the records that Load is still reading.
    const Records records = to_.backing->Exchange({}, written, false);
    std::vector<float*> by_row;
    auto next = records.written.begin();
    for (const RowId id : ids) by_row.push_back(id == kNoId ? nullptr : *next++);
    ForEach(executor_, std::vector{CopyJob(executor_, shard, to_.layout, numbers_, by_row, true)});
    ForEach(executor_, std::vector<WriteIds>{{ViewOf(directory_), rows_, executor_.Upload(ids), count}});
    to_.backing->Commit();
    to_.seen = {};
  }

  void Load(CachedRows& from) {
    RowIds stored;
    std::vector<int64_t> slots;
    for (const int64_t code : codes_) {
      if (code < 0) continue;
      const int64_t slot = from.slots.Find(RowId(code));
      slot == Slots::kNowhere ? stored.push_back(RowId(code)) : slots.push_back(slot);
    }
    std::sort(stored.begin(), stored.end());
    stored.erase(std::unique(stored.begin(), stored.end()), stored.end());
    Records records;
    locks_.Moving([&] { records = from.backing->Exchange(stored, {}, false); });

    // Rows that are in the cache come by way of records too.
    float* next = executor_.Scratch<float>(slots.size() * from.layout.words());
    std::vector<float*> copies, by_row;
    for (const int64_t code : codes_) {
      const auto place = std::lower_bound(stored.begin(), stored.end(), code);
      if (code >= 0 && (place == stored.end() || *place != code)) {
        copies.push_back(next), by_row.push_back(next), next += from.layout.words();
      } else {
        by_row.push_back(code < 0 ? nullptr : records.read[place - stored.begin()]);
      }
    }
    const RecordLayout layout = &from == &to_ ? from.layout : from.layout.ValuesAlone();
    ForEach(executor_, std::vector{CopyJob(executor_, from.front, from.layout, slots, copies, true)});
    ForEach(executor_, std::vector{CopyJob(executor_, shard, layout, numbers_, by_row, false)});
    locks_.Moving([&] { from.backing->Commit(); });
  }

  const PoolLocks& locks_;
  Executor& executor_;
  const Shard& directory_;
  CachedRows& to_;
  const int64_t* const rows_;
  std::vector<int64_t> numbers_, codes_;
};

// Calls use(executor, window) for each piece of these rows of a cached shard.
template <typename Use>
void ThroughWindows(Executor& executor, const Shard& shard, const int64_t* rows, int64_t count, Use use,
                    CachedRows* other = nullptr) {
  constexpr int64_t kWordsInAWindow = 1 << 18;
  CachedRows& to = other ? *other : *shard.cache;
  const PoolLocks locks({to.pool.get()});
  const int64_t most = kWordsInAWindow / to.layout.words() + 1;
  for (int64_t first = 0; first < count; first += most) {
    Executor own = executor.WithOwnScratch();
    Window window(locks, own, shard, to, rows + first, first, std::min(most, count - first));
    use(own, window);
  }
  ResizeSlots(executor, to.window, 0);
}

// Does what Read does, for any rows. `keys` may be null.
inline void ReadCached(Executor& executor, const Shard& shard, int matrix, int64_t width, const int64_t* rows,
                       int64_t count, int64_t* keys, float* values) {
  ThroughWindows(executor, shard, rows, count, [&](Executor& own, const Window& window) {
    int64_t* const own_keys = keys ? keys + window.first : own.Scratch<int64_t>(window.count);
    Read(own, window.shard, matrix, 0, window.count, own_keys, values + window.first * width);
  });
}

inline void WriteCached(Executor& executor, const Shard& shard, int matrix, int64_t width, const int64_t* rows,
                        int64_t count, const float* values) {
  ThroughWindows(executor, shard, rows, count, [&](Executor& own, Window& window) {
    Write(own, window.shard, matrix, window.rows(), window.count, values + window.first * width);
    window.Store();
  });
}

// Stores again, in `to`, each row whose code `chooses` accepts.
template <typename Choice>
void RewriteRows(Executor& executor, const Shard& shard, CachedRows& to, Choice chooses) {
  constexpr size_t kPiece = 1 << 16;
  std::vector<int64_t> rows;
  const auto rewrite = [&] {
    Executor own = executor.WithOwnScratch();
    ThroughWindows(own, shard, own.Upload(rows), rows.size(), [](Executor&, Window& window) { window.Store(); }, &to);
    rows.clear();
  };
  ForEachCode(executor, shard, [&](int64_t row, int64_t code) {
    if (chooses(code)) rows.push_back(row);
    if (rows.size() == kPiece) rewrite();
  });
  rewrite();
}

// Records of another size need another backing, so the values move to a new cache under the same ids.
inline void ResetCachedState(Executor& executor, Shard& shard, const std::vector<int64_t>& widths, float fill) {
  const std::shared_ptr<CachedRows> old = shard.cache;
  const std::shared_ptr<CachedRows> cache = NewCache(executor, old->pool, old->front.spec, widths, fill);
  cache->has_record.resize(old->has_record.size()), cache->free_ids = old->free_ids;
  RewriteRows(executor, shard, *cache, [](int64_t code) { return code >= 0; });
  shard.cache = cache;
}

// Fresh rows get records first, since they must keep the initial values that they were created with.
inline void ReseedCached(Executor& executor, const Shard& shard, int64_t seed, float unit) {
  CachedRows& cache = *shard.cache;
  if (seed == cache.front.spec.seed && unit == cache.front.spec.unit) return;
  RewriteRows(executor, shard, cache, [](int64_t code) { return code < 0; });
  for (Shard* each : {&cache.front, &cache.window}) each->spec.seed = seed, each->spec.unit = unit;
}

// Returns the wanted rows of a shard on a disk in the order of their records, each in the low half of a number.
inline std::vector<uint64_t> InDiskOrder(Executor& executor, const Shard& shard, const std::vector<bool>& wanted) {
  std::vector<uint64_t> order;
  if (!shard.cache || !shard.cache->pool->disk || wanted.size() > UINT32_MAX) return order;
  const PoolLocks locks({shard.cache->pool.get()});
  order.reserve(std::count(wanted.begin(), wanted.end(), true));
  ForEachCode(executor, shard, [&](int64_t row, int64_t code) {
    if (size_t(row) >= wanted.size() || !wanted[row]) return;
    order.push_back(uint64_t(code < 0 ? 0 : shard.cache->backing->PlaceOf(RowId(code))) << 32 | row);
  });
  std::sort(order.begin(), order.end());
  return order;
}

}  // namespace densedemo
