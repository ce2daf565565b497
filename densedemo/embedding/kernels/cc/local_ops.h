// With one worker nothing is exchanged, so vectors go straight from the table to the outputs, and
// gradients straight to their rows. That halves the memory traffic of a step.
#pragma once

#include "sender_ops.h"
#include "update_op.h"

namespace densedemo {

// Both ops take the shards, then `features` each of Route's positions and of splits, and `counts`.
class LocalOp : public OpKernel {
 public:
  explicit LocalOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("tables", &tables_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("table_of", &table_of_));
  }

 protected:
  int features() const { return table_of_.size(); }
  const Tensor& Input(OpKernelContext* ctx, int i) const { return ctx->input(tables_ + 2 * features() + i); }
  Bags Feature(OpKernelContext* ctx, int f) const {
    return Bags(ctx->input(tables_ + f), ctx->input(tables_ + features() + f), nullptr);
  }

  int tables_;
  std::vector<int> table_of_;
};

// Serve and Expand in one.
DENSEDEMO_OP(LocalLookup)
    .Input("shards: tables * resource")
    .Input("positions: features * int32")
    .Input("splits: features * int64")
    .Input("counts: int64")
    .Input("keys: int64")
    .Output("outputs: features * float")
    .Output("rows: int64")
    .Attr("tables: int >= 1")
    .Attr("features: int >= 1")
    .Attr("table_of: list(int)");

class LocalLookupOp : public LocalOp {
 public:
  using LocalOp::LocalOp;
  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, tables_, &shards));
    const Segments segments(Input(ctx, 0), WidthsOf(shards));
    std::vector<int64_t> work = segments.work;
    std::vector<Tensor*> outputs(features() + 1);
    for (int f = 0; f < features(); ++f) {
      const Bags in = Feature(ctx, f);
      const int width = shards[table_of_[f]]->spec.width;
      OP_REQUIRES(ctx, in.valid, Mismatch());
      OP_REQUIRES_OK(ctx, ctx->allocate_output(f, {in.rows, width}, &outputs[f]));
      work[table_of_[f]] += in.keys * width;
    }
    OP_REQUIRES_OK(ctx, ctx->allocate_output(features(), {segments.keys}, &outputs.back()));

    Threads(ctx).Tasks(work, [&](int t, const Threads& threads) {
      Shard& shard = *shards[t];
      tensorflow::tf_shared_lock lock(shard.mutex);
      const Segment segment = segments.of_table[t][0];
      const int64_t* keys = Input(ctx, 1).flat<int64_t>().data() + segment.first_key;
      int64_t* rows = outputs.back()->flat<int64_t>().data() + segment.first_key;
      // Only the pages of keys with no row are ever touched.
      const std::unique_ptr<float[]> unseen(new float[segment.count * shard.spec.width]);
      const std::unique_ptr<const float*[]> addresses(new const float*[segment.count]);
      threads.Ranges(segment.count, 8, [&](int64_t begin, int64_t end) {
        shard.Find(keys + begin, end - begin, rows + begin);
        float* spare = unseen.get() + begin * shard.spec.width;
        for (int64_t i = begin; i < end; ++i) {
          addresses[i] = rows[i] < 0 ? spare : shard.values.Row(rows[i]);
          if (rows[i] >= 0) continue;
          shard.FirstValue(keys[i], spare);
          spare += shard.spec.width;
        }
      });
      for (int f = 0; f < features(); ++f) {
        if (table_of_[f] != t) continue;
        Fill(threads, Feature(ctx, f), shard.spec.width, outputs[f]->flat<float>().data(),
             [at = addresses.get(), first = int32_t(segment.first_float)](int32_t position, auto width) {
               return at[uint32_t(position - first) / width];
             });
      }
    });
  }
};

// Collapse and Update in one, for tables that no other lookup of the step has used.
DENSEDEMO_OP(LocalUpdate)
    .Input("shards: tables * resource")
    .Input("positions: features * int32")
    .Input("splits: features * int64")
    .Input("counts: int64")
    .Input("rows: int64")
    .Input("step: float")
    .Input("gradients: features * float")
    .Attr("tables: int >= 1")
    .Attr("features: int >= 1")
    .Attr("table_of: list(int)")
    .Attr("rule: string");

class LocalUpdateOp : public LocalOp {
 public:
  explicit LocalUpdateOp(OpKernelConstruction* ctx) : LocalOp(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("rule", &rule_));
  }

  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, tables_, &shards));
    const Segments segments(Input(ctx, 0), WidthsOf(shards));
    std::vector<int64_t> work = segments.work;
    for (int f = 0; f < features(); ++f) {
      const Bags in = Feature(ctx, f);
      const int width = shards[table_of_[f]]->spec.width;
      OP_REQUIRES(ctx, in.valid && Input(ctx, 3 + f).NumElements() == in.rows * width, Mismatch());
      work[table_of_[f]] += in.keys * width;
    }
    UpdateTables(ctx, shards, work, rule_, Input(ctx, 2), [&](int t, auto& update) {
      const Segment segment = segments.of_table[t][0];
      // A counting sort of the gradients by row, which keeps each row's in input order.
      std::vector<int32_t> starts(segment.count + 2);
      ForKeys(ctx, t, segment, shards[t]->spec.width, [&](int32_t row, const float*) { ++starts[row + 2]; });
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      const std::unique_ptr<const float*[]> sources(new const float*[starts.back()]);
      ForKeys(ctx, t, segment, shards[t]->spec.width,
              [&](int32_t row, const float* gradient) { sources[starts[row + 1]++] = gradient; });
      const int64_t* rows = Input(ctx, 1).flat<int64_t>().data() + segment.first_key;
      return update.RunGrouped(rows, segment.count, starts.data(), sources.get());
    });
  }

 private:
  template <typename Body>
  void ForKeys(OpKernelContext* ctx, int t, const Segment& segment, int row_width, Body body) const {
    for (int f = 0; f < features(); ++f) {
      if (table_of_[f] != t) continue;
      const Bags in = Feature(ctx, f);
      const float* gradients = Input(ctx, 3 + f).flat<float>().data();
      WithWidth(row_width, [&](auto width) {
        for (int64_t i = 0, bag = 0; i < in.keys; ++i) {
          while (in.splits && in.splits[bag + 1] <= i) ++bag;
          body(uint32_t(in.positions[i] - segment.first_float) / width, gradients + (in.splits ? bag : i) * width);
        }
      });
    }
  }

  std::string rule_;
};

}  // namespace densedemo
