// Cuts a long text into parts whose tokens, one after another, are those of the whole.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace sluice::corpus {

// Each cell of so many bytes has at most one cut, which depends on nothing far from the cell. So threads can
// cut a file's ranges apart.
inline constexpr int64_t kCellBytes = 4096;
inline constexpr int64_t kMaxPartBytes = int64_t{1} << 22;

// Some tokenizers treat a text's start specially, as by adding a space. So a part is encoded from `context`,
// a little before its start, and then loses its `lead` first tokens.
struct Cut {
  int64_t at = 0;
  int64_t context = 0;
  int lead = 0;
};

struct LongText {
  int64_t bytes;
  absl::FunctionRef<absl::StatusOr<std::string>(int64_t begin, int64_t end)> read;
  absl::FunctionRef<absl::StatusOr<std::vector<int32_t>>(std::string_view text)> encode;
};

// The starts of the parts that begin in [begin, end), which are whole cells, and then the last part's end.
// Once that part has more than kMaxPartBytes, its end is not sought further.
absl::StatusOr<std::vector<Cut>> FindCuts(const LongText& text, int64_t begin, int64_t end);

// Where the first string that has the value `text` begins in a line of valid JSON, after its quote.
size_t FindLiteral(std::string_view line, std::string_view text);
// The value of part of a JSON string, which is given without quotes.
absl::StatusOr<std::string> Unescaped(std::string_view literal);

// Finds places of a text in the JSON string that spells it. They must not go back.
class LiteralCursor {
 public:
  LiteralCursor(std::string_view literal, std::string_view text) : literal_(literal), text_(text) {}
  int64_t OffsetOf(int64_t place);

 private:
  std::string_view literal_;
  std::string_view text_;
  int64_t offset_ = 0;
  int64_t place_ = 0;
};

}  // namespace sluice::corpus
