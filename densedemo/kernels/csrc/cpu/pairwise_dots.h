// The dot products of all pairs of a sample's vectors, read where they lie, and their gradient.
#pragma once

#include "rows.h"
#include "threads.h"

namespace densedemo {

// Calls body(sample, its vectors side by side, width).
template <typename Body>
inline void ForSamples(const Threads& threads, const VectorList& in, Body body) {
  threads.Ranges(in.samples, in.count * in.count * in.width / 8 + 1, [&](int64_t begin, int64_t end) {
    AlignedFloats room(in.count * in.width);
    float* near = room.data();
    WithWidth(in.width, [&](auto width) {
      for (int64_t s = begin; s < end; ++s) {
        for (int i = 0; i < in.count; ++i) {
          const auto [values, pitch] = in.matrices[i];
          CopyRow(near + i * width, values + s * pitch, width);
          if (s + 1 < end) PrefetchRow(values + (s + 1) * pitch, width);
        }
        body(s, near, width);
      }
    });
  });
}

inline void PairwiseDots(const Threads& threads, const VectorList& in, float* dots) {
  const int count = int(in.count), pairs = count * (count - 1) / 2;
  ForSamples(threads, in, [&](int64_t sample, const float* __restrict x, auto width) {
    float* __restrict next = dots + sample * pairs;
    for (int i = 1; i < count; next += i++) {
      int j = 0;
      for (; j + 4 <= i; j += 4) Dots<4>(x + i * width, x + j * width, width, next + j);
      for (; j < i; ++j) Dots<1>(x + i * width, x + j * width, width, next + j);
    }
  });
}

// Calls add(j, the slope of the pair of i and j) for all j but i.
template <typename Add>
__attribute__((always_inline)) inline void ForPartners(const float* slopes, int i, int count, Add add) {
  for (int j = 0; j < i; ++j) add(j, slopes[i * (i - 1) / 2 + j]);
  for (int j = i + 1, at = i * (i + 1) / 2 + i; j < count; at += j++) add(j, slopes[at]);
}

// The first kFloats of vector i's gradient, summed in registers.
template <int kFloats, typename Width>
__attribute__((always_inline)) inline void SumPartners(const float* slopes, int i, int count, const float* x,
                                                       Width width, float* out) {
  constexpr int kSums = kFloats / kLanes;
  Lanes sums[kSums] = {};
  ForPartners(slopes, i, count, [&](int j, float slope) {
    for (int r = 0; r < kSums; ++r) sums[r] += slope * LoadLanes(x + j * width + r * kLanes);
  });
  for (int r = 0; r < kSums; ++r) *reinterpret_cast<Lanes*>(out + r * kLanes) = sums[r];
}

inline void PairwiseDotsGradient(const Threads& threads, const VectorList& in, const float* upstream,
                                 const Columns* gradients) {
  const int count = int(in.count), pairs = count * (count - 1) / 2;
  ForSamples(threads, in, [&](int64_t sample, const float* x, auto width) {
    const float* slopes = upstream + sample * pairs;
    for (int i = 0; i < count; ++i) {
      float* out = gradients[i].values + sample * gradients[i].pitch;
      int k = 0;
      for (; k + 64 <= width; k += 64) SumPartners<64>(slopes, i, count, x + k, width, out + k);
      for (; k + 16 <= width; k += 16) SumPartners<16>(slopes, i, count, x + k, width, out + k);
      if (k == width) continue;
      std::fill(out + k, out + width, 0.0f);
      ForPartners(slopes, i, count, [&](int j, float slope) { AddRow(out + k, x + j * width + k, slope, width - k); });
    }
  });
}

}  // namespace densedemo
