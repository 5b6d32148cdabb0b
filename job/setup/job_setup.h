// Turns a job file into calls of the C++ API.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/config/job_file.h"
#include "job/setup/objective.h"
#include "job/train/dataset.h"
#include "tools/cli/commands/commands.h"

namespace sluice {

struct DetailedPlan;

// With `data.image.skip_unreadable`, a step's output of the whole batch's targets.
inline constexpr char kTargetsSeen[] = "targets";

// Errors quote the key at fault.
class JobSetup {
 public:
  // Reads the job file and the headers of its data.
  static absl::StatusOr<JobSetup> Open(const JobOptions& options);
  // For a job that will run: checks all its data too, and that the ranks have one job. Every rank calls it,
  // and gets the same error.
  static absl::StatusOr<JobSetup> Load(const JobOptions& options, const Cluster& cluster);

  const JobFile& file() const { return *file_; }
  const JobModel& model() const { return model_; }
  const Dataset& train() const { return train_; }
  const std::optional<Dataset>& eval() const { return eval_; }
  // The length of the run. A job that is only planned need not give one, and then has one epoch.
  int64_t steps() const;
  bool saves_checkpoints() const { return file_->job.checkpoint().keep() > 0; }
  // Apart from the evaluation at the end.
  bool EvaluatesAfter(int64_t step) const;
  // What the user should know about the data.
  std::vector<std::string> DataNotices() const;

  // Prepares every batch size that the run will meet.
  JobBuilder Builder(bool with_evaluation) const;
  // These quote the job file in errors.
  absl::StatusOr<Program> Compile(const JobBuilder& builder, const Cluster& cluster) const;
  // Gives the program the job's `model.weights`, if it names any.
  absl::Status LoadWeights(Program& program, const Cluster& cluster) const;
  absl::StatusOr<DetailedPlan> Plan(int ranks, bool keep_plans) const;

 private:
  JobSetup(JobOptions options, std::unique_ptr<const JobFile> file, JobModel model, Dataset train)
      : options_(std::move(options)),
        file_(std::move(file)),
        model_(std::move(model)),
        train_(std::move(train)) {}

  absl::Status OpenEvaluation();
  absl::Status CheckKeysAgree() const;
  absl::Status LoadData(int local_ranks);
  void DeclareInputs(JobBuilder& builder, bool with_evaluation) const;
  absl::Status Locate(const absl::Status& status) const;

  JobOptions options_;
  std::unique_ptr<const JobFile> file_;  // The model and the data sets point to it.
  JobModel model_;
  Dataset train_;
  std::optional<Dataset> eval_;
};

}  // namespace sluice
