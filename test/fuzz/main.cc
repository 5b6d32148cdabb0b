// Without arguments of its own this runs the tests. With them it is what tools/fuzz runs, in an empty folder:
//   fuzz_test list
//   fuzz_test run ROOT TARGET INPUT_FILE SECONDS SEED
//   fuzz_test replay ROOT TARGET INPUT_FILE
#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "gtest/gtest.h"
#include "job/io/file_system.h"
#include "test/fuzz/targets.h"

namespace sluice::fuzz {
namespace {

absl::Status Replay(const Target& target, const std::string& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, static_cast<int64_t>(target.max_input_bytes)));
  absl::Status status = Check(target, bytes);
  if (!status.ok() && !absl::IsInvalidArgument(status)) return status;
  std::cout << (status.ok() ? "accepted" : "refused: ") << status.message() << '\n';
  return absl::OkStatus();
}

absl::Status Run(const std::vector<std::string>& arguments) {
  if (arguments[0] == "list") {
    for (const NamedTarget& target : kTargets) std::cout << target.name << '\n';
    return absl::OkStatus();
  }
  const bool replay = arguments[0] == "replay";
  if (arguments.size() != (replay ? 4 : 6)) return Invalid("run this through tools/fuzz");
  const NamedTarget* named = std::ranges::find(kTargets, arguments[2], &NamedTarget::name);
  if (named == std::end(kTargets)) return Invalid("there is no target ", arguments[2]);
  const Target target = named->make(arguments[1]);
  if (replay) return Replay(target, arguments[3]);
  Options options{.input_path = arguments[3]};
  if (!absl::SimpleAtod(arguments[4], &options.seconds) || !absl::SimpleAtoi(arguments[5], &options.seed)) {
    return Invalid("the seconds and the seed must be numbers");
  }
  ASSIGN_OR_RETURN(const Summary summary, Fuzz(target, options));
  std::cout << named->name << ": " << summary.inputs << " inputs, " << summary.accepted << " accepted; "
            << summary.edges << " edges, " << summary.seed_edges << " of them from the seeds\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice::fuzz

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc == 1) return RUN_ALL_TESTS();
  const absl::Status status = sluice::fuzz::Run({argv + 1, argv + argc});
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
