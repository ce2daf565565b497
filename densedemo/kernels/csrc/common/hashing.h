// Hashes, initial values and rounding noise. Mix and InitialRow match densedemo/hashing.py bit for bit.
#pragma once

#include "core.h"

namespace densedemo {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15ull, kMix1 = 0xBF58476D1CE4E5B9ull, kMix2 = 0x94D049BB133111EBull;

DD_INLINE uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * kMix1;
  x = (x ^ (x >> 27)) * kMix2;
  return x ^ (x >> 31);
}

// The values that a key's row starts with.
class InitialRow {
 public:
  DD_INLINE InitialRow(const TableSpec& table, int64_t key)
      : seed_(Mix(uint64_t(key) * kGolden + uint64_t(table.seed))), unit_(table.unit), normal_(table.normal) {}

  DD_INLINE float operator[](int column) const {
    const uint64_t bits = Mix(seed_ + uint64_t(column + 1) * kGolden);
    const uint32_t low = uint32_t(bits), high = uint32_t(bits >> 32);
    const int32_t quarters = int32_t((low & 0xFFFF) + (low >> 16) + (high & 0xFFFF) + (high >> 16));
    return float(normal_ ? quarters - 2 * 0xFFFF : int32_t(high) >> 8) * unit_;
  }

 private:
  uint64_t seed_;
  float unit_;
  bool normal_;
};

// The random bits that round a 16-bit row in this step. They follow from the seed, table, key, step and column.
class Dither {
 public:
  DD_INLINE Dither(const TableSpec& table, int64_t key)
      : seed_(uint32_t(Mix(uint64_t(key) * kGolden + uint64_t(table.seed) + uint64_t(table.clock) * kMix1))) {}

  DD_INLINE uint32_t operator[](int column) const {
    uint32_t x = seed_ + uint32_t(column) * uint32_t(kGolden >> 32);
    x = (x ^ (x >> 16)) * uint32_t(kMix1);
    return (x ^ (x >> 15)) * uint32_t(kMix2) >> 16;
  }

 private:
  uint32_t seed_;
};

}  // namespace densedemo
