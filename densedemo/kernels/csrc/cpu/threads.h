// Spreads work over threads. No result depends on how many there are.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "../common/core.h"

namespace densedemo {

constexpr int64_t kGrain = 1 << 17;  // floats moved: less is not worth waking a thread for

// The caller's threads, or just the calling one.
class Threads {
 public:
  Threads() = default;
  explicit Threads(const Call& call) : pool_(call.pool), count_(std::max<int64_t>(call.pool.threads, 1)) {}

  // How many threads this much work can keep busy.
  int For(int64_t work) const { return int(std::clamp<int64_t>(work / kGrain, 1, count_)); }

  // Runs the parts side by side, and passes on what any of them throws.
  void Each(int parts, const std::function<void(int)>& task) const {
    if (parts == 1) return task(0);
    std::vector<std::exception_ptr> thrown(parts);
    auto guarded = [&](int part) {
      try {
        task(part);
      } catch (...) {
        thrown[part] = std::current_exception();
      }
    };
    const auto call = [](void* argument, int part) { (*static_cast<decltype(guarded)*>(argument))(part); };
    (pool_.run ? pool_.run : RunOnNewThreads)(pool_.context, parts, call, &guarded);
    for (const std::exception_ptr& error : thrown) {
      if (error) std::rethrow_exception(error);
    }
  }

  void Ranges(int64_t items, int64_t cost, const std::function<void(int64_t, int64_t)>& task) const {
    const int parts = For(items * cost);
    Each(parts, [&](int part) { task(items * part / parts, items * (part + 1) / parts); });
  }

  // Calls task(begin, end) for runs of neighbouring items. Threads take them as they get free, heaviest first.
  void Runs(const std::vector<int64_t>& work, const std::function<void(int, int)>& task) const {
    struct Run {
      int begin, end;
      int64_t work;
    };
    const int64_t total = std::accumulate(work.begin(), work.end(), int64_t{0});
    const int64_t enough = std::min(total / (kRunsPerThread * For(total)), kLongestRun);
    std::vector<Run> runs;
    for (int i = 0; i < int(work.size()); ++i) {
      if (runs.empty() || runs.back().work + work[i] > enough) runs.push_back({i, i, 0});
      runs.back().end = i + 1;
      runs.back().work += work[i];
    }
    std::stable_sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.work > b.work; });
    std::atomic<size_t> next{0};
    Each(std::min<int>(For(total), std::max<int>(runs.size(), 1)), [&](int) {
      for (size_t i; (i = next++) < runs.size();) task(runs[i].begin, runs[i].end);
    });
  }

  // Runs task(i, threads) for each i. A large task gets all threads; small ones share them.
  void Tasks(const std::vector<int64_t>& work, const std::function<void(int, const Threads&)>& task) const {
    const int64_t total = std::accumulate(work.begin(), work.end(), int64_t{0});
    std::vector<int> small;
    int64_t small_work = 0;
    for (int i = 0; i < int(work.size()); ++i) {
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
  static constexpr int64_t kRunsPerThread = 4, kLongestRun = 1 << 21;

  static void RunOnNewThreads(void*, int parts, void (*task)(void*, int), void* argument) {
    std::vector<std::thread> threads;
    for (int part = 0; part < parts; ++part) threads.emplace_back(task, argument, part);
    for (std::thread& thread : threads) thread.join();
  }

  ThreadPool pool_{};
  int64_t count_ = 1;
};

}  // namespace densedemo
