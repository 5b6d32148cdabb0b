#include "job/program.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "job/cluster_state.h"
#include "job/program_impl.h"
#include "job/step_inputs.h"
#include "job/weights.h"

namespace sluice {

// A step as its caller sees it, updated from the runtime's threads.
struct Results::State {
  template <typename Change>
  void Update(Change change) {
    const std::lock_guard lock(mutex);
    change();
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool loaded = false;
  bool ended = false;
  absl::Status status;
  Tensors outputs;
};

absl::StatusOr<Tensor> Results::Get(const std::string& name) const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return state_->ended; });
  RETURN_IF_ERROR(state_->status);
  if (const auto found = state_->outputs.find(name); found != state_->outputs.end()) return found->second;
  const auto print = [](std::string* out, const auto& output) { out->append(output.first); };
  return Invalid("the step has no output \"", name,
                 "\"; it has: ", absl::StrJoin(state_->outputs, ", ", print));
}

absl::StatusOr<double> Results::Number(const std::string& name) const {
  ASSIGN_OR_RETURN(const Tensor tensor, Get(name));
  if (tensor.size() != 1)
    return Invalid("the output \"", name, "\" is ", ToString(tensor.shape()), ", not one number");
  return tensor.At(0);
}

namespace {

Range RowsOf(const Cluster& cluster, int64_t batch) { return ShareOf(batch, cluster.size(), cluster.rank()); }

// The runtime's buffers as tensors, with `rows` on axis 0 if that is given.
Tensors Borrow(const std::vector<Port>& ports, std::span<void* const> buffers, std::optional<int64_t> rows) {
  Tensors tensors;
  for (size_t i = 0; i < ports.size(); ++i) {
    Shape shape = ports[i].type.shape;
    if (rows) shape[0] = *rows;
    tensors.emplace(ports[i].name, Tensor(ports[i].type.dtype, shape, {std::shared_ptr<void>(), buffers[i]}));
  }
  return tensors;
}

// Fills `to` with the rows of `from` that begin at `first_row`.
void CopyRows(const Tensor& from, int64_t first_row, const Tensor& to) {
  if (to.size() == 0) return;
  const int64_t offset = first_row == 0 ? 0 : first_row * (to.bytes() / to.shape()[0]);
  std::memcpy(to.data(), static_cast<const char*>(from.data()) + offset, to.bytes());
}

// The whole batch's size, for inputs of `rows` rows. Every rank must come to the same answer unaided.
absl::StatusOr<int64_t> InferBatch(const Cluster& cluster, const std::vector<int64_t>& known, int64_t rows) {
  const auto is_known = [&](int64_t size) { return std::ranges::count(known, size) > 0; };
  if (cluster.size() == 1 || is_known(rows)) return rows;
  const int64_t batch = known[0];
  const bool ambiguous = is_known(batch / cluster.size()) || is_known(CeilDiv(batch, cluster.size()));
  if (rows == RowsOf(cluster, batch).size && !ambiguous) return batch;
  return Invalid("rank ", cluster.rank(), " got inputs of ", rows,
                 " rows, which are not plainly a prepared batch or its ", RowsOf(cluster, batch).size,
                 " rows of ", batch, "; pass the whole batch's size as well");
}

}  // namespace

Program::Program(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

absl::Status Program::Submit(StepRequest request, std::function<void(const absl::Status&)> done) {
  ASSIGN_OR_RETURN(const Impl::Prepared* step, impl_->Find({request.mode, request.batch}));
  if (!request.load && !step->inputs.empty())
    return Invalid("a step with the input \"", step->inputs[0].name, "\" needs a load callback");
  StepCallbacks callbacks{.done = std::move(done)};
  if (request.load) {
    callbacks.load = [step, rows = RowsOf(impl_->cluster(), request.batch),
                      load = std::move(request.load)](std::span<void* const> buffers) {
      const Tensors inputs = Borrow(step->inputs, buffers, rows.size);
      RETURN_IF_ERROR(load(rows.begin, inputs));
      return CheckIndices(step->inputs, inputs, rows.begin);
    };
  }
  if (request.consume) {
    callbacks.consume = [step, consume = std::move(request.consume)](std::span<void* const> buffers) {
      return consume(Borrow(step->outputs, buffers, std::nullopt));
    };
  }
  return impl_->executor().Submit(step->plan, std::move(callbacks));
}

absl::Status Program::Submit(StepRequest request) { return Submit(std::move(request), nullptr); }

absl::StatusOr<Results> Program::Run(Mode mode, const Tensors& inputs, std::optional<int64_t> given_batch) {
  const Cluster& cluster = impl_->cluster();
  const auto refuse_for_all = [&](const absl::Status& status) {
    if (!status.ok()) cluster.Fail(status);
    return status;
  };
  const Shape first = inputs.empty() ? Shape() : inputs.begin()->second.shape();
  const int64_t rows = first.empty() ? given_batch.value_or(impl_->spec().batch()) : first[0];
  const absl::StatusOr<int64_t> batch =
      given_batch ? *given_batch : InferBatch(cluster, impl_->KnownBatches(mode), rows);
  RETURN_IF_ERROR(refuse_for_all(batch.status()));
  ASSIGN_OR_RETURN(const Impl::Prepared* step, impl_->Find({mode, *batch}));

  const bool whole = rows == *batch || cluster.size() == 1;
  const Range held = whole ? Range{0, *batch} : RowsOf(cluster, *batch);
  absl::Status checked = CheckTensors(step->inputs, inputs, held.size);
  if (checked.ok()) checked = CheckIndices(step->inputs, inputs, held.begin);
  RETURN_IF_ERROR(whole ? checked : refuse_for_all(checked));

  const auto state = std::make_shared<Results::State>();
  const auto load = [state, inputs, held](int64_t first_row, const Tensors& buffers) {
    for (const auto& [name, buffer] : buffers) CopyRows(inputs.at(name), first_row - held.begin, buffer);
    state->Update([&] { state->loaded = true; });
    return absl::OkStatus();
  };
  const auto consume = [state](const Tensors& buffers) {
    for (const auto& [name, buffer] : buffers)
      CopyRows(buffer, 0, state->outputs[name] = Tensor(buffer.dtype(), buffer.shape()));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Submit({mode, *batch, load, consume}, [state](const absl::Status& status) {
    state->Update([&] {
      state->status = status;
      state->ended = true;
    });
  }));
  std::unique_lock lock(state->mutex);
  state->changed.wait(lock, [&] { return state->loaded || state->ended; });
  if (state->loaded) return Results(state);
  lock.unlock();
  return Wait();  // The failure, once no callback can be reading the inputs.
}

absl::StatusOr<Results> Program::Step(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kTrain, inputs, batch);
}
absl::StatusOr<Results> Program::Evaluate(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kEvaluate, inputs, batch);
}

absl::Status Program::Wait() { return impl_->executor().Wait(); }

absl::StatusOr<Tensors> Program::Weights(std::optional<int> /*only_rank*/) {
  RETURN_IF_ERROR(Wait());
  Tensors weights;
  for (const auto& [name, type] : impl_->compiler().WeightTypes()) {
    ASSIGN_OR_RETURN(weights[name], impl_->executor().store().Read(name));
  }
  return weights;
}

absl::Status Program::SetWeights(const Tensors& weights) {
  RETURN_IF_ERROR(Wait());
  return ReplaceWeights(impl_->executor().store(), impl_->compiler().WeightTypes(), weights);
}

absl::StatusOr<std::string> Program::Trace() {
  ASSIGN_OR_RETURN(const std::string events, impl_->executor().TraceEvents());
  ASSIGN_OR_RETURN(const std::vector<std::string> all, impl_->cluster().state().peers->AllGather(events));
  return absl::StrCat("{\"traceEvents\":[\n", absl::StrJoin(all, ",\n"), "\n]}\n");
}

std::vector<std::string> Program::notices() const { return impl_->decision().notices; }

std::string Program::device() const { return impl_->device().Describe(); }

}  // namespace sluice
