// Shorthand for making and passing on absl::Status.
#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "core/base/cause.h"

namespace sluice {

// The user's job, file or argument is wrong. The command exits with status 2 for this code alone.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Something failed while running.
template <typename... Parts>
absl::Status Failed(const Parts&... parts) {
  return absl::InternalError(absl::StrCat(parts...));
}

// The same error in other words.
template <typename... Parts>
absl::Status Reworded(const absl::Status& status, const Parts&... parts) {
  return WithCause(CauseOf(status), {status.code(), absl::StrCat(parts...)});
}

// Puts "context: " before an error's message.
inline absl::Status Annotate(std::string_view context, const absl::Status& status) {
  if (status.ok() || context.empty()) return status;
  return Reworded(status, context, ": ", status.message());
}

}  // namespace sluice

#define RETURN_IF_ERROR(...)                                                                   \
  do {                                                                                         \
    if (absl::Status sluice_status = (__VA_ARGS__); !sluice_status.ok()) return sluice_status; \
  } while (false)

#define SLUICE_JOIN_TOKENS(a, b) a##b
#define SLUICE_JOIN(a, b) SLUICE_JOIN_TOKENS(a, b)
#define SLUICE_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
#define ASSIGN_OR_RETURN(target, ...) \
  SLUICE_ASSIGN_OR_RETURN(SLUICE_JOIN(sluice_result_, __LINE__), target, __VA_ARGS__)
