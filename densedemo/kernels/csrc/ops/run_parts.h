// Runs the parts of a core's call on TensorFlow's threads.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <thread>

#include "tensorflow/core/platform/threadpool.h"

namespace densedemo {

// The caller takes parts too, and waits only for those that another thread has begun. TensorFlow's own ParallelFor
// would wait for every helper to wake, and then for its own waking, which together take as long as a small layer.
inline void RunParts(void* pool, int parts, void (*task)(void*, int), void* argument) {
  struct Progress {
    std::atomic<int> begun{0}, ended{0};
    std::promise<void> all_ended;
  };
  const auto progress = std::make_shared<Progress>();  // A late helper finds nothing to do, after this has returned.
  const std::future<void> all_ended = progress->all_ended.get_future();
  const auto take_parts = [=] {
    for (int part; (part = progress->begun++) < parts;) {
      task(argument, part);
      if (++progress->ended == parts) progress->all_ended.set_value();
    }
  };
  for (int i = 1; i < parts; ++i) static_cast<tensorflow::thread::ThreadPool*>(pool)->Schedule(take_parts);
  take_parts();
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
  while (progress->ended < parts && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
  all_ended.wait();
}

}  // namespace densedemo
