#include "job/predictor.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <shared_mutex>

#include "actor/executor.h"
#include "core/base/status.h"
#include "job/compile/job_compiler.h"
#include "job/ranks/backend.h"
#include "job/ranks/cluster_state.h"
#include "job/record/index_checks.h"
#include "job/runner/step_inputs.h"
#include "job/runner/weights.h"

namespace sluice {
namespace {

void CopyElements(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

// A plan, and the inputs that it is for.
struct Variant {
  bool Fits(const Tensors& given) const {
    const auto same_shape = [&](const Port& port) { return given.at(port.name).shape() == port.type.shape; };
    const auto same_values = [&](const auto& entry) {
      const Tensor& tensor = entry.second;
      return tensor.size() == 0 ||
             std::memcmp(tensor.data(), given.at(entry.first).data(), tensor.bytes()) == 0;
    };
    return std::ranges::all_of(inputs, same_shape) && std::ranges::all_of(bound, same_values);
  }

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<IndexRule> index_rules;
  Tensors bound;  // The inputs whose values decided shapes.
  std::shared_ptr<ResidentPlan> plan;
};

// What one running call needs. It is a job of its own, so that its failure stops no other call.
struct Worker {
  Cluster alone;
  std::unique_ptr<Executor> executor;
  std::map<std::shared_ptr<const Variant>, int> loaded;
};

// A shared mutex whose writer cannot be starved by readers that follow each other without a gap.
class FairSharedMutex {
 public:
  std::shared_lock<std::shared_mutex> Share() {
    const std::lock_guard turn(queue_);
    return std::shared_lock(mutex_);
  }
  std::unique_lock<std::shared_mutex> Own() {
    const std::lock_guard turn(queue_);
    return std::unique_lock(mutex_);
  }

 private:
  std::mutex queue_;
  std::shared_mutex mutex_;
};

}  // namespace

class Predictor::Impl {
 public:
  Impl(JobSpec spec, const PredictorOptions& options, Backend backend, std::shared_ptr<VariableStore> store)
      : spec_(std::move(spec)),
        max_plans_(options.max_plans),
        backend_(std::move(backend)),
        available_bytes_(backend_.device->AvailableBytes()),
        store_(std::move(store)),
        compiler_(spec_, backend_.device->target(), backend_.device->target().properties().rates, Strategy(),
                  /*rank=*/0) {}

  // The thread that frees the device's memory may not have used the device before.
  ~Impl() { backend_.device->AttachThread().IgnoreError(); }

  // Finds the model's errors now, if the declared inputs say enough to compile it.
  absl::Status CompileDeclared() {
    Example example;
    for (const InputSpec& input : spec_.inputs) {
      if (std::ranges::count(input.shape, kAnySize) > 0) return absl::OkStatus();
      example.shapes[input.name] = input.shape;
    }
    const std::lock_guard lock(compiling_);
    const absl::Status status = Compile(example).status();
    return example.bound.empty() ? status : absl::OkStatus();
  }

  // Fills `outputs`; if `allocate`, with new tensors for them all.
  absl::Status Run(const Tensors& inputs, Tensors& outputs, bool allocate) {
    RETURN_IF_ERROR(CheckDeclared(spec_.inputs, inputs));
    ASSIGN_OR_RETURN(const std::shared_ptr<const Variant> variant, VariantFor(inputs));
    RETURN_IF_ERROR(CheckIndices(variant->inputs, inputs, /*first_row=*/0));
    for (const Port& port : variant->outputs) {
      if (allocate) outputs[port.name] = Tensor(port.type.dtype, port.type.shape);
    }
    RETURN_IF_ERROR(CheckOutputs(variant->outputs, outputs));

    ASSIGN_OR_RETURN(std::unique_ptr<Worker> worker, TakeWorker());
    ASSIGN_OR_RETURN(const int plan, Load(*worker, variant));
    const auto load = [&](std::span<void* const> buffers) {
      if (buffers.size() > inputs.size()) *static_cast<int64_t*>(buffers.back()) = random_calls_++;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Tensor& input = inputs.at(variant->inputs[i].name);
        CopyElements(buffers[i], input.data(), input.bytes());
      }
      return absl::OkStatus();
    };
    absl::Status indices;  // A bad one is the call's fault, and leaves the worker sound.
    const auto consume = [&](std::span<void* const> buffers) {
      indices = ReadIndexVerdict(variant->index_rules, buffers);
      for (size_t i = 0; i < variant->outputs.size() && indices.ok(); ++i) {
        const auto output = outputs.find(variant->outputs[i].name);
        if (output != outputs.end()) CopyElements(output->second.data(), buffers[i], output->second.bytes());
      }
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(Step(*worker->executor, plan, *variant->plan, {load, consume}));
    Release(std::move(worker));
    return indices;
  }

  absl::Status SetWeights(const Tensors& weights) {
    const std::lock_guard lock(compiling_);
    if (compiled_any_) {
      const auto exclusive = running_.Own();
      return ReplaceWeights(*store_, compiler_, weights);
    }
    // The model has not said yet what its weights are.
    early_weights_.emplace();
    for (const auto& [name, tensor] : weights) early_weights_->emplace(name, tensor.Clone());
    return absl::OkStatus();
  }

  const Device& device() const { return *backend_.device; }

 private:
  absl::StatusOr<std::shared_ptr<const Variant>> VariantFor(const Tensors& inputs) {
    if (std::shared_ptr<const Variant> variant = FindVariant(inputs)) return variant;
    const std::lock_guard lock(compiling_);
    if (std::shared_ptr<const Variant> variant = FindVariant(inputs)) return variant;
    Example example{.tensors = &inputs};
    for (const auto& [name, tensor] : inputs) example.shapes[name] = tensor.shape();
    return Compile(example);
  }

  std::shared_ptr<const Variant> FindVariant(const Tensors& inputs) {
    const std::lock_guard lock(lists_);
    const auto found =
        std::ranges::find_if(variants_, [&](const auto& variant) { return variant->Fits(inputs); });
    if (found == variants_.end()) return nullptr;
    variants_.splice(variants_.begin(), variants_, found);
    return variants_.front();
  }

  // Needs `compiling_`.
  absl::StatusOr<std::shared_ptr<const Variant>> Compile(Example& example) {
    JobCompiler compiler = compiler_;
    compiler.ForgetPlans();
    ASSIGN_OR_RETURN(CompiledStep step, compiler.CompilePrediction(example));
    RETURN_IF_ERROR(compiler.CheckMemory(available_bytes_));
    Tensors given_weights;
    if (early_weights_) {
      ASSIGN_OR_RETURN(given_weights, MatchWeights(compiler.WeightTypes(), *early_weights_));
      for (auto& [name, tensor] : given_weights)
        tensor = tensor.Cast(compiler.variables().at(name).type.dtype);
    }
    compiler_ = compiler;  // Even if the rest fails, the store may have these variables in these layouts.
    step.inputs.resize(spec_.inputs.size());  // Without the one that keys random numbers.
    auto variant = std::make_shared<Variant>(std::move(step.inputs), std::move(step.outputs),
                                             std::move(step.index_rules));
    for (const std::string& name : example.bound) variant->bound[name] = example.tensors->at(name).Clone();
    ASSIGN_OR_RETURN(variant->plan, store_->Admit(std::move(step.plan)));
    ASSIGN_OR_RETURN(Initialization initialization, compiler.CompileInitialization());
    if (early_weights_) initialization.values = std::move(given_weights);
    if (!initialization.empty()) {
      ASSIGN_OR_RETURN(std::unique_ptr<Worker> worker, TakeWorker());
      const auto exclusive = running_.Own();
      RETURN_IF_ERROR(Initialize(*worker->executor, std::move(initialization)));
      Release(std::move(worker));
    }
    compiler_ = std::move(compiler);
    compiled_any_ = true;
    early_weights_.reset();

    const std::lock_guard lock(lists_);
    variants_.push_front(variant);
    if (variants_.size() > max_plans_) variants_.pop_back();
    for (const std::unique_ptr<Worker>& idle : idle_) DropEvicted(*idle);
    return variant;
  }

  absl::StatusOr<std::unique_ptr<Worker>> TakeWorker() {
    {
      const std::lock_guard lock(lists_);
      if (!idle_.empty()) {
        std::unique_ptr<Worker> worker = std::move(idle_.back());
        idle_.pop_back();
        return worker;
      }
    }
    auto worker = std::make_unique<Worker>();
    Executor::Options options{.store = store_};
    options.timeout_seconds = spec_.timeout_seconds.value_or(options.timeout_seconds);
    ASSIGN_OR_RETURN(worker->executor, Executor::Create(*backend_.device, *StateOf(worker->alone).peers,
                                                        /*communicator=*/nullptr, options));
    return worker;
  }

  // A worker that has failed is not released, and so ends.
  void Release(std::unique_ptr<Worker> worker) {
    const std::lock_guard lock(lists_);
    DropEvicted(*worker);
    idle_.push_back(std::move(worker));
  }

  // Needs `lists_`.
  void DropEvicted(Worker& worker) const {
    std::erase_if(worker.loaded, [&](const auto& entry) {
      const bool evicted = std::ranges::find(variants_, entry.first) == variants_.end();
      if (evicted) worker.executor->Remove(entry.second);
      return evicted;
    });
  }

  absl::StatusOr<int> Load(Worker& worker, const std::shared_ptr<const Variant>& variant) {
    if (const auto found = worker.loaded.find(variant); found != worker.loaded.end()) return found->second;
    // One at a time, so that two calls cannot count on the same free memory.
    const std::lock_guard lock(loading_);
    RETURN_IF_ERROR(backend_.device->AttachThread());
    const int64_t growth = variant->plan->plan.arena_bytes() - worker.executor->arena_bytes();
    if (const int64_t free = growth > 0 ? backend_.device->AvailableBytes() : 0; growth > free) {
      return absl::ResourceExhaustedError(absl::StrCat("the call needs ", FormatBytes(growth),
                                                       " more memory, but beside the other calls only ",
                                                       FormatBytes(free), " is free"));
    }
    ASSIGN_OR_RETURN(const int plan, worker.executor->Add(variant->plan));
    RETURN_IF_ERROR(worker.executor->Capture(plan));
    return worker.loaded[variant] = plan;
  }

  // A step that must first compute its constants runs alone, since other plans read the same memory.
  absl::Status Step(Executor& executor, int plan, const ResidentPlan& resident,
                    const StepCallbacks& callbacks) {
    const auto run = [&] {
      RETURN_IF_ERROR(executor.Submit(plan, callbacks));
      return executor.Wait();
    };
    if (const auto shared = running_.Share(); store_->IsCurrent(resident)) return run();
    const auto exclusive = running_.Own();
    absl::Status status = run();
    if (!status.ok()) store_->Invalidate();
    return status;
  }

  const JobSpec spec_;
  const size_t max_plans_;
  const Backend backend_;
  const int64_t available_bytes_;  // Before this predictor took any.
  const std::shared_ptr<VariableStore> store_;
  std::atomic<int64_t> random_calls_ = 0;
  std::mutex loading_;

  // The other three locks are taken in this order. A call whose plan is ready never waits for the first.
  std::mutex compiling_;
  JobCompiler compiler_;
  bool compiled_any_ = false;
  std::optional<Tensors> early_weights_;

  FairSharedMutex running_;  // Owned while the store's content changes.

  std::mutex lists_;
  std::list<std::shared_ptr<const Variant>> variants_;  // The one used last comes first.
  std::vector<std::unique_ptr<Worker>> idle_;
};

absl::StatusOr<Predictor> JobBuilder::CompilePredictor(const PredictorOptions& options) const {
  RETURN_IF_ERROR(CheckPredictorSpec(*spec_));
  if (options.max_plans < 1) return Invalid("max_plans is ", options.max_plans, ", but must be at least 1");
  ASSIGN_OR_RETURN(Backend backend, OpenBackend(*spec_, Cluster()));
  ASSIGN_OR_RETURN(std::shared_ptr<VariableStore> store, VariableStore::Create(*backend.device));
  auto impl = std::make_unique<Predictor::Impl>(*spec_, options, std::move(backend), std::move(store));
  RETURN_IF_ERROR(impl->CompileDeclared());
  return Predictor(std::move(impl));
}

Predictor::Predictor(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

absl::StatusOr<Tensors> Predictor::Run(const Tensors& inputs) const {
  Tensors outputs;
  RETURN_IF_ERROR(impl_->Run(inputs, outputs, /*allocate=*/true));
  return outputs;
}

absl::Status Predictor::Run(const Tensors& inputs, const Tensors& outputs) const {
  Tensors shared = outputs;
  return impl_->Run(inputs, shared, /*allocate=*/false);
}

absl::Status Predictor::SetWeights(const Tensors& weights) { return impl_->SetWeights(weights); }

std::string Predictor::device() const { return impl_->device().Describe(); }

}  // namespace sluice
