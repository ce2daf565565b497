// The owner's side of a lookup, and the ops that create, read and write a shard.
#pragma once

#include "shard.h"

namespace densedemo {

using tensorflow::mutex_lock;
using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;

inline absl::Status OutOfMemory() {
  return absl::ResourceExhaustedError("this worker's rows of a table do not fit in memory");
}

inline std::vector<int> WidthsOf(const std::vector<ShardPtr>& shards) {
  std::vector<int> widths;
  for (const ShardPtr& shard : shards) widths.push_back(shard->spec.width);
  return widths;
}

// `spec` is the integer fields of ShardSpec, in order.
DENSEDEMO_OP(Shard)
    .Input("spec: int64")
    .Input("unit: float")
    .Output("shard: resource")
    .SetIsStateful();

class ShardOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const auto spec = ctx->input(0).flat<int64_t>();
    ShardPtr shard(new Shard({int(spec(0)), int(spec(1)), spec(2), spec(3), spec(4), spec(5),
                              ctx->input(1).scalar<float>()()}));
    OP_REQUIRES(ctx, shard->Reserve(shard->rows()), OutOfMemory());
    shard->Clear(Threads(ctx));
    Tensor* out;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {}, &out));
    out->scalar<tensorflow::ResourceHandle>()() =
        tensorflow::ResourceHandle::MakeRefCountingHandle(shard.release(), ctx->device()->name());
  }
};

// Replaces the optimizer state with one matrix for each of `widths`.
DENSEDEMO_OP(ResetState).Input("shard: resource").Input("widths: int64").Input("fill: float");

class ResetStateOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, 1, &shards));
    Shard& shard = *shards[0];
    mutex_lock lock(shard.mutex);
    shard.state.clear();
    for (int i = 0; i < ctx->input(1).NumElements(); ++i) {
      shard.state.emplace_back(ctx->input(1).flat<int64_t>()(i), ctx->input(2).scalar<float>()());
    }
    if (!shard.Reserve(shard.rows())) {
      shard.state.clear();
      return ctx->SetStatus(OutOfMemory());
    }
    for (const Matrix& matrix : shard.state) {
      Threads(ctx).Ranges(shard.rows(), matrix.width, [&](int64_t begin, int64_t end) {
        std::fill(matrix.Row(begin), matrix.Row(end), matrix.fill);
      });
    }
  }
};

DENSEDEMO_OP(Clear).Input("shard: resource");

class ClearOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, 1, &shards));
    mutex_lock lock(shards[0]->mutex);
    shards[0]->Clear(Threads(ctx));
  }
};

// Rows `range[0]` to `range[1]` of a matrix, as far as they exist, and how many rows there are.
DENSEDEMO_OP(Read)
    .Input("shard: resource")
    .Input("range: int64")
    .Input("matrix: int64")
    .Output("keys: int64")
    .Output("values: float")
    .Output("rows: int64");

class ReadOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, 1, &shards));
    Shard& shard = *shards[0];
    mutex_lock lock(shard.mutex);
    const int64_t begin = std::clamp<int64_t>(ctx->input(1).flat<int64_t>()(0), 0, shard.rows());
    const int64_t end = std::clamp<int64_t>(ctx->input(1).flat<int64_t>()(1), begin, shard.rows());
    const Matrix* matrix = shard.MatrixAt(ctx->input(2).scalar<int64_t>()());
    OP_REQUIRES(ctx, matrix, Mismatch());
    Tensor *keys, *values, *rows;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {end - begin}, &keys));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {end - begin, matrix->width}, &values));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(2, {}, &rows));
    for (int64_t row = begin; row < end; ++row) keys->flat<int64_t>()(row - begin) = shard.KeyOf(row);
    std::copy(matrix->Row(begin), matrix->Row(end), values->flat<float>().data());
    rows->scalar<int64_t>()() = shard.rows();
  }
};

DENSEDEMO_OP(Write)
    .Input("shard: resource")
    .Input("keys: int64")
    .Input("values: float")
    .Input("matrix: int64")
    .Output("full: bool");

class WriteOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, 1, &shards));
    Shard& shard = *shards[0];
    const auto keys = ctx->input(1).flat<int64_t>();
    const auto values = ctx->input(2).flat<float>();
    const Matrix* matrix = shard.MatrixAt(ctx->input(3).scalar<int64_t>()());
    OP_REQUIRES(ctx, matrix && values.size() == keys.size() * matrix->width, Mismatch());
    const int width = matrix->width;
    Tensor* full;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {}, &full));
    std::vector<int64_t> rows(keys.size());
    mutex_lock lock(shard.mutex);
    shard.Find(keys.data(), keys.size(), rows.data());
    full->scalar<bool>()() = !shard.Claim(keys.data(), keys.size(), rows.data());
    for (int64_t i = 0; i < keys.size(); ++i) {
      if (rows[i] >= 0) CopyRow(matrix->Row(rows[i]), values.data() + i * width, width);
    }
  }
};

// The vectors and rows of the keys that the workers sent. A key with no row (-1) reads its first value.
DENSEDEMO_OP(Serve)
    .Input("shards: tables * resource")
    .Input("keys: int64")
    .Input("counts: int64")
    .Output("vectors: float")
    .Output("rows: int64")
    .Attr("tables: int >= 1");

class ServeOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const int tables = ctx->num_inputs() - 2;
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, tables, &shards));
    const Segments segments(ctx->input(tables + 1), WidthsOf(shards));
    OP_REQUIRES(ctx, segments.keys == ctx->input(tables).NumElements(), Mismatch());
    Tensor *vectors, *rows;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {segments.floats}, &vectors));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {segments.keys}, &rows));
    Threads(ctx).Tasks(segments.work, [&](int t, const Threads& threads) {
      Shard& shard = *shards[t];
      tensorflow::tf_shared_lock lock(shard.mutex);
      for (const Segment& segment : segments.of_table[t]) {
        threads.Ranges(segment.count, shard.spec.width + 8, [&](int64_t begin, int64_t end) {
          Gather(shard, ctx->input(tables).flat<int64_t>().data() + segment.first_key + begin, end - begin,
                 rows->flat<int64_t>().data() + segment.first_key + begin,
                 vectors->flat<float>().data() + segment.first_float + begin * shard.spec.width);
        });
      }
    });
  }

 private:
  static void Gather(const Shard& shard, const int64_t* keys, int64_t count, int64_t* rows, float* out) {
    shard.Find(keys, count, rows);
    WithWidth(shard.spec.width, [&](auto width) {
      for (int64_t i = 0; i < count; ++i) {
        if (i + kAhead < count && rows[i + kAhead] >= 0) PrefetchRow(shard.values.Row(rows[i + kAhead]), width);
        if (rows[i] < 0) {
          shard.FirstValue(keys[i], out + i * width);
        } else {
          CopyRow(out + i * width, shard.values.Row(rows[i]), width);
        }
      }
    });
  }
};

// Creates the rows that Serve did not find. `full` is 1 for each table that had no room.
DENSEDEMO_OP(Claim)
    .Input("shards: tables * resource")
    .Input("keys: int64")
    .Input("counts: int64")
    .Input("found: int64")
    .Output("rows: int64")
    .Output("full: float")
    .Attr("tables: int >= 1");

class ClaimOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const int tables = ctx->num_inputs() - 3;
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, tables, &shards));
    const Segments segments(ctx->input(tables + 1), WidthsOf(shards));
    const auto keys = ctx->input(tables).flat<int64_t>(), found = ctx->input(tables + 2).flat<int64_t>();
    OP_REQUIRES(ctx, segments.keys == keys.size() && segments.keys == found.size(), Mismatch());
    Tensor *rows_out, *full_out;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {segments.keys}, &rows_out));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {tables}, &full_out));
    int64_t* rows = rows_out->flat<int64_t>().data();
    std::copy_n(found.data(), segments.keys, rows);
    Threads(ctx).Tasks(segments.work, [&](int t, const Threads&) {
      mutex_lock lock(shards[t]->mutex);
      bool room = true;
      for (const Segment& s : segments.of_table[t]) {
        room = room && shards[t]->Claim(keys.data() + s.first_key, s.count, rows + s.first_key);
      }
      full_out->flat<float>()(t) = !room;
    });
  }
};

}  // namespace densedemo
