// A job file's `model`, built in or imported, and the settings that every use of it shares.
#pragma once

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

  // The rest is for a model that a data set can feed, which this checks: one input and one output.
  absl::Status CheckTakesSamples() const;
  std::string input_name() const { return onnx_ ? onnx_->inputs()[0].name : kInput; }
  DType input_type() const { return onnx_ ? onnx_->inputs()[0].dtype : DType::kF32; }
  // In f32.
  Value operator()(const Scope& scope, Value input) const;
  // The output for one sample of a batch of this shape.
  absl::StatusOr<Shape> SampleOutput(const Shape& batch) const;

  // Tells the builder the device, threads, limits, seed and passes.
  void Configure(JobBuilder& builder, const JobOptions& options) const;
  // Gives `model.weights`, if the job names any, to `set`.
  absl::Status LoadWeights(const Cluster& cluster,
                           const std::function<absl::Status(const Tensors&)>& set) const;
  // The patterns of `model.freeze`, without those that name only tensors which are never trained anyway.
  std::vector<std::string> FreezePatterns() const;
  // Which of an imported model's tensors are trained is our guess, so the user gets to see it.
  std::string DescribeTraining() const;
  // Adds an imported model's named constants, so that PyTorch finds its whole state.
  Tensors WithBuffers(Tensors weights) const;

 private:
  explicit JobModel(const JobFile& file) : file_(&file) {}

  const JobFile* file_;
  std::optional<OnnxModel> onnx_;
};

}  // namespace sluice
