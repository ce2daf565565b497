// One worker's rows of one table, and their optimizer state.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <limits>
#include <string>

#include "key_index.h"
#include "parallel.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/resource_mgr.h"

// native.py states the shapes of the outputs.
#define DENSEDEMO_OP(name) \
  REGISTER_OP("DenseDemo" #name).SetShapeFn(tensorflow::shape_inference::UnknownShape)

namespace densedemo {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// A matrix that grows without being copied, and takes memory only for the rows in use.
class Matrix {
 public:
  Matrix(int width, float fill) : width(width), fill(fill) {}
  Matrix(const Matrix&) = delete;
  ~Matrix() {
    if (data_) munmap(data_, bytes_);
  }

  float* Row(int64_t row) const { return data_ + row * width; }

  bool Reserve(int64_t rows) {
    const size_t needed = size_t(rows) * width * sizeof(float);
    if (needed <= bytes_) return true;
    const size_t bytes = std::max({needed, bytes_ + bytes_ / 2, size_t{1} << 16});
    void* data = data_ ? mremap(data_, bytes_, bytes, MREMAP_MAYMOVE)
                       : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return false;
    if (bytes >= kHugeFrom) madvise(data, bytes, MADV_HUGEPAGE);  // rows are read at random
    data_ = static_cast<float*>(data);
    bytes_ = bytes;
    return true;
  }

  const int width;
  const float fill;  // what a new row of optimizer state holds

 private:
  static constexpr size_t kHugeFrom = 8 << 20;
  float* data_ = nullptr;
  size_t bytes_ = 0;
};

struct ShardSpec {
  int width, workers;
  int64_t first_key;   // of a fixed shard, whose keys are `workers` apart
  int64_t fixed_rows;  // -1 if it grows
  int64_t max_rows;    // if it grows
  int64_t stream;
  float unit;  // the step between possible first values
};

// Ops that share a shard are ordered by the graph; `mutex` guards against callers on other threads.
class Shard : public tensorflow::ResourceBase {
 public:
  explicit Shard(const ShardSpec& spec) : spec(spec), values(spec.width, 0) {}
  std::string DebugString() const override { return "densedemo shard"; }

  bool grows() const { return spec.fixed_rows < 0; }
  int64_t rows() const { return grows() ? index_.size() : spec.fixed_rows; }
  int64_t KeyOf(int64_t row) const {
    return grows() ? index_.keys()[row] : spec.first_key + row * spec.workers;
  }

  // The rows of keys that this worker owns; -1 where there is none.
  void Find(const int64_t* keys, int64_t count, int64_t* rows) const {
    for (int64_t i = 0; i < count; ++i) {
      if (!grows()) {
        const uint64_t row = (uint64_t(keys[i]) - uint64_t(spec.first_key)) / spec.workers;
        rows[i] = row < uint64_t(spec.fixed_rows) ? int64_t(row) : -1;
        continue;
      }
      if (i + kAhead < count) index_.Prefetch(keys[i + kAhead]);
      rows[i] = index_.Find(keys[i]);
    }
  }

  // Gives a row to each key whose row is -1. False if the shard is full or memory has run out.
  bool Claim(const int64_t* keys, int64_t count, int64_t* rows) {
    if (!grows()) return true;
    const int64_t limit = std::min<int64_t>(spec.max_rows, std::numeric_limits<int32_t>::max());
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count && rows[i + kAhead] < 0) index_.Prefetch(keys[i + kAhead]);
      if (rows[i] >= 0 || (rows[i] = index_.Find(keys[i])) >= 0) continue;
      if (index_.size() >= limit || !Reserve(index_.size() + 1)) return false;
      rows[i] = index_.Insert(keys[i]);
      FirstValue(keys[i], values.Row(rows[i]));
      for (Matrix& matrix : state) std::fill_n(matrix.Row(rows[i]), matrix.width, matrix.fill);
    }
    return true;
  }

  // The same as densedemo.hashing.first_values.
  void FirstValue(int64_t key, float* row) const {
    const uint64_t seed = Mix(uint64_t(key) * kGolden + uint64_t(spec.stream));
    for (int j = 0; j < spec.width; ++j) {
      row[j] = float(int32_t(int64_t(Mix(seed + uint64_t(j + 1) * kGolden)) >> 40)) * spec.unit;
    }
  }

  // 0 is the values, and the optimizer state follows. Null if there is no such matrix.
  const Matrix* MatrixAt(uint64_t number) const {
    return number == 0 ? &values : number <= state.size() ? &state[number - 1] : nullptr;
  }

  // A growing shard forgets its keys, and a fixed one returns to its first values.
  void Clear(const Threads& threads) {
    index_ = KeyIndex();
    threads.Ranges(rows(), spec.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) FirstValue(KeyOf(row), values.Row(row));
      for (Matrix& matrix : state) std::fill(matrix.Row(begin), matrix.Row(end), matrix.fill);
    });
  }

  bool Reserve(int64_t rows) {
    bool ok = values.Reserve(rows);
    for (Matrix& matrix : state) ok = ok && matrix.Reserve(rows);
    return ok;
  }

  const ShardSpec spec;
  Matrix values;
  std::deque<Matrix> state;
  tensorflow::mutex mutex;

 private:
  KeyIndex index_;
};

using ShardPtr = tensorflow::core::RefCountPtr<Shard>;

// The op's first `count` inputs.
inline absl::Status GetShards(OpKernelContext* ctx, int count, std::vector<ShardPtr>* shards) {
  shards->resize(count);
  for (int i = 0; i < count; ++i) {
    const auto& handle = ctx->input(i).flat<tensorflow::ResourceHandle>()(0);
    TF_RETURN_IF_ERROR(tensorflow::LookupResource(ctx, handle, &(*shards)[i]));
  }
  return absl::OkStatus();
}

// One worker's keys for one table. Exchanged buffers hold these by worker, then by table.
struct Segment {
  int64_t first_key, first_float, count;
};

struct Segments {
  // `counts` is [workers, tables].
  Segments(const int64_t* counts, int workers, const std::vector<int>& widths)
      : of_table(widths.size()), work(widths.size()) {
    for (int worker = 0; worker < workers; ++worker) {
      for (size_t table = 0; table < widths.size(); ++table) {
        const int64_t count = *counts++;
        of_table[table].push_back({keys, floats, count});
        work[table] += count * (widths[table] + 8);
        keys += count;
        floats += count * widths[table];
      }
    }
  }
  Segments(const Tensor& counts, const std::vector<int>& widths)
      : Segments(counts.flat<int64_t>().data(), counts.NumElements() / widths.size(), widths) {}

  std::vector<std::vector<Segment>> of_table;
  std::vector<int64_t> work;
  int64_t keys = 0, floats = 0;
};

// Offsets into exchanged vectors are int32, which halves the traffic of the widest arrays.
inline absl::Status CheckFitsInt32(int64_t count) {
  if (count <= std::numeric_limits<int32_t>::max()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "one worker's part of a lookup has more than 2^31 keys or floats: lower the batch size");
}

inline absl::Status Mismatch() {
  return absl::InvalidArgumentError("the inputs of a densedemo op do not fit each other");
}

}  // namespace densedemo
