// The ops of mixed precision, in f16, bf16 and TF32. Their references are those of f32.
#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

Array Rounded(Array array, DType dtype) {
  array.dtype = dtype;
  for (double& value : array.values) value = RoundTo(dtype, value);
  return array;
}

class PrecisionCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    for (const OpCase& product : Products()) {
      for (const DType dtype : {DType::kF16, DType::kBF16}) AddNarrow(product, dtype);
      // Each operand of a term may lose all but 10 bits of its mantissa.
      OpCase& tf32 = cases_.emplace_back(product);
      tf32.name += "_tf32";
      tf32.attrs.As<ops::Rounding>().tf32 = true;
      tf32.tolerance = 0x1p-8;
      tf32.smooth = false;
    }
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      // A GPU takes eight channels at a time where it can.
      for (const int64_t channels : {3, 8}) {
        AddPools(Any({2, channels, 5, 6}, dtype));
        AddBatchNorms(Any({5, channels, 3, 2}, dtype));
      }
      // Enough for several of a GPU's blocks, both down and across.
      AddBatchNorms(Any({5, 72, 9, 7}, dtype));
      AddLongSums(dtype);
    }
    return std::move(cases_);
  }

 private:
  std::vector<OpCase> Products() {
    std::vector<OpCase> products = ConvCases(random_, "mixed", {{2, 8, 6, 5}, {8, 8, 3, 3}, {1, 1}, {1, 1}});
    for (const OpCase& grouped :
         ConvCases(random_, "mixed_groups", {{2, 6, 7, 6}, {4, 3, 2, 3}, {2, 1}, {1, 0}, {1, 2}, 2})) {
      products.push_back(grouped);
    }
    for (const int64_t channels : {1, 3}) {
      std::ranges::move(ConvCases(random_, absl::StrCat("narrower_than_its_stride_", channels),
                                  {{6, channels, 2, 1}, {16, channels, 1, 1}, {1, 3}}),
                        std::back_inserter(products));
    }
    const auto matmul = [&](const char* name, const Shape& a, const Shape& b, int64_t flags) {
      products.push_back({absl::StrCat("matmul_mixed_", name),
                          &ops::kMatMul,
                          ops::MatMulAttrs{{flags / 2 != 0, flags % 2 != 0}},
                          {Any(a), Any(b)}});
    };
    matmul("forward", {7, 20}, {19, 20}, 1);
    matmul("weight_gradient", {7, 19}, {7, 20}, 2);
    matmul("batch", {2, 3, 5, 6}, {2, 3, 6, 4}, 0);
    matmul("without_terms", {3, 0}, {0, 5}, 0);
    return products;
  }

  void AddNarrow(OpCase entry, DType dtype) {
    absl::StrAppend(&entry.name, "_", NameOf(dtype));
    for (Array& input : entry.inputs) input = Rounded(input, dtype);
    cases_.push_back(entry);
    entry.name += "_to_f32";
    entry.attrs.As<ops::Rounding>().f32_result = true;
    // cuDNN rounds its result once on the way.
    if (entry.op != &ops::kMatMul) entry.tolerance = dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
    cases_.push_back(entry);
  }

  // Summed in 16 bits, these would stop growing long before their end. Threads share the conversions.
  void AddLongSums(DType dtype) {
    Add(ops::kMatMul, absl::StrCat("long_sums_", NameOf(dtype)), ops::MatMulAttrs{},
        {Rounded(Positive({3, 9001}), dtype), Rounded(Positive({9001, 2}), dtype)});
  }

  static std::string NameFor(const Array& x) { return absl::StrCat(NameOf(x.dtype), "_", x.shape[1]); }

  void AddPools(const Array& x) {
    const Attrs attrs = ops::PoolAttrs{{3, 3}, {2, 2}, {1, 1}};
    const Array choice = Add(ops::kMaxPool, NameFor(x), attrs, {x}).Expected()[1];
    Add(ops::kMaxPoolGrad, NameFor(x), attrs.WithShape(x.shape), {Any(choice.shape, x.dtype), choice});
  }

  void AddBatchNorms(const Array& x) {
    const auto another = [&] { return Any(x.shape, x.dtype); };
    const std::string name = NameFor(x);
    const ops::BatchNormAttrs attrs{{3, 2}, {3, 2}, 1e-3};
    const Array moments = Add(ops::kBatchMoments, name, attrs, {x}).Expected()[0];
    const Array gamma = Any({x.shape[1]});
    Add(ops::kBatchNorm, name, ops::BatchNormAttrs{attrs.rows, attrs.counts, attrs.eps, /*relu=*/true, 5, 5},
        {x, moments, gamma, Any(gamma.shape), another()})
        .smooth = false;
    const Array sums =
        Add(ops::kBatchNormGradSums, name, attrs, {another(), x, moments, another(), another()})
            .Expected()[0];
    Add(ops::kBatchNormGradInput, name, attrs, {another(), x, moments, gamma, sums});
  }
};

}  // namespace

Family PrecisionFamily() {
  return {{}, [] { return PrecisionCaseList().Build(); }};
}

}  // namespace sluice::test
