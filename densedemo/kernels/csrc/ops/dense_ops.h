// The ops that involve no table.
#pragma once

#include <numeric>

#include "invocation.h"

namespace densedemo {

struct WireOp : CoreOp {
  explicit WireOp(OpKernelConstruction* ctx)
      : CoreOp(ctx),
        wire(Attribute<std::string>(ctx, "wire") == "float16" ? WireType::kFloat16 : WireType::kBfloat16) {}
  const WireType wire;
};

struct NarrowOp : WireOp {
  using WireOp::WireOp;

  void Invoke(Invocation& in) const override {
    const Array<float> values = in.Input<float>("values");
    in.Run(in.core.narrow, wire, values.data, values.size, in.Output<uint16_t>("bits", in.ctx->input(0).shape()));
  }
};

struct WidenOp : WireOp {
  using WireOp::WireOp;

  void Invoke(Invocation& in) const override {
    const Array<uint16_t> bits = in.Input<uint16_t>("bits");
    in.Run(in.core.widen, wire, bits.data, bits.size, in.Output<float>("values", in.ctx->input(0).shape()));
  }
};

struct UnpackKeysOp : CoreOp {
  explicit UnpackKeysOp(OpKernelConstruction* ctx) : CoreOp(ctx), bag_sizes(Attribute(ctx, "bag_sizes")) {}

  void Invoke(Invocation& in) const override {
    const auto [packed, size] = in.Input<int64_t>("packed");
    const int64_t columns = std::accumulate(bag_sizes.begin(), bag_sizes.end(), int64_t{0});
    Expect(*std::min_element(bag_sizes.begin(), bag_sizes.end()) > 0 && in.DimensionsOf("packed").dims() > 0 &&
           size == in.DimensionsOf("packed").dim_size(0) * columns);
    in.Run(in.core.unpack_keys, packed, size / columns, bag_sizes.data(), int64_t(bag_sizes.size()),
           in.Output<int64_t>("keys", {size}));
  }

  const std::vector<int64_t> bag_sizes;
};

struct AllFiniteOp : CoreOp {
  using CoreOp::CoreOp;

  void Invoke(Invocation& in) const override {
    const std::vector<Floats> arrays = in.Inputs<Floats, float>("values");
    in.Run(in.core.all_finite, arrays.data(), int64_t(arrays.size()), in.Output<float>("verdict", {}));
  }
};

// The vectors in tensors that have the shapes of the input `vectors`: [samples, width] or [samples, n, width].
struct Vectors {
  template <typename ValuesOf>
  Vectors(const Invocation& in, ValuesOf values_of) {
    const tensorflow::TensorShape& first = in.DimensionsOf("vectors");
    Expect(first.dims() >= 2);
    const int64_t samples = first.dim_size(0), width = first.dim_size(first.dims() - 1);
    for (int i = 0; i < in.Count("vectors"); ++i) {
      const tensorflow::TensorShape& shape = in.DimensionsOf("vectors", i);
      Expect((shape.dims() == 2 || shape.dims() == 3) && shape.dim_size(0) == samples &&
             shape.dim_size(shape.dims() - 1) == width);
      const int64_t count = shape.dims() == 3 ? shape.dim_size(1) : 1;
      float* const values = values_of(i);
      for (int64_t j = 0; j < count; ++j) matrices.push_back({values + (samples ? j * width : 0), count * width});
    }
    list = {matrices.data(), int64_t(matrices.size()), samples, width};
  }

  explicit Vectors(const Invocation& in) : Vectors(in, [&](int i) { return in.Input<float>("vectors", i).data; }) {}

  int64_t pairs() const { return list.count * (list.count - 1) / 2; }

  std::vector<Columns> matrices;
  VectorList list;
};

struct PairwiseDotsOp : CoreOp {
  using CoreOp::CoreOp;

  void Invoke(Invocation& in) const override {
    const Vectors vectors(in);
    in.Run(in.core.pairwise_dots, &vectors.list, in.Output<float>("dots", {vectors.list.samples, vectors.pairs()}));
  }
};

struct PairwiseDotsGradientOp : CoreOp {
  using CoreOp::CoreOp;

  void Invoke(Invocation& in) const override {
    const Vectors vectors(in);
    const Array<float> upstream = in.Input<float>("upstream");
    Expect(upstream.size == vectors.list.samples * vectors.pairs());
    const Vectors gradients(in, [&](int i) { return in.Output<float>("gradients", in.DimensionsOf("vectors", i), i); });
    in.Run(in.core.pairwise_dots_gradient, &vectors.list, upstream.data, gradients.list.matrices);
  }
};

}  // namespace densedemo
