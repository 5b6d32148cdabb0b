// Runs whose results are held to PyTorch's, from make_expected.py.
#pragma once

#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "test/job/api/support.h"
#include "test/job/files/scratch.h"

namespace sluice::test {

using Keys = std::vector<std::string>;
using Rows = std::vector<nlohmann::json>;

// Those whose names begin with `prefix`, without it.
Tensors Below(const Tensors& tensors, const std::string& prefix);
// Of `out`/metrics.jsonl: the rows that have this figure.
Rows RowsWith(const std::string& out, const std::string& figure);

void ExpectPyTorchsLayers(DeviceKind device);

// Its folder has files/, and a job file for each recipe: unet.yaml, flow.yaml and gpt2.yaml.
class Recipe : public ScratchTest {
 protected:
  void SetUp() override;

  // Rank 0's status.
  absl::Status Run(const std::string& name, const Keys& keys = {}, int ranks = 1, bool resume = false);
  // The losses, gradient norms, weights and figures in the folder "out".
  static void ExpectPyTorchsResults(const std::string& name);
  const std::string& printed() const { return printed_; }

 private:
  std::string printed_;
};

}  // namespace sluice::test
