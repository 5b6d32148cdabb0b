// Einsum, as products of two operands at a time, from the left.
#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

// The axes of an ellipsis get the labels from 1 on, counted from its end. Letters come after those.
constexpr int64_t kMostUnnamedAxes = ' ';

struct Labelled {
  ValueId value = kNoValue;
  std::string labels;
};

// Those of `labels` that are, or are not, among `others`.
std::string Among(std::string labels, std::string_view others, bool wanted = true) {
  std::erase_if(labels, [&](char label) { return absl::StrContains(others, label) != wanted; });
  return labels;
}

class Contraction {
 public:
  explicit Contraction(const Call& call) : call_(call), graph_(call.graph()) {}

  Lowered Run() {
    RETURN_IF_ERROR(Annotate(absl::StrCat("the equation \"", call_.Text("equation"), "\""), Parse()));
    for (Labelled& operand : operands_) operand = Simplified(operand);
    Labelled result = operands_[0];
    for (size_t i = 1; i < operands_.size(); ++i) {
      std::string needed = result_;
      for (size_t later = i + 1; later < operands_.size(); ++later) needed += operands_[later].labels;
      const Labelled left = Summed(result, needed + operands_[i].labels);
      result = Product(left, Summed(operands_[i], needed + left.labels), needed);
    }
    return ValueIds{call_.Convert(Arranged(Summed(result, result_), result_), call_.dtype(0))};
  }

 private:
  static absl::StatusOr<std::string> Spelled(std::string_view term, int64_t unnamed) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(term, absl::MaxSplits("...", 1));
    if (!std::ranges::all_of(parts.first + parts.second, absl::ascii_isalpha))
      return Invalid("\"", term, "\" must be letters, with at most one ellipsis");
    std::string labels = parts.first;
    for (int64_t i = absl::StrContains(term, "...") ? std::min(unnamed, kMostUnnamedAxes) : 0; i > 0; --i)
      labels += static_cast<char>(i);
    return labels + parts.second;
  }

  absl::Status AddOperand(std::string_view term) {
    const size_t i = operands_.size();
    ASSIGN_OR_RETURN(const std::string labels, Spelled(term, call_.rank(i) + 3 - std::ssize(term)));
    const Shape shape = call_.shape(i);
    if (labels.size() != shape.size())
      return Invalid("\"", term, "\" does not name the axes of ", ToString(shape));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t& size = sizes_.try_emplace(labels[axis], 1).first->second;
      if (size == 1) size = shape[axis];
      if ((shape[axis] != size && shape[axis] != 1) || shape[axis] != shape[labels.find(labels[axis])])
        return Invalid("axis ", axis, " of ", ToString(shape), " differs in size from another of its name");
    }
    operands_.push_back(
        {call_.Convert(call_.input(i), IsFloat(call_.dtype(i)) ? DType::kF32 : DType::kI64), labels});
    return absl::OkStatus();
  }

  absl::Status Parse() {
    const std::string equation = absl::StrReplaceAll(call_.Text("equation"), {{" ", ""}});
    std::pair<std::string, std::string> sides = absl::StrSplit(equation, absl::MaxSplits("->", 1));
    const std::vector<std::string> terms = absl::StrSplit(sides.first, ',');
    if (terms.size() != call_.inputs().size())
      return Invalid("it has ", terms.size(), " terms for ", call_.inputs().size(), " inputs");
    for (const std::string& term : terms) RETURN_IF_ERROR(AddOperand(term));
    if (!absl::StrContains(equation, "->")) {
      sides.second = "...";
      for (const auto& [label, size] : sizes_) {
        if (std::ranges::count(equation, label) == 1) sides.second += label;
      }
    }
    const auto is_unnamed = [](const auto& entry) { return entry.first <= kMostUnnamedAxes; };
    ASSIGN_OR_RETURN(result_, Spelled(sides.second, std::ranges::count_if(sizes_, is_unnamed)));
    for (const char label : result_) {
      if (!sizes_.contains(label) || std::ranges::count(result_, label) > 1)
        return Invalid("its result may name only the operands' axes, and each once");
    }
    return absl::OkStatus();
  }

  Shape SizesOf(std::string_view labels) const {
    Shape sizes;
    for (const char label : labels) sizes.push_back(sizes_.at(label));
    return sizes;
  }

  // `labels` are its own in another order.
  ValueId Arranged(const Labelled& x, std::string_view labels) const {
    std::string unused = x.labels;
    Shape order;
    for (const char label : labels) unused[order.emplace_back(unused.find(label))] = 0;
    return labels == x.labels ? x.value : ops::Transpose(graph_, x.value, order);
  }

  // Without the axes that are broadcast, and with the diagonal of any that have one name.
  Labelled Simplified(Labelled x) const {
    const Shape shape = graph_.shape(x.value);
    if (!graph_.status().ok()) return x;
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (shape[axis] != sizes_.at(x.labels[axis])) x.labels.erase(axis, 1);
    }
    x.value = call_.Reshape(x.value, SizesOf(x.labels));
    for (const auto& [label, size] : sizes_) {
      while (x.labels.find(label) != x.labels.rfind(label)) {
        std::string labels = x.labels;
        labels.erase(labels.find(label), 1);
        labels.erase(labels.find(label), 1) += label;
        Shape flat = SizesOf(labels);
        flat.back() *= size;
        const ValueId diagonal =
            call_.Positions(size, [&](Scalar n) { return n * static_cast<double>(size + 1); });
        x = {ops::Gather(graph_, call_.Reshape(Arranged(x, labels + label), flat), diagonal,
                         std::ssize(labels) - 1),
             labels};
      }
    }
    return x;
  }

  Labelled Summed(const Labelled& x, std::string_view needed) const {
    Shape axes;
    for (const char label : Among(x.labels, needed, false))
      axes.push_back(static_cast<int64_t>(x.labels.find(label)));
    if (axes.empty()) return x;
    const std::string kept = Among(x.labels, needed);
    return {call_.Reshape(ops::Reduce(graph_, ops::kReduceSum, x.value, axes), SizesOf(kept)), kept};
  }

  Labelled Product(const Labelled& a, const Labelled& b, std::string_view needed) const {
    const std::string batch = Among(Among(a.labels, b.labels), needed);
    const std::string inner = Among(Among(a.labels, b.labels), needed, false);
    const std::string rows = Among(a.labels, b.labels, false);
    const std::string columns = Among(b.labels, a.labels, false);
    const auto grouped = [&](const Labelled& x, const std::vector<std::string>& groups) {
      Shape shape = SizesOf(batch);
      for (const std::string& group : groups) shape.push_back(ElementCount(SizesOf(group)));
      return call_.Reshape(Arranged(x, batch + absl::StrJoin(groups, "")), shape);
    };
    ValueId product = kNoValue;
    if (!inner.empty() && IsFloat(call_.dtype(0))) {
      const ValueId left = grouped(a, {rows, inner});
      product = ops::MatMul(graph_, left, grouped(b, {inner, columns}));
    } else {
      product =
          ops::Map(graph_, ScalarOp::kMul, {grouped(a, {rows, "", inner}), grouped(b, {"", columns, inner})});
      if (!inner.empty()) product = ops::Reduce(graph_, ops::kReduceSum, product, {std::ssize(batch) + 2});
    }
    const std::string labels = batch + rows + columns;
    return {call_.Reshape(product, SizesOf(labels)), labels};
  }

  const Call& call_;
  Graph& graph_;
  std::vector<Labelled> operands_;
  std::string result_;
  std::map<char, int64_t> sizes_;
};

}  // namespace

std::vector<Operator> EinsumOperators() {
  return {{"Einsum", "x*", [](Call& call) { return Contraction(call).Run(); }, "equation:!s"}};
}

}  // namespace sluice::onnx
