// What a run trains: a model, its data and the trainer's options. A job file adds to this what it alone
// knows.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/status.h"
#include "job/io/safetensors_file.h"
#include "job/train/dataset.h"
#include "job/train/run_folder.h"
#include "job/train/saved_form.h"
#include "job/trainer.h"

namespace sluice {

// With `skip_unreadable`, a step's output of the whole batch's targets.
inline constexpr char kTargetsSeen[] = "skipping/targets";
// The entry that evaluates the average of the weights, and the start of its figures' names.
inline constexpr char kAverageEntry[] = "ema";

// Settings are named by their keys in job files.
class TrainingJob {
 public:
  TrainingJob(TrainingJob&&) = default;
  virtual ~TrainingJob() = default;

  const TrainerOptions& options() const { return options_; }
  const Dataset& train() const { return *train_; }
  const std::optional<Dataset>& eval() const { return eval_; }
  // The length of the run. A job that is only planned need not give one, and then has one epoch.
  int64_t steps() const;
  bool saves_checkpoints() const { return options_.checkpoint.keep > 0; }
  bool averages() const { return spec().averages(); }
  // Those that a step runs, in order.
  std::vector<std::string> TrainingEntries() const;
  // Apart from the evaluation at the end.
  bool EvaluatesAfter(int64_t step) const;
  // What the user should know about the data.
  std::vector<std::string> DataNotices() const;

  // Prepares every batch size that will be met: by a whole run, with all that it shows, or by its steps
  // alone.
  JobBuilder Builder(bool whole_run) const;
  absl::StatusOr<Program> Compile(const JobBuilder& builder, const Cluster& cluster) const;

  // What errors about a key begin with.
  virtual std::string Label(const std::string& key) const { return key; }
  template <typename... Parts>
  absl::Status Refuse(const std::string& key, const Parts&... parts) const {
    return Annotate(Label(key), Invalid(parts...));
  }

  // ---- What a run asks.

  // Gives the program its first weights, if the job names any.
  virtual absl::Status LoadWeights(Program& program, const Cluster& cluster) const = 0;
  // Whether its outputs under kLossPart add up to its loss.
  virtual bool SumsLossParts() const { return false; }
  // Any part of the weights, as the model's file has them.
  virtual Tensors AsSaved(Tensors weights) const { return weights; }
  // On rank 0, once that file is written: saves the model in any further form.
  virtual absl::Status ConvertModel(const RunFolder& /*folder*/) const { return absl::OkStatus(); }
  virtual bool MayHaveLostGradients() const { return false; }
  // Refuses a run that would delete one of its own inputs.
  virtual absl::Status CheckInputsSurvive(const RunFolder& folder, bool overwrite) const = 0;

  // A value for each key, for ranks and checkpoints to compare.
  virtual Notes Keys() const = 0;
  // The same for ranks alone, of what may change from one moment to the next.
  virtual Notes FleetingValues() const { return {}; }
  // The same of what the keys do not say of the model. It may take long.
  virtual absl::StatusOr<Notes> ModelIdentity() const { return Notes(); }
  // Those of the folder's job.yaml, or none.
  virtual absl::StatusOr<Notes> KeysOfLastStart(const RunFolder& /*folder*/) const { return Notes(); }
  // Whether a resumed run may change this key, although its rule says otherwise.
  virtual bool Excuses(const std::string& /*key*/) const { return false; }
  virtual void ResumeFrom(const Notes& /*checkpoint*/) const {}

  struct Description {
    std::string name = "the model";
    std::string lines;  // To print,
    std::string log;    // and for the log alone.
    SavedForm form;
    AddedFiles added;
    Notes notes;
    std::optional<std::string> job_yaml;
    bool logs = false;  // The process's log is the run's to take.
  };
  // Once the program has its weights.
  virtual absl::StatusOr<Description> Describe(const RunFolder& /*folder*/, const Cluster& /*cluster*/,
                                               bool /*resumed*/) const {
    return Description();
  }

 protected:
  TrainingJob() = default;

  // The options' sources are not read here. In this order, and before all the above:
  absl::Status SetUp(const JobBuilder& builder, const TrainerOptions& options, Dataset::Contents train,
                     std::optional<Dataset::Contents> eval, Mixer columns_to_mix = {});
  // For a job that will run. Every rank calls it, and gets the same error.
  absl::Status LoadData(const Cluster& cluster);

  // Puts the key at fault before an error of compiling.
  virtual absl::Status Locate(const absl::Status& status) const;
  const JobSpec& spec() const { return JobSpecOf(builder_); }
  void SetUses(const std::map<std::string, ColumnUse>& uses);
  JobBuilder& builder() { return builder_; }
  void AddNotice(std::string notice) { notices_.push_back(std::move(notice)); }

 private:
  absl::Status CheckOptions() const;
  absl::Status CheckSetsAgree() const;
  int64_t DeclaredRows() const;

  TrainerOptions options_;
  JobBuilder builder_{Model()};  // Without inputs.
  std::optional<Dataset> train_;
  std::optional<Dataset> eval_;
  std::vector<std::string> notices_;
};

}  // namespace sluice
