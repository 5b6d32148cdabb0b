#include "job/setup/job_source.h"

#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/data/image_set.h"
#include "job/setup/image_settings.h"
#include "job/setup/model/decoder.h"

namespace sluice {
namespace {

bool IsText(const config::Source& keys) { return keys.has_text() || keys.has_chat(); }

absl::StatusOr<sources::TextOptions> TextOptionsOf(const JobFile& file, const JobModel& model) {
  const config::Data& data = file.job.data();
  if (model.tokenizer_folder().empty()) {
    RETURN_IF_ERROR(model.CheckWeights());
    return Invalid(file.places.Of("model"),
                   ": missing key \"model.tokenizer\": text needs a folder with tokenizer.json");
  }
  const bool parts_documents = dynamic_cast<const Decoder*>(&model.family()) != nullptr;
  if (data.pack() && !parts_documents)
    return file.places.Blame("data.pack", Invalid(model.key(), " cannot keep the documents of a row apart"));
  sources::TextOptions options{.tokenizer = model.tokenizer_folder(),
                               .pack = data.has_pack() ? data.pack() : parts_documents,
                               .labels = !model.traits().head.empty()};
  if (options.labels) options.classes = model.class_names();
  if (data.has_threads()) options.threads = data.threads();
  return options;
}

absl::Status CheckDataKeys(const JobFile& file, Mode mode) {
  const config::Source& source = SourceKeys(file, mode);
  const config::Data& data = file.job.data();
  // The trainer refuses a job that has photographs in only one of its sets.
  if (HasPhotos(source) || HasPhotos(data.train())) return absl::OkStatus();

  const bool text = IsText(data.train()) || IsText(data.eval());
  if (data.has_pack() && !text)
    return file.places.Blame("data.pack", Invalid("this setting is for text and chat"));
  struct Key {
    const char* name;
    bool used;  // A value that changes nothing is harmless, and the filled-in job has some.
    bool suits_idx = false;
  };
  const config::Image& image = data.image();
  const bool trains = mode == Mode::kTrain;
  const Key keys[] = {{"data.augment", trains && data.augment() == config::Data::SWIN},
                      {"data.augment", trains && data.augment() == config::Data::CROP_FLIP, true},
                      {"data.threads", data.threads() > 1 && !text},
                      {"data.image.size", image.has_size()},
                      {"data.image.resize", image.has_resize()},
                      {"data.image.interpolation", image.has_interpolation()},
                      {"data.image.mean", !image.mean().empty(), true},
                      {"data.image.std", !image.std().empty(), true},
                      {"data.image.exif_orientation", image.exif_orientation()},
                      {"data.image.max_pixels", image.max_pixels() != config::Image().max_pixels()},
                      {"data.image.skip_unreadable", image.skip_unreadable()}};
  for (const Key& key : keys) {
    if (!key.used || (key.suits_idx && SourceKindOf(source).content == SourceKind::Content::kHeldImages))
      continue;
    return file.places.Blame(key.name, Invalid("this setting is for ", key.suits_idx ? "idx, " : "",
                                               "image_folder and webdataset, not for ",
                                               SourceKey(mode, config::KindOf(source).name())));
  }
  return CheckPaddingIsUsed(file);
}

}  // namespace

const config::Source& SourceKeys(const JobFile& file, Mode mode) {
  return mode == Mode::kTrain ? file.job.data().train() : file.job.data().eval();
}

std::string SourceKey(Mode mode, std::string_view name) {
  return absl::StrCat(mode == Mode::kTrain ? "data.train." : "data.eval.", name);
}

absl::StatusOr<std::shared_ptr<StockSource>> OpenSource(const JobFile& file, const JobModel& model,
                                                        Mode mode) {
  const config::Data& data = file.job.data();
  // A job for inference may lack these.
  if (!data.has_train() || !data.has_batch())
    return Invalid(file.places.Of("data"), ": missing key \"data.", data.has_train() ? "batch" : "train",
                   "\"");
  RETURN_IF_ERROR(CheckDataKeys(file, mode));
  const config::Source& keys = SourceKeys(file, mode);
  const SourceKind& kind = SourceKindOf(keys);
  if (kind.open == nullptr) return nullptr;
  if (model.traits().inputs.empty())
    return file.places.Blame(model.key(), Invalid("the model has no input for the data"));
  const auto labels = [&file, own = SourceKey(mode, kind.key)](std::string_view setting) {
    return file.places.Label(setting.starts_with("data.") ? std::string(setting)
                             : setting.empty()            ? own
                                                          : config::JoinKey(own, setting));
  };
  SourceKind::Request request{.keys = keys, .labels = labels, .image = ImageOptionsOf(data, mode)};
  if (kind.content == SourceKind::Content::kSequences && IsFloat(model.input_type()))
    return Annotate(labels(""),
                    Invalid(model.key(), " takes ", NameOf(model.input_type()), " inputs, not token ids"));
  if (const std::optional<Shape> sample = model.UsualSample()) request.length = sample->front();
  request.has_tokenizer = model.pretrained() != nullptr && model.pretrained()->has_tokenizer;
  if (IsText(keys)) {
    ASSIGN_OR_RETURN(request.text, TextOptionsOf(file, model));
  }
  if (kind.content == SourceKind::Content::kPhotos) {
    ASSIGN_OR_RETURN(request.image, PhotoOptionsOf(file, model, mode));
  }
  if (const auto& folder = data.train().image_folder();
      mode == Mode::kEvaluate && folder.has_path() && !folder.has_masks()) {
    ASSIGN_OR_RETURN(request.classes,
                     file.places.Blame("data.train.image_folder.path", ListClasses(folder.path())));
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Source> source, kind.open(request));
  return StockSource::Of(std::move(source));
}

}  // namespace sluice
