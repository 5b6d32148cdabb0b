#include "kernels/cuda/runtime/trial.h"

#include <algorithm>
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

}  // namespace sluice::cuda
