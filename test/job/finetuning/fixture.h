// A tiny ResNet, and folders of photographs that each have one colour.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "test/job/api/support.h"
#include "test/job/files/scratch.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {

using Overrides = std::vector<std::string>;

inline constexpr char kVit[] = "model={vit: {layers: 1, heads: 2, width: 8, patch: 4, image_size: 8}}";
inline constexpr char kHub[] = "model.weights=hub";
inline constexpr char kTrained[] = "model.weights=out";

// 12x10 pixels.
void WriteBmp(const std::string& path, std::array<uint8_t, 3> rgb);

// job.yaml trains on photos/, whose classes are blue, green and red.
class FineTuning : public ScratchTest {
 protected:
  void SetUp() override;

  // These two leave what they printed in `out_` and `err_`.
  absl::Status Train(const Overrides& overrides = {},
                     const RunOptions& flags = {.folder = "out", .overwrite = true});
  absl::Status Infer(const std::string& input, const Overrides& overrides = {kTrained},
                     const std::string& job = "job.yaml", const std::string& output = "logits.st");

  // Untrained weights for so many classes, which no seed of job.yaml gives. They are saved in hub/.
  Tensors Publish(int classes, Overrides overrides = {});
  static Tensors Saved() { return Must(LoadSafetensors("out/model.safetensors")); }
  static Tensors Logits() { return Must(LoadSafetensors("logits.st")); }

  std::string out_;
  std::string err_;
};

}  // namespace sluice::test
