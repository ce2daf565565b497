// Arithmetic on a register of floats: partial loads, and the activations.
#pragma once

#include <algorithm>

#if defined(__FMA__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../rows.h"

namespace densedemo::layers {

using Words = uint32_t __attribute__((vector_size(sizeof(Lanes))));

inline void StoreLanes(float* to, Lanes lanes) { *reinterpret_cast<Lanes*>(to) = lanes; }
inline void AddLanes(float* to, Lanes lanes) { StoreLanes(to, LoadLanes(to) + lanes); }

// Returns sum + factor * lanes, rounded once if the CPU has an instruction for that.
inline Lanes AddProduct(Lanes sum, float factor, Lanes lanes) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(factor), lanes, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(_mm256_set1_ps(factor), lanes, sum);
#elif defined(__aarch64__)
  return vfmaq_n_f32(sum, lanes, factor);
#else
  return sum + factor * lanes;
#endif
}

// Copies a short row without the call that memcpy would cost. The last register may overlap the one before it.
inline void CopyFloats(float* to, const float* from, int64_t count) {
  if (count < kLanes) return void(std::copy_n(from, count, to));
  for (int64_t j = 0; j + kLanes < count; j += kLanes) StoreLanes(to + j, LoadLanes(from + j));
  StoreLanes(to + count - kLanes, LoadLanes(from + count - kLanes));
}

// One register's columns in rows that are not padded. Lanes past the end of a row read as 0, and are not written.
template <bool kWhole>
struct Span {
  Lanes Load(const float* row) const {
    if (kWhole) return LoadLanes(row + first);
    Lanes lanes = {};
    for (int j = 0; j < count; ++j) lanes[j] = row[first + j];
    return lanes;
  }

  void Store(float* row, Lanes lanes) const {
    if (kWhole) return StoreLanes(row + first, lanes);
    for (int j = 0; j < count; ++j) row[first + j] = lanes[j];
  }

  int64_t first;
  int count;
};

// Calls body(span) for the spans that cover a row.
template <typename Body>
inline void ForSpans(int64_t width, Body body) {
  int64_t j = 0;
  for (; j + kLanes <= width; j += kLanes) body(Span<true>{j, kLanes});
  if (j < width) body(Span<false>{j, int(width - j)});
}

// Does the same faster for a body that may see a column twice, because the last span overlaps the one before it.
template <typename Body>
inline void ForOverlappingSpans(int64_t width, Body body) {
  if (width < kLanes) return ForSpans(width, body);
  for (int64_t j = 0; j < width; j += kLanes) body(Span<true>{std::min(j, width - kLanes), kLanes});
}

inline float Dot(const float* a, const float* b, int64_t width) {
  float sum;
  Dots<1>(a, b, width, &sum);
  return sum;
}

// A power of two as scale * (1 + rest), in which form 1 can be taken from it with no loss of digits.
struct Power {
  Lanes scale, rest;
};

// Exponents beyond float32's range give its ends. A NaN stays one, so that the step's checks see it.
inline Power PowerOfTwo(Lanes exponent) {
  constexpr float kLimit = 126, kRounder = 0x1.8p23f + 127;  // The sum's last bits are the biased exponent.
  exponent = exponent < -kLimit ? Lanes{} - kLimit : exponent;
  exponent = exponent > kLimit ? Lanes{} + kLimit : exponent;
  const Lanes rounded = exponent + kRounder, f = exponent - (rounded - kRounder);
  // This is Taylor's series of 2^f - 1, whose coefficients are ln(2)^k / k!.
  const Lanes high = 9.61812911e-3f + f * (1.33335581e-3f + f * 1.54035304e-4f);
  return {Lanes(Words(rounded) << 23), f * (0.693147181f + f * (0.240226507f + f * (5.55041087e-2f + f * high)))};
}

constexpr float kLog2OfE = 1.44269504f;

inline Lanes Sigmoid(Lanes x) {
  const auto [scale, rest] = PowerOfTwo(x * -kLog2OfE);
  return 1 / (scale * rest + (scale + 1));
}

inline Lanes Exp(Lanes x) {
  const auto [scale, rest] = PowerOfTwo(x * kLog2OfE);
  return scale * rest + scale;
}

struct ValueAndSlope {
  Lanes value, slope;
};

inline ValueAndSlope SiluAt(Lanes x) {
  const Lanes sigmoid = Sigmoid(x), value = x * sigmoid;
  return {value, sigmoid + value * (1 - sigmoid)};
}

inline Lanes Tanh(Lanes x) {
  const auto [scale, rest] = PowerOfTwo(x * (2 * kLog2OfE));
  const Lanes less_one = scale * rest + (scale - 1);
  return less_one / (less_one + 2);
}

}  // namespace densedemo::layers
