// This process's NCCL communicator. All its collectives go into one stream, beside the one that computes, so
// they run in the order in which they were started, and overlap with whatever is computed until they are finished.
#pragma once

#include <cuda.h>
#include <nccl.h>

#include <map>
#include <mutex>
#include <string>

#include "tensorflow/core/framework/tensor.h"

namespace densedemo {

using tensorflow::Tensor;

// A failure is thrown; NcclOp::Compute catches it.
inline void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

inline void Check(ncclResult_t result) {
  if (result != ncclSuccess) throw absl::InternalError(std::string("NCCL failed: ") + ncclGetErrorString(result));
}

inline void Check(CUresult result) {
  if (result != CUDA_SUCCESS) throw absl::InternalError("CUDA's driver gave error " + std::to_string(result));
}

class Link {
 public:
  static Link& Get() {
    static Link* const link = new Link;  // never freed: NCCL's clean-up waits for peers that may be gone
    return *link;
  }

  // Returns when all workers have called it. The worker's GPU must be the current one.
  void Join(const ncclUniqueId& id, int rank, int workers) {
    const std::lock_guard<std::mutex> lock(mutex_);
    int least, greatest;
    Check(cuCtxGetStreamPriorityRange(&least, &greatest));
    Check(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, greatest));
    Check(cuEventCreate(&computed_, CU_EVENT_DISABLE_TIMING));
    Check(ncclCommInitRank(&communicator_, workers, id, rank));
    workers_ = workers;
  }

  int workers() const { return workers_; }

  // Calls `enqueue(communicator, stream)`. TensorFlow's allocator knows the computing stream alone, and would reuse
  // a freed tensor at once. So the lane holds both until that stream has waited for the collective.
  template <typename Enqueue>
  void Start(int number, CUstream computing, const Tensor& sent, const Tensor& received, Enqueue enqueue) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!workers_) throw absl::FailedPreconditionError("this worker has not joined NCCL");
    Lane& lane = lanes_[number];
    if (!lane.done) Check(cuEventCreate(&lane.done, CU_EVENT_DISABLE_TIMING));
    if (lane.is_busy) Release(lane, computing);  // of a step that failed on its way
    Check(cuEventRecord(computed_, computing));
    Check(cuStreamWaitEvent(stream_, computed_, 0));
    lane = {lane.done, true, sent, received};
    enqueue(communicator_, stream_);
    Check(cuEventRecord(lane.done, stream_));
  }

  // Returns what was received, which the computing stream may use from now on. The host does not wait.
  Tensor Finish(int number, CUstream computing) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Lane& lane = lanes_[number];
    if (!lane.is_busy) throw absl::FailedPreconditionError("no collective was started in this lane");
    return Release(lane, computing);
  }

 private:
  struct Lane {
    CUevent done = nullptr;
    bool is_busy = false;
    Tensor sent, received;
  };

  static Tensor Release(Lane& lane, CUstream computing) {
    Check(cuStreamWaitEvent(computing, lane.done, 0));
    const Tensor received = lane.received;
    lane = {lane.done, false, {}, {}};
    return received;
  }

  std::mutex mutex_;
  int workers_ = 0;
  ncclComm_t communicator_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent computed_ = nullptr;
  std::map<int, Lane> lanes_;
};

}  // namespace densedemo
