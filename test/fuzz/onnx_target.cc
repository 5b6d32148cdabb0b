#include <algorithm>
#include <set>

#include "core/base/status.h"
#include "glog/logging.h"
#include "job/onnx/model.h"
#include "job/onnx/onnx.pb.h"
#include "test/fuzz/samples.h"
#include "test/fuzz/targets.h"
#include "test/job/files/scratch.h"

namespace sluice::fuzz {
namespace {

namespace file = onnx::file;

constexpr size_t kMaxModelBytes = 1 << 12;

// Most attributes, and all constants that decide shapes, are not looked at until the model is compiled.
absl::Status ParseOnnx(const std::string& bytes) {
  ASSIGN_OR_RETURN(const OnnxModel model, OnnxModel::Load(Overwrite("model.onnx", bytes)));
  return model.Job().Device(DeviceKind::kCpu).Threads(1).MemoryLimit(1 << 24).CompilePredictor().status();
}

void AddReads(const file::Node& node, std::set<std::string>& names) {
  names.insert(node.input().begin(), node.input().end());
  for (const file::Attribute& attribute : node.attribute()) {
    for (const file::Node& inner : attribute.g().node()) AddReads(inner, names);
  }
}

// What it takes to compute one output. Small models are quick, and a change to one is likely to matter.
file::Model PartFor(file::Model model, const std::string& output) {
  file::Graph& graph = *model.mutable_graph();
  std::set<std::string> needed = {output};
  for (int i = graph.node_size() - 1; i >= 0; --i) {
    if (std::ranges::any_of(graph.node(i).output(),
                            [&](const auto& name) { return needed.contains(name); })) {
      AddReads(graph.node(i), needed);
    } else {
      graph.mutable_node()->DeleteSubrange(i, 1);
    }
  }
  const auto prune = [&](auto& list) {
    list.erase(std::remove_if(list.begin(), list.end(),
                              [&](const auto& each) { return !needed.contains(each.name()); }),
               list.end());
  };
  prune(*graph.mutable_initializer());
  prune(*graph.mutable_input());
  prune(*graph.mutable_output());
  return model;
}

// Moves the last node into a function, to which it passes its attributes.
file::Model WithFunction(file::Model model) {
  file::Node& call = *model.mutable_graph()->mutable_node()->rbegin();
  file::Function& function = *model.add_functions();
  function.set_name("Own");
  *function.mutable_input() = call.input();
  *function.mutable_output() = call.output();
  file::Node& node = *function.add_node() = call;
  for (file::Attribute& attribute : *node.mutable_attribute()) {
    if (!attribute.has_g()) attribute.set_ref_attr_name(attribute.name());
  }
  call.set_op_type("Own");
  return model;
}

// Moves the last node into both branches of an If, and that into a Loop of two trips.
file::Model WithSubgraphs(file::Model model) {
  file::Graph& graph = *model.mutable_graph();
  file::Node& last = *graph.mutable_node()->rbegin();
  const auto wrap = [&](const char* type, const char* input, const std::vector<std::string>& attributes,
                        file::Graph inner) {
    *inner.add_node() = last;
    for (const std::string& name : last.output()) inner.add_output()->set_name(name);
    last.set_op_type(type);
    last.clear_input();
    last.add_input(input);
    last.clear_attribute();
    for (const std::string& name : attributes) *AddAttribute(last, name).mutable_g() = inner;
  };
  wrap("If", "go", {"then_branch", "else_branch"}, {});
  file::Graph body;
  for (const char* name : {"trip", "go"}) body.add_input()->set_name(name);
  body.add_output()->set_name("go");
  wrap("Loop", "trips", {"body"}, body);
  constexpr int kInt64 = 7;
  file::Tensor& trips = *graph.add_initializer();
  trips.set_name("trips");
  trips.set_data_type(kInt64);
  trips.add_int64_data(2);
  return model;
}

// Moves the first initialiser to the end of the file "data".
file::Model WithExternalData(file::Model model, std::string& data) {
  file::Tensor& tensor = *model.mutable_graph()->mutable_initializer(0);
  const auto describe = [&](const char* key, const std::string& value) {
    file::Entry& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  };
  describe("location", "data");
  describe("offset", absl::StrCat(data.size()));
  describe("length", absl::StrCat(tensor.raw_data().size()));
  data += tensor.raw_data();
  tensor.clear_raw_data();
  tensor.set_data_location(1);
  return model;
}

}  // namespace

Target OnnxTarget(const std::string& root) {
  file::Model all;
  CHECK(all.ParseFromString(ReadBytes(root + "/test/job/onnx/exports/operators.onnx")));
  std::vector<std::string> seeds;
  std::set<std::string> words = {"", "..", "/", "Own", "pytorch", "Identity_", "onnx::"};
  std::string data;
  for (int count = 0; const file::Port& output : all.graph().output()) {
    file::Model model = PartFor(all, output.name());
    if (model.ByteSizeLong() > kMaxModelBytes / 2) continue;
    if (++count % 10 == 0) model = WithSubgraphs(model);
    if (count % 5 == 1) model = WithFunction(model);
    if (count % 7 == 0 && model.graph().initializer_size() > 0) model = WithExternalData(model, data);
    if (count % 3 == 0) model.set_producer_name("pytorch");
    seeds.push_back(model.SerializeAsString());
  }
  Overwrite("data", data);
  for (const file::Node& node : all.graph().node()) words.insert(node.op_type());
  return {.parse = ParseOnnx,
          .seeds = seeds,
          .words = {words.begin(), words.end()},
          .mutate = &Mutator::Protobuf,
          .max_input_bytes = kMaxModelBytes,
          .max_allocation_bytes = (1 << 28) + (1 << 12),  // The largest constant that is evaluated.
          .max_cpu_seconds = 30};                         // A small loop may unroll to 65,536 nodes.
}

}  // namespace sluice::fuzz
