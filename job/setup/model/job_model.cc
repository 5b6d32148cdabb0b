#include "job/setup/model/job_model.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/config/binding.h"
#include "job/record/recorder.h"
#include "job/runner/weights.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/renaming.h"
#include "job/train/report.h"
#include "job/train/run_folder.h"

namespace sluice {
namespace {

absl::Status CheckOne(std::string_view what, const std::vector<Family::Port>& ports) {
  if (ports.size() == 1) return absl::OkStatus();
  const auto print = [](std::string* out, const Family::Port& port) { out->append(port.name); };
  return Invalid("the model has ", ports.size(), " ", what, "s [", absl::StrJoin(ports, ", ", print),
                 "], but to be given photographs it needs exactly one");
}

// Only where the number of classes is all that differs, so that any other mismatch is still an error.
void DropHead(const std::string& head, const Tensors& own, Tensors& weights) {
  std::erase_if(weights, [&](const auto& stored) {
    const std::string name = Unwrapped(stored.first);
    const Shape& shape = stored.second.shape();
    return (name == head + ".weight" || name == head + ".bias") && !shape.empty() &&
           std::ranges::equal(shape | std::views::drop(1), own.at(name).shape() | std::views::drop(1));
  });
}

// Of weights that are all of one type.
config::Model::FloatType OwnType(const Pretrained& weights) {
  const auto are = [&](DType dtype) { return weights.float_types == std::set{dtype}; };
  return are(DType::kBF16) ? config::Model::BF16 : are(DType::kF16) ? config::Model::F16 : config::Model::F32;
}

// For a head that is kept, whose outputs then mean something else.
std::string DescribeRenaming(const std::vector<std::string>& before, const std::vector<std::string>& now) {
  const auto [old_name, name] = std::ranges::mismatch(before, now);
  if (old_name == before.end() || name == now.end()) return "";
  return absl::StrCat("warning: the head in model.weights is kept, but was trained for other classes: class ",
                      name - now.begin(), " is \"", *old_name, "\" there and \"", *name, "\" here\n");
}

}  // namespace

absl::StatusOr<JobModel> JobModel::Open(JobFile& file, JobFile::Use use, const std::set<std::string>& saved) {
  JobModel model(file, use);
  config::Model& keys = *file.job.mutable_model();
  const bool named = keys.kind_case() != config::Model::KIND_NOT_SET;
  if (keys.has_weights() || keys.has_config()) {
    model.pretrained_ = Pretrained::Open(keys, use);
    if (model.pretrained_.ok()) keys = model.pretrained_->model;
    if (use == JobFile::Use::kInference || !named || !keys.has_weights())
      RETURN_IF_ERROR(model.CheckWeights());
  }
  RETURN_IF_ERROR(file.places.Blame("model.dropout", OverrideDropout(keys)));
  model.family_ = Family::Of(keys);
  RETURN_IF_ERROR(model.family_->Open(file, use, model.pretrained(), saved));
  model.traits_ = model.family_->traits();
  RETURN_IF_ERROR(model.SettleClasses(*file.job.mutable_model(), use));
  model.traits_ = model.family_->traits();  // With those.
  RETURN_IF_ERROR(model.SettleAdapters(keys));
  const Pretrained* weights = model.pretrained();
  if (keys.has_dtype() && model.traits_.imported)
    return file.places.Blame("model.dtype", Invalid("an ONNX model keeps the types of its file"));
  // A job that names its model has its results in f32.
  if (!keys.has_dtype() && weights != nullptr && !model.traits_.imported &&
      (!named || keys.has_lora() || (use == JobFile::Use::kInference && model.traits_.language)))
    keys.set_dtype(OwnType(*weights));
  if (weights != nullptr && HasPhotos(file.job.data().train()) &&
      weights->image.mean_size() + weights->image.std_size() > 0)
    weights->FillIn(*file.job.mutable_data()->mutable_image(), /*all=*/false);
  return model;
}

absl::Status JobModel::CheckWeights() const {
  const config::Model& keys = file_->job.model();
  if (!keys.has_weights() && !keys.has_config()) return absl::OkStatus();
  if (file_->is_bare_model && !keys.has_onnx()) return pretrained_.status();
  return file_->places.Blame(keys.has_weights() ? "model.weights" : "model.config", pretrained_.status());
}

std::string JobModel::tokenizer_folder() const {
  if (file_->job.model().has_tokenizer()) return file_->job.model().tokenizer();
  return pretrained_.ok() ? pretrained_->folder.string() : "";
}

DType JobModel::stored_type() const {
  constexpr DType kTypes[config::Model::FloatType_ARRAYSIZE] = {DType::kF32, DType::kBF16, DType::kF16};
  return kTypes[file_->job.model().dtype()];
}

absl::Status JobModel::SettleAdapters(const config::Model& model) {
  if (!model.has_lora()) return absl::OkStatus();
  if (traits_.lora_targets.empty())
    return file_->places.Blame("model.lora", Invalid("it is for llama, gpt2 and bert, not for ", key()));
  if (!model.freeze().empty() || !model.trainable().empty())
    return file_->places.Blame(
        "model.lora", Invalid("it decides what trains, so it excludes model.freeze and model.trainable"));
  const auto is_adapter = [](const auto& weight) { return NameMatches(kLoraParameters, weight.first); };
  if (use_ == JobFile::Use::kInference &&
      (!pretrained_.ok() || std::ranges::none_of(pretrained_->shapes, is_adapter)))
    return absl::OkStatus();
  lora_ = config::Bind<LoraOptions>(model.lora());
  if (lora_->targets.empty()) lora_->targets = traits_.lora_targets;
  return absl::OkStatus();
}

bool JobModel::MayBeFresh(const std::string& name) const {
  return NameMatches(kLoraParameters, name) ||
         (!traits_.head.empty() && name.starts_with(traits_.head + ".") &&
          (OtherHeadSize() || (traits_.head_may_be_absent && !StoredHeadSize())));
}

absl::Status JobModel::SettleClasses(config::Model& model, JobFile::Use use) {
  ASSIGN_OR_RETURN(classes_, ClassNames::OfJob(*file_, use, traits_.head.empty() ? "" : tokenizer_folder()));
  if (!traits_.head.empty()) {
    if (!GivenClassCount(model)) {
      const int64_t named = classes_.folders > 0 ? classes_.folders : std::ssize(classes_.names);
      const bool configured = pretrained_.ok() && !model.has_weights() && !pretrained_->class_names.empty();
      const int64_t usual = configured ? std::ssize(pretrained_->class_names) : ClassCount(model);
      const auto count = static_cast<int>(named > 0 ? named : StoredHeadSize().value_or(usual));
      SetClassCount(model, count);
    }
    RETURN_IF_ERROR(classes_.CheckFit(*file_, ClassCountKey(model), ClassCount(model)));
  }
  if (use == JobFile::Use::kTraining || !pretrained_.ok() || model.has_class_names()) return absl::OkStatus();
  // A larger head that has no names of its own was not trained on the folder.
  if (!pretrained_->class_names.empty() || (!traits_.head.empty() && ClassCount(model) != classes_.folders))
    classes_.names = pretrained_->class_names;
  return absl::OkStatus();
}

std::optional<int64_t> JobModel::StoredHeadSize() const {
  if (!pretrained_.ok() || traits_.head.empty()) return std::nullopt;
  const std::string ours = traits_.head + ".weight";
  const std::string theirs = traits_.transformers_head + ".weight";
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
  return !stored || stored == ClassCount(file_->job.model()) ? std::nullopt : stored;
}

std::optional<Shape> JobModel::UsualSample(size_t input) const {
  const std::optional<Shape>& declared = traits_.inputs[input].shape;
  if (input > 0 && (!declared || declared->empty())) return std::nullopt;
  Shape sample = input == 0 ? traits_.sample : Shape(declared->begin() + 1, declared->end());
  if ((input == 0 && sample.empty()) || std::ranges::any_of(sample, [](int64_t size) { return size < 1; }))
    return std::nullopt;
  return sample;
}

absl::Status JobModel::CheckTakesSamples() const {
  RETURN_IF_ERROR(file_->places.Blame(key(), CheckOne("input", traits_.inputs)));
  return file_->places.Blame(key(), CheckOne("output", traits_.outputs));
}

absl::StatusOr<JobModel::Probed> JobModel::Probe(const Shapes& inputs) const {
  if (traits_.sample_outputs) return Probed{{{kOutput, {inputs.at(kInput)[0], *traits_.sample_outputs}}}};
  JobSpec spec;
  spec.location = file_->places.Of(key());
  for (const Family::Port& port : traits_.inputs)
    spec.inputs.push_back({port.name, inputs.at(port.name), port.dtype});
  spec.model = Forward();
  absl::StatusOr<Graph> recorded = Recorder::Record(spec, {Mode::kEvaluate, spec.batch()}, Strategy());
  // Weights that were refused have not filled in the keys that the job leaves to them.
  if (!recorded.ok()) RETURN_IF_ERROR(CheckWeights());
  ASSIGN_OR_RETURN(const Graph graph, std::move(recorded));
  Probed probed;
  for (const GraphOutput& output : graph.outputs) probed.outputs[output.name] = graph.shape(output.value);
  for (const GraphInput& input : graph.inputs) {
    if (input.indexed) probed.vocabularies[input.name] = *input.indexed;
  }
  return probed;
}

absl::Status JobModel::GiveWeights(const Cluster& cluster,
                                   const std::function<absl::Status(Tensors)>& set) const {
  if (!file_->job.model().has_weights()) return absl::OkStatus();
  const auto use = [&](const Tensors& stored) {
    naming_ = family_->NamingOf(stored);
    absl::StatusOr<Tensors> weights = family_->FromFile(stored, naming_);
    RETURN_IF_ERROR(cluster.Agree(weights.status()));
    if (cluster.rank() == 0 && pretrained_->stands_in)
      Notice(absl::StrCat("the newest weights in model.weights are those of the checkpoint ",
                          pretrained_->path));
    return set(*std::move(weights));
  };
  absl::Status status = cluster.Agree(pretrained_.status());
  if (status.ok()) status = checkpoint::WithWeightsIn(pretrained_->path, cluster, use);
  return file_->places.Blame("model.weights", status);
}

absl::Status JobModel::LoadWeights(Program& program, const Cluster& cluster) const {
  const config::Model& model = file_->job.model();
  const std::optional<int64_t> other = OtherHeadSize();
  RETURN_IF_ERROR(GiveWeights(cluster, [&](Tensors weights) -> absl::Status {
    const Tensors own = program.WeightShapes();
    if (other) DropHead(traits_.head, own, weights);
    std::set<std::string> given;
    for (const auto& [name, weight] : weights) given.insert(Unwrapped(name));
    std::map<std::string, TensorType> wanted;
    for (const auto& [name, weight] : own) {
      if (given.contains(name) || !MayBeFresh(name)) wanted[name] = {weight.dtype(), weight.shape()};
    }
    ASSIGN_OR_RETURN(const Tensors matched, MatchWeights(wanted, weights));
    return program.SetWeights(matched, Coverage::kSome);
  }));
  if (cluster.rank() != 0 || !model.has_weights()) return absl::OkStatus();
  if (!other && MayBeFresh(traits_.head + ".weight"))
    Print(absl::StrCat("note: model.weights have no ", traits_.head, ", so it begins as a fresh one of ",
                       ClassCount(model), " classes\n"));
  Print(other ? absl::StrCat("note: the head in model.weights has ", *other, " classes, so ", traits_.head,
                             " is replaced by a fresh one of ", ClassCount(model), "\n")
              : DescribeRenaming(pretrained_->class_names, class_names()));
  return absl::OkStatus();
}

absl::Status JobModel::LoadWeights(Predictor& predictor, const Cluster& cluster) const {
  return GiveWeights(cluster, [&](const Tensors& weights) { return predictor.SetWeights(weights); });
}

std::string JobModel::AdviceOnTrainedWeights(const JobOptions& options) {
  RunFolder run(std::filesystem::path(options.path).parent_path());
  if (run.job_path() != options.path || !run.HasRun()) run = RunFolder(RunFolder::DefaultFor(options.path));
  return absl::StrCat(
      "; for a run's result, add --set model.weights=",
      run.HasRun() && (!run.HasModel() || !run.Added().empty()) ? run.path() : run.model_path());
}

void JobModel::NoticeUntrained(const JobOptions& options) const {
  const bool has_weights = file_->job.model().has_weights();
  if (!has_weights && !traits_.imported) {
    Notice("the job gives no model.weights, so the model is untrained" + AdviceOnTrainedWeights(options));
  } else if (file_->job.has_optimizer() &&
             !(has_weights && file_->places.Of("model.weights").starts_with("--set"))) {
    Notice("these are the weights that the job starts from" + AdviceOnTrainedWeights(options));
  }
}

}  // namespace sluice
