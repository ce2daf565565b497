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

  // A limit of 0 keeps just the latest batch, whatever its size. The conformance suite runs behind such a cache.
  void RequireRoom() const {
    if (front.needed <= front.limit || !front.limit) return;
    const auto megabytes = [](int64_t bytes) {
      const int64_t hundredths = (100 * bytes + (1 << 20) - 1) >> 20;
      return std::to_string(hundredths / 100) + "." + std::to_string(100 + hundredths % 100).substr(1) + " MB";
    };
    throw Error(Status::kCacheFailed, "the rows of one batch need a cache of at least " + megabytes(front.needed) +
                                          ", and it has " + megabytes(front.limit) +
                                          ". Later lookups and batches may need more; `densedemo plan` gives the size "
                                          "for all. Raise --table_cache_mb (cache_mb), or use smaller batches.");
  }

  // Even a lookup changes a cache, so every call holds this. Tables that are freed take it too.
  std::recursive_mutex mutex;
  Budget front, host;
  std::optional<Disk> disk;
  std::exception_ptr failure;  // what stopped rows halfway between two tiers, so that none can be trusted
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
