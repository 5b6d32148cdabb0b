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

struct ModelFile {
  std::string path;
  WeightSet set = WeightSet::kCurrent;
  Metadata metadata;  // Besides the run's.
  bool must_be_sound = true;
};
// Every rank calls it, and rank 0 writes the file, one tensor at a time. Weights that must be sound and are
// not are left unwritten, and all ranks get false.
absl::StatusOr<bool> SaveModel(const RunContext& run, Program& program, ModelFile file);

// Lets a checkpoint say of its weights what the model's file would.
void AddToNotes(const Metadata& metadata, Notes& notes);

struct CheckpointWeights {
  // If `path` is a checkpoint, or a folder whose newest weights are in one. Reads no tensor.
  static absl::StatusOr<std::optional<CheckpointWeights>> Find(const std::string& path);

  std::string path;
  std::map<std::string, Shape> shapes;
  Metadata metadata;
  Notes notes;
};

}  // namespace sluice
