#include "job/onnx/control.h"

#include <algorithm>
#include <limits>

namespace sluice::onnx {
namespace {

constexpr int64_t kMaxSequenceLength = 1 << 12;
constexpr int64_t kMaxUnrolledNodes = 1 << 16;

const Subgraph& SubgraphOf(const Call& call, const char* attribute) {
  return *std::get<std::shared_ptr<const Subgraph>>(call.node().attributes.at(attribute));
}

Lowered Loop(const Call& call, const SubgraphImporter& add) {
  const Subgraph& body = SubgraphOf(call, "body");
  ASSIGN_OR_RETURN(const double trips,
                   call.Number(0, "the trip count", std::numeric_limits<double>::infinity()));
  // Without a condition nothing ends it early.
  if (!call.HasInput(1)) RETURN_IF_ERROR(CheckUnrolled(trips * static_cast<double>(body.nodes.size() + 1)));
  // The trip's number, the condition, and the values that are carried from trip to trip.
  ValueIds carried = call.inputs();
  carried.resize(std::max<size_t>(carried.size(), 2), kNoValue);
  if (!call.HasInput(1)) carried[1] = call.Constant(Tensor::Of<uint8_t>({}, {1}).Cast(DType::kBool));
  if (body.outputs.size() + 1 < carried.size())
    return Invalid("its body must give a condition and ", carried.size() - 2, " carried values");
  std::vector<ValueIds> scans(body.outputs.size() + 1 - carried.size());
  for (int64_t trip = 0; static_cast<double>(trip) < trips; ++trip) {
    if (call.HasInput(1)) {
      ASSIGN_OR_RETURN(const bool goes_on, call.Holds(carried[1]));
      if (!goes_on) break;
    }
    carried[0] = call.Constant(Tensor::Of<int64_t>({}, {trip}));
    ASSIGN_OR_RETURN(const ValueIds results, add(body, carried));
    std::copy_n(results.begin(), carried.size() - 1, carried.begin() + 1);
    for (size_t i = 0; i < scans.size(); ++i) scans[i].push_back(results[carried.size() - 1 + i]);
  }
  ValueIds outputs(carried.begin() + 2, carried.end());
  if (std::ranges::count(outputs, kNoValue) > 0) return Invalid("a carried value is left out");
  for (const ValueIds& scan : scans) {
    if (scan.empty() || std::ranges::any_of(scan, [&](ValueId value) { return call.IsSequence(value); }))
      return Invalid("a scan output needs one trip or more, and a tensor from each");
    outputs.push_back(ops::Stack(call.graph(), scan, 0));
  }
  return outputs;
}

// From input `i`, counted from the front, and at most `last`, which is also the default.
absl::StatusOr<int64_t> Position(const Call& call, size_t i, int64_t last) {
  const auto length = static_cast<double>(call.sequence(0).size());
  ASSIGN_OR_RETURN(const double position, call.Number(i, "the position", static_cast<double>(last)));
  if (!(position >= -length && position <= static_cast<double>(last)))
    return Invalid("the position ", position, " is out of range for a sequence of ", length);
  return static_cast<int64_t>(position < 0 ? position + length : position);
}

Lowered SequenceEmpty(Call& call) { return ValueIds{call.NewSequence({})}; }
Lowered SequenceConstruct(Call& call) { return ValueIds{call.NewSequence(call.inputs())}; }

Lowered SequenceAt(Call& call) {
  ASSIGN_OR_RETURN(const int64_t position, Position(call, 1, std::ssize(call.sequence(0)) - 1));
  return ValueIds{call.sequence(0)[position]};
}

Lowered SequenceInsert(Call& call) {
  ValueIds elements = call.sequence(0);
  if (std::ssize(elements) >= kMaxSequenceLength)
    return Invalid("a sequence may have at most ", kMaxSequenceLength, " tensors");
  ASSIGN_OR_RETURN(const int64_t position, Position(call, 2, std::ssize(elements)));
  elements.insert(elements.begin() + position, call.input(1));
  return ValueIds{call.NewSequence(std::move(elements))};
}

Lowered SequenceErase(Call& call) {
  ValueIds elements = call.sequence(0);
  ASSIGN_OR_RETURN(const int64_t position, Position(call, 1, std::ssize(elements) - 1));
  elements.erase(elements.begin() + position);
  return ValueIds{call.NewSequence(std::move(elements))};
}

Lowered SequenceLength(Call& call) {
  return ValueIds{call.Constant(Tensor::Of<int64_t>({}, {std::ssize(call.sequence(0))}))};
}

Lowered ConcatFromSequence(Call& call) {
  const ValueIds& parts = call.sequence(0);
  if (parts.empty()) return Invalid("the sequence is empty");
  const bool stacks = call.Int("new_axis") != 0;
  ASSIGN_OR_RETURN(const Shape axis,
                   NormalizeAxes({call.Int("axis")}, call.graph().type(parts[0]).rank() + (stacks ? 1 : 0)));
  return ValueIds{stacks ? ops::Stack(call.graph(), parts, axis[0])
                         : ops::Concat(call.graph(), parts, axis[0])};
}

Lowered SplitToSequence(Call& call) {
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis")));
  ASSIGN_OR_RETURN(const Shape split, call.Integers(1, "the split"));
  Shape shape = call.shape(0);
  const int64_t whole = shape[axis];
  shape.erase(shape.begin() + axis);
  // A scalar is the size of every part but the last.
  const bool listed = call.rank(1) > 0;
  ValueIds parts;
  int64_t start = 0;
  while (listed ? parts.size() < split.size() : start < whole) {
    const int64_t size = listed ? split[parts.size()] : std::min(split.empty() ? 1 : split[0], whole - start);
    if (size < 0 || size > whole - start || std::ssize(parts) == kMaxSequenceLength) break;
    const ValueId part = ops::Part(call.graph(), call.input(0), axis, start, size);
    parts.push_back(call.HasInput(1) || call.Int("keepdims", 1) != 0 ? part : call.Reshape(part, shape));
    start += size;
  }
  if (start == whole && (!listed || parts.size() == split.size())) return ValueIds{call.NewSequence(parts)};
  return Invalid("axis ", axis, " of ", ToString(call.shape(0)), " cannot be split by ", ToString(split),
                 " into at most ", kMaxSequenceLength, " parts");
}

}  // namespace

absl::Status CheckUnrolled(double nodes) {
  if (nodes > kMaxUnrolledNodes) return Invalid("loops unroll to more than ", kMaxUnrolledNodes, " nodes");
  return absl::OkStatus();
}

Lowered Unroll(const Call& call, const SubgraphImporter& add) {
  if (call.node().type == "Loop") return Loop(call, add);
  ASSIGN_OR_RETURN(const bool holds, call.Holds(call.input(0)));
  return add(SubgraphOf(call, holds ? "then_branch" : "else_branch"), {});
}

std::vector<Operator> ControlOperators() {
  constexpr size_t kAny = std::numeric_limits<size_t>::max();
  return {
      {"ConcatFromSequence", "q", ConcatFromSequence, "axis:!i new_axis:i"},
      {"If", "e", nullptr, "then_branch:!g else_branch:!g", kAny},
      {"Loop", "|eex*", nullptr, "body:!g", kAny},
      {"SequenceAt", "qe", SequenceAt},
      {"SequenceConstruct", "x*", SequenceConstruct},
      {"SequenceEmpty", "", SequenceEmpty, "dtype:e"},
      {"SequenceErase", "q|e", SequenceErase},
      {"SequenceInsert", "qx|e", SequenceInsert},
      {"SequenceLength", "q", SequenceLength},
      {"SplitToSequence", "x|e", SplitToSequence, "axis:i keepdims:i"},
  };
}

}  // namespace sluice::onnx
