// The ops of a step's dense half, which take all of a model's weights or gradients at once.
#pragma once

#include "tensorflow/core/framework/resource_var.h"

#include "../common/rules.h"
#include "invocation.h"

namespace densedemo {

// The buffers of the input `variables`, which an op may change in place. They are locked until it ends.
class Variables {
 public:
  explicit Variables(const Invocation& in) {
    std::vector<tensorflow::Var*> lock_order;
    for (int i = 0, count = in.Count("variables"); i < count; ++i) {
      lock_order.push_back(variables_.emplace_back(in.Resource<tensorflow::Var>("variables", i)).get());
    }
    std::sort(lock_order.begin(), lock_order.end());
    Expect(std::adjacent_find(lock_order.begin(), lock_order.end()) == lock_order.end());
    for (tensorflow::Var* variable : lock_order) {
      locks_.emplace_back(*variable->mu());
      Expect(variable->is_initialized && variable->tensor()->dtype() == tensorflow::DT_FLOAT);
    }
    Unshare(in);
  }

  int count() const { return int(variables_.size()); }

  Array<float> operator[](int i) const {
    const Tensor& tensor = *variables_[i]->tensor();
    return {static_cast<float*>(tensor.data()), tensor.NumElements()};
  }

 private:
  // A tensor that was read from a variable shares its buffer, and must keep its values. Such a variable gets a copy.
  void Unshare(const Invocation& in) {
    std::vector<std::pair<Tensor*, Tensor>> copies;
    std::vector<Piece> pieces;
    for (int i = 0; i < count(); ++i) {
      Tensor* const own = variables_[i]->tensor();
      if (!own->NumElements() || own->RefCountIsOne()) continue;
      Tensor& copy = copies.emplace_back(own, Tensor()).second;
      Check(in.ctx->allocate_temp(tensorflow::DT_FLOAT, own->shape(), &copy));
      pieces.push_back({(*this)[i].data, static_cast<float*>(copy.data()), own->NumElements()});
    }
    if (!pieces.empty()) in.Run(in.core.copy, pieces.data(), int64_t(pieces.size()), nullptr);
    for (const auto& [own, copy] : copies) *own = copy;
  }

  std::vector<Reference<tensorflow::Var>> variables_;
// TensorFlow has deprecated this type, and yet its variables offer no other lock.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  std::vector<std::unique_lock<tensorflow::mutex>> locks_;
#pragma GCC diagnostic pop
};

struct ConcatenateOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"host_values", "host_zeroed"};

  void Invoke(Invocation& in) const override {
    const std::vector<Floats> arrays = in.Inputs<Floats, float>("values");
    const Array<float> from_host = in.HostInput<float>("host_values");
    const int64_t zeroed = in.HostScalar<int64_t>("host_zeroed");
    int64_t size = from_host.size;
    for (const Floats& array : arrays) size += array.count;
    float* next = in.Output<float>("joined", {size});
    std::vector<Piece> pieces;
    for (const Floats& array : arrays) {
      pieces.push_back({int64_t(pieces.size()) < zeroed ? nullptr : array.values, next, array.count});
      next += array.count;
    }
    const Piece last{from_host.data, next, from_host.size};
    in.Run(in.core.copy, pieces.data(), int64_t(pieces.size()), &last);
  }
};

struct AssignOp : CoreOp {
  using CoreOp::CoreOp;
  static constexpr auto kOnHost = {"variables"};

  void Invoke(Invocation& in) const override {
    const Variables variables(in);
    Array<float> rest = in.Input<float>("values");
    std::vector<Piece> pieces;
    for (int i = 0; i < variables.count(); ++i) {
      const Array<float> own = variables[i];
      Expect(own.size <= rest.size);
      pieces.push_back({rest.data, own.data, own.size});
      rest = {rest.data + own.size, rest.size - own.size};
    }
    Expect(!rest.size);
    in.Run(in.core.copy, pieces.data(), int64_t(pieces.size()), nullptr);
  }
};

struct CheckStepOp : CoreOp {
  explicit CheckStepOp(OpKernelConstruction* ctx)
      : CoreOp(ctx), totals(Attribute<int64_t>(ctx, "totals")), stops(Attribute<int64_t>(ctx, "stops")) {}
  static constexpr auto kOnHost = {"host_halted", "host_loss_factor"};

  void Invoke(Invocation& in) const override {
    const std::vector<Floats> gradients = in.Inputs<Floats, float>("gradients");
    const std::vector<Flags> checks = in.Inputs<Flags, bool>("failed");
    const Array<float> summary = in.Input<float>("summary");
    const StepChecks step{gradients.data(),
                          int64_t(gradients.size()),
                          checks.data(),
                          int64_t(checks.size()),
                          {summary.data, summary.size},
                          totals,
                          stops,
                          in.HostScalar<bool>("host_halted"),
                          in.HostScalar<float>("host_loss_factor")};
    in.Run(in.core.check_step, &step, in.Output<float>("scale", {}),
           in.Output<float>("verdict", {kVerdictFields + summary.size}));
  }

  const int64_t totals, stops;
};

struct StepDenseOp : CoreOp {
  explicit StepDenseOp(OpKernelConstruction* ctx)
      : CoreOp(ctx), rule(Attribute<std::string>(ctx, "rule")), states(int(Attribute<int64_t>(ctx, "states"))) {}
  static constexpr auto kOnHost = {"variables", "host_settings"};

  void Invoke(Invocation& in) const override {
    const Array<float> settings = in.HostInput<float>("host_settings"), scale = in.Input<float>("scale");
    const Variables variables(in);
    Expect(settings.size == kSettings && scale.size == 1 && states <= kMaxStates &&
           variables.count() % (1 + states) == 0);
    const std::vector<Floats> gradients = in.Inputs<Floats, float>("gradients");
    auto next = gradients.begin();
    Floats rest{nullptr, 0};
    std::vector<DenseWeight> weights;
    for (int i = 0; i < variables.count(); i += 1 + states) {
      const auto [values, size] = variables[i];
      while (!rest.count && next != gradients.end()) rest = *next++;
      Expect(size <= rest.count);
      const auto state = [&, size = size](int number) -> float* {
        if (number >= states) return nullptr;
        Expect(variables[i + 1 + number].size == size);
        return variables[i + 1 + number].data;
      };
      weights.push_back({values, state(0), state(1), rest.values, size});
      rest = {rest.values + size, rest.count - size};
    }
    Expect(!rest.count && std::all_of(next, gradients.end(), [](const Floats& array) { return !array.count; }));
    const Optimizer optimizer{rule.c_str(), settings.data};
    in.Run(in.core.step_dense, &optimizer, int64_t{states}, weights.data(), int64_t(weights.size()), scale.data);
  }

  const std::string rule;
  const int states;
};

}  // namespace densedemo
