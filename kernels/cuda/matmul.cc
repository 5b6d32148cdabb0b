// Matrix products through cuBLASLt. Sums are in f32, and f32 operands are rounded only with "tf32".
#include <cublasLt.h>

#include <climits>

#include "kernels/cuda/ops.h"
#include "kernels/grouped_products.h"

namespace sluice::cuda {
namespace {

absl::Status Check(cublasStatus_t status, std::string_view call) {
  return status == CUBLAS_STATUS_SUCCESS ? absl::OkStatus()
                                         : Failed(call, ": ", cublasLtGetStatusString(status));
}

absl::Status EnsureHandle(CudaStream& stream) {
  if (stream.cublas() != nullptr) return absl::OkStatus();
  cublasLtHandle_t handle = nullptr;
  RETURN_IF_ERROR(Check(cublasLtCreate(&handle), "cublasLtCreate"));
  stream.cublas().reset(handle, cublasLtDestroy);
  return absl::OkStatus();
}

cudaDataType TypeOf(const TensorType& type) {
  return type.dtype == DType::kF16 ? CUDA_R_16F : type.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F;
}

// cuBLASLt is column-major, and reads a row-major matrix as its transpose. So c = a b is asked for as
// c' = b' a': its A is our b.
class Product {
 public:
  absl::Status Describe(const KernelSpec& spec) {
    const bool tf32 = spec.attrs.Has("tf32") && spec.inputs[0].dtype == DType::kF32;
    const cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = nullptr;
    RETURN_IF_ERROR(
        Check(cublasLtMatmulDescCreate(&operation, compute, CUDA_R_32F), "cublasLtMatmulDescCreate"));
    operation_.reset(operation);
    const ProductSeries series = ProductsOf(spec).series[0];
    if (series.count > INT_MAX)
      return Invalid("MatMul has a batch of ", series.count, " matrices, and on a GPU it may have ", INT_MAX);
    RETURN_IF_ERROR(SetTranspose(CUBLASLT_MATMUL_DESC_TRANSA, series.b.by_columns));
    RETURN_IF_ERROR(SetTranspose(CUBLASLT_MATMUL_DESC_TRANSB, series.a.by_columns));
    const auto count = static_cast<int32_t>(series.count);
    ASSIGN_OR_RETURN(a_, LayoutOf(series.a, count, TypeOf(spec.inputs[0])));
    ASSIGN_OR_RETURN(b_, LayoutOf(series.b, count, TypeOf(spec.inputs[1])));
    ASSIGN_OR_RETURN(c_, LayoutOf(series.result(), count, TypeOf(spec.outputs[0])));
    narrow_result_ = spec.outputs[0].dtype != DType::kF32;
    return absl::OkStatus();
  }

  // The heuristics assume 256-byte alignment, which kBufferAlignment gives.
  absl::Status ChooseAlgorithm(cublasLtHandle_t handle, uint64_t workspace_bytes) {
    cublasLtMatmulPreference_t preference = nullptr;
    RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate"));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      return Check(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value),
                   "cublasLtMatmulPreferenceSetAttribute");
    };
    RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
    // The other ways to split a sum add its parts in the result's type.
    if (narrow_result_) {
      RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
    }
    int found = 0;
    RETURN_IF_ERROR(Check(cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), b_.get(), a_.get(),
                                                         c_.get(), c_.get(), preference, 1, &choice_, &found),
                          "cublasLtMatmulAlgoGetHeuristic"));
    return found > 0 ? absl::OkStatus() : Failed("cuBLASLt has no algorithm for this product");
  }

  absl::Status Launch(CudaStream& stream, const KernelArgs& args) const {
    const float alpha = 1;
    const float beta = 0;
    void* c = args.outputs[0];
    return Check(cublasLtMatmul(stream.cublas().get(), operation_.get(), &alpha, args.inputs[1], b_.get(),
                                args.inputs[0], a_.get(), &beta, c, c_.get(), c, c_.get(), &choice_.algo,
                                args.workspace, choice_.workspaceSize, stream.get()),
                 "cublasLtMatmul");
  }

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static absl::StatusOr<MatrixLayout> LayoutOf(const DenseMatrix& matrix, int32_t count, cudaDataType type) {
    const int64_t runs = matrix.by_columns ? matrix.columns : matrix.rows;
    cublasLtMatrixLayout_t layout = nullptr;
    RETURN_IF_ERROR(Check(cublasLtMatrixLayoutCreate(&layout, type, matrix.pitch(), runs, matrix.pitch()),
                          "cublasLtMatrixLayoutCreate"));
    MatrixLayout owner(layout);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
      return Check(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof value),
                   "cublasLtMatrixLayoutSetAttribute");
    };
    if (count > 1) {
      RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count));
      RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.size()));
    }
    return owner;
  }

  absl::Status SetTranspose(cublasLtMatmulDescAttributes_t operand, bool transposed) {
    const int32_t value = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    return Check(cublasLtMatmulDescSetAttribute(operation_.get(), operand, &value, sizeof value),
                 "cublasLtMatmulDescSetAttribute");
  }

  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  MatrixLayout a_;
  MatrixLayout b_;
  MatrixLayout c_;
  bool narrow_result_ = false;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

absl::StatusOr<Launcher> PrepareMatMul(const Preparation& preparation) {
  if (HasEmptyInput(preparation.spec)) return ZeroOutput(preparation.spec);
  RETURN_IF_ERROR(EnsureHandle(preparation.stream));
  const auto product = std::make_shared<Product>();
  RETURN_IF_ERROR(product->Describe(preparation.spec));
  RETURN_IF_ERROR(product->ChooseAlgorithm(preparation.stream.cublas().get(), preparation.workspace_bytes));
  Launcher launcher = [product](CudaStream& stream, const KernelArgs& args) {
    return product->Launch(stream, args);
  };
  RETURN_IF_ERROR(TryOut(preparation, launcher));
  return launcher;
}

}  // namespace sluice::cuda
