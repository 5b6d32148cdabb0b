// What nvcc and NVRTC make of the kernels, mostly for an H100. tools/machine_code runs it with the
// disassemblers.
#include <cxxabi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "kernels/cuda/device/kernels.h"
#include "kernels/cuda/ops/elementwise_source.h"
#include "kernels/cuda/runtime/compiler.h"

namespace sluice::cuda {
namespace {

using enum DType;

constexpr int kArchitectures[] = {80, 90, 100, 120};

// A kernel's opcodes, such as "STG.E.128".
struct Code {
  std::vector<std::string> opcodes;

  int64_t Count(std::string_view prefix, std::string_view part = "") const {
    return std::ranges::count_if(opcodes, [&](const std::string& opcode) {
      return opcode.starts_with(prefix) && absl::StrContains(opcode, part);
    });
  }
  int64_t WideLoads() const { return Count("LDG.", ".128"); }
  int64_t WideStores() const { return Count("STG.", ".128"); }
};

std::string OutputOf(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is ours but for the folder of the test.
  FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) return "";
  std::string output;
  for (int byte = std::fgetc(pipe); byte != EOF; byte = std::fgetc(pipe)) output += static_cast<char>(byte);
  return pclose(pipe) == 0 ? output : "";
}

// Ours as in their list: "UpsampleTwice<float>, 4".
std::string ShortName(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (plain == nullptr) return symbol;
  const std::string name = absl::StrReplaceAll(
      plain.get(),
      {{"void sluice::cuda::Entry<", ""}, {"sluice::cuda::", ""}, {"sluice::", ""}, {" >", ">"}});
  return name.substr(0, name.rfind(">("));
}

std::map<std::string, Code> Disassemble(const std::string& file, int architecture = 90) {
  const std::string listing =
      OutputOf(absl::StrCat("cuobjdump --dump-sass -arch sm_", architecture, " '", file, "'"));
  std::map<std::string, Code> kernels;
  Code* code = nullptr;
  for (const std::string_view line : absl::StrSplit(listing, '\n')) {
    // "Function : name", and then "/*0010*/ @P0 OPCODE operands ; /* bits */".
    const std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar(" \t;"), absl::SkipEmpty());
    if (words.size() < 3) continue;
    if (words[0] == "Function") code = &kernels[ShortName(words[2])];
    if (code == nullptr || !words[0].starts_with("/*") || !words[0].ends_with("*/")) continue;
    const std::string& opcode = words[words[1].starts_with('@') ? 2 : 1];
    if (opcode != "NOP") code->opcodes.push_back(opcode);
  }
  return kernels;
}

class MachineCode : public testing::Test {
 protected:
  void SetUp() override {
    if (OutputOf("command -v cuobjdump && command -v nvdisasm").empty())
      GTEST_SKIP() << "there is no cuobjdump or nvdisasm; tools/machine_code installs them";
    setenv("SLUICE_CUDA_DISABLE", "kernel_cache", /*replace=*/1);
  }

  static Code Reported(std::string_view name, Code code) {
    absl::PrintF("%-32s %5d instructions; 128-bit: %2d of %2d loads, %2d of %2d stores\n", name,
                 code.opcodes.size(), code.WideLoads(), code.Count("LDG."), code.WideStores(),
                 code.Count("STG."));
    return code;
  }

  static Code Own(const std::string& name) {
    static const auto kKernels = Disassemble(std::filesystem::canonical("/proc/self/exe"));
    return Reported(name, kKernels.at(name));
  }

  static Code Generated(std::string_view name, const std::string& source, int architecture = 90) {
    const std::string path = testing::TempDir() + "generated.cubin";
    std::ofstream(path, std::ios::binary) << CubinOf(source, architecture).value();
    return Reported(name, Disassemble(path, architecture).at(kElementwiseName));
  }
};

Expr ExprOver(const std::vector<TensorType>& inputs, const ops::Formula& formula) {
  ExprBuilder builder;
  ops::Scalars operands(inputs.size());
  for (int i = 0; i < std::ssize(inputs); ++i) operands[i] = builder.Input(i, inputs[i].dtype);
  return builder.Finish(formula(builder, operands));
}

// The division of integers is a routine that starts from a reciprocal.
void ExpectNoDivision(const Code& code) { EXPECT_EQ(code.Count("MUFU.RCP") + code.Count("CALL"), 0); }

// So no GPU of these families compiles them as a job starts.
TEST_F(MachineCode, EveryKernelIsThereForEachArchitecture) {
#define SLUICE_ENTRY(Arguments, lanes) EntryOf<Arguments, lanes>(),
  const std::vector<const void*> entries{SLUICE_CUDA_KERNELS(SLUICE_ENTRY)};
#undef SLUICE_ENTRY
  for (const int architecture : kArchitectures) {
    const std::string listing =
        OutputOf(absl::StrCat("cuobjdump --dump-resource-usage -arch sm_", architecture, " '",
                              std::filesystem::canonical("/proc/self/exe").string(), "'"));
    // "Function name:", and then "REG:32 STACK:0 ...".
    const std::vector<std::string_view> words = absl::StrSplit(listing, ' ');
    const auto is_ours = [](std::string_view word) { return word.starts_with("_ZN6sluice4cuda5Entry"); };
    EXPECT_EQ(std::ranges::count_if(words, is_ours), std::ssize(entries)) << architecture;
    EXPECT_EQ(std::ranges::count(words, "STACK:0"), std::ranges::count(words, "Function")) << architecture;
  }
}

// Neither has a loop, so a thread runs at most all of its instructions. The general kernel's thread stores
// one pack, and the other's four.
TEST_F(MachineCode, DoublingAnImageTakesFewerInstructionsThanAnyScale) {
  for (const std::string type : {"<float>, 4", "<Half>, 8"}) {
    const Code twice = Own("UpsampleTwice" + type);
    const Code general = Own("Upsample" + type);
    for (const auto& [code, stores] : {std::pair{twice, 4}, std::pair{general, 1}}) {
      EXPECT_EQ(code.WideStores(), stores);
      EXPECT_EQ(code.Count("STG."), stores);
      EXPECT_EQ(code.WideLoads(), 1);
      ExpectNoDivision(code);
    }
    // For each element, at most half as many.
    EXPECT_LE(twice.opcodes.size() / 4, general.opcodes.size() / 2);
  }
  // The same for single elements, so that this test is known to tell the widths apart.
  EXPECT_EQ(Own("UpsampleTwice<float>, 1").WideStores(), 0);
}

TEST_F(MachineCode, OurKernelsMove128BitsAtATime) {
  struct Least {
    std::string kernel;
    int loads;
    int stores;
  };
  // Four packs are in flight for each operand.
  const Least of_floats[] = {{"SumMoments", 4, 0},    {"Normalize", 8, 4},
                             {"SumGradients", 16, 4}, {"NormalizeGradient", 8, 4},
                             {"NormalizeRows", 4, 4}, {"NormalizeRowsGradient", 8, 4},
                             {"SumClasses", 4, 0},    {"SumClassesGradient", 4, 4},
                             {"MaxPool", 4, 1},       {"MaxPoolGrad", 1, 1}};
  std::vector<Least> all{{"UpsampleTwiceGrad<float>, 4", 4, 1},
                         {"UpsampleTwiceGrad<Half>, 8", 4, 1},
                         {"UpsampleTwiceGrad<BFloat>, 8", 4, 1},
                         {"Reduce<Sum<float>>, 4", 4, 0},
                         {"ScatterSlices<float>, 4", 5, 1},
                         {"GatherSlices, 16", 1, 1},
                         {"CopyBox, 16", 1, 1}};
  for (const auto& [kernel, loads, stores] : of_floats) {
    all.push_back({kernel + ", 4", loads, stores});
    all.push_back({kernel + ", 8", 2 * loads, 2 * stores});  // It has code for f16 and for bf16.
  }
  for (const auto& [kernel, loads, stores] : all) {
    const Code code = Own(kernel);
    EXPECT_GE(code.WideLoads(), loads) << kernel;
    EXPECT_GE(code.WideStores(), stores) << kernel;
  }
}

TEST_F(MachineCode, SquaredReluIsOneWideLoadAndOneWideStore) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const TensorType x{dtype, {256, 4096}};
    const Expr expr = ExprOver(
        {x}, [](ExprBuilder&, const ops::Scalars& in) { return ops::Scalars{ops::SquaredRelu(in[0])}; });
    const std::string source =
        PrintElementwise({&ops::kElementwise, ops::ElementwiseAttrs{expr}, {x}, {x}}, true).text;
    for (const int architecture : kArchitectures) {
      const Code code = Generated(absl::StrCat("squared ReLU, ", NameOf(dtype), ", sm_", architecture),
                                  source, architecture);
      EXPECT_EQ(code.WideLoads(), 1);
      EXPECT_EQ(code.WideStores(), 1);
      EXPECT_EQ(code.Count("LDG.") + code.Count("STG."), 2);
    }
  }
}

TEST_F(MachineCode, BroadcastingDoesNotDivide) {
  const std::vector<TensorType> inputs{{kBF16, {12, 1000, 768}}, {kF32, {12, 1, 768}}};
  const Expr expr = ExprOver(inputs, [](ExprBuilder&, const ops::Scalars& in) {
    return ops::Scalars{Cast(Cast(in[0], kF32) + in[1], kBF16)};
  });
  const Code code = Generated(
      "bf16 plus an f32 row",
      PrintElementwise({&ops::kElementwise, ops::ElementwiseAttrs{expr}, inputs, {inputs[0]}}, true).text);
  EXPECT_EQ(code.WideLoads(), 3);
  EXPECT_EQ(code.WideStores(), 1);
  ExpectNoDivision(code);
}

TEST_F(MachineCode, TheOptimizersGroupMoves128BitsAtATime) {
  const TensorType weight{kF32, {1001}};
  const std::vector<TensorType> inputs{weight, weight, weight, weight, {kF32, {}}};
  const Expr adam = ExprOver(inputs, [](ExprBuilder&, const ops::Scalars& x) {
    const Scalar mean = 0.9 * x[1] + 0.1 * x[3];
    const Scalar square = 0.99 * x[2] + 0.01 * x[3] * x[3];
    return ops::Scalars{x[0] - x[4] * mean / (Apply(ScalarOp::kSqrt, square) + 1e-8), mean, square};
  });
  KernelSpec spec{&ops::kElementwiseGroup, ops::GroupAttrs{adam, 150}};
  for (int member = 0; member < 150; ++member) {
    spec.inputs.insert(spec.inputs.end(), inputs.begin(), inputs.end());
    spec.outputs.insert(spec.outputs.end(), 3, weight);
  }
  const Code code = Generated("AdamW for 150 weights", PrintElementwiseGroup(spec, true).text);
  EXPECT_EQ(code.WideLoads(), 4);
  EXPECT_EQ(code.WideStores(), 3);
  // The table stays among the constants.
  EXPECT_EQ(code.Count("LDL") + code.Count("STL") + code.Count("LD."), 0);
}

}  // namespace
}  // namespace sluice::cuda
