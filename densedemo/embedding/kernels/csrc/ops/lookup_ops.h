// The ops of a lookup. Each describes its tensors as the core's features, and calls the core.
#pragma once

#include "../common/rules.h"
#include "requests.h"

namespace densedemo {

class LookupOp : public CoreOp {
 public:
  explicit LookupOp(OpKernelConstruction* ctx)
      : CoreOp(ctx),
        widths_(Attribute(ctx, "widths")),
        layout_(Attribute(ctx, "parts"), Attribute(ctx, "table_of"), Attribute(ctx, "bag_sizes"), widths_) {
    for (const std::string& name : Attribute<std::vector<std::string>>(ctx, "combiners")) {
      combiners_.push_back(name == "sum" ? Combiner::kSum : name == "mean" ? Combiner::kMean : Combiner::kSqrtn);
    }
  }

 protected:
  int64_t tables() const { return widths_.size(); }
  Batch BatchOf(const std::vector<Feature>& features) const {
    return {features.data(), int64_t(features.size()), tables()};
  }

  // What the asking worker knows of the tables.
  std::vector<TableSpec> Specs(int64_t workers) const {
    std::vector<TableSpec> specs(tables());
    for (int t = 0; t < tables(); ++t) specs[t].width = widths_[t], specs[t].workers = workers;
    return specs;
  }

  // The model's features, in their bags if the op has those.
  template <typename T>
  Features Requested(const Invocation& in, const char* name, T* Feature::* member) const {
    Features features(in, layout_, name, member);
    if (!combiners_.empty()) features.AddBags(combiners_);
    return features;
  }

  static Segments SegmentsOf(const Invocation& in, const std::vector<int64_t>& widths, int i = 0) {
    const auto [workers, columns] = in.ShapeOf("host_counts", i);
    const auto [counts, size] = in.HostInput<int64_t>("host_counts", i);
    Expect(workers > 0 && size_t(columns) == widths.size() &&
           std::all_of(counts, counts + size, [](int64_t n) { return n >= 0; }));
    return Segments(counts, workers, widths);
  }

  // The inputs `keys` and `found` of an exchange. `rows` may be null.
  std::vector<Feature> ReceivedAndFound(const Invocation& in, int64_t* rows) const {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> keys = in.Input<int64_t>("keys"), found = in.Input<int64_t>("found");
    Expect(keys.size == segments.keys && found.size == segments.keys);
    std::vector<Feature> features;
    Received{keys.data, found.data, rows, nullptr}.AppendTo(features, segments);
    return features;
  }

  void Claim(Invocation& in, const std::vector<Feature>& features) const {
    const Batch batch = BatchOf(features);
    in.Run(in.core.claim, in.Shards(Access::kChange, widths_).data(), &batch,
           in.Output<float>("refusals", {tables(), kRefusals}));
  }

  void Discard(Invocation& in, const std::vector<Feature>& features) const {
    const std::vector<Shard*> shards = in.Shards(Access::kChange, widths_);
    for (const Feature& feature : features) {
      if (in.Grows(feature.table))
        in.Run(in.core.erase, shards[feature.table], feature.keys, feature.found, feature.count);
    }
  }

  const std::vector<int64_t> widths_;

 private:
  const RequestLayout layout_;
  std::vector<Combiner> combiners_;
};

struct RouteOp : LookupOp {
  explicit RouteOp(OpKernelConstruction* ctx) : LookupOp(ctx), specs(Specs(Attribute<int64_t>(ctx, "workers"))) {
    const std::vector<int64_t> lowest = Attribute(ctx, "lowest_keys"), highest = Attribute(ctx, "highest_keys");
    OP_REQUIRES(ctx, lowest.size() == specs.size() && highest.size() == specs.size(),
                absl::InvalidArgumentError("every table needs a lowest and a highest key"));
    for (int t = 0; t < tables(); ++t) specs[t].lowest_key = lowest[t], specs[t].highest_key = highest[t];
  }

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Allocate("positions", &Feature::positions);
    int64_t keys = 0;
    for (const Feature& feature : features.all) keys += feature.count;
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.route, specs.data(), &batch, in.Output<int64_t>("distinct", {keys}),
           in.Output<int64_t>("counts", {specs[0].workers, tables()}), in.Output<int64_t>("bounds", {tables(), 2}));
  }

  std::vector<TableSpec> specs;
};

struct ExpandOp : LookupOp {
  using LookupOp::LookupOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "positions", &Feature::positions);
    features.AllocateVectors();
    const Batch batch = BatchOf(features.all);
    const Array<float> reply = in.Input<float>("reply");
    in.Run(in.core.expand, Specs(1).data(), &batch, reply.data, reply.size);
  }
};

struct CollapseOp : LookupOp {
  using LookupOp::LookupOp;
  static constexpr auto kOnHost = {"host_counts"};

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "positions", &Feature::positions);
    features.ReadGradients();
    const Batch batch = BatchOf(features.all);
    float* const sums = in.Output<float>("sums", {SegmentsOf(in, widths_).floats});
    in.Run(in.core.collapse, Specs(in.ShapeOf("host_counts").first).data(), &batch,
           in.HostInput<int64_t>("host_counts").data, sums);
  }
};

// An owner's op on the keys that workers have sent.
struct ReceivedOp : LookupOp {
  using LookupOp::LookupOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counts"};
};

struct ServeOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> keys = in.Input<int64_t>("keys");
    Expect(keys.size == segments.keys);
    std::vector<Feature> features;
    Received{keys.data, nullptr, in.Output<int64_t>("rows", {keys.size}), in.Output<float>("reply", {segments.floats})}
        .AppendTo(features, segments);
    const Batch batch = BatchOf(features);
    in.Run(in.core.lookup, in.Shards(Access::kRead, widths_).data(), &batch, nullptr);
  }
};

struct ClaimOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override {
    Claim(in, ReceivedAndFound(in, in.Output<int64_t>("rows", {in.Input<int64_t>("keys").size})));
  }
};

struct DiscardOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override { Discard(in, ReceivedAndFound(in, nullptr)); }
};

// A lone worker's op on its own requests.
struct LocalOp : LookupOp {
  using LookupOp::LookupOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order"};
};

struct LocalLookupOp : LocalOp {
  using LocalOp::LocalOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.AllocateVectors();
    features.Allocate("rows", &Feature::rows);
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.lookup, in.Shards(Access::kRead, widths_).data(), &batch,
           in.Output<int64_t>("bounds", {tables(), 2}));
  }
};

struct LocalClaimOp : LocalOp {
  using LocalOp::LocalOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Read("found", &Feature::found);
    features.Allocate("rows", &Feature::rows);
    Claim(in, features.all);
  }
};

struct LocalDiscardOp : LocalOp {
  using LocalOp::LocalOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Read("found", &Feature::found);
    Discard(in, features.all);
  }
};

struct UpdateOp : ReceivedOp {
  explicit UpdateOp(OpKernelConstruction* ctx)
      : ReceivedOp(ctx), rule(Attribute<std::string>(ctx, "rule")), members(Attribute(ctx, "members")) {}

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "rows", &Feature::rows);
    features.ReadGradients();
    AddReceived(in, features.all);
    const Array<float> settings = in.Input<float>("settings");
    Expect(settings.size == sizeof(Step) / sizeof(float));
    const std::vector<Optimizer> optimizers(tables(), {rule.c_str(), settings.data});
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.update, in.Shards(Access::kChange, widths_).data(), optimizers.data(), &batch);
  }

  void AddReceived(const Invocation& in, std::vector<Feature>& features) const {
    size_t first = 0;
    for (int i = 0; i < in.Count("host_counts"); ++i) {
      std::vector<int64_t> widths(in.ShapeOf("host_counts", i).second);
      for (size_t j = 0; j < widths.size(); ++j) {
        Expect(first + j < members.size() && uint64_t(members[first + j]) < widths_.size());
        widths[j] = widths_[members[first + j]];
      }
      const Segments segments = SegmentsOf(in, widths, i);
      const Array<int64_t> rows = in.Input<int64_t>("received_rows", i);
      const Array<float> gradients = in.Input<float>("received_gradients", i);
      Expect(rows.size == segments.keys && gradients.size == segments.floats);
      Received{nullptr, nullptr, rows.data, gradients.data}.AppendTo(features, segments, members.data() + first);
      first += widths.size();
    }
  }

  const std::string rule;
  const std::vector<int64_t> members;
};

struct BagFactorsOp : LookupOp {
  using LookupOp::LookupOp;

  void Invoke(Invocation& in) const override {
    const std::vector<Feature> features = Requested(in, "keys", &Feature::keys).all;
    Expect(features.size() == 1);
    in.Run(in.core.bag_factors, &features[0], in.Output<float>("factors", {features[0].bags}));
  }
};

}  // namespace densedemo
