#include "kernels/cuda/libraries/sdpa.h"

#include <cudnn_frontend.h>

#include <memory>

namespace sluice::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using enum Sdpa::Operand;

absl::Status StatusOf(const fe::error_t& error) {
  return error.is_good() ? absl::OkStatus() : absl::InternalError("cudnn-frontend: " + error.err_msg);
}

class Describer {
 public:
  Describer(const Sdpa& sdpa, fe::graph::Graph& graph) : sdpa_(sdpa), graph_(graph) {}

  void Forward() {
    auto attributes = Common<fe::graph::SDPA_attributes>();
    // The gradient is always composite, and only this form is sure to draw dropout's mask as it does.
    attributes.set_generate_stats(true).set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    const auto [y, log_sums] = graph_.sdpa(Input(kQ), Input(kK), Input(kV), attributes);
    Describe(kY, y->set_output(true));
    Describe(kLogSums, log_sums->set_output(true));
  }

  void Gradient() {
    auto attributes = Common<fe::graph::SDPA_backward_attributes>();
    // Otherwise blocks add to dq in any order, though no note of the engine says so.
    attributes.set_deterministic_algorithm(sdpa_.repeatable);
    const auto [dq, dk, dv] = graph_.sdpa_backward(Input(kQ), Input(kK), Input(kV), Input(kY), Input(kDy),
                                                   Input(kLogSums), attributes);
    Describe(kDq, dq->set_output(true));
    Describe(kDk, dk->set_output(true));
    Describe(kDv, dv->set_output(true));
  }

 private:
  template <typename Attributes>
  Attributes Common() {
    Attributes attributes;
    attributes.set_attn_scale(sdpa_.scale);
    if (sdpa_.causal) attributes.set_diagonal_band_right_bound(0);
    if (sdpa_.window != 0) attributes.set_diagonal_band_left_bound(static_cast<int>(sdpa_.window));
    if (sdpa_.operands.contains(kBias)) attributes.set_bias(Input(kBias));
    if (sdpa_.operands.contains(kSeed))
      attributes.set_dropout(sdpa_.dropout, Input(kSeed), Input(kSeedOffset));
    return attributes;
  }

  Tensor Input(Sdpa::Operand operand) {
    fe::graph::Tensor_attributes tensor;
    Describe(operand, tensor);
    return graph_.tensor(tensor);
  }

  // Any other has the graph's 16-bit type.
  void Describe(Sdpa::Operand operand, fe::graph::Tensor_attributes& tensor) const {
    const Sdpa::Form& form = sdpa_.operands.at(operand);
    tensor.set_uid(operand).set_dim(form.shape).set_stride(form.strides);
    if (operand == kLogSums) tensor.set_data_type(fe::DataType_t::FLOAT);
    if (operand == kSeed || operand == kSeedOffset) tensor.set_data_type(fe::DataType_t::INT64);
  }

  const Sdpa& sdpa_;
  fe::graph::Graph& graph_;
};

fe::error_t Build(fe::graph::Graph& graph, const Sdpa& sdpa, cudnnHandle_t handle) {
  using enum fe::NumericalNote_t;
  graph.set_io_data_type(sdpa.bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT)
      .set_sm_version(sdpa.architecture)
      .set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);
  Describer describer(sdpa, graph);
  sdpa.operands.contains(kDy) ? describer.Gradient() : describer.Forward();

  fe::error_t error = graph.validate();
  if (error.is_good()) error = graph.build_operation_graph(handle);
  if (error.is_good()) error = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
  if (error.is_bad()) return error;
  graph.deselect_numeric_notes({DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION, NONDETERMINISTIC})
      .deselect_workspace_greater_than(sdpa.workspace_bytes);
  error = graph.check_support();
  return error.is_good() ? graph.build_plans() : error;
}

}  // namespace

absl::StatusOr<SdpaPlan> BuildSdpaPlan(const Sdpa& sdpa, cudnnContext* handle) {
  const auto graph = std::make_shared<fe::graph::Graph>();
  SdpaPlan plan;
  int64_t needed = 0;
  fe::error_t error = Build(*graph, sdpa, handle);
  if (error.is_good()) error = graph->get_plan_name(plan.name);
  if (error.is_good()) error = graph->get_workspace_size(needed);
  if (error.is_bad()) return StatusOf(error);
  // The limit on engines leaves out the front end's own share.
  if (needed > sdpa.workspace_bytes) {
    return absl::InternalError(plan.name + " needs " + std::to_string(needed) +
                               " bytes of workspace, and has " + std::to_string(sdpa.workspace_bytes));
  }
  plan.execute = [graph](cudnnContext* context, SdpaPlan::Addresses& addresses, void* workspace) {
    return StatusOf(graph->execute(context, addresses, workspace));
  };
  return plan;
}

}  // namespace sluice::cuda
