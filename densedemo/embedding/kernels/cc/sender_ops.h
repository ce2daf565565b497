// The asking worker's side of a lookup: de-duplicate and route keys, expand vectors, sum gradients.
#pragma once

#include "shard.h"

namespace densedemo {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;

// The keys that one table's features ask for, made distinct.
class DistinctKeys {
 public:
  struct Feature {
    const int64_t* keys;
    int32_t* positions;
    int64_t count;
  };

  void Add(const Feature& feature) {
    features_.push_back(feature);
    total += feature.count;
  }

  void Find(const Threads& threads) {
    if (!total) return;
    FindBounds(threads);
    // Keys that lie close together index an array, which beats hashing and runs on all threads.
    direct_ = uint64_t(high) - uint64_t(low) < uint64_t(4 * total);
    if (!direct_) {
      KeyIndex index(std::min<int64_t>(total, 1 << 17));
      for (const Feature& f : features_) index.InsertAll(f.keys, f.count, f.positions);
      keys = index.keys();
      offsets_.resize(keys.size());
      return;
    }
    offsets_.assign(high - low + 1, 0);
    ForRanges(threads, [seen = offsets_.data(), low = low](Feature f, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        int32_t* flag = seen + (f.keys[i] - low);
        if (!__atomic_load_n(flag, __ATOMIC_RELAXED)) __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
      }
    });
    for (size_t i = 0; i < offsets_.size(); ++i) {
      if (offsets_[i]) keys.push_back(low + int64_t(i));
    }
  }

  // Says where the vector of the i-th distinct key will be.
  void Place(int64_t i, int32_t offset) { offsets_[direct_ ? keys[i] - low : i] = offset; }

  void WritePositions(const Threads& threads) const {
    ForRanges(threads, [offsets = offsets_.data(), low = low, direct = direct_](
                           Feature f, int64_t begin, int64_t end) {
      if (direct) {
        for (int64_t i = begin; i < end; ++i) f.positions[i] = offsets[f.keys[i] - low];
      } else {
        for (int64_t i = begin; i < end; ++i) f.positions[i] = offsets[f.positions[i]];
      }
    });
  }

  std::vector<int64_t> keys;
  int64_t total = 0;
  int64_t low = std::numeric_limits<int64_t>::max(), high = std::numeric_limits<int64_t>::min();

 private:
  template <typename Body>
  void ForRanges(const Threads& threads, Body body) const {
    for (const Feature& f : features_) {
      threads.Ranges(f.count, 1, [&](int64_t begin, int64_t end) { body(f, begin, end); });
    }
  }

  void FindBounds(const Threads& threads) {
    tensorflow::mutex mutex;
    ForRanges(threads, [&](Feature f, int64_t begin, int64_t end) {
      int64_t least = std::numeric_limits<int64_t>::max(), most = ~least;
      for (int64_t i = begin; i < end; ++i) {
        least = std::min(least, f.keys[i]);
        most = std::max(most, f.keys[i]);
      }
      tensorflow::mutex_lock lock(mutex);
      low = std::min(low, least);
      high = std::max(high, most);
    });
  }

  std::vector<Feature> features_;
  std::vector<int32_t> offsets_;  // by key - low if direct, else by the key's number
  bool direct_ = false;
};

// `positions` says, for each key given, at which float its vector will start in the reply.
// `bounds` holds each table's smallest and largest key.
DENSEDEMO_OP(Route)
    .Input("keys: features * int64")
    .Output("distinct: int64")
    .Output("counts: int64")
    .Output("bounds: int64")
    .Output("positions: features * int32")
    .Attr("features: int >= 1")
    .Attr("tables: list(int)")
    .Attr("widths: list(int)")
    .Attr("workers: int >= 1");

class RouteOp : public OpKernel {
 public:
  explicit RouteOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("tables", &tables_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("widths", &widths_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("workers", &workers_));
  }

  void Compute(OpKernelContext* ctx) override {
    const int tables = widths_.size();
    std::vector<DistinctKeys> distinct(tables);
    std::vector<int64_t> work(tables);
    for (int f = 0; f < ctx->num_inputs(); ++f) {
      const int64_t count = ctx->input(f).NumElements();
      Tensor* positions;
      OP_REQUIRES_OK(ctx, ctx->allocate_output(3 + f, {count}, &positions));
      DistinctKeys& table = distinct[tables_[f]];
      table.Add({ctx->input(f).flat<int64_t>().data(), positions->flat<int32_t>().data(), count});
      OP_REQUIRES_OK(ctx, CheckFitsInt32(table.total));
      work[tables_[f]] += 4 * count;
    }
    Tensor *keys_out, *counts_out, *bounds_out;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(1, {workers_, tables}, &counts_out));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(2, {tables, 2}, &bounds_out));
    const Threads all(ctx);
    all.Tasks(work, [&](int t, const Threads& threads) {
      distinct[t].Find(threads);
      std::vector<int64_t> counts(workers_);
      for (int64_t key : distinct[t].keys) ++counts[Owner(key)];
      for (int w = 0; w < workers_; ++w) counts_out->matrix<int64_t>()(w, t) = counts[w];
      bounds_out->matrix<int64_t>()(t, 0) = distinct[t].low;
      bounds_out->matrix<int64_t>()(t, 1) = distinct[t].high;
    });

    const Segments segments(*counts_out, widths_);
    OP_REQUIRES_OK(ctx, CheckFitsInt32(segments.floats));
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {segments.keys}, &keys_out));
    int64_t* routed = keys_out->flat<int64_t>().data();
    all.Tasks(work, [&](int t, const Threads& threads) {
      std::vector<Segment> next = segments.of_table[t];
      for (size_t i = 0; i < distinct[t].keys.size(); ++i) {
        Segment& segment = next[Owner(distinct[t].keys[i])];
        routed[segment.first_key++] = distinct[t].keys[i];
        distinct[t].Place(i, segment.first_float);
        segment.first_float += widths_[t];
      }
      distinct[t].WritePositions(threads);
    });
  }

 private:
  int Owner(int64_t key) const {
    if (!(workers_ & (workers_ - 1))) return key & (workers_ - 1);
    const int rest = key % workers_;
    return rest < 0 ? rest + workers_ : rest;
  }

  std::vector<int> tables_, widths_;
  int workers_;
};

// A feature's inputs to Expand and Collapse. Empty `splits`: no pooling. Empty `weights`: all 1.
struct Bags {
  Bags(OpKernelContext* ctx, int features, int f)
      : Bags(ctx->input(f), ctx->input(features + f), &ctx->input(2 * features + f)) {}
  Bags(const Tensor& places, const Tensor& bounds, const Tensor* factors)
      : keys(places.NumElements()), positions(places.flat<int32_t>().data()) {
    const auto all_splits = bounds.flat<int64_t>();
    splits = all_splits.size() ? all_splits.data() : nullptr;
    weights = factors && factors->NumElements() ? factors->flat<float>().data() : nullptr;
    rows = splits ? all_splits.size() - 1 : keys;
    valid = (!weights || factors->NumElements() == keys) &&
            (!splits || (!splits[0] && splits[rows] == keys && std::is_sorted(splits, splits + rows + 1)));
  }

  int64_t keys, rows;
  const int32_t* positions;
  const int64_t* splits;
  const float* weights;
  bool valid;
};

// Writes a feature's output. locate(position, width) is where a key's vector lies.
template <typename Locate>
inline void Fill(const Threads& threads, const Bags in, int row_width, float* out, Locate locate) {
  if (!in.rows) return;
  threads.Ranges(in.rows, std::max(in.keys, in.rows) * row_width / in.rows, [&](int64_t begin, int64_t end) {
    WithWidth(row_width, [=](auto width) {
      const auto vector = [&](int64_t i) {
        if (i + kAhead < in.keys) PrefetchRow(locate(in.positions[i + kAhead], width), width);
        return locate(in.positions[i], width);
      };
      if (!in.splits) {
        for (int64_t i = begin; i < end; ++i) CopyRow(out + i * width, vector(i), width);
        return;
      }
      for (int64_t bag = begin; bag < end; ++bag) {
        std::fill_n(out + bag * width, int(width), 0.0f);
        for (int64_t i = in.splits[bag]; i < in.splits[bag + 1]; ++i) {
          AddRow(out + bag * width, vector(i), in.weights ? in.weights[i] : 1, width);
        }
      }
    });
  });
}

DENSEDEMO_OP(Expand)
    .Input("positions: features * int32")
    .Input("splits: features * int64")
    .Input("weights: features * float")
    .Input("vectors: float")
    .Output("outputs: features * float")
    .Attr("features: int >= 1")
    .Attr("widths: list(int)");

class ExpandOp : public OpKernel {
 public:
  explicit ExpandOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("widths", &widths_));
  }

  void Compute(OpKernelContext* ctx) override {
    const int features = widths_.size();
    const float* vectors = ctx->input(3 * features).flat<float>().data();
    std::vector<Bags> bags;
    std::vector<Tensor*> outputs(features);
    std::vector<int64_t> work;
    for (int f = 0; f < features; ++f) {
      bags.emplace_back(ctx, features, f);
      OP_REQUIRES(ctx, bags[f].valid, Mismatch());
      OP_REQUIRES_OK(ctx, ctx->allocate_output(f, {bags[f].rows, widths_[f]}, &outputs[f]));
      work.push_back(std::max(bags[f].keys, bags[f].rows) * widths_[f]);
    }
    Threads(ctx).Tasks(work, [&](int f, const Threads& threads) {
      Fill(threads, bags[f], widths_[f], outputs[f]->flat<float>().data(),
           [vectors](int32_t position, auto) { return vectors + position; });
    });
  }

 private:
  std::vector<int> widths_;
};

// The gradient of Expand with respect to `vectors`.
DENSEDEMO_OP(Collapse)
    .Input("positions: features * int32")
    .Input("splits: features * int64")
    .Input("weights: features * float")
    .Input("gradients: features * float")
    .Input("counts: int64")
    .Output("sums: float")
    .Attr("features: int >= 1")
    .Attr("tables: list(int)")
    .Attr("widths: list(int)");

class CollapseOp : public OpKernel {
 public:
  explicit CollapseOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("tables", &tables_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("widths", &widths_));
  }

  void Compute(OpKernelContext* ctx) override {
    const int features = tables_.size();
    std::vector<std::vector<Addends>> addends(widths_.size());
    std::vector<std::vector<int32_t>> bag_of_key(features);
    std::vector<int64_t> work(widths_.size());
    for (int f = 0; f < features; ++f) {
      const Bags in(ctx, features, f);
      const auto gradient = ctx->input(3 * features + f).flat<float>();
      const int t = tables_[f];
      OP_REQUIRES(ctx, in.valid && gradient.size() == in.rows * widths_[t], Mismatch());
      for (int64_t bag = 0; in.splits && bag < in.rows; ++bag) {
        bag_of_key[f].resize(in.splits[bag + 1], bag);
      }
      const int32_t* sources = in.splits ? bag_of_key[f].data() : nullptr;
      addends[t].push_back({in.keys, in.positions, gradient.data(), sources, in.weights});
      work[t] += in.keys * widths_[t];
    }
    Tensor* out;
    const int64_t floats = Segments(ctx->input(4 * features), widths_).floats;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {floats}, &out));
    float* sums = out->flat<float>().data();
    const Threads all(ctx);
    Zero(all, sums, floats);
    all.Tasks(work, [&](int t, const Threads& threads) { SumRows(threads, addends[t], widths_[t], sums, floats); });
  }

 private:
  std::vector<int> tables_, widths_;
};

}  // namespace densedemo
