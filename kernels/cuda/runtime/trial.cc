#include "kernels/cuda/runtime/trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace sluice::cuda {
namespace {

// So many values are drawn for an input, and then repeated. A prime, so that its rows differ.
constexpr int64_t kDrawn = 4093;

int64_t RoomFor(int64_t bytes) { return RoundUp(bytes, kBufferAlignment); }

int64_t RoomFor(const std::vector<TensorType>& types) {
  int64_t bytes = 0;
  for (const TensorType& type : types) bytes += RoomFor(type.bytes());
  return bytes;
}

// Advances `next` past them.
std::vector<void*> LayOut(const std::vector<TensorType>& types, char*& next) {
  std::vector<void*> addresses(types.size());
  for (size_t i = 0; i < types.size(); ++i)
    addresses[i] = std::exchange(next, next + RoomFor(types[i].bytes()));
  return addresses;
}

}  // namespace

absl::StatusOr<Trial> Trial::Create(const Preparation& preparation) {
  const KernelSpec& spec = preparation.spec;
  const int64_t bytes = RoomFor(spec.inputs) + RoomFor(spec.outputs) + RoomFor(preparation.workspace_bytes);
  void* memory = nullptr;
  RETURN_IF_ERROR(
      Check(cudaMalloc(&memory, bytes), absl::StrCat("allocating ", FormatBytes(bytes), " for a trial run")));
  Trial trial(preparation);
  char* next = static_cast<char*>(memory);
  trial.memory_.reset(next);
  trial.inputs_ = LayOut(spec.inputs, next);
  trial.outputs_ = LayOut(spec.outputs, next);
  trial.workspace_ = next;
  RETURN_IF_ERROR(preparation.stream.Zero(memory, RoomFor(spec.inputs)));
  return trial;
}

absl::Status Trial::RandomizeInputs() const {
  CudaStream& stream = preparation_.stream;
  ASSIGN_OR_RETURN(const Memory drawn,
                   preparation_.device->Allocate(kDrawn * sizeof(float), MemoryKind::kHost));
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): every candidate is to get the same.
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const TensorType& type = preparation_.spec.inputs[i];
    if (!IsFloat(type.dtype) || type.dtype == DType::kF64) continue;
    WithElement(FormatOf(type.dtype), [&]<typename T>(T) {
      std::generate_n(static_cast<T*>(drawn.get()), kDrawn, [&] { return Narrow<T>(uniform(random)); });
    });
    char* const input = static_cast<char*>(inputs_[i]);
    int64_t filled = std::min(kDrawn * SizeOf(type.dtype), type.bytes());
    RETURN_IF_ERROR(stream.Copy(input, drawn.get(), filled));
    for (; filled < type.bytes(); filled *= 2)
      RETURN_IF_ERROR(stream.Copy(input + filled, input, std::min(filled, type.bytes() - filled)));
    RETURN_IF_ERROR(stream.Synchronize());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> Trial::EndsOfOutputs(const Launcher& launcher, int64_t most) const {
  CudaStream& stream = preparation_.stream;
  struct End {
    DType dtype;
    char* start;
    int64_t count;
  };
  std::vector<End> ends;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const TensorType& type = preparation_.spec.outputs[i];
    if (!IsFloat(type.dtype)) continue;
    const int64_t count = std::min(type.size(), most);
    for (const int64_t first : {int64_t{0}, type.size() - count})
      ends.push_back({type.dtype, static_cast<char*>(outputs_[i]) + first * SizeOf(type.dtype), count});
  }
  // Or a kernel that wrote nothing would pass with the other's results.
  for (const auto& [dtype, start, count] : ends) RETURN_IF_ERROR(stream.Zero(start, count * SizeOf(dtype)));
  RETURN_IF_ERROR(launcher(stream, args()));
  ASSIGN_OR_RETURN(const Memory copy,
                   preparation_.device->Allocate(most * SizeOf(DType::kF64), MemoryKind::kHost));
  std::vector<Tensor> all;
  for (const End& end : ends) {
    RETURN_IF_ERROR(stream.Copy(copy.get(), end.start, end.count * SizeOf(end.dtype)));
    RETURN_IF_ERROR(stream.Synchronize());
    const Tensor values(end.dtype, {end.count});
    std::memcpy(values.data(), copy.get(), values.bytes());
    all.push_back(values.Cast(DType::kF32));
  }
  return all;
}

absl::Status CheckAlike(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual,
                        double slack) {
  for (size_t end = 0; end < expected.size(); ++end) {
    const std::span<float> trusted_values = expected[end].values<float>();
    float largest = 0;
    for (const float value : trusted_values)
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    const auto [right, wrong] =
        std::ranges::mismatch(trusted_values, actual[end].values<float>(), [&](float a, float b) {
          return a == b || std::abs(a - b) <= slack * largest || (std::isnan(a) && std::isnan(b));
        });
    if (right != trusted_values.end()) return Failed("it gives ", *wrong, " in place of ", *right);
  }
  return absl::OkStatus();
}

}  // namespace sluice::cuda
