// A compiled job on one rank. Every rank makes the same calls in the same order, from one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

enum class Mode : uint8_t { kTrain, kEvaluate };

// The outputs of one step, which may still be running. Each is whole, and the same on every rank. A
// training step also has "lr", the learning rate that it used, and in f16 "loss_scale" and
// "optimizer/updates", the number of steps so far that were not skipped.
class Results {
 public:
  // These wait for the step.
  absl::StatusOr<Tensors> All() const;
  absl::StatusOr<Tensor> Get(const std::string& name) const;
  // For an output of one element.
  absl::StatusOr<double> Number(const std::string& name) const;

 private:
  friend class Program;
  struct State;
  explicit Results(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// A step whose data moves on the runtime's own threads, while other steps compute. The tensors that the
// callbacks get are the runtime's buffers, valid during the call only. An error from either stops the job.
struct StepRequest {
  Mode mode = Mode::kTrain;
  int64_t batch = 0;  // Over all ranks.
  // Fills each input with this rank's rows of a micro-batch, which begin at `first_row` of the batch and may
  // be none. It is called once for each micro-batch, and fills a shared input whole each time.
  std::function<absl::Status(int64_t first_row, const Tensors& inputs)> load;
  // Gets the outputs, in step order. While it is slow, later steps wait.
  std::function<absl::Status(const Tensors& outputs)> consume;
  // Leaves out of `load`'s tensors those that this rank does not read. A pipeline stage may read none.
  bool only_read_inputs = false;
  // With this, an error from `load` on any rank leaves the job as it was before the step. The step and those
  // queued behind it are dropped, this gets the error on every rank, and Submit returns Cancelled until Wait
  // has. The price is a control message from each rank before the step.
  std::function<void(const absl::Status& cause)> withdrawn;
  std::string entry;  // That of JobBuilder::Entry, if any.
  Shapes shapes;      // Whole, of the inputs that were declared with a -1.
  // The callbacks take next to no time, so a tiny step may run within Submit, on the caller's thread.
  bool quick = false;
};

// What the caller wants kept with a checkpoint, such as where its data has got to.
using Notes = std::map<std::string, std::string>;

struct SaveOptions {
  int keep = 2;  // The newest so many checkpoints of the folder survive.
  Notes notes;
  // Runs on rank 0, on another thread, once the checkpoint at `path` is complete.
  std::function<void(const std::string& path)> saved;
  // State that is not finite is never saved, and stops the job. With this the job goes on, and only the lack
  // of a call to `saved` tells.
  bool drop_if_not_finite = false;
  // Runs on rank 0, on another thread, before each change to the folder's checkpoints. An error fails the
  // save. It must own what it uses, since a thread that is stuck in the file system is left behind.
  std::function<absl::Status()> check_folder;
};

struct Checkpoint {
  std::string path;
  int64_t step = 0;  // The training steps behind it.
  Notes notes;
  std::vector<std::string> skipped;  // For each newer one that is not whole: its path, and what is wrong.
};

enum class WeightSet : uint8_t { kCurrent, kAverage };  // The second needs JobBuilder::Average.
enum class Coverage : uint8_t {
  kAll,
  kSome
};  // With the second, weights that are not given stay as they are.

class Runner;

class Program {
 public:
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  // Lets the steps that were started finish.
  ~Program();

  // Starts a training step, and returns once the inputs are copied. Inputs on the GPU are used where they
  // are, and then it returns when the step has ended.
  //
  // Pass the whole batch or just this rank's rows. A row count that is the size of a prepared batch means
  // the whole one; where that would mistake a rank's rows, give the whole size as `batch`. A new size is
  // compiled when it is met; on several ranks it must be given as `batch`.
  //
  // A wrong whole batch is refused and leaves the program usable. Wrong rows of one rank stop the job, since
  // the others have gone on.
  absl::StatusOr<Results> Step(const Tensors& inputs, std::optional<int64_t> batch = std::nullopt);
  // Likewise, with the model in evaluation mode and no update.
  absl::StatusOr<Results> Evaluate(const Tensors& inputs, std::optional<int64_t> batch = std::nullopt);

  // Likewise for a JobBuilder::Entry.
  absl::StatusOr<Results> Call(const std::string& entry, const Tensors& inputs,
                               std::optional<int64_t> batch = std::nullopt);
  // Gives all of Scope::State its first values again.
  absl::Status ResetState();

  // This rank's rows of a batch: a run of each micro-batch. Ranks that share a model's layers have the same.
  std::vector<int64_t> Rows(int64_t batch) const;

  // Queues a step. Blocks while a few are waiting already.
  absl::Status Submit(StepRequest request);
  // Waits for every step and every save that was started.
  absl::Status Wait();

  // Parameters and statistics, under PyTorch's names and layouts.
  // They are whole, however the ranks keep them. With `only_rank`, the other ranks get none.
  absl::StatusOr<Tensors> Weights(std::optional<int> only_rank = std::nullopt,
                                  WeightSet set = WeightSet::kCurrent);
  // The same one at a time, so that no rank needs room for them all, or just those that match a shell
  // pattern. Every rank calls it, and those that pass a `visit` get the weights. A tensor is valid during its
  // call only. An error stops the job.
  absl::Status VisitWeights(const std::function<absl::Status(const std::string& name, const Tensor&)>& visit,
                            WeightSet set = WeightSet::kCurrent, const std::string& pattern = "*");
  // The names and types that those give, in tensors without data.
  Tensors WeightShapes() const;
  // Replaces all of them, converting between float types. A "module." or "_orig_mod." in front of the
  // names is dropped, and a missing "num_batches_tracked" is 0, as in PyTorch. GPT-2's names may lack
  // "transformer.", and its masks and its tied "lm_head.weight" may be there. Any other missing, extra or
  // misshapen tensor is listed in the error, and then nothing changes.
  absl::Status SetWeights(const Tensors& weights, Coverage coverage = Coverage::kAll);
  // The same from a safetensors file, a shard index or a checkpoint. Each rank reads only the parts that it
  // keeps.
  absl::Status LoadWeights(const std::string& path, Coverage coverage = Coverage::kAll);

  // Starts to save all state, as it is after the steps so far, as `folder`/step-N; later steps run meanwhile.
  // If a copy of the state does not fit the memory limit, it returns only when the save is done. All ranks
  // must see the folder. A save that fails stops the job, and leaves the earlier checkpoints as they were.
  absl::Status Save(const std::string& folder, const SaveOptions& options = {});
  // Continues from the newest whole checkpoint in `folder`, whatever layout saved it. Gives nothing if the
  // folder has none, and an error if it has only damaged ones or if they do not fit this job; then nothing
  // changes.
  absl::StatusOr<std::optional<Checkpoint>> Restore(const std::string& folder);

  // Runs a training step slowly, without its update, and names the first op whose result is not finite, if
  // any.
  absl::StatusOr<std::optional<std::string>> FindNotFinite(StepRequest request);

  // For a job built with Trace: what each actor did and when, on all ranks, in Chrome's JSON format.
  absl::StatusOr<std::string> Trace();

  // "cpu (AVX2, 2 threads)"
  std::string device() const;
  // What the user should know: the planner's choice, or that a precision will be slow here.
  std::vector<std::string> notices() const;

 private:
  friend class JobBuilder;
  friend Runner& RunnerOf(Program& program) { return *program.runner_; }
  explicit Program(std::unique_ptr<Runner> runner);
  absl::StatusOr<Results> Run(Mode mode, const std::string& entry, const Tensors& inputs,
                              std::optional<int64_t> given_batch);

  std::unique_ptr<Runner> runner_;
};

}  // namespace sluice
