#include "core/ops/cross_entropy.h"

#include <cmath>
#include <limits>

#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using enum DType;

constexpr double kInf = std::numeric_limits<double>::infinity();

// One part of one row.
struct Part {
  int64_t at = 0;  // In the small operands.
  Range elements;
  double first_class = 0;
  double label = 0;

  double ClassAt(int64_t i) const { return first_class + static_cast<double>(i); }
};

std::vector<Part> PartsOf(const ops::ClassSumsAttrs& attrs, const Arrays& inputs) {
  const int64_t classes = inputs[0].shape.back();
  const int64_t count = attrs.parts;
  std::vector<Part> parts(inputs[1].values.size() * count);
  for (int64_t at = 0; at < std::ssize(parts); ++at) {
    const Range share = ShareOf(classes, count, at % count);
    parts[at] = {at,
                 {at / count * classes + share.begin, share.size},
                 static_cast<double>(attrs.start + share.begin),
                 inputs[1].values[at / count]};
  }
  return parts;
}

Arrays ClassSums(const ops::ClassSumsAttrs& attrs, const Arrays& inputs) {
  Shape shape = inputs[1].shape;
  shape.push_back(attrs.parts);
  Arrays outputs{{kF32, shape, -kInf}, {kF32, shape}, {kF32, shape}, {kI64, shape}};
  for (const Part& part : PartsOf(attrs, inputs)) {
    const double* x = inputs[0].values.data() + part.elements.begin;
    double& top = outputs[0].values[part.at];
    double& best = outputs[3].values[part.at] = part.first_class;
    for (int64_t i = 0; i < part.elements.size; ++i) {
      if (part.ClassAt(i) == part.label) outputs[2].values[part.at] = x[i];
      if (x[i] > top || (std::isnan(x[i]) && !std::isnan(top))) {
        top = x[i];
        best = part.ClassAt(i);
      }
    }
    double sum = 0;
    for (int64_t i = 0; i < part.elements.size; ++i) sum += std::exp(x[i] - top);
    if (top != -kInf) outputs[1].values[part.at] = std::log(sum);
  }
  return outputs;
}

Arrays ClassSumsGrad(const ops::ClassSumsAttrs& attrs, const Arrays& inputs) {
  Array dlogits = inputs[0];
  for (const Part& part : PartsOf(attrs, inputs)) {
    const auto given = [&](size_t input) { return inputs[input].values[part.at]; };
    const double top = given(2);
    const double dlog_sum = given(6);
    for (int64_t i = 0; i < part.elements.size; ++i) {
      double& value = dlogits.values[part.elements.begin + i];
      value = dlog_sum == 0 || top == -kInf ? 0 : dlog_sum * std::exp(value - top - given(3));
      if (part.ClassAt(i) == given(4)) value += given(5) - dlog_sum;
      if (part.ClassAt(i) == part.label) value += given(7);
    }
  }
  return {dlogits};
}

class CrossEntropyCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddBoth("whole", Logits({6, 10}), 1);
    AddBoth("sequences", Logits({4, 3, 38}), 2);
    // A log_sum near 0 has the error of a sum near 1, and one row has no others to set the scale.
    AddBoth("one_row", Any({11}), 3);
    AddBoth("later_classes", Logits({9, 7}), 2, 3);
    AddBoth("f16", Logits({5, 23}, kF16), 3);
    AddBoth("bf16", Logits({4, 301}, kBF16), 5);
    AddBoth("no_rows", Logits({0, 4}), 2);
    AddBoth("empty_parts", Logits({4, 3}), 5).smooth = false;
    AddBoth("far_from_zero", RandomArray(random_, {3, 40}, kF32, 9995, 10005), 2).smooth = false;
    // clang-format off
    AddBoth("not_finite", Values(kF32, {6, 6}, {-kInf, -kInf, -kInf, 1, -kInf, 2,
                                                -kInf, -kInf, -kInf, -kInf, -kInf, -kInf,
                                                5, NAN, NAN, 0, kInf, 1,
                                                kInf, 0, NAN, -kInf, NAN, -kInf,
                                                1, 3, 3, -200, 0, 200,
                                                NAN, 1, 2, 3, 4, 5}), 2).smooth = false;
    // clang-format on

    // Rows of several runs, where the greatest logit keeps rising, comes twice, follows -inf, or is NaN.
    Array vocabulary = Logits({4, 5003});
    for (int64_t i = 0; i < 5003; ++i) vocabulary[{0, i}] = static_cast<double>(i) / 256;
    vocabulary[{1, 2500}] = vocabulary[{1, 4700}] = 9;
    for (int64_t i = 0; i < 2100; ++i) vocabulary[{2, i}] = -kInf;
    vocabulary[{3, 2049}] = vocabulary[{3, 4500}] = NAN;
    AddBoth("vocabulary", vocabulary, 1).large = true;
    AddBoth("vocabulary_bf16", Logits({3, 9001}, kBF16), 2).large = true;
    return std::move(cases_);
  }

 private:
  Array Logits(const Shape& shape, DType dtype = kF32) { return RandomArray(random_, shape, dtype, -6, 6); }

  // Returns the forward case.
  OpCase& AddBoth(std::string_view name, const Array& logits, int64_t parts, int64_t start = 0) {
    const ops::ClassSumsAttrs attrs{parts, start};
    const auto end = static_cast<double>(start + logits.shape.back());
    Array labels = RandomArray(random_, {logits.shape.begin(), logits.shape.end() - 1}, kI64, 0, end + 1);
    Arrays sums = ClassSums(attrs, {logits, labels});
    for (double& value : sums[1].values) value = static_cast<float>(value);
    Array dlog_sum = Any(sums[0].shape);
    // As for a target that is ignored.
    if (labels.values.size() > 4) {
      labels.values.back() = -0x1p63;
      std::fill(dlog_sum.values.end() - parts, dlog_sum.values.end(), 0);
    }
    Add(ops::kClassSumsGrad, name, attrs,
        {logits, labels, sums[0], sums[1], sums[3], Any(dlog_sum.shape), dlog_sum, Any(dlog_sum.shape)});
    return Add(ops::kClassSums, name, attrs, {logits, labels});
  }
};

}  // namespace

Family CrossEntropyFamily() {
  return {{{&ops::kClassSums, ClassSums}, {&ops::kClassSumsGrad, ClassSumsGrad}},
          [] { return CrossEntropyCaseList().Build(); }};
}

}  // namespace sluice::test
