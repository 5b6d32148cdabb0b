// Sluice's side of ops.py: times the kernels of one op, and of its gradients.
//
// The input file has the operands "x0", "x1" and so on, and for a backward pass "dy0" and so on. The output
// file gets "y0" and "dx0" and so on. Any change of layout that the kernels need is timed with them.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "job/files/safetensors.h"
#include "job/ranks/backend.h"
#include "scheduler/lowering/passes.h"

namespace sluice {
namespace {

constexpr int kWarmUpRuns = 3;
constexpr size_t kFewestRuns = 5;

ValueIds Upsample(Graph& graph, const ValueIds& x, float step) {
  const Shape shape = graph.shape(x[0]);
  return {ops::Upsample(graph, x[0], {2 * shape.at(2), step}, {2 * shape.at(3), step})};
}

absl::StatusOr<ValueIds> AddOp(Graph& graph, const std::string& op, const ValueIds& x) {
  using Mode = GridSampleOptions::Mode;
  if (x.size() == 2 && (op == "bilinear" || op == "bicubic")) {
    const Mode mode = op == "bilinear" ? Mode::kBilinear : Mode::kBicubic;
    return ValueIds{ops::GridSample(graph, x[0], x[1], {.mode = mode})};
  }
  if (x.size() == 1 && op == "upsample") return Upsample(graph, x, 0.5F);
  // This step picks the same pixels, but is not that of the 2x path.
  if (x.size() == 1 && op == "upsample_general") return Upsample(graph, x, std::nextafter(0.5F, 1.0F));
  if (x.size() == 1 && op == "squared_relu")
    return ValueIds{ops::Map(graph, x, [](const ops::Scalars& in) { return ops::SquaredRelu(in[0]); })};
  if (!x.empty() && x.size() % 3 == 0 && op == "grouped_matmul") {
    const auto third = [&](int64_t i) {
      return ValueIds(x.begin() + i * std::ssize(x) / 3, x.begin() + (i + 1) * std::ssize(x) / 3);
    };
    return ops::GroupedMatMul(graph, third(0), third(1), third(2));
  }
  return Invalid("there is no op \"", op, "\" of ", x.size(), " operands");
}

struct Workload {
  Graph graph;
  std::map<ValueId, Tensor> given;
  std::map<std::string, ValueId> results;
};

absl::StatusOr<Workload> Describe(const std::string& op, bool channels_last, const Tensors& tensors,
                                  const Target& target) {
  Workload work;
  Graph& graph = work.graph;
  const auto give = [&](const std::string& name, const Layout& layout) {
    const Tensor& tensor = tensors.at(name);
    const ValueId value = graph.NewValue({tensor.dtype(), tensor.shape(), layout});
    work.given[value] = tensor;
    return value;
  };
  const auto report = [&](const char* prefix, const ValueIds& values) {
    for (size_t i = 0; i < values.size(); ++i) work.results[absl::StrCat(prefix, i)] = values[i];
    VariableLayouts none;
    if (graph.status().ok()) AssignLayouts(graph, target, none);
    return graph.status();
  };

  ValueIds x;
  for (std::string name = "x0"; tensors.contains(name); name = absl::StrCat("x", x.size())) {
    const size_t rank = tensors.at(name).shape().size();
    x.push_back(give(name, channels_last && x.empty() ? Layout::ChannelsLast(rank) : Layout()));
  }
  ASSIGN_OR_RETURN(const ValueIds y, AddOp(graph, op, x));
  RETURN_IF_ERROR(report("y", y));
  if (!tensors.contains("dy0")) return work;

  const Node node = graph.nodes.back();
  GradientRequest request{.node = node, .wanted = std::vector<bool>(x.size(), true)};
  for (size_t i = 0; i < y.size(); ++i)
    request.output_grads.push_back(give(absl::StrCat("dy", i), graph.type(y[i]).layout));
  RETURN_IF_ERROR(report("dx", node.op->gradient(graph, request)));
  return work;
}

// A workload's kernels, prepared, with memory of its own for each value.
class Runner {
 public:
  Runner(Device& device, Stream& stream, const Graph& graph)
      : device_(device), stream_(stream), graph_(graph), addresses_(graph.value_count()) {}

  absl::Status Write(ValueId value, const Tensor& tensor) {
    ASSIGN_OR_RETURN(const Memory host, device_.Allocate(tensor.bytes(), MemoryKind::kHost));
    Relayout({tensor.dtype(), tensor.shape()}, tensor.data(), graph_.type(value).layout, host.get());
    ASSIGN_OR_RETURN(addresses_[value], Allocate(tensor.bytes()));
    RETURN_IF_ERROR(stream_.Copy(addresses_[value], host.get(), tensor.bytes()));
    return stream_.Synchronize();
  }

  absl::StatusOr<Tensor> Read(ValueId value) {
    const TensorType type = graph_.type(value);
    ASSIGN_OR_RETURN(const Memory host, device_.Allocate(type.bytes(), MemoryKind::kHost));
    RETURN_IF_ERROR(stream_.Copy(host.get(), addresses_[value], type.bytes()));
    RETURN_IF_ERROR(stream_.Synchronize());
    Tensor tensor(type.dtype, type.shape);
    Relayout(type, host.get(), Layout(), tensor.data());
    return tensor;
  }

  absl::Status Prepare(const Node& node) {
    if (node.op->kind == OpKind::kView) {
      addresses_[node.outputs[0]] = addresses_[node.inputs[0]];
      return absl::OkStatus();
    }
    const KernelSpec spec = graph_.SpecOf(node);
    Step& step = steps_.emplace_back();
    ASSIGN_OR_RETURN(step.kernel, device_.Prepare(spec, stream_));
    ASSIGN_OR_RETURN(step.workspace, Allocate(device_.target().WorkspaceBytes(spec)));
    for (const ValueId input : node.inputs) step.inputs.push_back(addresses_[input]);
    for (const ValueId output : node.outputs) {
      ASSIGN_OR_RETURN(addresses_[output], Allocate(graph_.type(output).bytes()));
      step.outputs.push_back(addresses_[output]);
    }
    return absl::OkStatus();
  }

  // In seconds, until the device is done.
  absl::StatusOr<double> Time() {
    const auto start = std::chrono::steady_clock::now();
    for (const Step& step : steps_)
      RETURN_IF_ERROR(step.kernel->Launch(stream_, {step.inputs, step.outputs, step.workspace}));
    RETURN_IF_ERROR(stream_.Synchronize());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  struct Step {
    std::unique_ptr<Kernel> kernel;
    std::vector<void*> inputs;
    std::vector<void*> outputs;
    void* workspace = nullptr;
  };

  absl::StatusOr<void*> Allocate(int64_t bytes) {
    ASSIGN_OR_RETURN(memory_.emplace_back(), device_.Allocate(bytes, MemoryKind::kDevice));
    return memory_.back().get();
  }

  Device& device_;
  Stream& stream_;
  const Graph& graph_;
  std::vector<void*> addresses_;
  std::vector<Memory> memory_;
  std::vector<Step> steps_;
};

absl::StatusOr<double> MedianSeconds(Runner& runner, double budget) {
  for (int run = 0; run < kWarmUpRuns; ++run) RETURN_IF_ERROR(runner.Time().status());
  std::vector<double> times;
  while (budget > 0 || times.size() < kFewestRuns) {
    ASSIGN_OR_RETURN(times.emplace_back(), runner.Time());
    budget -= times.back();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

absl::Status Main(const std::vector<std::string>& words) {
  int threads = 0;
  double seconds = 0;
  if ((words.size() != 6 && words.size() != 7) || (words[1] != "plain" && words[1] != "channels-last") ||
      (words[2] != "cpu" && words[2] != "cuda") || !absl::SimpleAtoi(words[3], &threads) ||
      !absl::SimpleAtod(words[4], &seconds)) {
    return Invalid("usage: time_op OP plain|channels-last cpu|cuda THREADS SECONDS INPUTS [OUTPUTS]");
  }
  const JobSpec spec{.device = words[2] == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda, .threads = threads};
  ASSIGN_OR_RETURN(const Backend backend, OpenBackend(spec, Cluster()));
  Device& device = *backend.device;
  RETURN_IF_ERROR(device.AttachThread());
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device.CreateStream());
  ASSIGN_OR_RETURN(const Tensors inputs, LoadSafetensors(words[5]));
  ASSIGN_OR_RETURN(const Workload work, Describe(words[0], words[1] != "plain", inputs, device.target()));

  Runner runner(device, *stream, work.graph);
  for (const auto& [value, tensor] : work.given) RETURN_IF_ERROR(runner.Write(value, tensor));
  for (const Node& node : work.graph.nodes) RETURN_IF_ERROR(runner.Prepare(node));
  ASSIGN_OR_RETURN(const double median, MedianSeconds(runner, seconds));
  std::printf("{\"step_ms\": %.6f}\n", 1e3 * median);
  if (words.size() == 6) return absl::OkStatus();

  Tensors outputs;
  for (const auto& [name, value] : work.results) {
    ASSIGN_OR_RETURN(outputs[name], runner.Read(value));
  }
  return SaveSafetensors(words[6], outputs);
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  const absl::Status status = sluice::Main({argv + 1, argv + argc});
  if (status.ok()) return 0;
  std::fprintf(stderr, "time_op: %s\n", std::string(status.message()).c_str());
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
