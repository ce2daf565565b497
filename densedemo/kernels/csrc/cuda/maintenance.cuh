// The calls on a single shard: they fill, read, write and remove its rows, outside the training step.
#pragma once

#include "shard.cuh"

namespace densedemo {

DD_KERNEL_OF(3) InitialiseRows(Grid<ShardView> grid, bool values_too) {
  const auto [shard, team] = grid.Mine();
  for (int64_t row = team.first, rows = shard.RowCount(); row < rows; row += team.stride) {
    if (values_too) shard.InitialiseValues(team, row), shard.InitialiseStats(team, row);
    shard.InitialiseState(team, row);
  }
}

DD_KERNEL ForgetRows(ShardView shard) {
  if (threadIdx.x == 0) shard.SetRowCount(0);
}

DD_KERNEL InitialiseAllStats(Grid<ShardView> grid) {
  const auto [shard, team] = grid.Mine();
  for (int64_t row = team.first, rows = shard.RowCount(); row < rows; row += team.stride) {
    shard.InitialiseStats(team, row);
  }
}

inline void AddStats(Stream& stream, Shard& shard) {
  shard.counters = stream.Allocate(kCounters * sizeof(Counter));
  stream.FillBytes(shard.View().counters, 0, kCounters);
  shard.store.AddStats(stream);
  EnterNewChunks(stream, {&shard});
  stream.Launch(InitialiseAllStats, GridOf(stream, shard.View(), Spread::Threads(shard.row_bound())));
}

inline void Clear(Stream& stream, Shard& shard) {
  stream.FillBytes(shard.View().update_sums, 0, 1);
  if (shard.counters) stream.FillBytes(shard.View().counters, 0, kCounters);
  if (Grows(shard.spec)) {
    shard.index = KeyIndex();
    stream.LaunchBlocks(ForgetRows, 1, 0, shard.View());
  } else {
    EnterNewChunks(stream, {&shard});
    stream.Launch(InitialiseRows, GridOf(stream, shard.View(), Spread::Rows(shard.row_bound(), shard.spec.width)),
                  true);
  }
}

// If there is no room for the new state, the shard is left with no state at all.
inline void ResetState(Stream& stream, Shard& shard, const std::vector<int64_t>& widths, float fill) {
  shard.store.DropState();
  shard.state_fill = fill;
  try {
    for (int64_t width : widths) shard.store.AddState(stream, width);
    EnterNewChunks(stream, {&shard});
    stream.Launch(InitialiseRows, GridOf(stream, shard.View(), Spread::Rows(shard.row_bound(), shard.spec.width)),
                  false);
  } catch (...) {
    shard.store.DropState();
    throw;
  }
}

inline int64_t RowCount(Stream& stream, const Shard& shard) {
  return Grows(shard.spec) ? stream.Download(shard.View().row_count, 1)[0] : shard.spec.fixed_rows;
}

DD_KERNEL_OF(4)
ReadRows(Grid<ShardView> grid, ArrayView matrix, bool are_values, int64_t first_row, int64_t count, int64_t* keys,
         float* values) {
  const auto [shard, team] = grid.Mine();
  for (int64_t i = team.first; i < count; i += team.stride) {
    if (team.lane == 0) keys[i] = shard.KeyOf(first_row + i);
    if (!are_values) CopyRow(team, values + i * matrix.width(), matrix.Row(first_row + i), matrix.width());
    for (int column = team.first_column(); are_values && column < shard.width(); column += team.column_stride()) {
      StoreQuad(values + i * shard.width(), column, shard.width(), shard.LoadValues(first_row + i, column));
    }
  }
}

inline void Read(Stream& stream, const Shard& shard, int number, int64_t first_row, int64_t count, int64_t* keys,
                 float* values) {
  const ArrayView matrix = shard.MatrixAt(number);
  stream.Launch(ReadRows, GridOf(stream, shard.View(), Spread::Rows(count, matrix.width())), matrix, number == 0,
                first_row, count, keys, values);
}

DD_KERNEL_OF(4)
WriteRows(Grid<ShardView> grid, ArrayView matrix, bool are_values, const int64_t* rows, int64_t count,
          const float* values) {
  const auto [shard, team] = grid.Mine();
  for (int64_t i = team.first; i < count; i += team.stride) {
    if (rows[i] == kNoRow) continue;
    if (!are_values) CopyRow(team, matrix.Row(rows[i]), values + i * matrix.width(), matrix.width());
    for (int column = team.first_column(); are_values && column < shard.width(); column += team.column_stride()) {
      shard.StoreValues(rows[i], column, LoadQuad(values + i * shard.width(), column, shard.width()));
    }
  }
}

inline void Write(Stream& stream, const Shard& shard, int number, const int64_t* rows, int64_t count,
                  const float* values) {
  const ArrayView matrix = shard.MatrixAt(number);
  stream.Launch(WriteRows, GridOf(stream, shard.View(), Spread::Rows(count, matrix.width())), matrix, number == 0, rows,
                count, values);
}

// The rows of erased keys, ascending. Keys that had none give kAbsent, and so come last.
struct ErasedRows {
  static constexpr uint32_t kAbsent = 0xFFFFFFFF;
  DD_DEVICE int CountBelow(int64_t row) const {
    return PartitionPoint(keys, [&](int i) { return rows[i] < row; });
  }
  DD_DEVICE int size() const { return CountBelow(kAbsent); }

  const uint32_t* rows;
  int keys;
};

DD_KERNEL EraseKeys(int64_t count, IndexView index, const int64_t* keys, const int64_t* found, Pairs out) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) {
    out.keys[i] = found && found[i] != kNoRow ? ErasedRows::kAbsent : uint32_t(index.Erase(keys[i]));
    out.values[i] = 0;
  }
}

// The n-th row that survives beyond the new end moves into the n-th gap.
DD_KERNEL_OF(3) FillGaps(Grid<ShardView> grid, ErasedRows erased) {
  const auto [shard, team] = grid.Mine();
  const int64_t old_end = shard.RowCount(), new_end = old_end - erased.size();
  const int gaps = erased.CountBelow(new_end);
  for (int64_t row = new_end + team.first; row < old_end; row += team.stride) {
    const int before = erased.CountBelow(row);
    if (before < erased.keys && erased.rows[before] == row) continue;
    const int64_t gap = erased.rows[row - new_end - (before - gaps)];
    CopyRow(team, shard.values.Row(gap), shard.values.Row(row), shard.values.width());
    DD_UNROLL
    for (int i = 0; i < kMaxStates; ++i) {
      if (shard.state[i].width())
        CopyRow(team, shard.state[i].Row(gap), shard.state[i].Row(row), shard.state[i].width());
    }
    if (team.lane == 0) {
      const int64_t key = *shard.index.keys.Row<int64_t>(gap) = shard.KeyOf(row);
      shard.index.Renumber(key, row, gap);
      if (shard.stats.row_bytes) *shard.StatsAt(gap) = *shard.StatsAt(row);
    }
  }
}

DD_KERNEL DropLastRows(ShardView shard, ErasedRows erased) {
  if (threadIdx.x == 0) shard.SetRowCount(shard.RowCount() - erased.size());
}

inline void Erase(Stream& stream, Shard& shard, const int64_t* keys, const int64_t* found, int64_t count) {
  const int64_t most = Min(count, shard.row_bound());
  const ShardView view = shard.View();
  // All memory is taken first, so that a lack of it changes nothing.
  const Grid<ShardView> grid = GridOf(stream, view, Spread::Rows(most, shard.spec.width));
  const Sorter sorter(stream, count, int64_t{1} << 32);
  stream.LaunchOver(EraseKeys, count, view.index, keys, found, sorter.input());
  const ErasedRows erased{sorter.Sort().keys, int(count)};
  stream.Launch(FillGaps, grid, erased);
  stream.LaunchBlocks(DropLastRows, 1, 0, view, erased);
  shard.index.erased_bound += most;
}

}  // namespace densedemo
