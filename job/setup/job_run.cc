// What a job file adds to its run's folder, and takes from it on resuming.
#include <filesystem>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/io/file_system.h"
#include "job/ranks/cluster_state.h"
#include "job/setup/image_settings.h"
#include "job/setup/job_setup.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/hub_folder.h"
#include "job/train/saved_model.h"

namespace sluice {
namespace {

constexpr char kNamingNote[] = "weight names";
constexpr int64_t kMaxJobBytes = 4 << 20;

absl::StatusOr<JobFile> LastJob(const RunFolder& folder) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder.job_path(), kMaxJobBytes));
  return JobFile::Parse(folder.job_path(), text);
}

// As overrides, the keys that the job leaves to `model.weights`, with the values that those gave when the run
// began. They may have gone or changed since. Any fault in the files is reported later.
std::vector<std::string> KeysFromFirstWeights(const JobOptions& options, const RunFolder& folder) {
  if (!folder.HasCheckpoint() && !folder.HasModel()) return {};
  const absl::StatusOr<JobFile> now = JobFile::Read(options.path, options.overrides);
  const absl::StatusOr<JobFile> before = LastJob(folder);
  if (!now.ok() || !before.ok()) return {};
  const config::Model& model = now->job.model();
  if (!model.has_weights() && !before->job.model().has_weights()) return {};
  const std::map<std::string, std::string> values = ValuesByKey(before->job);
  const bool named = model.kind_case() != config::Model::KIND_NOT_SET;
  // Weights that can still be read give them again, and any change shows.
  const bool gone = model.has_weights() && !Pretrained::Open(model, JobFile::Use::kTraining).ok();
  std::vector<std::string> keys = named ? OpenArchitectureKeys(model, gone) : std::vector<std::string>();
  if (!named && gone) {
    for (const auto& [key, value] : values) {
      if (key.starts_with(FamilyKey(before->job.model()) + ".")) keys.push_back(key);
    }
  }
  if (!model.has_dtype()) keys.emplace_back("model.dtype");
  if (HasPhotos(now->job.data().train()) && now->job.data().image().mean().empty())
    keys.emplace_back("data.image.mean");
  if (HasPhotos(now->job.data().train()) && now->job.data().image().std().empty())
    keys.emplace_back("data.image.std");
  if (model.kind_case() == before->job.model().kind_case() && !GivenClassCount(model) &&
      !model.has_class_names() &&
      (!now->job.data().train().has_image_folder() || now->job.data().train().image_folder().has_masks()))
    keys.push_back(ClassCountKey(model));
  std::erase_if(keys, [&](const std::string& key) { return !values.contains(key); });
  for (std::string& key : keys) key += "=" + values.at(key);
  if (gone && !model.has_tokenizer() && folder.Added().contains("tokenizer.json"))
    keys.push_back(
        "model.tokenizer=" +
        nlohmann::json(folder.path()).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  return keys;
}

bool WritesOnnx(const JobModel& model, const RunFolder& folder) {
  return model.traits().imported && !folder.HasUsersOwn(kOnnxModel) && !folder.HasUsersOwn(kOnnxData);
}

}  // namespace

absl::StatusOr<JobSetup> JobSetup::LoadToResume(JobOptions options, const RunFolder& folder,
                                                const Cluster& cluster) {
  const std::string own =
      cluster.rank() == 0 ? absl::StrJoin(KeysFromFirstWeights(options, folder), "\n") : "";
  ASSIGN_OR_RETURN(const std::vector<std::string> all, StateOf(cluster).peers->AllGather(own));
  for (const std::string_view key : absl::StrSplit(all[0], '\n', absl::SkipEmpty()))
    options.overrides.emplace_back(key);
  options.resumed.emplace();
  // Restore reports any fault in the checkpoint.
  const auto newest = CheckpointWeights::Find(folder.checkpoints_path());
  if (newest.ok() && newest->has_value()) {
    for (const auto& [name, shape] : (*newest)->shapes) options.resumed->insert(name);
  }
  return Load(options, cluster);
}

absl::Status JobSetup::CheckInputsSurvive(const RunFolder& folder, bool overwrite) const {
  // A resumed run leaves the job.yaml that it was given as it is.
  if (overwrite || !folder.IsJob(given_.path)) RETURN_IF_ERROR(folder.CheckSurvives(given_.path));
  for (const auto& [key, path] : PathsByKey(file_->job)) {
    if (overwrite || key != "model.tokenizer")
      RETURN_IF_ERROR(file_->places.Blame(key, folder.CheckSurvives(path)));
  }
  return absl::OkStatus();
}

absl::Status JobSetup::ConvertModel(const RunFolder& folder) const {
  if (!WritesOnnx(model_, folder)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const checkpoint::MappedWeights weights,
                   checkpoint::MappedWeights::Open(folder.model_path()));
  return model_.family().onnx()->Save(folder.onnx_path(), weights.tensors);
}

// A run that is still going has another newest checkpoint from one moment to the next.
Notes JobSetup::FleetingValues() const {
  const Pretrained* weights = model_.pretrained();
  if (weights == nullptr || !weights->stands_in) return {};
  return {{"model.weights", std::filesystem::path(weights->path).filename()}};
}

absl::StatusOr<Notes> JobSetup::KeysOfLastStart(const RunFolder& folder) const {
  ASSIGN_OR_RETURN(const JobFile before, LastJob(folder));
  return ValuesOfAllKeys(before.job);
}

// An imported model's buffers are declared by freezing them. Its hash shows whether its declarations still
// name the same parameters.
bool JobSetup::Excuses(const std::string& key) const {
  return key == "model.freeze" && model_.traits().imported;
}

void JobSetup::ResumeFrom(const Notes& checkpoint) const {
  if (checkpoint.contains(kNamingNote)) model_.set_naming(checkpoint.at(kNamingNote));
}

absl::StatusOr<TrainingJob::Description> JobSetup::Describe(const RunFolder& folder, const Cluster& cluster,
                                                            bool resumed) const {
  const Family::TrainingNotes training = model_.family().DescribeTraining(spec().training);
  Description about;
  about.name = given_.path;
  about.lines = training.lines;
  about.log = training.log;
  about.notes[kNamingNote] = model_.naming();
  about.logs = true;
  // These let the saved model name its classes and prepare its images.
  RecordArchitecture(file_->job.model(), about.form.metadata);
  if (!model_.class_names().empty()) RecordClassNames(model_.class_names(), about.form.metadata);
  if (train().photos() != nullptr) {
    ASSIGN_OR_RETURN(const image::Recipe recipe, RecipeOf(*file_, model_, Mode::kEvaluate));
    RecordPreprocessing(recipe, about.form.metadata);
    const std::string notice = model_.DescribeOtherEvaluation(recipe);
    if (!notice.empty() && !resumed) absl::StrAppend(&about.lines, "note: ", notice, "\n");
  }
  RETURN_IF_ERROR(cluster.Agree(DescribeHubFolder(file_->job.model(), model_, about)));
  if (WritesOnnx(model_, folder)) {
    about.added.insert({{kOnnxModel, std::nullopt}, {kOnnxData, std::nullopt}});
  } else if (model_.traits().imported) {
    absl::StrAppend(&about.lines, "note: the folder has its own ", kOnnxModel, ", so the run writes none\n");
  }
  config::Job filled = file_->job;
  filled.mutable_launch()->set_nproc_per_node(StateOf(cluster).local_size);
  if (cluster.rank() == 0 && !folder.IsJob(given_.path)) about.job_yaml = ToYaml(filled);
  return about;
}

}  // namespace sluice
