// A job file as the trainer's job.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/setup/job_options.h"
#include "job/setup/model/job_model.h"
#include "job/train/training_job.h"

namespace sluice {

struct DetailedPlan;

// Errors quote the key at fault.
class JobSetup final : public TrainingJob {
 public:
  // Reads the job file and the headers of its data, or all of a text or chat.
  static absl::StatusOr<JobSetup> Open(const JobOptions& options);
  // For a job that will run: checks all its data too, and that the ranks have one job. Every rank calls these
  // two, and gets the same error.
  static absl::StatusOr<JobSetup> Load(const JobOptions& options, const Cluster& cluster);
  // With what the run in `folder` took from its first weights.
  static absl::StatusOr<JobSetup> LoadToResume(JobOptions options, const RunFolder& folder,
                                               const Cluster& cluster);

  const JobFile& file() const { return *file_; }
  const JobModel& model() const { return model_; }
  absl::StatusOr<DetailedPlan> Plan(int ranks, bool keep_plans) const;

  std::string Label(const std::string& key) const override { return file_->places.Label(key); }
  absl::Status LoadWeights(Program& program, const Cluster& cluster) const override {
    return model_.LoadWeights(program, cluster);
  }
  Tensors AsSaved(Tensors weights) const override { return model_.AsSaved(std::move(weights)); }
  Notes Keys() const override { return ValuesOfAllKeys(file_->job); }
  bool SumsLossParts() const override { return true; }
  bool MayHaveLostGradients() const override {
    return model_.traits().imported && !model_.family().onnx()->is_lossless();
  }
  absl::StatusOr<Notes> ModelIdentity() const override { return model_.family().Identity(); }

  // ---- job_run.cc, as LoadToResume is.

  absl::Status CheckInputsSurvive(const RunFolder& folder, bool overwrite) const override;
  absl::Status ConvertModel(const RunFolder& folder) const override;
  Notes FleetingValues() const override;
  absl::StatusOr<Notes> KeysOfLastStart(const RunFolder& folder) const override;
  bool Excuses(const std::string& key) const override;
  void ResumeFrom(const Notes& checkpoint) const override;
  absl::StatusOr<Description> Describe(const RunFolder& folder, const Cluster& cluster,
                                       bool resumed) const override;

 private:
  JobSetup(JobOptions given, std::unique_ptr<const JobFile> file, JobModel model)
      : given_(std::move(given)), file_(std::move(file)), model_(std::move(model)) {}

  absl::Status Build();
  absl::Status CheckRuns() const;
  absl::Status Locate(const absl::Status& status) const override;

  JobOptions given_;
  std::unique_ptr<const JobFile> file_;  // The model and the sources point to it.
  JobModel model_;
};

}  // namespace sluice
