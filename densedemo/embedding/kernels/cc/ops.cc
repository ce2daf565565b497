// The one translation unit: TensorFlow's headers take most of the time to compile.
#include "interaction_ops.h"
#include "local_ops.h"
#include "owner_ops.h"
#include "sender_ops.h"
#include "update_op.h"

namespace densedemo {

#define DENSEDEMO_KERNEL(name) \
  REGISTER_KERNEL_BUILDER(Name("DenseDemo" #name).Device(tensorflow::DEVICE_CPU), name##Op)

DENSEDEMO_KERNEL(Shard);
DENSEDEMO_KERNEL(ResetState);
DENSEDEMO_KERNEL(Clear);
DENSEDEMO_KERNEL(Read);
DENSEDEMO_KERNEL(Write);
DENSEDEMO_KERNEL(Route);
DENSEDEMO_KERNEL(Serve);
DENSEDEMO_KERNEL(Expand);
DENSEDEMO_KERNEL(Collapse);
DENSEDEMO_KERNEL(Claim);
DENSEDEMO_KERNEL(Update);
DENSEDEMO_KERNEL(LocalLookup);
DENSEDEMO_KERNEL(LocalUpdate);
DENSEDEMO_KERNEL(PairDots);
DENSEDEMO_KERNEL(PairDotsGrad);

}  // namespace densedemo
