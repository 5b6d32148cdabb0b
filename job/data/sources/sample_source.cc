#include "job/data/sources/sample_source.h"

#include <map>
#include <utility>

#include "core/base/status.h"
#include "job/config/schema.h"

namespace sluice {
namespace {

std::map<std::string_view, SourceKind>& SourceKinds() {
  static std::map<std::string_view, SourceKind> kinds;
  return kinds;
}

}  // namespace

bool RegisterSource(const SourceKind& kind) { return SourceKinds().emplace(kind.key, kind).second; }

const SourceKind& SourceKindOf(const config::Source& keys) {
  static constexpr SourceKind kNoFile;
  // A job for inference may have no data.
  if (keys.kind_case() == config::Source::KIND_NOT_SET || keys.has_synthetic()) return kNoFile;
  return SourceKinds().at(config::KindOf(keys).name());
}

absl::Status SampleSource::Blame(const Part& part, const absl::Status& status) const {
  return file_.places.Blame(part.key, Annotate(part.path, status));
}

void SampleSource::Describe(Part inputs, Part targets) {
  inputs_ = std::move(inputs);
  targets_ = std::move(targets);
}

const config::Source& SourceKeys(const JobFile& file, Mode mode) {
  return mode == Mode::kTrain ? file.job.data().train() : file.job.data().eval();
}

std::string SourceKey(Mode mode, std::string_view name) {
  return absl::StrCat(mode == Mode::kTrain ? "data.train." : "data.eval.", name);
}

}  // namespace sluice
