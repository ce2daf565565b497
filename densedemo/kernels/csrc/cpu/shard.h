// One worker's rows of one table, and the calls that create, read, write and remove them.
#pragma once

#include "../common/access_stats.h"
#include "../common/segments.h"
#include "key_index.h"
#include "row_store.h"
#include "threads.h"

namespace densedemo {

// The rows that were stepped, and the squares of their gradients.
struct UpdateSums {
  void operator+=(const UpdateSums& other) { rows += other.rows, squares += other.squares; }
  void Take(double* taken) { taken[0] = double(rows), taken[1] = squares, *this = {}; }

  int64_t rows = 0;
  double squares = 0;
};

inline void WriteInitialRow(const TableSpec& table, int64_t key, float* row) {
  const InitialRow initial(table, key);
  for (int j = 0, width = int(table.width); j < width; ++j) row[j] = initial[j];
}

class Shard : public ShardExtras {
 public:
  Shard(const Threads&, const TableSpec& spec) : spec(spec), store(spec) { store.Reserve(rows()); }

  int64_t rows() const { return Grows(spec) ? index.size() : spec.fixed_rows; }
  int64_t row_bound() const { return rows(); }
  int64_t KeyOf(int64_t row) const { return Grows(spec) ? index.keys()[row] : FixedKeyOf(spec, row); }

  std::vector<int64_t> state_widths() const {
    std::vector<int64_t> widths;
    for (const Matrix& matrix : store.state) widths.push_back(matrix.width);
    return widths;
  }

  bool has_stats() const { return bool(store.stats); }

  // Reads a row of a matrix as floats, whatever its storage type.
  void ReadRow(int number, int64_t row, float* to) const {
    const Matrix& matrix = store.MatrixAt(number);
    if (number || spec.storage == Storage::kFloat32) return CopyRow(to, matrix.Row(row), matrix.width);
    (spec.storage == Storage::kFloat16 ? WidenRow<Float16, int> : WidenRow<Bfloat16, int>)(to, matrix.Row(row),
                                                                                           spec.width);
  }

  // Stores a row's values from anything whose `from[column]` is a float.
  template <typename Floats>
  void WriteValues(int64_t row, const Floats& from) const {
    float* const words = store.values.Row(row);
    Half* const halves = reinterpret_cast<Half*>(words);
    const int width = int(spec.width);
    if (spec.storage == Storage::kFloat32) {
      for (int j = 0; j < width; ++j) words[j] = from[j];
    } else if (spec.storage == Storage::kFloat16) {
      for (int first = 0; first < width; first += kColumnsAtOnce) {
        const int count = std::min(kColumnsAtOnce, width - first);
        float wide[kColumnsAtOnce];
        for (int j = 0; j < count; ++j) wide[j] = from[first + j];
        ToFloat16<false>(halves + first, wide, count);
      }
    } else {
      for (int j = 0; j < width; ++j) halves[j] = Bfloat16::Narrow(from[j]);
    }
  }

  void ResetRow(int64_t row) const {
    WriteValues(row, InitialRow(spec, KeyOf(row)));
    store.FillState(row, row + 1);
  }

  int64_t Find(int64_t key) const { return Grows(spec) ? index.Find(key) : FixedRowOf(spec, key); }

  // Returns whether every key has a row.
  bool FindAll(const int64_t* keys, int64_t count, int64_t* rows) const {
    int64_t signs = 0;
    if (Grows(spec)) {
      for (int64_t i = 0; i < count; ++i) {
        if (i + kAhead < count) index.Prefetch(keys[i + kAhead]);
        signs |= rows[i] = index.Find(keys[i]);
      }
    } else {
      const TableSpec table = spec;
      for (int64_t i = 0; i < count; ++i) signs |= rows[i] = FixedRowOf(table, keys[i]);
    }
    return signs >= 0;
  }

  TableSpec spec;
  KeyIndex index;  // empty in a fixed shard
  RowStore store;
  mutable Counter counters[kCounters] = {};
  mutable UpdateSums update_sums;
};

// Estimates the work for each table's keys, for Threads::Tasks.
inline std::vector<int64_t> WorkOf(const FeaturesByTable& batch, Shard* const* shards) {
  std::vector<int64_t> work;
  for (int t = 0; t < batch.tables(); ++t) work.push_back(batch.keys[t] * (shards[t]->spec.width + 8));
  return work;
}

// A growing shard forgets its keys, and a fixed one returns to its initial values.
inline void Clear(const Threads& threads, Shard& shard) {
  shard.index = KeyIndex();
  threads.Ranges(shard.rows(), shard.spec.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) shard.ResetRow(row);
    shard.store.ClearStats(begin, end);
  });
  std::fill_n(shard.counters, int(kCounters), 0);
  shard.update_sums = {};
}

inline void AddStats(const Threads&, Shard& shard) {
  auto stats = std::make_unique<Matrix>(sizeof(AccessStats) / sizeof(float));
  stats->Reserve(shard.rows());  // fresh pages are zeros
  shard.store.stats = std::move(stats);
}

inline void ResetState(const Threads& threads, Shard& shard, const std::vector<int64_t>& widths, float fill) {
  shard.store.ReplaceState(widths, fill, shard.rows());
  threads.Ranges(shard.rows(), shard.spec.width,
                 [&](int64_t begin, int64_t end) { shard.store.FillState(begin, end); });
}

// Gives a cache's shard so many rows, of which the new ones are not filled.
inline void ResizeSlots(const Threads&, Shard& shard, int64_t rows) {
  rows < shard.rows() ? shard.store.Trim(rows) : shard.store.Reserve(rows);
  shard.index.ResizeKeys(rows);
}

inline int64_t RowCount(const Threads&, const Shard& shard) { return shard.rows(); }

inline void Read(const Threads&, const Shard& shard, int number, int64_t first_row, int64_t count, int64_t* keys,
                 float* values) {
  const Matrix& matrix = shard.store.MatrixAt(number);
  for (int64_t i = 0; i < count; ++i) keys[i] = shard.KeyOf(first_row + i);
  if (number || shard.spec.storage == Storage::kFloat32) {
    return void(std::copy(matrix.Row(first_row), matrix.Row(first_row + count), values));
  }
  for (int64_t i = 0; i < count; ++i) shard.ReadRow(0, first_row + i, values + i * shard.spec.width);
}

inline void Write(const Threads&, const Shard& shard, int number, const int64_t* rows, int64_t count,
                  const float* values) {
  const Matrix& matrix = shard.store.MatrixAt(number);
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] == kNoRow) continue;
    number ? CopyRow(matrix.Row(rows[i]), values + i * matrix.width, matrix.width)
           : shard.WriteValues(rows[i], values + i * shard.spec.width);
  }
}

inline void Erase(const Threads&, Shard& shard, const int64_t* keys, const int64_t* found, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count && (!found || found[i + kAhead] == kNoRow)) shard.index.Prefetch(keys[i + kAhead]);
    if (found && found[i] != kNoRow) continue;
    const int64_t row = shard.index.Erase(keys[i]);
    if (row != kNoRow && row != shard.rows()) shard.store.MoveRow(shard.rows(), row);
  }
}

// Returns false if the shard became full on the way.
inline bool CreateMissingRows(Shard& shard, const Feature& feature) {
  const int64_t* keys = feature.keys;
  int64_t signs = 0;
  for (int64_t i = 0; i < feature.count; ++i) signs |= feature.rows[i] = std::max(feature.found[i], kNoRow);
  for (int64_t i = 0; signs < 0 && i < feature.count; ++i) {
    if (i + kAhead < feature.count && feature.found[i + kAhead] == kNoRow) shard.index.Prefetch(keys[i + kAhead]);
    if (feature.found[i] != kNoRow) continue;
    int64_t& row = feature.rows[i] = shard.Find(keys[i]);
    if (row != kNoRow || !Grows(shard.spec)) continue;
    if (shard.rows() >= shard.spec.max_rows) return false;
    shard.store.Reserve(shard.rows() + 1);
    row = shard.index.Insert(keys[i]);
    shard.ResetRow(row);
    shard.store.ClearStats(row, row + 1);
  }
  return true;
}

// A table that runs out of room gives back the rows that this call has created.
inline void InsertMissing(const Threads& all, Shard* const* shards, const FeaturesByTable& batch, float* refusals) {
  std::fill_n(refusals, kRefusals * batch.tables(), 0.0f);
  all.Tasks(WorkOf(batch, shards), [&](int t, const Threads&) {
    Shard& shard = *shards[t];
    const std::vector<Feature>& features = batch.features[t];
    const int64_t before = shard.rows();
    try {
      const auto create = [&](const Feature& feature) { return CreateMissingRows(shard, feature); };
      if (std::all_of(features.begin(), features.end(), create)) return;
      refusals[t * kRefusals + kTableFull] = 1;
    } catch (const std::bad_alloc&) {
      refusals[t * kRefusals + kNoMemory] = 1;
    }
    while (shard.rows() > before) shard.index.Erase(shard.index.keys().back());
    for (const Feature& feature : features) shard.FindAll(feature.keys, feature.count, feature.rows);
  });
}

}  // namespace densedemo
