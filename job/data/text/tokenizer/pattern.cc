#include "job/data/text/tokenizer/pattern.h"

#include <glog/logging.h>

#include <cstdint>
#include <limits>
#include <string>

#include "absl/strings/str_replace.h"

namespace sluice::tokenizing {

Pattern::Pattern(std::string_view expression)
    : context_(pcre2_match_context_create(nullptr), pcre2_match_context_free) {
  // PCRE2's \s also takes U+180E, which Unicode's does not.
  const std::string exact =
      absl::StrReplaceAll(expression, {{R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(exact.data()), exact.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &offset, nullptr),
              pcre2_code_free);
  CHECK(code_) << "PCRE2 error " << error << " in " << exact;
  // Where the system forbids new machine code, pcre2_match interprets.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  // Our expressions take linear time, and a long run of spaces must not pass for a runaway.
  pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
}

size_t Pattern::Match(std::string_view text) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                                 PCRE2_NO_UTF_CHECK, match.get(), context_.get());
  if (result == PCRE2_ERROR_NOMATCH) return 0;
  CHECK_GE(result, 0);
  return pcre2_get_ovector_pointer(match.get())[1];
}

}  // namespace sluice::tokenizing
