#include "job/program.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "actor/trace.h"
#include "core/base/status.h"
#include "job/checkpoint/restore.h"
#include "job/ranks/cluster_state.h"
#include "job/record/index_checks.h"
#include "job/runner/program_impl.h"
#include "job/runner/step_inputs.h"
#include "job/runner/weights.h"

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

// A run for each micro-batch.
std::vector<Range> RowsOf(const Strategy& strategy, int rank, int64_t batch) {
  const Mesh mesh = strategy.mesh();
  const Sharding samples{Placement::Split(0), {}, Placement::Split(0), {}};
  std::vector<Range> runs;
  for (int micro = 0; micro < strategy.micro_batches; ++micro) {
    const Box box = mesh.BoxOf({batch}, samples, mesh.Neighbour(rank, kMicroAxis, micro));
    runs.push_back({box.starts[0], box.shape[0]});
  }
  return runs;
}

int64_t CountRows(const Strategy& strategy, int rank, int64_t batch) {
  int64_t count = 0;
  for (const Range run : RowsOf(strategy, rank, batch)) count += run.size;
  return count;
}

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

// For inputs that hold these runs of the batch, one after another.
absl::Status CheckRuns(const std::vector<Port>& ports, const Tensors& inputs,
                       const std::vector<Range>& runs) {
  std::vector<void*> next;
  next.reserve(ports.size());
  for (const Port& port : ports) next.push_back(inputs.at(port.name).data());
  for (const Range run : runs) {
    const Tensors rows = Borrow(ports, next, run.size);
    RETURN_IF_ERROR(CheckIndices(ports, rows, run.begin));
    for (size_t i = 0; i < ports.size(); ++i)
      next[i] = static_cast<char*>(next[i]) + rows.at(ports[i].name).bytes();
  }
  return absl::OkStatus();
}

// The whole batch's size, for inputs of `rows` rows. Every rank must come to the same answer unaided.
absl::StatusOr<int64_t> InferBatch(const Strategy& strategy, int rank, const std::vector<int64_t>& known,
                                   int64_t rows) {
  if (strategy.data == 1 || std::ranges::count(known, rows) > 0) return rows;
  const int64_t batch = known[0];
  const int64_t own = CountRows(strategy, rank, batch);
  const int64_t fewest = CountRows(strategy, strategy.ranks() - 1, batch);
  const int64_t most = CountRows(strategy, 0, batch);
  if (rows == own &&
      std::ranges::none_of(known, [&](int64_t size) { return fewest <= size && size <= most; }))
    return batch;
  return Invalid("rank ", rank, " got inputs of ", rows,
                 " rows, which are not plainly a prepared batch or its ", own, " rows of ", batch,
                 "; pass the whole batch's size as well");
}

}  // namespace

Program::Program(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

absl::Status Program::Impl::Submit(StepRequest request, StepCallbacks callbacks) {
  ASSIGN_OR_RETURN(const Prepared* step, Find({request.mode, request.batch}));
  if (!request.load && !step->inputs.empty())
    return Invalid("a step with the input \"", step->inputs[0].name, "\" needs a load callback");
  if (request.load) {
    callbacks.load = [step, runs = RowsOf(decision().strategy, cluster().rank(), request.batch),
                      only_read = request.only_read_inputs,
                      load = std::move(request.load)](std::span<void* const> buffers) {
      for (const Range rows : runs) {
        Tensors inputs = Borrow(step->inputs, buffers, rows.size);
        for (const Port& port : step->inputs) {
          if (only_read && !port.read) inputs.erase(port.name);
        }
        RETURN_IF_ERROR(load(rows.begin, inputs));
        RETURN_IF_ERROR(CheckIndices(step->inputs, inputs, rows.begin));
        buffers = buffers.subspan(step->inputs.size());
      }
      return absl::OkStatus();
    };
  }
  if (callbacks.load && request.withdrawn) {
    callbacks.may_withdraw = true;
    // Nothing else uses the main channel while steps run.
    callbacks.load = [this, load = std::move(callbacks.load),
                      withdrawn = std::move(request.withdrawn)](std::span<void* const> buffers) {
      absl::Status status = load(buffers);
      if (cluster().size() > 1) status = cluster().Agree(status);
      if (status.ok() || !cluster().status().ok()) return status;
      withdrawn(status);
      return absl::CancelledError(status.message());
    };
  }
  if (request.consume || !step->index_rules.empty()) {
    callbacks.consume = [step, consume = std::move(request.consume)](std::span<void* const> buffers) {
      RETURN_IF_ERROR(ReadIndexVerdict(step->index_rules, buffers));
      return consume ? consume(Borrow(step->outputs, buffers, std::nullopt)) : absl::OkStatus();
    };
  }
  return executor().Submit(step->plan, std::move(callbacks));
}

absl::Status Program::Submit(StepRequest request) { return impl_->Submit(std::move(request), {}); }

absl::StatusOr<Results> Program::Run(Mode mode, const Tensors& inputs, std::optional<int64_t> given_batch) {
  const Cluster& cluster = impl_->cluster();
  const Strategy& strategy = impl_->decision().strategy;
  const auto refuse_for_all = [&](const absl::Status& status) {
    if (!status.ok()) cluster.Fail(status);
    return status;
  };
  const Shape first = inputs.empty() ? Shape() : inputs.begin()->second.shape();
  const int64_t rows = first.empty() ? given_batch.value_or(impl_->spec().batch()) : first[0];
  const absl::StatusOr<int64_t> batch =
      given_batch ? *given_batch : InferBatch(strategy, cluster.rank(), impl_->KnownBatches(mode), rows);
  RETURN_IF_ERROR(refuse_for_all(batch.status()));
  ASSIGN_OR_RETURN(const Impl::Prepared* step, impl_->Find({mode, *batch}));

  const bool whole = rows == *batch || strategy.data == 1;
  const std::vector<Range> runs = RowsOf(strategy, cluster.rank(), *batch);
  absl::Status checked =
      CheckTensors(step->inputs, inputs, whole ? *batch : CountRows(strategy, cluster.rank(), *batch));
  if (checked.ok())
    checked = whole ? CheckIndices(step->inputs, inputs, 0) : CheckRuns(step->inputs, inputs, runs);
  RETURN_IF_ERROR(whole ? checked : refuse_for_all(checked));

  const auto state = std::make_shared<Results::State>();
  const auto load = [state, inputs, whole, runs, next = size_t{0}, taken = int64_t{0}](
                        int64_t first_row, const Tensors& buffers) mutable {
    for (const auto& [name, buffer] : buffers) CopyRows(inputs.at(name), whole ? first_row : taken, buffer);
    taken += runs[next++].size;
    if (next == runs.size()) state->Update([&] { state->loaded = true; });
    return absl::OkStatus();
  };
  const auto consume = [state](const Tensors& buffers) {
    for (const auto& [name, buffer] : buffers)
      CopyRows(buffer, 0, state->outputs[name] = Tensor(buffer.dtype(), buffer.shape()));
    return absl::OkStatus();
  };
  const auto done = [state](const absl::Status& status) {
    state->Update([&] {
      state->status = status;
      state->ended = true;
    });
  };
  RETURN_IF_ERROR(impl_->Submit({mode, *batch, load, consume}, {.done = done}));
  std::unique_lock lock(state->mutex);
  state->changed.wait(lock, [&] { return state->loaded || state->ended; });
  if (state->loaded) return Results(state);
  lock.unlock();
  return impl_->executor().Wait();  // The failure, once no callback can be reading the inputs.
}

absl::StatusOr<Results> Program::Step(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kTrain, inputs, batch);
}
absl::StatusOr<Results> Program::Evaluate(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kEvaluate, inputs, batch);
}

absl::Status Program::Wait() {
  absl::Status status = impl_->executor().Wait();
  status.Update(impl_->saver().Wait());
  return status;
}

std::vector<int64_t> Program::Rows(int64_t batch) const {
  std::vector<int64_t> rows;
  for (const Range run :
       RowsOf(impl_->decision().strategy, impl_->cluster().rank(), std::max<int64_t>(batch, 0))) {
    for (int64_t row = run.begin; row < run.begin + run.size; ++row) rows.push_back(row);
  }
  return rows;
}

absl::StatusOr<Tensors> Program::Weights(std::optional<int> only_rank) {
  const Cluster& cluster = impl_->cluster();
  const int reader = only_rank.value_or(cluster.rank());
  if (reader < 0 || reader >= cluster.size())
    return Invalid("the weights are asked for on rank ", reader, ", but ranks are 0 to ", cluster.size() - 1);
  Tensors weights;
  const WeightVisitor keep = [&](const std::string& name, const Tensor& weight) {
    weights[name] = weight.Clone();
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(VisitWeights(reader == cluster.rank() ? keep : nullptr));
  return weights;
}

absl::Status Program::VisitWeights(const WeightVisitor& visit) {
  RETURN_IF_ERROR(impl_->executor().Wait());
  absl::Status status = ReadWeights(impl_->executor(), impl_->compiler(), visit);
  // The other ranks may be waiting for this one's parts.
  if (!status.ok()) impl_->cluster().Fail(status);
  return status;
}

Tensors Program::WeightShapes() const {
  Tensors shapes;
  for (const auto& [name, type] : impl_->compiler().WeightTypes())
    shapes.emplace(name, Tensor(type.dtype, type.shape, nullptr));
  return shapes;
}

absl::Status Program::SetWeights(const Tensors& weights) {
  RETURN_IF_ERROR(impl_->executor().Wait());
  return ReplaceWeights(impl_->executor().store(), impl_->compiler(), weights);
}

absl::Status Program::Save(const std::string& folder, const SaveOptions& options) {
  if (!impl_->spec().trains())
    return Invalid("the job does not train, so it has no run to save; use Weights");
  if (folder.empty()) return Invalid("the folder for checkpoints has an empty name");
  if (options.keep < 1)
    return Invalid("the checkpoints to keep are ", options.keep, ", but must be at least 1");
  RETURN_IF_ERROR(Wait());
  absl::Status started =
      Annotate("cannot save in " + folder,
               impl_->saver().Start(impl_->executor().store(), impl_->compiler(), folder, options));
  if (!started.ok()) impl_->cluster().Fail(started);
  return started;
}

absl::StatusOr<std::optional<Checkpoint>> Program::Restore(const std::string& folder) {
  const Cluster& cluster = impl_->cluster();
  if (folder.empty()) return Invalid("the folder for checkpoints has an empty name");
  RETURN_IF_ERROR(Wait());
  ASSIGN_OR_RETURN(std::optional<checkpoint::Loaded> loaded,
                   checkpoint::LoadNewest(folder, impl_->compiler(), cluster));
  if (!loaded) return std::nullopt;
  const auto write = [&](const std::string& name, const Tensor& part) {
    return impl_->executor().store().Write(name, part);
  };
  if (absl::Status written = cluster.Agree(checkpoint::ReadParts(*loaded, impl_->compiler(), write));
      !written.ok()) {
    cluster.Fail(written);  // The state is now half of each.
    return written;
  }
  for (const std::string& path : loaded->damaged) impl_->saver().Distrust(path);
  for (const std::string& notice : loaded->notices) impl_->AddNotice(notice);
  return std::move(loaded->checkpoint);
}

absl::StatusOr<std::string> Program::Trace() {
  Peers& peers = *StateOf(impl_->cluster()).peers;
  ASSIGN_OR_RETURN(const auto* trace, impl_->executor().AwaitTrace());
  ASSIGN_OR_RETURN(const std::vector<std::string> starts, peers.AllGather(absl::StrCat(trace->started_at())));
  int64_t earliest = trace->started_at();
  for (const std::string& text : starts) {
    if (int64_t start = 0; absl::SimpleAtoi(text, &start)) earliest = std::min(earliest, start);
  }
  ASSIGN_OR_RETURN(const std::string events, trace->Events(peers.rank(), earliest));
  ASSIGN_OR_RETURN(const std::vector<std::string> all, peers.AllGather(events));
  return absl::StrCat("{\"traceEvents\":[\n", absl::StrJoin(all, ",\n"), "\n]}\n");
}

std::vector<std::string> Program::notices() const { return impl_->decision().notices; }

std::string Program::device() const { return impl_->device().Describe(); }

}  // namespace sluice
