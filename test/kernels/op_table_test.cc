// What the table checks without a GPU: values on the CPU, and each op's gradient and shardings.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/graph/graph.h"
#include "core/graph/signatures.h"
#include "core/ops/attention.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "kernels/cpu/device.h"
#include "test/kernels/cpu_devices.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

class OpTest : public testing::TestWithParam<size_t> {
 protected:
  const OpCase& entry_ = OpTable()[GetParam()];
  std::mt19937 random_{GetParam()};
};

TEST_P(OpTest, MatchesTheReferenceOnTheCpu) {
  const Arrays expected = entry_.Expected();
  for (const auto& device : CpuDevices()) EXPECT_EQ(RunCase(*device, entry_, expected), absl::OkStatus());
}

using Values = std::map<ValueId, Array>;

Values Evaluate(const Graph& graph, Values values) {
  for (const GraphConstant& constant : graph.constants) {
    Array& array = values[constant.value] = Array(constant.tensor.dtype(), constant.tensor.shape());
    for (int64_t i = 0; i < constant.tensor.size(); ++i) array.values[i] = constant.tensor.At(i);
  }
  for (const Node& node : graph.nodes) {
    Arrays inputs;
    for (const ValueId input : node.inputs) inputs.push_back(values.at(input));
    const Arrays outputs = Reference(*node.op, node.attrs, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[node.outputs[i]] = outputs[i];
  }
  return values;
}

double Dot(const Array& a, const Array& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

using GradientTest = OpTest;

// The loss is the outputs' dot product with random weights, and each input moves in a random direction.
TEST_P(GradientTest, MatchesFiniteDifferences) {
  Graph graph;
  Values given;
  const auto give = [&](const Array& array) {
    return given.emplace(graph.NewValue({array.dtype, array.shape}), array).first->first;
  };
  ValueIds inputs;
  std::vector<bool> wanted;
  for (const Array& input : entry_.inputs) {
    inputs.push_back(give(input));
    const bool table = (entry_.op == &ops::kResample || entry_.op == &ops::kRotate) && !wanted.empty();
    wanted.push_back(input.dtype == DType::kF32 && !table);
  }
  // Batch norm's gradient covers the path through its moments, and none flows from its statistics.
  const bool batch_norm = entry_.op == &ops::kBatchNorm;
  if (batch_norm) inputs[1] = graph.Add(ops::kBatchMoments, {inputs[0]}, entry_.attrs);
  const ValueIds outputs = graph.Add(*entry_.op, inputs, entry_.attrs, entry_.Expected().size());
  const Graph forward = graph;
  ValueIds weights;
  for (const ValueId output : outputs) {
    const bool statistic = !weights.empty() && (batch_norm || entry_.op == &ops::kAttention);
    const bool flows = graph.type(output).dtype == DType::kF32 && !statistic;
    weights.push_back(flows ? give(RandomArray(random_, graph.shape(output))) : kNoValue);
  }
  const ValueIds grads = entry_.op->gradient(graph, {forward.nodes.back(), weights, wanted});
  ASSERT_EQ(graph.status(), absl::OkStatus());
  const Values values = Evaluate(graph, given);

  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!wanted[i]) continue;
    const Array direction = RandomArray(random_, entry_.inputs[i].shape);
    const auto loss = [&](double step) {
      Values moved = given;
      for (size_t j = 0; j < direction.values.size(); ++j)
        moved[inputs[i]].values[j] += step * direction.values[j];
      moved = Evaluate(forward, moved);
      double sum = 0;
      for (size_t k = 0; k < outputs.size(); ++k)
        sum += weights[k] == kNoValue ? 0 : Dot(moved[outputs[k]], moved[weights[k]]);
      return sum;
    };
    constexpr double kStep = 1e-6;
    const double slope = (loss(kStep) - loss(-kStep)) / (2 * kStep);
    if (grads[i] != kNoValue) {
      ASSERT_EQ(values.at(grads[i]).shape, direction.shape) << "input " << i;
    }
    EXPECT_NEAR(grads[i] == kNoValue ? 0 : Dot(values.at(grads[i]), direction), slope,
                1e-5 * (1 + std::abs(slope)))
        << "input " << i;
  }
}

using DecompositionTest = OpTest;

// The kernels are held to the same reference.
TEST_P(DecompositionTest, MatchesTheReference) {
  Graph graph;
  Values given;
  ValueIds inputs;
  for (const Array& input : entry_.inputs)
    given[inputs.emplace_back(graph.NewValue({input.dtype, input.shape}))] = input;
  const Arrays expected = entry_.Expected();
  graph.Add(*entry_.op, inputs, entry_.attrs, expected.size());
  const ValueIds results = entry_.op->decomposition(graph, std::exchange(graph.nodes, {})[0]);
  ASSERT_EQ(graph.status(), absl::OkStatus());
  const Values values = Evaluate(graph, given);
  Arrays actual;
  for (const ValueId result : results) actual.push_back(values.at(result));
  EXPECT_EQ(Compare(actual, expected, entry_.tolerance), absl::OkStatus());
}

// The ranks of one mesh axis, each with its part of a case.
class Ranks {
 public:
  Ranks(const OpCase& whole, const Arrays& expected, const Signature& signature, int count,
        std::mt19937& random)
      : mesh_({{"axis", count}}), cases_(count, whole) {
    std::vector<std::vector<Box>> inputs(count);
    for (size_t i = 0; i < whole.inputs.size(); ++i) {
      Array rest = whole.inputs[i];
      for (int rank = 0; rank < count; ++rank) {
        inputs[rank].push_back(BoxOf(rest, signature.inputs[i], rank));
        Array& part = cases_[rank].inputs[i] = Cut(rest, signature.inputs[i], rank);
        if (!signature.inputs[i].partial() || rank == count - 1) continue;
        // Halves, so that the terms add up exactly.
        part = RandomArray(random, rest.shape, DType::kI64, 0, 2);
        part.dtype = rest.dtype;
        for (size_t j = 0; j < rest.values.size(); ++j) {
          const double half =
              IsFloat(rest.dtype) ? RoundTo(rest.dtype, rest.values[j] / 2) : std::trunc(rest.values[j] / 2);
          part.values[j] = part.values[j] != 0 && std::isfinite(half) ? half : 0;
          rest.values[j] -= part.values[j];
        }
      }
    }
    for (int rank = 0; rank < count; ++rank) {
      std::vector<Box> outputs;
      outputs.reserve(expected.size());
      for (size_t k = 0; k < expected.size(); ++k)
        outputs.push_back(BoxOf(expected[k], signature.outputs[k], rank));
      Attrs& attrs = cases_[rank].attrs;
      attrs = attrs.WithShape(outputs[0].shape);
      if (whole.op->localize != nullptr) whole.op->localize(attrs, inputs[rank], outputs);
    }
  }

  const OpCase& operator[](int rank) const { return cases_[rank]; }
  Box BoxOf(const Array& whole, Placement placement, int rank) const {
    return mesh_.BoxOf(whole.shape, {placement}, rank);
  }
  Array Cut(const Array& whole, Placement placement, int rank) const {
    Box box = BoxOf(whole, placement, rank);
    if (!placement.split()) return whole;
    box.shape[placement.dim] /= placement.groups;
    Arrays pieces;
    for (int64_t group = 0; group < placement.groups; ++group) {
      pieces.push_back(Reference(ops::kSlice, ops::BoxAttrs{box.starts, box.shape}, {whole})[0]);
      box.starts[placement.dim] += whole.shape[placement.dim] / placement.groups;
    }
    return Reference(ops::kConcat, ops::Along{placement.dim}, pieces)[0];
  }

 private:
  Mesh mesh_;
  std::vector<OpCase> cases_;
};

void CheckSharding(const OpCase& entry, const Signature& signature, int count, Device& device,
                   std::mt19937& random) {
  const Arrays expected = entry.Expected();
  const Ranks ranks(entry, expected, signature, count, random);
  Arrays sums;
  for (const Array& output : expected) sums.emplace_back(output.dtype, output.shape);
  for (int rank = 0; rank < count; ++rank) {
    const Arrays own = ranks[rank].Expected();
    // A rank's share, which may be empty, is a further case for the kernel.
    if (!entry.cuda_only) {
      ASSERT_EQ(RunCase(device, ranks[rank], own), absl::OkStatus());
    }
    for (size_t k = 0; k < own.size(); ++k) {
      Array result = own[k];
      if (signature.outputs[k].partial()) {
        ASSERT_EQ(result.shape, sums[k].shape);
        std::ranges::transform(sums[k].values, result.values, sums[k].values.begin(), std::plus());
        if (rank < count - 1) continue;
        result = sums[k];
      }
      EXPECT_EQ(Compare({result}, {ranks.Cut(expected[k], signature.outputs[k], rank)}, 1e-7),
                absl::OkStatus())
          << "output " << k << " on rank " << rank;
    }
  }
}

using ShardingTest = OpTest;

TEST_P(ShardingTest, MatchesNone) {
  const std::unique_ptr<Device> device = *CreateCpuDevice(1, 1);
  const KernelSpec spec = *SpecOf(entry_, device->target());
  for (const int count : {2, 3, 5}) {
    std::vector<Signature> signatures = entry_.op->signatures(spec, {count});
    // On two ranks, also in two groups and in units of two.
    for (const Signature& signature : count == 2 ? signatures : std::vector<Signature>()) {
      const auto split = std::ranges::find_if(signature.inputs, &Placement::split);
      if (split == signature.inputs.end()) continue;
      for (const auto& [groups, unit] : {std::pair{2, 1}, std::pair{1, 2}}) {
        const Placement wanted{split->kind, split->dim, split->groups * groups, split->unit * unit};
        if (const auto refined =
                Refined(*entry_.op, spec, signature, split - signature.inputs.begin(), wanted, count)) {
          signatures.push_back(*refined);
        }
      }
    }
    for (const Signature& signature : signatures) {
      SCOPED_TRACE(testing::Message() << ToString(signature.inputs) << " -> " << ToString(signature.outputs)
                                      << " on " << count << " ranks");
      CheckSharding(entry_, signature, count, *device, random_);
    }
  }
}

auto CasesWhere(bool (*wanted)(const OpCase&)) {
  std::vector<size_t> indices;
  for (size_t i = 0; i < OpTable().size(); ++i) {
    if (wanted(OpTable()[i])) indices.push_back(i);
  }
  return testing::ValuesIn(indices);
}

bool Always(const OpCase& /*entry*/) { return true; }
bool HasCpuKernel(const OpCase& entry) { return !entry.cuda_only; }
bool HasGradient(const OpCase& entry) {
  const auto is_float = [](const Array& array) { return array.dtype == DType::kF32; };
  return entry.op->gradient != nullptr && entry.smooth && !entry.large &&
         std::ranges::any_of(entry.inputs, is_float) && std::ranges::any_of(entry.Expected(), is_float);
}
bool HasShardings(const OpCase& entry) { return entry.op->signatures != nullptr && !entry.large; }
bool HasDecomposition(const OpCase& entry) { return entry.op->decomposition != nullptr; }

std::string NameOfCase(const testing::TestParamInfo<size_t>& info) { return OpTable()[info.param].name; }

INSTANTIATE_TEST_SUITE_P(Table, OpTest, CasesWhere(HasCpuKernel), NameOfCase);
INSTANTIATE_TEST_SUITE_P(Table, GradientTest, CasesWhere(HasGradient), NameOfCase);
INSTANTIATE_TEST_SUITE_P(Table, DecompositionTest, CasesWhere(HasDecomposition), NameOfCase);
INSTANTIATE_TEST_SUITE_P(Table, ShardingTest, CasesWhere(HasShardings), NameOfCase);

// What builders do beyond adding one node, run through the references.
class BuilderTest : public testing::Test {
 protected:
  using List = std::vector<double>;

  ValueId Give(DType dtype, const Shape& shape, const List& values) {
    const ValueId id = graph_.NewValue({dtype, shape});
    (given_[id] = Array(dtype, shape)).values = values;
    return id;
  }
  void Expect(ValueId value, DType dtype, const List& values) {
    ASSERT_EQ(graph_.status(), absl::OkStatus());
    EXPECT_EQ(graph_.type(value).dtype, dtype);
    EXPECT_EQ(Evaluate(graph_, given_).at(value).values, values);
  }
  // Of the last node's first input.
  ValueId GradientGiven(ValueId dy) {
    const Node node = graph_.nodes.back();
    std::vector<bool> wanted(node.inputs.size());
    wanted[0] = true;
    return node.op->gradient(graph_, {node, {dy}, wanted})[0];
  }

  Graph graph_;
  Values given_;
};

TEST_F(BuilderTest, LeavesEachElementOutOfAnExclusiveSum) {
  const ValueId x = Give(DType::kI32, {1, 3}, {1, 2, 3});
  Expect(ops::CumSum(graph_, x, 1, true, false), DType::kI32, {0, 1, 3});
  Expect(ops::CumSum(graph_, x, 1, true, true), DType::kI32, {5, 3, 0});
  Expect(ops::CumSum(graph_, x, 0, true, true), DType::kI32, {0, 0, 0});
  Expect(ops::CumSum(graph_, Give(DType::kF32, {2}, {1, INFINITY}), 0, true), DType::kF32, {0, 1});
}

TEST_F(BuilderTest, MultipliesOutSquaresAndCubes) {
  const ValueId x = Give(DType::kF32, {2}, {-2, 3});
  const auto power = [&](double exponent) {
    return ops::Map(graph_, {x}, [&](const ops::Scalars& in) {
      return Apply(ScalarOp::kPow, in[0], in[0].Like(exponent));
    });
  };
  Expect(power(2), DType::kF32, {4, 9});
  Expect(power(3), DType::kF32, {-8, 27});
  EXPECT_EQ(graph_.nodes.back().attrs.As<Expr>().code.back().op, ScalarOp::kMul);
}

TEST_F(BuilderTest, IndexesNarrowTypes) {
  const ValueId flags = Give(DType::kBool, {3}, {1, 0, 0});
  Expect(ops::Gather(graph_, flags, Give(DType::kU8, {2}, {2, 0}), 0), DType::kBool, {0, 1});
  Expect(ops::Scatter(graph_, flags, Give(DType::kI32, {2}, {-1, 0}), Give(DType::kBool, {2}, {1, 0}), 0,
                      ops::Combine::kAssign),
         DType::kBool, {0, 0, 1});
}

TEST_F(BuilderTest, GivesAGradientTheTypeOfItsInput) {
  const ValueId x = Give(DType::kBF16, {2}, {1, 2});
  ops::Map(graph_, {x}, [](const ops::Scalars& in) { return Cast(in[0], DType::kF32); });
  Expect(GradientGiven(Give(DType::kF32, {2}, {3, 257})), DType::kBF16, {3, 256});
  // Summed in bf16, these would stay at 256.
  const ValueId dy = Give(DType::kBF16, {3}, {256, 1, 1});
  ops::Gather(graph_, x, Give(DType::kI64, {3}, {1, 1, -1}), 0);
  Expect(GradientGiven(dy), DType::kBF16, {0, 258});
  ops::BroadcastTo(graph_, Give(DType::kBF16, {1}, {5}), {3});
  Expect(GradientGiven(dy), DType::kBF16, {258});
}

TEST_F(BuilderTest, SaysWhatIsWrongAndThenDoesNothing) {
  const ValueId x = graph_.NewValue({DType::kF32, {2, 3}});
  const ValueId row = graph_.NewValue({DType::kF16, {3}});
  const ValueId index = graph_.NewValue({DType::kI64, {}});
  const std::pair<const char*, std::function<ValueId(Graph&)>> misuses[] = {
      {"gather input [2,3] has no axis 2", [&](Graph& graph) { return ops::Gather(graph, x, index, 2); }},
      {"gather indices are f16[3], but must be integers",
       [&](Graph& graph) { return ops::Gather(graph, x, row, 0); }},
      {"scatter updates are f16[3], but indices [] along axis 0 of f32[2,3] need f32[3]",
       [&](Graph& graph) { return ops::Scatter(graph, x, index, row, 0, ops::Combine::kAdd); }},
      {"cumsum input [2,3] has no axis -1", [&](Graph& graph) { return ops::CumSum(graph, x, -1, true); }},
      {"concat needs at least one input", [&](Graph& graph) { return ops::Concat(graph, {}, 0); }},
      {"concat inputs f32[2,3] and f16[3] must have one type, and may differ in size only along axis 1",
       [&](Graph& graph) { return ops::Concat(graph, {x, row}, 1); }}};
  for (const auto& [message, misuse] : misuses) {
    Graph graph = graph_;
    EXPECT_EQ(misuse(graph), kNoValue);
    for (const auto& later : misuses) EXPECT_EQ(later.second(graph), kNoValue);
    EXPECT_EQ(graph.status().message(), message);
  }
}

TEST(LayoutRuleTest, LeavesAChannelsLastImageWhereItLies) {
  const std::unique_ptr<Device> device = *CreateCpuDevice(1, 1);
  for (const char* name :
       {"reshape_image_2x6x20", "reshape_image_2x2x3x1x10x2", "slice_pixels", "pad_pixels", "concat_channels",
        "gather_windows", "scatter_into_zeros_windows", "cumsum_image"}) {
    const auto entry = std::ranges::find(OpTable(), name, &OpCase::name);
    ASSERT_NE(entry, OpTable().end()) << name;
    const KernelSpec spec = *SpecOf(*entry, device->target());
    EXPECT_EQ(spec.inputs[entry->layouts.size() - 1].layout, entry->layouts.back()) << name;
  }
}

TEST(OpTableTest, CoversEveryOp) {
  for (const OpDef* op : AllOps()) {
    // Its result is a back end's own form, so cpu_test.cc checks it through the kernels that read it.
    if (op == &ops::kPack) continue;
    // These need several ranks, which test/job/parallel has.
    if (op->kind == OpKind::kReshard || op->kind == OpKind::kCollective) continue;
    const auto any = [&](bool (*wanted)(const OpCase&)) {
      return std::ranges::any_of(OpTable(),
                                 [&](const OpCase& entry) { return entry.op == op && wanted(entry); });
    };
    EXPECT_TRUE(any(Always)) << op->name;
    EXPECT_EQ(any(HasGradient), op->gradient != nullptr) << op->name;
    EXPECT_EQ(any(HasShardings), op->signatures != nullptr) << op->name;
  }
}

TEST(OpTableTest, CoversEveryScalarOp) {
  std::set<ScalarOp> used;
  for (const OpCase& entry : OpTable()) {
    if (entry.op != &ops::kElementwise) continue;
    for (const Instr& instr : entry.attrs.As<Expr>().code) used.insert(instr.op);
  }
#define SLUICE_LIST(enumerator, ...) ScalarOp::enumerator,
  for (const ScalarOp op : {SLUICE_ARITHMETIC_OPS(SLUICE_LIST) SLUICE_COMPARISON_OPS(SLUICE_LIST)
                                SLUICE_FLOAT_OPS(SLUICE_LIST) ScalarOp::kInput,
                            ScalarOp::kConstant, ScalarOp::kCast, ScalarOp::kSelect}) {
    EXPECT_TRUE(used.contains(op)) << NameOf(op);
  }
}

}  // namespace
}  // namespace sluice::test
