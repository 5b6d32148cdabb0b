// What a lowering works with: one node, its inputs, and the graph to add to.
//
// The graph has no error when a lowering starts. A builder that fails gives kNoValue, which has the shape of
// a scalar, so a lowering indexes only the shapes of inputs whose rank it has checked.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string_view>

#include "core/base/status.h"
#include "core/ops/attention.h"
#include "core/ops/build.h"
#include "core/ops/composed.h"
#include "job/onnx/network.h"
#include "job/onnx/operators.h"
#include "job/record/recorder.h"

namespace sluice::onnx {

using ops::Scalars;
using ops::SoftmaxForm;

// No tensor has a longer axis, and a sum of a few such sizes cannot overflow.
inline constexpr int64_t kMaxSize = int64_t{1} << 48;

struct SoftmaxSource {
  ValueId input = kNoValue;
  SoftmaxForm form{};
};

// What the nodes of one import share.
struct ImportState {
  const Network& network;
  Recorder& recorder;
  Origin origin;  // Of the whole model. Variables are named within its scope.
  std::map<ValueId, Tensor> known;
  std::set<ValueId> from_constants;       // Values that no input or weight affects.
  std::map<ValueId, ValueIds> sequences;  // Each is known by a value that has no other use.
  std::map<ValueId, SoftmaxSource> softmax_sources;
  bool interprets = false;  // The graph is computed as it grows, and never compiled.

  ValueId Constant(const Tensor& tensor);
};

class Call {
 public:
  Call(ImportState& state, const FileNode& node, ValueIds inputs, bool training)
      : state_(state), node_(node), inputs_(std::move(inputs)), training_(training) {}

  Graph& graph() const { return state_.recorder.graph(); }
  Recorder& recorder() const { return state_.recorder; }
  const FileNode& node() const { return node_; }
  bool is_lossless() const { return state_.network.own.has_value(); }
  bool from_pytorch() const { return state_.network.from_pytorch; }
  int64_t opset() const { return state_.network.opset; }
  bool training() const { return training_; }
  int64_t output_count() const { return std::ssize(node_.outputs); }
  bool Wants(size_t output) const { return output < node_.outputs.size() && !node_.outputs[output].empty(); }

  // kNoValue for one that is left out.
  const ValueIds& inputs() const { return inputs_; }
  ValueId input(size_t i) const { return i < inputs_.size() ? inputs_[i] : kNoValue; }
  bool HasInput(size_t i) const { return input(i) != kNoValue; }
  Shape shape(size_t i) const { return graph().shape(input(i)); }
  int64_t rank(size_t i) const { return std::ssize(shape(i)); }
  DType dtype(size_t i) const { return graph().type(input(i)).dtype; }

  bool Has(std::string_view attribute) const { return node_.attributes.contains(attribute); }
  int64_t Int(std::string_view attribute, int64_t fallback = 0) const;
  double Float(std::string_view attribute, double fallback = 0) const;
  Shape Ints(std::string_view attribute, const Shape& fallback = {}) const;
  DType Type(std::string_view attribute, DType fallback) const;
  std::string_view Text(std::string_view attribute) const;
  Tensor TensorOf(std::string_view attribute, const Tensor& fallback = {}) const;

  // Null unless the value is a constant as it stands.
  const Tensor* Known(ValueId value) const;
  // The elements of an input that decides a shape; none if it is left out.
  absl::StatusOr<Tensor> Evaluate(size_t i, std::string_view what) const;
  // Likewise, however many they are.
  absl::StatusOr<Tensor> Values(size_t i, std::string_view what) const;
  absl::StatusOr<Shape> Integers(size_t i, std::string_view what) const;
  absl::StatusOr<double> Number(size_t i, std::string_view what, double fallback) const;
  absl::StatusOr<bool> Holds(ValueId condition) const;
  // Input i holds rows of one index for each of `sizes`. Checks constants now, and any others each step.
  absl::Status CheckIndices(size_t i, const Shape& sizes) const;

  // Counted from the front, among the axes of the first input.
  absl::StatusOr<int64_t> Axis(int64_t axis) const;
  // That the first input is [N,C,...].
  absl::Status RequireChannels() const;

  bool IsParameter(size_t i) const { return state_.network.parameters.contains(node_.inputs[i]); }
  bool IsStatistic(size_t i) const { return state_.network.statistics.contains(node_.inputs[i]); }
  // Whether the job freezes the initialiser that is input i.
  bool IsFrozen(size_t i) const;
  void AssignStatistic(size_t i, ValueId value) const;

  bool IsSequence(ValueId value) const { return state_.sequences.contains(value); }
  const ValueIds& sequence(size_t i) const { return state_.sequences.at(input(i)); }
  ValueId NewSequence(ValueIds elements) const;

  ValueId Constant(const Tensor& tensor) const { return state_.Constant(tensor); }
  // As ops::Map, but an operand that is one known number becomes part of the formula.
  ValueId Map(const ValueIds& operands, const std::function<Scalar(const Scalars&)>& formula) const;
  ValueId Convert(ValueId value, DType dtype) const;
  ValueId Reshape(ValueId value, const Shape& shape) const { return ops::Reshape(graph(), value, shape); }
  ValueId Softmax(ValueId x, int64_t axis, SoftmaxForm form) const;
  // What `value` is the softmax of, along the last axis, if anything.
  SoftmaxSource SourceOfSoftmax(ValueId value) const;
  // The i64 vector of `formula` over 0, 1, ..., count - 1.
  ValueId Positions(int64_t count, const std::function<Scalar(Scalar)>& formula) const;
  // `x` at `starts` in a tensor of `shape`, and the scalar `fill` around it.
  ValueId PadWith(ValueId x, const Shape& starts, const Shape& shape, ValueId fill) const;

 private:
  template <typename T>
  T Get(std::string_view attribute, const T& fallback) const;

  ImportState& state_;
  const FileNode& node_;
  ValueIds inputs_;
  bool training_;
};

// Counted from the front, and distinct.
absl::StatusOr<Shape> NormalizeAxes(Shape axes, int64_t rank);
using ops::AxisRange;
Shape Sizes(const Shape& shape, int64_t from, int64_t to);
// The shape of a vector of `size` that lies along `axis` when it is broadcast to `rank` axes.
Shape Along(int64_t axis, int64_t rank, int64_t size);
// To the nearest whole number, and on a tie the even one.
Scalar Round(Scalar x);
Scalar IsNaN(Scalar x);
// The maximum's identity.
double Lowest(DType dtype);
// NumPy's matmul, as the attention op if `a` is a softmax that this op can make itself. In attention.cc.
ValueId MatMulOrAttention(const Call& call, ValueId a, ValueId b);
// The op, which is given each key head once if k and v repeat theirs.
ValueId AttendToRepeatedHeads(Graph& graph, ValueId q, ValueId k, ValueId v,
                              const ops::AttentionOptions& options);

}  // namespace sluice::onnx
