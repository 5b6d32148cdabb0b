// A run's weights: the model that it writes at its end, and its checkpoints, which serve until then.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/io/safetensors_file.h"
#include "job/program.h"

namespace sluice {

struct RunContext;

// Every rank calls it, and rank 0 writes model.safetensors, one tensor at a time. With `must_be_sound`,
// weights that are not are left unwritten, and all ranks get false.
absl::StatusOr<bool> SaveModel(const RunContext& run, Program& program, bool must_be_sound);

// Lets a checkpoint say of its weights what the model's file would.
void AddToNotes(const Metadata& metadata, Notes& notes);

struct CheckpointWeights {
  // If `path` is a checkpoint, or a folder whose newest weights are in one. Reads no tensor.
  static absl::StatusOr<std::optional<CheckpointWeights>> Find(const std::string& path);

  std::string path;
  std::map<std::string, Shape> shapes;
  Metadata metadata;
};

// Of a checkpoint, a safetensors file or a shard index. They are mapped, so a rank that takes only its parts
// needs no room for the rest.
struct MappedWeights {
  static absl::StatusOr<MappedWeights> Open(const std::string& path);
  // For after the tensors have been copied. A checkpoint's files are never written again.
  absl::Status CheckUnchanged() const;

  Tensors tensors;
  std::vector<SafetensorsFile> files;
};

}  // namespace sluice
