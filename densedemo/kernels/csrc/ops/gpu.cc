// The library that adds the same kernels for the GPU. It needs no CUDA header.
#include "register.h"
#include "xla/stream_executor/stream.h"

namespace densedemo {

const bool kGpuOps = true;

// The stream of all of this GPU's ops. TensorFlow's allocator relies on its order, and so does the core.
void* StreamOf(OpKernelContext* ctx) {
  const tensorflow::DeviceContext* device = ctx->op_device_context();
  if (!device || !device->stream()) throw absl::InternalError("TensorFlow gave a GPU op no stream");
  return device->stream()->platform_specific_handle().stream;
}

[[maybe_unused]] static const bool registered = RegisterKernels(tensorflow::DEVICE_GPU, "cuda");

}  // namespace densedemo
