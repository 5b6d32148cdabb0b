#include "job/train/saved_model.h"

#include <filesystem>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/checkpoint/archive.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/checkpoint/reader.h"
#include "job/train/adapters.h"
#include "job/train/divergence.h"
#include "job/train/interruption.h"
#include "job/train/loop.h"
#include "job/train/rounding.h"
#include "job/train/shard_writer.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using checkpoint::IsCheckpoint;
using checkpoint::MappedWeights;

constexpr std::string_view kMetadataNote = "model metadata ";
// Of a run that moves its model aside when it is extended, as the first release's did not.
constexpr char kPreviousModelNote[] = "previous model";

bool IsMergedAway(const SavedForm& form, const std::string& name) {
  return form.adapters && NameMatches(kLoraParameters, name);
}

DType SavedType(const SavedForm& form, const Tensor& weight) {
  return IsFloat(weight.dtype()) ? form.floats.value_or(weight.dtype()) : weight.dtype();
}

// The file's tensors, without data. One weight may give several, and a model may add some of its own.
Tensors SavedShapes(const TrainingJob& model, const SavedForm& form, const Tensors& weight_shapes) {
  Tensors shapes = model.AsSaved({});
  for (const auto& [name, weight] : weight_shapes) {
    if (IsMergedAway(form, name)) continue;
    for (const auto& [saved_name, saved] :
         model.AsSaved({{name, Tensor(SavedType(form, weight), weight.shape())}}))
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

// Whether the file has the first and last element of each of the checkpoint's weights. It may have given
// them other names, and cut them into parts.
absl::StatusOr<bool> HoldsWeightsOf(const std::string& model_path, const std::string& checkpoint_path,
                                    const checkpoint::Manifest& manifest) {
  ASSIGN_OR_RETURN(const MappedWeights model, MappedWeights::Open(model_path));
  std::set<std::string> ends;
  const auto bytes_at = [](const Tensor& tensor, int64_t index) {
    const int64_t width = SizeOf(tensor.dtype());
    return std::string(static_cast<const char*>(tensor.data()) + index * width, width);
  };
  for (const auto& [name, tensor] : model.tensors) {
    if (tensor.size() > 0) ends.insert({bytes_at(tensor, 0), bytes_at(tensor, tensor.size() - 1)});
  }
  for (const bool last : {false, true}) {
    std::map<std::string, checkpoint::Region> corners;
    for (const auto& [name, variable] : manifest.variables) {
      if (name.starts_with(kOptimizerPrefix) || variable.type.size() == 0) continue;
      checkpoint::Region& corner = corners[name];
      for (const int64_t size : variable.type.shape)
        corner.push_back({{last ? size - 1 : 0, last ? size : 1}});
    }
    ASSIGN_OR_RETURN(checkpoint::Reader reader, checkpoint::Reader::Open(checkpoint_path, manifest, corners));
    for (const auto& [name, corner] : corners) {
      ASSIGN_OR_RETURN(const Tensor element, reader.Read(name));
      if (!ends.contains(bytes_at(element, 0))) return false;
    }
  }
  return true;
}

// A run ends with a checkpoint and then its model, so a model from before that is an earlier end's.
absl::StatusOr<bool> IsSuperseded(const std::string& model, const std::string& newest) {
  const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::ReadManifest(newest);
  if (!manifest.ok() || manifest->notes.contains(kPreviousModelNote)) return false;
  std::error_code error;
  if (fs::last_write_time(model, error) < fs::last_write_time(checkpoint::ManifestPath(newest), error))
    return true;
  // A copy has times of its own. Whichever of the two is read reports its own damage.
  if (HoldsWeightsOf(model, newest, *manifest).value_or(true)) return false;
  return Invalid(model, " does not hold the weights of the run's newest checkpoint, ", newest,
                 "; name the one of the two that you mean");
}

// Of a run's folder, or of a folder of checkpoints; or "".
absl::StatusOr<std::string> NewestCheckpointIn(const std::string& path) {
  const RunFolder run(path);
  for (const std::string& folder : {run.checkpoints_path(), path}) {
    const checkpoint::Archive archive(folder);
    for (const std::string& name : archive.List().value_or(std::vector<std::string>())) {
      std::string newest = archive.PathOf(name);
      if (!IsCheckpoint(newest)) continue;
      ASSIGN_OR_RETURN(const bool serves, run.HasModel() ? IsSuperseded(run.model_path(), newest) : true);
      return serves ? newest : "";
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<bool> SaveModel(const RunContext& run, Program& program, ModelFile file) {
  const SavedForm& form = run.form;
  Adapters adapters;
  if (form.adapters) {
    ASSIGN_OR_RETURN(adapters,
                     Adapters::Gather(program, file.set, *form.adapters, /*keeps=*/run.cluster.rank() == 0));
  }
  if (run.cluster.rank() != 0) {
    RETURN_IF_ERROR(program.VisitWeights(nullptr, file.set));
    return LeaderSays(run.cluster, false);
  }
  const TrainingJob& model = run.job;
  const bool is_result = file.path == run.folder.model_path();
  file.metadata.merge(Metadata(form.metadata));
  const auto check_folder = run.folder.metrics().Ownership();
  RETURN_IF_ERROR(check_folder());
  ASSIGN_OR_RETURN(ShardWriter writer,
                   ShardWriter::Begin(file.path, SavedShapes(model, form, program.WeightShapes()),
                                      file.metadata, is_result ? form.shard_bytes : std::nullopt));
  std::set<std::string> written;
  const auto write = [&](const Tensors& weights) {
    for (const auto& [name, tensor] : model.AsSaved(weights)) {
      if (written.insert(name).second) RETURN_IF_ERROR(writer.Write(name, tensor));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(write({}));
  bool sound = true;
  RETURN_IF_ERROR(program.VisitWeights(
      [&](const std::string& name, const Tensor& weight) {
        sound = sound && (!file.must_be_sound || IsSound(program, name, weight));
        if (!sound || IsMergedAway(form, name)) return absl::OkStatus();
        return write(
            {{name, RoundWithoutBias(adapters.Merged(name, weight), SavedType(form, weight), name)}});
      },
      file.set));
  RETURN_IF_ERROR(check_folder());
  if (sound && is_result && form.adapters) RETURN_IF_ERROR(adapters.SaveForPeft(run.folder.path()));
  if (sound) RETURN_IF_ERROR(writer.Commit());
  return LeaderSays(run.cluster, sound);
}

void AddToNotes(const Metadata& metadata, Notes& notes) {
  notes[kPreviousModelNote] = "moved";
  for (const auto& [key, value] : metadata) notes[absl::StrCat(kMetadataNote, key)] = value;
}

absl::StatusOr<std::optional<CheckpointWeights>> CheckpointWeights::Find(const std::string& path) {
  CheckpointWeights weights;
  ASSIGN_OR_RETURN(weights.path, IsCheckpoint(path) ? path : NewestCheckpointIn(path));
  if (weights.path.empty()) return std::nullopt;
  ASSIGN_OR_RETURN(const checkpoint::Manifest manifest, checkpoint::ReadManifest(weights.path));
  for (const auto& [name, variable] : manifest.variables) {
    if (!name.starts_with(kOptimizerPrefix)) weights.shapes[name] = variable.type.shape;
  }
  weights.metadata = MetadataIn(manifest.notes);
  weights.notes = manifest.notes;
  return weights;
}

}  // namespace sluice
