// The one kernel of all fused layers.
#pragma once

#include "invocation.h"

namespace densedemo {

class LayerOp : public CoreOp {
 public:
  explicit LayerOp(OpKernelConstruction* ctx)
      : CoreOp(ctx), option_(Attribute<float>(ctx, "option")), rate_(Attribute<float>(ctx, "rate")) {
    if (!ctx->status().ok()) return;
    function_ = core().Layer(type_string().substr(std::string_view("DenseDemo").size()));
    OP_REQUIRES(ctx, function_, absl::FailedPreconditionError("this core lacks " + type_string()));
  }

  void Invoke(Invocation& in) const override {
    std::vector<LayerTensor> operands;
    for (int i = 0, count = in.Count("operands"); i < count; ++i) operands.push_back(AsMatrix(in.ctx->input(i)));
    const auto [splits, split_count] = in.Input<int64_t>("splits");
    const auto [integers, integer_count] = in.Input<int64_t>("integers");
    Results results{in.ctx};
    const LayerCall call{operands.data(), int64_t(operands.size()),
                         splits,          split_count,
                         integers,        integer_count,
                         option_,         rate_,
                         &results,        Allocate};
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

  const float option_, rate_;
  LayerFunction* function_;
};

}  // namespace densedemo
