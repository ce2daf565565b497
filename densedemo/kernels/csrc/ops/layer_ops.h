// The ops of the fused layers, which all have the one signature of common/layers.h. The caller sets the results'
// shapes.
#pragma once

#include "definitions.h"
#include "register.h"

namespace densedemo {

#define DD_LAYER_OP(name)                                \
  DD_OP(name, tensorflow::shape_inference::UnknownShape) \
      .Attr("count: int >= 1")                           \
      .Attr("result_count: int >= 1")                    \
      .Attr("option: float")                             \
      .Input("operands: count * float")                  \
      .Input("splits: int64")                            \
      .Output("results: result_count * float");
#define DD_BOTH_OPS(name) DD_LAYER_OP(name) DD_LAYER_OP(name##Gradient)
DD_LAYERS(DD_BOTH_OPS)

class LayerOp : public CoreOp {
 public:
  explicit LayerOp(OpKernelConstruction* ctx) : CoreOp(ctx), option_(Attribute<float>(ctx, "option")) {
    if (!ctx->status().ok()) return;
    function_ = core().Layer(type_string().substr(std::string_view("DenseDemo").size()));
    OP_REQUIRES(ctx, function_, absl::FailedPreconditionError("the native core lacks " + type_string()));
  }

  void Invoke(Invocation& in) const override {
    std::vector<LayerTensor> operands;
    for (int i = 0, count = in.Count("operands"); i < count; ++i) operands.push_back(AsMatrix(in.ctx->input(i)));
    const auto [splits, split_count] = in.Input<int64_t>("splits");
    Results results{in.ctx};
    const LayerCall call{operands.data(), int64_t(operands.size()), splits, split_count, option_, &results, Allocate};
    in.Run(function_, &call);
    Expect(results.count == in.ctx->num_outputs());
  }

 private:
  struct Results {
    OpKernelContext* ctx;
    int count = 0;
  };

  static LayerTensor AsMatrix(const Tensor& tensor) {
    int64_t rows = 1;
    for (int axis = 0; axis + 1 < tensor.dims(); ++axis) rows *= tensor.dim_size(axis);
    return {static_cast<float*>(tensor.data()), rows, tensor.dims() ? tensor.dim_size(tensor.dims() - 1) : 1};
  }

  static bool Allocate(void* context, int64_t like, LayerTensor* result) {
    auto& [ctx, count] = *static_cast<Results*>(context);
    const auto shape = like < 0 ? tensorflow::TensorShape{result->rows, result->columns} : ctx->input(like).shape();
    Tensor* tensor;
    if (count == ctx->num_outputs() || !ctx->allocate_output(count++, shape, &tensor).ok()) return false;
    result->values = static_cast<float*>(tensor->data());
    return true;
  }

  const float option_;
  LayerFunction* function_;
};

inline bool RegisterLayers() {
#define DD_REGISTER(name)                                                 \
  Register<LayerOp>("DenseDemo" #name, tensorflow::DEVICE_CPU, "native"); \
  Register<LayerOp>("DenseDemo" #name "Gradient", tensorflow::DEVICE_CPU, "native");
  DD_LAYERS(DD_REGISTER)
#undef DD_REGISTER
  return true;
}

}  // namespace densedemo
