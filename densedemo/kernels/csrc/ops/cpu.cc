// The library that defines the ops, and has their kernels for the CPU.
#include "definitions.h"
#include "register.h"

namespace densedemo {

const bool kGpuOps = false;
void* StreamOf(OpKernelContext*) { return nullptr; }

[[maybe_unused]] static const bool registered =
    RegisterKernels(tensorflow::DEVICE_CPU, "native") && RegisterKernels(tensorflow::DEVICE_CPU, "cuda-emulated");

}  // namespace densedemo
