// What the code in common/ needs from the CPU core. The names are those of the CUDA core, so that one source serves
// both.
#pragma once

#include "shard.h"

#define DD_DEVICE inline

namespace densedemo {

constexpr bool kOnCpu = true;

class Executor : public Threads {
 public:
  explicit Executor(const Threads& threads) : Threads(threads) {}
  explicit Executor(const Call& call) : Threads(call) {}

  // Returns an executor for a part of the call, which frees its scratch early.
  Executor WithOwnScratch() const { return Executor(static_cast<const Threads&>(*this)); }
  void Synchronize() const {}

  // Runs task(i) on the host for each of these amounts of work.
  void OnHost(const std::vector<int64_t>& work, const std::function<void(int)>& task) const {
    Tasks(work, [&](int i, const Threads&) { task(i); });
  }

  // Returns memory that lasts until the end of the call.
  template <typename T>
  T* Scratch(int64_t count) {
    return reinterpret_cast<T*>(scratch_.emplace_back(new char[count * sizeof(T)]).get());
  }

  template <typename T>
  T* FillBytes(T* items, int byte, int64_t count) const {
    return static_cast<T*>(std::memset(items, byte, count * sizeof(T)));
  }

  template <typename T>
  const T* Upload(const std::vector<T>& items) const {
    return items.data();
  }

  template <typename T>
  std::vector<T> Download(const T* items, int64_t count) const {
    return {items, items + count};
  }

  template <typename T, typename Fill>
  void IntoHost(T* host, int64_t, Fill fill) const {
    fill(host);
  }

 private:
  std::vector<std::unique_ptr<char[]>> scratch_;
};

inline uint32_t LoadRelaxed(const uint32_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline void StoreRelaxed(uint32_t* word, uint32_t value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
inline uint32_t Exchange(uint32_t* word, uint32_t value) { return __atomic_exchange_n(word, value, __ATOMIC_RELAXED); }
inline void Add(Counter* counter, Counter amount) { __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }

struct ShardView {
  int64_t RowCount() const { return shard->rows(); }
  int64_t Find(int64_t key) const { return shard->Find(key); }
  int64_t KeyOf(int64_t row) const { return shard->KeyOf(row); }
  AccessStats* StatsAt(int64_t row) const { return stats + row; }
  float* Words(int matrix, int64_t row) const { return shard->store.MatrixAt(matrix).Row(row); }
  int64_t* KeyWord(int64_t row) const { return const_cast<int64_t*>(&shard->index.keys()[row]); }
  void ResetRow(int64_t row) const { shard->ResetRow(row); }
  void ReadRow(int64_t matrix, int64_t row, float* to) const { shard->ReadRow(int(matrix), row, to); }
  __attribute__((always_inline)) void Prefetch(int64_t row) const {
    __builtin_prefetch(stats + std::max<int64_t>(row, 0));
  }
  __attribute__((always_inline)) void PrefetchWords(int64_t row) const {
    PrefetchRow(Words(0, row), shard->store.values.width);
  }
  __attribute__((always_inline)) void PrefetchKey(int64_t key) const { shard->index.Prefetch(key); }

  const Shard* shard;
  TableSpec spec;
  AccessStats* stats;
  Counter* counters;
  UpdateSums* update_sums;
};

inline ShardView ViewOf(const Shard& shard) {
  AccessStats* const stats = shard.has_stats() ? reinterpret_cast<AccessStats*>(shard.store.stats->Row(0)) : nullptr;
  return {&shard, shard.spec, stats, shard.counters, &shard.update_sums};
}

template <typename Job>
void ForEach(const Executor& all, const std::vector<Job>& jobs) {
  constexpr int64_t kCost = 8;
  if (jobs.empty()) return;
  std::vector<int64_t> work;
  for (const Job& job : jobs) work.push_back(kCost * job.count);
  all.Tasks(work, [&](int number, const Threads& threads) {
    threads.Ranges(jobs[number].count, kCost, [&](int64_t begin, int64_t end) {
      const Job job = jobs[number];  // in registers
      CounterSums sums{};
      for (int64_t i = begin; i < end; ++i) job(i, sums);
      for (int k = 0; job.counters && k < kCounters; ++k) Add(job.counters + k, sums.at[k]);
    });
  });
}

}  // namespace densedemo
