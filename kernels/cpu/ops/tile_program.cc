#include "kernels/cpu/ops/tile_program.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

namespace sluice::cpu {
namespace {

// Small enough that a few registers stay in the first-level cache, and that loads of several operands
// overlap; large enough to hide the calls.
constexpr int64_t kTile = 512;

// How often a value changes.
enum class Level : uint8_t { kScalar, kInvariant, kTile };

// Registers hold floats and bools as f32, and the integers in 64 bits.
bool HeldAsFloat(DType dtype) { return IsFloat(dtype) || dtype == DType::kBool; }

// Models clamp by selecting, for the gradient at the bound. A maximum gives the same value in one step.
Expr WithClamps(Expr expr) {
  for (Instr& instr : expr.code) {
    if (instr.op != ScalarOp::kSelect) continue;
    const auto [test, bound, x] = instr.args;
    const Instr& condition = expr.code[test];
    if (condition.op != ScalarOp::kLessEqual || expr.code[bound].op != ScalarOp::kConstant ||
        std::isnan(expr.code[bound].constant))
      continue;
    if (condition.args[0] == x && condition.args[1] == bound)
      instr = {ScalarOp::kMax, instr.dtype, {x, bound}};
    if (condition.args[0] == bound && condition.args[1] == x)
      instr = {ScalarOp::kMin, instr.dtype, {x, bound}};
  }
  return Pruned(expr);
}

class Compiler {
 public:
  Compiler(const KernelSpec& spec, const ElementLoops& loops)
      : spec_(spec),
        expr_(WithClamps(spec.attrs.As<Expr>())),
        loops_(loops),
        operands_(static_cast<int>(spec.inputs.size() + spec.outputs.size())) {
    program_.nest = BroadcastLoops(spec.outputs[0], spec.inputs);
    const int64_t row = std::max<int64_t>(program_.nest.sizes.back(), 1);
    // Whole rows make an input that is broadcast over rows the same in every tile.
    whole_rows_ = row <= 4 * kTile && program_.nest.sizes.size() > 1;
    if (whole_rows_) program_.row = row;
    int64_t tile = RoundUp(kTile, program_.row);
    // A transposed input is read in squares, for which a tile needs enough rows.
    const auto transposed = [](const Strides& strides) {
      return strides.back() > 1 && strides.end()[-2] == 1;
    };
    if (whole_rows_ && std::ranges::any_of(program_.nest.strides, transposed))
      tile = RoundUp(tile, row * kLineFloats);
    program_.tile = std::clamp<int64_t>(program_.nest.size(), 1, tile);
  }

  TileProgram Compile() && {
    std::vector<Value> values;
    values.reserve(expr_.code.size());
    bool integers = false;
    for (const Instr& instr : expr_.code) {
      values.push_back(Translate(instr, values));
      integers |= !HeldAsFloat(instr.dtype);
    }
    Store(values);
    ShareRegisters();
    program_.register_bytes = RoundUp(program_.tile * (integers ? 8 : 4), 64);
    return std::move(program_);
  }

 private:
  using Step = TileProgram::Step;
  struct Value {
    int slot = 0;
    Level level = Level::kScalar;
    bool is_float = true;
  };

  int NewRegister() { return operands_ + program_.registers++; }
  std::vector<Step>& StepsAt(Level level) {
    if (level == Level::kScalar) return program_.scalar_steps;
    return level == Level::kInvariant ? program_.invariant_steps : program_.tile_steps;
  }
  int Append(Level level, ElementLoop loop, std::array<int, 3> args) {
    return StepsAt(level).emplace_back(Step{loop, NewRegister(), args}).result;
  }

  // The slot that holds `value` for each element of a tile.
  int Spread(const Value& value) {
    if (value.level != Level::kScalar) return value.slot;
    const auto [entry, fresh] = spread_.try_emplace(value.slot);
    if (fresh) {
      entry->second = Append(Level::kInvariant, value.is_float ? loops_.fill_float : loops_.fill_integer,
                             {value.slot, value.slot, value.slot});
    }
    return entry->second;
  }

  Value Emit(ElementLoop loop, const std::vector<Value>& args, bool is_float) {
    const Level level = std::ranges::max(args, {}, &Value::level).level;
    std::array<int, 3> slots{};
    for (size_t i = 0; i < slots.size(); ++i) {
      const Value& arg = args[std::min(i, args.size() - 1)];
      slots[i] = level == Level::kScalar ? arg.slot : Spread(arg);
    }
    return {Append(level, loop, slots), level, is_float};
  }

  Value Load(int input, DType dtype) {
    const Strides& strides = program_.nest.strides[input];
    const auto is_zero = [](int64_t stride) { return stride == 0; };
    Value raw{input, Level::kTile, HeldAsFloat(dtype)};
    if (strides == TensorType{.shape = program_.nest.sizes}.strides()) {
      program_.streamed.push_back(input);
    } else {
      if (std::ranges::all_of(strides, is_zero)) {
        raw.level = Level::kScalar;
      } else if (whole_rows_ && std::all_of(strides.begin(), strides.end() - 1, is_zero)) {
        raw.level = Level::kInvariant;
      }
      raw.slot = Append(raw.level, nullptr, {input, input, input});
    }
    if (dtype == DType::kF32 || dtype == DType::kI64) return raw;
    return Emit(loops_.load(dtype), {raw}, raw.is_float);
  }

  Value Translate(const Instr& instr, const std::vector<Value>& values) {
    const bool is_float = HeldAsFloat(instr.dtype);
    if (instr.op == ScalarOp::kInput) return Load(instr.args[0], instr.dtype);
    if (instr.op == ScalarOp::kConstant) {
      const int64_t bits = is_float ? std::bit_cast<uint32_t>(static_cast<float>(instr.constant))
                                    : SaturatingCast(instr.constant);
      return {program_.constants.emplace_back(TileProgram::Constant{NewRegister(), bits}).slot,
              Level::kScalar, is_float};
    }
    std::vector<Value> args(ArityOf(instr.op));
    for (size_t i = 0; i < args.size(); ++i) args[i] = values[instr.args[i]];
    if (instr.op != ScalarOp::kCast)
      return Emit(loops_.apply(instr.op, args.back().is_float), args, is_float);
    if (instr.dtype == DType::kBool) {
      return Emit(args[0].is_float ? loops_.float_to_bool : loops_.integer_to_bool, args, true);
    }
    Value value = args[0];
    if (value.is_float != is_float)
      value = Emit(is_float ? loops_.integer_to_float : loops_.float_to_integer, args, is_float);
    // A cast to a 16-bit float rounds. If it is only stored, the store will do that.
    if (SizeOf(instr.dtype) != 2 || !IsRead(std::ssize(values))) return value;
    return Emit(loops_.load(instr.dtype), {Emit(loops_.store(instr.dtype), {value}, true)}, true);
  }

  bool IsRead(int64_t index) const {
    return std::ranges::any_of(expr_.code, [&](const Instr& reader) {
      return std::count(reader.args.begin(), reader.args.begin() + ArityOf(reader.op), index) > 0;
    });
  }

  // Any output may lie over an input, so none is written before the last step that reads one.
  void Store(const std::vector<Value>& values) {
    std::vector<Step>& steps = program_.tile_steps;
    const auto is_input = [&](int slot) { return slot < static_cast<int>(spec_.inputs.size()); };
    std::vector<int> sources;
    for (const int result : expr_.results) {
      int slot = Spread(values[result]);
      if (is_input(slot))
        slot = Append(Level::kTile, loops_.store(spec_.inputs[slot].dtype), {slot, slot, slot});
      sources.push_back(slot);
    }
    size_t last_read = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      if (std::ranges::any_of(steps[i].args, is_input)) last_read = i;
    }
    for (size_t i = 0; i < sources.size(); ++i) {
      const int output = static_cast<int>(spec_.inputs.size() + i);
      const int source = sources[i];
      const DType dtype = spec_.outputs[i].dtype;
      program_.streamed.push_back(output);
      const auto maker = std::ranges::find(steps.begin() + static_cast<int64_t>(last_read), steps.end(),
                                           source, &Step::result);
      if (source < operands_ || maker == steps.end() || (dtype != DType::kF32 && dtype != DType::kI64)) {
        steps.push_back({loops_.store(dtype), output, {source, source, source}});
        continue;
      }
      maker->result = output;
      for (Step& step : steps) std::ranges::replace(step.args, source, output);
      std::ranges::replace(sources, source, output);
    }
  }

  // Lets a tile step take the register of a value that no later step reads.
  void ShareRegisters() {
    std::vector<Step>& steps = program_.tile_steps;
    std::map<int, size_t> last_use;
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const int arg : steps[i].args) last_use[arg] = i;
    }
    std::map<int, int> assigned;
    std::vector<int> free;
    for (size_t i = 0; i < steps.size(); ++i) {
      Step& step = steps[i];
      if (step.result >= operands_) {
        int& slot = assigned[step.result] = step.result;
        if (!free.empty()) {
          slot = free.back();
          free.pop_back();
        }
        step.result = slot;
      }
      // Only after the result has its register: a loop may widen its elements as it goes.
      for (int& arg : step.args) {
        const auto found = assigned.find(arg);
        if (found == assigned.end()) continue;
        if (last_use[arg] == i && std::ranges::count(free, found->second) == 0) free.push_back(found->second);
        arg = found->second;
      }
    }
  }

  const KernelSpec& spec_;
  Expr expr_;
  const ElementLoops& loops_;
  int operands_;
  bool whole_rows_ = false;
  TileProgram program_;
  std::map<int, int> spread_;
};

}  // namespace

TileProgram CompileTiles(const KernelSpec& spec, const ElementLoops& loops) {
  return Compiler(spec, loops).Compile();
}

}  // namespace sluice::cpu
