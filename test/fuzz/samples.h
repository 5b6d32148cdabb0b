// Makes the files that the targets and the tests of limits give to parsers.
#pragma once

#include <string>
#include <string_view>

#include "job/onnx/onnx.pb.h"

namespace sluice::fuzz {

// Returns `path`. Unlike truncating and writing, this makes no file system flush the file.
std::string Overwrite(const std::string& path, std::string_view bytes);

std::string Repeated(std::string_view piece, size_t times);
std::string Gzipped(std::string_view bytes);
std::string SafetensorsBytes(std::string_view header, std::string_view data);
onnx::file::Attribute& AddAttribute(onnx::file::Node& node, const std::string& name);

}  // namespace sluice::fuzz
