// Pins what a checkpoint's notes mean, the order of samples and dropout's masks, for all later releases.
#include <filesystem>

#include "test/cli/cli_fixture.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

using SavedRunTest = CliTest;

TEST_F(SavedRunTest, ARunOfTheFirstReleaseGoesOnWithItsLosses) {
  // By content, since the originals may be links or read-only.
  const fs::path saved = start() + "/test/cli/saved_run";
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(saved)) {
    if (!file.is_directory()) WriteBytes(file.path().lexically_relative(saved), ReadBytes(file.path()));
  }
  EXPECT_TRUE(Mentions(Sluice(RunWords("out", 1, {"--resume", "seed=6"})).output, {"seed is 6 here, but 5"}));
  const std::string output = Train("out", 1, {"--resume"}).output;
  EXPECT_TRUE(
      Mentions(output, {"resuming from out/checkpoints/step-4\nnote: steps has changed from 4 to 14\n"}));
  const std::vector<double> expected = Metric("undisturbed", "loss");
  const std::vector<double> losses = Metric("out", "loss");
  ASSERT_EQ(losses.size(), 14);
  for (size_t i = 0; i < losses.size(); ++i) EXPECT_NEAR(losses[i], expected.at(i), 1e-5) << "at " << i;
}

}  // namespace
}  // namespace sluice
