// The functions of a sluice_model.
#include <mutex>

#include "core/base/status.h"
#include "job/c/crossing.h"
#include "job/c/held_job.h"

struct sluice_model {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<sluice::c::HeldJob> job;
  std::mutex turn;
};

namespace sluice::c {
namespace {

sluice_error* WithJob(sluice_model* model, Arguments::value_type required,
                      absl::FunctionRef<absl::Status(HeldJob&)> work) {
  return Guarded({{"model", model}, required}, [&] {
    const std::lock_guard lock(model->turn);
    return work(*model->job);
  });
}

// A prediction has no mode.
sluice_error* RunStep(sluice_model* model, std::optional<Mode> mode, const sluice_tensors* inputs,
                      int64_t batch, sluice_tensors** outputs) {
  return WithJob(model, {"outputs", outputs}, [&](HeldJob& job) -> absl::Status {
    ASSIGN_OR_RETURN(Tensors given, Borrow(inputs));
    return Give(mode ? job.Run(*mode, std::move(given), batch) : job.Predict(std::move(given), batch),
                outputs);
  });
}

}  // namespace

extern "C" {

sluice_error* sluice_open(const char* job, const sluice_tensors* example, int ranks, sluice_model** model) {
  return Guarded({{"job", job}, {"model", model}}, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Cluster cluster, ClusterOf(ranks));
    const absl::StatusOr<Tensors> given = Borrow(example);
    RETURN_IF_ERROR(cluster.Agree(given.status()));
    ASSIGN_OR_RETURN(std::unique_ptr<HeldJob> held, HeldJob::Open(job, *given, cluster));
    *model = new sluice_model{std::move(held)};
    return absl::OkStatus();
  });
}

void sluice_close(sluice_model* model) {
  sluice_error_free(WithJob(model, {"model", model}, [&](HeldJob& /*job*/) {
    model->job.reset();
    return absl::OkStatus();
  }));
  delete model;
}

sluice_error* sluice_step(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                          sluice_tensors** outputs) {
  return RunStep(model, Mode::kTrain, inputs, batch, outputs);
}

sluice_error* sluice_evaluate(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                              sluice_tensors** outputs) {
  return RunStep(model, Mode::kEvaluate, inputs, batch, outputs);
}

sluice_error* sluice_predict(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                             sluice_tensors** outputs) {
  return RunStep(model, std::nullopt, inputs, batch, outputs);
}

sluice_error* sluice_rows(sluice_model* model, int64_t batch, sluice_tensors** rows) {
  return WithJob(model, {"rows", rows}, [&](HeldJob& job) -> absl::Status {
    ASSIGN_OR_RETURN(const Program* program, job.program());
    const std::vector<int64_t> own = program->Rows(batch);
    return Give(Tensors{{"rows", Tensor::Of({std::ssize(own)}, own)}}, rows);
  });
}

sluice_error* sluice_weights(sluice_model* model, int average, sluice_tensors** weights) {
  return WithJob(model, {"weights", weights}, [&](HeldJob& job) {
    return Give(job.Weights(average != 0 ? WeightSet::kAverage : WeightSet::kCurrent), weights);
  });
}

sluice_error* sluice_set_weights(sluice_model* model, const sluice_tensors* weights) {
  return WithJob(model, {"weights", weights}, [&](HeldJob& job) -> absl::Status {
    ASSIGN_OR_RETURN(const Tensors given, Borrow(weights));
    return job.SetWeights(given);
  });
}

sluice_error* sluice_save(sluice_model* model, const char* folder) {
  return WithJob(model, {"folder", folder}, [&](HeldJob& job) { return job.Save(folder); });
}

sluice_error* sluice_restore(sluice_model* model, const char* folder, int64_t* step) {
  return WithJob(model, {"folder", folder}, [&](HeldJob& job) -> absl::Status {
    ASSIGN_OR_RETURN(const std::optional<int64_t> steps, job.Restore(folder));
    if (step != nullptr) *step = steps.value_or(-1);
    return absl::OkStatus();
  });
}

sluice_error* sluice_save_onnx(sluice_model* model, const char* path) {
  return WithJob(model, {"path", path}, [&](HeldJob& job) { return job.SaveOnnx(path); });
}

}  // extern "C"
}  // namespace sluice::c
