// A thread loads all of its packs, computes each value for all of them in registers, and only then stores.
#include "kernels/cuda/ops/chain_source.h"

#include "absl/strings/substitute.h"
#include "kernels/cuda/ops/source_text.h"

namespace sluice::cuda {
namespace {

constexpr std::string_view kChainCommon = R"(
constexpr int kLanes = $0, kAcross = $1, kSlots = $2;
constexpr bool kAlongRows = $3;
constexpr int kDown = kThreads / kAcross, kColumnSlots = kAlongRows ? kSlots : 1;
#define SLOTS _Pragma("unroll") for (int s = 0; s < kSlots; ++s)
#define EACH SLOTS _Pragma("unroll") for (int i = 0; i < kLanes; ++i)

__device__ __forceinline__ float SumOverRow(float value) {
#pragma unroll
  for (int distance = 1; distance < kAcross && distance < 32; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
  if constexpr (kAcross > 32) {
    __shared__ float of_warp[kThreads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < kAcross / 32; ++warp) value += of_warp[threadIdx.x / kAcross * (kAcross / 32) + warp];
  }
  return value;
}

// Adds up the threads that share this one's columns.
__device__ __forceinline__ void Publish(const float (&sums)[kColumnSlots][kLanes], float* to, Index column, Index width) {
  __shared__ float board[kLanes][kThreads];
#pragma unroll
  for (int s = 0; s < kColumnSlots; ++s, column += kAcross * kLanes) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) board[i][threadIdx.x] = sums[s][i];
    __syncthreads();
    for (int i = threadIdx.x / kAcross; i < kLanes && column < width; i += kDown) {
      float total = 0;
      for (int row = 0; row < kDown; ++row) total += board[i][row * kAcross + threadIdx.x % kAcross];
      to[column + i] = total;
    }
  }
}
)";

constexpr std::string_view kChainLoop = R"(
extern "C" __global__ void __launch_bounds__(kThreads, 1) $0(const __grid_constant__ Arguments arguments) {
  const Word* const word = arguments.word;
  const Index rows = $1, width = $2, tiles = $3, parts = $4, part = blockIdx.x / tiles;
  const Index column = (blockIdx.x % tiles * kAcross + threadIdx.x % kAcross) * kLanes;
  constexpr Index kBlockRows = kAlongRows ? kDown : kDown * kSlots;
$5#pragma unroll 1
  for (Index top = part * kBlockRows; top < rows; top += parts * kBlockRows) {
  Index row[kSlots], left[kSlots];
  bool inside[kSlots];
  SLOTS {
    row[s] = top + threadIdx.x / kAcross + (kAlongRows ? 0 : s * kDown);
    left[s] = column + (kAlongRows ? s * kAcross * kLanes : 0);
    inside[s] = row[s] < rows && left[s] < width;
  }
$6  }
$7}
)";

class ChainPrinter : public SourceWords {
 public:
  ChainPrinter(const ChainFormula& formula, const ChainGrid& grid)
      : SourceWords(formula.operands.size() + formula.results.size() + 1),
        formula_(formula),
        expr_(formula.expr),
        grid_(grid),
        names_(expr_.code.size()),
        same_in_row_(expr_.code.size()) {}

  std::string Print() {
    for (int index = 0; index < std::ssize(expr_.code); ++index) AddValue(index);
    for (size_t result = 0; result < expr_.results.size(); ++result) AddResult(result);
    const std::string sizes[] = {IndexArgument(formula_.rows), IndexArgument(formula_.width),
                                 IndexArgument(grid_.tiles), IndexArgument(grid_.parts)};
    return Prelude(formula_.rows * formula_.width) +
           absl::Substitute(kChainCommon, grid_.lanes, grid_.across, grid_.slots, formula_.SumsRows()) +
           absl::Substitute(kChainLoop, kElementwiseName, sizes[0], sizes[1], sizes[2], sizes[3], before_,
                            loads_ + body_, after_);
  }

 private:
  using Operand = ChainFormula::Operand;
  using Result = ChainFormula::Result;

  std::string SumOfRow(const std::string& name, int term) const {
    return absl::Substitute("  float $0 = 0;\n  EACH $0 += inside[s] ? $1 : 0.0F;\n  $0 = SumOverRow($0);\n",
                            name, names_[term]);
  }

  void AddOperand(int index) {
    const Instr& instr = expr_.code[index];
    const Operand& operand = formula_.operands[instr.args[0]];
    const std::string name = names_[index] = absl::StrCat("v", index);
    if (operand.kind == Operand::Kind::kRowSum) {
      same_in_row_[index] = true;
      body_ += SumOfRow(name, expr_.results[operand.term]);
      return;
    }
    const std::string tensor = absl::StrCat("word[", instr.args[0], "]");
    const std::string type = absl::StrCat("<", StoredType(instr.dtype), ", kLanes>");
    if (operand.kind == Operand::Kind::kColumn && !formula_.SumsRows()) {
      absl::SubstituteAndAppend(&before_,
                                "  Pack$0 $1 = {};\n  if (column < width) $1 = Load$0($2, column);\n", type,
                                name, tensor);
      names_[index] += ".lane[i]";
      return;
    }
    std::string coordinates;
    std::string load = absl::Substitute("Load$0($1, $2)", type, tensor,
                                        operand.kind == Operand::Kind::kColumn ? "left[s]" : "first");
    if (operand.kind == Operand::Kind::kBroadcast) {
      coordinates = Coordinates(operand.nest.sizes);
      load = LoadOf(tensor, instr.dtype, operand.nest.sizes, operand.nest.strides[0]);
    }
    absl::SubstituteAndAppend(
        &loads_,
        "  Pack$0 $1[kSlots] = {};\n  SLOTS if (inside[s]) {\n"
        "  [[maybe_unused]] const Index first = row[s] * width + left[s];\n$2  $1[s] = $3;\n  }\n",
        type, name, coordinates, load);
    names_[index] += "[s].lane[i]";
  }

  void AddValue(int index) {
    const Instr& instr = expr_.code[index];
    if (instr.op == ScalarOp::kInput) return AddOperand(index);
    const bool same = same_in_row_[index] =
        std::all_of(instr.args.begin(), instr.args.begin() + ArityOf(instr.op),
                    [&](int arg) { return same_in_row_[arg]; });
    if (instr.op == ScalarOp::kConstant) {
      names_[index] = ConstantOf(instr);
      return;
    }
    names_[index] = absl::StrCat("v", index, same ? "" : "[s][i]");
    absl::SubstituteAndAppend(&body_, "  float v$0$1 $2\n", index, same ? ";" : "[kSlots][kLanes]; EACH",
                              Assignment(expr_, index, [&](int value) { return names_[value]; }));
  }

  void AddResult(size_t number) {
    const Result& result = formula_.results[number];
    const int value = expr_.results[number];
    const std::string name = absl::StrCat("r", number);
    const size_t address = formula_.operands.size() + number;
    if (result.kind == Result::Kind::kStream) {
      if (!IsStoredAlready(number)) {
        absl::SubstituteAndAppend(
            &body_,
            "  float $0[kSlots][kLanes];\n  EACH $0[s][i] = $1;\n"
            "  SLOTS if (inside[s]) Store<$2>(word[$3], row[s] * width + left[s], $0[s]);\n",
            name, names_[ValueToStore(expr_, value)], StoredType(expr_.code[value].dtype), address);
      }
    } else if (result.kind == Result::Kind::kColumnSum) {
      absl::SubstituteAndAppend(&before_, "  float $0[kColumnSlots][kLanes] = {};\n", name);
      absl::SubstituteAndAppend(&body_, "  EACH $0[s % kColumnSlots][i] += inside[s] ? $1 : 0.0F;\n", name,
                                names_[value]);
      absl::SubstituteAndAppend(
          &after_,
          "  Publish($0, static_cast<float*>(word[$1].address) + (part * $2 + $3) * width, column, width);\n",
          name, formula_.operands.size() + formula_.results.size(), formula_.column_sums(), column_sums_++);
    } else if (result.place) {
      body_ += SumOfRow(name, value);
      absl::SubstituteAndAppend(
          &body_, "  if (inside[0] && column == 0) static_cast<float*>(word[$0].address)[row[0]] = $1;\n",
          address, name);
    }
  }

  // As the leader's own result is.
  bool IsStoredAlready(size_t number) const { return number == 0 && formula_.keeps_product; }

  const ChainFormula& formula_;
  const Expr& expr_;
  const ChainGrid& grid_;
  std::vector<std::string> names_;  // Of each instruction's value, in slot s and lane i.
  std::vector<bool> same_in_row_;
  int column_sums_ = 0;
  // The text before the loop over rows, at its start, in its rest, and after it.
  std::string before_, loads_, body_, after_;
};

}  // namespace

ElementwiseSource PrintChain(const ChainFormula& formula, const ChainGrid& grid) {
  ChainPrinter printer(formula, grid);
  std::string text = printer.Print();
  return {std::move(text), printer.words(), grid.tiles * grid.parts};
}

}  // namespace sluice::cuda
