// Sums each row's gradients over workers and lookups, and steps the row once.
#pragma once

#include <cmath>
#include <memory>

#include "owner_ops.h"

namespace densedemo {

// See densedemo/embedding/rules.py. For Adam, `rate` includes the bias correction.
struct Step {
  float rate, scale, one_minus_beta1, one_minus_beta2, epsilon;
};

struct Sgd {
  static std::vector<int> StateWidths(int) { return {}; }
  template <typename Width>
  static void Apply(const Step k, const float* __restrict g, Width width, float* __restrict w, float*, float*) {
    for (int j = 0; j < width; ++j) w[j] -= k.rate * (k.scale * g[j]);
  }
};

struct Adagrad {
  static std::vector<int> StateWidths(int width) { return {width}; }
  template <typename Width>
  static void Apply(const Step k, const float* __restrict g, Width width, float* __restrict w,
                    float* __restrict sum, float*) {
    for (int j = 0; j < width; ++j) {
      const float gradient = k.scale * g[j];
      sum[j] += gradient * gradient;
      w[j] -= k.rate * gradient / std::sqrt(sum[j] + k.epsilon);
    }
  }
};

struct RowwiseAdagrad {
  static std::vector<int> StateWidths(int) { return {1}; }
  template <typename Width>
  static void Apply(const Step k, const float* __restrict g, Width width, float* __restrict w,
                    float* __restrict sum, float*) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int j = 0; j < int(width); ++j) squares += (k.scale * g[j]) * (k.scale * g[j]);
    *sum += squares / width;
    AddRow(w, g, -k.rate * k.scale / std::sqrt(*sum + k.epsilon), width);
  }
};

struct Adam {
  static std::vector<int> StateWidths(int width) { return {width, width}; }
  template <typename Width>
  static void Apply(const Step k, const float* __restrict g, Width width, float* __restrict w,
                    float* __restrict m, float* __restrict v) {
    for (int j = 0; j < width; ++j) {
      const float gradient = k.scale * g[j];
      m[j] += (gradient - m[j]) * k.one_minus_beta1;
      v[j] += (gradient * gradient - v[j]) * k.one_minus_beta2;
      w[j] -= k.rate * m[j] / (std::sqrt(v[j]) + k.epsilon);
    }
  }
};

// Distinct rows (-1: none) and a gradient for each.
struct RowGradients {
  const int64_t* rows;
  const float* gradients;
  int64_t count;
};

template <typename Rule>
class TableUpdate {
 public:
  TableUpdate(Shard& shard, const Step& step, const Threads& threads, bool every_row)
      : shard_(shard), step_(step), threads_(threads), width_(shard.spec.width), every_row_(every_row) {}

  bool StateFits() const {
    std::vector<int> widths;
    for (const Matrix& matrix : shard_.state) widths.push_back(matrix.width);
    return widths == Rule::StateWidths(width_);
  }

  absl::Status Run(const std::vector<RowGradients>& parts) {
    RowGradients merged{nullptr, nullptr, 0};
    if (parts.size() == 1) merged = parts[0];
    if (parts.size() > 1) TF_RETURN_IF_ERROR(Merge(parts, &merged));
    StepTouched(merged);
    if (every_row_) StepUntouched(merged);
    return absl::OkStatus();
  }

  // The gradient of rows[i] is the sum of sources[starts[i]] to sources[starts[i + 1] - 1].
  absl::Status RunGrouped(const int64_t* rows, int64_t count, const int32_t* starts,
                          const float* const* sources) {
    const int64_t total = starts[count];
    // Rows differ in their number of gradients, so threads take small runs as they get free.
    constexpr int64_t kRun = 512;
    std::atomic<int64_t> next{0};
    threads_.Each(threads_.For((total + 2 * count) * width_), [&](int) {
      std::vector<float> sum(width_);
      WithRule([&](auto apply, auto prefetch, auto width) {
        const auto source = [&](int64_t k) {
          if (k + kAhead / 2 < total) PrefetchRow(sources[k + kAhead / 2], width);
          return sources[k];
        };
        for (int64_t begin; (begin = next.fetch_add(kRun)) < count;) {
          for (int64_t i = begin; i < std::min(begin + kRun, count); ++i) {
            if (i + kAhead / 2 < count && rows[i + kAhead / 2] >= 0) prefetch(rows[i + kAhead / 2]);
            const float* gradient = source(starts[i]);
            if (starts[i + 1] > starts[i] + 1) {
              CopyRow(sum.data(), gradient, width);
              for (int64_t k = starts[i] + 1; k < starts[i + 1]; ++k) AddRow(sum.data(), source(k), 1, width);
              gradient = sum.data();
            }
            if (rows[i] >= 0) apply(rows[i], gradient);
          }
        }
      });
    });
    if (every_row_) StepUntouched({rows, nullptr, count});
    return absl::OkStatus();
  }

 private:
  absl::Status Merge(const std::vector<RowGradients>& parts, RowGradients* merged) {
    int64_t total = 0, largest = 0;
    for (const RowGradients& part : parts) {
      total += part.count;
      largest = std::max(largest, part.count);
    }
    index_ = KeyIndex(largest);
    std::vector<int32_t> offsets(total);
    std::vector<Addends> addends;
    int32_t* next = offsets.data();
    for (const RowGradients& part : parts) {
      index_.InsertAll(part.rows, part.count, next);
      addends.push_back({part.count, next, part.gradients});
      next += part.count;
    }
    const int64_t floats = index_.size() * width_;
    TF_RETURN_IF_ERROR(CheckFitsInt32(floats));
    for (int32_t& offset : offsets) offset *= width_;
    sums_.reset(new float[floats]);
    Zero(threads_, sums_.get(), floats);
    SumRows(threads_, addends, width_, sums_.get(), floats);
    *merged = {index_.keys().data(), sums_.get(), index_.size()};
    return absl::OkStatus();
  }

  // Calls body(apply, prefetch, width). The first two take a row.
  template <typename Body>
  void WithRule(Body body) const {
    const size_t states = shard_.state.size();
    const Matrix* first = states > 0 ? &shard_.state[0] : nullptr;
    const Matrix* second = states > 1 ? &shard_.state[1] : nullptr;
    WithWidth(width_, [&](auto width) {
      body(
          [&](int64_t row, const float* gradient) {
            Rule::Apply(step_, gradient, width, shard_.values.Row(row), first ? first->Row(row) : nullptr,
                        second ? second->Row(row) : nullptr);
          },
          [&](int64_t row) {
            PrefetchRow(shard_.values.Row(row), width);
            if (first) PrefetchRow(first->Row(row), first->width);
            if (second) PrefetchRow(second->Row(row), width);
          },
          width);
    });
  }

  void StepTouched(const RowGradients& in) const {
    threads_.Ranges(in.count, 2 * width_ + 8, [&](int64_t begin, int64_t end) {
      WithRule([&](auto apply, auto prefetch, auto) {
        for (int64_t i = begin; i < end; ++i) {
          if (i + kAhead / 2 < end && in.rows[i + kAhead / 2] >= 0) prefetch(in.rows[i + kAhead / 2]);
          if (in.rows[i] >= 0) apply(in.rows[i], in.gradients + i * width_);
        }
      });
    });
  }

  void StepUntouched(const RowGradients& in) const {
    std::vector<bool> touched(shard_.rows());
    for (int64_t i = 0; i < in.count; ++i) {
      if (in.rows[i] >= 0) touched[in.rows[i]] = true;
    }
    const std::vector<float> zeros(width_);
    threads_.Ranges(shard_.rows(), 2 * width_, [&](int64_t begin, int64_t end) {
      WithRule([&](auto apply, auto, auto) {
        for (int64_t row = begin; row < end; ++row) {
          if (!touched[row]) apply(row, zeros.data());
        }
      });
    });
  }

  Shard& shard_;
  const Step step_;
  const Threads threads_;
  const int width_;
  const bool every_row_;
  KeyIndex index_;
  std::unique_ptr<float[]> sums_;
};

// Calls body(table, its TableUpdate) for each table. `step` holds the fields of Step, in order.
template <typename Body>
inline void UpdateTables(OpKernelContext* ctx, const std::vector<ShardPtr>& shards, std::vector<int64_t> work,
                         const std::string& rule, const Tensor& step, Body body) {
  const bool every_row = rule == "adam";
  for (size_t t = 0; every_row && t < work.size(); ++t) work[t] += 2 * shards[t]->rows() * shards[t]->spec.width;
  const auto k = step.flat<float>();
  std::vector<absl::Status> results(shards.size());
  Threads(ctx).Tasks(work, [&](int t, const Threads& threads) {
    const auto run = [&](auto kind) {
      mutex_lock lock(shards[t]->mutex);
      TableUpdate<decltype(kind)> update(*shards[t], {k(0), k(1), k(2), k(3), k(4)}, threads, every_row);
      return update.StateFits() ? body(t, update)
                                : absl::FailedPreconditionError("another optimizer has taken over this table");
    };
    results[t] = rule == "sgd"               ? run(Sgd())
                 : rule == "adagrad"         ? run(Adagrad())
                 : rule == "rowwise_adagrad" ? run(RowwiseAdagrad())
                                             : run(Adam());
  });
  for (const absl::Status& result : results) OP_REQUIRES_OK(ctx, result);
}

// `members` lists, lookup after lookup, which of `shards` each column of its `counts` is for.
DENSEDEMO_OP(Update)
    .Input("shards: tables * resource")
    .Input("rows: lookups * int64")
    .Input("counts: lookups * int64")
    .Input("gradients: lookups * float")
    .Input("step: float")
    .Attr("tables: int >= 1")
    .Attr("lookups: int >= 1")
    .Attr("members: list(int)")
    .Attr("rule: {'sgd', 'adagrad', 'rowwise_adagrad', 'adam', 'lazy_adam'}");

class UpdateOp : public OpKernel {
 public:
  explicit UpdateOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("tables", &tables_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("lookups", &lookups_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("members", &members_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("rule", &rule_));
  }

  void Compute(OpKernelContext* ctx) override {
    std::vector<ShardPtr> shards;
    OP_REQUIRES_OK(ctx, GetShards(ctx, tables_, &shards));
    std::vector<std::vector<RowGradients>> parts(tables_);
    std::vector<int64_t> work(tables_);
    const int* member = members_.data();
    for (int lookup = 0; lookup < lookups_; ++lookup) {
      const auto rows = ctx->input(tables_ + lookup).flat<int64_t>();
      const Tensor& counts = ctx->input(tables_ + lookups_ + lookup);
      const auto gradients = ctx->input(tables_ + 2 * lookups_ + lookup).flat<float>();
      std::vector<int> widths;
      for (int i = 0; i < counts.dim_size(1); ++i) widths.push_back(shards[member[i]]->spec.width);
      const Segments segments(counts, widths);
      OP_REQUIRES(ctx, segments.keys == rows.size() && segments.floats == gradients.size(), Mismatch());
      for (size_t i = 0; i < widths.size(); ++i, ++member) {
        work[*member] += 2 * segments.work[i];
        for (const Segment& s : segments.of_table[i]) {
          if (s.count) parts[*member].push_back({rows.data() + s.first_key, gradients.data() + s.first_float, s.count});
        }
      }
    }
    UpdateTables(ctx, shards, work, rule_, ctx->input(tables_ + 3 * lookups_),
                 [&](int t, auto& update) { return update.Run(parts[t]); });
  }

 private:
  int tables_, lookups_;
  std::vector<int> members_;
  std::string rule_;
};

}  // namespace densedemo
