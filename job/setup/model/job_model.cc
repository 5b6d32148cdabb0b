#include "job/setup/model/job_model.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/record/recorder.h"
#include "job/setup/model/renaming.h"
#include "job/train/interruption.h"
#include "job/train/report.h"

namespace sluice {
namespace {

absl::Status CheckOne(std::string_view what, const std::vector<Family::Port>& ports) {
  if (ports.size() == 1) return absl::OkStatus();
  const auto print = [](std::string* out, const Family::Port& port) { out->append(port.name); };
  return Invalid("the model has ", ports.size(), " ", what, "s [", absl::StrJoin(ports, ", ", print),
                 "], but to be given photographs it needs exactly one");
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
  spec.model = [&](const Scope& scope, const Inputs& given) {
    std::map<std::string, Value> values;
    for (const Family::Port& port : traits_.inputs) values[port.name] = given[port.name];
    return family_->Forward(scope, values, {});
  };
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

}  // namespace sluice
