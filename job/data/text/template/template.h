// The part of Jinja that chat templates use. It reaches nothing but its variables.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/data/text/template/object.h"

namespace sluice::jinja {

inline constexpr int64_t kMaxTemplateBytes = 1 << 20;

// Errors are Invalid, and begin with "line N: ". Any thread may render.
class Template {
 public:
  static absl::StatusOr<Template> Parse(std::string_view source);
  absl::StatusOr<std::string> Render(const Object::Entries& variables) const;

 private:
  struct Parsed;

  std::shared_ptr<const Parsed> parsed_;
};

}  // namespace sluice::jinja
