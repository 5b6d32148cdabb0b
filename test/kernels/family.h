// A part of the op table: some ops' references and cases, each family in a file of its own.
#pragma once

#include <map>
#include <random>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "test/kernels/op_table.h"

namespace sluice::test {

struct Family {
  std::map<const OpDef*, OpReference> references;
  std::vector<OpCase> (*cases)() = nullptr;
};

Family AttentionFamily();
Family ChainFamily();
Family NormFamily();
Family CrossEntropyFamily();
Family GroupFamily();
Family GroupNormFamily();
Family HeadFamily();
Family IndexingFamily();
Family InferenceFamily();
Family PrecisionFamily();
Family ProductFamily();
Family ResampleFamily();
Family RotateFamily();
Family SamplingFamily();

inline const std::vector<Family>& Families() {
  static const std::vector<Family> kAll{
      GroupFamily(),     CrossEntropyFamily(), NormFamily(),    AttentionFamily(), IndexingFamily(),
      InferenceFamily(), PrecisionFamily(),    ProductFamily(), SamplingFamily(),  GroupNormFamily(),
      ResampleFamily(),  HeadFamily(),         ChainFamily(),   RotateFamily()};
  return kAll;
}

inline Array Values(DType dtype, Shape shape, std::vector<double> values) {
  Array array(dtype, std::move(shape));
  array.values = std::move(values);
  return array;
}

// What a family's cases are written with.
class CaseList {
 protected:
  Array Any(const Shape& shape, DType dtype = DType::kF32) {
    if (IsFloat(dtype)) return RandomArray(random_, shape, dtype);
    return RandomArray(random_, shape, dtype, dtype == DType::kU8 || dtype == DType::kBool ? 0 : -9,
                       dtype == DType::kBool ? 2 : 10);
  }
  Array Positive(const Shape& shape) { return RandomArray(random_, shape, DType::kF32, 0.25, 2); }

  OpCase& Add(const OpDef& op, std::string_view name, Attrs attrs, Arrays inputs) {
    return cases_.emplace_back(
        OpCase{absl::StrCat(op.name, "_", name), &op, std::move(attrs), std::move(inputs)});
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::vector<OpCase> cases_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

}  // namespace sluice::test
