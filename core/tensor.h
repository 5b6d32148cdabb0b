// Tensors, as users pass and receive them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace sluice {

// Models compute in all but kF64, which only files hold. Not every op takes the 16-bit floats.
enum class DType : uint8_t { kF32, kF64, kF16, kBF16, kI64, kI32, kU8, kBool };

int64_t SizeOf(DType dtype);
bool IsFloat(DType dtype);
std::string_view NameOf(DType dtype);  // "f32"

template <typename T>
consteval DType DTypeOf() {
  if constexpr (std::is_same_v<T, float>)
    return DType::kF32;
  else if constexpr (std::is_same_v<T, double>)
    return DType::kF64;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::kI64;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::kI32;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::kU8;
  else if constexpr (std::is_same_v<T, bool>)
    return DType::kBool;
  else
    static_assert(sizeof(T) == 0, "no DType has this C++ type");
}

using Shape = std::vector<int64_t>;

int64_t ElementCount(const Shape& shape);
std::string ToString(const Shape& shape);  // "[8,3,224,224]"

// A dense row-major array. Copies share their elements.
class Tensor {
 public:
  // An empty f32 vector.
  Tensor() = default;
  // Zeros.
  Tensor(DType dtype, Shape shape);
  // Uses the caller's memory. `data` keeps it alive, and must be aligned for `dtype`.
  Tensor(DType dtype, Shape shape, std::shared_ptr<void> data);

  // Likewise in the memory of a GPU, by its CUDA ordinal. Only steps and predictions on that GPU take it:
  // `data()` is null, and reading its elements throws std::invalid_argument.
  static Tensor OnGpu(int gpu, DType dtype, Shape shape, std::shared_ptr<void> data);

  // Copies `values`. Throws std::invalid_argument unless there is one for each element.
  template <typename T>
  static Tensor Of(Shape shape, const std::vector<T>& values) {
    return Copy(DTypeOf<T>(), std::move(shape), values.data(), values.size());
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return ElementCount(shape_); }
  int64_t bytes() const { return size() * SizeOf(dtype_); }
  void* data() const { return gpu_ ? nullptr : data_.get(); }
  std::optional<int> gpu() const { return gpu_; }
  void* gpu_data() const { return gpu_ ? data_.get() : nullptr; }

  // The elements. Throws std::invalid_argument if T is not the tensor's type; Cast converts.
  template <typename T>
  std::span<T> values() const {
    return {static_cast<T*>(DataAs(DTypeOf<T>())), static_cast<size_t>(size())};
  }
  // One element by its row-major index, whatever the type. Throws std::out_of_range.
  double At(int64_t index) const;

  // The values in another type; this same tensor if it has that type already.
  Tensor Cast(DType dtype) const;

  // With elements of its own, which may be written.
  Tensor Clone() const;

  // The same elements, marked so that Sluice refuses to write them. Copies keep the mark.
  Tensor AsReadOnly() const;
  bool read_only() const { return read_only_; }

 private:
  static Tensor Copy(DType dtype, Shape shape, const void* values, size_t count);
  void* DataAs(DType dtype) const;

  DType dtype_ = DType::kF32;
  bool read_only_ = false;
  std::optional<int> gpu_;
  Shape shape_{0};
  std::shared_ptr<void> data_;
};

using Tensors = std::map<std::string, Tensor>;
using Shapes = std::map<std::string, Shape>;

}  // namespace sluice
