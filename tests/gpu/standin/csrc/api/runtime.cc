// libcudart: CUDA's runtime interface, for TensorFlow's CUDA 12 and for what nvcc 12 or 13 has compiled.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <unordered_map>
#include <utility>

#include "../copies.h"
#include "../kernels.h"

using namespace standin;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// The runtime's errors have the driver's numbers.
cudaError_t Note(int status) {
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = cudaError_t(status);
  return cudaError_t(status);
}

// What stands between <<< and >>>.
struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local std::vector<LaunchShape> pushed_shapes;

// Host code names a kernel by the address of a stub function, which it registers while its library loads.
std::mutex& stubs_mutex = *new std::mutex;
auto& kernels_by_stub = *new std::unordered_map<const void*, Kernel*>;

Kernel* KernelOf(const void* stub_or_kernel) {
  const std::lock_guard lock(stubs_mutex);
  const auto found = kernels_by_stub.find(stub_or_kernel);
  return found != kernels_by_stub.end() ? found->second : static_cast<Kernel*>(const_cast<void*>(stub_or_kernel));
}

const char* DirectionOf(cudaMemcpyKind kind) {
  constexpr const char* kDirections[] = {"H2H", "H2D", "D2H", "D2D", nullptr};
  return kDirections[kind];
}

}  // namespace

// What the code that nvcc generates calls. No public header declares these.
extern "C" {

void* __cudaRegisterFatBinary(void** wrapper) { return new Module{wrapper[1]}; }
void __cudaRegisterFatBinaryEnd(void*) {}
void __cudaUnregisterFatBinary(void*) {}
void __cudaRegisterVar(void*) {}  // The functions by which the host would reach a variable are missing.
char __cudaInitModule(void*) { return 1; }

void __cudaRegisterFunction(Module* module, const void* stub, char*, const char* name) {
  const std::lock_guard lock(stubs_mutex);
  kernels_by_stub[stub] = new Kernel(module, name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_shapes.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const LaunchShape shape = pushed_shapes.back();
  pushed_shapes.pop_back();
  *grid = shape.grid, *block = shape.block, *shared_bytes = shape.shared_bytes, *stream = shape.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(Kernel** kernel, const void* stub) {
  *kernel = KernelOf(stub);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

// Kernels

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  const bool fits = KernelOf(kernel)->Launch(grid, block, shared_bytes, StreamOf(stream), arguments);
  return Note(fits ? cudaSuccess : cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments, launch->dynamicSmemBytes,
                          launch->stream);
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* stub) {
  return __cudaGetKernel(reinterpret_cast<Kernel**>(function), stub);
}

// The structure's size depends on the caller's CUDA, so this sets only the fields that all versions have.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const Translation& code = KernelOf(kernel)->translation();
  std::memset(attributes, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  attributes->sharedSizeBytes = code.static_shared_bytes;
  attributes->maxDynamicSharedSizeBytes = kUsualSharedBytes - code.static_shared_bytes;
  attributes->maxThreadsPerBlock = code.most_threads, attributes->numRegs = 32;
  attributes->ptxVersion = code.target, attributes->binaryVersion = settings.capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  return Note(cuFuncSetAttribute(CUfunction(KernelOf(kernel)), CUfunction_attribute(which), value));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, kernel, threads, shared, 0);
}

// Errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return strdup(Format("cudaError_t %d", error).c_str()); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : cudaGetErrorName(error);
}

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return Note(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return Note((*count = GpuCount()) ? cudaSuccess : cudaErrorNoDevice); }
cudaError_t cudaSetDevice(int gpu) { return Note(cuDeviceGet(&context_gpu, gpu)); }
cudaError_t cudaDeviceSynchronize() { return Note(cuCtxSynchronize()); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = std::max(context_gpu, 0);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int gpu) {
  return Note(cuDeviceGetAttribute(value, CUdevice_attribute(which), gpu));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  CurrentGpu();
  return Note(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, kGpuName);
  properties->major = settings.capability / 10, properties->minor = settings.capability % 10;
  properties->totalGlobalMem = settings.memory_bytes, properties->sharedMemPerBlock = kUsualSharedBytes;
  properties->warpSize = kWarpSize;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = kMostThreads;
  properties->multiProcessorCount = Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties->regsPerBlock = Attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  properties->l2CacheSize = Attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = Attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis);
    properties->maxGridSize[axis] = Attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis);
  }
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return Note(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return Note(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), bytes));
}
cudaError_t cudaFree(void* pointer) { return Note(cuMemFree(CUdeviceptr(pointer))); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return Note(cuMemHostAlloc(pointer, bytes, flags));
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }
cudaError_t cudaFreeHost(void* pointer) { return Note(cuMemFreeHost(pointer)); }
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) { return cudaMalloc(pointer, bytes); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int gpu) {
  *pool = cudaMemPool_t(u64(gpu) + 1);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  if (pointer) Enqueue(StreamOf(stream), [=] { Memory::Get().Free(u64(pointer)); });
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const bool is_device = IsDevice(u64(pointer)), is_pinned = IsPinned(u64(pointer));
  attributes->type = is_device ? cudaMemoryTypeDevice : is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  attributes->device = is_device ? GpuOf(u64(pointer)) : CurrentGpu();
  attributes->devicePointer = is_device || is_pinned ? const_cast<void*>(pointer) : nullptr;
  attributes->hostPointer = is_device ? nullptr : const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  Copy(u64(to), u64(from), bytes, StreamOf(stream), DirectionOf(kind));
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  CopyAndWait(u64(to), u64(from), bytes, DirectionOf(kind));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t count, cudaStream_t stream) {
  return Note(cuMemsetD8Async(CUdeviceptr(to), byte, count, stream));
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  CurrentGpu();
  return Note(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Note(cuStreamDestroy(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return Note(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Note(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return Note(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* argument, unsigned) {
  // The two interfaces differ only in the type of the status, and success is 0 in both.
  return Note(cuStreamAddCallback(stream, reinterpret_cast<CUstreamCallback>(function), argument, 0));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  CurrentGpu();
  return Note(cuEventCreate(event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Note(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return Note(cuEventRecord(event, stream)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return Note(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return Note(cuEventSynchronize(event)); }
