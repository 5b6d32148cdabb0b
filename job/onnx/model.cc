#include "job/onnx/model.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/onnx/exporters.h"
#include "job/onnx/network.h"
#include "job/record/job_spec.h"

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
  if (network.from_pytorch && !network.own) network.depth_masks = onnx::FindDepthMasks(network);
  onnx::FindMeanings(network);
  onnx::DeferSelections(network);
  return OnnxModel(std::move(content));
}

const std::vector<OnnxModel::Port>& OnnxModel::inputs() const { return content_->network.inputs; }
const std::vector<OnnxModel::Port>& OnnxModel::outputs() const { return content_->network.outputs; }
const std::vector<std::string>& OnnxModel::parameters() const { return content_->parameters; }
const std::vector<std::string>& OnnxModel::statistics() const { return content_->statistics; }
const Tensors& OnnxModel::buffers() const { return content_->network.buffers; }
const std::vector<std::string>& OnnxModel::training_warnings() const { return content_->network.warnings; }

bool OnnxModel::is_lossless() const { return content_->network.own.has_value(); }

std::map<std::string, std::string> OnnxModel::ties() const {
  return is_lossless() ? content_->network.own->ties : std::map<std::string, std::string>();
}

int64_t OnnxModel::fixed_batch_norms() const {
  return std::ranges::count_if(content_->network.nodes, [&](const onnx::FileNode& node) {
    return node.type == "BatchNormalization" && node.for_training == is_lossless() &&
           !onnx::UsesBatchStatistics(node, content_->network.opset);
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
    return onnx::Import(model.content_->network, scope, inputs,
                        {.check_training = model.check_training_, .defers = true});
  });
  if (!content_->network.handed_over.empty()) {
    JobSpecOf(job).finish = [content = content_](const Tensors& handed_over, int threads) {
      return onnx::RunDeferred(content->network, handed_over, threads);
    };
  }
  for (const Port& port : inputs()) {
    if (port.shape) job.Input(port.name, *port.shape, port.dtype);
  }
  return job.Location(content_->network.file_name);
}

absl::Status OnnxModel::Save(const std::string& path, const Tensors& weights) const {
  return onnx::WriteNetwork(content_->network, weights, path);
}

}  // namespace sluice
