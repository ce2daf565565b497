// The ops, and the shapes of their outputs. Each wraps the function of common/core.h with its name.
//
// `core` says whose kernels run. Shards, and arguments whose names start with `host_`, are in host
// memory even on a GPU. Positions are uint32, because TensorFlow keeps int32 tensors on the host.
#pragma once

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

#include "requests.h"

namespace densedemo::shapes {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::NoOutputs;
using tensorflow::shape_inference::ScalarShape;
using tensorflow::shape_inference::ShapeHandle;
using tensorflow::shape_inference::UnchangedShape;
constexpr int64_t kUnknown = InferenceContext::kUnknownDim;

// Gives the output `name` the shapes of the input `like`.
inline absl::Status Like(InferenceContext* c, const char* name, const char* like) {
  std::vector<ShapeHandle> shapes;
  TF_RETURN_IF_ERROR(c->input(like, &shapes));
  return c->set_output(name, shapes);
}

// Gives the output `name` a vector for each tensor of the input `like`.
inline absl::Status FlatLike(InferenceContext* c, const char* name, const char* like) {
  std::vector<ShapeHandle> shapes;
  TF_RETURN_IF_ERROR(c->input(like, &shapes));
  for (ShapeHandle& shape : shapes) shape = c->Vector(kUnknown);
  return c->set_output(name, shapes);
}

// Gives the output `name` a row of `columns` for each table.
inline absl::Status ByTable(InferenceContext* c, const char* name, int64_t columns) {
  std::vector<int64_t> widths;
  TF_RETURN_IF_ERROR(c->GetAttr("widths", &widths));
  return c->set_output(name, {c->Matrix(int64_t(widths.size()), columns)});
}

inline absl::Status Vectors(InferenceContext* c) {
  std::vector<int64_t> parts, tables, bag_sizes, widths;
  TF_RETURN_IF_ERROR(c->GetAttr("parts", &parts));
  TF_RETURN_IF_ERROR(c->GetAttr("table_of", &tables));
  TF_RETURN_IF_ERROR(c->GetAttr("bag_sizes", &bag_sizes));
  TF_RETURN_IF_ERROR(c->GetAttr("widths", &widths));
  const RequestLayout layout(parts, tables, bag_sizes, widths);
  if (!layout.is_sound) return absl::InvalidArgumentError("the requests do not fit the tables");
  std::vector<ShapeHandle> shapes;
  for (const RequestLayout::Whole& request : layout.requests) shapes.push_back(c->Matrix(kUnknown, request.width));
  return c->set_output("vectors", shapes);
}

inline absl::Status Flat(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(kUnknown));
  return absl::OkStatus();
}

template <int64_t kLength>
absl::Status VectorOf(InferenceContext* c) {
  c->set_output(0, c->Vector(kLength));
  return absl::OkStatus();
}

inline absl::Status Read(InferenceContext* c) {
  c->set_output(0, c->Vector(kUnknown));
  c->set_output(1, c->Matrix(kUnknown, kUnknown));
  return absl::OkStatus();
}

inline absl::Status Route(InferenceContext* c) {
  int64_t workers;
  std::vector<int64_t> widths;
  TF_RETURN_IF_ERROR(c->GetAttr("workers", &workers));
  TF_RETURN_IF_ERROR(c->GetAttr("widths", &widths));
  TF_RETURN_IF_ERROR(c->set_output("words", {c->Vector(kUnknown)}));
  TF_RETURN_IF_ERROR(c->set_output("counts", {c->MakeShape({workers, 2, int64_t(widths.size())})}));
  TF_RETURN_IF_ERROR(ByTable(c, "bounds", 2));
  return FlatLike(c, "positions", "keys");
}

inline absl::Status LocalLookup(InferenceContext* c) {
  TF_RETURN_IF_ERROR(Vectors(c));
  TF_RETURN_IF_ERROR(ByTable(c, "bounds", 2));
  return FlatLike(c, "rows", "keys");
}

inline absl::Status InsertMissing(InferenceContext* c) {
  TF_RETURN_IF_ERROR(ByTable(c, "refusals", kRefusals));
  return FlatLike(c, "rows", "keys");
}

inline absl::Status CheckStep(InferenceContext* c) {
  c->set_output(0, c->Scalar());
  c->set_output(1, c->Vector(kUnknown));
  return absl::OkStatus();
}

inline absl::Status PairwiseDots(InferenceContext* c) {
  c->set_output(0, c->Matrix(c->Dim(c->input(0), 0), kUnknown));
  return absl::OkStatus();
}

inline absl::Status PairwiseDotsGradient(InferenceContext* c) { return Like(c, "gradients", "vectors"); }

#define DD_OP(name, shape) \
  REGISTER_OP("DenseDemo" #name).Attr("core: {'native', 'cuda', 'cuda-emulated'}").SetShapeFn(shape)
#define DD_TABLES Attr("widths: list(int) >= 1")
#define DD_PURPOSE Attr("purpose: int >= 0 = 0")  // as in core.h
// Groups may overlap. All of a worker's ops take the same `shard_order`, so TensorFlow keeps them in program order.
#define DD_SHARDS Input("shard_group: resource").Input("shard_order: resource").DD_TABLES
// Request i packs parts[i] features, as requests.h describes. `table_of` and `bag_sizes` are by feature.
#define DD_REQUESTS \
  Attr("requests: int >= 0").Attr("parts: list(int)").Attr("table_of: list(int)").Attr("bag_sizes: list(int)")
// The fields of TableSpec that say where keys go.
#define DD_PLACEMENTS                  \
  Attr("workers: int >= 1")            \
      .Attr("placements: list(int)")   \
      .Attr("first_owners: list(int)") \
      .Attr("owners: list(int)")       \
      .Attr("lowest_keys: list(int)")  \
      .Attr("highest_keys: list(int)") \
      .Attr("vector_bytes: list(int)")
// A feature with a bag size of 0 has splits. Empty weights are all 1.
#define DD_BAGS \
  Input("splits: requests * int64").Input("weights: requests * float").Attr("combiners: list({'sum', 'mean', 'sqrtn'})")

// `host_spec` is the integer fields of TableSpec, in order, and `host_cache` those of CacheSpec, or empty.
DD_OP(Create, ScalarShape)
    .Input("host_spec: int64")
    .Input("host_unit: float")
    .Input("host_cache: int64")
    .Input("host_folder: uint8")
    .Output("shard: resource")
    .SetIsStateful();
DD_OP(ResetState, NoOutputs).Input("shard: resource").Input("host_widths: int64").Input("host_fill: float");
DD_OP(Clear, NoOutputs).Input("shard: resource");
DD_OP(CheckCache, NoOutputs).Input("shard: resource");
DD_OP(Reseed, NoOutputs).Input("shard: resource").Input("host_seed: int64").Input("host_unit: float");
DD_OP(RowCount, ScalarShape).Input("shard: resource").Output("host_count: int64");
// `host_part` is the matrix, its width, the first row and the number of rows.
DD_OP(Read, Read).Input("shard: resource").Input("host_part: int64").Output("keys: int64").Output("values: float");
// `host_matrix` is the matrix and its width.
DD_OP(Find, Read)
    .Input("shard: resource")
    .Input("host_matrix: int64")
    .Input("keys: int64")
    .Output("found: bool")
    .Output("values: float");
DD_OP(Write, NoOutputs)
    .Input("shard: resource")
    .Input("host_matrix: int64")
    .Input("rows: int64")
    .Input("values: float");
DD_OP(Erase, NoOutputs).Input("shard: resource").Input("keys: int64");
// These take a group of one shard, so that they keep their place among a worker's ops.
DD_OP(Clock, ScalarShape).DD_SHARDS.Output("host_clock: int64");
DD_OP(SetClock, NoOutputs).DD_SHARDS.Input("host_clock: int64");
DD_OP(TrackAccess, NoOutputs).DD_SHARDS;
DD_OP(Counters, VectorOf<kCounters + 1>).DD_SHARDS.Output("host_counters: int64");
DD_OP(TakeUpdateSums, tensorflow::shape_inference::UnknownShape).DD_SHARDS.Output("host_sums: double");
DD_OP(TakeCacheCounts, tensorflow::shape_inference::UnknownShape).DD_SHARDS.Output("host_counts: int64");
DD_OP(Histogram, VectorOf<kDigits + 2>)
    .DD_SHARDS.Attr("waiting: bool")
    .Input("host_place: int64")
    .Input("host_rank: int64")
    .Output("host_counts: int64");
DD_OP(Evict, NoOutputs).DD_SHARDS.Attr("waiting: bool").Input("host_rank: int64");
// `host_sizes` are the last arguments of dd_snapshot, and the first of dd_read_snapshot.
DD_OP(Snapshot, NoOutputs).Input("shard: resource").Input("host_wanted: bool").Input("host_sizes: int64");
DD_OP(ReadSnapshot, tensorflow::shape_inference::UnknownShape)
    .Input("shard: resource")
    .Input("host_sizes: int64")
    .Output("host_count: int64")
    .Output("host_rows: int64")
    .Output("host_keys: int64")
    .Output("host_values: float");
DD_OP(Group, ScalarShape)
    .Attr("count: int >= 0")
    .Input("shards: count * resource")
    .Output("shard_group: resource")
    .SetIsStateful();

DD_OP(UnpackKeys, Flat).Attr("bag_sizes: list(int) >= 1").Input("packed: int64").Output("keys: int64");

// `words` is as long as it may have to be, and filled as far as `counts` says.
DD_OP(Route, Route)
    .DD_TABLES.DD_PLACEMENTS.DD_REQUESTS.Input("keys: requests * int64")
    .DD_BAGS.Output("words: int64")
    .Output("counts: int64")
    .Output("bounds: int64")
    .Output("positions: requests * uint32");

DD_OP(Expand, Vectors)
    .DD_TABLES.DD_REQUESTS.Input("positions: requests * uint32")
    .DD_BAGS.Input("reply: float")
    .Output("vectors: requests * float");

DD_OP(ReduceGradients, Flat)
    .DD_TABLES.DD_REQUESTS.Input("positions: requests * uint32")
    .DD_BAGS.Input("gradients: requests * float")
    .Input("host_counts: int64")
    .Output("sums: float");

// Takes the words of Route and the sums of ReduceGradients.
DD_OP(Densify, Flat)
    .DD_TABLES.DD_PLACEMENTS.Input("keys: int64")
    .Input("sums: float")
    .Input("host_counts: int64")
    .Output("dense: float");

// dd_lookup and dd_insert_missing come in two forms: for keys that workers have sent, and for a lone worker's features.
DD_OP(Lookup, Flat)
    .DD_PURPOSE.DD_SHARDS.Input("keys: int64")
    .Input("host_counts: int64")
    .Output("reply: float")
    .Output("rows: int64");

DD_OP(InsertMissing, InsertMissing)
    .DD_SHARDS.Input("keys: int64")
    .Input("host_counts: int64")
    .Input("found: int64")
    .Output("rows: int64")
    .Output("refusals: float");

DD_OP(LocalLookup, LocalLookup)
    .DD_PURPOSE.DD_SHARDS.DD_REQUESTS.Input("keys: requests * int64")
    .DD_BAGS.Output("vectors: requests * float")
    .Output("rows: requests * int64")
    .Output("bounds: int64");

DD_OP(LocalInsertMissing, InsertMissing)
    .DD_PURPOSE.DD_SHARDS.DD_REQUESTS.Input("keys: requests * int64")
    .Input("found: requests * int64")
    .Output("rows: requests * int64")
    .Output("refusals: float");

DD_OP(Prefetch, NoOutputs).DD_SHARDS.Input("keys: int64").Input("host_counts: int64");
DD_OP(LocalPrefetch, NoOutputs).DD_SHARDS.DD_REQUESTS.Input("keys: requests * int64");
// These two undo the insertion of missing rows, by dd_erase, if `host_when` is true.
DD_OP(UndoInsert, NoOutputs)
    .DD_SHARDS.Input("keys: int64")
    .Input("host_counts: int64")
    .Input("found: int64")
    .Input("host_when: bool");
DD_OP(LocalUndoInsert, NoOutputs)
    .DD_SHARDS.DD_REQUESTS.Input("keys: requests * int64")
    .Input("found: requests * int64")
    .Input("host_when: bool");

// Takes both forms at once. `members` lists, exchange after exchange, which of the shards each column of
// its `host_counts` is for, or -1 to leave it out; `member_widths` has those columns' widths.
DD_OP(Update, NoOutputs)
    .DD_SHARDS
    .Attr("rules: list(string)")  // `host_settings` has the settings of each
    .Attr("rule_of: list(int)")   // by table
    .Input("host_settings: float")
    .Input("scale: float")
    .DD_REQUESTS.Input("keys: requests * int64")
    .Input("rows: requests * int64")
    .DD_BAGS.Input("gradients: requests * float")
    .Attr("exchanges: int >= 0")
    .Attr("members: list(int)")
    .Attr("member_widths: list(int)")
    .Input("received_keys: exchanges * int64")
    .Input("received_rows: exchanges * int64")
    .Input("received_gradients: exchanges * float")
    .Input("host_counts: exchanges * int64");

// If `host_when` is true, turns the shards' clocks back by the step that an Update has skipped.
DD_OP(RewindClocks, NoOutputs).DD_SHARDS.Input("host_when: bool");

// Joins all floats of `values` and then of `host_values`, with zeros in place of the first `host_zeroed` tensors.
DD_OP(Concatenate, Flat)
    .Attr("count: int >= 0")
    .Input("values: count * float")
    .Input("host_values: float")
    .Input("host_zeroed: int64")
    .Output("joined: float");

// The reverse of Concatenate: the variables get the floats of `values` in turn.
DD_OP(Assign, NoOutputs).Attr("count: int >= 1").Input("variables: count * resource").Input("values: float");

DD_OP(CheckStep, CheckStep)
    .Attr("count: int >= 0")
    .Attr("checks: int >= 0")
    .Attr("totals: int >= 0")
    .Attr("stops: int >= 0")
    .Input("gradients: count * float")
    .Input("failed: checks * bool")
    .Input("summary: float")
    .Input("host_halted: bool")
    .Input("host_loss_factor: float")
    .Output("scale: float")
    .Output("verdict: float");

// `variables` has each weight followed by its `states`. Each of `gradients` has those of one or more weights in turn.
DD_OP(StepDense, NoOutputs)
    .Attr("rule: string")
    .Attr("states: int >= 0")
    .Attr("count: int >= 1")
    .Attr("arrays: int >= 1")
    .Input("variables: count * resource")
    .Input("gradients: arrays * float")
    .Input("host_settings: float")
    .Input("scale: float");

DD_OP(AllFinite, ScalarShape).Attr("count: int >= 1").Input("values: count * float").Output("verdict: float");

// Takes one feature.
DD_OP(BagFactors, Flat).DD_TABLES.DD_REQUESTS.Input("keys: requests * int64").DD_BAGS.Output("factors: float");

// Both kinds of 16-bit float travel as float16, which every back end takes.
DD_OP(Narrow, UnchangedShape).Attr("wire: {'float16', 'bfloat16'}").Input("values: float").Output("bits: half");
DD_OP(Widen, UnchangedShape).Attr("wire: {'float16', 'bfloat16'}").Input("bits: half").Output("values: float");

DD_OP(PairwiseDots, PairwiseDots).Attr("count: int >= 1").Input("vectors: count * float").Output("dots: float");
DD_OP(PairwiseDotsGradient, PairwiseDotsGradient)
    .Attr("count: int >= 1")
    .Input("vectors: count * float")
    .Input("upstream: float")
    .Output("gradients: count * float");

// The fused layers all have the one signature of common/layers.h. The caller sets the results' shapes.
#define DD_LAYER_OP(name)                                \
  DD_OP(name, tensorflow::shape_inference::UnknownShape) \
      .Attr("count: int >= 1")                           \
      .Attr("result_count: int >= 1")                    \
      .Attr("option: float")                             \
      .Attr("rate: float")                               \
      .Input("operands: count * float")                  \
      .Input("splits: int64")                            \
      .Input("integers: int64")                          \
      .Output("results: result_count * float");
#define DD_BOTH_OPS(name) DD_LAYER_OP(name) DD_LAYER_OP(name##Gradient)
DD_LAYERS(DD_BOTH_OPS)

}  // namespace densedemo::shapes
