// Threads and row widths. No result here depends on how many threads there are.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <type_traits>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

namespace densedemo {

constexpr int64_t kGrain = 1 << 15;  // floats moved: less is not worth waking a thread for
constexpr int64_t kAhead = 16;       // items between a prefetch and its use

// The op's intra-op threads, or just the calling one.
class Threads {
 public:
  Threads() = default;
  explicit Threads(tensorflow::OpKernelContext* ctx)
      : pool_(ctx->device()->tensorflow_cpu_worker_threads()->workers),
        count_(ctx->device()->tensorflow_cpu_worker_threads()->num_threads) {}

  // How many threads this much work can keep busy.
  int For(int64_t work) const { return std::clamp<int64_t>(work / kGrain, 1, count_); }

  void Each(int parts, const std::function<void(int)>& task) const {
    if (parts == 1) return task(0);
    using Pool = tensorflow::thread::ThreadPool;
    const Pool::SchedulingParams one_each(Pool::SchedulingStrategy::kFixedBlockSize, {}, 1);
    pool_->ParallelFor(parts, one_each, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) task(part);
    });
  }

  void Ranges(int64_t items, int64_t cost, const std::function<void(int64_t, int64_t)>& task) const {
    const int parts = For(items * cost);
    Each(parts, [&](int part) { task(items * part / parts, items * (part + 1) / parts); });
  }

  // Runs task(i, threads) for each i. A large task gets all threads; small ones share them.
  void Tasks(const std::vector<int64_t>& work,
             const std::function<void(int, const Threads&)>& task) const {
    const int64_t total = std::accumulate(work.begin(), work.end(), int64_t{0});
    std::vector<int> small;
    int64_t small_work = 0;
    for (size_t i = 0; i < work.size(); ++i) {
      if (work[i] * count_ > total) {
        task(i, *this);
      } else {
        small.push_back(i);
        small_work += work[i];
      }
    }
    std::atomic<size_t> next{0};
    Each(For(small_work), [&](int) {
      for (size_t i; (i = next++) < small.size();) task(small[i], Threads());
    });
  }

 private:
  tensorflow::thread::ThreadPool* pool_ = nullptr;
  int count_ = 1;
};

// Calls body(width), with a compile-time width where it is a common one, so that loops unroll.
template <typename Body>
inline void WithWidth(int width, Body body) {
  switch (width) {
    case 4: return body(std::integral_constant<int, 4>());
    case 8: return body(std::integral_constant<int, 8>());
    case 16: return body(std::integral_constant<int, 16>());
    case 64: return body(std::integral_constant<int, 64>());
    default: return body(width);
  }
}

template <typename Width>
inline void CopyRow(float* __restrict to, const float* __restrict from, Width width) {
  std::memcpy(to, from, sizeof(float) * width);
}

template <typename Width>
inline void AddRow(float* __restrict to, const float* __restrict from, float weight, Width width) {
  for (int j = 0; j < width; ++j) to[j] += weight * from[j];
}

template <typename Width>
inline void PrefetchRow(const float* row, Width width) {
  for (int j = 0; j < width; j += 16) __builtin_prefetch(row + j);
}

inline void Zero(const Threads& threads, float* data, int64_t size) {
  threads.Ranges(size, 1, [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, 0); });
}

// Rows to add up: row `sources[i]` (or i) of `values`, times `weights[i]` (or 1), goes to the
// row that starts at `offsets[i]`.
struct Addends {
  int64_t count;
  const int32_t* offsets;
  const float* values;
  const int32_t* sources = nullptr;
  const float* weights = nullptr;

  const float* Source(int64_t i, int width) const { return values + (sources ? sources[i] : i) * width; }
  float Weight(int64_t i) const { return weights ? weights[i] : 1; }
};

template <typename Width>
inline void AddRange(const Addends in, int64_t begin, int64_t end, Width width, float* sums) {
  for (int64_t i = begin; i < end; ++i) {
    if (width >= 16 && i + kAhead < end) PrefetchRow(sums + in.offsets[i + kAhead], width);
    AddRow(sums + in.offsets[i], in.Source(i, width), in.Weight(i), width);
  }
}

// Adds the rows whose target hashes to `part`.
template <typename Width>
inline void AddPart(const Addends in, uint64_t part, uint64_t parts, Width width, float* sums) {
  constexpr int64_t kBlock = 2048;
  int64_t mine[kBlock];
  for (int64_t start = 0; start < in.count; start += kBlock) {
    int64_t found = 0;
    for (int64_t i = start; i < std::min(start + kBlock, in.count); ++i) {
      const uint64_t hash = uint32_t(in.offsets[i]) * 0x9E3779B97F4A7C15ull >> 32;
      mine[found] = i;
      found += (hash * parts >> 32) == part;
    }
    for (int64_t k = 0; k < found; ++k) {
      if (k + kAhead / 2 < found) {
        PrefetchRow(sums + in.offsets[mine[k + kAhead / 2]], width);
        PrefetchRow(in.Source(mine[k + kAhead / 2], width), width);
      }
      AddRow(sums + in.offsets[mine[k]], in.Source(mine[k], width), in.Weight(mine[k]), width);
    }
  }
}

// Adds the inputs into `sums`, which holds `size` floats. The order of additions depends on the
// inputs alone, so the rounding is the same in every run and on any number of threads.
inline void SumRows(const Threads& threads, const std::vector<Addends>& inputs, int row_width,
                    float* sums, int64_t size) {
  int64_t floats = 0;
  for (const Addends& in : inputs) floats += in.count * row_width;

  // Many inputs to few rows: a fixed number of runs of the input each get sums of their own.
  constexpr int kRuns = 16;
  if (floats >= std::max(size, kGrain / 4) * 4 * kRuns) {
    std::vector<float> partial(kRuns * size);
    threads.Ranges(kRuns, floats / kRuns, [&](int64_t first, int64_t last) {
      WithWidth(row_width, [&](auto width) {
        for (int64_t run = first; run < last; ++run) {
          for (const Addends& in : inputs) {
            AddRange(in, in.count * run / kRuns, in.count * (run + 1) / kRuns, width, &partial[run * size]);
          }
        }
      });
    });
    // Other tables' sums lie in between, and other threads may be writing them.
    for (int64_t i = 0; i < kRuns * size; i += size) {
      for (int64_t j = 0; j < size; ++j) {
        if (partial[i + j] != 0) sums[j] += partial[i + j];
      }
    }
    return;
  }

  // Otherwise one thread sums each row. Rows narrower than a cache line would have every thread
  // read all the input, so one thread takes them all.
  const int parts = row_width < 16 ? 1 : threads.For(floats);
  threads.Each(parts, [&](int part) {
    WithWidth(row_width, [&](auto width) {
      for (const Addends& in : inputs) {
        parts == 1 ? AddRange(in, 0, in.count, width, sums) : AddPart(in, part, parts, width, sums);
      }
    });
  });
}

}  // namespace densedemo
