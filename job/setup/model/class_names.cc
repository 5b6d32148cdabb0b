#include "job/setup/model/class_names.h"

#include <utf8_validity.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/data/image_set.h"
#include "job/io/file_system.h"
#include "job/setup/model/family.h"

namespace sluice {
namespace {

constexpr int64_t kMaxNamesBytes = 64 << 20;
constexpr int64_t kAnyLength = 1 << 20;

absl::StatusOr<std::vector<std::string>> ReadNames(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxNamesBytes));
  if (absl::StrContains(text, '\0'))
    return Invalid(path, " has zero bytes, as UTF-16 does, but must be text in UTF-8");
  std::vector<std::string> names =
      absl::StrSplit(absl::StripTrailingAsciiWhitespace(absl::StripPrefix(text, kByteOrderMark)), '\n');
  for (size_t i = 0; i < names.size(); ++i) {
    absl::StripAsciiWhitespace(&names[i]);
    if (names[i].empty()) return Invalid(path, ":", i + 1, ": the line is empty, but must name a class");
  }
  return names;
}

const config::Field* ClassesField(const config::Model& model) {
  return KindOf(model).message_type()->FindFieldByName("classes");
}

}  // namespace

absl::StatusOr<ClassNames> ClassNames::OfJob(const JobFile& file, JobFile::Use use,
                                             const std::string& tokenizer) {
  ClassNames classes;
  if (const config::Source& train = file.job.data().train();
      train.has_image_folder() && !train.image_folder().has_masks()) {
    const absl::StatusOr<std::vector<std::string>> folders = ListClasses(train.image_folder().path());
    if (folders.ok()) classes = {*folders, std::ssize(*folders)};
    if (use == JobFile::Use::kTraining)
      RETURN_IF_ERROR(file.places.Blame("data.train.image_folder.path", folders.status()));
  }
  if (file.job.model().has_class_names()) {
    ASSIGN_OR_RETURN(classes.names,
                     file.places.Blame("model.class_names", ReadNames(file.job.model().class_names())));
  }
  if (const config::Source& train = file.job.data().train();
      classes.names.empty() && !tokenizer.empty() && use == JobFile::Use::kTraining && train.has_text()) {
    // Opening it again for the job reports any fault.
    const OpenedSource texts = sources::Text({train.text().path().begin(), train.text().path().end()},
                                             {.tokenizer = tokenizer, .length = kAnyLength, .labels = true});
    if (texts.ok()) classes.names = StockSource::Of(*texts)->class_names();
  }
  for (std::string& name : classes.names) name = Printable(name);
  return classes;
}

absl::Status ClassNames::CheckFit(const JobFile& file, const std::string& key, int64_t outputs) const {
  if (outputs < folders) {
    return file.places.Blame(
        key, Invalid("the model has ", Plural(outputs, "output"), ", but needs one for each of the ", folders,
                     " classes in ", file.job.data().train().image_folder().path()));
  }
  if (!file.job.model().has_class_names() || std::ssize(names) == outputs) return absl::OkStatus();
  return file.places.Blame("model.class_names",
                           Invalid(file.job.model().class_names(), " has ", Plural(std::ssize(names), "name"),
                                   ", but the model has ", Plural(outputs, "output")));
}

std::string ClassCountKey(const config::Model& model) { return FamilyKey(model) + ".classes"; }

std::optional<int> GivenClassCount(const config::Model& model) {
  const config::Section& keys = KeysOfKind(model);
  if (ClassesField(model) == nullptr || !keys.GetReflection()->HasField(keys, ClassesField(model)))
    return std::nullopt;
  return ClassCount(model);
}

int ClassCount(const config::Model& model) {
  const config::Section& keys = KeysOfKind(model);
  return keys.GetReflection()->GetInt32(keys, ClassesField(model));
}

void SetClassCount(config::Model& model, int count) {
  config::Section* keys = config::Model::GetReflection()->MutableMessage(&model, &KindOf(model));
  keys->GetReflection()->SetInt32(keys, ClassesField(model), count);
}

std::string Printable(const std::string& name) {
  const bool plain = utf8_range::IsStructurallyValid(name) && std::ranges::none_of(name, absl::ascii_iscntrl);
  return plain ? name : absl::CHexEscape(name);
}

}  // namespace sluice
