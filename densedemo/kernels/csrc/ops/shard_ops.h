// The ops on a single shard, and the one that makes a group of shards.
#pragma once

#include <cstring>

#include "invocation.h"

namespace densedemo {

struct CreateOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"host_spec", "host_unit", "host_cache", "host_folder", "shard"};

  void Invoke(Invocation& in) const override {
    const auto [fields, count] = in.HostInput<int64_t>("host_spec");
    const Array<float> unit = in.HostInput<float>("host_unit");
    TableSpec spec;
    Expect(count * sizeof(int64_t) == offsetof(TableSpec, unit) && unit.size == 1);
    std::memcpy(&spec, fields, offsetof(TableSpec, unit));
    spec.unit = *unit.data;
    const auto [sizes, has_cache] = in.HostInput<int64_t>("host_cache");
    const auto [letters, length] = in.HostInput<char>("host_folder");
    Expect(has_cache == 0 || has_cache == 3);
    const std::string folder(letters, letters + length);
    const CacheSpec cache = has_cache ? CacheSpec{sizes[0], sizes[1], sizes[2], folder.c_str()} : CacheSpec{};
    Shard* shard;
    in.Run(in.core.create, &spec, has_cache ? &cache : nullptr, &shard);
    in.OutputHandle(new ShardResource(in.core, shard, spec));
  }
};

struct GroupOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shards", "shard_group"};

  void Invoke(Invocation& in) const override {
    std::vector<Reference<ShardResource>> members;
    for (int i = 0; i < in.Count("shards"); ++i) members.push_back(in.Resource<ShardResource>("shards", i));
    in.OutputHandle(new ShardGroup(std::move(members)));
  }
};

struct ResetStateOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_widths", "host_fill"};

  void Invoke(Invocation& in) const override {
    const Array<int64_t> widths = in.HostInput<int64_t>("host_widths");
    in.Run(in.core.reset_state, in.OnlyShard(Access::kChange), widths.data, widths.size,
           in.HostScalar<float>("host_fill"));
  }
};

struct ClearOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard"};

  void Invoke(Invocation& in) const override { in.Run(in.core.clear, in.OnlyShard(Access::kChange)); }
};

struct CheckCacheOp : ClearOp {
  using ClearOp::ClearOp;

  void Invoke(Invocation& in) const override { in.Run(in.core.check_cache, in.OnlyShard(Access::kRead)); }
};

struct ReseedOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_seed", "host_unit"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.reseed, in.OnlyShard(Access::kChange), in.HostScalar<int64_t>("host_seed"),
           in.HostScalar<float>("host_unit"));
  }
};

struct RowCountOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_count"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.row_count, in.OnlyShard(Access::kRead), in.HostOutput<int64_t>("host_count"));
  }
};

struct ReadOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_part"};

  void Invoke(Invocation& in) const override {
    const auto [part, size] = in.HostInput<int64_t>("host_part");
    Expect(size == 4 && part[1] >= 0 && part[3] >= 0);
    const int64_t matrix = part[0], width = part[1], first_row = part[2], count = part[3];
    in.Run(in.core.read, in.OnlyShard(Access::kRead), matrix, width, first_row, count,
           in.Output<int64_t>("keys", {count}), in.Output<float>("values", {count, width}));
  }
};

struct FindOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_matrix"};

  void Invoke(Invocation& in) const override {
    const auto [matrix, size] = in.HostInput<int64_t>("host_matrix");
    Expect(size == 2 && matrix[1] >= 0);
    const auto [keys, count] = in.Input<int64_t>("keys");
    in.Run(in.core.find, in.OnlyShard(Access::kRead), matrix[0], matrix[1], keys, count,
           in.Output<bool>("found", {count}), in.Output<float>("values", {count, matrix[1]}));
  }
};

struct WriteOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_matrix"};

  void Invoke(Invocation& in) const override {
    const auto [count, width] = in.ShapeOf("values");
    const Array<int64_t> matrix = in.HostInput<int64_t>("host_matrix"), rows = in.Input<int64_t>("rows");
    Expect(matrix.size == 1 && rows.size == count);
    in.Run(in.core.write, in.OnlyShard(Access::kChange), *matrix.data, width, rows.data, count,
           in.Input<float>("values").data);
  }
};

struct EraseOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard"};

  void Invoke(Invocation& in) const override {
    const Array<int64_t> keys = in.Input<int64_t>("keys");
    in.Run(in.core.erase, in.OnlyShard(Access::kChange), keys.data, nullptr, keys.size);
  }
};

// The base of the ops on a shard's clock and lifetimes, which take a group of one shard.
struct LifetimeOp : CoreOp {
  explicit LifetimeOp(OpKernelConstruction* ctx)
      : CoreOp(ctx), widths(Attribute(ctx, "widths")), waiting(Attribute<bool>(ctx, "waiting")) {}

  Shard* ShardOf(Invocation& in) const {
    Expect(widths.size() == 1);
    return in.Shards(Access::kChange, widths)[0];
  }

  static const int64_t* RankOf(const Invocation& in) {
    const Array<int64_t> rank = in.HostInput<int64_t>("host_rank");
    Expect(rank.size == 2);
    return rank.data;
  }

  const std::vector<int64_t> widths;
  const bool waiting;
};

struct ClockOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_clock"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.clock, ShardOf(in), in.HostOutput<int64_t>("host_clock"));
  }
};

struct SetClockOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_clock"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.set_clock, ShardOf(in), in.HostScalar<int64_t>("host_clock"));
  }
};

struct TrackAccessOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order"};

  void Invoke(Invocation& in) const override { in.Run(in.core.track_access, ShardOf(in)); }
};

struct CountersOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counters"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.counters, ShardOf(in), in.HostOutput<int64_t>("host_counters", {kCounters + 1}));
  }
};

struct TakeUpdateSumsOp : CoreOp {
  explicit TakeUpdateSumsOp(OpKernelConstruction* ctx) : CoreOp(ctx), widths(Attribute(ctx, "widths")) {}
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_sums"};

  void Invoke(Invocation& in) const override {
    const int64_t count = widths.size();
    in.Run(in.core.take_update_sums, in.Shards(Access::kChange, widths).data(), count,
           in.HostOutput<double>("host_sums", {count, 2}));
  }

  const std::vector<int64_t> widths;
};

struct TakeCacheCountsOp : TakeUpdateSumsOp {
  using TakeUpdateSumsOp::TakeUpdateSumsOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counts"};

  void Invoke(Invocation& in) const override {
    const int64_t count = widths.size();
    in.Run(in.core.take_cache_counts, in.Shards(Access::kChange, widths).data(), count,
           in.HostOutput<int64_t>("host_counts", {count, kCacheCounters}));
  }
};

struct HistogramOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_place", "host_rank", "host_counts"};

  void Invoke(Invocation& in) const override {
    in.Run(in.core.histogram, ShardOf(in), waiting, in.HostScalar<int64_t>("host_place"), RankOf(in),
           in.HostOutput<int64_t>("host_counts", {kDigits + 2}));
  }
};

struct EvictOp : LifetimeOp {
  using LifetimeOp::LifetimeOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_rank"};

  void Invoke(Invocation& in) const override { in.Run(in.core.evict, ShardOf(in), waiting, RankOf(in)); }
};

struct SnapshotOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_wanted", "host_sizes"};

  void Invoke(Invocation& in) const override {
    const Array<bool> wanted = in.HostInput<bool>("host_wanted");
    const auto [sizes, count] = in.HostInput<int64_t>("host_sizes");
    Expect(count == 2);
    in.Run(in.core.snapshot, in.OnlyShard(Access::kChange), wanted.data, wanted.size, sizes[0], sizes[1]);
  }
};

// Only one thread reads a snapshot, so this locks the shard as a reader, and lookups go on beside it.
struct ReadSnapshotOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_sizes", "host_count", "host_rows", "host_keys", "host_values"};

  void Invoke(Invocation& in) const override {
    const auto [sizes, count] = in.HostInput<int64_t>("host_sizes");
    Expect(count == 3 && sizes[1] > 0 && sizes[2] > 0);
    const int64_t rows = sizes[1], floats = sizes[2];
    in.Run(in.core.read_snapshot, in.OnlyShard(Access::kRead), sizes[0] != 0, rows, floats,
           in.HostOutput<int64_t>("host_count"), in.HostOutput<int64_t>("host_rows", {rows}),
           in.HostOutput<int64_t>("host_keys", {rows}), in.HostOutput<float>("host_values", {rows * floats}));
  }
};

}  // namespace densedemo
