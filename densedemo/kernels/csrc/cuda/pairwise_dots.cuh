// The dot products of all pairs of a sample's vectors, read where they lie, and their gradient.
#pragma once

#include "runtime/quad.cuh"
#include "runtime/stream.cuh"

namespace densedemo {

// The pairs of i with 0 to i - 1 start here.
DD_INLINE int FirstPairOf(int i) { return i * (i - 1) / 2; }

DD_INLINE float* VectorOf(const Columns& matrix, int64_t sample) { return matrix.values + sample * matrix.pitch; }

// A block takes a sample at a time. It brings `columns` columns of all its vectors into shared
// memory, where an odd `pitch` keeps the vectors in different banks, and each thread takes some pairs.
DD_KERNEL DotPairs(VectorList in, int columns, int pitch, float* dots) {
  float* const tile = SharedFloats();
  const int count = int(in.count), width = int(in.width), pairs = FirstPairOf(count);
  for (int64_t sample = blockIdx.x; sample < in.samples; sample += gridDim.x) {
    for (int first = 0; first < width; first += columns) {
      const int used = Min(columns, width - first);
      for (int k = threadIdx.x; k < count * used; k += kBlock) {
        tile[k / used * pitch + k % used] = VectorOf(in.matrices[k / used], sample)[first + k % used];
      }
      __syncthreads();
      for (int pair = threadIdx.x; pair < pairs; pair += kBlock) {
        const int i = PartitionPoint(count, [=](int it) { return FirstPairOf(it + 1) <= pair; });
        const float *a = tile + i * pitch, *b = tile + (pair - FirstPairOf(i)) * pitch;
        float sum = first ? dots[sample * pairs + pair] : 0.0f;
        for (int k = 0; k < used; ++k) sum += a[k] * b[k];
        dots[sample * pairs + pair] = sum;
      }
      __syncthreads();
    }
  }
}

// A thread for each quad of each vector. Those of one sample are neighbours, and share what they read.
DD_KERNEL SumPartners(int64_t threads, VectorList in, const float* upstream, const Columns* gradients) {
  const Team team = Team::OfOne();
  const int count = int(in.count), width = int(in.width), quads = int(DivideUp(width, kQuad));
  for (int64_t item = team.first; item < threads; item += team.stride) {
    const int64_t sample = item / (count * quads);
    const int rest = int(item - sample * count * quads), i = rest / quads, column = rest % quads * kQuad;
    const float* const slopes = upstream + sample * FirstPairOf(count);
    Quad sum{};
    for (int j = 0; j < count; ++j) {
      if (j == i) continue;
      const float slope = slopes[j < i ? FirstPairOf(i) + j : FirstPairOf(j) + i];
      AddQuad(sum, LoadQuad(VectorOf(in.matrices[j], sample), column, width), slope);
    }
    StoreQuad(VectorOf(gradients[i], sample), column, width, sum);
  }
}

constexpr int kTileFloats = 12288;  // the 48 KB that a block may have on any GPU

inline VectorList UploadList(Stream& stream, VectorList in) {
  Require(in.count <= kTileFloats / 2 && in.count * in.width <= INT32_MAX,
          "PairwiseDots takes at most 6,144 vectors on a GPU");
  in.matrices = stream.Upload(std::vector<Columns>(in.matrices, in.matrices + in.count));
  return in;
}

inline void PairwiseDots(Stream& stream, const VectorList& in, float* dots) {
  const VectorList list = UploadList(stream, in);
  if (!in.width) stream.FillBytes(dots, 0, in.samples * FirstPairOf(int(in.count)));
  const int columns = int(Min(in.width, kTileFloats / in.count - 1)), pitch = columns | 1;
  stream.LaunchBlocks(DotPairs, int(Min<int64_t>(in.samples, 2048)), int(in.count) * pitch, list, columns, pitch, dots);
}

inline void PairwiseDotsGradient(Stream& stream, const VectorList& in, const float* upstream,
                                 const Columns* gradients) {
  stream.LaunchOver(SumPartners, in.samples * in.count * DivideUp(in.width, kQuad), UploadList(stream, in), upstream,
                    stream.Upload(std::vector<Columns>(gradients, gradients + in.count)));
}

}  // namespace densedemo
