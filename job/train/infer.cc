// `sluice infer` and `sluice bench --infer`: a job's model behind a Predictor.
#include <algorithm>
#include <filesystem>
#include <random>

#include "core/status.h"
#include "job/files/safetensors.h"
#include "job/files/safetensors_file.h"
#include "job/train/classify.h"
#include "job/train/commands.h"
#include "job/train/dataset.h"
#include "job/train/model/job_model.h"
#include "job/train/report.h"
#include "job/train/run_folder.h"
#include "job/train/timing.h"

namespace sluice {
namespace {

constexpr int64_t kDefaultTimedSteps = 10;

std::vector<OnnxModel::Port> InputsOf(const JobModel& model) {
  return model.onnx() ? model.onnx()->inputs()
                      : std::vector<OnnxModel::Port>{{.name = kInput, .dtype = model.input_type()}};
}

// For inputs like `inputs`.
absl::StatusOr<Predictor> Compile(const JobModel& model, const JobOptions& options, const Tensors& inputs) {
  const auto forward = [model](const Scope& scope, const Inputs& given) {
    return Outputs{{kOutput, model(scope, given[kInput])}};
  };
  JobBuilder builder = model.onnx() ? model.onnx()->Job() : JobBuilder(forward);
  for (const OnnxModel::Port& port : InputsOf(model)) {
    if (!port.shape) builder.Input(port.name, inputs.at(port.name).shape(), port.dtype);
  }
  model.Configure(builder, options);
  ASSIGN_OR_RETURN(Predictor predictor, builder.CompilePredictor());
  RETURN_IF_ERROR(model.LoadWeights(predictor));
  return predictor;
}

// The model's inputs from a file, with floats, and a built-in model's ids, in the width that it takes.
absl::StatusOr<Tensors> ReadInputs(const JobModel& model, const std::string& path) {
  ASSIGN_OR_RETURN(const Tensors stored, LoadSafetensors(path));
  Tensors inputs;
  for (const OnnxModel::Port& port : InputsOf(model)) {
    const auto found = stored.find(port.name);
    if (found == stored.end())
      return Invalid(path, " has no tensor \"", port.name, "\", which the model needs; it holds ",
                     ListNames(stored));
    const Tensor& tensor = found->second;
    const bool converts =
        IsFloat(tensor.dtype()) == IsFloat(port.dtype) && (IsFloat(port.dtype) || !model.onnx());
    inputs[port.name] = converts ? tensor.Cast(port.dtype) : tensor;
  }
  for (const auto& [name, tensor] : stored) {
    if (!inputs.contains(name))
      Notice(absl::StrCat(path, ": \"", name, "\" is no input of the model, and is not used"));
  }
  return inputs;
}

// Before the model runs, which may take long.
absl::Status CheckOutputPath(const std::filesystem::path& path) {
  std::error_code error;
  if (is_directory(path, error))
    return Invalid("--output ", path.string(), " is a folder, but must be a file");
  if (!path.has_parent_path() || is_directory(path.parent_path(), error)) return absl::OkStatus();
  return Invalid("--output ", path.string(), ": there is no folder ", path.parent_path().string());
}

// A training job names the weights that it starts from, if any, and its user will want those that it made.
absl::Status CheckWeightsAreTrained(const JobFile& file, const JobModel& model, const JobOptions& options) {
  RunFolder run(std::filesystem::path(options.path).parent_path());
  if (run.job_path() != options.path || !run.HasRun()) run = RunFolder(RunFolder::DefaultFor(options.path));
  const std::string advice = absl::StrCat("; for a run's result, add --set model.weights=", run.model_path());
  if (const std::optional<int64_t> stored = model.OtherHeadSize()) {
    return file.places.Blame(
        "model.weights",
        Invalid("their head has ", *stored, " classes, but the model has ", ClassCount(file.job.model()),
                ", and only training replaces a head", advice));
  }
  const bool has_weights = file.job.model().has_weights();
  if (!has_weights && !model.onnx()) {
    Notice("the job gives no model.weights, so the model is untrained" + advice);
  } else if (file.job.has_optimizer() &&
             !(has_weights && file.places.Of("model.weights").starts_with("--set"))) {
    Notice("these are the weights that the job starts from" + advice);
  }
  return absl::OkStatus();
}

absl::Status InferImages(JobFile& file, const JobModel& model, const JobOptions& options,
                         const std::string& input_path, const std::string& output_path) {
  if (const Pretrained* weights = model.pretrained())
    weights->FillIn(*file.job.mutable_data()->mutable_image(), /*all=*/true);
  ASSIGN_OR_RETURN(const Tensor logits,
                   Classify(file, model, input_path, /*keep=*/!output_path.empty(),
                            [&](const Tensors& inputs) { return Compile(model, options, inputs); }));
  if (output_path.empty()) return absl::OkStatus();
  return SaveSafetensors(output_path, {{model.onnx() ? model.onnx()->outputs()[0].name : kOutput, logits}});
}

// The first batch of the job's data. For synthetic data: noise, or random ids if the model takes integers.
absl::StatusOr<Tensor> FirstBatch(const JobFile& file, const JobModel& model) {
  ASSIGN_OR_RETURN(Dataset data,
                   Dataset::Open(file, model, file.job.data().has_eval() ? Mode::kEvaluate : Mode::kTrain));
  RETURN_IF_ERROR(data.Load());
  if (!data.synthetic()) return data.FirstInputs();
  const Tensor noise(DType::kF32, data.InputShape(data.batches().batch));
  std::mt19937_64 random(file.job.seed());
  std::normal_distribution<float> normal;
  std::uniform_int_distribution<int64_t> id(0, data.vocabulary() - 1);
  std::ranges::generate(noise.values<float>(), [&] {
    return IsFloat(model.input_type()) ? normal(random) : static_cast<float>(id(random));
  });
  return noise.Cast(model.input_type());
}

}  // namespace

absl::Status InferJob(const JobOptions& options, const std::string& input_path,
                      const std::string& output_path) {
  if (!output_path.empty()) RETURN_IF_ERROR(CheckOutputPath(output_path));
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(options.path, options.overrides, JobFile::Use::kInference));
  ASSIGN_OR_RETURN(const JobModel model, JobModel::Open(file, JobFile::Use::kInference));
  ASSIGN_OR_RETURN(const bool images, HoldsImages(input_path));
  if (!images && output_path.empty())
    return Invalid("infer needs --output FILE, since ", input_path, " holds tensors");
  RETURN_IF_ERROR(CheckWeightsAreTrained(file, model, options));
  if (images) return InferImages(file, model, options, input_path, output_path);
  ASSIGN_OR_RETURN(const Tensors inputs, ReadInputs(model, input_path));
  ASSIGN_OR_RETURN(const Predictor predictor, Compile(model, options, inputs));
  ASSIGN_OR_RETURN(const Tensors outputs, predictor.Run(inputs));
  RETURN_IF_ERROR(SaveSafetensors(output_path, outputs));
  for (const auto& [name, tensor] : outputs)
    Print(absl::StrCat(name, ": ", NameOf(tensor.dtype()), ToString(tensor.shape()), "\n"));
  return absl::OkStatus();
}

absl::Status BenchInference(const JobOptions& options) {
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(options.path, options.overrides, JobFile::Use::kInference));
  if (const config::Data& data = file.job.data(); !data.has_train() || !data.has_batch()) {
    const char* key = !file.job.has_data() ? "data" : data.has_train() ? "data.batch" : "data.train";
    return Invalid(file.places.Of(key), ": missing key \"", key, "\", which gives the batch to time");
  }
  const int64_t steps = file.job.has_steps() ? file.job.steps() : kDefaultTimedSteps;
  if (steps == 0) return file.places.Blame("steps", NothingToTime());
  ASSIGN_OR_RETURN(const JobModel model, JobModel::Open(file, JobFile::Use::kInference));
  RETURN_IF_ERROR(model.CheckTakesSamples());
  ASSIGN_OR_RETURN(const Tensor batch, FirstBatch(file, model));
  const Tensors inputs{{model.input_name(), batch}};

  // The first call folds the constants, and may have to compile.
  Stopwatch clock;
  ASSIGN_OR_RETURN(const Predictor predictor, Compile(model, options, inputs));
  ASSIGN_OR_RETURN(const Tensors outputs, predictor.Run(inputs));
  const double compile_ms = clock.LapMilliseconds();
  Print(absl::StrCat("timing ", Plural(steps, "prediction"), " on ", predictor.device(), "\n"));
  std::vector<double> laps;
  for (int64_t step = 0; step - kWarmUpSteps < steps; ++step) {
    RETURN_IF_ERROR(predictor.Run(inputs, outputs));
    laps.push_back(clock.LapMilliseconds());
  }
  PrintTiming({WarmMedian(laps), compile_ms}, static_cast<double>(batch.shape()[0]));
  return absl::OkStatus();
}

}  // namespace sluice
