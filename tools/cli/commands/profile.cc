#include "tools/cli/commands/profile.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/graph/op.h"
#include "job/planner/calibration.h"
#include "job/runner/runner.h"
#include "job/train/timing.h"
#include "scheduler/cost/cost_model.h"
#include "scheduler/cost/report.h"

namespace sluice {
namespace {

using plan::Instruction;

// Events rather than a clock, since a GPU does its work after the launch has returned.
class Timers {
 public:
  struct Timer {
    std::unique_ptr<Event> begin;
    std::unique_ptr<Event> end;
    std::vector<double> seconds;
    bool pending = false;
  };

  explicit Timers(Device& device) : device_(device) {}

  absl::Status Time(const Operation& operation, absl::FunctionRef<absl::Status()> perform) {
    if (operation.stream == nullptr) return perform();
    ASSIGN_OR_RETURN(Timer * timer, Find(operation.instruction));
    RETURN_IF_ERROR(operation.stream->Record(*timer->begin));
    RETURN_IF_ERROR(perform());
    timer->pending = true;
    return operation.stream->Record(*timer->end);
  }

  // After each step.
  absl::Status Read() {
    for (auto& [instruction, timer] : timers_) {
      if (!std::exchange(timer.pending, false)) continue;
      ASSIGN_OR_RETURN(timer.seconds.emplace_back(), timer.end->SecondsSince(*timer.begin));
    }
    return absl::OkStatus();
  }

  const std::map<const Instruction*, Timer>& all() const { return timers_; }

 private:
  absl::StatusOr<Timer*> Find(const Instruction& instruction) {
    const std::lock_guard lock(mutex_);
    Timer& timer = timers_[&instruction];
    if (timer.end == nullptr) {
      ASSIGN_OR_RETURN(timer.begin, device_.CreateEvent(/*timed=*/true));
      ASSIGN_OR_RETURN(timer.end, device_.CreateEvent(/*timed=*/true));
    }
    return &timer;
  }

  Device& device_;
  std::mutex mutex_;
  std::map<const Instruction*, Timer> timers_;
};

struct Cost {
  double calls = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  double least_seconds = 0;  // At the machine's limit. Only kernels have one.

  void operator+=(const Cost& other) {
    calls += other.calls;
    seconds += other.seconds;
    flops += other.flops;
    bytes += other.bytes;
    least_seconds += other.least_seconds;
  }
};

Cost CostOf(const Instruction& instruction, double seconds, const Rates& limits) {
  const KernelSpec spec = SpecOf(instruction);
  Cost cost{.calls = 1, .seconds = seconds};
  for (const TensorType& type : spec.inputs) cost.bytes += static_cast<double>(type.bytes());
  if (instruction.kind() != Instruction::KERNEL) return cost;
  cost.bytes = static_cast<double>(MovedBytes(spec));
  if (spec.op->flops != nullptr) cost.flops = spec.op->flops(spec);
  const bool half = !spec.inputs.empty() && SizeOf(spec.inputs[0].dtype) == 2;
  cost.least_seconds = std::max(cost.flops / (half ? limits.half_flops_per_second : limits.flops_per_second),
                                cost.bytes / limits.bytes_per_second);
  return cost;
}

std::string OperandsOf(const Instruction& instruction) {
  static constexpr size_t kShown = 5;
  const auto list = [](const std::vector<TensorType>& types) {
    std::vector<std::string> shapes;
    for (size_t i = 0; i < std::min(types.size(), kShown); ++i) shapes.push_back(ToString(types[i].shape));
    return absl::StrJoin(shapes, " ") + (types.size() > kShown ? " ..." : "");
  };
  const KernelSpec spec = SpecOf(instruction);
  return absl::StrCat(list(spec.inputs), " -> ", list(spec.outputs));
}

std::string Table(const std::map<std::string, Cost>& costs, double total_seconds, std::string_view heading) {
  std::vector<std::pair<std::string, Cost>> rows(costs.begin(), costs.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second.seconds; });
  std::string text = absl::StrFormat("%9s %6s %6s %8s %7s %8s  %s\n", "ms", "share", "calls", "GFLOP/s",
                                     "GB/s", "of limit", heading);
  for (const auto& [name, cost] : rows) {
    const auto rate = [&](double amount, double scale, const char* unit) {
      if (amount == 0 || cost.seconds == 0) return std::string();
      const double value = amount / cost.seconds * scale;
      return absl::StrFormat("%.*f%s", *unit == '\0' ? 1 : 0, value, unit);
    };
    absl::StrAppendFormat(&text, "%9.3f %5.1f%% %6.0f %8s %7s %8s  %s\n", 1e3 * cost.seconds,
                          total_seconds > 0 ? 100 * cost.seconds / total_seconds : 0, cost.calls,
                          rate(cost.flops, 1e-9, ""), rate(cost.bytes, 1e-9, ""),
                          rate(cost.least_seconds, 100, "%"), name);
  }
  return text + "\n";
}

std::string Tables(const Timers& timers, const Rates& limits) {
  // A short last batch has a plan of its own, which runs less often.
  size_t most_runs = 0;
  for (const auto& [instruction, timer] : timers.all()) most_runs = std::max(most_runs, timer.seconds.size());
  std::map<std::string, Cost> by_kernel;
  std::map<std::string, Cost> by_op;
  Cost total;
  for (const auto& [instruction, timer] : timers.all()) {
    if (2 * timer.seconds.size() < most_runs) continue;
    const Cost cost = CostOf(*instruction, Median(timer.seconds), limits);
    const std::string op = instruction->kind() == Instruction::COPY ? "copy" : NameOf(*instruction);
    by_kernel[absl::StrCat(op, " ", OperandsOf(*instruction))] += cost;
    by_op[op] += cost;
    total += cost;
  }
  by_op["all"] = total;
  return absl::StrCat(
      Table(by_kernel, total.seconds, "kernel"), Table(by_op, total.seconds, "op"),
      absl::StrFormat(
          "The limit is %.0f GFLOP/s and %.1f GB/s, as a large product and a large sum ran just now. "
          "Caches and Winograd's method can exceed it.\n",
          limits.flops_per_second / 1e9, limits.bytes_per_second / 1e9));
}

absl::StatusOr<std::string> ProfileSteps(
    Runner& runner, int64_t steps,
    absl::FunctionRef<absl::Status(int64_t step, const Inspection& time)> run) {
  RETURN_IF_ERROR(runner.cluster().Agree(runner.device().AttachThread()));
  // After a failure, lanes may still be using them when this returns.
  const auto timers = std::make_shared<Timers>(runner.device());
  const auto time = [timers](const Operation& operation, absl::FunctionRef<absl::Status()> perform) {
    return timers->Time(operation, perform);
  };
  for (int64_t step = 0; step < steps; ++step) {
    RETURN_IF_ERROR(run(step, time));
    RETURN_IF_ERROR(timers->Read());
  }
  Rates limits = runner.device().target().properties().rates;
  RETURN_IF_ERROR(MeasureKernels(runner.device(), runner.cluster(), limits));
  return Tables(*timers, limits);
}

}  // namespace

absl::StatusOr<std::string> Profile(Program& program, int64_t steps,
                                    const std::function<StepRequest(int64_t step)>& request) {
  RETURN_IF_ERROR(program.Wait());
  return ProfileSteps(RunnerOf(program), steps, [&](int64_t step, const Inspection& time) {
    RETURN_IF_ERROR(RunnerOf(program).Submit(request(step), {.inspect = time}));
    return program.Wait();
  });
}

absl::StatusOr<std::string> Profile(const Predictor& predictor, int64_t calls, const Tensors& inputs) {
  return ProfileSteps(RunnerOf(predictor), calls, [&](int64_t /*step*/, const Inspection& time) {
    Tensors outputs;
    return RunnerOf(predictor).Predict("", inputs, outputs, /*allocate=*/true, time);
  });
}

}  // namespace sluice
