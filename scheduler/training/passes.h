// Passes that make a training step of a forward graph.
#pragma once

#include <string_view>
#include <vector>

#include "core/graph/graph.h"
#include "scheduler/options.h"

namespace sluice {

// Makes autodiff use the gradients that users gave their ops, and afterwards removes the marks round those
// ops. In given_gradients.cc.
void LinkGivenGradients(Graph& graph);
void UnmarkOps(Graph& graph);

struct ParameterGradient {
  size_t variable = 0;  // An index into Graph::variables.
  ValueId gradient = kNoValue;
};
// Adds the backward pass, and returns the gradient of each parameter that is not frozen and that the
// loss depends on.
std::vector<ParameterGradient> Autodiff(Graph& graph, const Training& training, Precision precision);

// Adds the step count, the learning rate, clipping, and one update node for each parameter.
void AddOptimizer(Graph& graph, const Training& training, Precision precision,
                  const std::vector<ParameterGradient>& gradients);

// Where an update leaves a row with no gradient as it is, as plain SGD does, makes that of a large embedding
// touch only the rows that the batch names. In sparse_updates.cc.
void UpdateNamedRows(Graph& graph, const CompileOptions& options);

// Gives the update role to the nodes that only variables wait for, such as running statistics.
void MarkUpdates(Graph& graph);

// Makes the backward pass gather weights again and, with `activations`, compute most of those again.
void Recompute(Graph& graph, bool activations);

// ---- schedules.cc

// An f32 scalar, given the number of steps so far.
ValueId LearningRate(Graph& graph, double peak, const Schedule& schedule, ValueId step);

// ---- loss_scaling.cc

// The output that training in f16 adds: the scale that the step used.
inline constexpr std::string_view kLossScaleOutput = "loss_scale";

// The f32 scalar that the backward pass starts from. The first call adds its variable.
ValueId LossScale(Graph& graph, const Training& training);

// Given the bool scalar that says whether all gradients are finite: gives the scale its next value, and
// makes the model's statistics keep theirs if not.
void AdaptLossScale(Graph& graph, const Training& training, ValueId finite);

}  // namespace sluice
