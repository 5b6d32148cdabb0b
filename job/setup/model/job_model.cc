#include "job/setup/model/job_model.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/data/sources/sample_source.h"
#include "job/ops.h"
#include "job/record/recorder.h"
#include "job/setup/model/renaming.h"
#include "job/setup/objective.h"
#include "job/train/interruption.h"
#include "job/train/report.h"
#include "job/train/saved_model.h"
#include "tools/cli/commands/classify.h"

namespace sluice {
namespace {

absl::Status CheckOne(std::string_view what, const std::vector<Family::Port>& ports) {
  if (ports.size() == 1) return absl::OkStatus();
  const auto print = [](std::string* out, const Family::Port& port) { out->append(port.name); };
  return Invalid("the model has ", ports.size(), " ", what, "s [", absl::StrJoin(ports, ", ", print),
                 "], but a job's data and loss need exactly one; export it so, or use the C++ API");
}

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

absl::StatusOr<JobModel> JobModel::Open(JobFile& file, JobFile::Use use, const std::set<std::string>& saved) {
  JobModel model(file);
  if (file.job.model().has_weights()) {
    model.pretrained_ = Pretrained::Open(file.job.model());
    if (model.pretrained_.ok()) *file.job.mutable_model() = model.pretrained_->model;
    if (use == JobFile::Use::kInference) RETURN_IF_ERROR(model.CheckWeights());
  }
  RETURN_IF_ERROR(model.family_->Open(file, use, model.pretrained(), saved));
  model.traits_ = model.family_->traits();
  RETURN_IF_ERROR(model.SettleClasses(*file.job.mutable_model(), use));
  model.traits_ = model.family_->traits();  // With those.
  const Pretrained* weights = model.pretrained();
  if (weights != nullptr && HasPhotos(file.job.data().train()) &&
      weights->image.mean_size() + weights->image.std_size() > 0)
    weights->FillIn(*file.job.mutable_data()->mutable_image(), /*all=*/false);
  return model;
}

absl::Status JobModel::CheckWeights() const {
  return file_->job.model().has_weights() ? file_->places.Blame("model.weights", pretrained_.status())
                                          : absl::OkStatus();
}

absl::Status JobModel::SettleClasses(config::Model& model, JobFile::Use use) {
  ASSIGN_OR_RETURN(classes_, ClassNames::OfJob(*file_, use));
  if (!traits_.head.empty()) {
    if (!GivenClassCount(model)) {
      const int64_t named = classes_.folders > 0 ? classes_.folders : std::ssize(classes_.names);
      const auto count = static_cast<int>(named > 0 ? named : StoredHeadSize().value_or(ClassCount(model)));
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

std::optional<Shape> JobModel::UsualSample() const {
  if (traits_.sample.empty() || std::ranges::min(traits_.sample) < 1) return std::nullopt;
  return traits_.sample;
}

absl::Status JobModel::CheckTakesSamples() const {
  RETURN_IF_ERROR(file_->places.Blame(key(), CheckOne("input", traits_.inputs)));
  return file_->places.Blame(key(), CheckOne("output", traits_.outputs));
}

Value JobModel::operator()(const Scope& scope, Value input) const {
  Outputs outputs = family_->Forward(scope, {{input_name(), input}}, ObjectiveOf(file_->job).classifies);
  return Cast(outputs[traits_.outputs[0].name], DType::kF32);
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
  if (traits_.sample_outputs) {
    RETURN_IF_ERROR(CheckClassesFit(*traits_.sample_outputs));
    return Sample{{*traits_.sample_outputs}};
  }
  absl::StatusOr<Graph> recorded = Record(batch);
  // Weights that were refused have not filled in the keys that the job leaves to them.
  if (!recorded.ok()) RETURN_IF_ERROR(CheckWeights());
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

absl::Status JobModel::GiveWeights(const Cluster& cluster,
                                   const std::function<absl::Status(Tensors)>& set) const {
  if (!file_->job.model().has_weights()) return absl::OkStatus();
  const absl::StatusOr<MappedWeights> mapped =
      pretrained_.ok() ? MappedWeights::Open(pretrained_->path) : pretrained_.status();
  if (mapped.ok()) naming_ = family_->NamingOf(mapped->tensors);
  absl::StatusOr<Tensors> weights =
      mapped.ok() ? family_->FromFile(mapped->tensors, naming_) : mapped.status();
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
        if (name.starts_with(traits_.head + ".")) fresh[name] = weight.Clone();
        return absl::OkStatus();
      }));
      ReplaceHead(traits_.head, fresh, weights);
    }
    return program.SetWeights(weights);
  }));
  if (cluster.rank() != 0 || !pretrained_.ok()) return absl::OkStatus();
  Print(other ? absl::StrCat("note: the head in model.weights has ", *other, " classes, so ", traits_.head,
                             " is replaced by a fresh one of ", ClassCount(model), "\n")
              : DescribeRenaming(pretrained_->class_names, class_names()));
  return absl::OkStatus();
}

absl::Status JobModel::LoadWeights(Predictor& predictor) const {
  return GiveWeights(Cluster(), [&](const Tensors& weights) { return predictor.SetWeights(weights); });
}

std::vector<std::string> JobModel::FreezePatterns() const {
  std::vector<std::string> patterns;
  for (const std::string& pattern : file_->job.model().freeze())
    patterns.push_back(family_->OwnPattern(pattern));
  return patterns;
}

}  // namespace sluice
