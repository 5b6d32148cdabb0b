#include <cstdlib>
#include <stdexcept>

#include "core/base/status.h"
#include "test/fuzz/targets.h"
#include "test/job/files/scratch.h"

extern "C" void __sanitizer_cov_trace_pc();

namespace sluice::fuzz {
namespace {

class Parser : public ScratchTest, public testing::WithParamInterface<NamedTarget> {};

TEST_P(Parser, AcceptsOrRefusesChangedInputs) {
  const char* outputs = std::getenv("TEST_UNDECLARED_OUTPUTS_DIR");
  const std::string folder = outputs == nullptr ? testing::TempDir() : outputs;
  const absl::StatusOr<Summary> summary =
      Fuzz(GetParam().make(start()), {.inputs = GetParam().inputs_in_test,
                                      .input_path = absl::StrCat(folder, "/", GetParam().name, ".input")});
  ASSERT_TRUE(summary.ok()) << summary.status();
  EXPECT_GT(summary->accepted, summary->inputs / 100);
  EXPECT_LT(summary->accepted, summary->inputs * 9 / 10);
#ifdef __SANITIZE_ADDRESS__
  EXPECT_GT(summary->edges, summary->seed_edges) << "does .bazelrc name this parser's file?";
#endif
}

INSTANTIATE_TEST_SUITE_P(Each, Parser, testing::ValuesIn(kTargets),
                         [](const auto& each) { return std::string(each.param.name); });

using Fuzzer = ScratchTest;

// Blind changes would hardly get all four bytes right at once.
TEST_F(Fuzzer, FollowsCoverageToAFaultAndLeavesItsInput) {
  const auto parse = [](const std::string& bytes) {
    const std::string_view secret = "deep";
    for (size_t i = 0; i < secret.size(); ++i) {
      if (i == bytes.size() || bytes[i] != secret[i]) return absl::OkStatus();
      // What the compiler adds. Only a count of a new magnitude is news.
      for (int calls = 2 << i; calls > 0; --calls) __sanitizer_cov_trace_pc();
    }
    return Failed("found");
  };
  const Target target{.parse = parse, .seeds = {"...."}, .words = {"d", "e", "p"}, .max_input_bytes = 4};
  EXPECT_TRUE(Mentions(Fuzz(target, {.inputs = 20000, .input_path = "input"}).status().message(),
                       {"input", "found"}));
  EXPECT_EQ(ReadBytes("input"), "deep");
}

TEST_F(Fuzzer, AThrowOrALargeAllocationIsAFault) {
  const Target throws{
      .parse = [](const std::string& bytes) -> absl::Status { throw std::out_of_range(bytes); }};
  EXPECT_EQ(Check(throws, "lost"), Failed("it threw: lost"));
  const Target copies{.parse = [](const std::string& bytes) { return Invalid(bytes); },
                      .max_allocation_bytes = 1000};
  EXPECT_EQ(Check(copies, "short"), Invalid("short"));
  EXPECT_TRUE(Mentions(Check(copies, std::string(2000, ' ')).message(), {"bytes at once"}));
}

}  // namespace
}  // namespace sluice::fuzz
