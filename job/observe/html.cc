#include "job/observe/html.h"

#include <utf8_validity.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace sluice {

std::string EscapeHtml(std::string_view text) {
  constexpr std::string_view kReplacement = "\uFFFD";
  constexpr std::string_view kMarkup = "<>&\"'";
  std::string escaped;
  while (true) {
    const size_t valid = utf8_range::SpanStructurallyValid(text);
    for (const char letter : text.substr(0, valid)) {
      if (kMarkup.find(letter) != std::string_view::npos) {
        absl::StrAppend(&escaped, "&#", int{letter}, ";");
      } else if (absl::ascii_iscntrl(letter) && letter != '\n') {
        escaped += kReplacement;
      } else {
        escaped += letter;
      }
    }
    if (valid == text.size()) return escaped;
    escaped += kReplacement;
    text.remove_prefix(valid + 1);
  }
}

std::string LegendKey(std::string_view colour, std::string_view meaning) {
  return absl::StrCat("<span><i class=\"", colour, "\"></i>", EscapeHtml(meaning), "</span>");
}

}  // namespace sluice
