// Runs TensorFlow's own lowering, placer and Grappler on a traced function, for GPUs that are only names.
#include <fstream>
#include <map>
#include <sstream>

#include "tensorflow/core/common_runtime/device_set.h"
#include "tensorflow/core/common_runtime/optimize_function_graph_utils.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/memory_types.h"
#include "tensorflow/core/grappler/optimizers/meta_optimizer.h"
#include "tensorflow/core/public/session_options.h"

namespace tensorflow {
namespace {

const std::string kTask = "/job:localhost/replica:0/task:0";

class NamedGpu : public Device {
 public:
  explicit NamedGpu(int number) : Device(nullptr, AttributesOf(number)) {}
  absl::Status Sync() override { return absl::OkStatus(); }
  Allocator* GetAllocator(AllocatorAttributes) override { return nullptr; }

 private:
  static DeviceAttributes AttributesOf(int number) {
    DeviceAttributes attributes;
    attributes.set_name(kTask + "/device:GPU:" + std::to_string(number));
    attributes.set_device_type(DEVICE_GPU);
    return attributes;
  }
};

// Writes a line for each op: its name, type and device, a letter (Host or Device) for each input and each
// output, the sources of its inputs, and the argument that each of those letters belongs to.
absl::Status Describe(const OptimizedFunctionGraphInfo& placed, std::ostream& out) {
  for (const Node* node : placed.function_graph->op_nodes()) {
    const std::string device = node->assigned_device_name().substr(kTask.size() + sizeof("/device"));
    const bool on_gpu = device[0] == 'G';
    MemoryTypeVector memories[2];
    TF_RETURN_IF_ERROR(
        MemoryTypesForNode(&placed.lib_def, on_gpu ? DEVICE_GPU : DEVICE_CPU, node->def(), memories, memories + 1));
    out << node->name() << '\t' << node->type_string() << '\t' << device << '\t';
    for (const MemoryTypeVector& side : memories) {
      for (MemoryType memory : side) out << (on_gpu && memory == DEVICE_MEMORY ? 'D' : 'H');
      out << '\t';
    }
    std::vector<const Edge*> edges;
    TF_RETURN_IF_ERROR(node->input_edges(&edges));
    for (const Edge* edge : edges) out << edge->src()->name() << ':' << edge->src_output() << ' ';
    out << '\t';
    NameRangeMap arguments[2];
    TF_RETURN_IF_ERROR(NameRangesForNode(node->attrs(), node->op_def(), arguments, arguments + 1));
    for (const NameRangeMap& side : arguments) {
      std::map<int, std::string> names;
      for (const auto& [name, range] : side) {
        for (int i = range.first; i < range.second; ++i) names[i] = name;
      }
      for (const auto& [i, name] : names) out << name << ' ';
    }
    out << '\n';
  }
  return absl::OkStatus();
}

absl::Status Place(const std::string& folder, const char* function, const char* input_devices, int gpus) {
  FunctionDefLibrary functions;
  TF_RETURN_IF_ERROR(ReadBinaryProto(Env::Default(), folder + "/functions.pb", &functions));
  const FunctionLibraryDefinition library(OpRegistry::Global(), functions);

  std::vector<std::unique_ptr<Device>> owned;
  owned.push_back(DeviceFactory::NewDevice(DEVICE_CPU, SessionOptions(), kTask));
  for (int i = 0; i < gpus; ++i) owned.push_back(std::make_unique<NamedGpu>(i));
  DeviceSet devices;
  for (const auto& device : owned) devices.AddDevice(device.get());

  // As the eager runtime sets them for a tf.function.
  FunctionLibraryRuntime::InstantiateOptions options;
  options.is_multi_device_function = true;
  options.lib_def = &library;
  options.target = owned[1]->name();
  options.default_device_to_target = false;
  options.config_proto.set_allow_soft_placement(true);
  std::istringstream names(input_devices);
  for (std::string name; names >> name;) options.input_devices.push_back(kTask + "/device:" + name);
  grappler::GrapplerItem::OptimizationOptions optimising;
  optimising.allow_pruning_stateful_and_dataset_ops = false;
  optimising.is_eager_mode = true;
  options.optimize_graph_fn = [&](auto results, auto kept, auto* functions, auto& set, auto* cpu, auto* graph) {
    return grappler::OptimizeGraph(results, kept, functions, set, cpu, options.config_proto, function, optimising,
                                   graph);
  };

  const auto placed = OptimizeFunctionGraph(function, AttrSlice(), options, devices, &library, {}, owned[0].get(),
                                            nullptr, Env::Default(), OptimizedFunctionGraph::JIT);
  TF_RETURN_IF_ERROR(placed.status());
  std::ofstream out(folder + "/placed.tsv");
  return Describe(*placed, out);
}

}  // namespace
}  // namespace tensorflow

// Reads functions.pb in the folder, and writes placed.tsv. Returns an error message, or an empty one.
extern "C" [[gnu::visibility("default")]] const char* place(const char* folder, const char* function,
                                                            const char* input_devices, int gpus) {
  static std::string message;
  message = tensorflow::Place(folder, function, input_devices, gpus).message();
  return message.c_str();
}
