// CUTLASS's grouped product as plain loops, which read the list of problems as they run.
#include <glog/logging.h>

#include "kernels/cuda/cutlass/grouped_gemm.h"
#include "kernels/cuda/device/geometry.h"
#include "test/gpu_sim/libraries/convolution.h"
#include "test/gpu_sim/libraries/library_work.h"

namespace sluice::cuda {
namespace {

char cutlass_kernels[32];  // Only their addresses count.

const void* KernelOf(const GroupedGemm& gemm) {
  CHECK(gemm.a_by_columns ? !gemm.b_by_columns : !gemm.f32_result);
  return &cutlass_kernels[gemm.bf16 * 8 + gemm.a_by_columns * 4 + gemm.b_by_columns * 2 + gemm.f32_result];
}

void MultiplyProblem(const GroupedGemm& gemm, const Problems& problems, int index) {
  const auto [rows, columns, depth] = problems.sizes()[index];
  CHECK_GT(depth, 0);
  const auto place = [&](Problems::Matrix matrix, int64_t run, int64_t along) {
    void* data = const_cast<void*>(problems.addresses(matrix)[index]);
    const int64_t pitch = problems.pitches(matrix)[index];
    CHECK(reinterpret_cast<uintptr_t>(data) % 16 == 0 && pitch % 8 == 0);
    const bool wide = gemm.f32_result && matrix >= Problems::kTerm;
    return std::pair(gpu_sim::Floats{data, wide        ? FloatFormat::kF32
                                           : gemm.bf16 ? FloatFormat::kBF16
                                                       : FloatFormat::kF16},
                     run * pitch + along);
  };
  const auto read = [&](Problems::Matrix matrix, int64_t row, int64_t column, bool by_columns) {
    const auto [elements, offset] = by_columns ? place(matrix, column, row) : place(matrix, row, column);
    return elements.Read(offset);
  };
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      double sum = gemm.adds ? read(Problems::kTerm, row, column, false) : 0;
      for (int k = 0; k < depth; ++k)
        sum +=
            read(Problems::kA, row, k, gemm.a_by_columns) * read(Problems::kB, k, column, gemm.b_by_columns);
      const auto [elements, offset] = place(Problems::kResult, row, column);
      elements.Write(offset, sum);
    }
  }
}

}  // namespace

int GroupedGemm::Load() const {
  const gpu_sim::Call machine;
  machine->Load(machine->CurrentGpu("loading CUTLASS"), KernelOf(*this), "CUTLASS");
  return kSummingBlocks;
}

int GroupedGemm::Launch(const Problems& problems, int /*blocks*/, CUstream_st* stream) const {
  const gpu_sim::Call machine;
  machine->Load(machine->CurrentGpu("launching CUTLASS"), KernelOf(*this), "CUTLASS");
  const auto compute = [gemm = *this, problems] {
    for (int index = 0; index < problems.count; ++index) MultiplyProblem(gemm, problems, index);
  };
  SubmitLibraryWork(
      *machine, stream,
      {.name = "CUTLASS", .accesses = gpu_sim::OpScope::Current()->operands, .compute = compute},
      {.tensor_cores = true});
  return 0;
}

}  // namespace sluice::cuda
