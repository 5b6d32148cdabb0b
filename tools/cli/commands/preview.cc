// `sluice preview`
#include <algorithm>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/data/column.h"
#include "job/files/image_sheet.h"
#include "job/io/file_system.h"
#include "job/nn/losses.h"
#include "job/setup/job_setup.h"
#include "job/tokenizer.h"
#include "tools/cli/commands/commands.h"

namespace sluice {
namespace {

constexpr int64_t kPreviewImages = 32;
constexpr int64_t kPreviewRows = 4;

bool AreImages(const Tensor& rows) {
  const Shape& shape = rows.shape();
  return IsFloat(rows.dtype()) && shape.size() == 4 && (shape[1] == 1 || shape[1] == image::kChannels) &&
         rows.size() > 0;
}

// From 0 to 1, and in colour. Photographs lose their normalisation, and other arrays get their whole range.
Tensor Shown(const Dataset& data, const Tensor& images) {
  const Shape& shape = images.shape();
  const Tensor floats = images.Cast(DType::kF32);
  const std::span<const float> values = floats.values<float>();
  const auto [least, most] = std::ranges::minmax(values);
  Tensor shown(DType::kF32, {shape[0], image::kChannels, shape[2], shape[3]});
  const int64_t area = shape[2] * shape[3];
  for (int64_t i = 0; i < shown.size(); ++i) {
    const int64_t channel = i / area % image::kChannels;
    const float value = shape[1] == 1 ? values[i / area / image::kChannels * area + i % area] : values[i];
    const PhotoSource* photos = data.photos();
    shown.values<float>()[i] = photos != nullptr
                                   ? value * photos->recipe().std[channel] + photos->recipe().mean[channel]
                                   : (value - least) / (most - least);
  }
  return shown;
}

// PASCAL VOC's colours, and white for what is ignored.
Tensor Painted(const Tensor& masks) {
  const Shape& shape = masks.shape();
  Tensor painted(DType::kF32, {shape[0], image::kChannels, shape[1], shape[2]});
  const int64_t area = shape[1] * shape[2];
  for (int64_t i = 0; i < painted.size(); ++i) {
    const int64_t label = masks.values<int64_t>()[i / area / image::kChannels * area + i % area];
    float level = 0;
    for (int digit = 0; digit < 4; ++digit)
      level += static_cast<float>(label >> (3 * digit + i / area % image::kChannels) & 1) /
               static_cast<float>(2 << digit);
    painted.values<float>()[i] = label < 0 ? 1 : level;
  }
  return painted;
}

// Each sample's pictures side by side. Returns the columns that it has drawn.
absl::StatusOr<std::set<std::string>> Draw(const Dataset& data, const Tensors& rows,
                                           const std::string& path) {
  const auto first = std::ranges::find_if(rows, [](const auto& column) { return AreImages(column.second); });
  if (first == rows.end()) return std::set<std::string>();
  const Shape& shape = first->second.shape();
  Tensors pictures;
  for (const auto& [name, column] : rows) {
    if (AreImages(column) && column.shape()[2] == shape[2] && column.shape()[3] == shape[3])
      pictures[name] = Shown(data, column);
    if (column.dtype() == DType::kI64 && column.shape() == Shape{shape[0], shape[2], shape[3]})
      pictures[name] = Painted(column);
  }
  const int64_t count = std::ssize(pictures);
  const Tensor sheet(DType::kF32, {shape[0] * count, image::kChannels, shape[2], shape[3]});
  const int64_t each = sheet.size() / sheet.shape()[0];
  std::set<std::string> drawn;
  for (const auto& [name, picture] : pictures) {
    for (int64_t row = 0; row < shape[0]; ++row)
      std::ranges::copy(picture.values<float>().subspan(row * each, each),
                        sheet.values<float>().begin() + (row * count + std::ssize(drawn)) * each);
    drawn.insert(name);
  }
  constexpr int64_t kAcross = 8;
  RETURN_IF_ERROR(
      SaveImageSheet(path, sheet, 0, 1, static_cast<int>(std::max<int64_t>(kAcross / count, 1) * count)));
  Print(absl::StrCat("wrote ", absl::StrJoin(drawn, " and "), " of ", Plural(shape[0], "sample"), " to ",
                     path, "\n"));
  return drawn;
}

using Spelling = std::function<std::string(std::span<const int32_t> ids)>;

// With neither a tokenizer nor bytes, tokens are shown by number.
absl::StatusOr<Spelling> SpellingOf(const JobModel& model, const Dataset& data) {
  const std::filesystem::path file = std::filesystem::path(model.tokenizer_folder()) / "tokenizer.json";
  if (std::error_code error; !model.tokenizer_folder().empty() && exists(file, error)) {
    ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(file));
    return [=](std::span<const int32_t> ids) { return absl::Utf8SafeCEscape(tokenizer.Decode(ids)); };
  }
  if (data.use(kInput).vocabulary == kByteValues)
    return [](std::span<const int32_t> ids) { return absl::CEscape(std::string(ids.begin(), ids.end())); };
  return [](std::span<const int32_t> ids) { return absl::StrJoin(ids, " ") + " "; };
}

// The tokens that are trained on stand in [[brackets]]. A row of a classifier has no targets.
std::string MarkedText(std::span<const int64_t> inputs, std::span<const int64_t> targets,
                       const Spelling& spell) {
  std::string text;
  std::vector<int32_t> run;
  bool trained = false;
  const auto end_run = [&] {
    absl::StrAppend(&text, trained ? "[[" : "", spell(std::exchange(run, {})), trained ? "]]" : "");
  };
  for (size_t i = 0; i <= inputs.size(); ++i) {
    const bool counts = i > 0 && i <= targets.size() && targets[i - 1] != kIgnoredTarget;
    if (counts != trained) end_run();
    trained = counts;
    if (counts || i < inputs.size()) run.push_back(static_cast<int32_t>(counts ? targets[i - 1] : inputs[i]));
  }
  if (!run.empty()) end_run();
  return text;
}

std::string DescribeRow(const Tensor& column, int64_t row, const std::vector<std::string>& class_names) {
  constexpr int64_t kShownValues = 12;
  const int64_t size = column.size() / column.shape()[0];
  if (const double label = size == 1 ? column.At(row) : -1;
      !IsFloat(column.dtype()) && label >= 0 && label < static_cast<double>(class_names.size()))
    return class_names[static_cast<size_t>(label)];
  std::vector<double> values(std::min(size, kShownValues));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = column.At(row * size + i);
  return absl::StrJoin(values, " ") + (size > kShownValues ? " ..." : "");
}

}  // namespace

absl::Status PreviewJob(const JobOptions& options, bool evaluation, const std::string& output_path) {
  if (!absl::EndsWithIgnoreCase(output_path, ".png"))
    return Invalid("--output is ", output_path, ", but the sheet is a PNG, so its name must end in .png");
  const ReservedForOutput output(output_path, "--output");
  JobOptions any_length = options;
  any_length.overrides.emplace_back("epochs=0");
  ASSIGN_OR_RETURN(const JobSetup setup, JobSetup::Load(any_length, Cluster()));
  if (evaluation && !setup.eval()) return Invalid("--eval: the job has no data.eval");
  const Dataset& data = evaluation ? *setup.eval() : setup.train();
  if (data.synthetic())
    return setup.Refuse("data.train.synthetic", "it is noise, so there is nothing to show");
  for (const std::string& notice : setup.DataNotices()) Print(notice + "\n");
  ASSIGN_OR_RETURN(Tensors rows, data.FirstRows(kPreviewImages));
  if (evaluation)
    std::erase_if(rows, [&](const auto& column) { return !data.columns().contains(column.first); });
  for (const auto& [name, type] : data.columns())
    Print(absl::StrCat(Printable(name), ": ", NameOf(type.dtype),
                       ToString(WithRows(data.batches().samples, type.shape)), "\n"));
  ASSIGN_OR_RETURN(const std::set<std::string> drawn, Draw(data, rows, output_path));
  const int64_t count = rows.begin()->second.shape()[0];
  const bool text = data.tokens_per_sample() > 0 && rows.contains(kInput) && rows.contains(kTarget);
  const bool marks = text && rows[kInput].shape() == rows[kTarget].shape();
  ASSIGN_OR_RETURN(const Spelling spell, SpellingOf(setup.model(), data));
  for (int64_t row = 0; row < (drawn.empty() ? std::min(count, kPreviewRows) : count); ++row) {
    std::vector<std::string> parts;
    if (text) {
      const Tensor inputs = rows[kInput].Cast(DType::kI64);
      const Tensor targets = rows[kTarget].Cast(DType::kI64);
      const int64_t length = data.tokens_per_sample();
      parts.push_back(MarkedText(
          inputs.values<int64_t>().subspan(row * length, length),
          marks ? targets.values<int64_t>().subspan(row * length, length) : std::span<int64_t>(), spell));
    }
    for (const auto& [name, column] : rows) {
      if (!drawn.contains(name) && (!text || (name == kTarget && !marks)))
        parts.push_back(
            absl::StrCat(Printable(name), " ", DescribeRow(column, row, setup.model().class_names())));
    }
    if (!parts.empty()) Print(absl::StrCat(row, ": ", absl::StrJoin(parts, "; "), "\n"));
  }
  return absl::OkStatus();
}

}  // namespace sluice
