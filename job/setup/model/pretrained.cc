#include "job/setup/model/pretrained.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/data/column.h"
#include "job/lora.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/class_names.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"
#include "job/train/run_folder.h"
#include "job/train/saved_model.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kMaxConfigBytes = 16 << 20;
constexpr std::string_view kWeightFiles[] = {"model.safetensors", kShardIndex};
// The keys of our metadata. Each holds JSON, and the second has the keys of `data.image`.
constexpr char kClassNames[] = "class_names";
constexpr char kPreprocessing[] = "preprocessing";

Json Parse(const std::string& text) { return Json::parse(text, nullptr, /*allow_exceptions=*/false); }

absl::StatusOr<Json> ReadConfig(const fs::path& path) {
  ASSIGN_OR_RETURN(Json json, ReadJson(path));
  if (json.is_array()) return Invalid(path.string(), " is not a JSON object");
  return json;
}

// From a list, or from an object whose keys count from 0. Empty if any name is missing.
std::vector<std::string> NamesIn(const Json& json) {
  std::vector<std::string> names;
  for (size_t i = 0; i < json.size(); ++i) {
    const std::string key = absl::StrCat(i);
    const Json& name = json.is_array() ? json[i] : Member(json, std::string_view(key));
    if (!name.is_string()) return {};
    names.push_back(Printable(name.get<std::string>()));
  }
  return names;
}

// By the rules of the key of `data.image`. Null leaves it unset.
absl::Status SetKey(config::Image& image, const std::string& key, const Json& value) {
  const config::Field* field = config::Image::descriptor()->FindFieldByName(key);
  if (field == nullptr || value.is_null()) return absl::OkStatus();
  const bool list = field->is_repeated() && value.is_array();
  if (list && value.size() != 1 && value.size() != image::kChannels)
    return Invalid("the images' ", key, " must have 1 or 3 values, not ", value.size());
  for (size_t i = 0; i < (list ? value.size() : 1); ++i) {
    const Json& item = list ? value[i] : value;
    if (item.is_structured()) return Invalid("the images' ", key, " must not be an ", item.type_name());
    const YamlNode node{.kind = YamlNode::Kind::kScalar,
                        .text = item.is_string() ? item.get<std::string>() : item.dump()};
    if (const absl::Status status = config::SetScalar(image, *field, node); !status.ok())
      return Invalid("the images' ", key, " ", status.message());
  }
  return absl::OkStatus();
}

// Both libraries give the crop as a fraction of the shorter side.
absl::Status SetResize(config::Image& image, const Json& fraction) {
  if (!image.has_size() || !fraction.is_number() || fraction.get<double>() < 0.01) return absl::OkStatus();
  return SetKey(image, "resize", static_cast<int>(image.size() / fraction.get<double>()));
}

absl::Status ReadTimm(const Json& config, config::Image& image) {
  RETURN_IF_ERROR(SetKey(image, "mean", Member(config, "mean")));
  RETURN_IF_ERROR(SetKey(image, "std", Member(config, "std")));
  if (const Json& size = Member(config, "input_size"); size.is_array() && !size.empty())
    RETURN_IF_ERROR(SetKey(image, "size", size.back()));
  if (const Json& filter = Member(config, "interpolation"); filter == "bilinear" || filter == "bicubic")
    RETURN_IF_ERROR(SetKey(image, "interpolation", filter));
  return SetResize(image, Member(config, "crop_pct"));
}

Json SideOf(const Json& size) {
  return size.is_object() ? Member(size, size.contains("height") ? "height" : "shortest_edge") : size;
}

absl::Status ReadImageProcessor(const Json& config, Pretrained& weights) {
  constexpr int kPillowBicubic = 3;
  config::Image& image = weights.image;
  const Json zero = 0;
  const Json one = 1;
  const Json& factor = Member(config, "rescale_factor");
  if (Member(config, "do_rescale") == false ||
      (factor.is_number() && std::abs(factor.get<double>() * 255 - 1) > 1e-4))
    return Invalid("do_rescale and rescale_factor must divide the pixels by 255, as Sluice's loader does");
  const bool normalises = Member(config, "do_normalize") != false;
  RETURN_IF_ERROR(SetKey(image, "mean", normalises ? Member(config, "image_mean") : zero));
  RETURN_IF_ERROR(SetKey(image, "std", normalises ? Member(config, "image_std") : one));
  const bool crops = Member(config, "do_center_crop") == true;
  RETURN_IF_ERROR(SetKey(image, "size", SideOf(Member(config, crops ? "crop_size" : "size"))));
  if (!image.has_size()) return absl::OkStatus();
  image.set_interpolation(Member(config, "resample") == kPillowBicubic ? config::Image::BICUBIC
                                                                       : config::Image::BILINEAR);
  if (config.contains("crop_pct")) return SetResize(image, config["crop_pct"]);
  weights.stretches = !crops;
  return SetKey(image, "resize", SideOf(Member(config, "size")));
}

// Empty unless a run has put one there.
fs::path ConfigOfRun(const fs::path& folder) {
  return RunFolder(folder).Added().contains(kConfigFile) ? (folder / kConfigFile).lexically_normal()
                                                         : fs::path();
}

absl::Status FollowConfig(Pretrained& weights, JobFile::Use use) {
  config::Model& keys = weights.model;
  const bool named = keys.kind_case() != config::Model::KIND_NOT_SET;
  if (!named) RETURN_IF_ERROR(Family::Choose(weights.config, keys));
  const std::unique_ptr<Family> family = Family::Of(keys);
  RETURN_IF_ERROR(family->FollowConfig(weights.config, keys));
  return named ? absl::OkStatus() : family->Complete(weights, use, keys);
}

absl::Status ReadFolder(const fs::path& config_file, JobFile::Use use, Pretrained& weights) {
  const std::string config_path = config_file;
  const fs::path folder = config_file.parent_path();
  ASSIGN_OR_RETURN(weights.config, ReadConfig(config_path));
  const Json& config = weights.config;
  if (!config.is_null()) {
    weights.folder = folder;
    RETURN_IF_ERROR(Annotate(config_path, FollowConfig(weights, use)));
  }
  const Json& vocabulary = Member(config, "vocab_size");
  weights.has_tokenizer =
      (vocabulary.is_number() && vocabulary != kByteValues && ConfigOfRun(folder).empty()) ||
      IsListed(folder / "tokenizer.json") || IsListed(folder / "vocab.json");
  const Json& problem = Member(config, "problem_type");
  weights.has_one_class = problem != "regression" && problem != "multi_label_classification";
  weights.class_names = NamesIn(Member(config, config.contains("id2label") ? "id2label" : "label_names"));
  // timm's older folders have these keys at the top.
  if (config.contains("pretrained_cfg") || IsTimm(config)) {
    return Annotate(
        config_path,
        ReadTimm(config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config, weights.image));
  }
  const std::string processor_path = folder / "preprocessor_config.json";
  ASSIGN_OR_RETURN(const Json processor, ReadConfig(processor_path));
  return Annotate(processor_path, ReadImageProcessor(processor, weights));
}

const char* NameOf(image::Filter filter) {
  return filter == image::Filter::kBicubic ? "bicubic" : "bilinear";
}

absl::Status ReadMetadata(const Metadata& metadata, Pretrained& weights) {
  RETURN_IF_ERROR(FollowMetadata(metadata, weights.model));
  if (metadata.contains(kClassNames)) weights.class_names = NamesIn(Parse(metadata.at(kClassNames)));
  if (!metadata.contains(kPreprocessing)) return absl::OkStatus();
  const Json keys = Parse(metadata.at(kPreprocessing));
  if (!keys.is_object()) return absl::OkStatus();  // Another program's.
  weights.saved_by_us = true;
  weights.image.Clear();
  weights.stretches = false;
  for (const auto& [key, value] : keys.get_ref<const Json::object_t&>())
    RETURN_IF_ERROR(SetKey(weights.image, key, value));
  return absl::OkStatus();
}

// The file or shard index in a folder of weights. Any other path is returned as it is.
absl::StatusOr<std::string> FindWeights(const std::string& path) {
  const fs::path folder = path;
  std::error_code error;
  if (!is_directory(folder, error)) return path;
  for (const std::string_view name : kWeightFiles) {
    if (IsListed(folder / name)) return (folder / name).string();
  }
  std::string advice = "if the weights have another name, give that file";
  if (IsListed(folder / "pytorch_model.bin") || IsListed(folder / "pytorch_model.bin.index.json"))
    advice = "pytorch_model.bin is a Python pickle, so convert it with safetensors.torch.save_file";
  if (IsListed(folder / "adapter_config.json"))
    advice = "these are adapters alone, so give the folder of the merged model";
  if (IsListed(folder / "snapshots")) advice = "give one of the folders in its \"snapshots\"";
  return Invalid(path, " holds neither ", kWeightFiles[0], " nor ", kWeightFiles[1], "; ", advice);
}

struct Findings {
  fs::path config;                           // Where that would be.
  std::map<std::string, Metadata> metadata;  // By file.
};

// A checkpoint's adapters are not merged, and mean something else at another scale.
absl::Status FollowAdapters(const CheckpointWeights& saved, JobFile::Use use, config::Model& keys) {
  config::Lora own;
  for (const auto& [name, shape] : saved.shapes) {
    std::string_view layer = name;
    if (!absl::ConsumeSuffix(&layer, absl::StrCat(".", kLoraDown, ".weight")) || shape.empty()) continue;
    own.add_targets(layer);
    own.set_rank(static_cast<int>(shape[0]));
  }
  const auto note = saved.notes.find("model.lora.alpha");
  double alpha = 0;
  if (own.targets().empty() || note == saved.notes.end() || !absl::SimpleAtod(note->second, &alpha))
    return absl::OkStatus();
  own.set_alpha(alpha);
  if (!keys.has_lora() && use == JobFile::Use::kInference) *keys.mutable_lora() = own;
  if (keys.has_lora() && keys.lora().alpha() == alpha) return absl::OkStatus();
  return Invalid(saved.path, " has adapters, so the job needs model.lora with its rank ", own.rank(),
                 ", alpha ", alpha, " and targets");
}

absl::Status ReadHeaders(const std::string& given, JobFile::Use use, Pretrained& weights, Findings& found) {
  ASSIGN_OR_RETURN(const std::optional<CheckpointWeights> saved, CheckpointWeights::Find(given));
  if (saved) {
    weights.path = saved->path;
    weights.shapes = saved->shapes;
    weights.stands_in = saved->path != given;
    found = {ConfigOfRun(fs::path(saved->path) / "../.."), {{saved->path, saved->metadata}}};
    return FollowAdapters(*saved, use, weights.model);
  }
  ASSIGN_OR_RETURN(weights.path, FindWeights(given));
  ASSIGN_OR_RETURN(const std::vector<SafetensorsFile> files, OpenSafetensors(weights.path));
  // To name a folder's file must not lose its mean and deviation.
  const fs::path path = weights.path;
  found.config = std::ranges::count(kWeightFiles, path.filename().string()) > 0
                     ? path.parent_path() / kConfigFile
                     : ConfigOfRun(path.parent_path());
  for (const SafetensorsFile& file : files) {
    for (const auto& [name, entry] : file.entries) {
      weights.shapes[name] = entry.shape;
      if (IsFloat(entry.dtype)) weights.float_types.insert(entry.dtype);
    }
    found.metadata[file.file->path()] = file.metadata;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Json> ReadJson(const fs::path& path) {
  if (!IsListed(path)) return Json();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxConfigBytes));
  // Copying and printing recurse.
  constexpr int kMostLevels = 64;
  int levels = 0;
  const auto measure = [&](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    levels = std::max(levels, depth);
    return depth <= kMostLevels;
  };
  Json json = Json::parse(text, measure, /*allow_exceptions=*/false);
  if (levels > kMostLevels) return Invalid(path.string(), " nests deeper than ", kMostLevels, " levels");
  if (!json.is_structured()) return Invalid(path.string(), " is not a JSON object");
  return json;
}

absl::StatusOr<Pretrained> Pretrained::Open(const config::Model& model, JobFile::Use use) {
  Pretrained weights{.model = model};
  Findings found;
  if (model.has_weights()) RETURN_IF_ERROR(ReadHeaders(model.weights(), use, weights, found));
  if (model.has_config()) {
    std::error_code error;
    found.config = fs::is_directory(model.config(), error) ? fs::path(model.config()) / kConfigFile
                                                           : fs::path(model.config());
    RETURN_IF_ERROR(InputFile::Open(found.config).status());
  }
  if (!found.config.empty()) RETURN_IF_ERROR(ReadFolder(found.config, use, weights));
  if (weights.model.kind_case() == config::Model::KIND_NOT_SET)
    return Invalid(model.weights(), " comes with no ", kConfigFile,
                   ", so the job must name its model, as with model.resnet");
  for (const auto& [path, metadata] : found.metadata)
    RETURN_IF_ERROR(Annotate(path, ReadMetadata(metadata, weights)));
  return weights;
}

void Pretrained::FillIn(config::Image& keys, bool all) const {
  if (keys.mean().empty()) *keys.mutable_mean() = image.mean();
  if (keys.std().empty()) *keys.mutable_std() = image.std();
  if (!all || !saved_by_us) return;
  // Each of these two suits only the other.
  if (!keys.has_size() && !keys.has_resize()) {
    if (image.has_size()) keys.set_size(image.size());
    if (image.has_resize()) keys.set_resize(image.resize());
  }
  if (!keys.has_interpolation() && image.has_interpolation()) keys.set_interpolation(image.interpolation());
  if (!keys.has_exif_orientation()) keys.set_exif_orientation(image.exif_orientation());
}

std::string Pretrained::DescribeOtherEvaluation(const image::Recipe& recipe) const {
  std::vector<std::string> keys;
  const bool other_size = image.has_size() && recipe.size != image::Size{image.size(), image.size()};
  if (other_size) keys.push_back(absl::StrCat("size: ", image.size()));
  if (image.has_resize() && (other_size || image.resize() != recipe.resize))
    keys.push_back(absl::StrCat("resize: ", image.resize()));
  const image::Filter filter =
      image.interpolation() == config::Image::BICUBIC ? image::Filter::kBicubic : image::Filter::kBilinear;
  if (image.has_interpolation() && filter != recipe.filter)
    keys.push_back(absl::StrCat("interpolation: ", NameOf(filter)));
  if (keys.empty()) return "";
  return absl::StrCat("model.weights were evaluated on ",
                      stretches ? "whole images stretched to a square; the nearest to that is"
                                : "other crops than this job's; for the same, set",
                      " data.image: {", absl::StrJoin(keys, ", "), "}");
}

void RecordClassNames(const std::vector<std::string>& names, Metadata& metadata) {
  metadata[kClassNames] = Json(names).dump();
}

void RecordPreprocessing(const image::Recipe& recipe, Metadata& metadata) {
  // With floats for numbers, 0.485 keeps its three digits.
  using FloatJson = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t, float>;
  FloatJson keys = {{"resize", recipe.resize},
                    {"interpolation", NameOf(recipe.filter)},
                    {"mean", recipe.mean},
                    {"std", recipe.std},
                    {"exif_orientation", recipe.decoding.exif_orientation}};
  // Any other size is the model's own.
  if (recipe.size.width == recipe.size.height) keys["size"] = recipe.size.width;
  metadata[kPreprocessing] = keys.dump();
}

}  // namespace sluice
