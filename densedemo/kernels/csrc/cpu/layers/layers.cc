// Exports the fused layers, as common/layers.h describes.
//
// A layer is a class. Its constructor takes the inputs and weights from the arguments, `Forward` and `Backward` give
// the results, and `kSaved` says how many of Forward's follow the output.
#include "../executor.h"
#include "attention.h"
#include "dense.h"
#include "factorization.h"
#include "gru.h"
#include "items.h"
#include "log_loss.h"
#include "next_item_loss.h"
#include "normalization.h"
#include "pointwise.h"
#include "sampled_softmax.h"
#include "self_attention.h"
// This comes last, because it needs the Executor.
#include "../../common/guarded.h"

namespace densedemo::layers {

template <typename Layer>
Status RunForward(const Call* call, const LayerCall* given) {
  return Guarded(call, [&](Executor& threads) {
    Arguments in(*given);
    Layer layer(in);
    RequireFit(!in.remaining());
    layer.Forward(threads);
  });
}

template <typename Layer>
Status RunBackward(const Call* call, const LayerCall* given) {
  return Guarded(call, [&](Executor& threads) {
    Arguments in(*given);
    const Operand upstream = in.Next();
    Operand results[1 + Layer::kSaved];
    for (Operand& result : results) result = in.Next();
    Layer layer(in);
    RequireFit(!in.remaining());
    layer.Backward(threads, upstream, results);
  });
}

#define DD_DEFINE(name)                                                                                    \
  DD_EXPORT Status dd_##name(const Call* call, const LayerCall* in) { return RunForward<name>(call, in); } \
  DD_EXPORT Status dd_##name##Gradient(const Call* call, const LayerCall* in) { return RunBackward<name>(call, in); }
DD_LAYERS(DD_DEFINE)

}  // namespace densedemo::layers
