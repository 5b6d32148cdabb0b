// A job file's `model`, built in or imported, and the settings that every use of it shares.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/config/job_file.h"
#include "job/setup/job_options.h"
#include "job/setup/model/class_names.h"
#include "job/setup/model/family.h"
#include "job/setup/model/pretrained.h"

namespace sluice {

// Errors quote the key at fault.
class JobModel {
 public:
  // `file` must outlive the model. It gets the keys that it leaves to the training folder and the weights:
  // the number of classes, a transformer's heads and epsilon, and the mean and deviation of photographs.
  static absl::StatusOr<JobModel> Open(JobFile& file, JobFile::Use use = JobFile::Use::kTraining,
                                       const std::set<std::string>& saved = {});

  const Family& family() const { return *family_; }
  const Family::Traits& traits() const { return traits_; }
  std::string key() const { return FamilyKey(file_->job.model()); }

  // Those of `model.class_names` or `data.train`'s folder. For inference, the weights' own go before the
  // folder's. There may be fewer than the model has outputs, or none.
  const std::vector<std::string>& class_names() const { return classes_.names; }
  absl::Status CheckClassesFit(int64_t outputs) const { return classes_.CheckFit(*file_, key(), outputs); }
  // Null without `model.weights` or `model.config`. Also if they cannot be read, which a resumed run does not
  // mind.
  const Pretrained* pretrained() const { return pretrained_.ok() ? &*pretrained_ : nullptr; }
  // Why they cannot, if the job names any.
  absl::Status CheckWeights() const;
  // Empty if nothing says where that is.
  std::string tokenizer_folder() const;
  DType stored_type() const;
  // Inference has none, unless the weights hold adapters.
  const std::optional<LoraOptions>& lora() const { return lora_; }
  // The number of classes in their head, if it is not the model's.
  std::optional<int64_t> OtherHeadSize() const;
  std::string DescribeOtherEvaluation(const image::Recipe& recipe) const {
    return pretrained_.ok() ? pretrained_->DescribeOtherEvaluation(recipe) : "";
  }

  // For photographs: that it has one input and one output.
  absl::Status CheckTakesSamples() const;
  std::string input_name() const { return traits_.inputs[0].name; }
  DType input_type() const { return traits_.inputs[0].dtype; }
  // The shape of one sample of an input, if the model is made for one.
  std::optional<Shape> UsualSample(size_t input = 0) const;
  struct Probed {
    Shapes outputs;                               // Whole.
    std::map<std::string, int64_t> vocabularies;  // For each input that indexes a table: its rows.
  };
  // What the model makes of inputs of these whole shapes.
  absl::StatusOr<Probed> Probe(const Shapes& inputs) const;

  // ---- job_settings.cc

  // For serving: if the model has an optional input of this name, it now needs it.
  void TakeIfOptional(const std::string& input);
  // From inputs of its ports' names.
  Model Forward() const;
  // The same as a job for a predictor, with no inputs declared.
  JobBuilder Serving() const;
  // With its weights. `inputs` has the shapes that the model leaves open.
  absl::StatusOr<Predictor> CompilePredictor(const Shapes& inputs, const JobOptions& options,
                                             const Cluster& cluster = {}) const;
  // Tells the builder the device, threads, limits, seed, passes, adapters and stored types.
  void Configure(JobBuilder& builder, const JobOptions& options) const;
  // Likewise the layout, and what is frozen or evaluates.
  void ConfigureTraining(JobBuilder& builder) const;
  // Puts the key at fault before an error of compiling.
  absl::Status Locate(const absl::Status& status) const;

  // ---- Weights

  // These give it `model.weights`, if the job names any. A program keeps its own head if theirs has another
  // number of classes.
  absl::Status LoadWeights(Program& program, const Cluster& cluster) const;
  absl::Status LoadWeights(Predictor& predictor, const Cluster& cluster = {}) const;
  // A training job names the weights that it starts from, if any, and its user will want those that it made.
  void NoticeUntrained(const JobOptions& options) const;
  static std::string AdviceOnTrainedWeights(const JobOptions& options);
  // The whole state as PyTorch has it: with an imported model's named constants, and under the names of
  // `model.weights`. It may be given any part of the weights.
  Tensors AsSaved(Tensors weights) const { return family_->ToFile(std::move(weights), naming_); }
  // Which of a model's forms those names have, so that a resumed run needs no `model.weights`.
  const std::string& naming() const { return naming_; }
  void set_naming(std::string naming) const { naming_ = std::move(naming); }

 private:
  JobModel(const JobFile& file, JobFile::Use use) : file_(&file), use_(use) {}

  absl::Status SettleClasses(config::Model& model, JobFile::Use use);
  absl::Status SettleAdapters(const config::Model& model);
  // Whether training may begin with its first values of this weight.
  bool MayBeFresh(const std::string& name) const;
  std::optional<int64_t> StoredHeadSize() const;
  absl::Status GiveWeights(const Cluster& cluster, const std::function<absl::Status(Tensors)>& set) const;

  const JobFile* file_;
  JobFile::Use use_;
  std::shared_ptr<Family> family_;
  std::optional<LoraOptions> lora_;
  Family::Traits traits_;
  ClassNames classes_;
  absl::StatusOr<Pretrained> pretrained_;
  mutable std::string naming_;
};

}  // namespace sluice
