#include "job/train/saved_model.h"

#include <filesystem>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "job/checkpoint/archive.h"
#include "job/checkpoint/reader.h"
#include "job/train/divergence.h"
#include "job/train/interruption.h"
#include "job/train/trainer.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMetadataNote = "model metadata ";

// The file's tensors, without data. One weight may give several, and a model may add some of its own.
Tensors SavedShapes(const JobModel& model, const Tensors& weight_shapes) {
  Tensors shapes = model.AsSaved({});
  for (const auto& [name, weight] : weight_shapes) {
    for (const auto& [saved_name, saved] : model.AsSaved({{name, Tensor(weight.dtype(), weight.shape())}}))
      shapes.try_emplace(saved_name, saved.dtype(), saved.shape(), nullptr);
  }
  return shapes;
}

Metadata MetadataIn(const Notes& notes) {
  Metadata metadata;
  std::vector<std::string> image_keys;
  for (const auto& [key, value] : notes) {
    std::string_view name = key;
    if (absl::ConsumePrefix(&name, kMetadataNote)) metadata[std::string(name)] = value;
    if ((key == "data.image.mean" || key == "data.image.std") && value.starts_with('['))
      image_keys.push_back(absl::StrCat("\"", absl::StripPrefix(key, "data.image."), "\": ", value));
  }
  // A checkpoint without that of its own has the job's keys, which hold what the first weights gave them.
  if (!image_keys.empty()) metadata.try_emplace("preprocessing", "{" + absl::StrJoin(image_keys, ", ") + "}");
  return metadata;
}

bool IsCheckpoint(const std::string& path) {
  std::error_code error;
  // Another program's folder of weights may have a manifest.txt too.
  return fs::exists(checkpoint::ManifestPath(path), error) && !RunFolder(path).HasModel();
}

// Of a run's folder, or of a folder of checkpoints; or "".
std::string NewestCheckpointIn(const std::string& path) {
  const RunFolder run(path);
  for (const std::string& folder : {run.checkpoints_path(), path}) {
    const checkpoint::Archive archive(folder);
    for (const std::string& name : archive.List().value_or(std::vector<std::string>())) {
      std::string newest = archive.PathOf(name);
      if (!IsCheckpoint(newest)) continue;
      // A run ends with a checkpoint and then its model, so a model from before that is an earlier end's.
      std::error_code error;
      const bool finished =
          run.HasModel() && fs::last_write_time(run.model_path(), error) >=
                                fs::last_write_time(checkpoint::ManifestPath(newest), error);
      return finished ? "" : newest;
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<bool> SaveModel(const RunContext& run, Program& program, bool must_be_sound) {
  if (run.cluster.rank() != 0) {
    RETURN_IF_ERROR(program.VisitWeights(nullptr));
    return LeaderSays(run.cluster, false);
  }
  const JobModel& model = run.setup.model();
  const auto check_folder = run.folder.metrics().Ownership();
  RETURN_IF_ERROR(check_folder());
  ASSIGN_OR_RETURN(SafetensorsWriter writer,
                   SafetensorsWriter::Begin(run.folder.model_path(),
                                            SavedShapes(model, program.WeightShapes()), run.model_metadata));
  std::set<std::string> written;
  const auto write = [&](const Tensors& weights) {
    for (const auto& [name, tensor] : model.AsSaved(weights)) {
      if (written.insert(name).second) RETURN_IF_ERROR(writer.Write(name, tensor));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(write({}));
  bool sound = true;
  RETURN_IF_ERROR(program.VisitWeights([&](const std::string& name, const Tensor& weight) {
    sound = sound && (!must_be_sound || AreSound({{name, weight}}, run.setup));
    return sound ? write({{name, weight}}) : absl::OkStatus();
  }));
  RETURN_IF_ERROR(check_folder());
  if (sound) RETURN_IF_ERROR(writer.Commit());
  return LeaderSays(run.cluster, sound);
}

void AddToNotes(const Metadata& metadata, Notes& notes) {
  for (const auto& [key, value] : metadata) notes[absl::StrCat(kMetadataNote, key)] = value;
}

absl::StatusOr<std::optional<CheckpointWeights>> CheckpointWeights::Find(const std::string& path) {
  CheckpointWeights weights{IsCheckpoint(path) ? path : NewestCheckpointIn(path)};
  if (weights.path.empty()) return std::nullopt;
  ASSIGN_OR_RETURN(const checkpoint::Manifest manifest, checkpoint::ReadManifest(weights.path));
  for (const auto& [name, variable] : manifest.variables) {
    if (!name.starts_with(checkpoint::kOptimizerPrefix)) weights.shapes[name] = variable.type.shape;
  }
  weights.metadata = MetadataIn(manifest.notes);
  return weights;
}

absl::StatusOr<MappedWeights> MappedWeights::Open(const std::string& path) {
  MappedWeights weights;
  if (IsCheckpoint(path)) {
    ASSIGN_OR_RETURN(weights.tensors, checkpoint::WeightsIn(path));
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
  for (const SafetensorsFile& stored : files) {
    ASSIGN_OR_RETURN(const FileStamp now, stored.file->Stamp());
    if (now.modified != stored.file->stamp().modified)
      return Invalid(stored.file->path(), " changed while it was read; run the command again");
  }
  return absl::OkStatus();
}

}  // namespace sluice
