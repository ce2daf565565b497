// Registers every op's kernel for one type of device.
#pragma once

#include "dense_ops.h"
#include "layer_ops.h"
#include "lookup_ops.h"
#include "shard_ops.h"
#include "step_ops.h"

namespace densedemo {

// The placer sees a kernel only for the ops of this core, so those of other cores stay off the device.
template <typename Op>
void Register(const char* name, const char* device, const char* core) {
  tensorflow::KernelDefBuilder kernel(name);
  kernel.Device(device).AttrConstraint<const char*>("core", core);
  for (const char* argument : Op::kOnHost) kernel.HostMemory(argument);
  tensorflow::kernel_factory::OpKernelRegistrar(
      kernel.Build(), name, [](OpKernelConstruction* ctx) -> tensorflow::OpKernel* { return new Op(ctx); });
}

inline void RegisterLayers(const char* device, const char* core) {
#define DD_REGISTER(name)                             \
  Register<LayerOp>("DenseDemo" #name, device, core); \
  Register<LayerOp>("DenseDemo" #name "Gradient", device, core);
  if (std::string_view(core) == "native") {
    DD_LAYERS(DD_REGISTER)
  } else {
    DD_LAYERS_OF_ALL_CORES(DD_REGISTER)
  }
#undef DD_REGISTER
}

inline bool RegisterKernels(const char* device, const char* core) {
  RegisterLayers(device, core);
#define DD_REGISTER(name) Register<name##Op>("DenseDemo" #name, device, core)
  DD_REGISTER(Create);
  DD_REGISTER(ResetState);
  DD_REGISTER(Clear);
  DD_REGISTER(CheckCache);
  DD_REGISTER(Reseed);
  DD_REGISTER(RowCount);
  DD_REGISTER(Read);
  DD_REGISTER(Find);
  DD_REGISTER(Write);
  DD_REGISTER(Erase);
  DD_REGISTER(Clock);
  DD_REGISTER(SetClock);
  DD_REGISTER(TrackAccess);
  DD_REGISTER(Counters);
  DD_REGISTER(TakeUpdateSums);
  DD_REGISTER(TakeCacheCounts);
  DD_REGISTER(Histogram);
  DD_REGISTER(Evict);
  DD_REGISTER(Snapshot);
  DD_REGISTER(ReadSnapshot);
  DD_REGISTER(Group);
  DD_REGISTER(UnpackKeys);
  DD_REGISTER(Route);
  DD_REGISTER(Expand);
  DD_REGISTER(ReduceGradients);
  DD_REGISTER(Densify);
  DD_REGISTER(Lookup);
  DD_REGISTER(InsertMissing);
  DD_REGISTER(LocalLookup);
  DD_REGISTER(LocalInsertMissing);
  DD_REGISTER(Prefetch);
  DD_REGISTER(LocalPrefetch);
  DD_REGISTER(UndoInsert);
  DD_REGISTER(LocalUndoInsert);
  DD_REGISTER(Update);
  DD_REGISTER(RewindClocks);
  DD_REGISTER(Concatenate);
  DD_REGISTER(CheckStep);
  DD_REGISTER(StepDense);
  DD_REGISTER(Assign);
  DD_REGISTER(AllFinite);
  DD_REGISTER(BagFactors);
  DD_REGISTER(Narrow);
  DD_REGISTER(Widen);
  DD_REGISTER(PairwiseDots);
  DD_REGISTER(PairwiseDotsGradient);
#undef DD_REGISTER
  return true;
}

}  // namespace densedemo
