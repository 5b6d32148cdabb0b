#include "job/train/job_model.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "job/files/safetensors.h"
#include "job/models/models.h"
#include "job/ops.h"
#include "job/recorder.h"
#include "job/train/report.h"

namespace sluice {
namespace {

models::ResNetOptions ResNetOf(const config::ResNet& resnet) {
  using Stem = models::ResNetOptions::Stem;
  constexpr Stem kStems[config::ResNet::Stem_ARRAYSIZE] = {Stem::kImageNet, Stem::kSmall, Stem::kCifar};
  return {.depth = resnet.depth(),
          .classes = resnet.classes(),
          .blocks = {resnet.blocks().begin(), resnet.blocks().end()},
          .width = resnet.width(),
          .channels = resnet.channels(),
          .stem = kStems[resnet.stem()],
          .zero_init_residual = resnet.zero_init_residual()};
}

absl::Status CheckOne(std::string_view what, const std::vector<OnnxModel::Port>& ports) {
  if (ports.size() == 1) return absl::OkStatus();
  const auto print = [](std::string* out, const OnnxModel::Port& port) { out->append(port.name); };
  return Invalid("the model has ", ports.size(), " ", what, "s [", absl::StrJoin(ports, ", ", print),
                 "], but a job's data and loss need exactly one; export it so, or use the C++ API");
}

bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// The buffers are compiled in, so a file of weights may only repeat them.
absl::StatusOr<Tensors> WithoutBuffers(const Tensors& buffers, Tensors weights) {
  for (const auto& [name, buffer] : buffers) {
    const auto given = weights.find(name);
    if (given == weights.end()) continue;
    const Tensor tensor = given->second.Cast(buffer.dtype());
    if (tensor.shape() != buffer.shape() ||
        (buffer.size() > 0 && std::memcmp(tensor.data(), buffer.data(), buffer.bytes()) != 0))
      return Invalid(name,
                     " differs from the model's, which is a constant and no weight; export the model again");
    weights.erase(given);
  }
  return weights;
}

}  // namespace

absl::StatusOr<JobModel> JobModel::Open(const JobFile& file) {
  JobModel model(file);
  if (!file.job.model().has_onnx()) return model;
  const config::Onnx& keys = file.job.model().onnx();
  const absl::StatusOr<OnnxModel> onnx =
      OnnxModel::Load(keys.path(), {keys.train().begin(), keys.train().end()});
  ASSIGN_OR_RETURN(model.onnx_, file.is_bare_model ? onnx : file.places.Blame("model.onnx", onnx));
  return model;
}

std::string JobModel::key() const {
  return onnx_ ? "model.onnx" : file_->job.model().has_mlp() ? "model.mlp" : "model.resnet";
}

absl::Status JobModel::CheckTakesSamples() const {
  if (!onnx_) return absl::OkStatus();
  RETURN_IF_ERROR(file_->places.Blame(key(), CheckOne("input", onnx_->inputs())));
  return file_->places.Blame(key(), CheckOne("output", onnx_->outputs()));
}

Value JobModel::operator()(const Scope& scope, Value input) const {
  if (onnx_) return Cast((*onnx_)(scope, {{input_name(), input}})[onnx_->outputs()[0].name], DType::kF32);
  const config::Model& model = file_->job.model();
  if (model.has_resnet()) return models::ResNet(scope, input, ResNetOf(model.resnet()));
  return models::Mlp(scope, input, {model.mlp().widths().begin(), model.mlp().widths().end()});
}

absl::StatusOr<Shape> JobModel::SampleOutput(const Shape& batch) const {
  const config::Model& model = file_->job.model();
  if (!onnx_) return Shape{model.has_mlp() ? *model.mlp().widths().rbegin() : model.resnet().classes()};
  const auto forward = [&](const Scope& scope, const Inputs& inputs) {
    return Outputs{{kOutput, (*this)(scope, inputs[kInput])}};
  };
  const JobSpec spec{
      .model = forward, .inputs = {{kInput, batch, input_type()}}, .location = file_->places.Of(key())};
  ASSIGN_OR_RETURN(const Graph graph, Recorder::Record(spec, {Mode::kEvaluate, batch[0]}, Strategy()));
  const Shape shape = graph.shape(graph.outputs[0].value);
  if (!shape.empty() && shape[0] == batch[0]) return Shape(shape.begin() + 1, shape.end());
  return file_->places.Blame(key(),
                             Invalid("the model gives ", ToString(shape), " for the batch ", ToString(batch),
                                     ", but its output must have the samples on axis 0"));
}

void JobModel::Configure(JobBuilder& builder, const JobOptions& options) const {
  constexpr DeviceKind kDevices[config::Job::Device_ARRAYSIZE] = {DeviceKind::kAuto, DeviceKind::kCpu,
                                                                  DeviceKind::kCuda};
  const config::Job& job = file_->job;
  builder.Location(file_->places.Of(key())).Seed(job.seed()).Device(kDevices[job.device()]);
  constexpr Precision kPrecisions[config::Job::Precision_ARRAYSIZE] = {Precision::kF32, Precision::kTf32,
                                                                       Precision::kBf16, Precision::kF16};
  builder.MixedPrecision(kPrecisions[job.precision()]);
  if (job.parallel().has_memory_limit()) builder.MemoryLimit(job.parallel().memory_limit());
  if (job.has_threads()) builder.Threads(job.threads());
  if (job.has_timeout()) builder.Timeout(job.timeout());
  for (const std::string& pass : options.disabled_passes) builder.DisablePass(pass);
  if (options.dump_folder) builder.DumpPasses(*options.dump_folder);
}

absl::Status JobModel::LoadWeights(const Cluster& cluster,
                                   const std::function<absl::Status(const Tensors&)>& set) const {
  if (!file_->job.model().has_weights()) return absl::OkStatus();
  const std::string& path = file_->job.model().weights();
  absl::StatusOr<Tensors> weights = LoadSafetensors(path);
  if (weights.ok() && onnx_) weights = WithoutBuffers(onnx_->buffers(), *std::move(weights));
  absl::Status status = cluster.Agree(weights.status());
  if (status.ok()) status = cluster.Agree(Annotate(path, set(*weights)));
  return file_->places.Blame("model.weights", status);
}

std::vector<std::string> JobModel::FreezePatterns() const {
  const auto& given = file_->job.model().freeze();
  std::vector<std::string> patterns(given.begin(), given.end());
  if (!onnx_) return patterns;
  std::erase_if(patterns, [&](const std::string& pattern) {
    const auto matches = [&](const std::string& name) { return Matches(pattern, name); };
    return std::ranges::none_of(onnx_->parameters(), matches) &&
           std::ranges::any_of(std::views::keys(onnx_->buffers()), matches);
  });
  return patterns;
}

std::string JobModel::DescribeTraining() const {
  if (!onnx_) return "";
  std::vector<std::string> trained;
  std::vector<std::string> fixed;
  for (const std::string& name : onnx_->parameters()) {
    const auto freezes = [&](const std::string& pattern) { return Matches(pattern, name); };
    (std::ranges::any_of(file_->job.model().freeze(), freezes) ? fixed : trained).push_back(name);
  }
  for (const auto& [name, tensor] : onnx_->buffers()) {
    if (IsFloat(tensor.dtype())) fixed.push_back(name);
  }
  std::string text = absl::StrCat("trains ", Plural(std::ssize(trained), "parameter"), ": ",
                                  absl::StrJoin(trained, " "), "\n");
  if (!fixed.empty())
    absl::StrAppend(&text, "keeps ", fixed.size(),
                    " fixed, as frozen or as constants (see model.onnx.train): ", absl::StrJoin(fixed, " "),
                    "\n");
  for (const std::string& warning : onnx_->training_warnings())
    absl::StrAppend(&text, "warning: ", warning, "\n");
  return text;
}

Tensors JobModel::WithBuffers(Tensors weights) const {
  if (onnx_) weights.insert(onnx_->buffers().begin(), onnx_->buffers().end());
  return weights;
}

}  // namespace sluice
