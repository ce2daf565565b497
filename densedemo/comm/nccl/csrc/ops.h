// TensorFlow's ops on the Link. Arguments that are named host_* are in host memory.
#pragma once

#include <cstring>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

#include "link.h"

namespace densedemo {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;

// The file that includes this one defines it.
CUstream ComputingStream(OpKernelContext* ctx);

REGISTER_OP("DenseDemoNcclJoin")
    .Input("host_id: uint8")
    .Attr("rank: int")
    .Attr("workers: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

REGISTER_OP("DenseDemoNcclStartAllToAll")
    .Input("values: T")
    .Input("host_sent: int64")
    .Input("host_received: int64")
    .Attr("T: realnumbertype")
    .Attr("lane: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

REGISTER_OP("DenseDemoNcclStartAllReduce")
    .Input("values: float")
    .Attr("lane: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

REGISTER_OP("DenseDemoNcclFinish")
    .Output("received: T")
    .Attr("T: realnumbertype")
    .Attr("lane: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::UnknownShape);

class NcclOp : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* ctx) final {
    try {
      Invoke(ctx, Link::Get());
    } catch (const absl::Status& status) {
      ctx->SetStatus(status);
    }
  }

 protected:
  virtual void Invoke(OpKernelContext* ctx, Link& link) const = 0;

  int Attribute(const char* name) const { return int(def().attr().at(name).i()); }

  static void Expect(bool condition) {
    if (!condition) throw absl::InvalidArgumentError("the inputs of an NCCL op do not fit each other");
  }

  static Tensor Allocate(OpKernelContext* ctx, tensorflow::DataType type, int64_t length) {
    Tensor tensor;
    Check(ctx->allocate_temp(type, {length}, &tensor));
    return tensor;
  }
};

struct JoinOp : NcclOp {
  using NcclOp::NcclOp;

  void Invoke(OpKernelContext* ctx, Link& link) const override {
    ncclUniqueId id;
    Expect(ctx->input(0).TotalBytes() == sizeof(id));
    std::memcpy(&id, ctx->input(0).data(), sizeof(id));
    link.Join(id, Attribute("rank"), Attribute("workers"));
  }
};

// Consecutive runs of `values` go to the workers, and the runs that come are joined. An empty run is not sent.
struct StartAllToAllOp : NcclOp {
  using NcclOp::NcclOp;

  void Invoke(OpKernelContext* ctx, Link& link) const override {
    const Tensor &values = ctx->input(0), &sent = ctx->input(1), &received = ctx->input(2);
    Expect(Total(sent, link) == values.NumElements());
    const Tensor result = Allocate(ctx, values.dtype(), Total(received, link));
    const size_t item = tensorflow::DataTypeSize(values.dtype());
    link.Start(Attribute("lane"), ComputingStream(ctx), values, result, [&](ncclComm_t comm, CUstream stream) {
      const char* from = static_cast<const char*>(values.data());
      char* to = static_cast<char*>(result.data());
      Check(ncclGroupStart());
      for (int peer = 0; peer < link.workers(); ++peer) {
        const size_t out = item * sent.flat<int64_t>()(peer), in = item * received.flat<int64_t>()(peer);
        if (out) Check(ncclSend(from, out, ncclInt8, peer, comm, stream));
        if (in) Check(ncclRecv(to, in, ncclInt8, peer, comm, stream));
        from += out, to += in;
      }
      Check(ncclGroupEnd());
    });
  }

  static int64_t Total(const Tensor& lengths, const Link& link) {
    Expect(lengths.NumElements() == link.workers());
    int64_t total = 0;
    for (int peer = 0; peer < link.workers(); ++peer) {
      Expect(lengths.flat<int64_t>()(peer) >= 0);
      total += lengths.flat<int64_t>()(peer);
    }
    return total;
  }
};

struct StartAllReduceOp : NcclOp {
  using NcclOp::NcclOp;

  void Invoke(OpKernelContext* ctx, Link& link) const override {
    const Tensor& values = ctx->input(0);
    const Tensor sums = Allocate(ctx, values.dtype(), values.NumElements());
    link.Start(Attribute("lane"), ComputingStream(ctx), values, sums, [&](ncclComm_t comm, CUstream stream) {
      Check(ncclAllReduce(values.data(), sums.data(), values.NumElements(), ncclFloat32, ncclSum, comm, stream));
    });
  }
};

struct FinishOp : NcclOp {
  using NcclOp::NcclOp;

  void Invoke(OpKernelContext* ctx, Link& link) const override {
    const Tensor received = link.Finish(Attribute("lane"), ComputingStream(ctx));
    Expect(received.dtype() == output_type(0));
    ctx->set_output(0, received);
  }
};

template <typename Op>
void Register(const char* name, const char* device, std::initializer_list<const char*> on_host = {}) {
  tensorflow::KernelDefBuilder kernel(name);
  kernel.Device(device);
  for (const char* argument : on_host) kernel.HostMemory(argument);
  tensorflow::kernel_factory::OpKernelRegistrar(
      kernel.Build(), name, [](OpKernelConstruction* ctx) -> tensorflow::OpKernel* { return new Op(ctx); });
}

inline bool RegisterKernels(const char* device) {
  Register<JoinOp>("DenseDemoNcclJoin", device, {"host_id"});
  Register<StartAllToAllOp>("DenseDemoNcclStartAllToAll", device, {"host_sent", "host_received"});
  Register<StartAllReduceOp>("DenseDemoNcclStartAllReduce", device);
  Register<FinishOp>("DenseDemoNcclFinish", device);
  return true;
}

// These two return false if they fail. TensorFlow loads NCCL at its first call.
extern "C" [[gnu::visibility("default")]] bool dd_has_nccl() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 7, 0);
}

static_assert(sizeof(ncclUniqueId) == 128, "as library.py has it");
extern "C" [[gnu::visibility("default")]] bool dd_new_nccl_id(ncclUniqueId* id) {
  return ncclGetUniqueId(id) == ncclSuccess;
}

}  // namespace densedemo
