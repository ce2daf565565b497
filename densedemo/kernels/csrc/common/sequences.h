// What the layers of next-item models share on both cores: random numbers, and the buckets of elapsed time.
#pragma once

#include "hashing.h"

namespace densedemo {

// Returns 32 random bits for a column of a row with this seed, as layers/draws.py does. `Words` is a uint32_t, or a
// register of them.
template <typename Words>
DD_INLINE Words ColumnBits(int64_t seed, Words columns) {
  Words bits = columns * 0x9E3779B9u + uint32_t(seed);
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  return (bits ^ (bits >> 13)) * 0xC2B2AE35u;
}

// Decides which numbers of a row dropout keeps.
struct DropoutMask {
  explicit DropoutMask(float rate) : threshold(uint32_t(rate * (1 << 24))), scale(1 / (1 - rate)) {}

  template <typename Words>
  DD_INLINE auto Keeps(int64_t seed, Words columns) const {
    return (ColumnBits(seed, columns) >> 8) >= threshold;
  }

  uint32_t threshold;
  float scale;  // of the numbers that are kept
};

constexpr int kTimeBuckets = 128;

// Returns the bucket of the time between two events. Each power of two has two buckets.
DD_INLINE int TimeBucket(int64_t one, int64_t other) {
  const uint64_t elapsed = one < other ? uint64_t(other) - uint64_t(one) : uint64_t(one) - uint64_t(other);
  if (elapsed < 2) return int(elapsed);
#ifdef __CUDA_ARCH__
  const int highest = 63 - __clzll(elapsed);
#else
  const int highest = 63 - __builtin_clzll(elapsed);
#endif
  return 2 * highest + int(elapsed >> (highest - 1) & 1);
}

}  // namespace densedemo
