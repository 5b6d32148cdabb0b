// Files past the stated limits are refused before the memory that they ask for is taken.
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "comm/control/frame.h"
#include "core/base/status.h"
#include "job/checkpoint/manifest.h"
#include "job/config/job_file.h"
#include "job/data/column.h"
#include "job/files/safetensors.h"
#include "job/onnx/model.h"
#include "job/onnx/onnx.pb.h"
#include "job/tokenizer.h"
#include "test/fuzz/probes.h"
#include "test/fuzz/samples.h"
#include "test/job/files/scratch.h"

namespace sluice::fuzz {
namespace {

namespace file = onnx::file;
using Limits = ScratchTest;
using FileReader = absl::Status (*)(const std::string& path);

constexpr int64_t kMiB = 1 << 20;

absl::Status Job(const std::string& path) { return JobFile::Read(path).status(); }
absl::Status Weights(const std::string& path) { return LoadSafetensors(path).status(); }
absl::Status Onnx(const std::string& path) { return OnnxModel::Load(path).status(); }
absl::Status Idx(const std::string& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Column> column, OpenIdxImages(path));
  return column->Load();
}

// With zeros after `bytes`, which take no room on the disk.
std::string File(std::string_view bytes, int64_t size = 0, const std::string& name = "file") {
  Overwrite(name, bytes);
  if (size > 0) std::filesystem::resize_file(name, size);
  return name;
}

// All allocations count, also those that are freed again, so this bounds the work too.
testing::AssertionResult RefusesWithin(int64_t bytes, FileReader parse, const std::string& path,
                                       std::string_view words) {
  absl::Status status;
  const int64_t total = AllocationsOf([&] { status = parse(path); }).total;
  if (total > bytes) return testing::AssertionFailure() << "it allocated " << total << " bytes: " << status;
  return Refuses(status, {words});
}

TEST_F(Limits, OfJobFiles) {
  EXPECT_TRUE(RefusesWithin(kMiB, Job, File("", kMiB + 1), "at most 1048576"));
  EXPECT_TRUE(RefusesWithin(2 * kMiB, Job, File(std::string(kMiB, '[')), "65536 brackets"));
  const auto nested = [](int levels) {
    return File("steps: " + std::string(levels - 1, '[') + std::string(levels - 1, ']'));
  };
  EXPECT_TRUE(RefusesWithin(kMiB, Job, nested(32), "must be a whole number"));
  EXPECT_TRUE(RefusesWithin(kMiB, Job, nested(33), "at most 32 levels"));
  EXPECT_TRUE(RefusesWithin(8 * kMiB, Job, File(Repeated("- ", kMiB / 2)), "at most 32 levels"));
}

TEST_F(Limits, OfJobFilesCountAliasesAsCopies) {
  // Each level is freed by a call from the one above.
  EXPECT_TRUE(RefusesWithin(8 * kMiB, Job, File("- &a x\n" + Repeated("- &b\n  - *a\n- &a\n  - *b\n", 40000)),
                            "32 levels"));
  const std::string nine_times = "- &b [" + Repeated("*a,", 9) + "]\n- &a [" + Repeated("*b,", 9) + "]\n";
  EXPECT_TRUE(RefusesWithin(kMiB, Job, File("- &a x\n" + Repeated(nine_times, 5)), "65536 keys and values"));
  const std::string long_name = "model:\n  freeze:\n  - &a " + std::string(kMiB / 8, 'x') + "\n";
  EXPECT_TRUE(
      RefusesWithin(8 * kMiB, Job, File(long_name + Repeated("  - *a\n", 10000)), "4194304 bytes of text"));
  std::string wide = "- &a {";
  for (int key = 0; key < 256; ++key) absl::StrAppend(&wide, key, ": 0,");
  EXPECT_TRUE(
      RefusesWithin(8 * kMiB, Job, File(wide + "}\n- <<:\n" + Repeated("  - *a\n", 10000)), "65536 keys"));
}

TEST_F(Limits, OfSafetensors) {
  const auto one = [](const std::string& shape, int64_t bytes) {
    return File(SafetensorsBytes(
        absl::StrCat(R"({"a":{"dtype":"U8","shape":[)", shape, R"(],"data_offsets":[0,)", bytes, "]}}"), ""));
  };
  EXPECT_TRUE(RefusesWithin(kMiB, Weights, File("\x01\xe1\xf5\x05", 200 * kMiB), "at most 100000000"));
  EXPECT_TRUE(RefusesWithin(kMiB, Weights, File("", 100'000'001, "index.json"), "at most 100000000"));
  EXPECT_TRUE(RefusesWithin(kMiB, Weights, one("1073741824", 1 << 30), "cut short"));
  EXPECT_TRUE(Weights(one(Repeated("1,", 63) + "0", 0)).ok());
  EXPECT_TRUE(RefusesWithin(kMiB, Weights, one(Repeated("1,", 64) + "0", 0), "65 axes"));
  EXPECT_TRUE(RefusesWithin(2 * kMiB, Weights, File(std::string(kMiB, '['), 0, "index.json"), "16 levels"));
  EXPECT_TRUE(RefusesWithin(10 * kMiB, Weights, one(Repeated("0,", 1 << 22) + "0", 0), "4194304 values"));
  EXPECT_TRUE(
      CheckLabels(*std::move(OpenTensorColumns(one("1000000000000000000,0", 0))->at("a")).value(), 10, {-100})
          .ok());
}

TEST_F(Limits, OfIdxFiles) {
  const std::string zeros(4 * kMiB, '\0');
  const std::string too_few = IdxBytes({1 << 10, 1 << 20}, zeros);
  EXPECT_TRUE(RefusesWithin(kMiB, Idx, File(too_few), "but it holds 4194304"));
  EXPECT_TRUE(RefusesWithin(kMiB, Idx, File(Gzipped(too_few)), "but it holds at most"));
  EXPECT_TRUE(RefusesWithin(kMiB, Idx, File(Gzipped(IdxBytes({1, 1}, zeros))), "too long"));
  EXPECT_TRUE(Idx(File(Gzipped(IdxBytes({4, 1 << 20}, zeros)))).ok());
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string too_many = Gzipped(IdxBytes({static_cast<int>(memory / kMiB) + 1, 1 << 20}, ""));
  EXPECT_TRUE(RefusesWithin(kMiB, Idx, File(too_many, memory / 500), "held in memory"));
}

TEST_F(Limits, OfTokenizers) {
  const FileReader load = [](const std::string& path) { return Tokenizer::Load(path).status(); };
  EXPECT_TRUE(RefusesWithin(kMiB, load, File("", 128 * kMiB + 1), "at most 134217728"));
  EXPECT_TRUE(
      RefusesWithin(128 * kMiB, load, File("[" + Repeated("0,", 1 << 21)), "more than 2097152 values"));
  const std::string merges = R"({"model": {"merges": [)" + Repeated(R"(" ",)", 1 << 23);
  EXPECT_TRUE(RefusesWithin(200 * kMiB, load, File(merges), "more than 8388608 values"));
}

TEST_F(Limits, OfManifests) {
  constexpr size_t kTooLong = checkpoint::kMaxManifestBytes + 1;
  void* zeros = mmap(nullptr, kTooLong, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(zeros, MAP_FAILED);
  EXPECT_TRUE(Refuses(checkpoint::ParseManifest({static_cast<char*>(zeros), kTooLong}).status(),
                      {"at most 1073741824"}));
  munmap(zeros, kTooLong);
  const auto parse = [](const std::string& path) {
    return checkpoint::ParseManifest(ReadBytes(path)).status();
  };
  const auto with_axes = [](size_t axes) {
    return File(
        checkpoint::SealManifest("sluice checkpoint 1\nvariable\tw\tf32" + Repeated("\t1", axes) + "\n"));
  };
  EXPECT_TRUE(RefusesWithin(kMiB, parse, with_axes(65), "65 axes"));
  EXPECT_TRUE(RefusesWithin(kMiB, parse, with_axes(50000), "line 2"));
}

TEST_F(Limits, OfControlMessages) {
  std::string header = Encode({Frame::Type::kHello, 0, std::string(1025, ' ')}).substr(0, kFrameHeaderBytes);
  EXPECT_TRUE(Mentions(TakeFrame(header, kMaxHandshakeBytes).status().message(), {"the limit is 1024"}));
  header.replace(8, 4, "\x0f\xff\xff\xff");
  EXPECT_LT(AllocationsOf([&] { EXPECT_TRUE(TakeFrame(header, kMaxPayloadBytes).ok()); }).total, kMiB);
  header[8] = '\x10';
  EXPECT_TRUE(Mentions(TakeFrame(header, kMaxPayloadBytes).status().message(), {"the limit is 268435456"}));
}

std::string OnnxFile(file::Model model) {
  model.add_opset_import()->set_version(20);
  return File(model.SerializeAsString());
}

file::Node& AddNode(auto& graph, const std::string& type) {
  file::Node& node = *graph.add_node();
  node.set_op_type(type);
  return node;
}

// The graph calls the function "0", and `fill` has each function call the next.
file::Model ChainOfFunctions(int length,
                             const std::function<void(file::Function&, const std::string& next)>& fill) {
  file::Model model;
  AddNode(*model.mutable_graph(), "0");
  for (int i = 0; i < length; ++i) {
    model.add_functions()->set_name(absl::StrCat(i));
    fill(*model.mutable_functions(i), absl::StrCat(i + 1));
  }
  return model;
}

TEST_F(Limits, OfOnnxFiles) {
  EXPECT_TRUE(RefusesWithin(kMiB, Onnx, File("", int64_t{1} << 31), "at most 2147483647"));
  // A graph of 2^23 bytes, which are empty nodes.
  const std::string nodes = "\x3a\x80\x80\x80\x04" + Repeated({"\x0a\x00", 2}, 1 << 22);
  EXPECT_TRUE(RefusesWithin(9 * kMiB, Onnx, File(nodes), "more than 4194304 nodes"));
  const auto nested = [](int depth) {
    file::Model model;
    file::Graph* graph = model.mutable_graph();
    for (int i = 0; i < depth; ++i) graph = AddAttribute(AddNode(*graph, "Loop"), "body").mutable_g();
    AddNode(*graph, "Innermost");
    return OnnxFile(model);
  };
  EXPECT_TRUE(RefusesWithin(kMiB, Onnx, nested(24), "Innermost"));
  EXPECT_TRUE(RefusesWithin(kMiB, Onnx, nested(25), "nest more than 24 deep"));
}

TEST_F(Limits, OfOnnxTensors) {
  file::Model model;
  file::Tensor tensor;
  tensor.set_name("0");
  tensor.set_data_type(2);
  tensor.add_dims(1 << 30);
  file::Tensor& first = *model.mutable_graph()->add_initializer() = tensor;
  EXPECT_TRUE(RefusesWithin(kMiB, Onnx, OnnxFile(model), "needs 1073741824"));
  first.set_data_location(1);
  first.add_external_data()->set_key("location");
  first.mutable_external_data(0)->set_value(File("", 1 << 19, "data"));
  EXPECT_TRUE(RefusesWithin(kMiB, Onnx, OnnxFile(model), "has only 524288"));
  first.set_dims(0, 1 << 19);
  for (int i = 1; i < 200; ++i) (*model.mutable_graph()->add_initializer() = first).set_name(absl::StrCat(i));
  // 16 copies take 8 MiB, and all would take 100. Resolving the path takes more in a deeper folder.
  EXPECT_TRUE(RefusesWithin(16 * kMiB, Onnx, OnnxFile(model), "\"16\": the tensors in \"data\" overlap"));
}

TEST_F(Limits, OfAnOnnxLoopThatNothingEnds) {
  file::Model model;
  file::Node& loop = AddNode(*model.mutable_graph(), "Loop");
  loop.add_output("y");
  file::Graph& body = *AddAttribute(loop, "body").mutable_g();
  for (const char* name : {"trip", "go"}) body.add_input()->set_name(name);
  for (const char* name : {"go", "trip"}) body.add_output()->set_name(name);
  file::Port& output = *model.mutable_graph()->add_output();
  output.set_name("y");
  output.mutable_type()->mutable_tensor_type()->set_elem_type(7);
  const auto compile = [](const std::string& path) -> absl::Status {
    ASSIGN_OR_RETURN(const OnnxModel loaded, OnnxModel::Load(path));
    return loaded.Job().Device(DeviceKind::kCpu).Threads(1).CompilePredictor().status();
  };
  EXPECT_TRUE(RefusesWithin(4 * kMiB, compile, OnnxFile(model), "unroll to more than 65536"));
}

// Each of these would take gigabytes, in fewer calls than the limit on nodes allows.
TEST_F(Limits, OfOnnxFunctions) {
  constexpr int64_t kWithin = 900 * kMiB;
  const std::string large(kMiB, 'x');
  file::Model constants = ChainOfFunctions(15, [&](file::Function& function, const std::string& next) {
    for (int i = 0; i < 2; ++i) AddNode(function, next);
  });
  AddAttribute(AddNode(*constants.mutable_functions(14), "Constant"), "value")
      .mutable_t()
      ->set_raw_data(large);
  EXPECT_TRUE(RefusesWithin(kWithin, Onnx, OnnxFile(constants), "expand to more than 256"));

  file::Model names = ChainOfFunctions(1, [](file::Function& function, const std::string& /*next*/) {
    function.add_input("x");
    file::Node& sum = AddNode(function, "Sum");
    for (int i = 0; i < 4000; ++i) sum.add_input("x");
  });
  names.mutable_graph()->mutable_node(0)->add_input(large);
  EXPECT_TRUE(RefusesWithin(kWithin, Onnx, OnnxFile(names), "expand to more than 256"));

  // Each passes on a subgraph that holds the one it was given twice.
  file::Model subgraphs = ChainOfFunctions(12, [](file::Function& function, const std::string& next) {
    file::Node& choice = AddNode(*AddAttribute(AddNode(function, next), "g").mutable_g(), "If");
    for (const char* branch : {"then_branch", "else_branch"})
      AddAttribute(choice, branch).set_ref_attr_name("g");
  });
  AddAttribute(*subgraphs.mutable_graph()->mutable_node(0), "g").mutable_g()->add_input()->set_name(large);
  EXPECT_TRUE(RefusesWithin(kWithin, Onnx, OnnxFile(subgraphs), "expand to more than 256"));
}

}  // namespace
}  // namespace sluice::fuzz
