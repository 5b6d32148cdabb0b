// The source `tensors`.
#include "core/base/status.h"
#include "job/data/sources/array_source.h"

namespace sluice {
namespace {

absl::StatusOr<std::shared_ptr<ArraySource>> OpenTensors(const std::string& path, const std::string& label) {
  absl::StatusOr<NamedColumns> columns = OpenTensorColumns(path);
  RETURN_IF_ERROR(Annotate(label, columns.status()));
  ArraySource::Arrays arrays;
  for (auto& [name, column] : *columns) arrays[name] = {label, path, std::move(column)};
  return std::make_shared<ArraySource>(std::move(arrays));
}

const bool kTensorsIsKnown =
    RegisterSource({"tensors", SourceKind::Content::kArrays, [](const SourceKind::Request& request) {
                      return OpenedSource(OpenTensors(request.keys.tensors().path(), request.labels("path")));
                    }});

}  // namespace

OpenedSource sources::Safetensors(const std::string& path) {
  ASSIGN_OR_RETURN(const auto source, OpenTensors(path, ""));
  return ArraySource::Whole(source);
}

}  // namespace sluice
