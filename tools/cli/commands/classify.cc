#include "tools/cli/commands/classify.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/backend/tensor_type.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/data/image_names.h"
#include "job/data/image_set.h"
#include "job/io/file_system.h"
#include "job/io/safetensors_file.h"
#include "job/setup/image_settings.h"
#include "job/setup/objective.h"
#include "job/train/report.h"

namespace sluice {
namespace {

constexpr int64_t kBatch = 16;
constexpr int64_t kShownClasses = 5;

bool IsFolder(const std::string& path) {
  std::error_code error;
  return std::filesystem::is_directory(path, error);
}

absl::StatusOr<std::vector<std::string>> ImagesAt(const std::string& path) {
  if (!IsFolder(path)) return std::vector{path};
  std::string ignored;
  ASSIGN_OR_RETURN(std::vector<std::string> paths, ListImages(path, &ignored));
  if (!ignored.empty()) Notice(ignored);
  return paths;
}

// An exporter may have written its batch size into the model's shapes.
int64_t BatchFor(const JobModel& model, int64_t images) {
  const Shape declared = model.traits().inputs[0].shape.value_or(Shape());
  return !declared.empty() && declared[0] > 0 ? declared[0] : std::min(kBatch, images);
}

absl::Status Prepare(image::Preparer& preparer, const std::string& path, std::span<float> planes) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxImageFileBytes));
  std::vector<float> pixels(planes.size());
  RETURN_IF_ERROR(Annotate(path, preparer.Prepare(bytes, /*key=*/0, pixels.data())));
  const int64_t area = std::ssize(planes) / image::kChannels;
  Relayout({DType::kF32, {1, image::kChannels, area}, Layout::ChannelsLast(3)}, pixels.data(), Layout(),
           planes.data());
  return absl::OkStatus();
}

using Meaning = OnnxModel::Meaning;

// What the model gives for one image, which has this shape. It is a classifier's only if this is not
// kUnknown.
Meaning MeaningOf(const JobFile& file, const JobModel& model, DType dtype, const Shape& shape) {
  // Some models end in a pooling, which leaves [classes,1,1].
  const bool row = IsFloat(dtype) && !shape.empty() && shape[0] == ElementCount(shape);
  if (!row || shape[0] == 0 || !Classifies(file.job)) return Meaning::kUnknown;
  if (model.pretrained() != nullptr && !model.pretrained()->has_one_class) return Meaning::kUnknown;
  const Meaning own = model.traits().outputs[0].meaning;
  // A sigmoid may as well bound a box or a score.
  const bool named = !model.class_names().empty();
  if (own == Meaning::kSigmoids) return named ? own : Meaning::kUnknown;
  if (shape[0] == 1) return Meaning::kUnknown;
  return own == Meaning::kUnknown && (named || file.job.data().has_train()) ? Meaning::kLogits : own;
}

absl::StatusOr<std::string> DescribeTop(std::span<const float> outputs, Meaning meaning,
                                        const std::vector<std::string>& names) {
  std::vector<double> probabilities(outputs.begin(), outputs.end());
  const double most = std::ranges::max(outputs);
  if (meaning == Meaning::kLogits) {
    for (double& value : probabilities) value = std::exp(value - most);
  }
  const double total = std::reduce(probabilities.begin(), probabilities.end());
  if (!std::isfinite(total)) return Failed("the model's outputs are not finite");
  std::vector<size_t> order(outputs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return outputs[i]; });
  std::string text;
  for (const size_t i : std::span(order).first(std::min(kShownClasses, std::ssize(order)))) {
    absl::StrAppendFormat(&text, "  %.4f  %s\n",
                          probabilities[i] / (meaning == Meaning::kSigmoids ? 1 : total),
                          i < names.size() ? names[i] : absl::StrCat(i));
  }
  return text;
}

absl::StatusOr<Tensor> Predict(const JobFile& file, const JobModel& model, const Predictor& predictor,
                               const Tensor& batch) {
  ASSIGN_OR_RETURN(const Tensors outputs,
                   predictor.Run({{model.input_name(), batch.Cast(model.input_type())}}));
  const Tensor& output = outputs.begin()->second;
  if (!output.shape().empty() && output.shape()[0] == batch.shape()[0]) return output;
  return file.places.Blame(model.key(), Invalid("the model gives ", ToString(output.shape()), " for ",
                                                Plural(batch.shape()[0], "image"),
                                                ", but its output must have the images on axis 0"));
}

// Prints the first rows of `output`, which are those of the images at `paths`.
absl::Status Show(const JobFile& file, const JobModel& model, const Tensor& output,
                  const std::vector<std::string>& paths, bool is_kept) {
  const Shape shape(output.shape().begin() + 1, output.shape().end());
  const Meaning meaning = MeaningOf(file, model, output.dtype(), shape);
  if (meaning == Meaning::kUnknown) {
    if (!is_kept) {
      return Invalid(
          "the model gives ", NameOf(output.dtype()), ToString(shape),
          " for an image, and nothing shows that to be a classifier's output; save it with --output "
          "FILE, or if it is one, name its classes with model.class_names");
    }
    for (const std::string& path : paths) Print(Printable(path) + "\n");
    return absl::OkStatus();
  }
  const int64_t classes = shape[0];
  RETURN_IF_ERROR(model.CheckClassesFit(classes));
  const Tensor floats = output.Cast(DType::kF32);
  for (size_t row = 0; row < paths.size(); ++row) {
    const absl::StatusOr<std::string> top =
        DescribeTop(floats.values<float>().subspan(row * classes, classes), meaning, model.class_names());
    RETURN_IF_ERROR(Annotate(paths[row], top.status()));
    Print(absl::StrCat(Printable(paths[row]), "\n", *top));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> HoldsImages(const std::string& path) {
  if (IsFolder(path)) return true;
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
  // A shard index is JSON, and so is what follows a safetensors file's 8 bytes of length.
  ASSIGN_OR_RETURN(const std::string start, file->ReadRange(0, std::min<int64_t>(file->size(), 9)));
  if (start.starts_with('{') || start.ends_with(std::string_view("\0\0\0\0{", 5))) return false;
  const absl::StatusOr<std::string> bytes = ReadFile(path, kMaxImageFileBytes);
  // The job's own limit on pixels comes later.
  image::Decoder decoder({.max_pixels = std::numeric_limits<int64_t>::max()});
  const absl::Status as_image = bytes.ok() ? decoder.Open(*bytes).status() : bytes.status();
  if (as_image.ok()) return true;
  const absl::Status as_tensors = SafetensorsFile::Open(path).status();
  if (as_tensors.ok()) return false;
  return Invalid(path, ", as an image: ", as_image.message(), "; and as tensors: ", as_tensors.message());
}

absl::StatusOr<Tensor> Classify(const JobFile& file, const JobModel& model, const std::string& path,
                                bool keep,
                                const std::function<absl::StatusOr<Predictor>(const Tensors&)>& compile) {
  RETURN_IF_ERROR(model.CheckTakesSamples());
  ASSIGN_OR_RETURN(const image::Recipe recipe, RecipeOf(file, model, Mode::kEvaluate));
  ASSIGN_OR_RETURN(const std::vector<std::string> paths, ImagesAt(path));
  const int64_t rows = BatchFor(model, std::ssize(paths));
  const Tensor batch(DType::kF32, {rows, image::kChannels, recipe.size.height, recipe.size.width});
  ASSIGN_OR_RETURN(const Predictor predictor, compile({{model.input_name(), batch}}));
  if (const std::string notice = model.DescribeOtherEvaluation(recipe); !notice.empty()) Notice(notice);

  image::Preparer preparer(recipe);
  const int64_t sample = batch.size() / rows;
  Tensor output;
  std::string kept;
  int64_t count = 0;
  for (auto next = paths.begin(); next != paths.end();) {
    // The rows of a short batch that are left over keep their old pixels, so that one plan serves.
    std::vector<std::string> shown;
    for (; next != paths.end() && std::ssize(shown) < rows; ++next) {
      absl::Status status =
          Prepare(preparer, *next, batch.values<float>().subspan(shown.size() * sample, sample));
      if (!status.ok() && !file.job.data().image().skip_unreadable()) return status;
      if (status.ok()) {
        shown.push_back(*next);
      } else {
        Notice(absl::StrCat("skipped ", status.message()));
      }
    }
    ASSIGN_OR_RETURN(output, Predict(file, model, predictor, batch));
    RETURN_IF_ERROR(Show(file, model, output, shown, keep));
    if (keep) kept.append(static_cast<const char*>(output.data()), output.bytes() / rows * shown.size());
    count += std::ssize(shown);
  }
  if (count == 0) return Invalid(path, ": no image could be read");
  Shape shape = output.shape();
  shape[0] = keep ? count : 0;
  // A pooling may have left [N,classes,1,1].
  if (shape.size() > 2 && output.size() == rows * shape[1]) shape.resize(2);
  const Tensor all(output.dtype(), shape);
  std::ranges::copy(kept, static_cast<char*>(all.data()));
  return IsFloat(all.dtype()) ? all.Cast(DType::kF32) : all;
}

}  // namespace sluice
