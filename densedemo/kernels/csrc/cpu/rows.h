// Loops over one row of floats.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

namespace densedemo {

constexpr int64_t kAhead = 32;  // items between a prefetch and its use

// Calls body(width), with a compile-time width where it is a common one, so that loops unroll.
template <typename Body>
inline void WithWidth(int64_t width, Body body) {
  switch (width) {
    case 4:
      return body(std::integral_constant<int, 4>());
    case 8:
      return body(std::integral_constant<int, 8>());
    case 16:
      return body(std::integral_constant<int, 16>());
    case 32:
      return body(std::integral_constant<int, 32>());
    case 64:
      return body(std::integral_constant<int, 64>());
    default:
      return body(int(width));
  }
}

// The width, if it is known at compile time; or else 0.
template <typename Width>
constexpr int kKnownWidth = 0;
template <int kWidth>
constexpr int kKnownWidth<std::integral_constant<int, kWidth>> = kWidth;

template <typename Width>
inline void CopyRow(float* __restrict to, const float* __restrict from, Width width) {
  std::memcpy(to, from, sizeof(float) * width);
}

template <typename Width>
inline void AddRow(float* __restrict to, const float* __restrict from, float weight, Width width) {
  for (int j = 0; j < width; ++j) to[j] += weight * from[j];
}

template <typename Width>
inline void ScaleRow(float* row, float factor, Width width) {
  for (int j = 0; j < width; ++j) row[j] *= factor;
}

// One register of floats. GCC would keep a wider vector type on the stack, at several times the cost.
#if defined(__AVX512F__) || defined(DD_AS_IF_AVX512)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
// Clang heeds the alignment only in a typedef.
typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Lanes LoadLanes(const float* from) { return *reinterpret_cast<const Lanes*>(from); }

typedef float Quarter __attribute__((vector_size(16), aligned(4), may_alias));

inline float SumOfLanes(Lanes lanes) {
  Quarter quarters[kLanes / 4];
  std::memcpy(quarters, &lanes, sizeof(lanes));
  Quarter sum = quarters[0];
  for (int i = 1; i < kLanes / 4; ++i) sum += quarters[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

template <typename Width>
__attribute__((always_inline)) inline float SumOfSquares(const float* row, float scale, Width width) {
  Lanes lanes = {};
  int j = 0;
  for (; j + kLanes <= width; j += kLanes) lanes += (scale * LoadLanes(row + j)) * (scale * LoadLanes(row + j));
  float sum = j ? SumOfLanes(lanes) : 0;
  for (; j < width; ++j) sum += (scale * row[j]) * (scale * row[j]);
  return sum;
}

// Sums the squares of many rows. Unlike SumOfSquares, it adds across a register only at the end.
class Squares {
 public:
  template <typename Width>
  __attribute__((always_inline)) void Add(const float* row, float scale, Width width) {
    Lanes lanes = {};
    int j = 0;
    for (; j + kLanes <= width; j += kLanes) lanes += LoadLanes(row + j) * LoadLanes(row + j);
    if (j) lanes_ += scale * scale * lanes;
    for (; j + 4 <= width; j += 4) {
      const Quarter quarter = scale * *reinterpret_cast<const Quarter*>(row + j);
      quarter_ += quarter * quarter;
    }
    for (; j < width; ++j) rest_ += (scale * row[j]) * (scale * row[j]);
  }

  float Total() const { return SumOfLanes(lanes_) + (quarter_[0] + quarter_[1]) + (quarter_[2] + quarter_[3]) + rest_; }

 private:
  Lanes lanes_ = {};
  Quarter quarter_ = {};
  float rest_ = 0;
};

// The dot products of `a` with kCount vectors that lie side by side from `b` on.
template <int kCount, typename Width>
__attribute__((always_inline)) inline void Dots(const float* a, const float* b, Width width, float* out) {
  Lanes lanes[kCount] = {};
  int whole = 0;
  for (; whole + kLanes <= width; whole += kLanes) {
    for (int j = 0; j < kCount; ++j) lanes[j] += LoadLanes(a + whole) * LoadLanes(b + j * width + whole);
  }
  for (int j = 0; j < kCount; ++j) {
    float sum = whole ? SumOfLanes(lanes[j]) : 0;
    for (int k = whole; k < width; ++k) sum += a[k] * b[j * width + k];
    out[j] = sum;
  }
}

// Zeros that start on a cache line.
class AlignedFloats {
 public:
  explicit AlignedFloats(size_t count) : room_(count + 16) {}
  float* data() { return room_.data() + (-reinterpret_cast<uintptr_t>(room_.data()) % 64) / sizeof(float); }

 private:
  std::vector<float> room_;
};

// A CPU can have more loads in flight to its second-level cache than to its first.
constexpr int kIntoSecondLevel = 2;

// Inlined by force: GCC takes a function that only prefetches for one with no effect, and drops its calls.
template <typename Width>
__attribute__((always_inline)) inline void PrefetchRow(const float* row, Width width) {
  for (int j = 0; j < width; j += 16) __builtin_prefetch(row + j, 0, kIntoSecondLevel);
}

}  // namespace densedemo
