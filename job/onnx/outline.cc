// Protobuf would copy every weight that is embedded in the file, so they are skipped before it parses the
// rest.
#include <unistd.h>

#include <limits>
#include <span>

#include "core/base/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl.h"
#include "google/protobuf/wire_format_lite.h"
#include "job/io/file_system.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

namespace io = google::protobuf::io;
using Wire = google::protobuf::internal::WireFormatLite;

// The fields that lead from a model to an initialiser's data.
constexpr int kWayToData[] = {file::Model::kGraphFieldNumber, file::Graph::kInitializerFieldNumber,
                              file::Tensor::kRawDataFieldNumber};

class Outliner {
 public:
  Outliner(io::CodedInputStream& input, Outline& outline) : input_(input), outline_(outline) {}

  // Copies the next `bytes`, which are a message. False if they are none.
  bool Copy(int bytes, std::span<const int> way, std::string& copy) {
    io::StringOutputStream stream(&copy);
    io::CodedOutputStream output(&stream);
    const int end = input_.CurrentPosition() + bytes;
    const io::CodedInputStream::Limit outer = input_.PushLimit(bytes);
    while (input_.CurrentPosition() < end) {
      const uint32_t tag = input_.ReadTag();
      const bool leads = tag == Wire::MakeTag(way[0], Wire::WIRETYPE_LENGTH_DELIMITED);
      if (!(leads ? Follow(way, end, output) : Wire::SkipField(&input_, tag, &output))) return false;
    }
    input_.PopLimit(outer);
    return true;
  }

 private:
  bool Follow(std::span<const int> way, int end, io::CodedOutputStream& output) {
    int bytes = 0;
    if (!input_.ReadVarintSizeAsInt(&bytes) || bytes > end - input_.CurrentPosition()) return false;
    std::string content;
    if (way.size() > 1) {
      if (way.size() == 2) ++initializer_;
      if (!Copy(bytes, way.subspan(1), content)) return false;
    } else if (bytes >= kLargeTensorBytes) {
      outline_.left_out[initializer_] = {input_.CurrentPosition(), bytes};
      return input_.Skip(bytes);
    } else {
      outline_.left_out.erase(initializer_);  // Of a field that is repeated, the last counts.
      if (!input_.ReadString(&content, bytes)) return false;
    }
    Wire::WriteBytes(way[0], content, &output);
    return true;
  }

  io::CodedInputStream& input_;
  Outline& outline_;
  int initializer_ = -1;
};

}  // namespace

absl::StatusOr<Outline> Outline::Read(const std::string& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
  constexpr int kMostBytes = std::numeric_limits<int>::max();
  if (file->size() > kMostBytes) return file->ReadAll(kMostBytes).status();
  const int bytes = static_cast<int>(file->size());
  io::FileInputStream counted(file->descriptor());
  RETURN_IF_ERROR(Annotate(path, CountParts(counted, bytes, Message::kModel).status()));
  lseek(file->descriptor(), 0, SEEK_SET);
  io::FileInputStream stream(file->descriptor());
  io::CodedInputStream input(&stream);
  Outline outline{.file_bytes = file->size()};
  if (Outliner(input, outline).Copy(bytes, kWayToData, outline.encoded)) return outline;
  return Annotate(path, CannotParse(file->size()));
}

}  // namespace sluice::onnx
