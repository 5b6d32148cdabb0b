// The source `idx`.
#include "job/data/sources/array_source.h"

namespace sluice {
namespace {

absl::StatusOr<std::unique_ptr<SampleSource>> OpenIdxSource(const JobFile& file, const JobModel& model,
                                                            Mode mode) {
  const config::Source::Idx& keys = SourceKeys(file, mode).idx();
  return OpenArraySource(file, model, mode, {"idx.images", keys.images(), OpenIdxImages(keys.images())},
                         {"idx.labels", keys.labels(), OpenIdxLabels(keys.labels())});
}

const bool kIdxIsKnown = RegisterSource({"idx", SourceKind::Content::kHeldImages, OpenIdxSource});

}  // namespace
}  // namespace sluice
