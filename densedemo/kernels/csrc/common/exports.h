// Defines the functions of core.h for both cores. A core includes this last, once it has defined the functions that
// they call, and its `Executor`, which runs a call's work on a CPU's threads or a GPU's stream.
#pragma once

#include <memory>
#include <numeric>

#include "../cache/paging.h"
#include "find.h"
#include "guarded.h"
#include "lifetime.h"
#include "rules.h"
#include "segments.h"
#include "snapshot.h"
#include "wire.h"

namespace densedemo {

// Returns the shard that stores this matrix. For kWaitingStats that is the shard of waiting keys, and `matrix` becomes
// kStats.
inline Shard& ShardWithMatrix(Shard& shard, int64_t& matrix, int64_t width) {
  if (matrix == kWaitingStats && shard.waiting) return ShardWithMatrix(*shard.waiting, matrix = kStats, width);
  const std::vector<int64_t> widths = WidthsOf(shard);
  const bool are_stats = matrix == kStats && shard.has_stats() && width * sizeof(float) == sizeof(AccessStats);
  Require(are_stats || (uint64_t(matrix) < widths.size() && widths[matrix] == width), "the shard has no such matrix");
  return shard;
}

inline void RequireNoSnapshot(const Shard& shard) {
  if (shard.snapshot) throw Error(Status::kWrongState, "the table is being saved, and only steps may change it");
}

struct TakeUpdateSums {
  DD_DEVICE void operator()(int64_t, CounterSums&) const { sums->Take(taken); }

  UpdateSums* sums;
  double* taken;
  int64_t count = 1;
  Counter* counters = nullptr;
};

inline std::unique_ptr<Shard> NewShard(Executor& executor, const TableSpec& spec, bool with_stats) {
  auto shard = std::make_unique<Shard>(executor, spec);
  Clear(executor, *shard);
  if (with_stats) AddStats(executor, *shard);
  return shard;
}

Status dd_create(const Call* call, const TableSpec* given, const CacheSpec* cache, Shard** shard) {
  return Guarded(call, [&](Executor& executor) {
    TableSpec spec = *given;
    Require(spec.width > 0 && spec.width < INT32_MAX / 2 && spec.owners > 0, "a table's width is out of range");
    Require(Grows(spec) || !HasLifetimes(spec), "a fixed table keeps all its rows");
    if (spec.fixed_rows > INT64_MAX / 16 / spec.width) throw Error(Status::kOutOfMemory, "the table is too large");
    spec.max_alive = std::min<int64_t>(spec.max_rows, INT32_MAX);  // the key indexes hold int32 rows
    spec.max_rows = HasLifetimes(spec) ? INT32_MAX : spec.max_alive;
    const std::shared_ptr<CachedRows> rows = cache ? NewCache(executor, Pool::For(*cache), spec) : nullptr;
    if (rows) spec.width = 1, spec.storage = Storage::kFloat32, spec.unit = 0;
    std::unique_ptr<Shard> created = NewShard(executor, spec, HasLifetimes(spec));
    created->cache = rows;
    if (spec.admit_after > 1) {
      spec.width = 1, spec.storage = Storage::kFloat32;
      created->waiting = NewShard(executor, spec, true);
    }
    *shard = created.release();
  });
}

void dd_destroy(Shard* shard) { delete shard; }

Status dd_reset_state(const Call* call, Shard* shard, const int64_t* widths, int64_t matrices, float fill) {
  return Guarded(call, [&](Executor& executor) {
    RequireNoSnapshot(*shard);
    Require(matrices <= kMaxStates, "too many matrices of optimizer state");
    const std::vector<int64_t> all(widths, widths + matrices);
    shard->cache ? ResetCachedState(executor, *shard, all, fill) : ResetState(executor, *shard, all, fill);
  });
}

Status dd_clear(const Call* call, Shard* shard) {
  return Guarded(call, [&](Executor& executor) {
    RequireNoSnapshot(*shard);
    if (const CachedRows* old = shard->cache.get()) {
      shard->cache = NewCache(executor, old->pool, old->front.spec, old->front.state_widths(), old->state_fill);
    }
    Clear(executor, *shard);
    if (shard->waiting) Clear(executor, *shard->waiting);
    shard->spec.clock = 0;
  });
}

Status dd_reseed(const Call* call, Shard* shard, int64_t seed, float unit) {
  return Guarded(call, [&](Executor& executor) {
    if (shard->cache) return ReseedCached(executor, *shard, seed, unit);
    shard->spec.seed = seed, shard->spec.unit = unit;
  });
}

Status dd_row_count(const Call* call, Shard* shard, int64_t* count) {
  return Guarded(call, [&](Executor& executor) { *count = RowCount(executor, *shard); });
}

Status dd_read(const Call* call, Shard* shard, int64_t matrix, int64_t width, int64_t first_row, int64_t count,
               int64_t* keys, float* values) {
  return Guarded(call, [&](Executor& executor) {
    const Shard& owner = ShardWithMatrix(*shard, matrix, width);
    Require(first_row >= 0 && first_row + count <= owner.row_bound(), "the shard has no such rows");
    if (!owner.cache || matrix == kStats) return Read(executor, owner, int(matrix), first_row, count, keys, values);
    std::vector<int64_t> rows(count);
    std::iota(rows.begin(), rows.end(), first_row);
    ReadCached(executor, owner, int(matrix), width, executor.Upload(rows), count, keys, values);
  });
}

Status dd_find(const Call* call, Shard* shard, int64_t matrix, int64_t width, const int64_t* keys, int64_t count,
               bool* found, float* values) {
  return Guarded(call, [&](Executor& executor) {
    const Shard& owner = ShardWithMatrix(*shard, matrix, width);
    if (!owner.cache || matrix == kStats) {
      return ForEach(executor, std::vector<CopyByKey>{{ViewOf(owner), keys, count, matrix, width, found, values}});
    }
    int64_t* const rows = executor.Scratch<int64_t>(count);
    ForEach(executor, std::vector<FindByKey>{{ViewOf(owner), keys, count, found, rows}});
    ReadCached(executor, owner, int(matrix), width, rows, count, nullptr, values);
  });
}

Status dd_write(const Call* call, Shard* shard, int64_t matrix, int64_t width, const int64_t* rows, int64_t count,
                const float* values) {
  return Guarded(call, [&](Executor& executor) {
    RequireNoSnapshot(*shard);
    const Shard& owner = ShardWithMatrix(*shard, matrix, width);
    if (!owner.cache || matrix == kStats) return Write(executor, owner, int(matrix), rows, count, values);
    WriteCached(executor, owner, int(matrix), width, rows, count, values);
  });
}

Status dd_erase(const Call* call, Shard* shard, const int64_t* keys, const int64_t* found, int64_t count) {
  return Guarded(call, [&](Executor& executor) {
    Require(Grows(shard->spec), "a fixed table keeps all its rows");
    RequireInt32(count);
    if (!count) return;  // An empty `found` may be null as well.
    if (found && ShardHasLifetimes(*shard)) return UndoInsert(executor, *shard, keys, count);
    if (!found) RequireNoSnapshot(*shard);  // the rows of a failed step are newer than any snapshot's
    Erase(executor, *shard, keys, found, count);
    FreeUnusedIds(executor, *shard);
  });
}

Status dd_clock(const Call* call, Shard* shard, int64_t* clock) {
  return Guarded(call, [&](Executor&) { *clock = shard->spec.clock; });
}

Status dd_set_clock(const Call* call, Shard* shard, int64_t clock) {
  return Guarded(call, [&](Executor&) {
    Require(0 <= clock && clock < INT32_MAX, "a table's clock is out of range");
    shard->spec.clock = clock;
  });
}

Status dd_track_access(const Call* call, Shard* shard) {
  return Guarded(call, [&](Executor& executor) {
    if (!shard->has_stats()) AddStats(executor, *shard);
  });
}

Status dd_counters(const Call* call, Shard* shard, int64_t* counters) {
  return Guarded(call, [&](Executor& executor) {
    Require(shard->has_stats(), "the shard keeps no access stats");
    std::copy_n(executor.Download(ViewOf(*shard).counters, kCounters).begin(), int(kCounters), counters);
    counters[kCounters] = shard->waiting ? RowCount(executor, *shard->waiting) : 0;
  });
}

Status dd_histogram(const Call* call, Shard* shard, bool waiting, int64_t place, const int64_t* rank, int64_t* counts) {
  return Guarded(call, [&](Executor& executor) { Histogram(executor, *shard, waiting, place, rank, counts); });
}

Status dd_evict(const Call* call, Shard* shard, bool waiting, const int64_t* rank) {
  return Guarded(call, [&](Executor& executor) {
    Evict(executor, *shard, waiting, rank);
    FreeUnusedIds(executor, *shard);
  });
}

Status dd_snapshot(const Call* call, Shard* shard, const bool* wanted, int64_t rows, int64_t piece_rows,
                   int64_t budget) {
  return Guarded(call, [&](Executor& executor) {
    shard->snapshot.reset();
    if (!rows) return;
    Require(rows <= shard->row_bound() && piece_rows > 0 && budget >= 0, "the shard has no such rows");
    auto snapshot = std::make_shared<Snapshot>();
    snapshot->pending.assign(wanted, wanted + rows), snapshot->piece_rows = piece_rows;
    snapshot->order = InDiskOrder(executor, *shard, snapshot->pending);
    shard->snapshot = snapshot, copy_budget = budget;
  });
}

Status dd_read_snapshot(const Call* call, Shard* shard, bool only_copies, int64_t piece_rows, int64_t floats_per_row,
                        int64_t* count, int64_t* rows, int64_t* keys, float* values) {
  return Guarded(call, [&](Executor& executor) {
    Require(shard->snapshot && shard->snapshot->piece_rows == piece_rows && FloatsPerRow(*shard) == floats_per_row,
            "the shard has no such snapshot");
    *count = ReadSnapshot(executor, *shard, only_copies, rows, keys, values);
  });
}

void dd_await_writer() { AwaitWriter(); }

Status dd_unpack_keys(const Call* call, const int64_t* packed, int64_t samples, const int64_t* bag_sizes,
                      int64_t features, int64_t* keys) {
  return Guarded(call, [&](Executor& executor) {
    std::vector<int64_t> starts(features + 1);
    std::partial_sum(bag_sizes, bag_sizes + features, starts.begin() + 1);
    RequireInt32(samples * starts.back());
    UnpackKeys(executor, packed, samples, starts, keys);
  });
}

Status dd_route(const Call* call, const TableSpec* tables, const Batch* batch, int64_t* words, int64_t* counts,
                int64_t* bounds) {
  return Guarded(call,
                 [&](Executor& executor) { Route(executor, tables, FeaturesByTable(*batch), words, counts, bounds); });
}

Status dd_expand(const Call* call, const TableSpec* tables, const Batch* batch, const float* reply, int64_t floats) {
  return Guarded(call, [&](Executor& executor) {
    RequireInt32(floats);
    Expand(executor, tables, FeaturesByTable(*batch), reply);
  });
}

Status dd_reduce_gradients(const Call* call, const TableSpec* tables, const Batch* batch, const int64_t* counts,
                           float* sums) {
  return Guarded(call, [&](Executor& executor) {
    const Segments segments(counts, tables, batch->table_count);
    RequireInt32(segments.floats);
    ReduceGradients(executor, tables, FeaturesByTable(*batch), segments, sums);
  });
}

Status dd_densify(const Call* call, const TableSpec* tables, const Batch* batch, float* dense) {
  return Guarded(call, [&](Executor& executor) {
    Densify(executor, DenseLayout(tables, batch->table_count), FeaturesByTable(*batch), dense);
  });
}

Status dd_lookup(const Call* call, Shard* const* shards, const Batch* batch, int64_t* bounds) {
  return Guarded(call, [&](Executor& executor) {
    const FeaturesByTable features(*batch);
    const auto hide_absent = [&] { HideAbsentRows(executor, shards, features, batch->purpose); };
    if (!AnyIsCached(shards, features.tables())) return Lookup(executor, shards, features, bounds, hide_absent);
    Paging paging(executor, shards, features);
    FindRows(executor, shards, features, bounds);
    hide_absent();
    paging.AdmitForLookup(batch->purpose);
    GatherRows(executor, paging.fronts(), paging.Bind());
  });
}

Status dd_prefetch(const Call* call, Shard* const* shards, const Batch* batch) {
  return Guarded(call, [&](Executor& executor) {
    FeaturesByTable features(*batch);
    int64_t* rows = executor.Scratch<int64_t>(features.total_keys);
    for (std::vector<Feature>& of_table : features.features) {
      for (Feature& feature : of_table) feature.rows = std::exchange(rows, rows + feature.count);
    }
    Paging paging(executor, shards, features);
    if (!paging.AnyHasWrittenBack()) return;
    FindRows(executor, shards, features, nullptr);
    paging.Prefetch();
  });
}

Status dd_check_cache(const Call* call, Shard* shard) {
  return Guarded(call, [&](Executor&) {
    const PoolLocks locks(PoolsOf(&shard, 1));
    if (shard->cache) shard->cache->pool->RequireRoom();
  });
}

Status dd_insert_missing(const Call* call, Shard* const* shards, const Batch* batch, float* refusals) {
  return Guarded(call, [&](Executor& executor) {
    NoteInsertion(shards, batch->table_count);
    if (batch->purpose != Purpose::kLoadingWaiting) {
      return InsertWithLifetimes(executor, shards, FeaturesByTable(*batch), batch->purpose, refusals);
    }
    Require(batch->table_count == 1 && shards[0]->waiting, "no keys wait for this table");
    Shard* const waiting = shards[0]->waiting.get();
    InsertMissing(executor, &waiting, FeaturesByTable(*batch), refusals);
  });
}

Status dd_update(const Call* call, Shard* const* shards, const Optimizer* optimizers, const Batch* batch,
                 const float* scale) {
  return Guarded(call, [&](Executor& executor) {
    std::vector<RuleChoice> rules;
    for (int64_t t = 0; t < batch->table_count; ++t) {
      const Shard& front = FrontOf(*shards[t]);
      rules.push_back(Rules::Choose(optimizers[t].rule, front.spec.width, front.state_widths()));
      Require(!shards[t]->cache || !rules.back().every_row, "a rule that steps every row cannot work on a cache");
    }
    const FeaturesByTable features(*batch);
    Paging paging(executor, shards, features);
    paging.AdmitForUpdate();
    bool every_row = false;
    for (int t = 0; t < features.tables(); ++t) {
      if (shards[t]->snapshot) CopyOnWrite(executor, *shards[t], features.features[t], rules[t].every_row);
      every_row |= rules[t].every_row;
      ++shards[t]->spec.clock;
    }
    RecordAccesses(executor, shards, features, every_row, scale);
    Update(executor, paging.fronts(), optimizers, rules, paging.Bind(), scale);
  });
}

Status dd_take_update_sums(const Call* call, Shard* const* shards, int64_t count, double* sums) {
  return Guarded(call, [&](Executor& executor) {
    executor.IntoHost(sums, 2 * count, [&](double* taken) {
      std::vector<TakeUpdateSums> jobs;
      for (int64_t i = 0; i < count; ++i) jobs.push_back({ViewOf(FrontOf(*shards[i])).update_sums, taken + 2 * i});
      ForEach(executor, jobs);
    });
  });
}

Status dd_take_cache_counts(const Call* call, Shard* const* shards, int64_t count, int64_t* counts) {
  return Guarded(call, [&](Executor&) {
    for (int64_t i = 0; i < count; ++i) {
      for (int k = 0; k < kCacheCounters; ++k)
        *counts++ = shards[i]->cache ? shards[i]->cache->traffic[k].exchange(0) : 0;
    }
  });
}

Status dd_bag_factors(const Call* call, const Feature* feature, float* factors) {
  return Guarded(call, [&](Executor& executor) { BagFactors(executor, *feature, factors); });
}

Status dd_narrow(const Call* call, WireType type, const float* values, int64_t count, uint16_t* bits) {
  return Guarded(call, [&](Executor& executor) {
    (type == WireType::kFloat16 ? Narrow<Float16> : Narrow<Bfloat16>)(executor, values, count, bits);
  });
}

Status dd_widen(const Call* call, WireType type, const uint16_t* bits, int64_t count, float* values) {
  return Guarded(call, [&](Executor& executor) {
    (type == WireType::kFloat16 ? Widen<Float16> : Widen<Bfloat16>)(executor, bits, count, values);
  });
}

Status dd_all_finite(const Call* call, const Floats* arrays, int64_t count, float* verdict) {
  return Guarded(call, [&](Executor& executor) { AllFinite(executor, {arrays, arrays + count}, verdict); });
}

Status dd_copy(const Call* call, const Piece* given, int64_t count, const Piece* last) {
  return Guarded(call, [&](Executor& executor) {
    std::vector<Piece> pieces(given, given + count);
    const std::vector<float> from_host(last ? last->from : nullptr, last ? last->from + last->count : nullptr);
    if (last) pieces.push_back({executor.Upload(from_host), last->to, last->count});
    CopyPieces(executor, pieces);
  });
}

Status dd_check_step(const Call* call, const StepChecks* step, float* scale, float* verdict) {
  return Guarded(call, [&](Executor& executor) {
    Require(step->totals >= 0 && step->stops >= 0 && step->totals + step->stops < step->summary.count,
            "a step's summary lacks the count of samples");
    CheckStep(executor, *step, scale, verdict);
  });
}

Status dd_step_dense(const Call* call, const Optimizer* optimizer, int64_t states, const DenseWeight* weights,
                     int64_t count, const float* scale) {
  return Guarded(call, [&](Executor& executor) {
    Rules::With(Rules::Choose(optimizer->rule, 1, std::vector<int64_t>(states, 1)).number, [&](auto rule) {
      using Rule = decltype(rule);
      Require(!Rule::kRowState, "dense weights have no rows for this optimizer to go by");
      if constexpr (!Rule::kRowState) {
        StepDense<Rule>(executor, {weights, weights + count}, StepFrom(optimizer->settings), scale);
      }
    });
  });
}

Status dd_pairwise_dots(const Call* call, const VectorList* vectors, float* dots) {
  return Guarded(call, [&](Executor& executor) { PairwiseDots(executor, *vectors, dots); });
}

Status dd_pairwise_dots_gradient(const Call* call, const VectorList* vectors, const float* upstream,
                                 const Columns* gradients) {
  return Guarded(call, [&](Executor& executor) { PairwiseDotsGradient(executor, *vectors, upstream, gradients); });
}

bool dd_on_gpu() { return kOnGpu; }

const char* dd_last_error() { return last_error.c_str(); }

}  // namespace densedemo
