// Measures an encoded message before Protobuf, which limits only its bytes, is given it.
#include <algorithm>

#include "core/base/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kMaxParts = 1 << 22;
// A subgraph takes three of the 100 levels that Protobuf allows.
constexpr int kMaxSubgraphDepth = 24;

enum WireType : uint8_t { kVarint, kFixed64, kDelimited, kGroupStart, kGroupEnd, kFixed32 };

// The fields of onnx.proto that hold messages.
struct Nesting {
  Message outer;
  uint32_t field;
  Message inner;
};
constexpr Nesting kNestings[] = {
    {Message::kModel, file::Model::kGraphFieldNumber, Message::kGraph},
    {Message::kModel, file::Model::kOpsetImportFieldNumber, Message::kFlat},
    {Message::kModel, file::Model::kFunctionsFieldNumber, Message::kFunction},
    {Message::kModel, file::Model::kMetadataPropsFieldNumber, Message::kFlat},
    {Message::kModel, file::Model::kTrainingInfoFieldNumber, Message::kTraining},
    {Message::kTraining, file::Training::kAlgorithmFieldNumber, Message::kGraph},
    {Message::kTraining, file::Training::kUpdateBindingFieldNumber, Message::kFlat},
    {Message::kFunction, file::Function::kNodeFieldNumber, Message::kNode},
    {Message::kFunction, file::Function::kAttributeProtoFieldNumber, Message::kAttribute},
    {Message::kGraph, file::Graph::kNodeFieldNumber, Message::kNode},
    {Message::kGraph, file::Graph::kInitializerFieldNumber, Message::kTensor},
    {Message::kGraph, file::Graph::kInputFieldNumber, Message::kPort},
    {Message::kGraph, file::Graph::kOutputFieldNumber, Message::kPort},
    {Message::kGraph, file::Graph::kValueInfoFieldNumber, Message::kPort},
    {Message::kGraph, file::Graph::kMetadataPropsFieldNumber, Message::kFlat},
    {Message::kNode, file::Node::kAttributeFieldNumber, Message::kAttribute},
    {Message::kNode, file::Node::kMetadataPropsFieldNumber, Message::kFlat},
    {Message::kAttribute, file::Attribute::kTFieldNumber, Message::kTensor},
    {Message::kAttribute, file::Attribute::kGFieldNumber, Message::kGraph},
    {Message::kTensor, file::Tensor::kExternalDataFieldNumber, Message::kFlat},
    {Message::kPort, file::Port::kTypeFieldNumber, Message::kType},
    {Message::kPort, file::Port::kMetadataPropsFieldNumber, Message::kFlat},
    {Message::kType, file::Port::Type::kTensorTypeFieldNumber, Message::kTensorType},
    {Message::kTensorType, file::Port::TensorType::kShapeFieldNumber, Message::kShape},
    {Message::kShape, file::Port::Shape::kDimFieldNumber, Message::kFlat}};

class PartCounter {
 public:
  PartCounter(google::protobuf::io::CodedInputStream& input, int bytes) : bytes_(bytes), input_(input) {}

  int64_t parts() const { return parts_; }

  // Goes through the message that ends at byte `end`.
  absl::Status Count(Message message, int end, int depth) {
    if (depth > kMaxSubgraphDepth)
      return Invalid("its subgraphs nest more than ", kMaxSubgraphDepth, " deep");
    while (input_.CurrentPosition() < end) {
      const uint32_t tag = input_.ReadTag();
      const uint32_t type = tag & 7;
      if (type == kDelimited) {
        RETURN_IF_ERROR(CountPart(message, tag >> 3, end, depth));
      } else if (tag == 0 || !SkipNumber(type)) {
        return CannotParse(bytes_);
      }
    }
    return input_.CurrentPosition() == end ? absl::OkStatus() : CannotParse(bytes_);
  }

 private:
  // The format has no groups.
  bool SkipNumber(uint32_t type) {
    if (uint64_t number = 0; type == kVarint) return input_.ReadVarint64(&number);
    return (type == kFixed64 && input_.Skip(sizeof(uint64_t))) ||
           (type == kFixed32 && input_.Skip(sizeof(uint32_t)));
  }

  absl::Status CountPart(Message outer, uint32_t field, int end, int depth) {
    if (++parts_ > kMaxParts) return Invalid("it has more than ", kMaxParts, " nodes, names and other parts");
    int bytes = 0;
    if (!input_.ReadVarintSizeAsInt(&bytes) || bytes > end - input_.CurrentPosition())
      return CannotParse(bytes_);
    const Nesting* nesting = std::ranges::find_if(
        kNestings, [&](const Nesting& each) { return each.outer == outer && each.field == field; });
    if (nesting == std::end(kNestings)) {
      return input_.Skip(bytes) ? absl::OkStatus() : CannotParse(bytes_);
    }
    const bool subgraph = outer == Message::kAttribute && nesting->inner == Message::kGraph;
    return Count(nesting->inner, input_.CurrentPosition() + bytes, subgraph ? depth + 1 : depth);
  }

  int bytes_;
  google::protobuf::io::CodedInputStream& input_;
  int64_t parts_ = 0;
};

}  // namespace

absl::Status CannotParse(int64_t file_bytes) {
  return Invalid("cannot parse its ", file_bytes, " bytes, so it is truncated or no ONNX model");
}

absl::StatusOr<int64_t> CountParts(google::protobuf::io::ZeroCopyInputStream& encoded, int bytes,
                                   Message message) {
  google::protobuf::io::CodedInputStream input(&encoded);
  PartCounter counter(input, bytes);
  RETURN_IF_ERROR(counter.Count(message, bytes, /*depth=*/0));
  return counter.parts();
}

}  // namespace sluice::onnx
