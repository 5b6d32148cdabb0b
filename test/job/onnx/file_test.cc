// Reading ONNX files, and refusing bad ones.
#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

using OnnxFile = ScratchTest;
using Values = std::vector<double>;

Tensors Pair() { return {{"x", Tensor::Of<float>({2}, {1, -2})}}; }

// y = x + w
ModelFile Sum() {
  return ModelFile().Input("x", {2}).Store("w", Tensor::Of<float>({2}, {10, 20})).Node("Add", {"x", "w"});
}

ModelFile External(const std::map<std::string, std::string>& entries) {
  ModelFile file = Sum();
  onnx::file::Tensor& stored = *file.graph().mutable_initializer(0);
  stored.clear_raw_data();
  stored.set_data_location(1);
  for (const auto& [key, value] : entries) {
    auto& entry = *stored.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  return file;
}

TEST_F(OnnxFile, ListsEveryUnsupportedNodeInOneMessage) {
  ModelFile file = Sum().Node("Det", {"x"}, {"a"}).Node("Det", {"a"}, {"b"}).Node("Relu", {"b"}, {"c"});
  file.graph().mutable_node(3)->set_domain("com.example");
  file.Node("Cast", {"x"}, {"d"}, {{"to", 8}});
  EXPECT_TRUE(Refused(file.Load().status(), {"m.onnx", R"(Det (nodes "to_a", "to_b"))",
                                             R"(com.example.Relu (node "to_c"))", "to_d", "string"}));
}

TEST_F(OnnxFile, SaysWhenItIsQuantised) {
  for (const std::string type : {"QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv"})
    EXPECT_TRUE(Refused(Sum().Node(type, {"x"}, {"a"}).Load().status(), {"quantised", type, "to_a"}));
}

TEST_F(OnnxFile, TakesNodesInAnyOrderButNoCycle) {
  const auto file = [](const std::string& first_input) {
    return ModelFile()
        .Input("x", {2})
        .Node("Neg", {"a"})
        .Node("Relu", {"b"}, {"a"})
        .Node("Neg", {first_input}, {"b"});
  };
  EXPECT_EQ(ValuesOf(Must(file("x").Run(Pair()))), (Values{0, -2}));
  EXPECT_TRUE(Refused(file("a").Load().status(), {"cycle", "to_a", "to_b"}));
  EXPECT_TRUE(Refused(file("z").Load().status(), {"to_b", "\"z\"", "nothing defines"}));
  EXPECT_TRUE(Refused(Sum().Node("Neg", {"x"}).Load().status(), {"\"y\" a second time"}));
  EXPECT_TRUE(Refused(ModelFile().Load().status(), {"nothing defines the output \"y\""}));
}

TEST_F(OnnxFile, ChecksOpsetsInputsAndAttributes) {
  for (const int opset : {5, 26})
    EXPECT_TRUE(Refused(ModelFile(opset).Load().status(), {std::to_string(opset), "from 6 to 25"}));
  const auto load = [](const std::string& type, const ModelFile::Names& inputs,
                       const ModelFile::Attributes& attributes = {}) {
    return ModelFile().Input("x", {2}).Node(type, inputs, {"y"}, attributes).Load().status();
  };
  EXPECT_TRUE(Refused(load("Add", {"x"}), {"Add node \"to_y\"", "1 inputs, but takes 2"}));
  EXPECT_TRUE(Refused(load("Add", {"x", ""}), {"input 1 is required"}));
  EXPECT_TRUE(Refused(load("Concat", {"x"}), {"axis is required"}));
  EXPECT_TRUE(Refused(load("Softmax", {"x"}, {{"axis", 1.0F}}), {"axis must be an integer"}));
  EXPECT_TRUE(Refused(load("Relu", {"x"}, {{"alpha", 1.0F}}), {"alpha is not supported"}));
  EXPECT_TRUE(Refused(load("Gelu", {"x"}, {{"approximate", "fast"}}), {"none, tanh", "\"fast\""}));
}

TEST_F(OnnxFile, ChecksTensors) {
  ModelFile file = Sum();
  onnx::file::Tensor& stored = *file.graph().mutable_initializer(0);
  stored.set_dims(0, 3);
  EXPECT_TRUE(Refused(file.Load().status(), {"\"w\"", "8 bytes", "needs 12"}));
  stored.clear_raw_data();
  stored.add_float_data(3);
  stored.add_float_data(4);
  EXPECT_TRUE(Refused(file.Load().status(), {"2 values", "needs 3"}));
  stored.set_dims(0, 2);
  EXPECT_EQ(ValuesOf(Must(file.Run(Pair()))), (Values{4, 2}));
  stored.add_dims(int64_t{1} << 62);
  EXPECT_TRUE(Refused(file.Load().status(), {"too large"}));
  stored.set_dims(1, -1);
  EXPECT_TRUE(Refused(file.Load().status(), {"negative"}));
  stored.set_data_type(3);
  EXPECT_TRUE(Refused(file.Load().status(), {"int8 is not supported"}));
}

TEST_F(OnnxFile, ReadsExternalDataFromTheModelsFolderAlone) {
  const Tensor data = Tensor::Of<float>({3}, {0, 5, 7});
  const std::string_view bytes(static_cast<const char*>(data.data()), data.bytes());
  WriteBytes("model/sub/w.bin", bytes);
  WriteBytes("model2/w.bin", bytes);
  std::filesystem::create_symlink("sub/w.bin", "model/inner");
  std::filesystem::create_symlink("../model2", "model/outer");
  for (const std::string location : {"sub/w.bin", "inner"})
    EXPECT_EQ(ValuesOf(Must(External({{"location", location}, {"offset", "4"}}).Run(Pair()))),
              (Values{6, 5}));
  for (const std::string& location :
       ModelFile::Names{"../model2/w.bin", here() + "/model2/w.bin", "outer/w.bin"})
    EXPECT_TRUE(Refused(External({{"location", location}}).Load().status(),
                        {location, "outside the model's folder"}));
  EXPECT_TRUE(Refused(External({{"location", "lost"}}).Load().status(), {"\"w\"", "lost"}));
  EXPECT_TRUE(Refused(External({{"location", "inner"}, {"offset", "8"}}).Load().status(), {"only 12"}));
  EXPECT_TRUE(Refused(External({{"location", "inner"}, {"offset", "-4"}}).Load().status(), {"offset"}));
  EXPECT_TRUE(Refused(External({{"location", "inner"}, {"length", "4"}}).Load().status(), {"needs 8"}));
}

int64_t BytesReadSoFar() {
  std::string key;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> key >> bytes;
  EXPECT_EQ(key, "rchar:");
  return bytes;
}

// Two large weights, of which the second is external, and a large mask that is no weight.
TEST_F(OnnxFile, IsPlannedWithoutItsWeights) {
  constexpr int64_t kWidth = 1024;
  const Tensor x = Noise("x", {4, kWidth});
  const Tensor identity(DType::kF32, {kWidth, kWidth});
  for (int64_t i = 0; i < kWidth; ++i) identity.values<float>()[i * kWidth + i] = 1;
  const Tensor mask(DType::kF32, x.shape());
  mask.values<float>()[5] = -1e4;
  ModelFile file = ModelFile()
                       .Input("x", x.shape())
                       .Store("outside", identity)
                       .Store("inside", identity)
                       .Store("mask", mask);
  file.Node("MatMul", {"x", "inside"}, {"a"})
      .Node("MatMul", {"a", "outside"}, {"b"})
      .Node("Add", {"b", "mask"});
  onnx::file::Tensor& outside = *file.graph().mutable_initializer(0);
  WriteBytes("model/w.bin", outside.raw_data());
  outside.clear_raw_data();
  outside.set_data_location(1);
  outside.add_external_data()->set_key("location");
  outside.mutable_external_data(0)->set_value("w.bin");
  const OnnxModel whole = Must(file.Load());
  Values expected = ValuesOf(x);
  expected[5] = x.values<float>()[5] - 1e4F;
  EXPECT_EQ(ValuesOf(Must(Predict(whole, {{"x", x}})).at("y")), expected);

  const int64_t before = BytesReadSoFar();
  const OnnxModel outline = Must(OnnxModel::LoadForPlanning("model/m.onnx"));
  EXPECT_LT(BytesReadSoFar() - before, identity.bytes() / 32);
  EXPECT_EQ(outline.parameters(), (ModelFile::Names{"inside", "outside"}));
  EXPECT_EQ(ValuesOf(outline.buffers().at("mask")), ValuesOf(mask));
  const auto plan = [](const OnnxModel& model) { return Must(model.Job().Device(DeviceKind::kCpu).Plan()); };
  EXPECT_EQ(plan(outline).listing, plan(whole).listing);
  EXPECT_EQ(plan(outline).peak_bytes, plan(whole).peak_bytes);

  // What is not read is still measured.
  std::filesystem::resize_file("model/w.bin", identity.bytes() - 1);
  EXPECT_TRUE(Refused(OnnxModel::LoadForPlanning("model/m.onnx").status(), {"\"outside\"", "truncated"}));
  std::filesystem::resize_file("model/m.onnx", identity.bytes() / 2);
  EXPECT_TRUE(Refused(OnnxModel::LoadForPlanning("model/m.onnx").status(), {"2097152 bytes", "truncated"}));
  file.graph().mutable_initializer()->DeleteSubrange(0, 1);
  file.graph().mutable_initializer(0)->set_dims(0, 3);
  EXPECT_TRUE(Refused(file.Load().status(), {"\"inside\"", "4194304 bytes", "needs 12288"}));
}

TEST_F(OnnxFile, InlinesItsOwnFunctions) {
  ModelFile file =
      ModelFile().Input("x", {2}).Node("Leak", {"x"}, {"a"}, {{"slope", 0.5F}}).Node("Leak", {"a"});
  ModelFile body =
      ModelFile().Node("LeakyRelu", {"in"}, {"t"}, {{"alpha", 0.0F}}).Node("Neg", {"t"}, {"out"});
  onnx::file::Function& function = *file.proto().add_functions();
  function.set_name("Leak");
  function.add_input("in");
  function.add_output("out");
  *function.mutable_node() = body.graph().node();
  function.mutable_node(0)->mutable_attribute(0)->set_ref_attr_name("slope");
  *function.add_attribute_proto() = file.graph().node(0).attribute(0);
  function.mutable_attribute_proto(0)->set_f(0.25);
  EXPECT_EQ(ValuesOf(Must(file.Run(Pair()))), (Values{0.25, -1}));
  function.mutable_node(1)->set_op_type("Leak");
  EXPECT_TRUE(Refused(file.Load().status(), {"Leak calls itself"}));
}

TEST_F(OnnxFile, FollowsTheRecordOfOurOwnExporter) {
  const auto load = [](const std::string& record) {
    ModelFile file = ModelFile().Input("x", {2}).Store("w", Tensor::Of<float>({2}, {3, 4}));
    file.Store("held", Tensor::Of<float>({2}, {1, 1})).Node("Add", {"x", "w"});
    ModelFile training = ModelFile().Node("Identity", {"w"}, {"cut"}).Node("Mul", {"w", "cut"}, {"a"});
    training.Node("Mul", {"a", "held"}, {"b"}).Node("Add", {"b", "x"}, {"training/y"});
    training.graph().mutable_output(0)->set_name("training/y");
    *file.proto().add_training_info()->mutable_algorithm() = training.graph();
    onnx::file::Entry& entry = *file.proto().add_metadata_props();
    entry.set_key("sluice.export");
    entry.set_value(record);
    return file.Load();
  };
  const OnnxModel model =
      Must(load(R"({"format": 1, "trained": ["w"], "frozen": ["held"], "ties": {}, "detached": ["cut"]})"));
  JobBuilder job = CpuJob([&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", sluice::Sum(model(scope, {{"x", in["x"]}}).at("y"))}};
  });
  Program program = Must(job.Input("x", {2}).Minimize("loss", Sgd{.lr = 0.25}).Compile());
  Must(program.Step(Pair()));
  const Tensors weights = Must(program.Weights());
  EXPECT_EQ(ValuesOf(weights.at("w")), (Values{2.25, 3})) << "the gradient is w, and without the cut 2w";
  EXPECT_FALSE(weights.contains("held") && ValuesOf(weights.at("held")) != (Values{1, 1}));

  EXPECT_TRUE(Refused(load(R"({"format": 2})").status(), {"format 2", "reads format 1"}));
  EXPECT_TRUE(Refused(load("{").status(), {"damaged"}));
  EXPECT_TRUE(
      Refused(load(R"({"format": 1, "trained": ["v"], "frozen": [], "ties": {}, "detached": []})").status(),
              {"\"v\""}));
}

TEST_F(OnnxFile, RefusesEveryTruncation) {
  const std::string bytes = Sum().proto().SerializeAsString();
  for (size_t size = 0; size < bytes.size(); ++size) {
    const absl::Status status = OnnxModel::Load(WriteBytes("cut.onnx", bytes.substr(0, size))).status();
    EXPECT_TRUE(Refused(status, {"cut.onnx", "truncated"})) << size;
  }
}

// Keeps one node of a model that has every operator, and gives it other inputs, attributes or constants.
void Mutate(onnx::file::Graph& graph, std::mt19937_64& random) {
  constexpr int64_t kNumbers[] = {0, 1, -1, 2, -2, 3, 7, 1 << 24, int64_t{1} << 40, INT64_MAX, INT64_MIN};
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  const auto number = [&] { return kNumbers[below(std::size(kNumbers))]; };
  onnx::file::Node node = graph.node(below(graph.node_size()));
  if (below(3) == 0) {
    *node.mutable_input(below(node.input_size())) =
        below(2) == 0 ? graph.input(below(graph.input_size())).name()
                      : graph.initializer(below(graph.initializer_size())).name();
  }
  for (onnx::file::Attribute& attribute : *node.mutable_attribute()) {
    if (below(3) != 0) continue;
    attribute.set_i(number());
    if (attribute.ints_size() > 0) attribute.set_ints(below(attribute.ints_size()), number());
  }
  const auto drop_all_but = [](auto& list, const auto& names) {
    const auto unused = [&](const auto& entry) { return std::ranges::count(names, entry.name()) == 0; };
    list.erase(std::remove_if(list.begin(), list.end(), unused), list.end());
  };
  drop_all_but(*graph.mutable_initializer(), node.input());
  drop_all_but(*graph.mutable_output(), node.output());
  for (onnx::file::Tensor& stored : *graph.mutable_initializer()) {
    std::string& raw = *stored.mutable_raw_data();
    const int64_t value = number();
    if (raw.size() >= 8 && below(2) == 0) std::memcpy(&raw[8 * below(raw.size() / 8)], &value, 8);
  }
  graph.clear_node();
  *graph.add_node() = node;
}

TEST_F(OnnxFile, RunsOrRefusesMutations) {
  const std::string folder = start() + "/test/job/onnx/exports/";
  ModelFile original;
  ASSERT_TRUE(original.proto().ParseFromString(ReadBytes(folder + "operators.onnx")));
  Tensors inputs = Must(LoadSafetensors(folder + "operators.safetensors"));
  std::erase_if(inputs, [](const auto& entry) { return entry.first.size() > 1; });
  std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
  int ran = 0;
  constexpr int kTrials = 600;
  for (int trial = 0; trial < kTrials; ++trial) {
    ModelFile file = original;
    Mutate(file.graph(), random);
    std::string bytes = file.proto().SerializeAsString();
    if (trial % 4 == 0) bytes[random() % bytes.size()] = static_cast<char>(random());
    const absl::StatusOr<OnnxModel> model = OnnxModel::Load(WriteBytes("mutant.onnx", bytes));
    const absl::Status status = model.ok() ? Predict(*model, inputs).status() : model.status();
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    ran += status.ok() ? 1 : 0;
  }
  EXPECT_GT(ran, kTrials / 4);
  EXPECT_LT(ran, kTrials * 3 / 4);
}

}  // namespace
}  // namespace sluice::test
