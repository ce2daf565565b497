// What the tables of one cache share.
#pragma once

#include <map>
#include <optional>

#include "row_log.h"
#include "slots.h"

namespace densedemo {

class Pool {
 public:
  // Returns the pool with the number in `spec`, which lasts as long as any table uses it.
  static std::shared_ptr<Pool> For(const CacheSpec& spec) {
    static std::mutex mutex;
    static auto* const pools = new std::map<int64_t, std::weak_ptr<Pool>>;
    const std::lock_guard<std::mutex> lock(mutex);
    std::shared_ptr<Pool> pool = (*pools)[spec.number].lock();
    if (!pool) (*pools)[spec.number] = pool = std::make_shared<Pool>(spec);
    return pool;
  }

  explicit Pool(const CacheSpec& spec) : front{spec.bytes}, host{spec.host_bytes} {
    if (*spec.folder) disk.emplace(spec.folder);
  }

  // A step whose rows do not fit is still taken, on borrowed memory, since other workers are taking it too. With a
  // limit of 0, behind which the conformance suite runs, every step borrows.
  void NoteStep() {
    if (front.limit && front.trained > front.limit) unmet_need_ = std::max(unmet_need_, front.trained);
  }

  // Reports such a step, once.
  void RequireRoom() {
    if (!unmet_need_) return;
    const auto megabytes = [](double hundredths) {
      return std::to_string(int64_t(hundredths) / 100) + "." +
             std::to_string(100 + int64_t(hundredths) % 100).substr(1);
    };
    const double scale = 100.0 / (1 << 20), need = double(std::exchange(unmet_need_, 0));
    throw Error(Status::kCacheFailed, "the rows of the last step needed a cache of " +
                                          megabytes(std::ceil(scale * need)) + " MB, and it has " +
                                          megabytes(std::floor(scale * double(front.limit))) +
                                          ". Raise --table_cache_mb (cache_mb) beyond that, or use smaller batches.");
  }

  // Even a lookup changes a cache, so every call holds this. Tables that are freed take it too.
  std::recursive_mutex mutex;
  Budget front, host;
  std::optional<Disk> disk;
  std::exception_ptr failure;  // what stopped rows halfway between two tiers, so that none can be trusted

 private:
  int64_t unmet_need_ = 0;
};

// Holds some pools for one call.
class PoolLocks {
 public:
  explicit PoolLocks(std::vector<Pool*> pools) : pools_(std::move(pools)) {
    std::sort(pools_.begin(), pools_.end());
    for (Pool* pool : pools_) {
      locks_.emplace_back(pool->mutex);
      if (pool->failure) std::rethrow_exception(pool->failure);
    }
  }

  // Runs work that moves rows. If it fails, so does every later call on these pools.
  template <typename Work>
  void Moving(Work work) const {
    try {
      work();
    } catch (...) {
      for (Pool* pool : pools_) pool->failure = std::current_exception();
      throw;
    }
  }

 private:
  std::vector<Pool*> pools_;
  std::vector<std::unique_lock<std::recursive_mutex>> locks_;
};

}  // namespace densedemo
