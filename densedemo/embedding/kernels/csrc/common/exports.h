// The functions of core.h. A core includes this last, once it has defined what they call, and
// `Executor`: what runs a call's work, which is threads on a CPU and a stream on a GPU.
#pragma once

#include <memory>
#include <new>
#include <numeric>

#include "rules.h"
#include "segments.h"
#include "wire.h"

namespace densedemo {

inline thread_local std::string last_error;

template <typename Body>
Status Guarded(const Call* call, Body body) {
  try {
    Executor executor(*call);
    body(executor);
    return Status::kOk;
  } catch (const Error& error) {
    last_error = error.what();
    return error.status;
  } catch (const std::bad_alloc&) {
    last_error = "the host is out of memory";
    return Status::kOutOfMemory;
  } catch (const std::exception& error) {
    last_error = error.what();
    return Status::kInternal;
  }
}

inline void RequireMatrix(const Shard& shard, int64_t matrix, int64_t width) {
  std::vector<int64_t> widths = shard.state_widths();
  widths.insert(widths.begin(), shard.spec.width);
  Require(uint64_t(matrix) < widths.size() && widths[matrix] == width, "the shard has no such matrix");
}

Status dd_create(const Call* call, const TableSpec* spec, Shard** shard) {
  return Guarded(call, [&](Executor& executor) {
    Require(spec->width > 0 && spec->width < INT32_MAX / 2 && spec->owners > 0, "a table's width is out of range");
    if (spec->fixed_rows > INT64_MAX / 16 / spec->width) throw Error(Status::kOutOfMemory, "the table is too large");
    TableSpec capped = *spec;
    capped.max_rows = std::min<int64_t>(spec->max_rows, INT32_MAX);  // the key indexes hold int32 rows
    auto created = std::make_unique<Shard>(executor, capped);
    Clear(executor, *created);
    *shard = created.release();
  });
}

void dd_destroy(Shard* shard) { delete shard; }

Status dd_reset_state(const Call* call, Shard* shard, const int64_t* widths, int64_t matrices, float fill) {
  return Guarded(call, [&](Executor& executor) {
    Require(matrices <= kMostStates, "too many matrices of optimizer state");
    ResetState(executor, *shard, std::vector<int64_t>(widths, widths + matrices), fill);
  });
}

Status dd_clear(const Call* call, Shard* shard) {
  return Guarded(call, [&](Executor& executor) { Clear(executor, *shard); });
}

Status dd_reseed(const Call* call, Shard* shard, int64_t seed, float unit) {
  return Guarded(call, [&](Executor&) { shard->spec.seed = seed, shard->spec.unit = unit; });
}

Status dd_row_count(const Call* call, Shard* shard, int64_t* count) {
  return Guarded(call, [&](Executor& executor) { *count = RowCount(executor, *shard); });
}

Status dd_read(const Call* call, Shard* shard, int64_t matrix, int64_t width, int64_t first_row, int64_t count,
               int64_t* keys, float* values) {
  return Guarded(call, [&](Executor& executor) {
    RequireMatrix(*shard, matrix, width);
    Require(first_row >= 0 && first_row + count <= shard->most_rows(), "the shard has no such rows");
    Read(executor, *shard, int(matrix), first_row, count, keys, values);
  });
}

Status dd_write(const Call* call, Shard* shard, int64_t matrix, int64_t width, const int64_t* rows, int64_t count,
                const float* values) {
  return Guarded(call, [&](Executor& executor) {
    RequireMatrix(*shard, matrix, width);
    Write(executor, *shard, int(matrix), rows, count, values);
  });
}

Status dd_erase(const Call* call, Shard* shard, const int64_t* keys, const int64_t* found, int64_t count) {
  return Guarded(call, [&](Executor& executor) {
    Require(Grows(shard->spec), "a fixed table keeps all its rows");
    RequireInt32(count);
    Erase(executor, *shard, keys, found, count);
  });
}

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

Status dd_collapse(const Call* call, const TableSpec* tables, const Batch* batch, const int64_t* counts, float* sums) {
  return Guarded(call, [&](Executor& executor) {
    const Segments segments(counts, tables, batch->table_count);
    RequireInt32(segments.floats);
    Collapse(executor, tables, FeaturesByTable(*batch), segments, sums);
  });
}

Status dd_densify(const Call* call, const TableSpec* tables, const Batch* batch, float* dense) {
  return Guarded(call, [&](Executor& executor) {
    Densify(executor, DenseLayout(tables, batch->table_count), FeaturesByTable(*batch), dense);
  });
}

Status dd_lookup(const Call* call, Shard* const* shards, const Batch* batch, int64_t* bounds) {
  return Guarded(call, [&](Executor& executor) { Lookup(executor, shards, FeaturesByTable(*batch), bounds); });
}

Status dd_claim(const Call* call, Shard* const* shards, const Batch* batch, float* refusals) {
  return Guarded(call, [&](Executor& executor) { Claim(executor, shards, FeaturesByTable(*batch), refusals); });
}

Status dd_update(const Call* call, Shard* const* shards, const Optimizer* optimizers, const Batch* batch) {
  return Guarded(call, [&](Executor& executor) {
    std::vector<RuleChoice> rules;
    for (int64_t t = 0; t < batch->table_count; ++t) {
      rules.push_back(Rules::Choose(optimizers[t].rule, shards[t]->spec.width, shards[t]->state_widths()));
    }
    Update(executor, shards, optimizers, rules, FeaturesByTable(*batch));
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

Status dd_probe(const Call* call, const Floats* arrays, int64_t count, float* verdict) {
  return Guarded(call, [&](Executor& executor) { Probe(executor, {arrays, arrays + count}, verdict); });
}

Status dd_pair_dots(const Call* call, const VectorList* vectors, float* dots) {
  return Guarded(call, [&](Executor& executor) { PairDots(executor, *vectors, dots); });
}

Status dd_pair_dots_gradient(const Call* call, const VectorList* vectors, const float* upstream,
                             const Columns* gradients) {
  return Guarded(call, [&](Executor& executor) { PairDotsGradient(executor, *vectors, upstream, gradients); });
}

bool dd_on_gpu() { return kOnGpu; }

const char* dd_last_error() { return last_error.c_str(); }

}  // namespace densedemo
