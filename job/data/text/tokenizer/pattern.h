// A regular expression of our own choosing, compiled to machine code.
#pragma once

#include <pcre2.h>

#include <memory>
#include <string_view>

namespace sluice::tokenizing {

// Any threads may use one at once.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);

  // The bytes that match at the start of valid UTF-8, or 0.
  size_t Match(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_code> code_;
  std::shared_ptr<pcre2_match_context> context_;
};

}  // namespace sluice::tokenizing
