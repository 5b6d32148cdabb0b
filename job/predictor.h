// A model compiled for inference.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

struct PredictorOptions {
  // A plan is compiled for each new set of input shapes. Beyond this many, the one unused longest is dropped.
  int max_plans = 16;
};

class Runner;

// Any number of threads may call it at once. They share the weights; each running call has its own arena. A
// call that assigns to Scope::State runs alone. On several ranks, all make the same calls in the same order.
//
// A call that is refused changes nothing, except that one whose computed index is out of range has changed
// the state. Tensors on the predictor's GPU are used where they are.
class Predictor {
 public:
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;
  ~Predictor();

  // The inputs may differ from the declared ones on axis 0, and on any axis that was declared as -1.
  absl::StatusOr<Tensors> Run(const Tensors& inputs) const;
  // Writes into the caller's tensors, which may be any of the outputs, each of its exact type and shape.
  absl::Status Run(const Tensors& inputs, const Tensors& outputs) const;

  // The same two for a JobBuilder::Entry.
  absl::StatusOr<Tensors> Call(const std::string& entry, const Tensors& inputs) const;
  absl::Status Call(const std::string& entry, const Tensors& inputs, const Tensors& outputs) const;

  // Gives all of Scope::State its first values again.
  absl::Status ResetState();
  // As Program::SetWeights. Waits for the calls that are running.
  absl::Status SetWeights(const Tensors& weights);
  // As Program::LoadWeights.
  absl::Status LoadWeights(const std::string& path);

  // "cpu (AVX2, 2 threads)"
  std::string device() const;

 private:
  friend class JobBuilder;
  friend Runner& RunnerOf(const Predictor& predictor) { return *predictor.runner_; }
  explicit Predictor(std::unique_ptr<Runner> runner);

  std::unique_ptr<Runner> runner_;
};

}  // namespace sluice
