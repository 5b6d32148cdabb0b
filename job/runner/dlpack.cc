#include "job/dlpack.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/backend/tensor_type.h"
#include "core/base/status.h"

namespace sluice {
namespace {

struct TypeCode {
  DType dtype;
  DLDataTypeCode code;
};

constexpr std::array<TypeCode, 8> kTypeCodes{{{DType::kF32, kDLFloat},
                                              {DType::kF64, kDLFloat},
                                              {DType::kF16, kDLFloat},
                                              {DType::kBF16, kDLBfloat},
                                              {DType::kI64, kDLInt},
                                              {DType::kI32, kDLInt},
                                              {DType::kU8, kDLUInt},
                                              {DType::kBool, kDLBool}}};

absl::StatusOr<DType> DTypeOf(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * SizeOf(dtype) && type.lanes == 1) return dtype;
  }
  return Invalid("the DLPack tensor has the type code ", int{type.code}, " with ", int{type.bits},
                 " bits and ", type.lanes, " lanes, but must be f32, f64, f16, bf16, i64, i32, u8 or bool");
}

absl::StatusOr<Shape> ShapeOf(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr))
    return Invalid("the DLPack tensor has ", tensor.ndim, " axes, but no shape");
  Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  int64_t bytes = sizeof(int64_t);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      return Invalid("the DLPack tensor has the shape ", ToString(shape), ", which no tensor can have");
  }
  if (tensor.strides == nullptr || ElementCount(shape) == 0) return shape;
  const Shape strides(tensor.strides, tensor.strides + tensor.ndim);
  const Shape dense = TensorType{DType::kU8, shape}.strides();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 || strides[axis] == dense[axis]) continue;
    return Invalid("the DLPack tensor ", ToString(shape), " has the strides ", ToString(strides),
                   ", but must be dense and row-major, with ", ToString(dense), "; make it contiguous first");
  }
  return shape;
}

absl::StatusOr<Tensor> View(const DLTensor& tensor, const std::shared_ptr<void>& owner) {
  const DLDeviceType device = tensor.device.device_type;
  if (device != kDLCPU && device != kDLCUDA && device != kDLCUDAHost && device != kDLCUDAManaged) {
    return Invalid("the DLPack tensor is on a device of type ", int{device},
                   ", but must be in the CPU's memory or in CUDA's");
  }
  ASSIGN_OR_RETURN(const DType dtype, DTypeOf(tensor.dtype));
  ASSIGN_OR_RETURN(const Shape shape, ShapeOf(tensor));
  if (ElementCount(shape) == 0) return Tensor(dtype, shape);
  if (tensor.data == nullptr) return Invalid("the DLPack tensor ", ToString(shape), " has no data");
  void* first = static_cast<char*>(tensor.data) + tensor.byte_offset;
  if (reinterpret_cast<uintptr_t>(first) % SizeOf(dtype) != 0) {
    return Invalid("the DLPack tensor of ", NameOf(dtype), " begins at an address that is no multiple of ",
                   SizeOf(dtype));
  }
  if (device == kDLCUDA) return Tensor::OnGpu(tensor.device.device_id, dtype, shape, {owner, first});
  return Tensor(dtype, shape, {owner, first});
}

template <typename Managed>
absl::StatusOr<std::shared_ptr<void>> TakeOver(Managed* managed) {
  if (managed == nullptr) return Invalid("the DLPack tensor is a null pointer");
  return std::shared_ptr<void>(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
}

template <typename Managed>
Managed* Lend(const Tensor& tensor) {
  struct Loan {
    Tensor tensor;
    Shape shape;
    Shape strides;
    Managed managed;
  };
  auto* loan = new Loan{tensor, tensor.shape(), TensorType{tensor.dtype(), tensor.shape()}.strides(), {}};
  const DLDataTypeCode code = std::ranges::find(kTypeCodes, tensor.dtype(), &TypeCode::dtype)->code;
  loan->managed.dl_tensor = {
      .data = tensor.size() == 0 ? nullptr
              : tensor.gpu()     ? tensor.gpu_data()
                                 : tensor.data(),
      .device = {tensor.gpu() ? kDLCUDA : kDLCPU, tensor.gpu().value_or(0)},
      .ndim = static_cast<int32_t>(loan->shape.size()),
      .dtype = {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(tensor.dtype())), 1},
      .shape = loan->shape.data(),
      .strides = loan->strides.data()};
  loan->managed.manager_ctx = loan;
  loan->managed.deleter = [](Managed* self) { delete static_cast<Loan*>(self->manager_ctx); };
  return &loan->managed;
}

}  // namespace

absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed) {
  ASSIGN_OR_RETURN(const std::shared_ptr<void> owner, TakeOver(managed));
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return Invalid("the DLPack tensor is of version ", managed->version.major, ", but must be of version ",
                   DLPACK_MAJOR_VERSION);
  }
  ASSIGN_OR_RETURN(const Tensor tensor, View(managed->dl_tensor, owner));
  return (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 ? tensor.AsReadOnly() : tensor;
}

absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed) {
  ASSIGN_OR_RETURN(const std::shared_ptr<void> owner, TakeOver(managed));
  return View(managed->dl_tensor, owner);
}

DLManagedTensorVersioned* ToDLPack(const Tensor& tensor) {
  auto* managed = Lend<DLManagedTensorVersioned>(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = tensor.read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  return managed;
}

DLManagedTensor* ToUnversionedDLPack(const Tensor& tensor) {
  return Lend<DLManagedTensor>(tensor.read_only() ? tensor.Clone() : tensor);
}

}  // namespace sluice
