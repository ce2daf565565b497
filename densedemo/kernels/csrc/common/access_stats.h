// When and how often each key was looked up. A shard keeps this if its table has lifetimes, or is saved in deltas.
#pragma once

#include <memory>

#include "hashing.h"

namespace densedemo {

using Counter = unsigned long long;  // what atomicAdd takes

struct AccessStats {
  static constexpr uint32_t kPending = 1u << 31;  // set in `count` from a row's insertion until its update

  uint32_t seen;   // 1 + the last step that looked the key up; 0 if none has, or the key was evicted
  uint32_t count;  // of such steps. With `seen` at 0, anything but 0 says that the row's values are stale.
};

DD_INLINE bool HasLifetimes(const TableSpec& table) { return table.admit_after > 0; }

// Whether a key that was last `seen` then is alive at `step`. If not it is absent, though it may still be stored.
DD_INLINE bool IsAlive(const TableSpec& table, uint32_t seen, int64_t step) {
  return seen && (!table.expire_after || step + 1 - seen <= table.expire_after);
}

// The order in which keys are evicted, lowest first: 32 bits of score and then a hash of the key, in two halves of 48
// bits.
struct Rank {
  static constexpr int kHalfBits = 48, kPlaces = 2 * kHalfBits / kDigitBits;

  // This hash differs from the key index's. Otherwise the keys that survive would crowd into one end of the index.
  DD_INLINE static Rank Of(uint32_t score, int64_t key) {
    const uint64_t hash = Mix(uint64_t(key) * kGolden + 1);
    return {uint64_t(score) << 16 | hash >> kHalfBits, hash << 16 >> 16};
  }

  DD_INLINE bool operator<(const Rank& other) const { return high != other.high ? high < other.high : low < other.low; }

  DD_INLINE int DigitAt(int place) const {
    const int shift = kHalfBits - kDigitBits * (place % (kPlaces / 2) + 1);
    return int((place < kPlaces / 2 ? high : low) >> shift) & (kDigits - 1);
  }

  DD_INLINE bool AgreesBefore(int place, const Rank& other) const {
    const int bits = place * kDigitBits;
    if (bits <= kHalfBits) return (high ^ other.high) >> (kHalfBits - bits) == 0;
    return high == other.high && (low ^ other.low) >> (2 * kHalfBits - bits) == 0;
  }

  uint64_t high, low;
};

// What one thread adds to a job's counters.
struct CounterSums {
  uint32_t at[kCounters];
};

struct Snapshot;
struct CachedRows;

// The part of a shard that lifetime.h, snapshot.h and cache/ look after.
struct ShardExtras {
  std::shared_ptr<Shard> waiting;  // the keys that wait for admission; only their stats are used
  std::shared_ptr<Snapshot> snapshot;
  std::shared_ptr<CachedRows> cache;
};

}  // namespace densedemo
