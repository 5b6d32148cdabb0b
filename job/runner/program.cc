#include "job/program.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "actor/trace.h"
#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/checkpoint/restore.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/feed.h"
#include "job/runner/runner.h"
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

  absl::Status Wait() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return ended; });
    return status;
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool loaded = false;
  bool ended = false;
  absl::Status status;
  Tensors outputs;
};

absl::StatusOr<Tensors> Results::All() const {
  RETURN_IF_ERROR(state_->Wait());
  return state_->outputs;
}

absl::StatusOr<Tensor> Results::Get(const std::string& name) const {
  RETURN_IF_ERROR(state_->Wait());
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

int64_t CountRows(const Strategy& strategy, int rank, int64_t batch) {
  int64_t count = 0;
  for (const Range run : RowsOf(strategy, rank, batch)) count += run.size;
  return count;
}

// On axis 0 of the first input that has a batch axis.
std::optional<int64_t> RowsIn(const EntrySpec& entry, const Tensors& inputs) {
  for (const InputSpec& input : entry.inputs) {
    const auto given = inputs.find(input.name);
    if (input.batched && given != inputs.end() && !given->second.shape().empty())
      return given->second.shape()[0];
  }
  return std::nullopt;
}

Shapes VaryingShapes(const EntrySpec& entry, const Tensors& inputs, int64_t batch) {
  Shapes shapes;
  for (const InputSpec& input : entry.inputs) {
    if (!input.varies() || !inputs.contains(input.name)) continue;
    Shape& shape = shapes[input.name] = inputs.at(input.name).shape();
    if (input.batched && !shape.empty()) shape[0] = batch;
  }
  return shapes;
}

// The whole batch's size, for inputs of `rows` rows. Every rank must come to the same answer unaided.
absl::StatusOr<int64_t> InferBatch(const Strategy& strategy, int rank, const std::vector<int64_t>& known,
                                   int64_t rows) {
  if (std::ranges::count(known, rows) > 0) return rows;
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

Program::Program(std::unique_ptr<Runner> runner) : runner_(std::move(runner)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

absl::Status Program::Submit(StepRequest request) { return runner_->Submit(std::move(request), {}); }

absl::StatusOr<Results> Program::Run(Mode mode, const std::string& entry_name, const Tensors& inputs,
                                     std::optional<int64_t> given_batch) {
  const Cluster& cluster = runner_->cluster();
  const Strategy& strategy = runner_->decision().strategy;
  const auto refuse_for_all = [&](const absl::Status& status) {
    if (!status.ok()) cluster.Fail(status);
    return status;
  };
  ASSIGN_OR_RETURN(const EntrySpec* entry, runner_->spec().FindEntry(entry_name));
  const int64_t rows = RowsIn(*entry, inputs).value_or(given_batch.value_or(entry->batch()));
  const absl::StatusOr<int64_t> batch =
      given_batch || strategy.data == 1
          ? given_batch.value_or(rows)
          : InferBatch(strategy, cluster.rank(), runner_->KnownBatches(*entry, mode), rows);
  RETURN_IF_ERROR(refuse_for_all(batch.status()));
  ASSIGN_OR_RETURN(const Runner::Step step,
                   runner_->Find({mode, *batch, entry_name, VaryingShapes(*entry, inputs, *batch)}));

  const bool whole = rows == *batch || strategy.data == 1;
  const absl::Status checked =
      CheckTensors(step->inputs, inputs, whole ? *batch : CountRows(strategy, cluster.rank(), *batch),
                   runner_->device().gpu());
  const absl::StatusOr<Feed> feed =
      checked.ok() ? Feed::Of(*step, inputs, whole, cluster.size(), runner_->executor()) : checked;
  RETURN_IF_ERROR(whole ? feed.status() : refuse_for_all(feed.status()));

  const auto state = std::make_shared<Results::State>();
  const auto load = [state = state.get(), &feed](std::span<void* const> buffers) {
    feed->CopyTo(buffers);
    state->Update([&] { state->loaded = true; });
    return absl::OkStatus();
  };
  const auto consume = [state = state.get(), step = step.get()](std::span<void* const> buffers) {
    for (size_t i = 0; const Port& port : step->outputs) {
      const Tensor& output = state->outputs[port.name] = Tensor(port.type.dtype, port.type.shape);
      if (output.size() > 0) std::memcpy(output.data(), buffers[i], output.bytes());
      ++i;
    }
    return absl::OkStatus();
  };
  // It keeps the state alive for the other two.
  const auto done = [state](const absl::Status& status) {
    state->Update([&] {
      state->status = status;
      state->ended = true;
    });
  };
  RETURN_IF_ERROR(runner_->Start(step, {.load = load, .consume = consume, .done = done, .on_caller = true},
                                 {feed->loans()}));
  if (!feed->loans().empty()) RETURN_IF_ERROR(runner_->executor().Settle());
  std::unique_lock lock(state->mutex);
  state->changed.wait(lock, [&] { return state->loaded || state->ended; });
  if (state->loaded) return Results(state);
  lock.unlock();
  return runner_->executor().Settle();  // The failure, once no callback can be reading the inputs.
}

absl::StatusOr<Results> Program::Step(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kTrain, "", inputs, batch);
}

absl::StatusOr<Results> Program::Evaluate(const Tensors& inputs, std::optional<int64_t> batch) {
  return Run(Mode::kEvaluate, "", inputs, batch);
}

absl::StatusOr<Results> Program::Call(const std::string& entry, const Tensors& inputs,
                                      std::optional<int64_t> batch) {
  ASSIGN_OR_RETURN(const EntrySpec* found, runner_->spec().FindEntry(entry));
  return Run(found->mode(), entry, inputs, batch);
}

absl::Status Program::ResetState() { return runner_->ResetState(); }

absl::Status Program::Wait() {
  absl::Status status = runner_->executor().Wait();
  status.Update(runner_->saver().Wait());
  return status;
}

std::vector<int64_t> Program::Rows(int64_t batch) const {
  std::vector<int64_t> rows;
  for (const Range run :
       RowsOf(runner_->decision().strategy, runner_->cluster().rank(), std::max<int64_t>(batch, 0))) {
    for (int64_t row = run.begin; row < run.begin + run.size; ++row) rows.push_back(row);
  }
  return rows;
}

absl::StatusOr<Tensors> Program::Weights(std::optional<int> only_rank, WeightSet set) {
  const Cluster& cluster = runner_->cluster();
  const int reader = only_rank.value_or(cluster.rank());
  if (reader < 0 || reader >= cluster.size())
    return Invalid("the weights are asked for on rank ", reader, ", but ranks are 0 to ", cluster.size() - 1);
  Tensors weights;
  const WeightVisitor keep = [&](const std::string& name, const Tensor& weight) {
    weights[name] = weight.Clone();
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(VisitWeights(reader == cluster.rank() ? keep : nullptr, set));
  return weights;
}

absl::Status Program::VisitWeights(const WeightVisitor& visit, WeightSet set, const std::string& pattern) {
  if (set == WeightSet::kAverage && !runner_->spec().averages())
    return Invalid("the job keeps no average of its weights; see JobBuilder::Average");
  RETURN_IF_ERROR(runner_->executor().Settle());
  absl::Status status = ReadWeights(runner_->executor(), runner_->compiler(), set, pattern, visit);
  // The other ranks may be waiting for this one's parts.
  if (!status.ok()) runner_->cluster().Fail(status);
  return status;
}

Tensors Program::WeightShapes() const {
  Tensors shapes;
  for (const auto& [name, type] : runner_->compiler().WeightTypes())
    shapes.emplace(name, Tensor(type.dtype, type.shape, nullptr));
  return shapes;
}

absl::Status Program::SetWeights(const Tensors& weights, Coverage coverage) {
  return runner_->SetWeights(weights, coverage);
}

absl::Status Program::LoadWeights(const std::string& path, Coverage coverage) {
  return checkpoint::WithWeightsIn(path, runner_->cluster(),
                                   [&](const Tensors& weights) { return SetWeights(weights, coverage); });
}

absl::Status Program::Save(const std::string& folder, const SaveOptions& options) {
  if (!runner_->spec().trains())
    return Invalid("the job does not train, so it has no run to save; use Weights");
  if (folder.empty()) return Invalid("the folder for checkpoints has an empty name");
  if (options.keep < 1)
    return Invalid("the checkpoints to keep are ", options.keep, ", but must be at least 1");
  RETURN_IF_ERROR(Wait());
  absl::Status started =
      Annotate("cannot save in " + folder,
               runner_->saver().Start(runner_->executor().store(), runner_->compiler(), folder, options));
  if (!started.ok()) runner_->cluster().Fail(started);
  return started;
}

absl::StatusOr<std::optional<Checkpoint>> Program::Restore(const std::string& folder) {
  const Cluster& cluster = runner_->cluster();
  if (folder.empty()) return Invalid("the folder for checkpoints has an empty name");
  RETURN_IF_ERROR(Wait());
  ASSIGN_OR_RETURN(std::optional<checkpoint::Loaded> loaded,
                   checkpoint::LoadNewest(folder, runner_->compiler(), cluster));
  if (!loaded) return std::nullopt;
  RETURN_IF_ERROR(cluster.Agree(ResetState()));  // It may have none.
  const auto write = [&](const std::string& name, const Tensor& part) {
    return runner_->executor().store().Write(name, part);
  };
  if (absl::Status written = cluster.Agree(checkpoint::ReadParts(*loaded, runner_->compiler(), write));
      !written.ok()) {
    cluster.Fail(written);  // The state is now half of each.
    return written;
  }
  for (const std::string& path : loaded->damaged) runner_->saver().Distrust(path);
  for (const std::string& notice : loaded->notices) runner_->AddNotice(notice);
  return std::move(loaded->checkpoint);
}

absl::StatusOr<std::string> Program::Trace() {
  Peers& peers = *StateOf(runner_->cluster()).peers;
  ASSIGN_OR_RETURN(const auto* trace, runner_->executor().AwaitTrace());
  ASSIGN_OR_RETURN(const std::vector<std::string> starts, peers.AllGather(absl::StrCat(trace->started_at())));
  int64_t earliest = trace->started_at();
  for (const std::string& text : starts) {
    if (int64_t start = 0; absl::SimpleAtoi(text, &start)) earliest = std::min(earliest, start);
  }
  ASSIGN_OR_RETURN(const std::string events, trace->Events(peers.rank(), earliest));
  ASSIGN_OR_RETURN(const std::vector<std::string> all, peers.AllGather(events));
  return absl::StrCat("{\"traceEvents\":[\n", absl::StrJoin(all, ",\n"), "\n]}\n");
}

std::vector<std::string> Program::notices() const { return runner_->decision().notices; }

std::string Program::device() const { return runner_->device().Describe(); }

}  // namespace sluice
