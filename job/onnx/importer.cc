// Adds a Network to the graph that is being recorded, node by node.
#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <optional>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "job/onnx/call.h"
#include "job/onnx/control.h"
#include "job/onnx/fixed_batch.h"
#include "job/record/evaluator.h"
#include "job/record/index_checks.h"

namespace sluice::onnx {
namespace {

// The dotted name of the PyTorch module that a node is from, as far as its file shows.
std::string ModuleOf(const Network& network, const FileNode& node) {
  if (!node.source.module.empty()) return node.source.module;
  if (node.type == "BatchNormalization" && network.statistics.contains(node.inputs[3]))
    return node.inputs[3].substr(0, node.inputs[3].rfind('.'));
  // "/net/layer1/layer1.0/drop/Dropout_1", in which an item of a list repeats the list's name.
  std::vector<std::string> path = absl::StrSplit(node.name, '/', absl::SkipEmpty());
  std::vector<std::string> modules;
  for (size_t i = 0; i + 1 < path.size(); ++i) {
    if (!modules.empty() && path[i].starts_with(modules.back() + ".")) modules.pop_back();
    modules.push_back(path[i]);
  }
  return absl::StrJoin(modules, ".");
}

class Importer {
 public:
  Importer(const Network& network, Recorder& recorder, const ImportOptions& options)
      : network_(network),
        options_(options),
        graph_(recorder.graph()),
        state_{network, recorder, graph_.origin} {}

  absl::StatusOr<Outputs> Run(const std::map<std::string, Value>& inputs) {
    RETURN_IF_ERROR(graph_.status());
    graph_.origin.location = network_.file_name;
    if (state_.recorder.differentiates()) RETURN_IF_ERROR(CheckTraining());
    RETURN_IF_ERROR(BindInputs(inputs));
    const bool trains = network_.own && state_.recorder.training();
    const bool defers = options_.defers && state_.recorder.predicting() && !network_.handed_over.empty();
    // An evaluation's loss may need what only the training graph gives.
    const bool borrows =
        network_.own && !network_.own->training_only.empty() && !state_.recorder.predicting();
    for (const FileNode& node : network_.nodes) {
      if (node.for_training ? trains || borrows : !trains && !(defers && node.deferred))
        RETURN_IF_ERROR(AddNode(node));
    }
    graph_.origin = state_.origin;
    ASSIGN_OR_RETURN(Outputs outputs, defers ? HandOver() : GiveOutputs(trains, borrows));
    if (network_.own) RETURN_IF_ERROR(KeepRecordedWeights(trains));
    return outputs;
  }

  absl::StatusOr<Tensors> Interpret(const Tensors& handed_over, int threads) {
    state_.interprets = true;
    state_.recorder.evaluator().Interpret(threads);
    for (const auto& [name, tensor] : handed_over) scopes_[0][name] = state_.Constant(tensor);
    for (const FileNode& node : network_.nodes) {
      if (!node.deferred && (node.type != "Constant" || node.for_training)) continue;
      RETURN_IF_ERROR(AddNode(node));
      // Now, so that what lies between a node's inputs and outputs need not be kept.
      for (const std::string& name : node.outputs) {
        if (!name.empty() && !state_.sequences.contains(Read(name)))
          state_.recorder.Evaluate(Read(name), "its result");
      }
    }
    ASSIGN_OR_RETURN(const Outputs outputs, GiveOutputs(/*trains=*/false, /*borrows=*/false));
    Tensors results;
    for (const auto& [name, value] : outputs)
      results[name] =
          state_.recorder.Evaluate(state_.recorder.Id(value), "the output").value_or(Tensor()).Clone();
    AddIndexVerdict(graph_);
    if (!graph_.index_rules.empty()) {
      const std::optional<Tensor> verdict = state_.recorder.Evaluate(graph_.outputs.back().value, "an index");
      if (verdict) RETURN_IF_ERROR(ReadIndexVerdict(graph_.index_rules, std::array{verdict->data()}));
    }
    RETURN_IF_ERROR(graph_.status());
    return results;
  }

 private:
  absl::StatusOr<Outputs> GiveOutputs(bool trains, bool borrows) {
    Outputs outputs;
    for (const OnnxModel::Port& port : network_.outputs) {
      graph_.origin = state_.origin;
      std::string name = port.name;
      if (trains || (network_.own && network_.own->training_only.contains(name))) {
        if (!(trains || borrows) || !network_.own->outputs.contains(name)) continue;
        name = network_.own->outputs.at(name);
      }
      RETURN_IF_ERROR(CheckNotDouble(name));
      const bool logarithm =
          options_.logits.contains(port.name) && port.meaning == OnnxModel::Meaning::kProbabilities;
      ASSIGN_OR_RETURN(const ValueId value, logarithm ? LogarithmOf(name) : Read(name));
      if (state_.sequences.contains(value)) return Invalid("the output \"", port.name, "\" is a sequence");
      outputs[port.name] = state_.recorder.Wrap(ToFloat(value, port.dtype));
    }
    return outputs;
  }

  absl::StatusOr<Outputs> HandOver() {
    Outputs outputs;
    for (const std::string& name : network_.handed_over) {
      if (!network_.doubles.contains(name)) RETURN_IF_ERROR(CheckNotDouble(name));
      const ValueId value = Read(name);
      if (state_.sequences.contains(value))
        return Invalid("the sequence \"", name,
                       "\" is used after a selection, but must then be made after it too");
      outputs[name] = state_.recorder.Wrap(value);
    }
    return outputs;
  }

  // The model's state is whole, whatever this mode uses of it.
  absl::Status KeepRecordedWeights(bool trains) {
    Recorder& recorder = state_.recorder;
    for (const auto* names : {&network_.parameters, &network_.statistics}) {
      for (const std::string& name : *names) Read(name);
    }
    std::map<std::string, ValueId> updates;
    for (const auto& [name, value] : network_.own->updates) {
      if (!trains || recorder.Freezes(name) ||
          !recorder.Trains(state_.origin.scope, name.substr(0, name.rfind('.'))))
        continue;
      RETURN_IF_ERROR(CheckNotDouble(value));
      updates[name] = ToFloat(Read(value), DType::kF32);
    }
    for (const auto& [name, value] : updates) recorder.Assign(name, recorder.Wrap(value));
    return graph_.status();
  }

  absl::Status CheckTraining() {
    std::set<std::string> frozen;
    for (const auto& [name, tensor] : network_.initializers) {
      if (!network_.statistics.contains(name) && state_.recorder.Freezes(name)) frozen.insert(name);
    }
    return options_.check_training ? CheckTrainable(network_, frozen) : absl::OkStatus();
  }

  absl::StatusOr<ValueId> LogarithmOf(const std::string& probabilities) {
    std::vector<FileNode> chain = SoftmaxBehind(network_, probabilities);
    if (chain.empty()) {
      return ops::Map(graph_, {ToFloat(Read(probabilities), DType::kF32)}, [](const Scalars& p) {
        return Apply(ScalarOp::kLog,
                     Apply(ScalarOp::kMax, p[0], p[0].Like(std::numeric_limits<float>::min())));
      });
    }
    // From the softmax's own input, a probability that rounds to 0 still has its logarithm and its gradient.
    chain[0].type = "LogSoftmax";
    chain[0].op = FindOperator(chain[0].type);
    scopes_.emplace_back();
    for (const FileNode& node : chain) RETURN_IF_ERROR(AddNode(node));
    const ValueId logarithms = Read(probabilities);
    scopes_.pop_back();
    graph_.origin = state_.origin;
    return logarithms;
  }

  absl::Status CheckNotDouble(const std::string& name) const {
    if (!doubles_.contains(name)) return absl::OkStatus();
    return Invalid(
        "\"", name,
        "\" is a double, but no float wider than f32 is computed here, which would give other results; "
        "export the model in float32");
  }

  // A double is held as f32, which is right only on its way to a narrower float. PyTorch takes the root of
  // attention's scale on that way.
  absl::Status CheckTypes(const FileNode& node, const ValueIds& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == kNoValue || state_.sequences.contains(inputs[i])) continue;
      RETURN_IF_ERROR(CheckElementType(*node.op, i, graph_.type(inputs[i]).dtype));
      if (!doubles_.contains(node.inputs[i]) || IsOneOf(node, {"Shape", "Size"})) continue;
      if (node.type == "Sqrt" || (Rearranges(node) && node.type != "Cast")) {
        doubles_.insert(node.outputs[0]);
      } else if (i > 0 || !CastsToFloat(node, inputs)) {
        return CheckNotDouble(node.inputs[i]);
      }
    }
    return absl::OkStatus();
  }

  bool CastsToFloat(const FileNode& node, const ValueIds& inputs) const {
    if (node.type == "CastLike") return IsFloat(graph_.type(inputs[1]).dtype);
    return node.type == "Cast" && IsFloat(*StoredType(std::get<int64_t>(node.attributes.at("to"))));
  }

  // Changes one float type into another, and leaves all else.
  ValueId ToFloat(ValueId value, DType dtype) {
    const DType from = graph_.type(value).dtype;
    return IsFloat(from) && IsFloat(dtype) ? ops::Convert(graph_, value, dtype) : value;
  }

  absl::Status BindInput(const OnnxModel::Port& port, ValueId value) {
    const TensorType given = graph_.type(value);
    const Shape declared = port.shape.value_or(given.shape);
    bool fits = declared.size() == given.shape.size() && given.dtype == port.dtype;
    bool other_batch = false;
    for (size_t axis = 0; fits && axis < declared.size(); ++axis) {
      if (declared[axis] == -1 || declared[axis] == given.shape[axis]) continue;
      fits = other_batch = axis == 0 && declared[0] > 0 && given.shape[0] > 0;
    }
    if (!fits) {
      return Invalid("it is ", ToString(given), ", but the model takes ", NameOf(port.dtype),
                     absl::StrReplaceAll(ToString(declared), {{"-1", "any"}}));
    }
    scopes_[0][port.name] = value;
    if (!other_batch) return absl::OkStatus();
    if (!fixed_batch_) fixed_batch_.emplace(state_, declared[0], given.shape[0]);
    return fixed_batch_->AddInput(value, declared[0]);
  }

  absl::Status BindInputs(const std::map<std::string, Value>& inputs) {
    const auto print = [](std::string* out, const OnnxModel::Port& port) { out->append(port.name); };
    const std::string names = absl::StrJoin(network_.inputs, ", ", print);
    for (const auto& [name, value] : inputs) {
      if (std::ranges::count(network_.inputs, name, &OnnxModel::Port::name) == 0)
        return Invalid("the model has no input \"", name, "\"; it has: ", names);
    }
    for (const OnnxModel::Port& port : network_.inputs) {
      const auto found = inputs.find(port.name);
      if (found == inputs.end())
        return Invalid("the input \"", port.name, "\" is missing; it takes: ", names);
      const ValueId value = ToFloat(state_.recorder.Id(found->second), port.dtype);
      RETURN_IF_ERROR(graph_.status());
      RETURN_IF_ERROR(Annotate(absl::StrCat("input \"", port.name, "\""), BindInput(port, value)));
    }
    return absl::OkStatus();
  }

  // A weight is looked up at each use, since a node may have assigned it since the last.
  ValueId Read(const std::string& name) {
    if (name.empty()) return kNoValue;
    for (const auto& scope : std::views::reverse(scopes_)) {
      if (const auto found = scope.find(name); found != scope.end()) return found->second;
    }
    const Tensor& stored = network_.initializers.at(name);
    const bool trained = network_.parameters.contains(name);
    if (!trained && !network_.statistics.contains(name)) return scopes_[0][name] = state_.Constant(stored);
    const DType dtype = IsFloat(stored.dtype()) ? DType::kF32 : stored.dtype();
    const Initializer first =
        network_.unread.contains(name) ? Initializer::Constant(0) : Initializer::Values(stored.Cast(dtype));
    const ValueId weight = state_.recorder.Id(state_.recorder.FindVariable(
        name, {dtype, stored.shape()}, trained ? Variable::Kind::kParameter : Variable::Kind::kStatistic,
        first));
    const ValueId narrowed = ToFloat(weight, stored.dtype());
    wide_weights_[narrowed] = weight;
    return narrowed;
  }

  Lowered Lower(const FileNode& node, ValueIds inputs, bool training) {
    const DType dtype = graph_.type(inputs.empty() ? kNoValue : inputs[0]).dtype;
    if (node.op->widens) {
      for (ValueId& input : inputs)
        input = wide_weights_.contains(input) ? wide_weights_.at(input) : ToFloat(input, DType::kF32);
    }
    Call call(state_, node, std::move(inputs), training);
    ASSIGN_OR_RETURN(ValueIds outputs, node.op->lower(call));
    if (node.op->widens) outputs[0] = ToFloat(outputs[0], dtype);
    RETURN_IF_ERROR(graph_.status());
    outputs.resize(node.outputs.size(), kNoValue);
    return outputs;
  }

  absl::Status AddNode(const FileNode& node) {
    graph_.origin = state_.origin;
    ValueIds inputs;
    bool constant = true;
    for (const std::string& name : node.inputs) {
      const ValueId input = Read(name);
      constant &= input == kNoValue || state_.from_constants.contains(input) ||
                  node.op->UseOf(inputs.size()) == Use::kTypeOnly;
      inputs.push_back(input);
    }
    RETURN_IF_ERROR(graph_.status());
    absl::StrAppend(&graph_.origin.scope, graph_.origin.scope.empty() ? "" : ".", node.name);
    graph_.origin.location = absl::StrCat(node.type, " in ", network_.file_name);
    RETURN_IF_ERROR(CheckTypes(node, inputs));

    const bool trains = state_.recorder.Trains(state_.origin.scope, ModuleOf(network_, node));
    if (node.op->lower == nullptr) {
      const Call call(state_, node, inputs, trains);
      ASSIGN_OR_RETURN(const ValueIds outputs, Unroll(call, std::bind_front(&Importer::AddSubgraph, this)));
      if (outputs.size() != node.outputs.size())
        return Invalid("it has ", node.outputs.size(), " outputs, but its subgraph gives ", outputs.size());
      Define(node.outputs, outputs);
      return graph_.status();
    }
    for (size_t i = 0; i < inputs.size() && node.type != "Identity"; ++i) {
      const bool wanted = node.op->UseOf(i) == Use::kSequence;
      if (state_.sequences.contains(inputs[i]) != wanted)
        return Invalid("its input ", i, " must be a ", wanted ? "sequence" : "tensor");
    }
    const auto lowering = [&](const ValueIds& given, bool training) {
      return Lower(node, given, training && trains);
    };
    ASSIGN_OR_RETURN(const ValueIds outputs,
                     fixed_batch_ ? fixed_batch_->Lower(node, inputs, lowering) : lowering(inputs, trains));
    Define(node.outputs, outputs);
    if (const auto mask = network_.depth_masks.find(node.outputs[0]);
        mask != network_.depth_masks.end() && !trains) {
      const Origin own = std::exchange(graph_.origin, state_.origin);
      const ValueId mean = Read(mask->second);
      graph_.origin = own;
      Define(node.outputs, {ToFloat(mean, graph_.type(outputs[0]).dtype)});
    }
    if (constant && !IsRandom(node)) state_.from_constants.insert(outputs.begin(), outputs.end());
    return absl::OkStatus();
  }

  void Define(const std::vector<std::string>& names, const ValueIds& values) {
    for (size_t i = 0; i < names.size(); ++i) scopes_.back()[names[i]] = values[i];
  }

  Lowered AddSubgraph(const Subgraph& subgraph, const ValueIds& inputs) {
    unrolled_ += std::ssize(subgraph.nodes) + 1;
    RETURN_IF_ERROR(CheckUnrolled(static_cast<double>(unrolled_)));
    if (inputs.size() != subgraph.inputs.size() || std::ranges::count(inputs, kNoValue) > 0)
      return Invalid("its subgraph takes ", subgraph.inputs.size(), " inputs, and must be given each");
    const Origin caller = graph_.origin;
    scopes_.emplace_back();
    Define(subgraph.inputs, inputs);
    for (const FileNode& node : subgraph.nodes) RETURN_IF_ERROR(AddNode(node));
    graph_.origin = state_.origin;
    ValueIds outputs;
    for (const std::string& name : subgraph.outputs) {
      RETURN_IF_ERROR(CheckNotDouble(name));
      outputs.push_back(Read(name));
    }
    scopes_.pop_back();
    graph_.origin = caller;
    return outputs;
  }

  const Network& network_;
  ImportOptions options_;
  Graph& graph_;
  ImportState state_;
  std::vector<std::map<std::string, ValueId>> scopes_{1};  // The graph's names, then each open subgraph's.
  int64_t unrolled_ = 0;
  std::set<std::string> doubles_ = network_.doubles;
  std::map<ValueId, ValueId> wide_weights_;  // The f32 variables behind weights of the file's own type.
  std::optional<FixedBatch> fixed_batch_;
};

}  // namespace

Outputs Import(const Network& network, const Scope& scope, const std::map<std::string, Value>& inputs,
               const ImportOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  absl::StatusOr<Outputs> outputs = Importer(network, recorder, options).Run(inputs);
  if (outputs.ok()) return *std::move(outputs);
  recorder.graph().Fail(outputs.status());
  // Model code has no error handling, so it must find every output.
  Outputs unset;
  for (const OnnxModel::Port& port : network.outputs) unset[port.name] = Value();
  return unset;
}

absl::StatusOr<Tensors> RunDeferred(const Network& network, const Tensors& handed_over, int threads) {
  Graph graph;
  absl::StatusOr<Tensors> outputs;
  Recorder::Extend(graph, [&](Recorder& recorder) {
    outputs = Importer(network, recorder, {}).Interpret(handed_over, threads);
    graph.Fail(outputs.status());
    if (!outputs.ok()) outputs = graph.status();  // With the node at fault.
    return Value();
  });
  return outputs;
}

}  // namespace sluice::onnx
