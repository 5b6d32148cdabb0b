#include "job/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/io/safetensors_file.h"
#include "job/io/stored_shape.h"

namespace sluice::checkpoint {
namespace {

constexpr std::string_view kTitle = "sluice checkpoint ";

using Fields = std::span<const std::string_view>;

std::string SealOf(std::string_view lines) {
  return absl::StrFormat("crc32c\t%08x\n", static_cast<uint32_t>(absl::ComputeCrc32c(lines)));
}

std::string_view WithoutSeal(std::string_view text) {
  return text.substr(0, text.size() - std::min(text.size(), SealOf("").size()));
}

std::string Quote(std::string_view field) {
  constexpr size_t kQuoted = 40;
  return absl::StrCat("\"", absl::CEscape(field.substr(0, kQuoted)), field.size() > kQuoted ? "...\"" : "\"");
}

template <typename Integer = int64_t>
absl::StatusOr<Integer> Number(std::string_view field, int base = 10) {
  Integer number = 0;
  const char* const last = std::to_address(field.end());
  const auto [end, error] = std::from_chars(std::to_address(field.begin()), last, number, base);
  if (error != std::errc() || end != last || field.starts_with('-'))
    return Invalid(Quote(field), " is not a whole number from 0 up");
  return number;
}

absl::StatusOr<std::string> Text(std::string_view field) {
  std::string text;
  if (!absl::CUnescape(field, &text)) return Invalid(Quote(field), " has a broken escape");
  return text;
}

absl::StatusOr<TensorType> ParseType(Fields fields) {
  const DType* dtype = std::ranges::find(kStoredTypes, fields[0], NameOf);
  if (dtype == std::end(kStoredTypes)) return Invalid(Quote(fields[0]), " is not a type");
  TensorType type{*dtype};
  for (const std::string_view field : fields.subspan(1)) {
    ASSIGN_OR_RETURN(type.shape.emplace_back(), Number(field));
  }
  RETURN_IF_ERROR(CheckStoredShape(type.shape));
  return type;
}

absl::StatusOr<Indices> ParseIndices(std::string_view field) {
  Indices indices;
  for (const std::string_view interval : absl::StrSplit(field, ',')) {
    const std::pair<std::string_view, std::string_view> ends =
        absl::StrSplit(interval, absl::MaxSplits(':', 1));
    ASSIGN_OR_RETURN(const int64_t begin, Number(ends.first));
    ASSIGN_OR_RETURN(const int64_t end, Number(ends.second));
    if (begin >= end || (!indices.empty() && begin < indices.back().end))
      return Invalid("the intervals ", Quote(field), " do not rise");
    indices.push_back({begin, end});
  }
  return indices;
}

// The parts must be the cells of a grid, which unlike any other tiling is quick to check.
absl::Status CheckParts(const Manifest::Variable& variable) {
  if (variable.type.size() == 0 && variable.parts.empty()) return absl::OkStatus();
  std::set<int64_t> files;
  std::set<Region> regions;
  for (const auto& [file, region] : variable.parts) {
    if (!files.insert(file).second) return Invalid("file ", file, " has two of its parts");
    if (!regions.insert(region).second) return Invalid("two of its parts are the same");
  }
  size_t cells = 1;
  for (size_t axis = 0; axis < variable.type.shape.size(); ++axis) {
    std::set<Indices> cuts;
    for (const Region& region : regions) cuts.insert(region[axis]);
    Indices all;
    for (const Indices& cut : cuts) all.insert(all.end(), cut.begin(), cut.end());
    std::ranges::sort(all);
    int64_t end = 0;
    for (const Interval interval : all) end = interval.begin == end ? interval.end : -1;
    if (end != variable.type.shape[axis])
      return Invalid("its parts do not hold each index of axis ", axis, " once");
    cells = std::min(cells * cuts.size(), regions.size() + 1);
  }
  return cells == regions.size() ? absl::OkStatus() : Invalid("a part of it is missing");
}

class Parser {
 public:
  absl::Status AddLine(std::string_view line) {
    constexpr int kMaxFields = 128;  // More than any shape may have.
    const std::vector<std::string_view> all = absl::StrSplit(line, absl::MaxSplits('\t', kMaxFields));
    const Fields fields = Fields(all).subspan(1);
    if (all[0] == "step" && fields.size() == 1 && !std::exchange(has_step_, true)) {
      ASSIGN_OR_RETURN(manifest_.step, Number(fields[0]));
      return absl::OkStatus();
    }
    if (all[0] == "note" && fields.size() == 2) return AddNote(fields);
    if (all[0] == "file" && fields.size() == 3) return AddFile(fields);
    if (all[0] == "variable" && fields.size() >= 2) return AddVariable(fields);
    if (all[0] == "part" && variable_ != nullptr && fields.size() == 1 + variable_->type.shape.size())
      return AddPart(fields);
    return Invalid(Quote(line), " has no meaning here");
  }

  absl::StatusOr<Manifest> Finish() {
    if (!has_step_) return Invalid("it gives no step");
    for (const auto& [name, variable] : manifest_.variables)
      RETURN_IF_ERROR(Annotate("the variable " + Quote(name), CheckParts(variable)));
    return std::move(manifest_);
  }

 private:
  static absl::Status Once(bool is_new, std::string_view field) {
    return is_new ? absl::OkStatus() : Invalid(Quote(field), " is listed twice");
  }

  absl::Status AddNote(Fields fields) {
    ASSIGN_OR_RETURN(std::string key, Text(fields[0]));
    ASSIGN_OR_RETURN(std::string value, Text(fields[1]));
    return Once(manifest_.notes.emplace(std::move(key), std::move(value)).second, fields[0]);
  }

  absl::Status AddFile(Fields fields) {
    ASSIGN_OR_RETURN(const int64_t file, Number(fields[0]));
    ASSIGN_OR_RETURN(const int64_t bytes, Number(fields[1]));
    ASSIGN_OR_RETURN(const uint32_t crc, Number<uint32_t>(fields[2], 16));
    return Once(manifest_.files.emplace(file, Manifest::File{bytes, crc}).second, fields[0]);
  }

  absl::Status AddVariable(Fields fields) {
    ASSIGN_OR_RETURN(const std::string name, Text(fields[0]));
    RETURN_IF_ERROR(Once(!manifest_.variables.contains(name), fields[0]));
    variable_ = &manifest_.variables[name];
    ASSIGN_OR_RETURN(variable_->type, ParseType(fields.subspan(1)));
    return absl::OkStatus();
  }

  absl::Status AddPart(Fields fields) {
    Manifest::Part& part = variable_->parts.emplace_back();
    ASSIGN_OR_RETURN(part.file, Number(fields[0]));
    if (!manifest_.files.contains(part.file)) return Invalid("file ", part.file, " is not listed");
    for (const std::string_view field : fields.subspan(1)) {
      ASSIGN_OR_RETURN(part.region.emplace_back(), ParseIndices(field));
    }
    return absl::OkStatus();
  }

  Manifest manifest_;
  bool has_step_ = false;
  Manifest::Variable* variable_ = nullptr;  // The latest.
};

}  // namespace

std::string SealManifest(std::string lines) {
  lines += SealOf(lines);
  return lines;
}

bool MatchesSeal(std::string_view text) { return text.ends_with(SealOf(WithoutSeal(text))); }

std::string FormatManifest(const Manifest& manifest) {
  std::string text = absl::StrCat(kTitle, kFormatVersion, "\nstep\t", manifest.step, "\n");
  for (const auto& [key, value] : manifest.notes)
    absl::StrAppend(&text, "note\t", absl::CEscape(key), "\t", absl::CEscape(value), "\n");
  for (const auto& [number, file] : manifest.files)
    absl::StrAppendFormat(&text, "file\t%d\t%d\t%08x\n", number, file.bytes, file.crc);
  const auto print = [](std::string* out, Interval each) { absl::StrAppend(out, each.begin, ":", each.end); };
  for (const auto& [name, variable] : manifest.variables) {
    absl::StrAppend(&text, "variable\t", absl::CEscape(name), "\t", NameOf(variable.type.dtype));
    for (const int64_t size : variable.type.shape) absl::StrAppend(&text, "\t", size);
    for (const auto& [file, region] : variable.parts) {
      absl::StrAppend(&text, "\npart\t", file);
      for (const Indices& indices : region) absl::StrAppend(&text, "\t", absl::StrJoin(indices, ",", print));
    }
    text += '\n';
  }
  return SealManifest(std::move(text));
}

absl::StatusOr<Manifest> ParseManifest(std::string_view text) {
  if (std::ssize(text) > kMaxManifestBytes)
    return Invalid("it has ", text.size(), " bytes, but a manifest may have at most ", kMaxManifestBytes);
  // The checksum comes first, so that a damaged version is not taken for a later one.
  if (!MatchesSeal(text)) return Invalid("it does not match its checksum");
  std::string_view lines = WithoutSeal(text);
  if (!absl::ConsumePrefix(&lines, kTitle) || !absl::ConsumeSuffix(&lines, "\n"))
    return Invalid("it is not a checkpoint's manifest");

  Parser parser;
  int64_t number = 0;
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    if (++number > 1) {
      if (const absl::Status added = parser.AddLine(line); !added.ok())
        return Annotate(absl::StrCat("line ", number), added);
    } else if (const int64_t version = Number(line).value_or(0); version > kFormatVersion) {
      return Invalid("it has format version ", version, ", but this release reads only up to ",
                     kFormatVersion);
    } else if (version == 0) {
      return Invalid(Quote(line), " is not a format version");
    }
  }
  return parser.Finish();
}

}  // namespace sluice::checkpoint
