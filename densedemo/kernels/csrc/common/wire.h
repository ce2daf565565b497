// The 16-bit floats in which vectors and gradients may cross between workers, and rows may be stored.
//
// Narrow rounds ties to even. Round goes up or down by 16 random bits, so that it is right on average.
#pragma once

#include <cstring>

#include "core.h"

namespace densedemo {

DD_INLINE uint32_t BitsOf(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

DD_INLINE float FloatOf(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

constexpr uint32_t kInfinityBits = 0x7F800000, kMagnitudeBits = 0x7FFFFFFF;

// The magnitude 2^96. Fewer than 2^31 smaller floats have a finite sum.
constexpr uint32_t kTooLargeBits = (127 + 96) << 23;

DD_INLINE uint32_t RoundOff(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct Bfloat16 {
  DD_INLINE static uint16_t Narrow(float value) {
    const uint32_t bits = BitsOf(value);
    return uint16_t((bits & kMagnitudeBits) > kInfinityBits ? 0x7FC0 : RoundOff(bits, 16));
  }
  DD_INLINE static uint16_t Round(float value, uint32_t random) { return uint16_t((BitsOf(value) + random) >> 16); }
  DD_INLINE static float Widen(uint16_t bits) { return FloatOf(uint32_t(bits) << 16); }
};

struct Float16 {
  static constexpr uint32_t kInfinity = 0x7C00, kNan = 0x7E00, kSmallestNormal = 0x0400;
  static constexpr uint32_t kRebias = (127 - 15) << 23, kLeastNormal = kRebias + (kSmallestNormal << 13);

  DD_INLINE static uint16_t Narrow(float value) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeBits;
    // The floats above a half are 2^-24 apart, like float16's subnormals, so the adder rounds for us.
    const uint32_t subnormal = BitsOf(FloatOf(magnitude) + 0.5f) - BitsOf(0.5f);
    const uint32_t normal = RoundOff(magnitude - kRebias, 13);
    const uint32_t bits = magnitude > kInfinityBits  ? kNan
                          : magnitude < kLeastNormal ? subnormal
                          : normal > kInfinity       ? kInfinity
                                                     : normal;
    return uint16_t(bits | (BitsOf(value) >> 31 << 15));
  }

  DD_INLINE static uint16_t Round(float value, uint32_t random) { return Truncate(Dithered(value, random)); }

  // Moves the value away from zero by a random part of the gap between its two float16 neighbours. What overflows
  // becomes infinite.
  DD_INLINE static float Dithered(float value, uint32_t random) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeBits, is_small = -uint32_t(magnitude < kLeastNormal);
    const uint32_t small = BitsOf(FloatOf(magnitude) + float(int32_t(random)) * 0x1p-40f);
    const uint32_t sum = (small & is_small) | ((magnitude + (random >> 3)) & ~is_small);
    return FloatOf((sum < kRebias + (kInfinity << 13) ? sum : kInfinityBits) | (BitsOf(value) >> 31 << 31));
  }

  // Rounds a result of Dithered towards zero.
  DD_INLINE static uint16_t Truncate(float value) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeBits;
    const uint32_t bits = magnitude < kLeastNormal    ? uint32_t(int32_t(FloatOf(magnitude) * 0x1p24f))
                          : magnitude < kInfinityBits ? (magnitude - kRebias) >> 13
                                                      : kInfinity;
    return uint16_t(bits | (BitsOf(value) >> 31 << 15));
  }

  DD_INLINE static float Widen(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFu;
    const uint32_t bits = magnitude < kSmallestNormal ? BitsOf(float(int32_t(magnitude)) * 0x1p-24f)
                          : magnitude < kInfinity     ? (magnitude << 13) + kRebias
                                                      : (magnitude << 13) | kInfinityBits;
    return FloatOf(bits | (uint32_t(half) >> 15 << 31));
  }
};

// The 4-byte words that a row of values takes.
DD_INLINE int64_t WordsOf(const TableSpec& table) {
  return table.storage == Storage::kFloat32 ? table.width : (table.width + 1) / 2;
}

}  // namespace densedemo
