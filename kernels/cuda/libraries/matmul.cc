// Matrix products through cuBLASLt. Sums are in f32, and f32 operands are rounded only with "tf32".
#include "kernels/cuda/libraries/matmul.h"

#include <cublasLt.h>

#include <climits>

#include "core/ops/ops.h"
#include "kernels/cuda/libraries/epilogue.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/shared/grouped_products.h"

namespace sluice::cuda {
namespace {

constexpr int kSuggestions = 8;

absl::Status CheckCublas(cublasStatus_t status, std::string_view call) {
  return status == CUBLAS_STATUS_SUCCESS ? absl::OkStatus()
                                         : Failed(call, ": ", cublasLtGetStatusString(status));
}

absl::Status EnsureCublasHandle(CudaStream& stream) {
  if (stream.cublas() != nullptr) return absl::OkStatus();
  cublasLtHandle_t handle = nullptr;
  RETURN_IF_ERROR(CheckCublas(cublasLtCreate(&handle), "cublasLtCreate"));
  stream.cublas().reset(handle, cublasLtDestroy);
  return absl::OkStatus();
}

cudaDataType TypeOf(const TensorType& type) {
  return type.dtype == DType::kF16 ? CUDA_R_16F : type.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F;
}

cublasLtEpilogue_t EpilogueOf(const KernelSpec& spec) {
  const Epilogue epilogue(spec);
  if (epilogue.sums) return epilogue.sums == 0 ? CUBLASLT_EPILOGUE_BGRADB : CUBLASLT_EPILOGUE_BGRADA;
  if (epilogue.keeps_sum) return epilogue.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  if (epilogue.gelu) return epilogue.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  return epilogue.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

// cuBLASLt is column-major, and reads a row-major matrix as its transpose. So c = a b is asked for as
// c' = b' a': its A is our b.
class Product {
 public:
  Product(const KernelSpec& spec, bool adds) : epilogue_(spec), adds_(adds) {}

  absl::Status Describe(const KernelSpec& spec) {
    const bool tf32 = spec.attrs.As<ops::Rounding>().tf32 && spec.inputs[0].dtype == DType::kF32;
    const cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = nullptr;
    RETURN_IF_ERROR(
        CheckCublas(cublasLtMatmulDescCreate(&operation, compute, CUDA_R_32F), "cublasLtMatmulDescCreate"));
    operation_.reset(operation);
    const ProductSeries series = ProductsOf(PlainProduct(spec)).series[0];
    if (series.count > INT_MAX)
      return Invalid("MatMul has a batch of ", series.count, " matrices, and on a GPU it may have ", INT_MAX);
    RETURN_IF_ERROR(SetTranspose(CUBLASLT_MATMUL_DESC_TRANSA, series.b.by_columns));
    RETURN_IF_ERROR(SetTranspose(CUBLASLT_MATMUL_DESC_TRANSB, series.a.by_columns));
    const auto count = static_cast<int32_t>(series.count);
    ASSIGN_OR_RETURN(a_, LayoutOf(series.a, count, TypeOf(spec.inputs[0])));
    ASSIGN_OR_RETURN(b_, LayoutOf(series.b, count, TypeOf(spec.inputs[1])));
    ASSIGN_OR_RETURN(c_, LayoutOf(series.result(), count, TypeOf(spec.outputs[0])));
    narrow_result_ = spec.outputs[0].dtype != DType::kF32;
    if (epilogue_.keeps_sum)
      RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, series.result().pitch()));
    return Set(CUBLASLT_MATMUL_DESC_EPILOGUE, static_cast<uint32_t>(EpilogueOf(spec)));
  }

  // The heuristics assume 256-byte alignment, which kBufferAlignment gives.
  absl::StatusOr<std::vector<cublasLtMatmulHeuristicResult_t>> Suggestions(cublasLtHandle_t handle,
                                                                           uint64_t workspace_bytes) {
    // They read nothing but the alignment from these addresses.
    alignas(kBufferAlignment) static char aligned = 0;
    const std::vector<void*> operands(Epilogue::kResidual, &aligned);
    RETURN_IF_ERROR(Bind({operands, operands}));
    cublasLtMatmulPreference_t preference = nullptr;
    RETURN_IF_ERROR(
        CheckCublas(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate"));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      return CheckCublas(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value),
                         "cublasLtMatmulPreferenceSetAttribute");
    };
    RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
    // The other ways to split a sum add its parts in the result's type.
    if (narrow_result_) {
      RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
    }
    std::vector<cublasLtMatmulHeuristicResult_t> results(kSuggestions);
    int found = 0;
    RETURN_IF_ERROR(CheckCublas(
        cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), b_.get(), a_.get(), c_.get(), c_.get(),
                                       preference, kSuggestions, results.data(), &found),
        "cublasLtMatmulAlgoGetHeuristic"));
    results.resize(found);
    return results;
  }

  absl::Status Launch(const cublasLtMatmulHeuristicResult_t& choice, CudaStream& stream,
                      const KernelArgs& args) {
    RETURN_IF_ERROR(Bind(args));
    const float alpha = 1;
    const float beta = epilogue_.residual || adds_ ? 1 : 0;
    void* result = args.outputs[0];
    const void* term = epilogue_.residual ? args.inputs[Epilogue::kResidual] : result;
    return CheckCublas(
        cublasLtMatmul(stream.cublas().get(), operation_.get(), &alpha, args.inputs[1], b_.get(),
                       args.inputs[0], a_.get(), &beta, term, c_.get(), result, c_.get(), &choice.algo,
                       args.workspace, choice.workspaceSize, stream.get()),
        "cublasLtMatmul");
  }

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static absl::StatusOr<MatrixLayout> LayoutOf(const DenseMatrix& matrix, int32_t count, cudaDataType type) {
    const int64_t runs = matrix.by_columns ? matrix.columns : matrix.rows;
    cublasLtMatrixLayout_t layout = nullptr;
    RETURN_IF_ERROR(
        CheckCublas(cublasLtMatrixLayoutCreate(&layout, type, matrix.pitch(), runs, matrix.pitch()),
                    "cublasLtMatrixLayoutCreate"));
    MatrixLayout owner(layout);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
      return CheckCublas(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof value),
                         "cublasLtMatrixLayoutSetAttribute");
    };
    if (count > 1) {
      RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count));
      RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.size()));
    }
    return owner;
  }

  template <typename T>
  absl::Status Set(cublasLtMatmulDescAttributes_t name, T value) {
    return CheckCublas(
        cublasLtMatmulDescSetAttribute(operation_.get(), name, static_cast<const void*>(&value), sizeof(T)),
        "cublasLtMatmulDescSetAttribute");
  }

  absl::Status SetTranspose(cublasLtMatmulDescAttributes_t operand, bool transposed) {
    return Set<int32_t>(operand, transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  }

  // An epilogue's addresses go by way of the descriptor.
  absl::Status Bind(const KernelArgs& args) {
    if (epilogue_.keeps_sum) RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, args.outputs[1]));
    if (!epilogue_.bias && !epilogue_.sums) return absl::OkStatus();
    return Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER,
               epilogue_.sums ? args.outputs[1] : args.inputs[Epilogue::kBias]);
  }

  Epilogue epilogue_;
  bool adds_;  // To what the result holds.
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  MatrixLayout a_;
  MatrixLayout b_;
  MatrixLayout c_;
  bool narrow_result_ = false;
};

// All that sets one algorithm apart from another.
absl::StatusOr<std::string> SettingsOf(const cublasLtMatmulAlgo_t& algorithm) {
  struct Setting {
    const char* name;
    cublasLtMatmulAlgoConfigAttributes_t attribute;
    size_t bytes = sizeof(uint32_t);
  };
  constexpr Setting kSettings[] = {{"algorithm ", CUBLASLT_ALGO_CONFIG_ID},
                                   {", tile ", CUBLASLT_ALGO_CONFIG_TILE_ID},
                                   {", stages ", CUBLASLT_ALGO_CONFIG_STAGES_ID},
                                   {", splits ", CUBLASLT_ALGO_CONFIG_SPLITK_NUM},
                                   {", reduction ", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME},
                                   {", swizzle ", CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING},
                                   {", option ", CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION},
                                   {", inner shape ", CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, sizeof(uint16_t)},
                                   {", cluster ", CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, sizeof(uint16_t)}};
  std::string text;
  for (const Setting& setting : kSettings) {
    uint32_t value = 0;
    size_t written = 0;
    RETURN_IF_ERROR(CheckCublas(
        cublasLtMatmulAlgoConfigGetAttribute(&algorithm, setting.attribute, &value, setting.bytes, &written),
        "cublasLtMatmulAlgoConfigGetAttribute"));
    absl::StrAppend(&text, setting.name, value);
  }
  return text;
}

absl::StatusOr<std::vector<Candidate>> AlgorithmsFor(const Preparation& preparation, bool adds = false) {
  if (Epilogue(preparation.spec).relu) return Failed("cuBLASLt's ReLU may turn a NaN into 0");
  RETURN_IF_ERROR(EnsureCublasHandle(preparation.stream));
  const auto product = std::make_shared<Product>(preparation.spec, adds);
  RETURN_IF_ERROR(product->Describe(preparation.spec));
  ASSIGN_OR_RETURN(const auto suggestions,
                   product->Suggestions(preparation.stream.cublas().get(), preparation.workspace_bytes));
  std::vector<Candidate> candidates;
  for (const cublasLtMatmulHeuristicResult_t& choice : suggestions) {
    if (choice.state != CUBLAS_STATUS_SUCCESS) continue;
    const auto launch = [product, choice](CudaStream& stream, const KernelArgs& args) {
      return product->Launch(choice, stream, args);
    };
    ASSIGN_OR_RETURN(std::string name, SettingsOf(choice.algo));
    candidates.push_back({std::move(name), [launch] { return Launcher(launch); }});
  }
  if (candidates.empty()) return Failed("cuBLASLt has no algorithm for this product");
  return candidates;
}

// The sums are a second product, with a row of ones that lies in the workspace.
absl::StatusOr<Launcher> MultiplyAndSum(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const int64_t summed = *Epilogue(spec).sums;
  const TensorType& matrix = spec.inputs[summed];
  const TensorType ones{matrix.dtype, {1, matrix.shape[0]}};
  const int64_t kept = RoundUp(ones.bytes(), kBufferAlignment);
  ExprBuilder builder;
  const KernelSpec filling{
      .op = &ops::kElementwise,
      .attrs = ops::ElementwiseAttrs{builder.Finish({builder.Constant(1, ones.dtype)}), ones.shape},
      .outputs = {ones}};
  const KernelSpec plain = PlainProduct(spec);
  const KernelSpec summing{spec.op,
                           ops::MatMulAttrs{.rounding = spec.attrs.As<ops::Rounding>()},
                           {ones, matrix},
                           {{spec.outputs[1].dtype, {1, matrix.shape[1]}}}};
  ASSIGN_OR_RETURN(const Launcher multiply, PrepareMatMul(preparation.For(plain)));
  ASSIGN_OR_RETURN(const Launcher fill, PrepareElementwise(preparation.For(filling)));
  ASSIGN_OR_RETURN(const Launcher sum, PrepareMatMul(preparation.For(summing, kept)));
  return [=](CudaStream& stream, const KernelArgs& args) {
    RETURN_IF_ERROR(multiply(stream, {args.inputs, args.outputs.first(1), args.workspace}));
    void* const factors[] = {args.workspace, args.inputs[summed]};
    RETURN_IF_ERROR(fill(stream, {{}, std::span(factors).first(1)}));
    return sum(stream, {factors, args.outputs.last(1), static_cast<char*>(args.workspace) + kept});
  };
}

}  // namespace

absl::StatusOr<Launcher> PrepareMatMul(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const std::string library = absl::StrCat("cuBLASLt ", cublasLtGetVersion());
  const bool sums = Epilogue(spec).sums.has_value();
  if (Epilogue(spec).empty() && !sums) {
    if (HasEmptyInput(spec)) return ZeroOutputs(spec);
    ASSIGN_OR_RETURN(std::vector<Candidate> algorithms, AlgorithmsFor(preparation));
    return Fastest(preparation, library, std::move(algorithms), std::nullopt);
  }
  return FusedOrNot(
      preparation, library, [&] { return AlgorithmsFor(preparation); },
      sums ? Preparing([&] { return MultiplyAndSum(preparation); }) : Unfused(preparation, PrepareMatMul));
}

absl::StatusOr<Launcher> PrepareAddingMatMul(const Preparation& preparation) {
  ASSIGN_OR_RETURN(std::vector<Candidate> algorithms, AlgorithmsFor(preparation, /*adds=*/true));
  return Fastest(preparation, absl::StrCat("cuBLASLt ", cublasLtGetVersion(), ", adding"),
                 std::move(algorithms), std::nullopt);
}

namespace {

const KernelEntry kMatMulEntry(ops::kMatMul, PrepareMatMul);

}  // namespace
}  // namespace sluice::cuda
