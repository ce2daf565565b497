// What every op does around its call of a core: it finds the arguments and allocates the results, and
// lends the core TensorFlow's stream, memory and threads.
#pragma once

#include <algorithm>
#include <shared_mutex>
#include <string_view>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"

#include "cores.h"
#include "run_parts.h"

namespace densedemo {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// cpu.cc and gpu.cc define these.
extern const bool kGpuOps;
void* StreamOf(OpKernelContext* ctx);

// Inside an op a failure is thrown; CoreOp::Compute catches it.
inline void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

inline void Expect(bool condition) {
  if (!condition) throw absl::InvalidArgumentError("the inputs of a densedemo op do not fit each other");
}

template <typename T>
using Reference = tensorflow::core::RefCountPtr<T>;

struct ShardResource : tensorflow::ResourceBase {
  ShardResource(const Core& core, Shard* shard, const TableSpec& spec)
      : core(core), shard(shard), width(spec.width), grows(spec.fixed_rows < 0) {}
  ~ShardResource() override { core.destroy(shard); }
  std::string DebugString() const override { return "densedemo shard"; }

  const Core& core;
  Shard* const shard;
  const int64_t width;
  const bool grows;
  std::shared_mutex mutex;  // the graph orders the ops of a step; this guards against other threads' calls
};

// The shards of a lookup behind one handle, so that a graph has one input for any number of tables.
struct ShardGroup : tensorflow::ResourceBase {
  explicit ShardGroup(std::vector<Reference<ShardResource>> shards) : members(std::move(shards)) {
    for (const auto& member : members) lock_order.push_back(member.get());
    std::sort(lock_order.begin(), lock_order.end());
    Expect(std::adjacent_find(lock_order.begin(), lock_order.end()) == lock_order.end());
  }
  std::string DebugString() const override { return "densedemo shards"; }

  const std::vector<Reference<ShardResource>> members;
  std::vector<ShardResource*> lock_order;
};

template <typename T>
struct Array {
  T* data;
  int64_t size;
};

enum class Access { kRead, kChange };

class Invocation {
 public:
  Invocation(OpKernelContext* ctx, const Core& core) : ctx(ctx), core(core) {
    call_.stream = StreamOf(ctx);
    call_.allocator = {ctx->device()->GetAllocator({}), Allocate, Release};
    if (!kGpuOps) {
      const auto* threads = ctx->device()->tensorflow_cpu_worker_threads();
      call_.pool = {threads->workers, threads->num_threads, RunParts};
    }
  }

  // Calls one of the core's functions.
  template <typename Function, typename... Arguments>
  void Run(Function function, Arguments... arguments) const {
    const Status status = function(&call_, arguments...);
    if (status == Status::kOk) return;
    if (status == Status::kCacheFailed) {  // kernels/errors.py knows these by their prefix.
      throw absl::InvalidArgumentError(std::string("densedemo's cache: ") + core.last_error());
    }
    throw absl::Status(status == Status::kInvalidArgument ? absl::StatusCode::kInvalidArgument
                       : status == Status::kOutOfMemory   ? absl::StatusCode::kResourceExhausted
                       : status == Status::kWrongState    ? absl::StatusCode::kFailedPrecondition
                                                          : absl::StatusCode::kInternal,
                       core.last_error());
  }

  int Count(std::string_view name) const { return InputRange(name).second; }

  // An op never reads what Input and Output give it: on a GPU, those are the device's addresses.
  template <typename T>
  Array<T> Input(std::string_view name, int i = 0) const {
    return ArrayOf<T>(ctx->input(InputIndex(name, i, false)));
  }

  template <typename T>
  Array<T> HostInput(std::string_view name, int i = 0) const {
    return ArrayOf<T>(ctx->input(InputIndex(name, i, true)));
  }

  template <typename T>
  T HostScalar(std::string_view name) const {
    const Array<T> array = HostInput<T>(name);
    Expect(array.size == 1);
    return *array.data;
  }

  // All tensors of a list, each as one of the core's structures of a pointer and a count.
  template <typename Described, typename T>
  std::vector<Described> Inputs(std::string_view name) const {
    std::vector<Described> arrays;
    for (int i = 0, count = Count(name); i < count; ++i) {
      const Array<T> array = Input<T>(name, i);
      arrays.push_back({array.data, array.size});
    }
    return arrays;
  }

  const tensorflow::TensorShape& DimensionsOf(std::string_view name, int i = 0) const {
    return ctx->input(InputRange(name).first + i).shape();
  }

  // Returns the rows and columns of an input that is a matrix.
  std::pair<int64_t, int64_t> ShapeOf(std::string_view name, int i = 0) const {
    const tensorflow::TensorShape& shape = DimensionsOf(name, i);
    Expect(shape.dims() == 2);
    return {shape.dim_size(0), shape.dim_size(1)};
  }

  template <typename T>
  T* Output(std::string_view name, const tensorflow::TensorShape& shape, int i = 0) const {
    return ArrayOf<T>(AllocateOutput(name, shape, i, false)).data;
  }

  template <typename T>
  T* HostOutput(std::string_view name, const tensorflow::TensorShape& shape = {}) const {
    return ArrayOf<T>(AllocateOutput(name, shape, 0, true)).data;
  }

  template <typename T>
  Reference<T> Resource(std::string_view name, int i = 0) const {
    Reference<T> resource;
    const Tensor& handle = ctx->input(InputRange(name).first + i);
    Check(tensorflow::LookupResource(ctx, handle.scalar<tensorflow::ResourceHandle>()(), &resource));
    return resource;
  }

  // The op's only output takes the resource over.
  template <typename T>
  void OutputHandle(T* resource) const {
    const auto handle = tensorflow::ResourceHandle::MakeRefCountingHandle(resource, ctx->device()->name());
    Tensor* output;
    Check(ctx->allocate_output(0, {}, &output));
    output->scalar<tensorflow::ResourceHandle>()() = handle;
  }

  // The shards of the input `shard_group`, which must have these widths. They are locked until the op ends.
  std::vector<Shard*> Shards(Access access, const std::vector<int64_t>& widths) {
    group_ = Resource<ShardGroup>("shard_group");
    std::vector<Shard*> shards;
    Expect(widths.size() == group_->members.size());
    for (const auto& member : group_->members) {
      Expect(member->width == widths[shards.size()]);
      shards.push_back(member->shard);
    }
    for (ShardResource* member : group_->lock_order) Lock(*member, access);
    return shards;
  }

  bool Grows(int64_t table) const { return group_->members[table]->grows; }

  Shard* OnlyShard(Access access) {
    Lock(*(only_ = Resource<ShardResource>("shard")), access);
    return only_->shard;
  }

  OpKernelContext* const ctx;
  const Core& core;

 private:
  template <typename T>
  static Array<T> ArrayOf(const Tensor& tensor) {
    Expect(tensorflow::DataTypeSize(tensor.dtype()) == sizeof(T));
    return {static_cast<T*>(tensor.data()), tensor.NumElements()};
  }

  void Lock(ShardResource& shard, Access access) {
    Expect(&shard.core == &core);
    access == Access::kRead ? void(readers_.emplace_back(shard.mutex)) : void(writers_.emplace_back(shard.mutex));
  }

  // Checks that just the arguments named host_* are in host memory. The names are checked on a CPU too, so a mix-up
  // shows there.
  static void ExpectMemory(std::string_view name, tensorflow::MemoryType memory, bool host) {
    if ((name.substr(0, 5) == "host_") == host && (!kGpuOps || (memory == tensorflow::HOST_MEMORY) == host)) return;
    throw absl::InternalError(std::string(name) + " is not in the memory that its kernel expects");
  }

  std::pair<int, int> InputRange(std::string_view name) const {
    int start, stop;
    Check(ctx->op_kernel().InputRange({name.data(), name.size()}, &start, &stop));
    return {start, stop - start};
  }

  int InputIndex(std::string_view name, int i, bool host) const {
    const auto [first, count] = InputRange(name);
    Expect(i < count);
    ExpectMemory(name, ctx->input_memory_type(first + i), host);
    return first + i;
  }

  const Tensor& AllocateOutput(std::string_view name, const tensorflow::TensorShape& shape, int i, bool host) const {
    int start, stop;
    Check(ctx->op_kernel().OutputRange({name.data(), name.size()}, &start, &stop));
    Expect(start + i < stop);
    ExpectMemory(name, ctx->output_memory_type(start + i), host);
    Tensor* tensor;
    Check(ctx->allocate_output(start + i, shape, &tensor));
    return *tensor;
  }

  // The core has its own answer to a lack of room for a table, so such requests skip the allocator's wait for memory.
  static void* Allocate(void* allocator, size_t bytes, bool lasting) {
    tensorflow::AllocationAttributes attributes;
    attributes.retry_on_failure = !lasting;
    return static_cast<tensorflow::Allocator*>(allocator)->AllocateRaw(tensorflow::Allocator::kAllocatorAlignment,
                                                                       bytes, attributes);
  }

  static void Release(void* allocator, void* block) {
    static_cast<tensorflow::Allocator*>(allocator)->DeallocateRaw(block);
  }

  Call call_{};
  Reference<ShardGroup> group_;
  Reference<ShardResource> only_;
  std::vector<std::shared_lock<std::shared_mutex>> readers_;
  std::vector<std::unique_lock<std::shared_mutex>> writers_;
};

// An op says in kOnHost which of its arguments a GPU kernel takes in host memory.
class CoreOp : public tensorflow::OpKernel {
 public:
  static constexpr std::initializer_list<const char*> kOnHost = {};

  explicit CoreOp(OpKernelConstruction* ctx) : OpKernel(ctx) {
    const std::string name = Attribute<std::string>(ctx, "core");
    core_ = Cores::Get().Find(name);
    OP_REQUIRES(ctx, core_ && core_->on_gpu() == kGpuOps,
                absl::FailedPreconditionError("the " + name + " kernels are not loaded for this device"));
  }

  void Compute(OpKernelContext* ctx) final {
    try {
      Invocation invocation(ctx, *core_);
      Invoke(invocation);
    } catch (const absl::Status& status) {
      ctx->SetStatus(status);
    }
  }

 protected:
  virtual void Invoke(Invocation& in) const = 0;

  const Core& core() const { return *core_; }

  // Returns an attribute, or an empty value if the op has no such attribute.
  template <typename T = std::vector<int64_t>>
  static T Attribute(OpKernelConstruction* ctx, const char* name) {
    T value{};
    if (ctx->HasAttr(name)) ctx->SetStatus(ctx->GetAttr(name, &value));
    return value;
  }

 private:
  const Core* core_;
};

}  // namespace densedemo
