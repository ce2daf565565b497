// The ops on a single shard, and the one that makes a group of shards.
#pragma once

#include <cstring>

#include "invocation.h"

namespace densedemo {

struct CreateOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"host_spec", "host_unit", "shard"};

  void Invoke(Invocation& in) const override {
    const auto [fields, count] = in.HostInput<int64_t>("host_spec");
    const Array<float> unit = in.HostInput<float>("host_unit");
    TableSpec spec;
    Expect(count * sizeof(int64_t) == offsetof(TableSpec, unit) && unit.size == 1);
    std::memcpy(&spec, fields, offsetof(TableSpec, unit));
    spec.unit = *unit.data;
    Shard* shard;
    in.Run(in.core.create, &spec, &shard);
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

// A ShardCall on the one shard of a group, so that it keeps its place among a worker's ops.
template <auto Function, int64_t kWords, int64_t kResults>
struct ShardCallOp : CoreOp {
  explicit ShardCallOp(OpKernelConstruction* ctx) : CoreOp(ctx), widths(Attribute(ctx, "widths")) {}
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_words", "host_result"};

  void Invoke(Invocation& in) const override {
    const Array<int64_t> words = in.HostInput<int64_t>("host_words");
    Expect(words.size == kWords && widths.size() == 1);
    in.Run(in.core.*Function, in.Shards(Access::kChange, widths)[0], words.data,
           in.HostOutput<int64_t>("host_result", {kResults}));
  }

  const std::vector<int64_t> widths;
};

using ClockOp = ShardCallOp<&Core::clock, 2, 1>;
using TallyOp = ShardCallOp<&Core::tally, 0, kTallies + 1>;
using HistogramOp = ShardCallOp<&Core::histogram, 4, kDigits + 2>;
using CutOp = ShardCallOp<&Core::cut, 3, 0>;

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

// One thread takes a snapshot's rows, so lookups may go on beside it.
struct TakeOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"shard", "host_sizes", "host_count", "host_rows", "host_keys", "host_values"};

  void Invoke(Invocation& in) const override {
    const auto [sizes, count] = in.HostInput<int64_t>("host_sizes");
    Expect(count == 3 && sizes[1] > 0 && sizes[2] > 0);
    const int64_t rows = sizes[1], floats = sizes[2];
    in.Run(in.core.take, in.OnlyShard(Access::kRead), sizes[0] != 0, rows, floats, in.HostOutput<int64_t>("host_count"),
           in.HostOutput<int64_t>("host_rows", {rows}), in.HostOutput<int64_t>("host_keys", {rows}),
           in.HostOutput<float>("host_values", {rows * floats}));
  }
};

}  // namespace densedemo
