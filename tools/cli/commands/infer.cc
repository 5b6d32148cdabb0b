// `sluice infer` and `sluice bench --infer`: a job's model behind a Predictor.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <random>

#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/checkpoint/soundness.h"
#include "job/data/image_set.h"
#include "job/files/safetensors.h"
#include "job/io/safetensors_file.h"
#include "job/setup/model/job_model.h"
#include "job/setup/wiring.h"
#include "job/train/dataset.h"
#include "job/train/report.h"
#include "job/train/run_folder.h"
#include "job/train/timing.h"
#include "tools/cli/commands/classify.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/profile.h"
#include "tools/cli/commands/row_pieces.h"

namespace sluice {
namespace {

constexpr int64_t kDefaultTimedSteps = 10;

// For inputs like `inputs`.
absl::StatusOr<Predictor> Compile(const JobModel& model, const JobOptions& options, const Tensors& inputs) {
  Shapes shapes;
  for (const auto& [name, tensor] : inputs) shapes[name] = tensor.shape();
  return model.CompilePredictor(shapes, options);
}

// The model's inputs in a file, with floats, and a built-in model's ids, in the width that it takes.
class StoredInputs {
 public:
  static absl::StatusOr<StoredInputs> Open(JobModel& model, const std::string& path) {
    StoredInputs stored;
    ASSIGN_OR_RETURN(stored.files_, OpenSafetensors(path));
    std::map<std::string, const SafetensorsFile*> unused;
    for (const SafetensorsFile& file : stored.files_) {
      for (const auto& [name, entry] : file.entries) unused[name] = &file;
    }
    for (const auto& [name, file] : unused) model.TakeIfOptional(name);
    const std::string held = ListNames(unused);
    for (const Family::Port& port : model.traits().inputs) {
      if (!unused.contains(port.name))
        return Invalid(path, " has no tensor \"", port.name, "\", which the model needs; it holds ", held);
      const SafetensorsFile* file = stored.file_of_[port.name] = unused.extract(port.name).mapped();
      const SafetensorsFile::Entry& entry = file->entries.at(port.name);
      const bool converts =
          IsFloat(entry.dtype) == IsFloat(port.dtype) && (IsFloat(port.dtype) || !model.traits().imported);
      stored.specs_.push_back({port.name, entry.shape, converts ? port.dtype : entry.dtype});
    }
    for (const auto& [name, file] : unused)
      Notice(absl::StrCat(path, ": \"", name, "\" is no input of the model, and is not used"));
    return stored;
  }

  const std::vector<InputSpec>& specs() const { return specs_; }

  // The piece that begins at this row.
  absl::StatusOr<Tensors> Read(const RowPieces& pieces, int64_t first_row) const {
    Tensors inputs;
    for (const InputSpec& input : specs_) {
      const SafetensorsFile& file = *file_of_.at(input.name);
      const SafetensorsFile::Entry& entry = file.entries.at(input.name);
      ASSIGN_OR_RETURN(const Tensor tensor, pieces.cut.contains(input.name)
                                                ? file.Read(entry, first_row, pieces.rows)
                                                : file.Read(entry));
      RETURN_IF_ERROR(file.file->CheckUnmodified());
      inputs[input.name] = tensor.Cast(input.dtype);
    }
    return inputs;
  }

 private:
  std::vector<SafetensorsFile> files_;
  std::map<std::string, const SafetensorsFile*> file_of_;
  std::vector<InputSpec> specs_;
};

absl::Status InferTensors(const JobFile& file, JobModel& model, const JobOptions& options,
                          const std::string& input_path, const std::string& output_path) {
  ASSIGN_OR_RETURN(const StoredInputs stored, StoredInputs::Open(model, input_path));
  JobSpec spec = JobSpecOf(model.Serving());
  spec.inputs = stored.specs();
  if (file.job.parallel().has_memory_limit()) spec.memory_limit = file.job.parallel().memory_limit();
  const RowPieces pieces = RowPieces::Of(spec).value_or(RowPieces());
  ASSIGN_OR_RETURN(Tensors inputs, stored.Read(pieces, 0));
  ASSIGN_OR_RETURN(const Predictor predictor, Compile(model, options, inputs));
  ASSIGN_OR_RETURN(const Tensors outputs, predictor.Run(inputs));

  Tensors shapes;
  for (const auto& [name, tensor] : outputs) {
    Shape shape = tensor.shape();
    if (!pieces.cut.empty()) shape[0] = pieces.all_rows;
    shapes.emplace(name, Tensor(tensor.dtype(), shape, nullptr));
  }
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Begin(output_path, shapes));
  for (int64_t first_row = 0;;) {
    for (const auto& [name, tensor] : outputs) RETURN_IF_ERROR(writer.Write(name, tensor, first_row));
    if (first_row + pieces.rows == pieces.all_rows) break;
    // The last piece overlaps the one before, so that one plan serves.
    first_row = std::min(first_row + pieces.rows, pieces.all_rows - pieces.rows);
    ASSIGN_OR_RETURN(inputs, stored.Read(pieces, first_row));
    RETURN_IF_ERROR(Annotate(absl::StrCat("in the batch that begins at row ", first_row, " of ", input_path),
                             predictor.Run(inputs, outputs)));
  }
  RETURN_IF_ERROR(writer.Commit());
  for (const auto& [name, tensor] : shapes)
    Print(absl::StrCat(name, ": ", NameOf(tensor.dtype()), ToString(tensor.shape()), "\n"));
  return absl::OkStatus();
}

// The file to replace, at the end of any links. Before the model runs, which may take long.
absl::StatusOr<std::string> OutputFileFor(const std::filesystem::path& path) {
  std::error_code error;
  if (is_directory(path, error) || is_other(path, error)) {
    return Invalid("--output ", path.string(), " is a ",
                   is_directory(path, error) ? "folder" : "pipe or device", ", but must be a file");
  }
  if (path.has_parent_path() && !is_directory(path.parent_path(), error))
    return Invalid("--output ", path.string(), ": there is no folder ", path.parent_path().string());
  if (!is_symlink(path, error)) return path.string();
  const std::filesystem::path target = canonical(path, error);
  if (error) return Invalid("--output ", path.string(), ": cannot follow the link: ", error.message());
  return target.string();
}

absl::Status CheckWeightsAreTrained(const JobFile& file, const JobModel& model, const JobOptions& options) {
  if (const std::optional<int64_t> stored = model.OtherHeadSize()) {
    return file.places.Blame(
        "model.weights",
        Invalid("their head has ", *stored, " classes, but the model has ", ClassCount(file.job.model()),
                ", and only training replaces a head", JobModel::AdviceOnTrainedWeights(options)));
  }
  model.NoticeUntrained(options);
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
  return SaveSafetensors(output_path, {{model.traits().outputs[0].name, logits}});
}

// The first batch of the job's data. For synthetic data: noise, or random ids if the model takes integers.
absl::StatusOr<Tensors> FirstBatch(const JobFile& file, const JobModel& model) {
  const Mode mode = file.job.data().has_eval() ? Mode::kEvaluate : Mode::kTrain;
  ASSIGN_OR_RETURN(const Wiring wiring, Wiring::OfInputs(file, model, mode));
  const std::shared_ptr<StockSource>& source = wiring.contents.source;
  const int64_t batch = file.job.data().batch();
  Dataset data(wiring.contents, mode, {source ? source->samples() : batch, batch}, /*gpu=*/false,
               std::nullopt);
  if (source) RETURN_IF_ERROR(source->Accept(data.columns()));
  RETURN_IF_ERROR(data.Load());
  ASSIGN_OR_RETURN(Tensors columns, data.FirstRows(batch));
  std::mt19937_64 random(file.job.seed());
  Tensors inputs;
  for (const Family::Port& port : model.traits().inputs) {
    const std::string& name = wiring.inputs.at(port.name);
    if (data.synthetic()) {
      std::normal_distribution<float> normal;
      std::uniform_int_distribution<int64_t> id(0, data.use(name).vocabulary.value_or(1) - 1);
      columns[name] = Tensor(DType::kF32, columns[name].shape());
      std::ranges::generate(columns[name].values<float>(), [&] {
        return IsFloat(port.dtype) ? normal(random) : static_cast<float>(id(random));
      });
    }
    inputs[port.name] = columns[name].Cast(port.dtype);
  }
  return inputs;
}

}  // namespace

absl::Status InferJob(const JobOptions& options, const std::string& input_path,
                      const std::string& given_output_path) {
  ASSIGN_OR_RETURN(const std::string output_path, OutputFileFor(given_output_path));
  const ReservedForOutput output(output_path, "--output");
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(options.path, options.overrides, JobFile::Use::kInference));
  // The job's data is not read here, and is no less the user's.
  for (const auto& [key, path] : PathsByKey(file.job))
    RETURN_IF_ERROR(file.places.Blame(key, output.CheckIsNot(path)));
  ASSIGN_OR_RETURN(JobModel model, JobModel::Open(file, JobFile::Use::kInference));
  ASSIGN_OR_RETURN(const bool images, HoldsImages(input_path));
  if (!images && output_path.empty())
    return Invalid("infer needs --output FILE, since ", input_path, " holds tensors");
  RETURN_IF_ERROR(CheckWeightsAreTrained(file, model, options));
  if (!images) return InferTensors(file, model, options, input_path, output_path);
  // Skipping an image that cannot be opened would get round the reservation.
  for (const std::string& image : ListImages(input_path).value_or(std::vector<std::string>()))
    RETURN_IF_ERROR(output.CheckIsNot(image));
  return InferImages(file, model, options, input_path, output_path);
}

absl::Status BenchInference(const JobOptions& options, bool profile) {
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(options.path, options.overrides, JobFile::Use::kInference));
  if (const config::Data& data = file.job.data(); !data.has_train() || !data.has_batch()) {
    const char* key = !file.job.has_data() ? "data" : data.has_train() ? "data.batch" : "data.train";
    return Invalid(file.places.Of(key), ": missing key \"", key, "\", which gives the batch to time");
  }
  const int64_t steps = file.job.has_steps() ? file.job.steps() : kDefaultTimedSteps;
  if (steps == 0) return file.places.Blame("steps", NothingToTime());
  ASSIGN_OR_RETURN(const JobModel model, JobModel::Open(file, JobFile::Use::kInference));
  ASSIGN_OR_RETURN(const Tensors inputs, FirstBatch(file, model));

  // The first call folds the constants, and may have to compile.
  Stopwatch clock;
  ASSIGN_OR_RETURN(const Predictor predictor, Compile(model, options, inputs));
  ASSIGN_OR_RETURN(const Tensors outputs, predictor.Run(inputs));
  const double compile_ms = clock.LapMilliseconds();
  for (const auto& [name, tensor] : outputs) {
    // An infinity may be a mask's.
    if (checkpoint::HasDiverged(tensor, Initializer::Constant(-INFINITY)))
      return NotWorthTiming(absl::StrCat("the output \"", name, "\" holds NaN"));
  }
  clock = {};
  Print(absl::StrCat("timing ", Plural(steps, "prediction"), " on ", predictor.device(), "\n"));
  std::vector<double> laps;
  for (int64_t step = 0; step - kWarmUpSteps < steps; ++step) {
    RETURN_IF_ERROR(predictor.Run(inputs, outputs));
    laps.push_back(clock.LapMilliseconds());
  }
  if (profile) {
    ASSIGN_OR_RETURN(const std::string tables, Profile(predictor, steps, inputs));
    Print(tables);
  }
  PrintTiming({WarmMedian(laps), compile_ms},
              static_cast<double>(inputs.empty() ? 1 : inputs.begin()->second.shape()[0]));
  return absl::OkStatus();
}

}  // namespace sluice
