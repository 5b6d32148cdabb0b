// Products whose rows choose their matrices. The rows are first gathered by matrix, as f32. Threads then take
// blocks of the results as they come free, since only a launch knows how large each product is. No sum is
// divided, so results do not depend on the threads.
#include <atomic>
#include <cstring>
#include <numeric>

#include "core/ops/ops.h"
#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/shared/routing.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kRoutedSide = 256;
static_assert(kRoutedSide * kRoutedSide <= kPackedFloats);
// So many rows share each packing of the right operand.
constexpr int64_t kRoutedRows = 160 * kTileRows;

class RoutedKernel final : public CpuKernel {
 public:
  RoutedKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        routes_(RoutesOf(spec)),
        outer_(spec.op == &ops::kRoutedOuterProducts),
        transposed_(spec.attrs.As<ops::Transposes>().b),
        types_{spec.inputs[0].dtype, spec.inputs[1].dtype, spec.outputs[0].dtype},
        width_(spec.inputs[0].shape.back()),
        columns_(spec.outputs[0].shape.back()),
        strip_(EvenBlock(std::max<int64_t>(columns_, 1), kRoutedSide, code().gemm->panel_width)),
        starts_(Reserve<int64_t>(routes_.matrices + 3)),
        order_(Reserve<int64_t>(routes_.rows)),
        left_(Reserve<float>(routes_.rows * SkewedStride(width_))),
        right_(Reserve<float>(outer_ ? routes_.rows * SkewedStride(columns_) : 0)),
        packed_(Reserve<float>(kRoutedSide * strip_, context.threads)),
        widened_(Reserve<float>(!outer_ && types_[1] != DType::kF32 ? kRoutedSide * kRoutedSide : 0,
                                context.threads)),
        sums_(Reserve<float>(kRoutedRows * strip_, context.threads)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    SortRows(args);
    const int64_t* starts = starts_.In(args);
    const int threads = context().threads;
    context().Parallel(threads, [&](int part) {
      const Range rows = ShareOf(starts[routes_.matrices], threads, part);
      GatherRows(args, 0, rows, width_, left_.In(args));
      if (outer_) GatherRows(args, 1, rows, columns_, right_.In(args));
      if (!outer_) ClearUnrouted(args, ShareOf(routes_.rows - starts[routes_.matrices], threads, part));
    });
    std::atomic<int64_t> next = 0;
    context().Parallel(threads, [&](int part) {
      int64_t own = next++;
      int64_t block = 0;
      for (int64_t matrix = 0; matrix < routes_.matrices; ++matrix) {
        const Range chosen{starts[matrix], starts[matrix + 1] - starts[matrix]};
        const Range all = outer_ ? Range{0, width_} : chosen;
        if (all.size == 0) continue;
        ForEachBlock(all, EvenBlock(all.size, kRoutedRows, kTileRows), [&](Range rows) {
          ForEachBlock({0, columns_}, strip_, [&](Range columns) {
            if (block++ != own) return;
            Multiply(args, part, matrix, rows, columns, outer_ ? chosen : Range{0, width_});
            own = next++;
          });
        });
      }
    });
    return absl::OkStatus();
  }

 private:
  // Matrix m then has the rows from order[starts[m]] on. Those that choose none come last.
  void SortRows(const KernelArgs& args) const {
    const auto* choices = Input<int64_t>(args, 2);
    int64_t* starts = starts_.In(args);
    std::fill_n(starts, routes_.matrices + 3, 0);
    for (int64_t row = 0; row < routes_.rows; ++row) ++starts[routes_.MatrixOf(row, choices[row]) + 2];
    std::partial_sum(starts, starts + routes_.matrices + 3, starts);
    for (int64_t row = 0; row < routes_.rows; ++row)
      order_.In(args)[starts[routes_.MatrixOf(row, choices[row]) + 1]++] = row;
  }

  void ReadAsFloats(const KernelArgs& args, size_t input, int64_t first, int64_t count, float* to) const {
    const std::byte* from = Input<std::byte>(args, input) + first * SizeOf(types_[input]);
    if (types_[input] == DType::kF32)
      std::memcpy(to, from, count * sizeof(float));
    else
      code().elements->load(types_[input])(to, from, from, from, count);
  }

  void GatherRows(const KernelArgs& args, size_t input, Range rows, int64_t length, float* to) const {
    for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row)
      ReadAsFloats(args, input, order_.In(args)[row] * length, length, to + row * SkewedStride(length));
  }

  std::byte* ResultAt(const KernelArgs& args, int64_t row, int64_t column) const {
    return Output<std::byte>(args) + (row * columns_ + column) * SizeOf(types_[2]);
  }

  void ClearUnrouted(const KernelArgs& args, Range rows) const {
    const int64_t* unrouted = order_.In(args) + starts_.In(args)[routes_.matrices];
    for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row)
      std::memset(ResultAt(args, unrouted[row], 0), 0, columns_ * SizeOf(types_[2]));
  }

  Panels PackRight(const KernelArgs& args, int part, int64_t matrix, Range depth, Range columns) const {
    const Panels panels{packed_.In(args, part), columns.size, depth.size * code().gemm->panel_width};
    const auto pack = transposed_ ? code().gemm->pack_transposed : code().gemm->pack;
    const auto [runs, run] = transposed_ ? std::pair(columns, depth) : std::pair(depth, columns);
    const int64_t pitch = outer_ ? SkewedStride(columns_) : transposed_ ? width_ : columns_;
    const int64_t first = (outer_ ? 0 : matrix * width_ * columns_) + runs.begin * pitch + run.begin;
    if (outer_ || types_[1] == DType::kF32) {
      pack((outer_ ? right_.In(args) : Input(args, 1)) + first, pitch, {0, depth.size}, panels);
      return panels;
    }
    float* wide = widened_.In(args, part);
    for (int64_t i = 0; i < runs.size; ++i)
      ReadAsFloats(args, 1, first + i * pitch, run.size, wide + i * run.size);
    pack(wide, run.size, {0, depth.size}, panels);
    return panels;
  }

  void Multiply(const KernelArgs& args, int part, int64_t matrix, Range rows, Range columns,
                Range terms) const {
    const int64_t pitch = SkewedStride(width_);
    const int64_t row_stride = outer_ ? 1 : pitch;
    const int64_t depth_stride = outer_ ? pitch : 1;
    Destination sums{sums_.In(args, part), columns.size};
    const auto add_terms = [&](Range depth) {
      const float* left = left_.In(args) + rows.begin * row_stride + depth.begin * depth_stride;
      MultiplyRows(code(), {left, rows.size, depth.size, row_stride, depth_stride},
                   PackRight(args, part, matrix, depth, columns), sums);
      sums.accumulate = true;
    };
    if (terms.size == 0)
      std::fill_n(sums.data, rows.size * columns.size, 0);
    else
      ForEachBlock(terms, EvenBlock(terms.size, kRoutedSide), add_terms);
    for (int64_t i = 0; i < rows.size; ++i) {
      const int64_t row = rows.begin + i;
      std::byte* to = ResultAt(args, outer_ ? matrix * width_ + row : order_.In(args)[row], columns.begin);
      const float* from = sums.data + i * columns.size;
      if (types_[2] == DType::kF32)
        std::memcpy(to, from, columns.size * sizeof(float));
      else
        code().elements->store(types_[2])(to, from, from, from, columns.size);
    }
  }

  Routes routes_;
  bool outer_;
  bool transposed_;
  DType types_[3];  // Of the two operands and the result.
  int64_t width_;   // Of the first operand's rows.
  int64_t columns_;
  int64_t strip_;
  Scratch<int64_t> starts_;
  Scratch<int64_t> order_;
  Scratch<float> left_;
  Scratch<float> right_;
  Scratch<float> packed_;
  Scratch<float> widened_;
  Scratch<float> sums_;
};

const KernelEntry kRoutedMatMulEntry(ops::kRoutedMatMul, Make<RoutedKernel>);
const KernelEntry kRoutedOuterProductsEntry(ops::kRoutedOuterProducts, Make<RoutedKernel>);

}  // namespace
}  // namespace sluice::cpu
