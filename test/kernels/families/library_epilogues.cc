#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

class EpilogueCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      AddMatMul("bias", dtype, 1, {});
      AddMatMul("residual_relu", dtype, 2, {{"relu", 1}});
      AddConv("bias", dtype, 1, {});
      AddConv("residual_relu", dtype, 2, {{"relu", 1}});
      for (const int64_t summed : {0, 1}) AddSums("sums", dtype, 11, summed);
    }
    AddMatMul("relu", DType::kF16, 0, {{"relu", 1}});
    AddMatMul("gelu", DType::kF16, 0, {{"gelu", 1}});
    AddMatMul("bias_gelu", DType::kF16, 1, {{"gelu", 1}});
    AddMatMul("gelu_and_sum", DType::kF16, 0, {{"gelu", 1}, {"keeps_sum", 1}});
    AddMatMul("bias_gelu_and_sum", DType::kBF16, 1, {{"gelu", 1}, {"keeps_sum", 1}});
    AddMatMul("wide_residual", DType::kBF16, 2, {{"f32_result", 1}});
    AddConv("relu", DType::kF16, 0, {{"relu", 1}});
    AddConv("bias_relu", DType::kF16, 1, {{"relu", 1}});

    // cuBLASLt takes none of these.
    AddMatMul("unfused_odd_gelu_and_sum", DType::kBF16, 1, {{"gelu", 1}, {"keeps_sum", 1}}, 16, 13);
    AddMatMul("unfused_without_terms", DType::kF32, 2, {{"relu", 1}}, 0);
    AddSums("unfused_sums_without_terms", DType::kBF16, 0, 1);
    return std::move(cases_);
  }

 private:
  // With a bias if there is one term, and a residual too if two.
  void AddProduct(OpCase entry, const Shape& result, int terms) {
    const DType dtype = entry.attrs.Has("f32_result") ? DType::kF32 : entry.inputs[0].dtype;
    if (terms > 0) entry.inputs.push_back(Any({result[1]}, dtype));
    if (terms > 1) {
      entry.inputs.push_back(Any(result, dtype));
      entry.attrs.Set("apart", 1);
    }
    // Unfused, the product is rounded before the terms are added.
    if (dtype != DType::kF32) entry.tolerance = dtype == DType::kF16 ? 0x1p-9 : 0x1p-6;
    entry.name = absl::StrCat(entry.op->name, "_", entry.name, "_", NameOf(entry.inputs[0].dtype));
    cases_.push_back(std::move(entry));
  }

  void AddMatMul(const char* name, DType dtype, int terms, const Attrs& attrs, int64_t depth = 16,
                 int64_t columns = 24) {
    AddProduct({name,
                &ops::kMatMul,
                attrs.With("transpose_a", 0).With("transpose_b", 1),
                {Any({7, depth}, dtype), Any({columns, depth}, dtype)}},
               {7, columns}, terms);
  }

  void AddSums(std::string_view name, DType dtype, int64_t depth, int64_t summed) {
    const Attrs attrs{{"transpose_a", 1}, {"transpose_b", 0}, {"f32_result", 1}, {"sums", summed}};
    AddProduct({absl::StrCat(name, "_", summed),
                &ops::kMatMul,
                attrs,
                {Any({depth, 8}, dtype), Any({depth, 24}, dtype)}},
               {8, 24}, 0);
  }

  void AddConv(const char* name, DType dtype, int terms, Attrs attrs) {
    attrs.Set("strides", Shape{2, 1}).Set("pads", Shape{1, 1}).Set("dilations", Shape{1, 1}).Set("groups", 1);
    AddProduct({name, &ops::kConv, attrs, {Any({2, 8, 6, 5}, dtype), Any({16, 8, 3, 3}, dtype)}},
               {2, 16, 3, 5}, terms);
  }
};

}  // namespace

std::vector<OpCase> LibraryEpilogueCases() { return EpilogueCaseList().Build(); }

}  // namespace sluice::test
