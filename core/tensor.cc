#include "core/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/half.h"

namespace sluice {
namespace {

// Calls `visit` with a zero of the C++ type that stores `dtype`.
template <typename Visitor>
auto WithType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kF32:
      return visit(float{});
    case DType::kF64:
      return visit(double{});
    case DType::kF16:
      return visit(_Float16{});
    case DType::kBF16:
      return visit(BFloat{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kU8:
    case DType::kBool:  // Read as a byte, since a file may hold any value there.
      break;
  }
  return visit(uint8_t{});
}

// Integers stay exact; every float type fits a double.
template <typename T>
auto Exactly(T value) {
  if constexpr (std::is_integral_v<T>)
    return static_cast<int64_t>(value);
  else if constexpr (std::is_same_v<T, BFloat>)
    return static_cast<double>(Widen(value));
  else
    return static_cast<double>(value);
}

template <typename To, typename Wide>
To StoredAs(Wide value) {
  if constexpr (std::is_same_v<To, BFloat>) {
    return Narrow<BFloat>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<Wide>) {
    return static_cast<To>(std::isnan(value) ? 0 : static_cast<int64_t>(std::clamp(value, -9.2e18, 9.2e18)));
  } else {
    return static_cast<To>(value);
  }
}

void RequireValidShape(const Shape& shape) {
  int64_t bytes = sizeof(int64_t);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      throw std::invalid_argument(absl::StrCat("no tensor can have the shape ", ToString(shape)));
    }
  }
}

}  // namespace

int64_t SizeOf(DType dtype) {
  return WithType(dtype, [](auto zero) { return static_cast<int64_t>(sizeof(zero)); });
}

bool IsFloat(DType dtype) { return dtype <= DType::kBF16; }

std::string_view NameOf(DType dtype) {
  constexpr std::string_view kNames[] = {"f32", "f64", "f16", "bf16", "i64", "i32", "u8", "bool"};
  return kNames[static_cast<size_t>(dtype)];
}

int64_t ElementCount(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string ToString(const Shape& shape) { return absl::StrCat("[", absl::StrJoin(shape, ","), "]"); }

Tensor::Tensor(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  RequireValidShape(shape_);
  // Words, for their alignment.
  data_ = std::make_shared<int64_t[]>(bytes() / sizeof(int64_t) + 1);
}

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<void> data)
    : dtype_(dtype), shape_(std::move(shape)), data_(std::move(data)) {
  RequireValidShape(shape_);
}

Tensor Tensor::OnGpu(int gpu, DType dtype, Shape shape, std::shared_ptr<void> data) {
  Tensor tensor(dtype, std::move(shape), std::move(data));
  tensor.gpu_ = gpu;
  return tensor;
}

Tensor Tensor::Copy(DType dtype, Shape shape, const void* values, size_t count) {
  Tensor tensor(dtype, std::move(shape));
  if (static_cast<int64_t>(count) != tensor.size()) {
    throw std::invalid_argument(absl::StrCat("a tensor of shape ", ToString(tensor.shape()), " needs ",
                                             tensor.size(), " values, not ", count));
  }
  if (count > 0) std::memcpy(tensor.data(), values, tensor.bytes());
  return tensor;
}

void* Tensor::DataAs(DType dtype) const {
  if (gpu_) throw std::invalid_argument(absl::StrCat("a tensor on GPU ", *gpu_, " was read by the host"));
  if (dtype != dtype_) {
    throw std::invalid_argument(absl::StrCat("a tensor of ", NameOf(dtype_), " was read as ", NameOf(dtype)));
  }
  return data();
}

double Tensor::At(int64_t index) const {
  if (index < 0 || index >= size()) {
    throw std::out_of_range(absl::StrCat("a tensor of shape ", ToString(shape_), " has no element ", index));
  }
  return WithType(dtype_, [&]<typename T>(T) {
    return static_cast<double>(Exactly(static_cast<const T*>(DataAs(dtype_))[index]));
  });
}

Tensor Tensor::Clone() const { return Copy(dtype_, shape_, DataAs(dtype_), size()); }

Tensor Tensor::AsReadOnly() const {
  Tensor marked = *this;
  marked.read_only_ = true;
  return marked;
}

Tensor Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, shape_);
  const int64_t count = size();
  WithType(dtype_, [&]<typename From>(From) {
    const auto* from = static_cast<const From*>(DataAs(dtype_));
    WithType(dtype, [&]<typename To>(To) {
      auto* to = static_cast<To*>(result.data());
      for (int64_t i = 0; i < count; ++i) {
        const auto value = Exactly(from[i]);
        to[i] = dtype == DType::kBool ? StoredAs<To>(int64_t{value != 0}) : StoredAs<To>(value);
      }
    });
  });
  return result;
}

}  // namespace sluice
