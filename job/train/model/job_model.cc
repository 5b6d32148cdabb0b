#include "job/train/model/job_model.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/models/models.h"
#include "job/models/transformers.h"
#include "job/ops.h"
#include "job/record/recorder.h"
#include "job/train/classify.h"
#include "job/train/data_keys.h"
#include "job/train/interruption.h"
#include "job/train/model/pretrained_names.h"
#include "job/train/report.h"
#include "job/train/saved_model.h"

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
          .dropout = vit.dropout(),
          .norm_eps = vit.norm_eps()};
}

models::Gpt2Options Gpt2Of(const config::Gpt2& gpt2) {
  return {.layers = gpt2.layers(),
          .heads = gpt2.heads(),
          .width = gpt2.width(),
          .context = gpt2.context(),
          .vocab = gpt2.vocab(),
          .dropout = gpt2.dropout(),
          .norm_eps = gpt2.norm_eps()};
}

absl::Status CheckOne(std::string_view what, const std::vector<OnnxModel::Port>& ports) {
  if (ports.size() == 1) return absl::OkStatus();
  const auto print = [](std::string* out, const OnnxModel::Port& port) { out->append(port.name); };
  return Invalid("the model has ", ports.size(), " ", what, "s [", absl::StrJoin(ports, ", ", print),
                 "], but a job's data and loss need exactly one; export it so, or use the C++ API");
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

bool HasHead(const config::Model& model) { return model.has_resnet() || model.has_vit(); }
std::string HeadOf(const config::Model& model) { return model.has_vit() ? "head" : "fc"; }

// Only where the number of classes is all that differs, so that any other mismatch is still an error.
void ReplaceHead(const std::string& head, const Tensors& fresh, Tensors& weights) {
  for (auto& [stored_name, tensor] : weights) {
    const std::string name = Unwrapped(stored_name);
    if (name != head + ".weight" && name != head + ".bias") continue;
    const Tensor& own = fresh.at(name);
    if (!tensor.shape().empty() &&
        std::ranges::equal(tensor.shape() | std::views::drop(1), own.shape() | std::views::drop(1)))
      tensor = own;
  }
}

// For a head that is kept, whose outputs then mean something else.
std::string DescribeRenaming(const std::vector<std::string>& before, const std::vector<std::string>& now) {
  const auto [old_name, name] = std::ranges::mismatch(before, now);
  if (old_name == before.end() || name == now.end()) return "";
  return absl::StrCat("warning: the head in model.weights is kept, but was trained for other classes: class ",
                      name - now.begin(), " is \"", *old_name, "\" there and \"", *name, "\" here\n");
}

}  // namespace

absl::StatusOr<JobModel> JobModel::Open(JobFile& file, JobFile::Use use, std::set<std::string> saved) {
  JobModel model(file);
  if (file.job.model().has_weights()) {
    model.pretrained_ = Pretrained::Open(file.job.model());
    if (model.pretrained_.ok()) *file.job.mutable_model() = model.pretrained_->model;
    if (use == JobFile::Use::kInference)
      RETURN_IF_ERROR(file.places.Blame("model.weights", model.pretrained_.status()));
  }
  if (file.job.model().has_onnx()) {
    const bool has_length = file.job.length_case() != config::Job::LENGTH_NOT_SET;
    const bool only_evaluates = has_length && file.job.steps() == 0 && file.job.epochs() == 0;
    if (model.pretrained() != nullptr && (only_evaluates || use == JobFile::Use::kInference)) {
      for (const auto& [name, shape] : model.pretrained()->shapes) saved.insert(name);
    }
    const config::Onnx& keys = file.job.model().onnx();
    const absl::StatusOr<OnnxModel> onnx =
        OnnxModel::Load(keys.path(), {keys.train().begin(), keys.train().end()}, saved);
    ASSIGN_OR_RETURN(model.onnx_, file.is_bare_model ? onnx : file.places.Blame("model.onnx", onnx));
    if (only_evaluates) model.onnx_ = onnx->WithoutTrainingChecks();
  }
  RETURN_IF_ERROR(model.SettleClasses(*file.job.mutable_model(), use));
  const Pretrained* weights = model.pretrained();
  if (weights != nullptr && HasPhotos(file.job.data().train()) &&
      weights->image.mean_size() + weights->image.std_size() > 0)
    weights->FillIn(*file.job.mutable_data()->mutable_image(), /*all=*/false);
  return model;
}

absl::Status JobModel::SettleClasses(config::Model& model, JobFile::Use use) {
  ASSIGN_OR_RETURN(classes_, ClassNames::OfJob(*file_, use));
  if (HasHead(model)) {
    if (!GivenClassCount(model)) {
      const int64_t named = classes_.folders > 0 ? classes_.folders : std::ssize(classes_.names);
      const auto count = static_cast<int>(named > 0 ? named : StoredHeadSize().value_or(ClassCount(model)));
      model.has_vit() ? model.mutable_vit()->set_classes(count) : model.mutable_resnet()->set_classes(count);
    }
    RETURN_IF_ERROR(classes_.CheckFit(*file_, ClassCountKey(model), ClassCount(model)));
  }
  if (use == JobFile::Use::kTraining || !pretrained_.ok() || model.has_class_names()) return absl::OkStatus();
  // A larger head that has no names of its own was not trained on the folder.
  if (!pretrained_->class_names.empty() || (HasHead(model) && ClassCount(model) != classes_.folders))
    classes_.names = pretrained_->class_names;
  return absl::OkStatus();
}

std::optional<int64_t> JobModel::StoredHeadSize() const {
  const config::Model& model = file_->job.model();
  if (!pretrained_.ok() || !HasHead(model)) return std::nullopt;
  const std::string ours = HeadOf(model) + ".weight";
  const std::string theirs = TransformersNames(ours, model.has_vit())[0];
  for (const auto& [stored_name, shape] : pretrained_->shapes) {
    const std::string name = Unwrapped(stored_name);
    if ((name == ours || name == theirs) && shape.size() == 2 && ElementCount(shape) > 0 &&
        std::in_range<int>(shape[0]))
      return shape[0];
  }
  return std::nullopt;
}

std::optional<int64_t> JobModel::OtherHeadSize() const {
  const std::optional<int64_t> stored = StoredHeadSize();
  return stored == ClassCount(file_->job.model()) ? std::nullopt : stored;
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
  if (onnx_) {
    const std::map<std::string, Value> inputs{{input_name(), input}};
    Outputs outputs = file_->job.loss() == config::Job::CROSS_ENTROPY ? onnx_->Logits(scope, inputs)
                                                                      : (*onnx_)(scope, inputs);
    return Cast(outputs[onnx_->outputs()[0].name], DType::kF32);
  }
  const config::Model& model = file_->job.model();
  if (model.has_resnet()) return models::ResNet(scope, input, ResNetOf(model.resnet()));
  if (model.has_vit()) return models::Vit(scope, input, VitOf(model.vit()));
  if (model.has_gpt2()) return models::Gpt2(scope, input, Gpt2Of(model.gpt2()));
  return models::Mlp(scope, input, {model.mlp().widths().begin(), model.mlp().widths().end()});
}

absl::StatusOr<Graph> JobModel::Record(const Shape& batch) const {
  const auto forward = [&](const Scope& scope, const Inputs& inputs) {
    return Outputs{{kOutput, (*this)(scope, inputs[kInput])}};
  };
  JobSpec spec{{.model = forward, .inputs = {{kInput, batch, input_type()}}}};
  spec.location = file_->places.Of(key());
  return Recorder::Record(spec, {Mode::kEvaluate, batch[0]}, Strategy());
}

absl::StatusOr<JobModel::Sample> JobModel::Probe(const Shape& batch) const {
  const config::Model& model = file_->job.model();
  if (model.has_mlp()) {
    const int outputs = *model.mlp().widths().rbegin();
    RETURN_IF_ERROR(CheckClassesFit(outputs));
    return Sample{{outputs}};
  }
  if (model.has_resnet()) return Sample{{model.resnet().classes()}};
  absl::StatusOr<Graph> recorded = Record(batch);
  // Weights that were refused have not filled in the keys that the job leaves to them.
  if (!recorded.ok() && model.has_weights())
    RETURN_IF_ERROR(file_->places.Blame("model.weights", pretrained_.status()));
  ASSIGN_OR_RETURN(const Graph graph, std::move(recorded));
  const Shape shape = graph.shape(graph.outputs[0].value);
  if (shape.size() == 2) RETURN_IF_ERROR(CheckClassesFit(shape[1]));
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

absl::StatusOr<Tensors> JobModel::UnderOwnNames(Tensors weights) const {
  if (onnx_) return WithoutBuffers(onnx_->buffers(), std::move(weights));
  const config::Model& model = file_->job.model();
  if (model.has_gpt2()) naming_ = Gpt2NamingOf(weights);
  if (!HasHead(model)) return weights;
  naming_ = TransformersNamingOf(weights);
  return naming_.empty() ? weights : FromTransformers(weights, model.has_vit(), naming_);
}

absl::Status JobModel::GiveWeights(const Cluster& cluster,
                                   const std::function<absl::Status(Tensors)>& set) const {
  if (!file_->job.model().has_weights()) return absl::OkStatus();
  const absl::StatusOr<MappedWeights> mapped =
      pretrained_.ok() ? MappedWeights::Open(pretrained_->path) : pretrained_.status();
  absl::StatusOr<Tensors> weights = mapped.ok() ? UnderOwnNames(mapped->tensors) : mapped.status();
  absl::Status status = cluster.Agree(weights.status());
  if (status.ok() && cluster.rank() == 0 && pretrained_->stands_in)
    Notice(
        absl::StrCat("the newest weights in model.weights are those of the checkpoint ", pretrained_->path));
  if (status.ok()) status = cluster.Agree(Annotate(pretrained_->path, set(*std::move(weights))));
  if (status.ok()) status = cluster.Agree(mapped->CheckUnchanged());
  return file_->places.Blame("model.weights", status);
}

absl::Status JobModel::LoadWeights(Program& program, const Cluster& cluster) const {
  const config::Model& model = file_->job.model();
  const std::optional<int64_t> other = OtherHeadSize();
  RETURN_IF_ERROR(GiveWeights(cluster, [&](Tensors weights) -> absl::Status {
    // To gather the fresh head takes every rank, whatever each one's file holds.
    ASSIGN_OR_RETURN(const bool replaces, LeaderSays(cluster, other.has_value()));
    if (replaces) {
      Tensors fresh;
      RETURN_IF_ERROR(program.VisitWeights([&](const std::string& name, const Tensor& weight) {
        if (name.starts_with(HeadOf(model) + ".")) fresh[name] = weight.Clone();
        return absl::OkStatus();
      }));
      ReplaceHead(HeadOf(model), fresh, weights);
    }
    return program.SetWeights(weights);
  }));
  if (cluster.rank() != 0 || !pretrained_.ok()) return absl::OkStatus();
  Print(other ? absl::StrCat("note: the head in model.weights has ", *other, " classes, so ", HeadOf(model),
                             " is replaced by a fresh one of ", ClassCount(model), "\n")
              : DescribeRenaming(pretrained_->class_names, class_names()));
  return absl::OkStatus();
}

absl::Status JobModel::LoadWeights(Predictor& predictor) const {
  return GiveWeights(Cluster(), [&](const Tensors& weights) { return predictor.SetWeights(weights); });
}

std::string JobModel::FullPattern(const std::string& pattern) const {
  constexpr std::string_view kGpt2Parts[] = {"wte", "wpe", "h", "ln_f"};
  const bool bare = std::ranges::count(kGpt2Parts, pattern.substr(0, pattern.find_first_of(".*"))) > 0;
  return bare && file_->job.model().has_gpt2() ? absl::StrCat(kGpt2Body, pattern) : pattern;
}

std::vector<std::string> JobModel::FreezePatterns() const {
  std::vector<std::string> patterns;
  for (const std::string& pattern : file_->job.model().freeze()) patterns.push_back(FullPattern(pattern));
  return patterns;
}

std::string JobModel::DescribeTraining() const {
  if (!onnx_) return "";
  std::vector<std::string> trained;
  std::vector<std::string> fixed;
  for (const std::string& name : onnx_->parameters()) {
    (AnyMatches(FreezePatterns(), name) ? fixed : trained).push_back(name);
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
  if (const int64_t norms = onnx_->fixed_batch_norms(); norms > 0)
    absl::StrAppend(&text, "keeps the running statistics of ", Plural(norms, "batch norm"),
                    ", as exported in eval()\n");
  for (const std::string& warning : onnx_->training_warnings())
    absl::StrAppend(&text, "warning: ", warning, "\n");
  return text;
}

Tensors JobModel::AsSaved(Tensors weights) const {
  if (file_->job.model().has_gpt2()) return WithGpt2Names(weights, naming_);
  if (!naming_.empty()) return ToTransformers(weights, file_->job.model().has_vit(), naming_);
  if (onnx_) weights.insert(onnx_->buffers().begin(), onnx_->buffers().end());
  return weights;
}

}  // namespace sluice
