#include "job/onnx/model.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/onnx/network.h"

namespace sluice {

struct OnnxModel::Content {
  onnx::Network network;
  std::vector<std::string> parameters;
  std::vector<std::string> statistics;
};

absl::StatusOr<OnnxModel> OnnxModel::Load(const std::string& path,
                                          const std::vector<std::string>& also_trained,
                                          const std::set<std::string>& saved) {
  return Read(path, also_trained, saved, /*with_weights=*/true);
}

absl::StatusOr<OnnxModel> OnnxModel::LoadForPlanning(const std::string& path,
                                                     const std::vector<std::string>& also_trained,
                                                     const std::set<std::string>& saved) {
  return Read(path, also_trained, saved, /*with_weights=*/false);
}

absl::StatusOr<OnnxModel> OnnxModel::Read(const std::string& path,
                                          const std::vector<std::string>& also_trained,
                                          const std::set<std::string>& saved, bool with_weights) {
  auto content = std::make_shared<Content>();
  onnx::Network& network = content->network;
  ASSIGN_OR_RETURN(network, onnx::ReadNetwork(path));
  if (with_weights) RETURN_IF_ERROR(Annotate(path, onnx::ReadValues(network)));
  RETURN_IF_ERROR(Annotate(path, onnx::ChooseWeights(network, also_trained, saved)));
  content->parameters.assign(network.parameters.begin(), network.parameters.end());
  content->statistics.assign(network.statistics.begin(), network.statistics.end());
  onnx::FindMeanings(network);
  return OnnxModel(std::move(content));
}

const std::vector<OnnxModel::Port>& OnnxModel::inputs() const { return content_->network.inputs; }
const std::vector<OnnxModel::Port>& OnnxModel::outputs() const { return content_->network.outputs; }
const std::vector<std::string>& OnnxModel::parameters() const { return content_->parameters; }
const std::vector<std::string>& OnnxModel::statistics() const { return content_->statistics; }
const Tensors& OnnxModel::buffers() const { return content_->network.buffers; }
const std::vector<std::string>& OnnxModel::training_warnings() const { return content_->network.warnings; }

int64_t OnnxModel::fixed_batch_norms() const {
  return std::ranges::count_if(content_->network.nodes, [&](const onnx::FileNode& node) {
    return node.type == "BatchNormalization" && !onnx::UsesBatchStatistics(node, content_->network.opset);
  });
}

Outputs OnnxModel::operator()(const Scope& scope, const std::map<std::string, Value>& inputs) const {
  return onnx::Import(content_->network, scope, inputs, {.check_training = check_training_});
}

Outputs OnnxModel::Logits(const Scope& scope, const std::map<std::string, Value>& inputs,
                          const std::optional<std::set<std::string>>& only) const {
  std::set<std::string> all;
  for (const Port& port : outputs()) all.insert(port.name);
  return onnx::Import(content_->network, scope, inputs,
                      {.logits = only.value_or(all), .check_training = check_training_});
}

OnnxModel OnnxModel::WithoutTrainingChecks() const {
  OnnxModel model = *this;
  model.check_training_ = false;
  return model;
}

JobBuilder OnnxModel::Job() const {
  JobBuilder job([model = *this](const Scope& scope, const Inputs& given) {
    std::map<std::string, Value> inputs;
    for (const Port& port : model.inputs()) inputs[port.name] = given[port.name];
    return model(scope, inputs);
  });
  for (const Port& port : inputs()) {
    if (port.shape) job.Input(port.name, *port.shape, port.dtype);
  }
  return job.Location(content_->network.file_name);
}

}  // namespace sluice
