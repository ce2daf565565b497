// One worker's rows of one table.
//
// Only the device knows how many rows a growing shard has, and the host never waits to learn it. The host
// keeps an upper bound instead, and reserves memory for that: before keys are inserted, it promises each a
// row. Whenever a kernel changes the count, it writes into host memory how many promises have gone
// unused. That number only rises, so however late the host reads it, the bound holds.
#pragma once

#include <algorithm>

#include "exact_sum.cuh"
#include "key_index.cuh"

namespace densedemo {

// What dd_take_update_sums gives. The squares have several slots, so that their additions do not queue for one word.
struct UpdateSums {
  static constexpr int kSlots = 8;

  DD_DEVICE void Take(double* taken) {
    taken[0] = double(rows), taken[1] = 0, rows = 0;
    for (ExactSum& slot : squares) {
      taken[1] += slot.Total();
      for (Counter& bin : slot.bins) bin = 0;
    }
  }

  int64_t rows;
  ExactSum squares[kSlots];
};

// The descriptor of a table that kernels get.
struct ShardView {
  DD_DEVICE int width() const { return int(spec.width); }
  DD_DEVICE int64_t RowCount() const { return Grows(spec) ? *row_count : spec.fixed_rows; }
  DD_DEVICE int64_t Find(int64_t key) const { return Grows(spec) ? index.Find(key) : FixedRowOf(spec, key); }
  DD_DEVICE int64_t KeyOf(int64_t row) const {
    return Grows(spec) ? *index.keys.Row<int64_t>(row) : FixedKeyOf(spec, row);
  }

  DD_DEVICE void SetRowCount(int64_t rows) const {
    *row_count = rows;
    StoreRelaxed(host_unused, promised - rows);
  }

  DD_DEVICE Quad InitialQuad(int64_t key, int column) const {
    const InitialRow row(spec, key);
    return {{row[column], row[column + 1], row[column + 2], row[column + 3]}};
  }

  DD_DEVICE bool IsNarrow() const { return spec.storage != Storage::kFloat32; }

  // Columns past the width read 0.
  template <bool kMayBeNarrow = true>
  DD_DEVICE Quad LoadValues(int64_t row, int column) const {
    if (!kMayBeNarrow || !IsNarrow()) return LoadQuad(values.Row(row), column, width());
    const uint32_t* const words = values.Row<uint32_t>(row) + column / 2;
    const uint32_t pairs[2] = {words[0], column + 2 < width() ? words[1] : 0};
    Quad quad;
    DD_UNROLL
    for (int j = 0; j < kQuad; ++j) {
      const uint16_t half = uint16_t(pairs[j / 2] >> 16 * (j % 2));
      quad.at[j] = spec.storage == Storage::kFloat16 ? Float16::Widen(half) : Bfloat16::Widen(half);
    }
    return quad;
  }

  // narrow(wire, value, column) gives a value's 16 bits.
  template <typename Narrow>
  DD_DEVICE void StoreHalves(int64_t row, int column, const Quad& quad, Narrow narrow) const {
    uint32_t pairs[2] = {};
    DD_UNROLL
    for (int j = 0; j < kQuad; ++j) {
      const uint32_t half = spec.storage == Storage::kFloat16 ? narrow(Float16(), quad.at[j], column + j)
                                                              : narrow(Bfloat16(), quad.at[j], column + j);
      pairs[j / 2] |= (column + j < width() ? half : 0) << 16 * (j % 2);
    }
    uint32_t* const words = values.Row<uint32_t>(row) + column / 2;
    words[0] = pairs[0];
    if (column + 2 < width()) words[1] = pairs[1];
  }

  DD_DEVICE void StoreValues(int64_t row, int column, const Quad& quad) const {
    if (!IsNarrow()) return StoreQuad(values.Row(row), column, width(), quad);
    StoreHalves(row, column, quad, [](auto wire, float value, int) { return wire.Narrow(value); });
  }

  DD_DEVICE void InitialiseValues(const Team& team, int64_t row) const {
    const int64_t key = KeyOf(row);
    for (int column = team.first_column(); column < width(); column += team.column_stride()) {
      StoreValues(row, column, InitialQuad(key, column));
    }
  }

  DD_DEVICE void InitialiseStats(const Team& team, int64_t row) const {
    if (stats.row_bytes && team.lane == 0) *StatsAt(row) = {0, 0};
  }

  // For the jobs of common/ and cache/, where a thread has a whole row.
  DD_DEVICE AccessStats* StatsAt(int64_t row) const { return stats.Row<AccessStats>(row); }
  DD_DEVICE float* Words(int matrix, int64_t row) const { return (matrix ? state[matrix - 1] : values).Row(row); }
  DD_DEVICE int64_t* KeyWord(int64_t row) const { return index.keys.Row<int64_t>(row); }
  DD_DEVICE void Prefetch(int64_t) const {}
  DD_DEVICE void PrefetchWords(int64_t) const {}
  DD_DEVICE void PrefetchKey(int64_t) const {}

  DD_DEVICE void ResetRow(int64_t row) const {
    InitialiseValues(Team::OfOne(), row);
    InitialiseState(Team::OfOne(), row);
  }

  DD_DEVICE void ReadRow(int64_t matrix, int64_t row, float* to) const {
    const ArrayView from = matrix == 1 ? state[0] : state[1];
    if (matrix) return CopyRow(Team::OfOne(), to, from.Row(row), from.width());
    for (int column = 0; column < width(); column += kQuad) StoreQuad(to, column, width(), LoadValues(row, column));
  }

  DD_DEVICE void InitialiseState(const Team& team, int64_t row) const {
    DD_UNROLL
    for (int i = 0; i < kMaxStates; ++i) {
      for (int column = team.first_column(); column < state[i].width(); column += team.column_stride()) {
        StoreQuad(state[i].Row(row), column, state[i].width(), QuadOf(state_fill));
      }
    }
  }

  TableSpec spec;
  ArrayView values, state[kMaxStates];
  float state_fill;
  // Of a growing shard:
  IndexView index;
  int64_t* row_count;
  int64_t* host_unused;
  int64_t promised;
  // Of a shard with stats:
  ArrayView stats;
  Counter* counters;
  UpdateSums* update_sums;  // of any shard
};

class Shard : public ShardExtras {
 public:
  Shard(Stream& stream, const TableSpec& spec) : spec(spec), store(stream, spec) {
    update_sums_ = stream.Allocate(sizeof(UpdateSums));
    if (!Grows(spec)) return;
    row_count_ = stream.Allocate(sizeof(int64_t));
    unused_ = runtime::NewHostWord();
  }

  // An upper bound on the number of rows once all queued work is done.
  int64_t row_bound() const {
    if (!Grows(spec)) return spec.fixed_rows;
    return Min(promised_ - *static_cast<const volatile int64_t*>(unused_), store.capacity());
  }

  // The rows that a growing shard has room for.
  int64_t capacity() const { return Min(store.capacity(), index.capacity()); }

  // Returns the rows that there may be once these keys have theirs.
  int64_t Promise(int64_t keys) {
    const int64_t rows = Min(row_bound() + keys, spec.max_rows);
    promised_ += keys;
    return rows;
  }

  // For a cache's slots, whose number only the host knows.
  void SetRowBound(int64_t rows) { promised_ = rows; }

  std::vector<int64_t> state_widths() const {
    std::vector<int64_t> widths;
    while (const int width = store.state(widths.size()).width()) widths.push_back(width);
    return widths;
  }

  ArrayView MatrixAt(int number) const {
    return number == kStats ? store.stats() : number ? store.state(number - 1) : store.values();
  }

  bool has_stats() const { return store.stats().row_bytes; }

  ShardView View() const {
    ShardView view{spec,
                   store.values(),
                   {},
                   state_fill,
                   index.View(store.keys()),
                   reinterpret_cast<int64_t*>(row_count_.get()),
                   unused_,
                   promised_,
                   store.stats(),
                   reinterpret_cast<Counter*>(counters.get()),
                   reinterpret_cast<UpdateSums*>(update_sums_.get())};
    for (int i = 0; i < kMaxStates; ++i) view.state[i] = store.state(i);
    return view;
  }

  TableSpec spec;
  RowStore store;
  KeyIndex index;
  float state_fill = 0;
  Buffer counters;

 private:
  Buffer row_count_, update_sums_;
  int64_t* unused_ = nullptr;
  int64_t promised_ = 0;
};

// Kernels for float32 alone do not pay for the registers that 16-bit rows take.
inline bool AnyIsNarrow(Shard* const* shards, int count) {
  return std::any_of(shards, shards + count, [](Shard* shard) { return shard->spec.storage != Storage::kFloat32; });
}

inline const ShardView* UploadViews(Stream& stream, Shard* const* shards, int count) {
  std::vector<ShardView> views;
  for (int t = 0; t < count; ++t) views.push_back(shards[t]->View());
  return stream.Upload(views);
}

inline void EnterNewChunks(Stream& stream, const std::vector<Shard*>& shards) {
  std::vector<ChunkEntry> entries;
  for (const Shard* shard : shards) shard->store.ListNewChunks(entries);
  stream.LaunchOver(EnterChunks, entries.size(), stream.Upload(entries));
  for (Shard* shard : shards) shard->store.MarkChunksEntered();
}

// Gives a cache's shard so many rows, of which the new ones are not filled.
inline void ResizeSlots(Stream& stream, Shard& shard, int64_t rows) {
  shard.store.Trim(rows);
  if (!shard.store.TryReserve(stream, rows)) {
    throw Error(Status::kCacheFailed, "the GPU has no room for its cache of rows. Lower --table_cache_mb (cache_mb).");
  }
  EnterNewChunks(stream, {&shard});
  shard.SetRowBound(rows);
}

// More chunks and larger indexes for some shards. Until Commit, they can all be given back.
class Growth {
 public:
  explicit Growth(const std::vector<Shard*>& shards) : shards_(shards), indexes_(shards.size()) {}

  bool TryReserve(Stream& stream, int t, int64_t rows) {
    Shard& shard = *shards_[t];
    const bool outgrown = rows > shard.index.capacity();
    KeyIndex index = outgrown ? KeyIndex::TryFor(stream, rows) : KeyIndex();
    if ((outgrown && !index.size) || !shard.store.TryReserve(stream, rows)) return false;
    indexes_[t] = std::move(index);
    return true;
  }

  void GiveBack() {
    for (Shard* shard : shards_) shard->store.DropNewChunks();
    for (KeyIndex& index : indexes_) index = KeyIndex();
  }

  void Commit(Stream& stream) {
    EnterNewChunks(stream, shards_);
    JobList<Rehash> rehashes;
    for (size_t t = 0; t < shards_.size(); ++t) {
      rehashes.Add({shards_[t]->index.View({}), indexes_[t].View({})}, Spread::Threads(indexes_[t].size));
    }
    const Grid<Rehash> grid = stream.Upload(rehashes);
    stream.Launch(EmptySlots, grid);
    stream.Launch(MoveSlots, grid);
    for (size_t t = 0; t < shards_.size(); ++t) {
      if (indexes_[t].size) shards_[t]->index = std::move(indexes_[t]);
    }
  }

 private:
  const std::vector<Shard*> shards_;
  std::vector<KeyIndex> indexes_;
};

}  // namespace densedemo
