// Creates the rows that a lookup did not find. They are numbered in the order of the keys, never
// in that of the threads, so a rerun stores them alike.
#pragma once

#include "distinct.cuh"
#include "shard.cuh"

namespace densedemo {

// The batch's keys that have no row.
struct MissingKeys {
  int64_t* keys;      // by place
  uint32_t* firsts;   // as FindFirsts leaves them; kNowhere for keys that need no row
  uint32_t* numbers;  // the running count of distinct missing keys
};

// The rows that a table creates for its missing keys.
struct NewRows {
  int64_t first_row, end_row;  // equal if it creates none
  uint32_t first_number;
};

// Searches for the missing keys again, since another lookup of the same step may have created their rows.
DD_KERNEL FindAgain(Grid<PlacedFeature> grid, const ShardView* shards, MissingKeys missing) {
  const auto [job, team] = grid.Mine();
  const ShardView shard = shards[job.feature.table];
  for (int64_t i = team.first; i < job.feature.count; i += team.stride) {
    int64_t row = job.feature.found[i];
    if (row == kNoRow) row = shard.Find(missing.keys[job.first + i] = job.feature.keys[i]);
    job.feature.rows[i] = row == kUnwanted ? kNoRow : row;
    missing.firsts[job.first + i] = row == kNoRow && Grows(shard.spec) ? 0 : kNowhere;
  }
}

DD_DEVICE int64_t CountNew(const uint32_t* numbers, const Span& span) {
  return SumBefore(numbers, span.first + span.count) - SumBefore(numbers, span.first);
}

DD_KERNEL CountNeededRows(int64_t tables, const ShardView* shards, const Span* spans, const uint32_t* numbers,
                          int64_t* needed) {
  const Team team = Team::OfOne();
  for (int64_t t = team.first; t < tables; t += team.stride)
    needed[t] = shards[t].RowCount() + CountNew(numbers, spans[t]);
}

// Makes room for every key of the batch to be new. Only if memory is too short for that does the host wait,
// for needed_rows(), and make room for no more. Returns the rows that each shard can then hold.
template <typename NeededRows>
std::vector<int64_t> MakeRoom(Stream& stream, const std::vector<Shard*>& shards, const FeaturesByTable& batch,
                              NeededRows needed_rows) {
  std::vector<int64_t> most(shards.size());
  std::vector<int> outgrown;
  // The tables must leave this much free: for the descriptors yet to be uploaded, and for the update's sort and sums.
  int64_t headroom = 1 << 20;
  for (int t = 0; t < batch.tables(); ++t) {
    headroom += Chunks::kMax * 128 + batch.keys[t] * (40 + shards[t]->spec.width / 3);
    if (!Grows(shards[t]->spec)) continue;
    most[t] = shards[t]->Promise(batch.keys[t]);
    if (most[t] > shards[t]->capacity()) outgrown.push_back(t);
  }

  Growth growth(shards);
  if (!outgrown.empty()) {
    Buffer kept = stream.TryAllocate(headroom, false);
    const auto reserve = [&](int t) { return growth.TryReserve(stream, t, most[t]); };
    if (!kept || !std::all_of(outgrown.begin(), outgrown.end(), reserve)) {
      growth.GiveBack();
      kept.reset();
      const std::vector<int64_t> needed = needed_rows();
      kept = stream.Allocate(headroom, false);
      for (int t : outgrown) {
        if (needed[t] <= shards[t]->spec.max_rows) growth.TryReserve(stream, t, needed[t]);
      }
    }
  }
  growth.Commit(stream);
  std::vector<int64_t> room;
  for (const Shard* shard : shards) room.push_back(shard->capacity());
  return room;
}

// Gives each table the range of its new rows, or refuses them all.
DD_KERNEL NumberNewRows(int64_t tables, const ShardView* shards, const Span* spans, const int64_t* room,
                        const uint32_t* numbers, NewRows* all_new_rows, float* refusals) {
  const Team team = Team::OfOne();
  for (int64_t t = team.first; t < tables; t += team.stride) {
    const ShardView& shard = shards[t];
    const int64_t wanted = CountNew(numbers, spans[t]);
    const int64_t rows = shard.RowCount();
    const bool full = wanted && rows + wanted > shard.spec.max_rows, refused = wanted && rows + wanted > room[t];
    refusals[t * kRefusals + kTableFull] = full;
    refusals[t * kRefusals + kNoMemory] = refused && !full;
    all_new_rows[t] = {rows, refused ? rows : rows + wanted, SumBefore(numbers, spans[t].first)};
    if (Grows(shard.spec)) shard.SetRowCount(all_new_rows[t].end_row);
  }
}

DD_KERNEL InsertKeys(Grid<PlacedFeature> grid, const ShardView* shards, MissingKeys missing,
                     const NewRows* all_new_rows) {
  const auto [job, team] = grid.Mine();
  const NewRows new_rows = all_new_rows[job.feature.table];
  if (new_rows.first_row == new_rows.end_row) return;
  const IndexView index = shards[job.feature.table].index;
  for (int64_t i = team.first; i < job.feature.count; i += team.stride) {
    const uint32_t first = missing.firsts[job.first + i];
    if (first == kNowhere) continue;
    const int64_t row = new_rows.first_row + (SumBefore(missing.numbers, first) - new_rows.first_number);
    job.feature.rows[i] = row;
    if (first != job.first + i) continue;
    *index.keys.Row<int64_t>(row) = missing.keys[first];
    index.Insert(IndexView::SlotOf(missing.keys[first], row));
  }
}

DD_KERNEL_OF(4) InitialiseNewRows(Grid<int> grid, const ShardView* shards, const NewRows* all_new_rows) {
  const auto [table, team] = grid.Mine();
  const NewRows new_rows = all_new_rows[table];
  for (int64_t row = new_rows.first_row + team.first; row < new_rows.end_row; row += team.stride) {
    shards[table].InitialiseValues(team, row);
    shards[table].InitialiseState(team, row);
    shards[table].InitialiseStats(team, row);
  }
}

inline void InsertMissing(Stream& stream, Shard* const* shards, const FeaturesByTable& batch, float* refusals) {
  const int64_t count = batch.total_keys;
  const Layout layout(batch);
  const Grid<PlacedFeature> by_feature = stream.Upload(layout.by_feature);
  const Grid<Span> by_table = stream.Upload(layout.by_table);
  const MissingKeys missing{stream.Scratch<int64_t>(count), stream.Scratch<uint32_t>(count),
                            stream.Scratch<uint32_t>(count)};
  const ShardView* views = UploadViews(stream, shards, batch.tables());
  stream.Launch(FindAgain, by_feature, views, missing);
  FindFirsts(stream, by_table, count, missing.keys, missing.firsts, missing.numbers);
  stream.InclusiveSum(missing.numbers, count);

  JobList<int> growing;
  for (int t = 0; t < batch.tables(); ++t) {
    // Most steps create few rows, so there are teams for only a part of the keys.
    if (Grows(shards[t]->spec)) growing.Add(t, Spread::Rows(batch.keys[t], shards[t]->spec.width, 32));
  }
  const Grid<int> by_new_row = stream.Upload(growing);
  const Span* spans = stream.Upload(layout.spans);
  NewRows* const all_new_rows = stream.Scratch<NewRows>(batch.tables());
  const int64_t* room = stream.Upload(MakeRoom(stream, {shards, shards + batch.tables()}, batch, [&] {
    int64_t* const needed = stream.Scratch<int64_t>(batch.tables());
    stream.LaunchOver(CountNeededRows, batch.tables(), views, spans, missing.numbers, needed);
    return stream.Download(needed, batch.tables());
  }));
  views = UploadViews(stream, shards, batch.tables());

  // Nothing is allocated from here on, so the shards change wholly or not at all.
  stream.LaunchOver(NumberNewRows, batch.tables(), views, spans, room, missing.numbers, all_new_rows, refusals);
  stream.Launch(InsertKeys, by_feature, views, missing, all_new_rows);
  stream.Launch(InitialiseNewRows, by_new_row, views, all_new_rows);
}

}  // namespace densedemo
