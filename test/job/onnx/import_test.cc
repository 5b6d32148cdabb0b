// How a model's shapes, types, weights and batch are treated.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

using OnnxImport = ScratchTest;
using testing::ElementsAre;
using testing::HasSubstr;
using Values = std::vector<double>;

Tensor Floats(const Shape& shape, const std::vector<float>& values) { return Tensor::Of(shape, values); }
Tensor List(const Shape& values) { return Tensor::Of({std::ssize(values)}, values); }

// Minimises the sum of y.
JobBuilder SumJob(const OnnxModel& model, const Shape& shape) {
  const auto forward = [model](const Scope& scope, const Inputs& in) -> Outputs {
    const Value y = model(scope / "net", {{"x", in["x"]}}).at("y");
    return {{"y", y}, {"loss", Sum(y)}};
  };
  return CpuJob(forward).Input("x", shape).Minimize("loss", Sgd{.lr = 1});
}

// For a file with the parameter "w".
Program Trainer(const ModelFile& file, const Shape& shape) {
  return Must(SumJob(Must(file.Load({"w"})), shape).Compile());
}

TEST_F(OnnxImport, BindsAnInputThatDecidesAShape) {
  const OnnxModel model = Must(
      ModelFile().Input("x", {-1}).Input("shape", {2}, DType::kI64).Node("Reshape", {"x", "shape"}).Load());
  const Predictor predictor = Must(model.Job().Device(DeviceKind::kCpu).CompilePredictor());
  const auto run = [&](const Shape& shape) {
    return predictor.Run({{"x", Noise("x", {6})}, {"shape", List(shape)}});
  };
  EXPECT_EQ(Must(run({2, -1})).at("y").shape(), (Shape{2, 3}));
  EXPECT_TRUE(Refused(run({4, -1}).status(), {"to_y (Reshape in m.onnx)", "[6]", "[4,-1]"}));
  EXPECT_EQ(Must(run({-1, 1})).at("y").shape(), (Shape{6, 1}));
}

void AddSubgraph(ModelFile& file, const std::string& name, ModelFile subgraph) {
  onnx::file::Attribute& attribute = *file.graph().mutable_node()->rbegin()->add_attribute();
  attribute.set_name(name);
  attribute.set_type(5);
  *attribute.mutable_g() = subgraph.graph();
}

TEST_F(OnnxImport, TakesTheBranchThatTheConditionNames) {
  ModelFile file = ModelFile().Input("x", {2}).Input("c", {}, DType::kBool).Node("If", {"c"});
  AddSubgraph(file, "then_branch", ModelFile().Node("Add", {"late", "w"}));
  AddSubgraph(file, "else_branch", ModelFile().Store("k", Floats({}, {3})).Node("Mul", {"x", "k"}));
  file.Store("w", Floats({2}, {10, 20})).Node("Neg", {"x"}, {"late"});
  EXPECT_THAT(Must(file.Load()).parameters(), ElementsAre("w"));
  const auto run = [&](float condition) {
    return ValuesOf(
        Must(file.Run({{"x", Floats({2}, {1, 2})}, {"c", Floats({}, {condition}).Cast(DType::kBool)}})));
  };
  EXPECT_EQ(run(1), (Values{9, 18}));
  EXPECT_EQ(run(0), (Values{3, 6}));
}

TEST_F(OnnxImport, UnrollsALoopOverSequences) {
  ModelFile body = ModelFile().Input("i", {}).Input("y", {}).Input("list", {});
  body.graph().add_output()->set_name("longer");
  body.Node("SequenceAt", {"rows", "i"}, {"row"})
      .Node("SequenceInsert", {"list", "row", "front"}, {"longer"});
  ModelFile file = ModelFile().Input("x", {3, 2}).Input("trips", {1}, DType::kI64).Store("front", Shape{0});
  file.Node("SplitToSequence", {"x"}, {"rows"}, {{"keepdims", 0}}).Node("SequenceEmpty", {}, {"none"});
  AddSubgraph(file.Node("Loop", {"trips", "", "none"}, {"reversed"}), "body", body);
  file.Node("ConcatFromSequence", {"reversed"}, {"y"}, {{"axis", -1}, {"new_axis", 1}});
  const auto run = [&](int64_t trips) {
    return file.Run({{"x", Floats({3, 2}, {1, 2, 3, 4, 5, 6})}, {"trips", List({trips})}});
  };
  EXPECT_EQ(ValuesOf(Must(run(3))), (Values{5, 3, 1, 6, 4, 2}));
  EXPECT_TRUE(Refused(run(4).status(), {"to_row", "position 3", "sequence of 3"}));
  file.graph().mutable_node(3)->mutable_input(0)->assign("x");
  EXPECT_TRUE(Refused(run(3).status(), {"to_y", "must be a sequence"}));
}

TEST_F(OnnxImport, RefusesAnEndlessLoop) {
  ModelFile body = ModelFile().Input("i", {}).Input("y", {}).Input("same", {});
  body.graph().add_output()->set_name("same");
  ModelFile file = ModelFile().Input("x", {1}).Node("Loop", {"", "", "x"});
  AddSubgraph(file, "body", body);
  EXPECT_TRUE(Refused(file.Run({{"x", Floats({1}, {1})}}).status(), {"to_y", "unroll to more than"}));
}

TEST_F(OnnxImport, RefusesIndicesOutOfRange) {
  const ModelFile table = ModelFile().Store("table", Floats({3}, {5, 6, 7})).Node("Gather", {"table", "i"});
  const ModelFile given = ModelFile(table).Input("i", {2}, DType::kI64);
  EXPECT_EQ(ValuesOf(Must(given.Run({{"i", List({-3, 2})}}))), (Values{5, 7}));
  EXPECT_TRUE(Refused(given.Run({{"i", List({0, 41})}}).status(), {"41"}));
  const ModelFile computed = ModelFile(table).Store("j", Shape{0, 4}).Node("Neg", {"j"}, {"i"});
  EXPECT_TRUE(Refused(computed.Run({}).status(), {"to_y", "index -4", "size 3"}));
}

TEST_F(OnnxImport, RefusesIndicesThatItComputesOrThatFitOnlyALongerAxis) {
  const ModelFile table = ModelFile().Input("table", {2, 3}).Input("i", {1, 2}, DType::kI64).Input("u", {1});
  const auto run = [](const ModelFile& file, int64_t row, int64_t column) {
    return file.Run({{"table", Floats({2, 3}, {0, 1, 2, 3, 4, 5})},
                     {"i", Tensor::Of<int64_t>({1, 2}, {row, column})},
                     {"u", Floats({1}, {9})}});
  };
  const ModelFile gather = ModelFile(table).Node("GatherND", {"table", "i"});
  EXPECT_EQ(ValuesOf(Must(run(gather, 1, 2))), Values{5});
  for (const ModelFile& file :
       {gather, ModelFile(table).Node("ScatterND", {"table", "i", "u"}),
        ModelFile(table).Node("Abs", {"i"}, {"j"}).Node("Gather", {"table", "j"}),
        ModelFile(table).Node("Abs", {"i"}, {"j"}).Node("GatherElements", {"table", "j"})}) {
    EXPECT_EQ(run(file, 1, 1).status(), absl::OkStatus());
    EXPECT_TRUE(Refused(run(file, 2, 1).status(), {"to_y", "index 2", "size 2"}));
  }
}

TEST_F(OnnxImport, ChoosesNearestPixelsByScaleAndNotBySize) {
  const auto resize = [](float scale) {
    const ModelFile::Attributes mode{{"coordinate_transformation_mode", "asymmetric"},
                                     {"nearest_mode", "floor"}};
    ModelFile file = ModelFile().Input("x", {1, 1, 1, 4}).Store("s", Floats({4}, {1, 1, scale, scale}));
    file.Node("Resize", {"x", "", "s"}, {"y"}, mode);
    EXPECT_THAT(Must(Must(file.Load()).Job().Device(DeviceKind::kCpu).Plan()).listing, HasSubstr("upsample"));
    Values values = ValuesOf(Must(file.Run({{"x", Floats({1, 1, 1, 4}, {0, 1, 2, 3})}})));
    values.resize(8);
    return values;
  };
  EXPECT_EQ(resize(2), (Values{0, 0, 1, 1, 2, 2, 3, 3}));
  EXPECT_EQ(resize(2.1F), (Values{0, 0, 0, 1, 1, 2, 2, 3}));
}

TEST_F(OnnxImport, ComputesInTheFilesFloatTypes) {
  // 2049 and 257 are the first whole numbers that the narrow types lack.
  for (const auto& [dtype, big] : {std::pair(DType::kF16, 2048.0F), {DType::kBF16, 256.0F}}) {
    ModelFile file = ModelFile().Input("x", {1, 2}, dtype).Store("w", Floats({2, 1}, {1, 1}).Cast(dtype));
    EXPECT_EQ(Must(file.Node("MatMul", {"x", "w"}).Load()).inputs()[0].dtype, dtype);
    EXPECT_EQ(Must(file.Run({{"x", Floats({1, 2}, {big, 1}).Cast(dtype)}})).At(0), big) << NameOf(dtype);
  }
}

TEST_F(OnnxImport, TakesDoublesOnlyOnTheirWayToAFloat) {
  const ModelFile::Attributes to_float{{"to", 1}};
  const ModelFile given =
      ModelFile().Input("x", {3}, DType::kF64).Store("k", Tensor::Of<double>({}, {1.7e9}));
  const Tensors inputs{{"x", Floats({3}, {1, 25, 64})}};
  EXPECT_EQ(
      ValuesOf(
          Must(ModelFile(given).Node("Sqrt", {"x"}, {"a"}).Node("Cast", {"a"}, {"y"}, to_float).Run(inputs))),
      (Values{1, 5, 8}));
  for (const ModelFile& file :
       {ModelFile(given)
            .Node("Add", {"k", "x"}, {"a"})
            .Node("Sub", {"a", "k"}, {"b"})
            .Node("Cast", {"b"}, {"y"}, to_float),
        ModelFile()
            .Input("x", {3})
            .Node("Cast", {"x"}, {"a"}, {{"to", 11}})
            .Node("Sub", {"a", "a"}, {"b"})
            .Node("Cast", {"b"}, {"y"}, to_float),
        ModelFile(given).Node("Cast", {"k"}, {"y"}, {{"to", 7}}), ModelFile(given).Node("Identity", {"x"})}) {
    EXPECT_TRUE(Refused(file.Run(inputs).status(), {"is a double", "float32"}));
  }
}

// The table is what make_expected.py took from onnx's schemas.
TEST_F(OnnxImport, RunsNoOperatorOnATypeOutsideItsSpecification) {
  const std::string folder = start() + "/test/job/onnx/exports/";
  onnx::file::Model examples;
  ASSERT_TRUE(examples.ParseFromString(ReadBytes(folder + "operators.onnx")));
  const std::string table = ReadBytes(folder + "types.txt");
  int refused = 0;
  for (const std::string_view line : absl::StrSplit(table, '\n', absl::SkipEmpty())) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    onnx::file::Node node = *std::ranges::find(examples.graph().node(), words[0], &onnx::file::Node::op_type);
    for (int i = 0; i < node.input_size(); ++i) node.set_input(i, absl::StrCat("in", i));
    node.set_output(0, "y");
    const auto allows = [&](int i, DType dtype) {
      return absl::StrContains(words[std::min<size_t>(i + 1, words.size() - 1)], NameOf(dtype));
    };
    constexpr DType kTypes[] = {DType::kF32, DType::kI64, DType::kI32, DType::kU8, DType::kBool};
    for (int varied = 0; varied < node.input_size(); ++varied) {
      for (const DType dtype : kTypes) {
        ModelFile file(23);
        *file.graph().add_node() = node;
        for (int i = 0; i < node.input_size(); ++i) {
          const DType usual = *std::ranges::find_if(kTypes, [&](DType each) { return allows(i, each); });
          file.Store(node.input(i), Tensor(i == varied ? dtype : usual, {1}));
        }
        const absl::Status status = Must(file.Load()).Job().Device(DeviceKind::kCpu).Plan().status();
        const bool by_type = absl::StrContains(status.message(), "but ONNX defines");
        EXPECT_NE(by_type, allows(varied, dtype)) << line << ": input " << varied << " as " << NameOf(dtype);
        refused += by_type ? 1 : 0;
      }
    }
  }
  EXPECT_GT(refused, 300);
}

TEST_F(OnnxImport, CountsBoolsOnlyOnceTheyAreCast) {
  ModelFile file = ModelFile().Input("ids", {6}, DType::kI64).Store("zero", Tensor(DType::kI64, {}));
  file.Node("Greater", {"ids", "zero"}, {"real"});
  const Tensors inputs{{"ids", List({0, 0, 5, 6, 7, 8})}};
  EXPECT_TRUE(Refused(ModelFile(file).Node("CumSum", {"real", "zero"}).Run(inputs).status(),
                      {"to_y", "input 0 is bool", "CumSum"}));
  file.Node("Cast", {"real"}, {"ones"}, {{"to", 7}}).Node("CumSum", {"ones", "zero"});
  EXPECT_EQ(ValuesOf(Must(file.Run(inputs))), (Values{0, 0, 1, 2, 3, 4}));
}

TEST_F(OnnxImport, ReadsGroupNormsWeightsByOpset) {
  const auto run = [](int opset, const Tensor& scale) {
    return ModelFile(opset)
        .Input("x", {1, 4})
        .Store("w", scale)
        .Node("GroupNormalization", {"x", "w", "w"}, {"y"}, {{"num_groups", 2}, {"epsilon", 0.0F}})
        .Run({{"x", Floats({1, 4}, {1, 3, 9, 5})}});
  };
  EXPECT_EQ(ValuesOf(Must(run(18, Floats({2}, {2, 3})))), (Values{0, 4, 6, 0}));
  EXPECT_EQ(ValuesOf(Must(run(21, Floats({4}, {1, 2, 3, 4})))), (Values{0, 4, 6, 0}));
  EXPECT_TRUE(Refused(run(21, Floats({2}, {2, 3})).status(), {"must be [4]"}));
}

TEST_F(OnnxImport, ReadsAGroupNormAsPyTorchExportsIt) {
  // Each group is as many 1s as 5s, or 2s as 8s, which are standardised to -1 and 1.
  Values x, scale, expected;
  for (int channel = 0; channel < 16; ++channel) {
    x.insert(x.end(), {channel < 8 ? 1.0 : 2.0, channel < 8 ? 5.0 : 8.0});
    scale.push_back(channel);
    const double of_group = channel < 8 ? 1 : 2;
    expected.insert(expected.end(), {channel * -of_group + channel, channel * of_group + channel});
  }
  const auto floats = [](const Shape& shape, const Values& values) {
    return Tensor::Of(shape, values).Cast(DType::kF32);
  };
  ModelFile file = ModelFile().Input("x", {1, 16, 2});
  file.Store("groups", Tensor::Of<int64_t>({3}, {0, 2, -1}))
      .Store("image", Tensor::Of<int64_t>({3}, {1, 16, 2}));
  file.Store("s", Floats({2}, {1, 2})).Store("b", Floats({2}, {0, 0})).Store("w", floats({16, 1}, scale));
  file.Node("Reshape", {"x", "groups"}, {"g"})
      .Node("InstanceNormalization", {"g", "s", "b"}, {"n"}, {{"epsilon", 0.0F}});
  file.Node("Reshape", {"n", "image"}, {"i"}).Node("Mul", {"i", "w"}, {"m"}).Node("Add", {"m", "w"}, {"y"});
  EXPECT_TRUE(Near({{"y", Must(file.Run({{"x", floats({1, 16, 2}, x)}}))}},
                   {{"y", floats({1, 16, 2}, expected)}}, 1e-6));
}

TEST_F(OnnxImport, TrainsWeightsButNotConstants) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  ModelFile file = ModelFile().Input("x", {2, 2});
  file.Store("eye", Floats({2, 2}, {1, 0, 0, 1})).Node("MatMul", {"x", "eye"}, {"a"});
  file.Store("one/bias", Floats({1}, {0})).Store("zeros", Floats({2, 2}, {0, 0, 0, 0}));
  file.Store("scalar", Floats({}, {2})).Store("val_3", Floats({1}, {2})).Store("unused", Floats({2}, {1, 2}));
  file.Store("causal", Floats({2}, {0, -kInfinity})).Store("window", Floats({2}, {-100, 0}));
  file.Store("lower", Floats({2, 2}, {1, 0, 1, 1}));
  file.Node("Sum", {"a", "one/bias", "zeros", "scalar", "val_3", "causal", "window", "lower"}, {"b"});
  file.Store("exponents", Floats({2}, {2, 3})).Node("Pow", {"b", "exponents"}, {"c"});
  file.Store("limits", Floats({2}, {2, 3}))
      .Node("Less", {"c", "limits"}, {"d"})
      .Node("Where", {"d", "c", "x"}, {"e"});
  file.Store("scales", Floats({2}, {1, 2})).Node("Abs", {"scales"}, {"f"}).Node("Resize", {"e", "", "f"});
  const OnnxModel model = Must(file.Load());
  EXPECT_THAT(model.parameters(), ElementsAre("eye", "one/bias", "zeros"));
  JobBuilder job = SumJob(model, {2, 2});
  EXPECT_TRUE(
      Refused(job.Plan().status(), {R"(freeze: ["exponents", "lower", "one/bias", "scalar", "zeros"])"}));
  const Tensors weights = Must(Must(job.Freeze("net.[^e]*").Freeze("net.exponents").Compile()).Weights());
  EXPECT_EQ(weights.size(), 3);
  EXPECT_EQ(ValuesOf(weights.at("net.eye")), (Values{1, 0, 0, 1}));
  EXPECT_THAT(Must(OnnxModel::Load("model/m.onnx", {"scal*", "lower"})).parameters(),
              ElementsAre("eye", "lower", "one/bias", "scalar", "zeros"));
  EXPECT_TRUE(Refused(OnnxModel::Load("model/m.onnx", {"scales"}).status(), {"\"scales\" matches no"}));
}

TEST_F(OnnxImport, TrainsAThetaThatStartsAsTheIdentity) {
  ModelFile file =
      ModelFile().Store("theta", Floats({2, 3}, {1, 0, 0, 0, 1, 0})).Store("size", Shape{2, 1, 3, 3});
  file.Store("each", Shape{2, 2, 3})
      .Node("Expand", {"theta", "each"}, {"a"})
      .Node("AffineGrid", {"a", "size"});
  EXPECT_THAT(Must(file.Load()).parameters(), ElementsAre("theta"));
}

TEST_F(OnnxImport, ChecksIndicesBehindACast) {
  ModelFile file = ModelFile().Input("i", {1}, DType::kI32).Store("table", Floats({2}, {5, 6}));
  file.Node("Cast", {"i"}, {"wide"}, {{"to", 7}}).Node("Gather", {"table", "wide"});
  EXPECT_EQ(ValuesOf(Must(file.Run({{"i", Tensor::Of<int32_t>({1}, {1})}}))), Values{6});
  EXPECT_TRUE(Refused(file.Run({{"i", Tensor::Of<int32_t>({1}, {2})}}).status(), {"index 2", "2 entries"}));
}

TEST_F(OnnxImport, MultipliesAlongAxes) {
  const auto product = [](const Tensor& x, const Shape& axes) {
    return ValuesOf(Must(ModelFile()
                             .Input("x", x.shape())
                             .Store("axes", axes)
                             .Node("ReduceProd", {"x", "axes"})
                             .Run({{"x", x}})));
  };
  const Tensor x = Floats({2, 5}, {1, 2, 3, 4, 5, -1, 0.5, 2, 3, 7});
  EXPECT_EQ(product(x, {1}), (Values{120, -21}));
  EXPECT_EQ(product(x, {0, 1}), Values{-2520});
  EXPECT_EQ(product(Floats({2, 0}, {}), {1}), (Values{1, 1}));
}

TEST_F(OnnxImport, BatchNormFollowsTheDataOnlyInTrainingMode) {
  const auto file = [](int training) {
    ModelFile norm = ModelFile().Input("x", {-1, 1});
    for (const std::string name : {"w", "b", "mean", "var"}) norm.Store(name, Floats({1}, {1}));
    return norm.Node("BatchNormalization", {"x", "w", "b", "mean", "var"}, {"y"},
                     {{"training_mode", training}, {"momentum", 0.75F}, {"epsilon", 0.0F}});
  };
  const Tensors batch{{"x", Floats({2, 1}, {3, 7})}};
  for (const int training : {0, 1}) {
    const OnnxModel model = Must(file(training).Load());
    EXPECT_THAT(model.statistics(), ElementsAre("mean", "var"));
    EXPECT_EQ(model.fixed_batch_norms(), 1 - training);
    EXPECT_EQ(ValuesOf(Must(Predict(model, batch)).at("y")), (Values{3, 7}));
    Program program = Trainer(file(training), {2, 1});
    EXPECT_EQ(ValuesOf(Must(Must(program.Step(batch)).Get("y"))), training ? (Values{0, 2}) : (Values{3, 7}));
    const Tensors weights = Must(program.Weights());
    EXPECT_EQ(weights.at("net.mean").At(0), training ? 0.75 + 0.25 * 5 : 1);
    EXPECT_EQ(weights.at("net.var").At(0), training ? 0.75 + 0.25 * 8 : 1);
  }
}

TEST_F(OnnxImport, AFrozenBatchNormRunsOnItsRunningStatistics) {
  const auto step = [](bool affine, const std::string& frozen) {
    ModelFile file = ModelFile().Input("x", {-1, 1}).Store("head", Floats({1, 1}, {1}));
    for (const std::string name : {"bn.w", "bn.b", "bn.mean", "bn.var"}) file.Store(name, Floats({1}, {1}));
    file.Node("Constant", {}, {"one"}, {{"value_ints", Shape{1}}}).Node("Cast", {"one"}, {"1"}, {{"to", 1}});
    file.Node("BatchNormalization", {"x", affine ? "bn.w" : "1", affine ? "bn.b" : "1", "bn.mean", "bn.var"},
              {"a"}, {{"training_mode", 1}, {"momentum", 0.75F}, {"epsilon", 0.0F}});
    Program program =
        Must(SumJob(Must(file.Node("MatMul", {"a", "head"}).Load()), {2, 1}).Freeze(frozen).Compile());
    Values values = ValuesOf(Must(Must(program.Step({{"x", Floats({2, 1}, {3, 7})}})).Get("y")));
    values.push_back(Must(program.Weights()).at("net.bn.mean").At(0));
    return values;
  };
  EXPECT_EQ(step(true, "net.bn.[wb]"), (Values{3, 7, 1}));
  EXPECT_EQ(step(false, "net.bn.*"), (Values{3, 7, 1}));
  EXPECT_EQ(step(true, "net.bn.w"), (Values{0, 2, 2}));
}

TEST_F(OnnxImport, DropsOutOnlyWhileTrainingAndAlikeOnAnyRanks) {
  ModelFile file = ModelFile().Input("x", {-1, 500}).Store("ratio", Floats({}, {0.75}));
  file.Store("on", Floats({}, {1}).Cast(DType::kBool)).Store("w", Tensor(DType::kF32, {500}));
  const OnnxModel model =
      Must(file.Node("Dropout", {"x", "ratio", "on"}, {"a"}).Node("Add", {"a", "w"}).Load({"w"}));
  const Tensors batch{{"x", Floats({4, 500}, std::vector<float>(2000, 1))}};
  const auto step = [&](Program& program) { return ValuesOf(Must(Must(program.Step(batch)).Get("y"))); };
  Program program = Must(SumJob(model, {4, 500}).Compile());
  EXPECT_THAT(ValuesOf(Must(Must(program.Evaluate(batch)).Get("y"))), testing::Each(1));
  const Values first = step(program);
  EXPECT_THAT(first, testing::Each(testing::AnyOf(0, 4)));
  EXPECT_NEAR(std::ranges::count(first, 4), 500, 80);
  Values second = step(program);
  for (double& value : second) value += 4;  // Undoes the update of w.
  EXPECT_THAT(second, testing::Each(testing::AnyOf(0, 4)));
  EXPECT_NE(second, first);
  OnRanks(2, [&](const Cluster& cluster) {
    Program shared = Must(SumJob(model, {4, 500}).Compile(cluster));
    EXPECT_EQ(step(shared), first);
  });
}

TEST_F(OnnxImport, APredictorNeitherFoldsNorMergesDropouts) {
  ModelFile file = ModelFile().Store("ratio", Floats({}, {0.5})).Store("shape", Shape{1000});
  file.Input("on", {}, DType::kBool).Store("one", Floats({}, {1})).Node("Expand", {"one", "shape"}, {"ones"});
  for (const std::string name : {"a", "b"}) file.Node("Dropout", {"ones", "ratio", "on"}, {name});
  file.Node("Sub", {"a", "b"});
  const auto difference = [](const Predictor& predictor, float on) {
    return ValuesOf(Must(predictor.Run({{"on", Floats({}, {on}).Cast(DType::kBool)}})).at("y"));
  };
  const auto compile = [&] {
    return Must(Must(file.Load()).Job().Device(DeviceKind::kCpu).CompilePredictor());
  };
  const Predictor predictor = compile();
  const Values first = difference(predictor, 1);
  EXPECT_NEAR(std::ranges::count(first, 0), 500, 65);
  EXPECT_NE(difference(predictor, 1), first);
  EXPECT_THAT(difference(predictor, 0), testing::Each(0));
  file.proto().set_producer_name("pytorch");
  EXPECT_THAT(difference(compile(), 1), testing::Each(0));
}

TEST_F(OnnxImport, GradientsStayFiniteAtExtremes) {
  for (const std::string type :
       {"Sigmoid", "Softmax", "LogSoftmax", "Gelu", "Softplus", "Mish", "Elu", "Swish"}) {
    ModelFile file = ModelFile(24).Input("x", {1, 4}).Store("w", Floats({4}, {-1e4, 0, 200, 1e4}));
    Program program = Trainer(file.Node("Add", {"x", "w"}, {"a"}).Node(type, {"a"}), {1, 4});
    Must(program.Step({{"x", Tensor(DType::kF32, {1, 4})}}));
    for (const double value : ValuesOf(Must(program.Weights()).at("net.w")))
      EXPECT_TRUE(std::isfinite(value)) << type;
  }
}

TEST_F(OnnxImport, RunsAFixedBatchModelAtOtherSizes) {
  ModelFile file = ModelFile().Input("x", {2, 4}).Store("rows", Shape{4, -1}).Store("back", Shape{2, 4});
  file.Store("last", Shape{1}).Node("Reshape", {"x", "rows"}, {"a"}).Node("CumSum", {"a", "last"}, {"b"});
  file.Node("Reshape", {"b", "back"});
  EXPECT_EQ(ValuesOf(Must(file.Run({{"x", Floats({1, 4}, {1, 2, 3, 4})}}))), (Values{1, 3, 3, 7}));
  EXPECT_EQ(ValuesOf(Must(file.Run({{"x", Floats({3, 4}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3})}}))),
            (Values{1, 3, 3, 7, 5, 11, 7, 15, 9, 10, 2, 5}));
}

TEST_F(OnnxImport, NeverMixesTheSamplesOfAFixedBatchModel) {
  const ModelFile start =
      ModelFile().Input("x", {1, 4}).Store("zero", Shape{0}).Store("w", Noise("w", {3, 4}));
  for (const ModelFile& file :
       {ModelFile(start).Node("Softmax", {"x"}, {"y"}, {{"axis", 0}}),
        ModelFile(start).Node("ReduceSum", {"x"}), ModelFile(start).Node("Gather", {"x", "zero"}),
        ModelFile(start).Node("Concat", {"x", "x"}, {"y"}, {{"axis", 0}}),
        ModelFile(start).Node("Gemm", {"x", "x"}, {"y"}, {{"transB", 1}}),
        ModelFile(start).Node("Add", {"x", "w"}), ModelFile(start).Node("Squeeze", {"x"})}) {
    EXPECT_TRUE(file.Run({{"x", Noise("x", {1, 4})}}).ok());
    for (const int64_t batch : {2, 3})
      EXPECT_TRUE(Refused(file.Run({{"x", Noise("x", {batch, 4})}}).status(), {"to_y", "dynamic batch"}));
  }
}

TEST_F(OnnxImport, ChecksTheInputsThatALayerIsGiven) {
  const OnnxModel model = Must(ModelFile().Input("x", {-1, 4}).Node("Relu", {"x"}).Load());
  const auto plan = [&](const std::string& name, const Shape& shape) {
    const auto forward = [&](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"y", model(scope, {{name, in["x"]}}).at("y")}};
    };
    return CpuJob(forward).Input("x", shape).Plan().status();
  };
  EXPECT_TRUE(Refused(plan("x", {2, 5}), {"\"x\"", "f32[2,5]", "f32[any,4]"}));
  EXPECT_TRUE(Refused(plan("image", {2, 4}), {"no input \"image\"", "x"}));
}

}  // namespace
}  // namespace sluice::test
