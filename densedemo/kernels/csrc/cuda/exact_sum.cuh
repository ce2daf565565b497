// A sum of floats that is the same in any order, since it adds integers.
#pragma once

#include "../common/access_stats.h"
#include "../common/wire.h"
#include "runtime/grid.cuh"

namespace densedemo {

// Each bin adds up the significands of the floats of four exponents. It has room for 2^37 of them.
struct ExactSum {
  static constexpr int kExponents = 4, kBins = 256 / kExponents;

  // Adds the threads' values, which are not negative, with one atomic operation for each warp. All threads call it.
  DD_DEVICE void AddOverBlock(float value) {
    const uint32_t bits = BitsOf(Team(0, 1, 5).Sum(value)) & kMagnitudeBits, exponent = bits >> 23;
    if (threadIdx.x % 32 || !exponent) return;  // A subnormal number counts as 0.
    atomicAdd(bins + exponent / kExponents, Counter{(bits & 0x7FFFFF) | 0x800000} << exponent % kExponents);
  }

  DD_DEVICE double Total() const {
    double total = 0, unit = 0x1p-150;
    for (int i = 0; i < kBins; ++i, unit *= 1 << kExponents) total += unit * double(bins[i]);
    return total;
  }

  Counter bins[kBins];
};

}  // namespace densedemo
