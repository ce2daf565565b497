// The library of the NCCL ops. TensorFlow's own library gives it NCCL's functions and those of CUDA's driver.
#include "ops.h"
#include "xla/stream_executor/stream.h"

namespace densedemo {

CUstream ComputingStream(OpKernelContext* ctx) {
  const tensorflow::DeviceContext* device = ctx->op_device_context();
  if (!device || !device->stream()) throw absl::InternalError("TensorFlow gave a GPU op no stream");
  return static_cast<CUstream>(device->stream()->platform_specific_handle().stream);
}

[[maybe_unused]] static const bool registered = RegisterKernels(tensorflow::DEVICE_GPU);

}  // namespace densedemo
