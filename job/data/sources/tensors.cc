// The source `tensors`.
#include "job/data/sources/array_source.h"

namespace sluice {
namespace {

absl::StatusOr<std::unique_ptr<SampleSource>> OpenTensorsSource(const JobFile& file, const JobModel& model,
                                                                Mode mode) {
  const std::string& path = SourceKeys(file, mode).tensors().path();
  return OpenArraySource(file, model, mode, {"tensors.path", path, OpenTensorColumn(path, kInput)},
                         {"tensors.path", path, OpenTensorColumn(path, kTarget)});
}

const bool kTensorsIsKnown = RegisterSource({"tensors", SourceKind::Content::kArrays, OpenTensorsSource});

}  // namespace
}  // namespace sluice
