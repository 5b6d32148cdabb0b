#include "job/train/sources/sample_source.h"

#include <utility>

#include "core/base/status.h"

namespace sluice {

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
