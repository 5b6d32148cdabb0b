// Grouped and broadcast products in whole jobs, against the same sums written with elementwise ops.
#include <cmath>

#include "core/ops/build.h"
#include "job/grouped_matmul.h"
#include "job/record/recorder.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using Values = std::vector<Value>;
using Group = std::function<Values(const Values& a, const Values& b, const Values& bias)>;

// [...,M,K] times [...,K,N].
Value SumOfProducts(Value a, Value b) {
  Shape left = a.shape();
  Shape right = b.shape();
  left.push_back(1);
  right.insert(right.end() - 2, 1);
  return Sum(Reshape(a, left) * Reshape(b, right), {-2});
}

Values Grouped(const Values& a, const Values& b, const Values& bias) { return GroupedMatMul(a, b, bias); }

Values OneByOne(const Values& a, const Values& b, const Values& bias) {
  Values results;
  for (size_t i = 0; i < a.size(); ++i) {
    const Value product = SumOfProducts(a[i], b[i]);
    results.push_back(bias.empty() ? product : product + bias[i]);
  }
  return results;
}

Value Weight(const Scope& scope, const Shape& shape, std::string_view name = "weight") {
  return scope.Parameter(name, shape, Initializer::Uniform(-1, 1));
}

JobBuilder TrainingJob(Model model, const Shape& x) {
  return CpuJob(std::move(model)).Input("x", x).Minimize("loss", Sgd{.lr = 0.1});
}

// The outputs "loss" and "y" of the second step, and the weights after it.
Tensors Train(const JobBuilder& job, const Shape& x, const Cluster& cluster = {}) {
  Program program = Must(job.Compile(cluster));
  Must(program.Step({{"x", Noise("first", x)}}));
  const Results results = Must(program.Step({{"x", Noise("second", x)}}));
  Tensors all = Must(program.Weights());
  for (const char* name : {"loss", "y"}) all[name] = Must(results.Get(name));
  return all;
}

void ExpectOnRanks(const JobBuilder& job, const JobBuilder& expected_job, const Shape& x, double tolerance) {
  const Tensors expected = Train(expected_job, x);
  for (const int ranks : {1, 3}) {
    OnRanks(ranks,
            [&](const Cluster& cluster) { EXPECT_TRUE(Near(Train(job, x, cluster), expected, tolerance)); });
  }
}

// Members 0 and 2 are in the loss, 1 is only shown, and 3 does not depend on the batch. Only 0 needs no
// gradient for its a.
JobBuilder Experts(const Group& group, bool with_bias, int64_t batch) {
  const auto model = [=](const Scope& scope, const Inputs& in) -> Outputs {
    Values a{in["x"]};
    for (const int64_t width : {2, 6}) a.push_back(MatMul(in["x"], Weight(scope / "in" / width, {5, width})));
    a.push_back(Weight(scope / "table", {4, 3}));
    Values b;
    Values bias;
    for (int64_t i = 0; i < std::ssize(a); ++i) {
      b.push_back(Weight(scope / i, {a[i].dim(1), 2 + i}));
      if (with_bias) bias.push_back(Weight(scope / i, {2 + i}, "bias"));
    }
    const Values y = group(a, b, bias);
    return {{"loss", Mean(y[0] * y[0]) + Mean(Sin(y[2])) + Mean(Cos(y[3]))}, {"y", y[1]}};
  };
  return TrainingJob(model, {batch, 5});
}

TEST(GroupedMatMul, TrainsLikeSeparateProducts) {
  for (const int64_t batch : {7, 2}) {
    for (const bool bias : {false, true})
      ExpectOnRanks(Experts(Grouped, bias, batch), Experts(OneByOne, bias, batch), {batch, 5}, 1e-5);
  }
}

TEST(GroupedMatMul, TrainsInSixteenBits) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const auto cast = [](Values values, DType to) {
      for (Value& value : values) value = Cast(value, to);
      return values;
    };
    const Group narrow = [&](const Values& a, const Values& b, const Values& bias) {
      return cast(GroupedMatMul(cast(a, dtype), cast(b, dtype), cast(bias, dtype)), DType::kF32);
    };
    // Four times the spacing of the type's values near 1.
    const double tolerance = dtype == DType::kF16 ? 0x1p-8 : 0x1p-5;
    ExpectOnRanks(Experts(narrow, true, 7), Experts(OneByOne, true, 7), {7, 5}, tolerance);
  }
}

TEST(GroupedMatMul, ComputesOnlyTheGradientsThatAreWanted) {
  const auto groups = [](const JobBuilder& job) {
    const std::string listing = Must(job.Plan()).listing;
    int count = 0;
    for (size_t at = 0; (at = listing.find("grouped_matmul", at)) != std::string::npos; ++at) ++count;
    return count;
  };
  EXPECT_EQ(groups(Experts(Grouped, true, 7)), 4);
  EXPECT_EQ(groups(Experts(Grouped, true, 7).Freeze("*.bias")), 3);
  EXPECT_EQ(groups(Experts(Grouped, true, 7).Freeze("*.weight")), 2);
}

TEST(GroupedMatMul, LeavesTheWeightsOfEmptyMembersAlone) {
  const auto model = [](const Scope& scope, const Inputs& in) -> Outputs {
    Values a;
    Values b;
    Values bias;
    int64_t begin = 0;
    for (const int64_t rows : {3, 0, 5, 0}) {
      b.push_back(Weight(scope / a.size(), {4, 6}));
      bias.push_back(Weight(scope / a.size(), {6}, "bias"));
      a.push_back(Slice(in["x"], 0, begin, begin + rows));
      begin += rows;
    }
    const Values y = GroupedMatMul(a, b, bias);
    return {{"loss", Sum(y[0]) + Sum(y[1]) + Sum(y[2]) + Sum(y[3])}};
  };
  for (const int ranks : {1, 3}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Must(TrainingJob(model, {8, 4}).Compile(cluster));
      const Tensors before = Must(program.Weights());
      // This fills the buffers with NaN, and every weight that it reaches.
      Must(program.Step({{"x", Tensor::Of({8, 4}, std::vector<float>(32, NAN))}}));
      Must(program.Step({{"x", Noise("x", {8, 4})}}));
      const Tensors after = Must(program.Weights());
      for (const char* name : {"1.weight", "1.bias", "3.weight", "3.bias"})
        EXPECT_EQ(ValuesOf(after.at(name)), ValuesOf(before.at(name))) << name;
      EXPECT_TRUE(std::isnan(after.at("2.weight").At(0)));
      EXPECT_NEAR(after.at("2.bias").At(0), before.at("2.bias").At(0) - 2 * 0.1 * 5, 1e-5);
    });
  }
}

// Member i is x times a weight of i + 1, and the loss is the sum of them all.
JobBuilder LongGroup(int64_t members) {
  const auto model = [=](const Scope& scope, const Inputs& in) -> Outputs {
    Values b;
    for (int64_t i = 0; i < members; ++i)
      b.push_back((scope / i).Parameter("weight", {1, 1}, Initializer::Constant(static_cast<double>(i + 1))));
    const Values y = GroupedMatMul(Values(members, in["x"]), b);
    Value sum = y[0];
    for (int64_t i = 1; i < members; ++i) sum = sum + y[i];
    return {{"loss", Sum(sum)}};
  };
  return TrainingJob(model, {2, 1});
}

TEST(GroupedMatMul, TrainsTwoThousandMembers) {
  Program program = Must(LongGroup(2000).Compile());
  const Results results = Must(program.Step({{"x", Tensor::Of<float>({2, 1}, {1, 4})}}));
  EXPECT_EQ(Must(results.Number("loss")), 5 * 2000 * 2001 / 2);
  const Tensors weights = Must(program.Weights());
  for (int i = 0; i < 2000; ++i) ASSERT_EQ(weights.at(absl::StrCat(i, ".weight")).At(0), i + 0.5) << i;
}

TEST(GroupedMatMul, GivesItsLimit) {
  EXPECT_TRUE(Refused(LongGroup(4097).Plan().status(), {"products_test.cc", "4097 members", "at most 4096"}));
}

TEST(GroupedMatMul, RefusesWhatDoesNotFit) {
  const auto refused = [](const std::vector<std::vector<TensorType>>& lists, const std::string& message) {
    const auto model = [&](const Scope& scope, const Inputs& /*in*/) -> Outputs {
      std::vector<Values> operands(3);
      for (size_t i = 0; i < lists.size(); ++i) {
        for (const TensorType& type : lists[i])
          operands[i].push_back(Cast(scope.Constant(Tensor(DType::kF32, type.shape)), type.dtype));
      }
      return {{"y", GroupedMatMul(operands[0], operands[1], operands[2]).at(1)}};
    };
    return Refused(CpuJob(model).Plan().status(), {message});
  };
  const TensorType a{DType::kF32, {2, 3}};
  const TensorType b{DType::kF32, {3, 4}};
  const TensorType bias{DType::kF32, {4}};
  EXPECT_TRUE(refused({{a, a}, {b}}, "2 of a, 1 of b and 0 of bias"));
  EXPECT_TRUE(refused({{a, a}, {b, b}, {bias}}, "2 of a, 2 of b and 1 of bias"));
  EXPECT_TRUE(
      refused({{a, b}, {b, b}}, "member 1: MatMul operands [3,4] and [3,4] have inner sizes 4 and 3"));
  EXPECT_TRUE(refused({{a, bias}, {b, b}}, "member 1: a [4] must have 2 axes"));
  EXPECT_TRUE(refused({{a, a}, {b, b}, {bias, b}}, "member 1: bias [3,4] must be [4]"));
  EXPECT_TRUE(refused({{a, a}, {b, {DType::kF16, {3, 4}}}}, "member 1: b is f16[3,4], but must be f32"));
  EXPECT_TRUE(refused({{{DType::kI64, {2, 3}}, a}, {b, b}}, "member 0: a is i64[2,3], but must be f32, f16"));
}

Value BroadcastProduct(Value a, Value b) {
  Recorder& recorder = Recorder::Current();
  return recorder.Wrap(ops::BroadcastMatMul(recorder.graph(), recorder.Id(a), recorder.Id(b)));
}

TEST(BroadcastMatMul, FollowsNumPy) {
  struct Shapes {
    Shape a;
    Shape b;
    Shape result;
  };
  for (const Shapes& shapes : std::vector<Shapes>{{{3}, {3}, {}},
                                                  {{4, 3}, {3}, {4}},
                                                  {{3}, {2, 3, 5}, {2, 5}},
                                                  {{4, 2, 3}, {3, 5}, {4, 2, 5}},
                                                  {{4, 3}, {1, 1, 3, 5}, {1, 1, 4, 5}},
                                                  {{4, 3}, {2, 3, 5}, {2, 4, 5}},
                                                  {{4, 2, 3}, {4, 3, 5}, {4, 2, 5}},
                                                  {{4, 1, 2, 3}, {6, 3, 5}, {4, 6, 2, 5}}}) {
    SCOPED_TRACE(ToString(shapes.a) + " and " + ToString(shapes.b));
    const auto by_sums = [&](Value a, Value b) {
      const Value rows = shapes.a.size() == 1 ? Reshape(a, {1, -1}) : a;
      return Reshape(SumOfProducts(rows, shapes.b.size() == 1 ? Reshape(b, {-1, 1}) : b), shapes.result);
    };
    const auto job = [&](const std::function<Value(Value, Value)>& multiply) {
      const auto model = [&shapes, multiply](const Scope& scope, const Inputs& in) -> Outputs {
        const Value y = multiply(in["x"] * Weight(scope / "a", {}), Weight(scope / "b", shapes.b));
        return {{"loss", Mean(Sin(y))}, {"y", y}};
      };
      return TrainingJob(model, shapes.a);
    };
    ExpectOnRanks(job(BroadcastProduct), job(by_sums), shapes.a, 1e-5);
  }
}

TEST(BroadcastMatMul, ReadsATransposeWhereItLies) {
  const auto model = [](const Scope& /*scope*/, const Inputs& in) -> Outputs {
    return {{"y", BroadcastProduct(in["x"], Transpose(in["x"], {0, 2, 1}))}};
  };
  EXPECT_EQ(Must(CpuJob(model).Input("x", {3, 4, 5}).Plan()).kernels, 1);
}

TEST(BroadcastMatMul, RefusesWhatDoesNotFit) {
  const auto refused = [](const Shape& a, const Shape& b, const std::string& why) {
    const auto model = [&](const Scope& scope, const Inputs& /*in*/) -> Outputs {
      return {{"y", BroadcastProduct(Weight(scope / "a", a), Weight(scope / "b", b))}};
    };
    return Refused(CpuJob(model).Plan().status(), {ToString(a) + " and " + ToString(b), why});
  };
  EXPECT_TRUE(refused({}, {3}, "at least 1 axis"));
  EXPECT_TRUE(refused({2, 4, 3}, {4}, "inner sizes 3 and 4"));
  EXPECT_TRUE(refused({2, 4, 3}, {5, 3, 4}, "do not broadcast"));
}

}  // namespace
}  // namespace sluice::test
