// The CUDA core. nvcc compiles it for GPUs, and a C++ compiler for the emulator in runtime/.
#include "arrays.cuh"
#include "dense.cuh"
#include "executor.cuh"
#include "insert_missing.cuh"
#include "maintenance.cuh"
#include "pairwise_dots.cuh"
#include "reduce_gradients.cuh"
#include "route.cuh"
#include "update.cuh"

// Last, as it calls all of the above.
#include "../common/exports.h"

namespace densedemo {

void dd_activity(int64_t* totals) {
  totals[0] = activity.launches;
  totals[1] = activity.copies;
  totals[2] = activity.waits;
}

Status dd_synchronize(const Call* call) {
  return Guarded(call, [](Stream& stream) { stream.Synchronize(); });
}

}  // namespace densedemo
