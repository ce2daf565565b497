// What gpu.cuh gives the core, on the host: for checking the CUDA source where there is no GPU.
//
// Work is queued, as on a stream, and new memory holds garbage. So host code that reads a result too
// early gets a wrong one, and a kernel that is given a pointer to a host container finds it freed.
// The null stream runs its queue at the end of each call, and any other only when it is waited for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>

#include "fibres.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (densedemo::Index{densedemo::Fibres::Get().thread()})
#define blockIdx (densedemo::Index{densedemo::Fibres::Get().block()})
#define gridDim (densedemo::Index{densedemo::Fibres::Get().blocks()})

namespace densedemo {

constexpr bool kOnGpu = false;

struct Index {
  unsigned x;
};

struct __attribute__((aligned(16), may_alias)) float4 {
  float x, y, z, w;
};

inline void __stwb(float4* to, float4 value) { *to = value; }
inline void __syncthreads() { Fibres::Get().Barrier(); }
inline float __shfl_sync(unsigned mask, float value, int lane) { return Fibres::Get().Shuffle(mask, value, lane); }
inline float __shfl_xor_sync(unsigned mask, float value, int bits) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ bits);
}
inline float* SharedFloats() { return Fibres::Get().shared(); }

template <typename T>
T LoadRelaxed(const T* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

template <typename T>
void StoreRelaxed(T* word, T value) {
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

// Fibres take turns only at barriers and shuffles, so a load and a store make an atomic operation.
template <typename T, typename Change>
T Atomically(T* word, Change change) {
  const T old = LoadRelaxed(word);
  StoreRelaxed(word, change(old));
  return old;
}

template <typename T>
T atomicCAS(T* word, T expected, T value) {
  return Atomically(word, [=](T old) { return old == expected ? value : old; });
}

template <typename T>
T atomicExch(T* word, T value) {
  return Atomically(word, [=](T) { return value; });
}

template <typename T>
T atomicAdd(T* word, T amount) {
  return Atomically(word, [=](T old) { return old + amount; });
}

template <typename T>
T atomicMin(T* word, T value) {
  return Atomically(word, [=](T old) { return std::min(old, value); });
}

template <typename T>
T atomicMax(T* word, T value) {
  return Atomically(word, [=](T old) { return std::max(old, value); });
}

namespace runtime {

inline thread_local std::deque<std::function<void()>> queue;

inline void Synchronize(void*) {
  static std::mutex one_launch_at_a_time;
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  for (; !queue.empty(); queue.pop_front()) queue.front()();
}

inline void EndCall(void* stream) {
  if (!stream) Synchronize(stream);
}

inline int64_t* NewHostWord() {
  static std::mutex mutex;
  static auto* const words = new std::deque<int64_t>;
  const std::lock_guard<std::mutex> lock(mutex);
  return &words->emplace_back(0);
}

inline void* Allocate(void*, size_t bytes) {
  constexpr size_t kMaxGarbage = 1 << 24;
  void* block = std::malloc(bytes);
  return block ? std::memset(block, 0xA5, std::min(bytes, kMaxGarbage)) : nullptr;
}

inline void Release(void*, const Allocator& allocator, void* block) {
  const auto release = [=] { allocator.release ? allocator.release(allocator.context, block) : std::free(block); };
  queue.empty() ? release() : queue.push_back(release);
}

inline void* AllocatePinned(size_t bytes) { return Allocate(nullptr, bytes); }
inline void ReleasePinned(void* block) { Synchronize(nullptr), std::free(block); }

template <typename... Parameters, typename... Arguments>
void Launch(void*, void (*kernel)(Parameters...), int blocks, int shared_floats, Arguments... arguments) {
  queue.push_back([=] {
    std::vector<std::vector<float>> memories(blocks, std::vector<float>(shared_floats, NAN));
    std::vector<float*> shared;
    for (std::vector<float>& memory : memories) shared.push_back(memory.data());
    auto body = [&] { kernel(arguments...); };
    Fibres::Get().Run([](void* it) { (*static_cast<decltype(body)*>(it))(); }, &body, blocks, shared.data());
  });
}

template <typename Use>
void WithPinnedCopy(void*, const std::vector<uint64_t>& words, Use use) {
  const auto copy = std::make_shared<std::vector<uint64_t>>(words);
  use(copy->data());
  queue.push_back([copy] {});  // which frees it once the kernel has run
}

inline void Download(void* stream, void* to, const void* from, size_t bytes) {
  Synchronize(stream);
  std::memcpy(to, from, bytes);
}

inline void Fill(void*, void* to, int byte, size_t bytes) {
  queue.push_back([=] { std::memset(to, byte, bytes); });
}

inline int Sort(void*, void* scratch, size_t& bytes, uint32_t* const (&keys)[2], uint64_t* const (&values)[2],
                int count, int bits) {
  bytes = 1;
  if (!scratch) return 0;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  queue.push_back([count, mask, keys_in = keys[0], keys_out = keys[1], values_in = values[0], values_out = values[1]] {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return (keys_in[a] & mask) < (keys_in[b] & mask); });
    for (int i = 0; i < count; ++i) keys_out[i] = keys_in[order[i]], values_out[i] = values_in[order[i]];
    std::fill_n(keys_in, count, 0xA5A5A5A5);  // CUB uses both buffers of each pair
    std::fill_n(values_in, count, 0xA5A5A5A5A5A5A5A5);
  });
  return 1;
}

inline void InclusiveSum(void*, void* scratch, size_t& bytes, uint32_t* numbers, int count) {
  bytes = 1;
  if (scratch) queue.push_back([=] { std::partial_sum(numbers, numbers + count, numbers); });
}

}  // namespace runtime
}  // namespace densedemo
