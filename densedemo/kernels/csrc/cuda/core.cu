// The CUDA core. nvcc compiles it for GPUs, and a C++ compiler for the emulator in runtime/.
#include "arrays.cuh"
#include "dense.cuh"
#include "executor.cuh"
#include "insert_missing.cuh"
#include "maintenance.cuh"
#include "pairwise_dots.cuh"
#include "reduce_gradients.cuh"
#include "route.cuh"
#include "self_attention.cuh"
#include "update.cuh"

// Last, as they call all of the above.
#include "../common/exports.h"
#include "backing.cuh"

namespace densedemo {

void dd_activity(int64_t* totals) {
  totals[0] = activity.launches;
  totals[1] = activity.copies;
  totals[2] = activity.waits;
}

// A gradient's operands follow the output's gradient and the output.
#define DD_DEFINE_ATTENTION(name, is_softmax)                                                            \
  DD_EXPORT Status dd_##name(const Call* call, const LayerCall* in) {                                    \
    return Guarded(call, [&](Stream& stream) { AttentionCall<is_softmax>(stream, *in, 0).Forward(); });  \
  }                                                                                                      \
  DD_EXPORT Status dd_##name##Gradient(const Call* call, const LayerCall* in) {                          \
    return Guarded(call, [&](Stream& stream) { AttentionCall<is_softmax>(stream, *in, 2).Backward(); }); \
  }
DD_DEFINE_ATTENTION(SoftmaxAttention, true)
DD_DEFINE_ATTENTION(HstuAttention, false)

Status dd_synchronize(const Call* call) {
  return Guarded(call, [](Stream& stream) { stream.Synchronize(); });
}

}  // namespace densedemo
