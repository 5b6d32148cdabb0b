// cuBLASLt's product of strided batches of column-major matrices, with its epilogues, as plain loops.
#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>

#include "test/gpu_sim/libraries/convolution.h"
#include "test/gpu_sim/libraries/library_work.h"

using sluice::FloatFormat;
using sluice::gpu_sim::Access;
using sluice::gpu_sim::Call;
using sluice::gpu_sim::Floats;

struct cublasLtContext {
  int gpu;
};

namespace {

struct Matrix {
  int64_t rows;
  int64_t columns;
  int64_t leading;  // From one column to the next.
  FloatFormat format;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  Access At(const Floats& elements, bool writes) const {
    return {elements.data, ((batch - 1) * batch_stride + (columns - 1) * leading + rows) * elements.width(),
            writes};
  }
};

struct Operation {
  bool tf32 = false;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* aux = nullptr;
  int64_t aux_leading = 0;

  // The epilogues' numbers are sums of their parts'.
  bool Has(cublasLtEpilogue_t part) const { return (epilogue & part) == static_cast<uint32_t>(part); }
  bool sums() const { return Has(CUBLASLT_EPILOGUE_BGRADA) || Has(CUBLASLT_EPILOGUE_BGRADB); }
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

// op(X), by its steps from row to row and from column to column.
struct View {
  View(const Matrix& matrix, int32_t transpose)
      : rows(matrix.rows), columns(matrix.columns), across(matrix.leading), next(matrix.batch_stride) {
    if (transpose == CUBLAS_OP_N) return;
    std::swap(rows, columns);
    std::swap(down, across);
  }
  int64_t rows;
  int64_t columns;
  int64_t down = 1;
  int64_t across;
  int64_t next;  // From one matrix of the batch to the next.
};

double Gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// D = epilogue(alpha op(A) op(B) + beta C). C, the bias and the auxiliary matrix have D's type.
struct Product {
  double Finish(double sum, int64_t row, int64_t column) const {
    if (operation.Has(CUBLASLT_EPILOGUE_BIAS)) sum += Floats{operation.bias, d.format}.Read(row);
    if (operation.Has(CUBLASLT_EPILOGUE_GELU_AUX))
      Floats{operation.aux, d.format}.Write(row + column * operation.aux_leading, sum);
    // Nothing promises that a NaN survives.
    if (operation.Has(CUBLASLT_EPILOGUE_RELU)) return std::fmax(sum, 0.0);
    return operation.Has(CUBLASLT_EPILOGUE_GELU) ? Gelu(sum) : sum;
  }

  int64_t bias_size() const { return operation.Has(CUBLASLT_EPILOGUE_BGRADB) ? d.columns : d.rows; }

  void SumOperand() const {
    const bool of_a = operation.Has(CUBLASLT_EPILOGUE_BGRADA);
    for (int64_t i = 0; i < bias_size(); ++i) {
      double sum = 0;
      for (int64_t k = 0; k < a.columns; ++k)
        sum += of_a ? left.Read(i * a.down + k * a.across) : right.Read(k * b.down + i * b.across);
      Floats{operation.bias, d.format}.Write(i, sum);
    }
  }

  void operator()() const {
    for (int64_t matrix = 0; matrix < d.batch; ++matrix) {
      for (int64_t column = 0; column < d.columns; ++column) {
        for (int64_t row = 0; row < d.rows; ++row) {
          double sum = 0;
          for (int64_t k = 0; k < a.columns; ++k) {
            sum += left.Read(matrix * a.next + row * a.down + k * a.across) *
                   right.Read(matrix * b.next + k * b.down + column * b.across);
          }
          sum = alpha * sum +
                (beta == 0 ? 0 : beta * term.Read(matrix * c.batch_stride + row + column * c.leading));
          result.Write(matrix * d.batch_stride + row + column * d.leading, Finish(sum, row, column));
        }
      }
    }
    if (operation.sums()) SumOperand();
  }

  Operation operation;
  View a, b;
  Matrix c, d;
  Floats left, right, term, result;
  float alpha, beta;
};

// By the rules in cublasLt.h.
bool IsComplete(const Operation& operation, const Matrix& d) {
  if ((operation.Has(CUBLASLT_EPILOGUE_BIAS) || operation.sums()) && operation.bias == nullptr) return false;
  return !operation.Has(CUBLASLT_EPILOGUE_GELU_AUX) ||
         (operation.aux != nullptr && operation.aux_leading % 8 == 0 && operation.aux_leading >= d.rows);
}

// The simulated descriptors live behind cuBLASLt's handles.
template <typename T>
T& As(void* handle) {
  return *static_cast<T*>(handle);
}

template <typename Handle, typename T>
cublasStatus_t Make(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Destroy(void* handle) {
  delete &As<T>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Assign(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof attribute) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "the simulated cuBLASLt refused"; }

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const Call machine;
  const int gpu = machine->CurrentGpu("cublasLtCreate");
  machine->Stall(gpu, "cublasLtCreate");
  return Make(handle, cublasLtContext{gpu});
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy<cublasLtContext>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  static const std::map<cudaDataType, FloatFormat> kFormats{
      {CUDA_R_32F, FloatFormat::kF32}, {CUDA_R_16F, FloatFormat::kF16}, {CUDA_R_16BF, FloatFormat::kBF16}};
  const Matrix matrix{static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading, kFormats.at(type)};
  if (rows == 0 || columns == 0 || leading < matrix.rows) return CUBLAS_STATUS_INVALID_VALUE;
  return Make(layout, matrix);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return Destroy<Matrix>(layout); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name, const void* value,
                                                size_t bytes) {
  Matrix& matrix = As<Matrix>(layout);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return Assign(matrix.batch, value, bytes);
  if (name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return Assign(matrix.batch_stride, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if ((compute != CUBLAS_COMPUTE_32F && !tf32) || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return Make(operation, Operation{tf32});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  Call()->Unload(operation);
  return Destroy<Operation>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name, const void* value,
                                              size_t bytes) {
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return Assign(As<Operation>(operation).transpose_a, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return Assign(As<Operation>(operation).transpose_b, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return Assign(As<Operation>(operation).epilogue, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return Assign(As<Operation>(operation).bias, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER)
    return Assign(As<Operation>(operation).aux, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD)
    return Assign(As<Operation>(operation).aux_leading, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Make(preference, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return Assign(As<Preference>(preference).reductions, value, bytes);
  if (name != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return CUBLAS_STATUS_NOT_SUPPORTED;
  return Assign(As<Preference>(preference).workspace_bytes, value, bytes);
}

// There are four algorithms, and each takes all the workspace that it may.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a_layout,
                                              cublasLtMatrixLayout_t b_layout,
                                              cublasLtMatrixLayout_t /*c_layout*/,
                                              cublasLtMatrixLayout_t d_layout,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  const View a(As<Matrix>(a_layout), As<Operation>(operation).transpose_a);
  const View b(As<Matrix>(b_layout), As<Operation>(operation).transpose_b);
  const Matrix& d = As<Matrix>(d_layout);
  if (a.rows != d.rows || b.columns != d.columns || a.columns != b.rows) return CUBLAS_STATUS_INVALID_VALUE;
  if (As<Matrix>(a_layout).batch != d.batch || As<Matrix>(b_layout).batch != d.batch)
    return CUBLAS_STATUS_INVALID_VALUE;
  // The combinations of types that cuBLASLt's manual lists.
  const FloatFormat format = As<Matrix>(a_layout).format;
  if (As<Matrix>(b_layout).format != format || (d.format != format && d.format != FloatFormat::kF32) ||
      (As<Operation>(operation).tf32 && format != FloatFormat::kF32)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  // The loops below would hide it.
  if (d.format != FloatFormat::kF32 &&
      As<Preference>(preference).reductions != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
    Call()->Report(sluice::gpu_sim::FaultKind::kMisuse, "a product may add parts of its sums in 16 bits");
  if (!IsComplete(As<Operation>(operation), d)) return CUBLAS_STATUS_INVALID_VALUE;
  const bool refused =
      As<Operation>(operation).epilogue != CUBLASLT_EPILOGUE_DEFAULT && Call()->options().refuses_fusion;
  *found = refused ? 0 : std::min(wanted, 4);
  for (int place = 0; place < *found; ++place) {
    results[place] = {.workspaceSize = As<Preference>(preference).workspace_bytes,
                      .state = CUBLAS_STATUS_SUCCESS};
    results[place].algo.data[0] = results[place].workspaceSize;
    results[place].algo.data[1] = place;
  }
  return CUBLAS_STATUS_SUCCESS;
}

// An algorithm's number is its place, and its other settings are 0.
cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t name, void* value,
                                                    size_t bytes, size_t* written) {
  const bool narrow =
      name == CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID || name == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
  *written = narrow ? sizeof(uint16_t) : sizeof(uint32_t);
  if (bytes != *written) return CUBLAS_STATUS_INVALID_VALUE;
  const uint64_t setting = name == CUBLASLT_ALGO_CONFIG_ID ? algorithm->data[1] : 0;
  std::memcpy(value, &setting, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  if (workspace_bytes < algorithm->data[0]) return CUBLAS_STATUS_NOT_SUPPORTED;
  const Operation& how = As<Operation>(operation);
  const Matrix& a = As<Matrix>(a_layout);
  const Matrix& b = As<Matrix>(b_layout);
  const Matrix& c = As<Matrix>(c_layout);
  const Matrix& d = As<Matrix>(d_layout);
  const Product product{.operation = how,
                        .a = View(a, how.transpose_a),
                        .b = View(b, how.transpose_b),
                        .c = c,
                        .d = d,
                        .left = {const_cast<void*>(a_data), a.format, how.tf32},
                        .right = {const_cast<void*>(b_data), b.format, how.tf32},
                        .term = {const_cast<void*>(c_data), c.format},
                        .result = {d_data, d.format},
                        .alpha = *static_cast<const float*>(alpha),
                        .beta = *static_cast<const float*>(beta)};
  std::vector<Access> accesses{a.At(product.left, false),
                               b.At(product.right, false),
                               d.At(product.result, true),
                               {workspace, static_cast<int64_t>(workspace_bytes), true}};
  if (product.beta != 0) accesses.push_back(c.At(product.term, false));
  if (how.Has(CUBLASLT_EPILOGUE_BIAS) || how.sums())
    accesses.push_back({how.bias, product.bias_size() * product.result.width(), how.sums()});
  if (how.Has(CUBLASLT_EPILOGUE_GELU_AUX))
    accesses.push_back(Matrix{d.rows, d.columns, how.aux_leading, d.format}.At({how.aux, d.format}, true));

  // Engines for tensor cores move at least four bytes at a time.
  const bool aligned = a.leading * product.left.width() % 4 == 0 &&
                       b.leading * product.right.width() % 4 == 0 &&
                       d.leading * product.result.width() % 4 == 0;

  const Call machine;
  machine->ExpectGpu(handle->gpu, "cublasLtMatmul");
  machine->Load(handle->gpu, operation, "a cuBLASLt kernel");
  SubmitLibraryWork(*machine, stream,
                    sluice::gpu_sim::Work{.name = "cublasLtMatmul", .accesses = accesses, .compute = product},
                    {.place = static_cast<int64_t>(algorithm->data[1]),
                     .tensor_cores = aligned && (how.tf32 || a.format != FloatFormat::kF32),
                     .epilogue = how.epilogue != CUBLASLT_EPILOGUE_DEFAULT});
  return CUBLAS_STATUS_SUCCESS;
}
