#include "test/fuzz/samples.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "glog/logging.h"

namespace sluice::fuzz {

std::string Overwrite(const std::string& path, std::string_view bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  PCHECK(file >= 0 && write(file, bytes.data(), bytes.size()) == std::ssize(bytes) &&
         ftruncate(file, std::ssize(bytes)) == 0 && close(file) == 0)
      << path;
  return path;
}

std::string Repeated(std::string_view piece, size_t times) {
  std::string text(piece);
  while (text.size() < piece.size() * times) text += text;
  text.resize(piece.size() * times);
  return text;
}

std::string Gzipped(std::string_view bytes) {
  constexpr int kSmallWindowAndGzipFrame = 9 + 16;
  z_stream stream{};
  CHECK_EQ(deflateInit2(&stream, Z_BEST_COMPRESSION, Z_DEFLATED, kSmallWindowAndGzipFrame, /*memLevel=*/7,
                        Z_DEFAULT_STRATEGY),
           Z_OK);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  CHECK_EQ(deflate(&stream, Z_FINISH), Z_STREAM_END);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string SafetensorsBytes(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), header, data);
}

onnx::file::Attribute& AddAttribute(onnx::file::Node& node, const std::string& name) {
  onnx::file::Attribute& attribute = *node.add_attribute();
  attribute.set_name(name);
  return attribute;
}

}  // namespace sluice::fuzz
