// Everything that the core asks of CUDA's runtime and of CUB. emulator.h has the same for the host.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "../../common/errors.h"

namespace densedemo {

constexpr bool kOnGpu = true;
constexpr int kBlock = 256;  // threads

// For words that other threads of the same kernel change, or that the host reads meanwhile.
template <typename T>
__device__ T LoadRelaxed(const T* word) {
  return *static_cast<const volatile T*>(word);
}

template <typename T>
__device__ void StoreRelaxed(T* word, T value) {
  *static_cast<volatile T*>(word) = value;
}

__device__ inline float* SharedFloats() {
  extern __shared__ float shared_floats[];
  return shared_floats;
}

namespace runtime {

inline void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Error(error == cudaErrorMemoryAllocation ? Status::kOutOfMemory : Status::kInternal,
              std::string("CUDA reports: ") + cudaGetErrorString(error));
}

inline int CurrentDevice() {
  int device;
  Check(cudaGetDevice(&device));
  return device;
}

// The page-locked host memory of one GPU, so that GPUs share no lock. It is never freed, as freeing it would wait
// for every GPU.
class PinnedMemory {
 public:
  // The current GPU's.
  static PinnedMemory& Get() {
    static PinnedMemory* const of_each = [] {
      int devices;
      Check(cudaGetDeviceCount(&devices));
      return new PinnedMemory[devices];
    }();
    return of_each[CurrentDevice()];
  }

  void* Take(size_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return Carve(bytes);
  }

  // Calls use(copy), which queues the kernel that reads it. The copy goes into a buffer whose last reader is done,
  // or into a new one.
  template <typename Use>
  void WithCopy(cudaStream_t stream, const std::vector<uint64_t>& words, Use use) {
    const size_t bytes = words.size() * sizeof(uint64_t);
    size_t size = 1024;
    while (size < bytes) size *= 2;
    const std::lock_guard<std::mutex> lock(mutex_);
    std::deque<Staging>& ring = rings_[size];
    if (!ring.empty() && cudaEventQuery(ring.front().read) == cudaSuccess) {
      ring.push_back(ring.front());
      ring.pop_front();
    } else {
      cudaGetLastError();  // "not ready" is no error
      Staging fresh{Carve(size), nullptr};
      Check(cudaEventCreateWithFlags(&fresh.read, cudaEventDisableTiming));
      ring.push_back(fresh);
    }
    std::memcpy(ring.back().data, words.data(), bytes);
    use(static_cast<const uint64_t*>(ring.back().data));
    Check(cudaEventRecord(ring.back().read, stream));
  }

 private:
  struct Staging {
    void* data;
    cudaEvent_t read;
  };

  void* Carve(size_t bytes) {
    if (bytes > left_) {
      const size_t slab = std::max<size_t>(bytes, 1 << 20);
      void* data;
      Check(cudaHostAlloc(&data, slab, cudaHostAllocPortable | cudaHostAllocMapped));
      next_ = static_cast<char*>(data);
      left_ = slab;
    }
    left_ -= bytes;
    return next_ + left_;
  }

  std::mutex mutex_;
  std::map<size_t, std::deque<Staging>> rings_;  // by size, oldest first
  char* next_ = nullptr;
  size_t left_ = 0;
};

// A zeroed word of host memory that kernels can write.
inline int64_t* NewHostWord() { return new (PinnedMemory::Get().Take(sizeof(int64_t))) int64_t(0); }

// Host memory that kernels can read and write, or null if there is no room. Releasing it waits for them.
inline void* AllocatePinned(size_t bytes) {
  void* block = nullptr;
  const cudaError_t error = cudaHostAlloc(&block, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  cudaGetLastError();
  return error == cudaSuccess ? block : nullptr;
}

inline void ReleasePinned(void* block) { cudaFreeHost(block); }

// Allocates from the device's stream-ordered pool, which is told to keep what is released. Returns null if there is no
// room.
inline void* Allocate(void* stream, size_t bytes) {
  thread_local int configured = -1;
  if (const int device = CurrentDevice(); device != configured) {
    cudaMemPool_t pool;
    uint64_t keep = UINT64_MAX;
    Check(cudaDeviceGetDefaultMemPool(&pool, device));
    Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
    configured = device;
  }
  void* block = nullptr;
  const cudaError_t error = cudaMallocAsync(&block, bytes, cudaStream_t(stream));
  if (error != cudaErrorMemoryAllocation) Check(error);
  cudaGetLastError();
  return error == cudaSuccess ? block : nullptr;
}

inline void Release(void* stream, const Allocator& allocator, void* block) {
  allocator.release ? allocator.release(allocator.context, block) : void(cudaFreeAsync(block, cudaStream_t(stream)));
}

template <typename... Parameters, typename... Arguments>
void Launch(void* stream, void (*kernel)(Parameters...), int blocks, int shared_floats, Arguments... arguments) {
  kernel<<<blocks, kBlock, shared_floats * sizeof(float), cudaStream_t(stream)>>>(arguments...);
  Check(cudaGetLastError());
}

template <typename Use>
void WithPinnedCopy(void* stream, const std::vector<uint64_t>& words, Use use) {
  PinnedMemory::Get().WithCopy(cudaStream_t(stream), words, use);
}

inline void Synchronize(void* stream) { Check(cudaStreamSynchronize(cudaStream_t(stream))); }

inline void Download(void* stream, void* to, const void* from, size_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cudaStream_t(stream)));
  Synchronize(stream);
}

inline void Fill(void* stream, void* to, int byte, size_t bytes) {
  Check(cudaMemsetAsync(to, byte, bytes, cudaStream_t(stream)));
}

// These two only set `bytes` when `scratch` is null. The sort returns which of each pair holds the result.
inline int Sort(void* stream, void* scratch, size_t& bytes, uint32_t* const (&keys)[2], uint64_t* const (&values)[2],
                int count, int bits) {
  cub::DoubleBuffer<uint32_t> key_buffers(keys[0], keys[1]);
  cub::DoubleBuffer<uint64_t> value_buffers(values[0], values[1]);
  Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, key_buffers, value_buffers, count, 0, bits,
                                        cudaStream_t(stream)));
  return key_buffers.selector;
}

// CUB tunes its own sum for sm_90 in a way that spills a register, and leaves this one alone.
struct Add {
  __host__ __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a + b; }
};

inline void InclusiveSum(void* stream, void* scratch, size_t& bytes, uint32_t* numbers, int count) {
  Check(cub::DeviceScan::InclusiveScan(scratch, bytes, numbers, numbers, Add(), count, cudaStream_t(stream)));
}

inline void EndCall(void*) {}

}  // namespace runtime
}  // namespace densedemo
