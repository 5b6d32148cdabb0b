#include "test/kernels/op_table.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using enum DType;
using ops::Formula;
using ops::Scalars;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr int64_t kLargeElements = 12000;

class Table : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddScalarOps();
    AddCasts();
    AddShortFloats();
    AddSquaredRelus();
    AddFusedExpressions();
    AddBroadcasts();
    AddReductions();
    AddMovement();
    AddGenerators();
    AddConvs();
    AddPools();
    AddBatchNorms();
    for (const Family& family : Families()) std::ranges::move(family.cases(), std::back_inserter(cases_));
    for (OpCase& entry : cases_) {
      for (const Array& input : entry.inputs) {
        entry.large |= std::ssize(input.values) > kLargeElements;
        for (const double value : input.values) entry.smooth &= std::isfinite(value);
      }
    }
    return std::move(cases_);
  }

 private:
  OpCase& Map(std::string_view name, const Shape& shape, Arrays inputs, const Formula& formula) {
    ExprBuilder builder;
    Scalars scalars;
    for (const Array& input : inputs)
      scalars.push_back(builder.Input(static_cast<int>(scalars.size()), input.dtype));
    return Add(ops::kElementwise, name,
               ops::ElementwiseAttrs{builder.Finish(formula(builder, scalars)), shape}, std::move(inputs));
  }

  // `on_integers` for the ops that have an integer formula.
  void AddScalarOp(ScalarOp op, bool on_integers, bool positive = false) {
    const Formula apply = [op](ExprBuilder& builder, const Scalars& x) {
      return Scalars{builder.Apply(op, {x.begin(), x.begin() + ArityOf(op)})};
    };
    const Shape shape{3, 13};
    Map(NameOf(op), shape, {positive ? Positive(shape) : Any(shape), Any(shape)}, apply);
    const std::vector<double> edges{kNan, kInfinity, -kInfinity, 0, -0.0, 1, -1, 2.5, -2.5};
    Map(absl::StrCat(NameOf(op), "_edges"), {9, 9}, {Values(kF32, {9, 1}, edges), Values(kF32, {9}, edges)},
        apply);
    if (on_integers) Map(absl::StrCat(NameOf(op), "_i64"), {90}, {Any({90}, kI64), Any({90}, kI64)}, apply);
  }

  void AddScalarOps() {
    using enum ScalarOp;
    for (const ScalarOp op :
         {kAdd, kSub, kMul, kDiv, kMax, kMin, kRem, kNeg, kAbs, kLess, kLessEqual, kEqual})
      AddScalarOp(op, true);
    for (const ScalarOp op :
         {kExp, kExpm1, kSin, kCos, kAtan, kTanh, kErf, kLogistic, kNormalCdf, kFloor, kRelu, kReluGrad})
      AddScalarOp(op, false);
    for (const ScalarOp op : {kLog, kLog1p, kSqrt, kPow}) AddScalarOp(op, false, true);
    Map("clamp", {7}, {Values(kF32, {7}, {kNan, -kInfinity, -1, 0, 0.5, 1, 7})},
        [](ExprBuilder&, const Scalars& x) {
          const Scalar raised = Select(x[0] <= 0, x[0].Like(0), x[0]);
          return Scalars{Select(1 <= raised, x[0].Like(1), raised),
                         Select(x[0] <= kNan, x[0].Like(kNan), x[0])};
        });
    for (const DType dtype : {kF32, kI64, kBool}) {
      Map(absl::StrCat("select_", NameOf(dtype)), {5, 7},
          {Any({5, 1}, kBool), Any({5, 7}, dtype), Any({7}, dtype)},
          [](ExprBuilder&, const Scalars& x) { return Scalars{Select(x[0], x[1], x[2])}; });
    }
  }

  void AddCasts() {
    const auto casts = [](const std::vector<DType>& dtypes) {
      return [dtypes](ExprBuilder&, const Scalars& x) {
        Scalars results;
        for (const DType dtype : dtypes) results.push_back(Cast(x[0], dtype));
        return results;
      };
    };
    for (const DType from : {kF32, kI64, kI32, kU8, kBool}) {
      const Array x = from == kF32 ? RandomArray(random_, {37}, kF32, -300, 300) : Any({37}, from);
      Map(absl::StrCat("cast_", NameOf(from)), {37}, {x}, casts({kF32, kI64, kI32, kU8, kBool}));
    }
    Map("cast_saturates", {7}, {Values(kF32, {7}, {kNan, kInfinity, -kInfinity, 0x1p70, -0x1p70, -0.5, 0})},
        casts({kI64, kBool}));
    Map("constants", {2, 5}, {}, [](ExprBuilder& builder, const Scalars&) {
      return Scalars{builder.Constant(kNan, kF32), builder.Constant(-kInfinity, kF32),
                     builder.Constant(-0x1p40, kI64), builder.Constant(200, kU8), builder.Constant(1, kBool)};
    });
  }

  void AddShortFloats() {
    // Ties, and the ends of each type's normal and subnormal ranges.
    const Array edges =
        Values(kF32, {16},
               {kNan, -kInfinity, -0.0, 0x1.002p0, 0x1.006p0, 0x1.01p0, -0x1.03p0, 65519, 65520, 0x1p-25,
                0x1.8p-24, 0x1.ffcp-15, 0x1p-130, 0x1.fep127, 0x1.ffp127, 0.1F});
    Map("rounds_at_casts", {16}, {edges}, [](ExprBuilder&, const Scalars& x) {
      const Scalar half = Cast(x[0], kF16);
      return Scalars{half, Cast(x[0], kBF16), Cast(Cast(half, kBF16), kF32), Cast(half, kF32)};
    }).tolerance = 0;
    for (const DType dtype : {kF16, kBF16}) {
      // Rounding any step but the last would give other values.
      Map(absl::StrCat("computes_in_f32_", NameOf(dtype)), {9, 70},
          {Any({9, 70}, dtype), Any({70}, dtype), Any({9, 1}, dtype), Any({9, 70}, kI32)},
          [dtype](ExprBuilder&, const Scalars& x) {
            const Scalar sum = (x[0] + 3) * x[1] - x[2] * 0.1;
            return Scalars{Select(x[0] < x[1], sum, Cast(x[3], dtype)), x[0], Cast(x[0] * 64, kI32)};
          })
          .layouts = {Layout({1, 0})};
      for (const int64_t row : {20, 24}) {
        Map(absl::StrCat("packed_rows_", row, "_", NameOf(dtype)), {3, 7, row},
            {Any({3, 7, row}, dtype), Any({3, 1, row}), Any({7, 1}, dtype)},
            [dtype](ExprBuilder&, const Scalars& x) {
              return Scalars{Cast(Cast(x[0], kF32) + x[1], dtype), x[0] < x[2]};
            });
      }
    }
  }

  void AddSquaredRelus() {
    for (const DType dtype : {kF32, kF16, kBF16}) {
      const auto add = [&](std::string_view name, const Array& x) {
        Map(absl::StrCat(name, NameOf(dtype)), x.shape, {x},
            [](ExprBuilder&, const Scalars& in) { return Scalars{ops::SquaredRelu(in[0])}; });
      };
      add("squared_relu_", Any({2, 523}, dtype));
      add("squared_relu_packed_", Any({3, 40}, dtype));
      add("squared_relu_edges_", Values(dtype, {7}, {kNan, kInfinity, -kInfinity, -0.0, -2, 3, 512}));
    }
  }

  void AddFusedExpressions() {
    const Formula sgd = [](ExprBuilder&, const Scalars& x) {
      const Scalar momentum = x[1] * 0.875 + (x[2] + x[0] * 0.125);
      return Scalars{x[0] - x[3] * momentum, momentum};
    };
    for (const int64_t size : {1, 1031, 40003}) {
      Map(absl::StrCat("sgd_", size), {size}, {Any({size}), Any({size}), Any({size}), Any({})}, sgd);
    }
    Map("adam", {23, 61},
        {Any({23, 61}), Any({23, 61}), Positive({23, 61}), Any({23, 61}), Values(kI64, {}, {3})},
        [](ExprBuilder&, const Scalars& x) {
          const Scalar m = x[1] * 0.875 + x[3] * 0.125;
          const Scalar v = x[2] * 0.75 + x[3] * x[3] * 0.25;
          const Scalar correction = 1 - Apply(ScalarOp::kPow, m.Like(0.75), Cast(x[4], kF32));
          return Scalars{x[0] - m / Apply(ScalarOp::kSqrt, v / correction), m, v};
        });
    Map("swaps_and_repeats", {700}, {Any({700}), Any({700})}, [](ExprBuilder&, const Scalars& x) {
      const Scalar sum = x[0] + x[1];
      return Scalars{x[1], x[0], sum, sum, sum * sum};
    });
    Map("one_hot", {6, 10}, {Any({6, 1}, kI64), Any({1, 10}, kI64), Any({6, 10})},
        [](ExprBuilder&, const Scalars& x) { return Scalars{Select(x[0] == x[1], x[2], x[2].Like(0))}; });
  }

  void AddBroadcasts() {
    const Layout last = Layout::ChannelsLast(4);
    for (const Shape& shape : {Shape{2, 5, 3, 4}, Shape{3, 48, 13, 11}, Shape{2, 2100, 2, 2}}) {
      const Shape channels{shape[1], 1, 1};
      Map(absl::StrCat("eval_batch_norm_", shape[1]), shape,
          {Any(shape), Any(channels), Positive(channels), Any(shape)},
          [](ExprBuilder&, const Scalars& x) {
            return Scalars{Apply(ScalarOp::kRelu, (x[0] - x[1]) / Apply(ScalarOp::kSqrt, x[2]) + x[3])};
          })
          .layouts = {last, {}, {}, last};
    }
    const Formula copy = [](ExprBuilder&, const Scalars& x) { return x; };
    for (const DType dtype : {kF32, kU8, kI64}) {
      Map(absl::StrCat("to_channels_last_", NameOf(dtype)), {2, 3, 19, 7}, {Any({2, 3, 19, 7}, dtype)}, copy)
          .output_layout = last;
    }
    Map("to_weight_layout", {70, 33, 3, 3}, {Any({70, 33, 3, 3})}, copy).output_layout = Layout({2, 3, 1, 0});
    Map("transposes_in_squares", {2, 37, 45}, {Any({2, 37, 45})}, copy).layouts = {Layout({0, 2, 1})};
    Map("over_pixels", {3, 40, 5, 5}, {Any({3, 40, 1, 1})}, copy).output_layout = last;
    const Formula product = [](ExprBuilder&, const Scalars& x) { return Scalars{x[0] * x[1]}; };
    Map("mixed_layouts", {2, 3, 4, 5}, {Any({2, 3, 4, 5}), Any({2, 3, 4, 5})}, product).layouts = {{}, last};
    Map("reads_in_squares", {2, 19, 7, 5}, {Any({2, 19, 7, 5}), Any({2, 19, 7, 5})}, product).layouts = {
        {}, last};
    Map("alternate_axes", {2, 3, 4, 5, 3}, {Any({2, 1, 4, 1, 3}), Any({3, 1, 5, 1})}, product);
    Map("scalars", {}, {Any({}), Any({})}, product);
    Map("empty", {0, 4}, {Any({0, 4}), Any({4})}, product);
  }

  void AddReductions() {
    for (const OpDef* op : {&ops::kReduceSum, &ops::kReduceMax}) {
      const auto add = [&](std::string_view name, const Array& x, const Shape& axes) -> OpCase& {
        return Add(*op, name, ops::ReduceAttrs{axes}, {x});
      };
      add("rows", Any({5, 37}), {1});
      add("columns", Any({37, 5}), {0});
      add("all", Positive({3, 5, 7}), {0, 1, 2});
      add("alternate", Any({3, 4, 5, 6}), {0, 2});
      add("around_a_kept_axis", Any({3, 4, 53}), {0, 2});
      add("unit_axis", Any({3, 1, 4}), {1});
      add("pixels", Any({2, 19, 7, 7}), {2, 3}).layouts = {Layout::ChannelsLast(4)};
      add("i64", Any({6, 21}, kI64), {1});
      add("nothing", Any({0, 3}), {0}).smooth = false;
      add("nothing_i64", Any({2, 0}, kI64), {1});
      add("nan", Values(kF32, {3, 3}, {1, kNan, 2, kNan, 5, 3, -kInfinity, -4, -6}), {1});
      Array with_nans = Any({40, 40});
      for (int64_t row = 0; row < 40; row += 3) with_nans[{row, row}] = kNan;
      add("nan_in_any_lane", with_nans, {1});
      add("long", Positive({50021}), {0});
      add("tall", Positive({1500, 21}), {0});
      add("wide", Any({7, 3001}), {0});
      add("many_rows", Any({3001, 9}), {1});
      add("packed_rows", Positive({3, 2, 2500}), {0, 2});
      add("packed_columns", Positive({2, 300, 44}), {1});
    }
  }

  void AddMovement() {
    Add(ops::kReshape, "merge", ops::ReshapeAttrs{{6, 20}}, {Any({6, 4, 5})});
    Add(ops::kReshape, "split", ops::ReshapeAttrs{{2, 3, 1, 4}}, {Any({6, 4})});
    for (const Shape& shape : {Shape{2, 6, 20}, Shape{2, 2, 3, 1, 10, 2}, Shape{12, 4, 5}, Shape{2, 24, 5}}) {
      Add(ops::kReshape, absl::StrCat("image_", absl::StrJoin(shape, "x")), ops::ReshapeAttrs{shape},
          {Any({2, 6, 4, 5})})
          .layouts = {Layout::ChannelsLast(4)};
    }
    Add(ops::kTranspose, "rotate", ops::TransposeAttrs{{2, 0, 1}}, {Any({2, 3, 4})});
    Add(ops::kTranspose, "image", ops::TransposeAttrs{{0, 3, 1, 2}}, {Any({2, 3, 4, 5})}).layouts = {
        Layout::ChannelsLast(4)};
    const auto add = [&](std::string_view name, DType dtype, const Shape& whole, const Shape& starts,
                         const Shape& box, const Layout& layout = {}) {
      Add(ops::kSlice, name, ops::BoxAttrs{starts, box}, {Any(whole, dtype)}).layouts = {layout};
      Add(ops::kPad, name, ops::BoxAttrs{starts, whole}, {Any(box, dtype)}).layouts = {layout};
    };
    for (const DType dtype : {kF32, kI64, kI32, kF16, kU8})
      add(NameOf(dtype), dtype, {4, 5, 6}, {0, 1, 2}, {4, 3, 3});
    add("pixels", kF32, {2, 4, 5, 6}, {0, 0, 1, 2}, {2, 4, 3, 3}, Layout::ChannelsLast(4));
    add("channels", kI64, {2, 7, 3, 2}, {1, 2, 0, 0}, {1, 3, 3, 2}, Layout::ChannelsLast(4));
    add("rows", kF32, {7, 9}, {2, 0}, {4, 9});
    add("aligned_f32", kF32, {5, 16}, {1, 4}, {3, 8});
    add("aligned_u8", kU8, {5, 16}, {1, 4}, {3, 8});
    add("aligned_bf16", kBF16, {2, 5, 32}, {1, 1, 8}, {1, 3, 16});
    add("column", kF32, {7, 9}, {0, 8}, {7, 1});
    add("element", kF32, {7, 9}, {3, 4}, {1, 1});
    add("empty", kF32, {3, 4}, {3, 0}, {0, 4});
    add("large", kF32, {150, 170}, {3, 5}, {141, 160});
  }

  void AddGenerators() {
    for (const int64_t axis : {0, 1, 2}) {
      Add(ops::kIota, absl::StrCat(axis), ops::IotaAttrs{{3, 4, 5}, axis, axis - 1}, {});
    }
    for (const bool normal : {false, true}) {
      const auto add = [&](std::string_view name, const Shape& whole, const Shape& starts,
                           const Shape& shape) -> OpCase& {
        const ops::RandomAttrs attrs{shape, whole, starts, static_cast<uint64_t>(-0x123456789ABCD), normal};
        OpCase& entry = Add(ops::kRandom, absl::StrCat(name, normal ? "_normal" : "_uniform"), attrs, {});
        entry.tolerance = 0;  // Ranks make their own weights, on whatever device they have.
        return entry;
      };
      add("whole", {7, 45}, {0, 0}, {7, 45});
      add("box", {7, 45}, {2, 3}, {4, 39});
      add("at_a_step", {7, 45}, {2, 3}, {4, 39}).inputs = {Values(kI64, {}, {12})};
      add("aligned_box", {7, 44}, {2, 8}, {4, 32});
      add("column", {7, 45}, {0, 5}, {7, 1});
      add("far", {int64_t{1} << 40}, {(int64_t{1} << 36) - 51}, {103});
      add("large", {30011}, {0}, {30011}).large = true;
    }
  }

  void AddConvs() {
    const std::pair<const char*, ConvSizes> table[] = {
        {"pointwise", {{2, 16, 5, 5}, {24, 16, 1, 1}}},
        {"pointwise_strided", {{2, 9, 7, 6}, {19, 9, 1, 1}, {2, 2}}},
        {"3x3", {{2, 8, 6, 7}, {16, 8, 3, 3}, {1, 1}, {1, 1}}},
        {"3x3_strided", {{3, 10, 7, 8}, {7, 10, 3, 3}, {2, 2}, {1, 1}}},
        {"stem", {{2, 3, 15, 13}, {8, 3, 7, 7}, {2, 2}, {3, 3}}},
        {"one_channel", {{3, 1, 8, 8}, {16, 1, 3, 3}, {2, 2}, {1, 1}}},
        {"lopsided", {{1, 9, 11, 12}, {5, 9, 2, 3}, {3, 2}, {0, 3}, {2, 3}}},
        {"grouped", {{2, 6, 5, 6}, {9, 2, 3, 3}, {1, 2}, {1, 1}, {1, 1}, 3}},
        {"depthwise", {{2, 16, 6, 6}, {16, 1, 3, 3}, {1, 1}, {2, 2}, {2, 2}, 16}},
        {"one_pixel", {{2, 8, 1, 1}, {8, 8, 3, 3}, {1, 1}, {1, 1}}},
        {"no_images", {{0, 4, 5, 5}, {6, 4, 3, 3}}},
        {"deep", {{1, 600, 4, 5}, {290, 600, 1, 1}}},
        {"deep_3x3_strided", {{1, 136, 7, 7}, {150, 136, 3, 3}, {2, 2}, {1, 1}}},
        {"many_pixels", {{3, 16, 21, 19}, {16, 16, 3, 3}, {1, 1}, {1, 1}}},
        {"ragged_3x3", {{2, 70, 9, 7}, {66, 70, 3, 3}, {1, 1}, {1, 1}}},
        {"wide_3x3", {{2, 144, 11, 8}, {80, 144, 3, 3}, {1, 1}, {1, 1}}},
        {"many_tiles", {{7, 32, 22, 17}, {16, 32, 3, 3}, {1, 1}, {0, 2}}},
    };
    for (const auto& [name, sizes] : table) {
      for (OpCase& entry : ConvCases(random_, name, sizes)) cases_.push_back(std::move(entry));
    }
  }

  void AddPools() {
    const auto add = [&](std::string_view name, const Array& x, const Shape& window, const Shape& strides,
                         const Shape& pads) {
      const Attrs attrs = ops::PoolAttrs{window, strides, pads};
      const Arrays outputs = Add(ops::kMaxPool, name, attrs, {x}).Expected();
      Add(ops::kMaxPool, absl::StrCat(name, "_values_only"),
          ops::PoolAttrs{window, strides, pads, /*values_only=*/true}, {x})
          .smooth = false;
      Add(ops::kMaxPoolGrad, name, attrs.WithShape(x.shape), {Any(outputs[0].shape), outputs[1]});
    };
    add("overlapping", Any({2, 19, 9, 8}), {3, 3}, {2, 2}, {1, 1});
    add("with_gaps", Any({3, 3, 9, 11}), {2, 3}, {3, 4}, {0, 1});
    add("many_channels", Any({2, 300, 6, 6}), {2, 2}, {2, 2}, {0, 0});
    add("ties_and_nan",
        Values(kF32, {1, 2, 2, 4},
               {1, 1, kNan, 9, 1, 1, 3, kNan, -kInfinity, -kInfinity, 0, 0, -kInfinity, -kInfinity, 0, 0}),
        {3, 2}, {1, 2}, {1, 0});
  }

  // `elsewhere` is samples of the first group that other ranks hold.
  void AddBatchNorm(const std::string& name, const Array& x, const Shape& rows, int64_t elsewhere = 0) {
    Shape counts = rows;
    counts[0] += elsewhere;
    const ops::BatchNormAttrs attrs{rows, counts, 1e-3};
    OpCase& first = Add(ops::kBatchMoments, name, attrs, {x});
    // Far from 0, a variance needs many more digits of its moments.
    const bool far = !x.values.empty() && x.values[0] > 1000;
    first.tolerance = far ? 1e-11 : 1e-6;
    Array moments = first.Expected()[0];
    const int64_t channels = x.shape[1];
    const int64_t per_sample = ElementCount({x.shape.begin() + 2, x.shape.end()});
    for (int64_t c = 0; c < channels; ++c) moments[{0, 1, c}] += static_cast<double>(elsewhere * per_sample);

    ops::BatchNormAttrs forward = attrs;
    forward.total = std::reduce(counts.begin(), counts.end());
    for (const int64_t count : counts) forward.variance_total += count * per_sample > 1 ? count : 0;
    const Array gamma = Any({channels});
    const Arrays inputs{x, moments, gamma, Any({channels})};
    const bool smooth = elsewhere == 0 && !far;
    Add(ops::kBatchNorm, name, forward, inputs).smooth = smooth;
    forward.relu = true;
    Add(ops::kBatchNorm, name + "_relu", forward, inputs).smooth = smooth;
    OpCase& fused = Add(ops::kBatchNorm, name + "_add_relu", forward, inputs);
    fused.inputs.push_back(Any(x.shape));
    fused.smooth = smooth;
    const Array y = fused.Expected()[0];

    const Array dy = Any(x.shape);
    const Array sums = Add(ops::kBatchNormGradSums, name, attrs, {dy, x, moments}).Expected()[0];
    Add(ops::kBatchNormGradSums, name + "_masked", attrs, {dy, x, moments, y});
    Add(ops::kBatchNormGradSums, name + "_two_gradients", attrs, {dy, x, moments, y, Any(x.shape)});
    Add(ops::kBatchNormGradInput, name, attrs, {dy, x, moments, gamma, sums});
  }

  void AddBatchNorms() {
    AddBatchNorm("image", Any({4, 16, 5, 3}), {4});
    AddBatchNorm("matrix", Any({9, 5}), {9});
    AddBatchNorm("even_groups", Any({7, 3, 11}), {3, 2, 2});
    AddBatchNorm("empty_group", Any({2, 130, 3, 2}), {1, 1, 0});
    AddBatchNorm("lone_value", Any({5, 7}), {4, 0, 1});
    AddBatchNorm("synchronised", Any({3, 24, 2, 2}), {3}, 4);
    AddBatchNorm("no_rows_here", Any({0, 6, 2, 2}), {0}, 3);
    AddBatchNorm("far_from_zero", RandomArray(random_, {6, 4, 9, 9}, kF32, 9999, 10001), {6});
    AddBatchNorm("large", Any({6, 40, 17, 21}), {5, 1});
    Array poisoned = Any({3, 4, 5});
    poisoned.values[7] = kNan;
    AddBatchNorm("nan", poisoned, {3});
  }
};

}  // namespace

const std::vector<OpCase>& CudaOpTable() {
  static const std::vector<OpCase> kCases = [] {
    std::vector<OpCase> cases = OpTable();
    std::erase_if(cases, [](const OpCase& entry) { return entry.cpu_only; });
    return cases;
  }();
  return kCases;
}

const std::vector<OpCase>& OpTable() {
  static const std::vector<OpCase> kTable = Table().Build();
  return kTable;
}

Array RandomArray(std::mt19937& random, const Shape& shape, DType dtype, double low, double high) {
  Array array(dtype, shape);
  for (double& value : array.values) {
    value = low + (high - low) * std::ldexp(static_cast<double>(random()), -32);
    value = IsFloat(dtype) ? RoundTo(dtype, static_cast<float>(value)) : std::floor(value);
  }
  return array;
}

std::vector<OpCase> ConvCases(std::mt19937& random, const std::string& name, const ConvSizes& sizes) {
  const Attrs attrs = ops::ConvAttrs{sizes.strides, sizes.pads, sizes.dilations, sizes.groups};
  const Array x = RandomArray(random, sizes.x);
  const Array w = RandomArray(random, sizes.w);
  const Array no_images(kF32, {0, sizes.x[1], sizes.x[2], sizes.x[3]});
  const Shape y = Reference(ops::kConv, attrs, {no_images, w})[0].shape;
  const Array dy = RandomArray(random, {sizes.x[0], sizes.w[0], y[2], y[3]});
  const auto make = [&](const OpDef& op, Attrs own, Arrays inputs) {
    // Leaves room for Winograd's method, which rounds more than a plain sum does.
    return OpCase{.name = absl::StrCat(op.name, "_", name),
                  .op = &op,
                  .attrs = std::move(own),
                  .inputs = std::move(inputs),
                  .tolerance = 5e-5};
  };
  return {make(ops::kConv, attrs, {x, w}), make(ops::kConvGradInput, attrs.WithShape(sizes.x), {dy, w}),
          make(ops::kConvGradWeight, attrs.WithShape(sizes.w), {x, dy})};
}

}  // namespace sluice::test
