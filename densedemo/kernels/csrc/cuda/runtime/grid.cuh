// One launch for all tables: each block finds its job in an array, and its threads form teams that
// take the job's items in turn. A team is the lanes of a warp that share one row.
#pragma once

#ifdef __CUDACC__
#include "gpu.cuh"
#define DD_UNROLL _Pragma("unroll")
#else
#include "emulator.h"
#define DD_UNROLL
#endif

#include <vector>

// The threads that a multiprocessor of the architecture being compiled for can hold. Turing (7.5) holds
// the fewest, and its figure is safe for an architecture that is not listed.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 750 || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || \
    __CUDA_ARCH__ == 1000 || __CUDA_ARCH__ == 1030
#define DD_RESIDENT_THREADS 2048
#elif __CUDA_ARCH__ > 800 && __CUDA_ARCH__ <= 1210
#define DD_RESIDENT_THREADS 1536
#else
#define DD_RESIDENT_THREADS 1024
#endif

// A kernel says how many of its blocks a multiprocessor should hold, which caps its registers: the most
// at which nvcc spills none. These kernels wait on memory, so more threads hide more of that.
// It gets no more than fit, since nvcc would warn of such a bound and ignore it.
#define DD_BLOCKS_THAT_FIT(blocks) ((blocks) * kBlock < DD_RESIDENT_THREADS ? (blocks) : DD_RESIDENT_THREADS / kBlock)
#define DD_KERNEL_OF(blocks) __global__ void __launch_bounds__(kBlock, DD_BLOCKS_THAT_FIT(blocks))
#define DD_KERNEL DD_KERNEL_OF(5)
#define DD_DEVICE __device__ __forceinline__

namespace densedemo {

constexpr int kQuad = 4;  // floats that a lane moves at once

template <typename T>
DD_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}

DD_INLINE int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The first number in [0, count) for which `holds` is false; it holds for all before that one.
template <typename Predicate>
DD_DEVICE int PartitionPoint(int count, Predicate holds) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

struct Team {
  // Teams of 2^lane_bits lanes, in block number `block` of `blocks`.
  DD_DEVICE Team(int block, int blocks, int lane_bits)
      : first((block * kBlock + int(threadIdx.x)) >> lane_bits),
        stride(blocks * kBlock >> lane_bits),
        lanes(1 << lane_bits),
        lane(int(threadIdx.x) & (lanes - 1)) {}

  // Every thread of the launch on its own.
  DD_DEVICE static Team OfOne() { return Team(int(blockIdx.x), int(gridDim.x), 0); }

  DD_DEVICE int first_column() const { return lane * kQuad; }
  DD_DEVICE int column_stride() const { return lanes * kQuad; }

  // All lanes of the team call these together.
  DD_DEVICE float Sum(float value) const {
    for (int bits = lanes / 2; bits; bits /= 2) value += __shfl_xor_sync(mask(), value, bits);
    return value;
  }
  DD_DEVICE float Max(float value) const {
    for (int bits = lanes / 2; bits; bits /= 2) value = fmaxf(value, __shfl_xor_sync(mask(), value, bits));
    return value;
  }
  DD_DEVICE float FromLane(float value, int from) const { return __shfl_sync(mask(), value, base() + from); }

  int first, stride;  // its items are first, first + stride and so on
  int lanes, lane;

 private:
  DD_DEVICE int base() const { return int(threadIdx.x % 32) - lane; }
  DD_DEVICE unsigned mask() const { return (0xFFFFFFFFu >> (32 - lanes)) << base(); }
};

// How the items of a job are shared out.
struct Spread {
  static Spread Threads(int64_t items) { return {items, 0, 4}; }
  // Narrow rows get a thread each, and rows of 128 floats or more a whole warp.
  static Spread Rows(int64_t items, int64_t width, int items_per_team = 4) {
    int lane_bits = 0;
    while (lane_bits < 5 && (int64_t{kQuad} << lane_bits) < width) ++lane_bits;
    return {items, lane_bits, items_per_team};
  }

  int blocks() const {
    constexpr int64_t kMaxBlocks = 8192;  // several times what the largest GPU holds at once
    return int(Min(DivideUp(items << lane_bits, kBlock * items_per_team), kMaxBlocks));
  }

  int64_t items;
  int lane_bits, items_per_team;
};

template <typename Job>
struct JobEntry {
  int first_block, blocks, lane_bits;
  Job job;
};

template <typename Job>
struct JobList {
  void Add(const Job& job, Spread spread) {
    if (spread.blocks()) entries.push_back({blocks, spread.blocks(), spread.lane_bits, job});
    blocks += spread.blocks();
  }

  std::vector<JobEntry<Job>> entries;
  int blocks = 0;
};

// A JobList on the device.
template <typename Job>
struct Grid {
  struct Share {
    Job job;
    Team team;
  };

  DD_DEVICE Share Mine() const {
    const int block = int(blockIdx.x);
    const JobEntry<Job>* const later = entries + 1;
    const JobEntry<Job>& entry =
        entries[PartitionPoint(count - 1, [=](int i) { return later[i].first_block <= block; })];
    return {entry.job, Team(block - entry.first_block, entry.blocks, entry.lane_bits)};
  }

  const JobEntry<Job>* entries;
  int count, blocks;
};

}  // namespace densedemo
