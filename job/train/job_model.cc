#include "job/train/job_model.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "job/files/safetensors.h"
#include "job/models/models.h"
#include "job/models/transformers.h"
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

models::VitOptions VitOf(const config::Vit& vit) {
  return {.layers = vit.layers(),
          .heads = vit.heads(),
          .width = vit.width(),
          .patch = vit.patch(),
          .image_size = vit.image_size(),
          .channels = vit.channels(),
          .classes = vit.classes(),
          .mlp_ratio = vit.mlp_ratio(),
          .dropout = vit.dropout()};
}

models::Gpt2Options Gpt2Of(const config::Gpt2& gpt2) {
  return {.layers = gpt2.layers(),
          .heads = gpt2.heads(),
          .width = gpt2.width(),
          .context = gpt2.context(),
          .vocab = gpt2.vocab(),
          .dropout = gpt2.dropout()};
}

// Hugging Face's GPT2LMHeadModel has its weights below this, and a second name for the embedding. Its
// GPT2Model, which the published files hold, has neither.
constexpr std::string_view kGpt2Body = "transformer.";
constexpr char kGpt2Head[] = "lm_head.weight";

// Checkpoints hold these words.
constexpr char kBare[] = "bare";
constexpr char kBareWithHead[] = "bare with head";

std::string Gpt2NamingOf(const Tensors& loaded) {
  const auto came_with = [&](std::string_view end) {
    return std::ranges::any_of(loaded, [&](const auto& weight) { return weight.first.ends_with(end); });
  };
  if (came_with(absl::StrCat(kGpt2Body, "wpe.weight"))) return "";
  return came_with(kGpt2Head) ? kBareWithHead : kBare;
}

Tensors WithGpt2Names(const Tensors& weights, const std::string& naming) {
  const bool bare = !naming.empty();
  Tensors named;
  for (const auto& [name, tensor] : weights)
    named.emplace(bare ? absl::StripPrefix(name, kGpt2Body) : name, tensor);
  if (naming != kBare) named[kGpt2Head] = weights.at(absl::StrCat(kGpt2Body, "wte.weight"));
  return named;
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
  const int kind = file_->job.model().kind_case();
  return absl::StrCat("model.", config::Model::descriptor()->FindFieldByNumber(kind)->name());
}

DType JobModel::input_type() const {
  if (onnx_) return onnx_->inputs()[0].dtype;
  return file_->job.model().has_gpt2() ? DType::kI64 : DType::kF32;
}

std::optional<Shape> JobModel::UsualSample() const {
  const config::Model& model = file_->job.model();
  if (model.has_gpt2()) return Shape{model.gpt2().context()};
  if (model.has_vit())
    return Shape{model.vit().channels(), model.vit().image_size(), model.vit().image_size()};
  if (model.has_mlp()) return Shape{model.mlp().widths(0)};
  const Shape declared = onnx_ ? onnx_->inputs()[0].shape.value_or(Shape()) : Shape();
  if (declared.size() < 2 || std::ranges::min(declared | std::views::drop(1)) < 1) return std::nullopt;
  return Shape(declared.begin() + 1, declared.end());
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
  if (model.has_vit()) return models::Vit(scope, input, VitOf(model.vit()));
  if (model.has_gpt2()) return models::Gpt2(scope, input, Gpt2Of(model.gpt2()));
  return models::Mlp(scope, input, {model.mlp().widths().begin(), model.mlp().widths().end()});
}

absl::StatusOr<JobModel::Sample> JobModel::Probe(const Shape& batch) const {
  const config::Model& model = file_->job.model();
  if (model.has_mlp()) return Sample{{*model.mlp().widths().rbegin()}};
  if (model.has_resnet()) return Sample{{model.resnet().classes()}};
  const auto forward = [&](const Scope& scope, const Inputs& inputs) {
    return Outputs{{kOutput, (*this)(scope, inputs[kInput])}};
  };
  const JobSpec spec{
      .model = forward, .inputs = {{kInput, batch, input_type()}}, .location = file_->places.Of(key())};
  ASSIGN_OR_RETURN(const Graph graph, Recorder::Record(spec, {Mode::kEvaluate, batch[0]}, Strategy()));
  const Shape shape = graph.shape(graph.outputs[0].value);
  if (!shape.empty() && shape[0] == batch[0])
    return Sample{{shape.begin() + 1, shape.end()}, graph.inputs[0].indexed};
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
  builder.MixedPrecision(kPrecisions[job.precision()]).Deterministic(job.deterministic());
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
  if (status.ok() && file_->job.model().has_gpt2()) naming_ = Gpt2NamingOf(*weights);
  return file_->places.Blame("model.weights", status);
}

std::string JobModel::FullPattern(const std::string& pattern) const {
  constexpr std::string_view kGpt2Parts[] = {"wte", "wpe", "h", "ln_f"};
  const bool bare = std::ranges::count(kGpt2Parts, pattern.substr(0, pattern.find_first_of(".*"))) > 0;
  return bare && file_->job.model().has_gpt2() ? absl::StrCat(kGpt2Body, pattern) : pattern;
}

std::vector<std::string> JobModel::FreezePatterns() const {
  std::vector<std::string> patterns;
  for (const std::string& pattern : file_->job.model().freeze()) patterns.push_back(FullPattern(pattern));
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

Tensors JobModel::AsSaved(Tensors weights) const {
  if (file_->job.model().has_gpt2()) return WithGpt2Names(weights, naming_);
  if (onnx_) weights.insert(onnx_->buffers().begin(), onnx_->buffers().end());
  return weights;
}

}  // namespace sluice
