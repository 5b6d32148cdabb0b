// GridSample and AffineGrid through the public API, on a GPU if there is one.
#include "job/nn/sampling.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using SampleMode = GridSampleOptions::Mode;
using Padding = GridSampleOptions::Padding;
using Named = std::map<std::string, Value>;

constexpr std::pair<SampleMode, const char*> kModes[] = {{SampleMode::kBilinear, "bilinear"},
                                                         {SampleMode::kNearest, "nearest"},
                                                         {SampleMode::kBicubic, "bicubic"}};
constexpr std::pair<Padding, const char*> kPaddings[] = {
    {Padding::kZeros, "zeros"}, {Padding::kBorder, "border"}, {Padding::kReflection, "reflection"}};

void ForEachOption(const std::function<void(const GridSampleOptions&, const std::string&)>& visit) {
  for (const auto& [mode, mode_name] : kModes) {
    for (const auto& [padding, padding_name] : kPaddings) {
      for (const bool aligned : {false, true}) {
        const std::string name = absl::StrCat(mode_name, ".", padding_name, ".", aligned ? 1 : 0);
        SCOPED_TRACE(name);
        visit({mode, padding, aligned}, name);
      }
    }
  }
}

// What make_expected.py wrote.
template <typename... Parts>
Tensor Stored(const Parts&... key) {
  static const Tensors kAll = Must(LoadSafetensors("test/job/sampling/expected.safetensors"));
  return kAll.at(absl::StrCat(key...));
}

// The function's result as "y", and the gradient of its dot product with `weights` under each operand's name.
Tensors Differentiate(const std::function<Value(const Named&)>& function, const Tensors& operands,
                      const Tensor& weights) {
  const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
    Named values;
    for (const auto& [name, tensor] : operands)
      values[name] = scope.Constant(tensor) + scope.Parameter(name, tensor.shape(), Initializer::Constant(0));
    const Value y = function(values);
    return {{"y", y}, {"loss", -Sum(y * in["weights"])}};
  };
  Program program = Must(JobBuilder(model)
                             .Threads(1)
                             .Input("weights", weights.shape())
                             .Minimize("loss", Sgd{.lr = 1})
                             .Compile());
  const Tensor y = Must(Must(program.Step({{"weights", weights}})).Get("y"));
  Tensors results = Must(program.Weights());
  results["y"] = y;
  return results;
}

TEST(GridSample, MatchesPyTorch) {
  for (const int rank : {4, 5}) {
    ForEachOption([&](const GridSampleOptions& options, const std::string& name) {
      if (rank == 5 && options.mode == SampleMode::kBicubic) return;
      const Tensors results =
          Differentiate([&](const Named& v) { return nn::GridSample(v.at("x"), v.at("grid"), options); },
                        {{"x", Stored(rank, ".x")}, {"grid", Stored(rank, ".grid")}}, Stored(rank, ".dy"));
      Tensors expected;
      for (const char* key : {"y", "x", "grid"}) expected[key] = Stored(rank, ".", name, ".", key);
      EXPECT_TRUE(Near(results, expected, 1e-5)) << rank << " axes";
    });
  }
}

TEST(AffineGrid, MatchesPyTorchInEveryType) {
  for (const auto& [dtype, tolerance] :
       {std::pair{DType::kF32, 1e-5}, {DType::kF16, 2e-3}, {DType::kBF16, 2e-2}}) {
    for (const int rank : {4, 5}) {
      for (const int aligned : {0, 1}) {
        const auto grid = [&](const Named& v) {
          const Value result =
              nn::AffineGrid(Cast(v.at("theta"), dtype), Stored(rank, ".dy").shape(), aligned != 0);
          EXPECT_EQ(result.dtype(), dtype);
          return Cast(result, DType::kF32);
        };
        EXPECT_TRUE(Near(Differentiate(grid, {{"theta", Stored(rank, ".theta")}}, Stored(rank, ".dgrid")),
                         {{"y", Stored(rank, ".affine.", aligned, ".y")},
                          {"theta", Stored(rank, ".affine.", aligned, ".theta")}},
                         tolerance))
            << NameOf(dtype) << ", " << rank << " axes, aligned " << aligned;
      }
    }
  }
}

// One row of pixels, sampled along its middle.
Tensors SampleRow(const std::vector<float>& row, const std::vector<float>& at,
                  const GridSampleOptions& options) {
  std::vector<float> grid;
  for (const float x : at) grid.insert(grid.end(), {x, 0});
  return Differentiate([&](const Named& v) { return nn::GridSample(v.at("x"), v.at("grid"), options); },
                       {{"x", Tensor::Of({1, 1, 1, std::ssize(row)}, row)},
                        {"grid", Tensor::Of({1, 1, std::ssize(at), 2}, grid)}},
                       Tensor::Of({1, 1, 1, std::ssize(at)}, std::vector<float>(at.size(), 1)));
}

void ExpectAll(const Tensor& tensor, double value) {
  for (const double actual : ValuesOf(tensor)) EXPECT_NEAR(actual, value, 1e-6 * value);
}

TEST(GridSample, GivesZerosInfinitelyFarOutside) {
  ForEachOption([](const GridSampleOptions& options, const std::string& /*name*/) {
    if (options.padding != Padding::kZeros) return;
    for (const std::vector<float>& row : {std::vector<float>{7}, {1, 2, 3, 4}}) {
      for (const auto& [key, tensor] : SampleRow(row, {INFINITY, -INFINITY, 3e38F, -3e38F}, options))
        ExpectAll(tensor, 0);
    }
  });
}

TEST(GridSample, GivesNanForNanAndKeepsItOutOfTheImage) {
  ForEachOption([](const GridSampleOptions& options, const std::string& /*name*/) {
    const Tensors results =
        SampleRow({1, 2, 3}, {NAN, options.padding == Padding::kReflection ? INFINITY : NAN}, options);
    for (const double y : ValuesOf(results.at("y"))) EXPECT_TRUE(std::isnan(y));
    ExpectAll(results.at("x"), 0);
    for (const double gradient : ValuesOf(results.at("grid")))
      EXPECT_EQ(std::isnan(gradient), options.mode != SampleMode::kNearest);
  });
}

TEST(GridSample, ReflectsOnePixelEverywhere) {
  ForEachOption([](const GridSampleOptions& options, const std::string& /*name*/) {
    if (options.padding != Padding::kReflection) return;
    ExpectAll(SampleRow({7}, {0, -1, 1, 1.5F, -2.25F, 12345.678F, 1e10F, 3e38F, -3e38F}, options).at("y"), 7);
  });
}

TEST(GridSample, TreatsEdgesAndTiesAsPyTorchDoes) {
  using Row = std::vector<double>;
  EXPECT_EQ(ValuesOf(SampleRow({10, 20, 30, 40}, {1.5F}, {.padding = Padding::kReflection}).at("y")),
            Row{35});
  // Each tap is clamped, not the coordinate.
  EXPECT_EQ(ValuesOf(SampleRow({0, 1, 2, 3}, {-1, 1}, {SampleMode::kBicubic, Padding::kBorder}).at("y")),
            (Row{-0.09375, 3.09375}));
  const GridSampleOptions mirrored{SampleMode::kBicubic, Padding::kReflection};
  EXPECT_EQ(ValuesOf(SampleRow({0, 1, 2, 3, 4, 5, 6}, {2, -2}, mirrored).at("y")), (Row{3, 3}));
  // Pixels -0.5, 0.5 and so on to 3.5, of which the last rounds to outside.
  EXPECT_EQ(ValuesOf(SampleRow({1, 2, 3, 4}, {-1, -0.5F, 0, 0.5F, 1}, {SampleMode::kNearest}).at("y")),
            (Row{1, 1, 3, 3, 0}));
}

TEST(Sampling, RefusesWrongOperands) {
  const auto status = [](const Shape& x, const Shape& second,
                         const std::function<Value(Value, Value)>& body) {
    const Model model = [&](const Scope& scope, const Inputs& in) -> Outputs {
      return {{"y", body(in["x"], scope.Parameter("second", second, {}))}};
    };
    return CpuJob(model).Input("x", x).Plan().status();
  };
  const auto sample = [&](const Shape& x, const Shape& grid, const GridSampleOptions& options = {}) {
    return status(x, grid, [&](Value a, Value b) { return nn::GridSample(a, b, options); });
  };
  const auto affine = [&](const Shape& theta, const Shape& size) {
    return status({2, 1, 4, 4}, theta,
                  [&](Value a, Value b) { return nn::GridSample(a, nn::AffineGrid(b, size)); });
  };
  EXPECT_TRUE(
      Refused(sample({2, 1, 4, 4, 4}, {2, 3, 3, 3, 3}, {SampleMode::kBicubic}), {"bicubic", "5 axes"}));
  EXPECT_TRUE(Refused(sample({2, 1, 4, 4}, {3, 5, 5, 2}), {"sampling_test.cc", "batch sizes 2 and 3"}));
  EXPECT_TRUE(Refused(sample({2, 1, 4, 4}, {2, 5, 5, 3}), {"[2,5,5,3] must be [N,H,W,2]"}));
  EXPECT_TRUE(Refused(sample({2, 1, 4, 4}, {}), {"must be [N,H,W,2]"}));
  EXPECT_TRUE(Refused(sample({2, 4, 4}, {2, 5, 1}), {"[2,4,4] must be [N,C,H,W]"}));
  EXPECT_TRUE(Refused(sample({2, 1, 0, 4}, {2, 5, 5, 2}), {"sides from 1"}));
  EXPECT_TRUE(Refused(sample({2, 1, 1 << 16, 1 << 15}, {2, 5, 5, 2}), {"2^30 pixels"}));
  EXPECT_TRUE(Refused(sample({2, 1 << 30, 1, 1}, {2, 1 << 20, 1 << 20, 2}), {"2^48"}));
  EXPECT_TRUE(Refused(sample({2, 1, 4, 4}, {2, 5, 5, 2}, {static_cast<SampleMode>(3)}), {"mode 3"}));
  EXPECT_TRUE(Refused(status({2, 1, 4, 4}, {2, 5, 5, 2},
                             [](Value a, Value b) { return nn::GridSample(Cast(a, DType::kI64), b); }),
                      {"i64", "f32, f16 or bf16"}));
  EXPECT_TRUE(Refused(affine({2, 3}, {2, 1, 4, 4}), {"theta [2,3] must be [2,2,3]"}));
  EXPECT_TRUE(Refused(affine({2, 2, 3}, {3, 1, 4, 4}), {"must be [3,2,3]"}));
  EXPECT_TRUE(Refused(affine({2, 2, 3}, {}), {"size []"}));
  EXPECT_TRUE(Refused(affine({2, 2, 3}, {2, 1, -4, 4}), {"[2,1,-4,4]", "negative"}));
}

// A convolution makes the sampled image channels-last.
JobBuilder TransformerJob() {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const int64_t batch = in["x"].dim(0);
    const Value theta = Reshape(nn::Linear(scope / "where", Flatten(in["x"]), 6), {batch, 2, 3});
    const Value y =
        nn::GridSample(nn::Conv2d(scope / "conv", in["x"], 3, 1), nn::AffineGrid(theta, {batch, 3, 4, 7}));
    return {{"loss", Mean(y * y)}};
  };
  return CpuJob(model).Input("x", {5, 2, 6, 6}).Minimize("loss", Sgd{.lr = 0.5});
}

TEST(Sampling, TrainsAlikeOnThreeRanks) {
  const auto train = [](const Cluster& cluster) {
    Program program = Must(TransformerJob().Compile(cluster));
    for (const char* batch : {"a", "b"}) Must(program.Step({{"x", Noise(batch, {5, 2, 6, 6})}}));
    return Must(program.Weights());
  };
  const Tensors alone = train({});
  OnRanks(3, [&](const Cluster& cluster) { EXPECT_TRUE(Near(train(cluster), alone, 1e-5)); });
}

TEST(Sampling, KeepsEachSampleOnItsRank) {
  const Model model = [](const Scope& /*scope*/, const Inputs& in) -> Outputs {
    return {{"sum", Sum(nn::GridSample(in["x"], nn::AffineGrid(in["theta"], in["x"].shape())))}};
  };
  const JobBuilder job = CpuJob(model).Input("x", {5, 2, 6, 6}).Input("theta", {5, 2, 3});
  EXPECT_EQ(Must(job.Plan(3)).collectives, 1);
}

}  // namespace
}  // namespace sluice::test
