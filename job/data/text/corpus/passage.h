// The unit in which a corpus is read: a range of a file that can be encoded alone.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "job/data/text/corpus/encoder.h"
#include "job/io/file_system.h"

namespace sluice::corpus {

inline constexpr int64_t kMaxLineBytes = jinja::kMaxStringBytes;

struct Passage {
  enum class Form : uint8_t {
    kLine,     // Of JSON.
    kPlain,    // Part of a text file.
    kLiteral,  // Part of the "text" of a long line.
  };

  int64_t offset = 0;
  int64_t first_token = 0;  // In the whole corpus.
  uint32_t file = 0;
  uint32_t bytes = 0;
  uint32_t checksum = 0;
  uint16_t lead = 0;
  Form form = Form::kLine;
  bool first : 1 = true;  // Of its text.
  bool last : 1 = true;
};

absl::StatusOr<Encoded> EncodePassage(const Passage& passage, std::string_view bytes, const Encoder& encoder);

// Gives `take` each passage that begins in [begin, end), without its `first_token`, `file` and `checksum`.
// The range is whole cells. Errors name the file and the line.
using TakePassage = absl::FunctionRef<void(Passage passage, std::string_view bytes, const Encoded& encoded)>;
absl::Status ScanPassages(const InputFile& file, int64_t begin, int64_t end, const Encoder& encoder,
                          TakePassage take);

// "PATH:LINE". It reads the file up to there.
std::string PlaceInFile(const std::string& path, int64_t offset);

}  // namespace sluice::corpus
