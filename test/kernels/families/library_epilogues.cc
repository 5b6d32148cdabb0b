#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

class EpilogueCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      AddMatMul("bias", dtype, 1, {});
      AddMatMul("residual_relu", dtype, 2, {.epilogue = {.relu = true}});
      AddConv("bias", dtype, 1, {});
      AddConv("residual_relu", dtype, 2, {.epilogue = {.relu = true}});
      for (const int64_t summed : {0, 1}) AddSums("sums", dtype, 11, summed);
    }
    AddMatMul("relu", DType::kF16, 0, {.epilogue = {.relu = true}});
    AddMatMul("gelu", DType::kF16, 0, {.epilogue = {.gelu = true}});
    AddMatMul("bias_gelu", DType::kF16, 1, {.epilogue = {.gelu = true}});
    AddMatMul("gelu_and_sum", DType::kF16, 0, {.epilogue = {.gelu = true, .keeps_sum = true}});
    AddMatMul("bias_gelu_and_sum", DType::kBF16, 1, {.epilogue = {.gelu = true, .keeps_sum = true}});
    AddMatMul("wide_residual", DType::kBF16, 2, {.rounding = {.f32_result = true}});
    AddConv("relu", DType::kF16, 0, {.epilogue = {.relu = true}});
    AddConv("bias_relu", DType::kF16, 1, {.epilogue = {.relu = true}});

    // cuBLASLt takes none of these.
    AddMatMul("unfused_odd_gelu_and_sum", DType::kBF16, 1, {.epilogue = {.gelu = true, .keeps_sum = true}},
              16, 13);
    AddMatMul("unfused_without_terms", DType::kF32, 2, {.epilogue = {.relu = true}}, 0);
    AddSums("unfused_sums_without_terms", DType::kBF16, 0, 1);
    return std::move(cases_);
  }

 private:
  // With a bias if there is one term, and a residual too if two.
  void AddProduct(OpCase entry, const Shape& result, int terms) {
    const DType dtype = entry.attrs.As<ops::Rounding>().f32_result ? DType::kF32 : entry.inputs[0].dtype;
    if (terms > 0) entry.inputs.push_back(Any({result[1]}, dtype));
    if (terms > 1) {
      entry.inputs.push_back(Any(result, dtype));
      entry.attrs.As<ops::Epilogue>().apart = true;
    }
    // Unfused, the product is rounded before the terms are added.
    if (dtype != DType::kF32) entry.tolerance = dtype == DType::kF16 ? 0x1p-9 : 0x1p-6;
    entry.name = absl::StrCat(entry.op->name, "_", entry.name, "_", NameOf(entry.inputs[0].dtype));
    cases_.push_back(std::move(entry));
  }

  void AddMatMul(const char* name, DType dtype, int terms, ops::MatMulAttrs attrs, int64_t depth = 16,
                 int64_t columns = 24) {
    attrs.transposes.b = true;
    AddProduct({name, &ops::kMatMul, attrs, {Any({7, depth}, dtype), Any({columns, depth}, dtype)}},
               {7, columns}, terms);
  }

  void AddSums(std::string_view name, DType dtype, int64_t depth, int64_t summed) {
    const ops::MatMulAttrs attrs{{.a = true}, {.f32_result = true}, {.sums = summed}};
    AddProduct({absl::StrCat(name, "_", summed),
                &ops::kMatMul,
                attrs,
                {Any({depth, 8}, dtype), Any({depth, 24}, dtype)}},
               {8, 24}, 0);
  }

  void AddConv(const char* name, DType dtype, int terms, ops::ConvAttrs attrs) {
    attrs.strides = {2, 1};
    attrs.pads = {1, 1};
    AddProduct({name, &ops::kConv, attrs, {Any({2, 8, 6, 5}, dtype), Any({16, 8, 3, 3}, dtype)}},
               {2, 16, 3, 5}, terms);
  }
};

}  // namespace

std::vector<OpCase> LibraryEpilogueCases() { return EpilogueCaseList().Build(); }

}  // namespace sluice::test
