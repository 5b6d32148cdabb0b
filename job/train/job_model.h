// A job file's `model`, built in or imported, and the settings that every use of it shares.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/builder.h"
#include "job/files/job_file.h"
#include "job/onnx/model.h"
#include "job/train/commands.h"

namespace sluice {

// What a built-in model calls its tensors, and what a `tensors` file calls its own.
inline constexpr char kInput[] = "input";
inline constexpr char kOutput[] = "output";
inline constexpr char kTarget[] = "target";

// Errors quote the key at fault.
class JobModel {
 public:
  // `file` must outlive the model.
  static absl::StatusOr<JobModel> Open(const JobFile& file);

  const std::optional<OnnxModel>& onnx() const { return onnx_; }
  std::string key() const;  // "model.resnet"

  // Of `data.train`'s folder, or else those that came with the weights; empty if nothing names them.
  const std::vector<std::string>& class_names() const { return class_names_; }
  // What a folder of pretrained weights says about the images that they expect.
  struct Preprocessing {
    std::optional<std::array<float, 3>> mean;
    std::optional<std::array<float, 3>> std;
    std::optional<int> size;
    std::optional<int> resize;
    std::optional<bool> bicubic;
  };
  const Preprocessing& preprocessing() const { return preprocessing_; }

  // The rest is for a model that a data set can feed, which this checks: one input and one output.
  absl::Status CheckTakesSamples() const;
  std::string input_name() const { return onnx_ ? onnx_->inputs()[0].name : kInput; }
  DType input_type() const;
  // The shape of one sample, if the model is made for one.
  std::optional<Shape> UsualSample() const;
  // In f32.
  Value operator()(const Scope& scope, Value input) const;
  struct Sample {
    Shape output;
    std::optional<int64_t> vocabulary;  // The rows of the table that the inputs index, if they do.
  };
  // What the model makes of one sample of a batch of this shape.
  absl::StatusOr<Sample> Probe(const Shape& batch) const;

  // Tells the builder the device, threads, limits, seed and passes.
  void Configure(JobBuilder& builder, const JobOptions& options) const;
  // Gives `model.weights`, if the job names any, to `set`.
  absl::Status LoadWeights(const Cluster& cluster,
                           const std::function<absl::Status(const Tensors&)>& set) const;
  // A pattern of `model.freeze` in the model's own names; GPT-2's may be written as its files have them.
  std::string FullPattern(const std::string& pattern) const;
  // The patterns of `model.freeze`, without those that name only tensors which are never trained anyway.
  std::vector<std::string> FreezePatterns() const;
  // Which of an imported model's tensors are trained is our guess, so the user gets to see it.
  std::string DescribeTraining() const;
  // The whole state as PyTorch has it: with an imported model's named constants, and under the names of
  // `model.weights`.
  Tensors AsSaved(Tensors weights) const;
  // Which of a model's forms those names have, so that a resumed run needs no `model.weights`.
  const std::string& naming() const { return naming_; }
  void set_naming(std::string naming) const { naming_ = std::move(naming); }

 private:
  explicit JobModel(const JobFile& file) : file_(&file) {}

  const JobFile* file_;
  std::optional<OnnxModel> onnx_;
  std::vector<std::string> class_names_;
  Preprocessing preprocessing_;
  mutable std::string naming_;
};

}  // namespace sluice
