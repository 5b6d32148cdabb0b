// The parts of reading a file that need its Protobuf messages.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "google/protobuf/io/zero_copy_stream.h"
#include "job/onnx/network.h"
#include "job/onnx/onnx.pb.h"

namespace sluice::onnx {

enum class Message : uint8_t {
  kModel,
  kFunction,
  kTraining,
  kGraph,
  kNode,
  kAttribute,
  kTensor,
  kPort,
  kType,
  kTensorType,
  kShape,
  kFlat,  // Any that holds no other.
};

// Smaller tensors are read at once.
inline constexpr int64_t kLargeTensorBytes = 16 << 10;

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};
// A model's file without the raw data of its large initialisers.
struct Outline {
  // Refuses what CountParts does.
  static absl::StatusOr<Outline> Read(const std::string& path);

  std::string encoded;
  std::map<int, Extent> left_out;  // By the initialiser's number.
  int64_t file_bytes = 0;
};

// Counts the names, lists and messages in an encoded message, without allocating. Each may take two bytes
// there, and hundreds once it is parsed. Refuses too many, and subgraphs that nest too deeply.
absl::StatusOr<int64_t> CountParts(google::protobuf::io::ZeroCopyInputStream& encoded, int bytes,
                                   Message message);
absl::Status CannotParse(int64_t file_bytes);

// For all the tensors of one model, whose external data must lie in the folder of `model_path`.
class TensorReader {
 public:
  explicit TensorReader(std::string model_path) : model_path_(std::move(model_path)) {}

  // In its computed type.
  absl::StatusOr<Tensor> Read(const file::Tensor& stored);
  // Likewise, but a large one comes without data, and with a reader. `raw` is where an Outline left its data.
  absl::StatusOr<std::pair<Tensor, ValueReader>> Find(const file::Tensor& stored, std::optional<Extent> raw);

 private:
  // The file's path, and the offset in it.
  absl::StatusOr<std::pair<std::string, int64_t>> FindExternal(const file::Tensor& stored, DType dtype,
                                                               const Shape& shape);

  std::string model_path_;
  std::map<std::string, int64_t> bytes_taken_;  // From each external file.
};

// Replaces each call of one of the model's own functions by that function's nodes.
absl::Status InlineFunctions(file::Model& model);

// Nothing unless sluice.export wrote the file. In own_record.cc.
inline constexpr char kOwnRecordKey[] = "sluice.export";
absl::StatusOr<std::optional<OwnRecord>> ReadOwnRecord(const file::Model& model);
// Gives the network the detached values and the further outputs of its record, and checks that against it.
absl::Status ApplyOwnRecord(const file::Model& model, Network& network);
absl::Status ReadPort(const file::Port& stored, std::vector<OnnxModel::Port>& ports);

// Network::encoded, from the model's parts. In writer.cc.
absl::StatusOr<std::string> EncodeForWriting(file::Model model, TensorReader& tensors);

// Both are empty unless PyTorch's newer exporter wrote the file.
ExportRecord ReadExportRecord(const file::Graph& graph);
NodeSource ReadNodeSource(const file::Node& node);

}  // namespace sluice::onnx
