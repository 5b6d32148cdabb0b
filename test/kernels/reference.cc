#include "test/kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "core/ops/ops.h"
#include "kernels/shared/random.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

double MaxOrNan(double a, double b) { return std::isnan(a) || std::isnan(b) ? std::nan("") : std::max(a, b); }

double CastTo(DType dtype, double value) {
  if (dtype == DType::kBool) return value != 0 ? 1 : 0;
  if (IsFloat(dtype)) return RoundTo(dtype, value);
  return std::isnan(value) ? 0 : std::clamp(std::trunc(value), -0x1p63, 0x1p63);
}

double Evaluate(const Instr& instr, double a, double b, double c) {
  switch (instr.op) {
    case ScalarOp::kInput:
      return a;
    case ScalarOp::kConstant:
      return instr.constant;
    case ScalarOp::kCast:
      return CastTo(instr.dtype, a);
    case ScalarOp::kSelect:
      return a != 0 ? b : c;
    case ScalarOp::kAdd:
      return a + b;
    case ScalarOp::kSub:
      return a - b;
    case ScalarOp::kMul:
      return a * b;
    case ScalarOp::kDiv:
      return IsFloat(instr.dtype) ? a / b : b == 0 ? 0 : std::trunc(a / b);
    case ScalarOp::kMax:
      return MaxOrNan(a, b);
    case ScalarOp::kMin:
      return -MaxOrNan(-a, -b);
    case ScalarOp::kRem:
      return b == 0 && !IsFloat(instr.dtype) ? 0 : std::fmod(a, b);
    case ScalarOp::kErf:
      return std::erf(a);
    case ScalarOp::kLogistic:
      return 1 / (1 + std::exp(-a));
    case ScalarOp::kNormalCdf:
      return std::erfc(-a / std::sqrt(2.0)) / 2;
    case ScalarOp::kNeg:
      return -a;
    case ScalarOp::kAbs:
      return std::abs(a);
    case ScalarOp::kLess:
      return a < b ? 1 : 0;
    case ScalarOp::kLessEqual:
      return a <= b ? 1 : 0;
    case ScalarOp::kEqual:
      return a == b ? 1 : 0;
    case ScalarOp::kExp:
      return std::exp(a);
    case ScalarOp::kLog1p:
      return std::log1p(a);
    case ScalarOp::kAtan:
      return std::atan(a);
    case ScalarOp::kExpm1:
      return std::expm1(a);
    case ScalarOp::kLog:
      return std::log(a);
    case ScalarOp::kSqrt:
      return std::sqrt(a);
    case ScalarOp::kPow:
      return std::pow(a, b);
    case ScalarOp::kSin:
      return std::sin(a);
    case ScalarOp::kCos:
      return std::cos(a);
    case ScalarOp::kTanh:
      return std::tanh(a);
    case ScalarOp::kFloor:
      return std::floor(a);
    case ScalarOp::kRelu:
      return MaxOrNan(a, 0);
    case ScalarOp::kReluGrad:
      return b <= 0 ? 0 : a;
  }
  return std::nan("");
}

double Stored(DType dtype, double value) {
  if (dtype == DType::kU8) return static_cast<uint8_t>(static_cast<int64_t>(value));
  return dtype == DType::kI32 ? static_cast<int32_t>(static_cast<int64_t>(value)) : value;
}

Arrays Elementwise(const ops::ElementwiseAttrs& attrs, const Arrays& inputs) {
  const Expr& expr = attrs.expr;
  Arrays outputs;
  for (const int result : expr.results) outputs.emplace_back(expr.code[result].dtype, attrs.shape);
  std::vector<double> values(expr.code.size());
  ForEachIndex(attrs.shape, [&](const Shape& index) {
    for (size_t i = 0; i < values.size(); ++i) {
      const Instr& instr = expr.code[i];
      const auto [a, b, c] = instr.args;
      values[i] =
          Evaluate(instr, instr.op == ScalarOp::kInput ? inputs[a][index] : values[a], values[b], values[c]);
    }
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i][index] = Stored(outputs[i].dtype, values[expr.results[i]]);
  });
  return outputs;
}

template <bool kMax>
Arrays Reduce(const ops::ReduceAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  Shape shape = x.shape;
  for (const int64_t axis : attrs.axes) shape[axis] = 1;
  const double lowest = IsFloat(x.dtype) ? -kInfinity : -0x1p63;
  Array y(x.dtype, shape, kMax ? lowest : 0);
  ForEachIndex(x.shape, [&](const Shape& i) { y[i] = kMax ? MaxOrNan(y[i], x[i]) : y[i] + x[i]; });
  return {y};
}

Arrays Reshape(const ops::ReshapeAttrs& attrs, const Arrays& inputs) {
  Array y = inputs[0];
  y.shape = attrs.shape;
  return {y};
}

Arrays Transpose(const ops::TransposeAttrs& attrs, const Arrays& inputs) {
  const auto permuted = [&](const Shape& values) {
    Shape result;
    for (const int64_t axis : attrs.order) result.push_back(values[axis]);
    return result;
  };
  Array y(inputs[0].dtype, permuted(inputs[0].shape));
  ForEachIndex(inputs[0].shape, [&](const Shape& i) { y[permuted(i)] = inputs[0][i]; });
  return {y};
}

Shape InWhole(const Shape& starts, Shape index) {
  for (size_t i = 0; i < index.size(); ++i) index[i] += starts[i];
  return index;
}

Arrays Slice(const ops::BoxAttrs& attrs, const Arrays& inputs) {
  return {Generate(inputs[0].dtype, attrs.shape,
                   [&](const Shape& i) { return inputs[0][InWhole(attrs.starts, i)]; })};
}

Arrays Pad(const ops::BoxAttrs& attrs, const Arrays& inputs) {
  Array y(inputs[0].dtype, attrs.shape);
  ForEachIndex(inputs[0].shape, [&](const Shape& i) { y[InWhole(attrs.starts, i)] = inputs[0][i]; });
  return {y};
}

Arrays Iota(const ops::IotaAttrs& attrs, const Arrays& /*inputs*/) {
  return {Generate(DType::kI64, attrs.shape,
                   [&](const Shape& i) { return static_cast<double>(attrs.start + i[attrs.axis]); })};
}

// The generator has tests of its own; this says which of its values goes where.
Arrays Random(const ops::RandomAttrs& attrs, const Arrays& inputs) {
  uint64_t key = attrs.key;
  if (!inputs.empty()) key = KeyAtStep(key, static_cast<int64_t>(inputs[0].values[0]));
  Array whole;
  whole.shape = attrs.whole_shape;
  return {Generate(DType::kF32, attrs.shape, [&](const Shape& i) {
    return RandomValue(key, whole.OffsetOf(InWhole(attrs.starts, i)), attrs.normal);
  })};
}

// Calls `visit` with the offsets in x, w and y of each term of y += x w.
template <typename Visit>
void ForEachConvTerm(const ops::ConvAttrs& attrs, const Shape& x, const Shape& w, const Shape& y,
                     Visit visit) {
  const Shape& strides = attrs.strides;
  const Shape& pads = attrs.pads;
  const Shape& dilations = attrs.dilations;
  const int64_t per_group = w[0] / attrs.groups;
  int64_t at = 0;
  ForEachIndex(y, [&](const Shape& i) {
    for (int64_t tap = 0; tap < w[2] * w[3]; ++tap) {
      const int64_t row = i[2] * strides[0] - pads[0] + tap / w[3] * dilations[0];
      const int64_t column = i[3] * strides[1] - pads[1] + tap % w[3] * dilations[1];
      if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
      const int64_t first = i[0] * x[1] + i[1] / per_group * w[1];
      for (int64_t c = 0; c < w[1]; ++c) {
        visit(((first + c) * x[2] + row) * x[3] + column, (i[1] * w[1] + c) * w[2] * w[3] + tap, at);
      }
    }
    ++at;
  });
}

int64_t WindowCount(const auto& attrs, size_t axis, int64_t pixels, int64_t span) {
  int64_t count = 0;
  while (count * attrs.strides[axis] + span <= pixels + 2 * attrs.pads[axis]) ++count;
  return count;
}

DType ProductType(const ops::ConvAttrs& attrs, const Arrays& inputs) {
  return attrs.rounding.f32_result ? DType::kF32 : inputs[0].dtype;
}

Arrays Conv(const ops::ConvAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const Array& w = inputs[1];
  const auto size = [&](size_t i) {
    return WindowCount(attrs, i, x.shape[2 + i], (w.shape[2 + i] - 1) * attrs.dilations[i] + 1);
  };
  Array y(ProductType(attrs, inputs), {x.shape[0], w.shape[0], size(0), size(1)});
  ForEachConvTerm(attrs, x.shape, w.shape, y.shape,
                  [&](int64_t i, int64_t j, int64_t k) { y.values[k] += x.values[i] * w.values[j]; });
  ForEachIndex(y.shape, [&](const Shape& i) {
    y[i] += (inputs.size() > 2 ? inputs[2].values[i[1]] : 0) + (inputs.size() > 3 ? inputs[3][i] : 0);
    if (attrs.epilogue.relu && y[i] < 0) y[i] = 0;
  });
  return {y};
}

Arrays ConvGradInput(const ops::ConvAttrs& attrs, const Arrays& inputs) {
  Array dx(ProductType(attrs, inputs), attrs.shape);
  ForEachConvTerm(attrs, dx.shape, inputs[1].shape, inputs[0].shape, [&](int64_t i, int64_t j, int64_t k) {
    dx.values[i] += inputs[0].values[k] * inputs[1].values[j];
  });
  return {dx};
}

Arrays ConvGradWeight(const ops::ConvAttrs& attrs, const Arrays& inputs) {
  Array dw(ProductType(attrs, inputs), attrs.shape);
  ForEachConvTerm(attrs, inputs[0].shape, dw.shape, inputs[1].shape, [&](int64_t i, int64_t j, int64_t k) {
    dw.values[j] += inputs[0].values[i] * inputs[1].values[k];
  });
  return {dw};
}

// The input element at position `tap` of the window of output element `index`.
Shape InWindow(const ops::PoolAttrs& attrs, Shape index, int64_t tap) {
  const int64_t width = attrs.window[1];
  for (size_t i = 0; i < 2; ++i) {
    index[2 + i] = index[2 + i] * attrs.strides[i] - attrs.pads[i] + (i == 0 ? tap / width : tap % width);
  }
  return index;
}

Arrays MaxPool(const ops::PoolAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const Shape& window = attrs.window;
  Array y(x.dtype, {x.shape[0], x.shape[1], WindowCount(attrs, 0, x.shape[2], window[0]),
                    WindowCount(attrs, 1, x.shape[3], window[1])});
  Array choice(DType::kU8, y.shape, -1);
  ForEachIndex(y.shape, [&](const Shape& i) {
    for (int64_t tap = 0; tap < ElementCount(window); ++tap) {
      const Shape at = InWindow(attrs, i, tap);
      if (at[2] < 0 || at[2] >= x.shape[2] || at[3] < 0 || at[3] >= x.shape[3]) continue;
      if (choice[i] < 0 || x[at] > y[i] || std::isnan(x[at])) {
        y[i] = x[at];
        choice[i] = static_cast<double>(tap);
      }
    }
  });
  return attrs.values_only ? Arrays{y} : Arrays{y, choice};
}

Arrays MaxPoolGrad(const ops::PoolAttrs& attrs, const Arrays& inputs) {
  Array dx(inputs[0].dtype, attrs.shape);
  ForEachIndex(inputs[0].shape, [&](const Shape& i) {
    dx[InWindow(attrs, i, static_cast<int64_t>(inputs[1][i]))] += inputs[0][i];
  });
  return {dx};
}

// Calls `visit` with each element's offset, group and channel.
void ForEachSample(const ops::BatchNormAttrs& attrs, const Shape& x,
                   const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  std::vector<int64_t> groups;
  const Shape& rows = attrs.rows;
  for (int64_t g = 0; g < std::ssize(rows); ++g) groups.insert(groups.end(), rows[g], g);
  int64_t offset = 0;
  ForEachIndex(x, [&](const Shape& i) { visit(offset++, groups[i[0]], i[1]); });
}

struct Statistics {
  Statistics(const ops::BatchNormAttrs& attrs, const Shape& x, const Array& moments, int64_t g, int64_t c)
      : n(static_cast<double>(attrs.counts[g] * ElementCount({x.begin() + 2, x.end()}))),
        mean(moments[{g, 0, c}] / n),
        variance(MaxOrNan(moments[{g, 1, c}] / n - mean * mean, 0)),
        deviation(std::sqrt(variance + attrs.eps)) {}
  double Normalize(double value) const { return (value - mean) / deviation; }

  double n;
  double mean;
  double variance;
  double deviation;
};

Arrays BatchMoments(const ops::BatchNormAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  Array moments(DType::kF64, {std::ssize(attrs.rows), 2, x.shape[1]});
  ForEachSample(attrs, x.shape, [&](int64_t i, int64_t g, int64_t c) {
    moments[{g, 0, c}] += x.values[i];
    moments[{g, 1, c}] += x.values[i] * x.values[i];
  });
  return {moments};
}

Arrays BatchNorm(const ops::BatchNormAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  Array y(x.dtype, x.shape);
  ForEachSample(attrs, x.shape, [&](int64_t i, int64_t g, int64_t c) {
    const double xhat = Statistics(attrs, x.shape, inputs[1], g, c).Normalize(x.values[i]);
    const double z =
        xhat * inputs[2].values[c] + inputs[3].values[c] + (inputs.size() > 4 ? inputs[4].values[i] : 0);
    y.values[i] = attrs.relu ? MaxOrNan(z, 0) : z;
  });
  Array mean(DType::kF32, {x.shape[1]});
  Array variance = mean;
  ForEachIndex({inputs[1].shape[0], x.shape[1]}, [&](const Shape& i) {
    const Statistics s(attrs, x.shape, inputs[1], i[0], i[1]);
    const auto share = [&](int64_t total) {
      return static_cast<double>(attrs.counts[i[0]]) / static_cast<double>(total);
    };
    if (s.n > 0) mean[i] += s.mean * share(attrs.total);
    if (s.n > 1) variance[i] += s.variance * s.n / (s.n - 1) * share(attrs.variance_total);
  });
  return {y, mean, variance};
}

Arrays BatchNormGradSums(const ops::BatchNormAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[1];
  const Array channels(DType::kF32, {x.shape[1]});
  Arrays out{Array(DType::kF32, inputs[2].shape), channels, channels, inputs[0]};
  ForEachSample(attrs, x.shape, [&](int64_t i, int64_t g, int64_t c) {
    double& dz = out[3].values[i];
    if (inputs.size() > 4) dz += inputs[4].values[i];
    if (inputs.size() > 3 && inputs[3].values[i] <= 0) dz = 0;
    const double product = dz * Statistics(attrs, x.shape, inputs[2], g, c).Normalize(x.values[i]);
    out[0][{g, 0, c}] += dz;
    out[0][{g, 1, c}] += product;
    out[1].values[c] += product;
    out[2].values[c] += dz;
  });
  if (inputs.size() == 3) out.pop_back();
  return out;
}

Arrays BatchNormGradInput(const ops::BatchNormAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[1];
  const Array& sums = inputs[4];
  Array dx(x.dtype, x.shape);
  ForEachSample(attrs, x.shape, [&](int64_t i, int64_t g, int64_t c) {
    const Statistics s(attrs, x.shape, inputs[2], g, c);
    dx.values[i] =
        inputs[3].values[c] / s.deviation *
        (inputs[0].values[i] - sums[{g, 0, c}] / s.n - s.Normalize(x.values[i]) * sums[{g, 1, c}] / s.n);
  });
  return {dx};
}

}  // namespace

int64_t Array::OffsetOf(const Shape& index) const {
  int64_t offset = 0;
  auto position = index.end() - std::ssize(shape);
  for (const int64_t size : shape) {
    offset = offset * size + (size == 1 ? 0 : *position);
    ++position;
  }
  return offset;
}

double RoundTo(DType dtype, double value) {
  if ((dtype != DType::kF16 && dtype != DType::kBF16) || value == 0 || !std::isfinite(value)) return value;
  const int fraction_bits = dtype == DType::kF16 ? 10 : 7;
  const int max_exponent = dtype == DType::kF16 ? 15 : 127;
  const double unit = std::ldexp(1, std::max(std::ilogb(value), 1 - max_exponent) - fraction_bits);
  const double rounded = std::nearbyint(value / unit) * unit;
  return std::abs(rounded) < std::ldexp(2, max_exponent) ? rounded : std::copysign(kInfinity, value);
}

Array Generate(DType dtype, const Shape& shape, const std::function<double(const Shape&)>& value) {
  Array y(dtype, shape);
  ForEachIndex(shape, [&](const Shape& i) { y[i] = value(i); });
  return y;
}

void ForEachIndex(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  Shape index(shape.size());
  for (int64_t left = ElementCount(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

Arrays Reference(const OpDef& op, const Attrs& attrs, const Arrays& inputs) {
  static const std::map<const OpDef*, OpReference> kReferences = {
      {&ops::kElementwise, Elementwise},
      {&ops::kReduceSum, Reduce<false>},
      {&ops::kReduceMax, Reduce<true>},
      {&ops::kReshape, Reshape},
      {&ops::kTranspose, Transpose},
      {&ops::kSlice, Slice},
      {&ops::kPad, Pad},
      {&ops::kIota, Iota},
      {&ops::kRandom, Random},
      {&ops::kConv, Conv},
      {&ops::kConvGradInput, ConvGradInput},
      {&ops::kConvGradWeight, ConvGradWeight},
      {&ops::kMaxPool, MaxPool},
      {&ops::kMaxPoolGrad, MaxPoolGrad},
      {&ops::kBatchMoments, BatchMoments},
      {&ops::kBatchNorm, BatchNorm},
      {&ops::kBatchNormGradSums, BatchNormGradSums},
      {&ops::kBatchNormGradInput, BatchNormGradInput},
  };
  for (const Family& family : Families()) {
    if (family.references.contains(&op)) return family.references.at(&op)(attrs, inputs);
  }
  return kReferences.at(&op)(attrs, inputs);
}

}  // namespace sluice::test
