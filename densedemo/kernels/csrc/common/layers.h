// The C interface of the fused layers. The native core has all of them, and the CUDA core those of attention.
//
// Each layer is two functions. dd_<Layer> takes the layer's inputs and weights. It gives the layer's output, and then
// whatever it saves for the backward pass. dd_<Layer>Gradient takes the output's gradient, all of those results, and
// the inputs and weights again. It gives a gradient for each input and weight. cpu/layers/ lists each one's operands.
#pragma once

#include "errors.h"

namespace densedemo {

// clang-format off
#define DD_LAYERS(F)                                                                                   \
  F(Dense) F(Attention) F(Gru) F(NextItemLoss) F(SumItems) F(JoinItems) F(Moments) F(PoolMoments)     \
  F(Normalize) F(Factorization) F(LogLoss) F(Dropout) F(Silu) F(NormalizeRows) F(SampledSoftmax)      \
  DD_LAYERS_OF_ALL_CORES(F)
#define DD_LAYERS_OF_ALL_CORES(F) F(SoftmaxAttention) F(HstuAttention)
// clang-format on

// A float32 tensor as a matrix. Its last axis gives the columns, so a vector is one row.
struct LayerTensor {
  float* values;
  int64_t rows, columns;
};

struct LayerCall {
  const LayerTensor* operands;
  int64_t count;
  // For ragged sequences: the first item of each sample, and then the number of items.
  const int64_t* splits;
  int64_t split_count;
  // Inputs that have no gradient, such as seeds, times or keys.
  const int64_t* integers;
  int64_t integer_count;
  float option;  // a setting, whose meaning is the layer's own
  float rate;    // of dropout
  void* context;
  // Gives the next result memory, or returns false. The result has the shape of operand `like`, unless that is -1.
  bool (*allocate)(void* context, int64_t like, LayerTensor* result);
};

using LayerFunction = Status(const Call*, const LayerCall*);

inline void RequireFit(bool condition) { Require(condition, "the inputs of a layer do not fit each other"); }

}  // namespace densedemo
