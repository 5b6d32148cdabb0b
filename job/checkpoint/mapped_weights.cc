#include "job/checkpoint/mapped_weights.h"

#include <filesystem>
#include <vector>

#include "core/base/status.h"
#include "job/checkpoint/archive.h"
#include "job/checkpoint/reader.h"
#include "job/io/safetensors_file.h"

namespace sluice::checkpoint {

absl::StatusOr<MappedWeights> MappedWeights::Open(const std::string& path) {
  MappedWeights weights;
  if (IsCheckpoint(path)) {
    ASSIGN_OR_RETURN(weights.tensors, WeightsIn(path));
    return weights;
  }
  ASSIGN_OR_RETURN(weights.files, OpenSafetensors(path));
  for (const SafetensorsFile& file : weights.files) {
    ASSIGN_OR_RETURN(Tensors mapped, file.Map());
    weights.tensors.merge(mapped);
  }
  return weights;
}

absl::Status MappedWeights::CheckUnchanged() const {
  for (const SafetensorsFile& stored : files) RETURN_IF_ERROR(stored.file->CheckUnmodified());
  return absl::OkStatus();
}

bool IsCheckpoint(const std::string& path) {
  std::error_code error;
  // Another program's folder of weights may have a manifest.txt too.
  return std::filesystem::exists(ManifestPath(path), error) &&
         !std::filesystem::exists(std::filesystem::path(path) / "model.safetensors", error);
}

absl::Status WithWeightsIn(const std::string& path, const Cluster& cluster,
                           absl::FunctionRef<absl::Status(const Tensors&)> use) {
  const absl::StatusOr<MappedWeights> weights = MappedWeights::Open(path);
  RETURN_IF_ERROR(cluster.Agree(weights.status()));
  RETURN_IF_ERROR(cluster.Agree(Annotate(path, use(weights->tensors))));
  return cluster.Agree(weights->CheckUnchanged());
}

}  // namespace sluice::checkpoint
