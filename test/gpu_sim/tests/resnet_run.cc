#include "test/gpu_sim/tests/resnet_run.h"

#include <barrier>
#include <random>
#include <thread>

#include "core/base/status.h"
#include "job/nn/losses.h"

namespace sluice::gpu_sim {
namespace {

JobBuilder Describe(const ResNetJob& job, DeviceKind device) {
  JobBuilder builder([options = job.model](Scope scope, const Inputs& inputs) {
    const Value logits = models::ResNet(scope, inputs["images"], options);
    return Outputs{{"loss", CrossEntropy(logits, inputs["labels"])},
                   {"correct", CountCorrect(logits, inputs["labels"])}};
  });
  builder.Input("images", {job.batch, job.model.channels, job.image_size, job.image_size})
      .Input("labels", {job.batch}, DType::kI64)
      .Minimize("loss", job.optimizer, CosineSchedule{.total_steps = 20})
      .ClipGradients(5)
      .SyncBatchNorm(job.sync_batch_norm)
      .MixedPrecision(job.precision)
      .Trace(job.traces)
      .Seed(3)
      .Device(device);
  if (device == DeviceKind::kCpu) builder.Threads(1);
  if (job.evaluates) builder.Prepare(Mode::kEvaluate, job.batch);
  return builder;
}

// Noise round a level that gives the class away. No two steps have the same batch.
void Fill(const ResNetJob& job, int step, int64_t first_row, const Tensors& inputs) {
  const std::span<int64_t> labels = inputs.at("labels").values<int64_t>();
  auto pixel = inputs.at("images").values<float>().begin();
  for (int64_t row = 0; row < std::ssize(labels); ++row) {
    std::minstd_rand random(1 + step * job.batch + first_row + row);
    labels[row] = static_cast<int64_t>(random() % job.model.classes);
    for (int64_t i = 0; i < job.model.channels * job.image_size * job.image_size; ++i) {
      *pixel++ = static_cast<float>(labels[row] % 5 - 2) + static_cast<float>(random() % 1000) / 500 - 1;
    }
  }
}

void NoteHostAccess(Simulation* simulation, const Tensors& tensors, bool writes) {
  if (simulation == nullptr) return;
  for (const auto& [name, tensor] : tensors) simulation->HostAccess(tensor.data(), tensor.bytes(), writes);
}

absl::Status RunSteps(const ResNetJob& job, Simulation* simulation, int rank, Program& program,
                      std::vector<double>& losses) {
  for (int step = 0; step < job.steps + (job.evaluates ? 1 : 0); ++step) {
    const auto load = [&job, simulation, rank, step](int64_t first_row, const Tensors& inputs) {
      if (step == job.failing_step && rank == job.ranks - 1) return Failed("the disk is gone");
      NoteHostAccess(simulation, inputs, /*writes=*/true);
      Fill(job, step, first_row, inputs);
      return absl::OkStatus();
    };
    const auto consume = [simulation, &losses](const Tensors& outputs) {
      NoteHostAccess(simulation, outputs, /*writes=*/false);
      losses.push_back(outputs.at("loss").At(0));
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        program.Submit({step < job.steps ? Mode::kTrain : Mode::kEvaluate, job.batch, load, consume}));
  }
  return program.Wait();
}

}  // namespace

Outcome Train(const ResNetJob& job, Simulation* simulation) {
  const JobBuilder builder = Describe(job, simulation == nullptr ? DeviceKind::kCpu : DeviceKind::kCuda);
  Outcome outcome{.statuses = std::vector<absl::Status>(job.ranks),
                  .losses = std::vector<std::vector<double>>(job.ranks)};
  bool warm = false;
  std::barrier turn(job.ranks, [&]() noexcept {
    if (simulation == nullptr) return;
    warm = !warm;
    simulation->SetWarm(warm);
    outcome.stepping = simulation->TakeCounts();
  });

  const auto run_rank = [&](const Cluster& cluster) {
    const int rank = cluster.rank();
    absl::StatusOr<Program> program = builder.Compile(cluster);
    absl::Status& status = outcome.statuses[rank] = program.status();
    turn.arrive_and_wait();
    if (status.ok()) status = RunSteps(job, simulation, rank, *program, outcome.losses[rank]);
    turn.arrive_and_wait();
    if (status.ok() && job.traces) {
      const absl::StatusOr<std::string> trace = program->Trace();
      status = trace.status();
      if (rank == 0) outcome.trace = trace.value_or("");
    }
    if (!status.ok() || !job.reads_weights) return;
    const absl::StatusOr<Tensors> weights = program->Weights();
    status = weights.status();
    if (rank == 0) outcome.weights = weights.value_or(Tensors());
  };
  std::vector<std::thread> threads;
  for (const Cluster& cluster : Cluster::InProcess(job.ranks)) threads.emplace_back(run_rank, cluster);
  for (std::thread& thread : threads) thread.join();
  return outcome;
}

}  // namespace sluice::gpu_sim
