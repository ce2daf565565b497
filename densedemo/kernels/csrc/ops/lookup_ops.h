// The ops of a lookup. Each describes its tensors as the core's features, and calls the core.
#pragma once

#include "../common/rules.h"
#include "requests.h"

namespace densedemo {

// The base of the ops that describe their tensors as features.
class FeatureOp : public CoreOp {
 public:
  explicit FeatureOp(OpKernelConstruction* ctx)
      : CoreOp(ctx),
        widths_(Attribute(ctx, "widths")),
        purpose_(Purpose(Attribute<int64_t>(ctx, "purpose"))),
        layout_(Attribute(ctx, "parts"), Attribute(ctx, "table_of"), Attribute(ctx, "bag_sizes"), widths_) {
    for (const std::string& name : Attribute<std::vector<std::string>>(ctx, "combiners")) {
      combiners_.push_back(name == "sum" ? Combiner::kSum : name == "mean" ? Combiner::kMean : Combiner::kSqrtn);
    }
  }

 protected:
  int64_t tables() const { return widths_.size(); }
  Batch BatchOf(const std::vector<Feature>& features) const {
    return {features.data(), int64_t(features.size()), tables(), purpose_};
  }

  // What the asking worker knows of the tables.
  std::vector<TableSpec> Specs(int64_t workers) const {
    std::vector<TableSpec> specs(tables());
    for (int t = 0; t < tables(); ++t) specs[t].width = widths_[t], specs[t].workers = workers;
    return specs;
  }

  // Returns the model's features, with their bags if the op takes those.
  template <typename T>
  Features Requested(const Invocation& in, const char* name, T* Feature::* member) const {
    Features features(in, layout_, name, member);
    if (!combiners_.empty()) features.AddBags(combiners_);
    return features;
  }

  static Segments SegmentsOf(const Invocation& in, const std::vector<int64_t>& widths, int i = 0) {
    const tensorflow::TensorShape& shape = in.DimensionsOf("host_counts", i);
    const auto [counts, size] = in.HostInput<int64_t>("host_counts", i);
    Expect(shape.dims() == 3 && shape.dim_size(0) > 0 && shape.dim_size(1) == 2 &&
           size_t(shape.dim_size(2)) == widths.size() &&
           std::all_of(counts, counts + size, [](int64_t n) { return n >= 0; }));
    const Segments segments(counts, shape.dim_size(0), widths);
    for (const Segment& segment : segments.all) Expect(segment.size.keys() >= segment.size.vectors);
    return segments;
  }

  // Returns the features of an exchange, from the inputs `keys` and `found`. `rows` may be null.
  std::vector<Feature> ReceivedAndFound(const Invocation& in, int64_t* rows) const {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> keys = in.Input<int64_t>("keys"), found = in.Input<int64_t>("found");
    Expect(keys.size == segments.words && found.size == segments.words);
    std::vector<Feature> features;
    Received{keys.data, found.data, rows, nullptr}.AppendTo(features, segments);
    return features;
  }

  void InsertMissing(Invocation& in, const std::vector<Feature>& features) const {
    const Batch batch = BatchOf(features);
    in.Run(in.core.insert_missing, in.Shards(Access::kChange, widths_).data(), &batch,
           in.Output<float>("refusals", {tables(), kRefusals}));
  }

  void UndoInsert(Invocation& in, const std::vector<Feature>& features) const {
    if (!in.HostScalar<bool>("host_when")) return;
    const std::vector<Shard*> shards = in.Shards(Access::kChange, widths_);
    for (const Feature& feature : features) {
      if (in.Grows(feature.table))
        in.Run(in.core.erase, shards[feature.table], feature.keys, feature.found, feature.count);
    }
  }

  const std::vector<int64_t> widths_;

 private:
  const Purpose purpose_;
  const RequestLayout layout_;
  std::vector<Combiner> combiners_;
};

// An op that knows where the tables' keys go.
struct PlacingOp : FeatureOp {
  explicit PlacingOp(OpKernelConstruction* ctx) : FeatureOp(ctx), specs(Specs(Attribute<int64_t>(ctx, "workers"))) {
    const auto read = [&](const char* name, auto member) {
      const std::vector<int64_t> values = Attribute(ctx, name);
      OP_REQUIRES(ctx, values.size() == specs.size(),
                  absl::InvalidArgumentError(std::string(name) + " does not fit the tables"));
      for (int t = 0; t < tables(); ++t) specs[t].*member = std::decay_t<decltype(specs[t].*member)>(values[t]);
    };
    read("placements", &TableSpec::placement);
    read("first_owners", &TableSpec::first_owner);
    read("owners", &TableSpec::owners);
    read("lowest_keys", &TableSpec::lowest_key);
    read("highest_keys", &TableSpec::highest_key);
    read("vector_bytes", &TableSpec::vector_bytes);
    for (const TableSpec& spec : specs) {
      OP_REQUIRES(ctx, spec.first_owner >= 0 && spec.owners > 0 && spec.first_owner + spec.owners <= spec.workers,
                  absl::InvalidArgumentError("a table's owners are no workers"));
    }
  }

  std::vector<TableSpec> specs;
};

struct RouteOp : PlacingOp {
  using PlacingOp::PlacingOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Allocate("positions", &Feature::positions);
    int64_t words = 0;
    for (const Feature& feature : features.all) words += feature.count * (specs[feature.table].vector_bytes ? 2 : 1);
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.route, specs.data(), &batch, in.Output<int64_t>("words", {words}),
           in.Output<int64_t>("counts", {specs[0].workers, 2, tables()}), in.Output<int64_t>("bounds", {tables(), 2}));
  }
};

struct DensifyOp : PlacingOp {
  using PlacingOp::PlacingOp;
  static constexpr auto kOnHost = {"host_counts"};

  void Invoke(Invocation& in) const override {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> words = in.Input<int64_t>("keys");
    const Array<float> sums = in.Input<float>("sums");
    Expect(words.size >= segments.words && sums.size == segments.floats);
    std::vector<Feature> features;
    Received{words.data, nullptr, nullptr, sums.data}.AppendTo(features, segments);
    const Batch batch = BatchOf(features);
    in.Run(in.core.densify, specs.data(), &batch,
           in.Output<float>("dense", {DenseLayout(specs.data(), tables()).floats}));
  }
};

struct ExpandOp : FeatureOp {
  using FeatureOp::FeatureOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "positions", &Feature::positions);
    features.AllocateVectors();
    const Batch batch = BatchOf(features.all);
    const Array<float> reply = in.Input<float>("reply");
    in.Run(in.core.expand, Specs(1).data(), &batch, reply.data, reply.size);
  }
};

struct ReduceGradientsOp : FeatureOp {
  using FeatureOp::FeatureOp;
  static constexpr auto kOnHost = {"host_counts"};

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "positions", &Feature::positions);
    features.ReadGradients();
    const Batch batch = BatchOf(features.all);
    float* const sums = in.Output<float>("sums", {SegmentsOf(in, widths_).floats});
    in.Run(in.core.reduce_gradients, Specs(in.DimensionsOf("host_counts").dim_size(0)).data(), &batch,
           in.HostInput<int64_t>("host_counts").data, sums);
  }
};

// An owner's op on the keys that workers have sent.
struct ReceivedOp : FeatureOp {
  using FeatureOp::FeatureOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counts"};
};

struct LookupOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> keys = in.Input<int64_t>("keys");
    Expect(keys.size == segments.words);
    std::vector<Feature> features;
    Received{keys.data, nullptr, in.Output<int64_t>("rows", {keys.size}), in.Output<float>("reply", {segments.floats})}
        .AppendTo(features, segments);
    const Batch batch = BatchOf(features);
    in.Run(in.core.lookup, in.Shards(Access::kRead, widths_).data(), &batch, nullptr);
  }
};

struct PrefetchOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override {
    const Segments segments = SegmentsOf(in, widths_);
    const Array<int64_t> keys = in.Input<int64_t>("keys");
    Expect(keys.size == segments.words);
    std::vector<Feature> features;
    Received{keys.data, nullptr, nullptr, nullptr}.AppendTo(features, segments);
    const Batch batch = BatchOf(features);
    in.Run(in.core.prefetch, in.Shards(Access::kRead, widths_).data(), &batch);
  }
};

struct InsertMissingOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;

  void Invoke(Invocation& in) const override {
    InsertMissing(in, ReceivedAndFound(in, in.Output<int64_t>("rows", {in.Input<int64_t>("keys").size})));
  }
};

struct UndoInsertOp : ReceivedOp {
  using ReceivedOp::ReceivedOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counts", "host_when"};

  void Invoke(Invocation& in) const override { UndoInsert(in, ReceivedAndFound(in, nullptr)); }
};

// A lone worker's op on its own requests.
struct LocalOp : FeatureOp {
  using FeatureOp::FeatureOp;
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

struct LocalPrefetchOp : LocalOp {
  using LocalOp::LocalOp;

  void Invoke(Invocation& in) const override {
    const Features features = Requested(in, "keys", &Feature::keys);
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.prefetch, in.Shards(Access::kRead, widths_).data(), &batch);
  }
};

struct LocalInsertMissingOp : LocalOp {
  using LocalOp::LocalOp;

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Read("found", &Feature::found);
    features.Allocate("rows", &Feature::rows);
    InsertMissing(in, features.all);
  }
};

struct LocalUndoInsertOp : LocalOp {
  using LocalOp::LocalOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_when"};

  void Invoke(Invocation& in) const override {
    Features features = Requested(in, "keys", &Feature::keys);
    features.Read("found", &Feature::found);
    UndoInsert(in, features.all);
  }
};

struct UpdateOp : ReceivedOp {
  explicit UpdateOp(OpKernelConstruction* ctx)
      : ReceivedOp(ctx),
        rules(Attribute<std::vector<std::string>>(ctx, "rules")),
        rule_of(Attribute(ctx, "rule_of")),
        members(Attribute(ctx, "members")),
        member_widths(Attribute(ctx, "member_widths")) {}
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_counts", "host_settings"};

  void Invoke(Invocation& in) const override {
    in.core.await_writer();
    Features features = Requested(in, "rows", &Feature::rows);
    features.Read("keys", &Feature::keys);
    features.ReadGradients();
    AddReceived(in, features.all);
    const Array<float> settings = in.HostInput<float>("host_settings"), scale = in.Input<float>("scale");
    Expect(settings.size == kSettings * int64_t(rules.size()) && scale.size == 1 &&
           int64_t(rule_of.size()) == tables());
    std::vector<Optimizer> optimizers;
    for (const int64_t number : rule_of) {
      Expect(number >= 0 && number < int64_t(rules.size()));
      optimizers.push_back({rules[number].c_str(), settings.data + number * kSettings});
    }
    const Batch batch = BatchOf(features.all);
    in.Run(in.core.update, in.Shards(Access::kChange, widths_).data(), optimizers.data(), &batch, scale.data);
  }

  void AddReceived(const Invocation& in, std::vector<Feature>& features) const {
    size_t first = 0;
    for (int i = 0; i < in.Count("host_counts"); ++i) {
      const tensorflow::TensorShape& shape = in.DimensionsOf("host_counts", i);
      const size_t end = first + (shape.dims() == 3 ? shape.dim_size(2) : 0);
      Expect(end <= members.size() && members.size() == member_widths.size());
      for (size_t j = first; j < end; ++j) {
        Expect(members[j] < 0 || (members[j] < tables() && widths_[members[j]] == member_widths[j]));
      }
      const Segments segments = SegmentsOf(in, {member_widths.begin() + first, member_widths.begin() + end}, i);
      const Array<int64_t> words = in.Input<int64_t>("received_keys", i), rows = in.Input<int64_t>("received_rows", i);
      const Array<float> gradients = in.Input<float>("received_gradients", i);
      Expect(words.size == segments.words && rows.size == segments.words && gradients.size == segments.floats);
      Received{words.data, nullptr, rows.data, gradients.data}.AppendTo(features, segments, members.data() + first);
      first = end;
    }
  }

  const std::vector<std::string> rules;
  const std::vector<int64_t> rule_of, members, member_widths;
};

struct RewindClocksOp : FeatureOp {
  using FeatureOp::FeatureOp;
  static constexpr auto kOnHost = {"shard_group", "shard_order", "host_when"};

  void Invoke(Invocation& in) const override {
    if (!in.HostScalar<bool>("host_when")) return;
    for (Shard* shard : in.Shards(Access::kChange, widths_)) {
      int64_t clock;
      in.Run(in.core.clock, shard, &clock);
      in.Run(in.core.set_clock, shard, clock - 1);
    }
  }
};

struct BagFactorsOp : FeatureOp {
  using FeatureOp::FeatureOp;

  void Invoke(Invocation& in) const override {
    const std::vector<Feature> features = Requested(in, "keys", &Feature::keys).all;
    Expect(features.size() == 1);
    in.Run(in.core.bag_factors, &features[0], in.Output<float>("factors", {features[0].bags}));
  }
};

}  // namespace densedemo
