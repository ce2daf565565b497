// Passes over plain arrays, which involve no table.
#pragma once

#include <cmath>

#include "../common/wire.h"
#include "threads.h"

namespace densedemo {

template <typename Wire>
void Narrow(const Threads& threads, const float* values, int64_t count, uint16_t* bits) {
  threads.Ranges(count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) bits[i] = Wire::Narrow(values[i]);
  });
}

template <typename Wire>
void Widen(const Threads& threads, const uint16_t* bits, int64_t count, float* values) {
  threads.Ranges(count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = Wire::Widen(bits[i]);
  });
}

// Feature f has the columns from starts[f] to starts[f + 1]. A block of samples stays in the cache for all features.
inline void UnpackKeys(const Threads& threads, const int64_t* packed, int64_t samples,
                       const std::vector<int64_t>& starts, int64_t* keys) {
  constexpr int64_t kBlock = 32;
  const int64_t pitch = starts.back();
  threads.Ranges(samples, 2 * pitch, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      for (size_t f = 0; f + 1 < starts.size(); ++f) {
        const int64_t size = starts[f + 1] - starts[f];
        const int64_t* __restrict from = packed + first * pitch + starts[f];
        int64_t* __restrict to = keys + samples * starts[f] + first * size;
        if (size == 1) {
          for (int64_t s = 0; s < count; ++s) to[s] = from[s * pitch];
        } else {
          for (int64_t s = 0; s < count; ++s) std::copy_n(from + s * pitch, size, to + s * size);
        }
      }
    }
  });
}

inline bool AnyTooLarge(const float* values, int64_t count) {
  uint32_t most = 0;
  for (int64_t i = 0; i < count; ++i) most = std::max(most, BitsOf(values[i]) & kMagnitudeBits);
  return most >= kTooLargeBits;
}

inline void AllFinite(const Threads& all, const std::vector<Floats>& arrays, float* verdict) {
  std::vector<int64_t> work;
  for (const Floats& array : arrays) work.push_back(array.count / 4);
  std::atomic<bool> found{false};
  all.Tasks(work, [&](int a, const Threads& threads) {
    const auto [values, count] = arrays[a];
    threads.Ranges(count, 1, [&, values = values](int64_t begin, int64_t end) {
      if (AnyTooLarge(values + begin, end - begin)) found = true;
    });
  });
  *verdict = found ? NAN : 0.0f;
}

}  // namespace densedemo
