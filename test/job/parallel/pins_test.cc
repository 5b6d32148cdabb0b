// Placement by hand, and with it every change from one sharding to another.
#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

// An axis of -1 is none.
Value Spread(Value x, int64_t data_axis, int64_t tensor_axis) {
  x = Replicate(x, MeshAxis::kData);
  x = tensor_axis < 0 ? Replicate(x) : Split(x, tensor_axis);
  return data_axis < 0 ? x : Split(x, data_axis, MeshAxis::kData);
}

JobBuilder Evaluation(const std::function<Value(const Scope&, Value)>& model, const Shape& input) {
  return CpuJob([model](const Scope& scope, const Inputs& in) -> Outputs {
           return {{"y", model(scope, in["x"])}};
         })
      .Input("x", input);
}

TEST(Pins, EveryChangeOfShardingKeepsTheValues) {
  const Tensors inputs{{"x", Noise("x", {4, 5, 2})}};
  JobBuilder job = CpuJob([](const Scope& scope, const Inputs& in) {
    Outputs outputs;
    for (int64_t from = -1; from < 3; ++from) {
      for (int64_t to = -1; to < 3; ++to) {
        const Scope own = scope / (4 * from + to + 5);
        const auto move = [&](Value x, int64_t axis, MeshAxis over) {
          return axis < 0 ? Replicate(x, over) : Split(x, axis, over);
        };
        const Value x = in["x"] * own.Parameter("scale", {}, Initializer::Uniform(1, 2));
        const std::string name = std::to_string(from) + " to " + std::to_string(to);
        outputs["data " + name] = move(Tanh(move(x, from, MeshAxis::kData)), to, MeshAxis::kData);
        outputs["tensor " + name] = move(Tanh(Spread(x, (from + 2) % 3, from)), to, MeshAxis::kTensor);
        if (from >= 0 && to < 2)
          outputs["sum " + name] = move(Sum(Spread(x, -1, from), {from}), to, MeshAxis::kTensor);
      }
    }
    return outputs;
  });
  job.Input("x", {4, 5, 2});
  const Results expected = Must(Must(job.Compile()).Evaluate(inputs));
  OnRanks(6, [&](const Cluster& cluster) {
    Program program = Must(JobBuilder(job).Parallelize({.tensor = 3}).Compile(cluster));
    const Results results = Must(program.Evaluate(inputs));
    for (int from = -1; from < 3; ++from) {
      for (int to = -1; to < 3; ++to) {
        for (const std::string kind : {"data ", "tensor ", "sum "}) {
          const std::string name = kind + std::to_string(from) + " to " + std::to_string(to);
          if (kind == "sum " && (from < 0 || to == 2)) continue;
          EXPECT_TRUE(Near({{name, Must(results.Get(name))}}, {{name, Must(expected.Get(name))}}, 1e-6));
        }
      }
    }
  });
}

TEST(Pins, AParameterIsStoredAsPinned) {
  const auto bytes = [](const std::function<Value(Value)>& pin, const Parallel& parallel) {
    const auto model = [&](const Scope& scope, Value x) {
      return MatMul(x, pin(scope.Parameter("w", {64, 64}, Initializer::Constant(1))));
    };
    return Must(Evaluation(model, {2, 64}).Parallelize(parallel).Plan(2)).variable_bytes;
  };
  constexpr int64_t kWhole = int64_t{64} * 64 * 4;
  EXPECT_EQ(bytes([](Value w) { return Split(w, 1, MeshAxis::kData); }, {}), kWhole / 2);
  EXPECT_EQ(bytes([](Value w) { return Replicate(w, MeshAxis::kData); }, {.shard = Shard::kParameters}),
            kWhole);
  EXPECT_EQ(bytes([](Value w) { return Split(w, 0); }, {.tensor = 2}), kWhole / 2);
  EXPECT_EQ(bytes([](Value w) { return Replicate(w); }, {.tensor = 2}), kWhole);
  EXPECT_EQ(bytes([](Value w) { return Split(Split(w, 1), 0, MeshAxis::kData); }, {}), kWhole / 2);
  EXPECT_EQ(bytes([](Value w) { return Split(w, 0); }, {}), kWhole) << "the job has no tensor axis";
}

JobBuilder FourLayers(const std::map<int, int>& stages) {
  const auto model = [stages](const Scope& scope, Value x) {
    for (int layer = 0; layer < 4; ++layer) {
      x = Tanh(nn::Linear(scope / layer, x, 64, {.bias = false}));
      if (stages.contains(layer)) x = OnStage(x, stages.at(layer));
    }
    return x;
  };
  return Evaluation(model, {2, 64}).Parallelize({.pipeline = 2});
}

TEST(Pins, AStagePinMovesTheCut) {
  constexpr int64_t kLayer = int64_t{64} * 64 * 4;
  EXPECT_EQ(Must(FourLayers({}).Plan(2)).variable_bytes, 2 * kLayer);
  EXPECT_EQ(Must(FourLayers({{2, 0}}).Plan(2)).variable_bytes, 3 * kLayer);
  const Tensors inputs{{"x", Noise("x", {2, 64})}};
  const Tensor expected =
      Must(Must(Must(FourLayers({{0, 1}}).Parallelize({}).Compile()).Evaluate(inputs)).Get("y"));
  OnRanks(2, [&](const Cluster& cluster) {
    const Results results = Must(Must(FourLayers({{0, 1}}).Compile(cluster)).Evaluate(inputs));
    EXPECT_TRUE(Near({{"y", Must(results.Get("y"))}}, {{"y", expected}}, 1e-6));
  });
}

TEST(Pins, ThoseThatCannotHoldAreRefused) {
  EXPECT_TRUE(
      Refused(FourLayers({{1, 2}}).Plan(2).status(), {"pins_test.cc", "stage 2", "2 pipeline stages"}));
  EXPECT_TRUE(Refused(FourLayers({{1, 1}, {2, 0}}).Plan(2).status(), {"pins_test.cc", "other pins"}));
  EXPECT_TRUE(Refused(FourLayers({{1, -1}}).Plan(2).status(), {"stage is -1", "from 0"}));
  const auto no_axis = [](const Scope&, Value x) { return Split(x, 2); };
  EXPECT_TRUE(Refused(Evaluation(no_axis, {2, 4}).Plan().status(), {"[2,4]", "no axis 2"}));
}

}  // namespace
}  // namespace sluice::test
