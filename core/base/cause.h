// What code may need to know of an error, so that none reads its message. It survives Annotate, and the way
// to other ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace sluice {

struct Cause {
  enum class Kind : uint8_t {
    kOther,
    kChangedInUse,  // An input no longer holds what was read of it.
    kStall,         // The message says which actors wait.
    kLostRank,      // The number is that rank.
    kLoneValue,     // Batch norm has one value for each channel. The number is the batch.
    // The setting that is to blame.
    kFreezePattern,  // The number is its place in the list.
    kFreeze,
    kTrainablePattern,  // Likewise.
    kScopePattern,
    kGroup,
    kMemoryLimit,
    kMicroBatches,
    kPipeline,
    kTensor,
    kModel,
    kBatch,
    kDevice,
    kLora,
    kExpert,
    kContext,
    kInterleave,
    kFixedShares,
  };

  Kind kind = Kind::kOther;
  int64_t number = 0;

  bool operator==(const Cause&) const = default;

  // As one line.
  std::string Encode() const { return absl::StrCat(static_cast<int>(kind), " ", number); }
  static Cause Parse(std::string_view text) {
    const size_t space = text.find(' ');
    uint32_t kind = 0;
    int64_t number = 0;
    if (space == std::string_view::npos || !absl::SimpleAtoi(text.substr(0, space), &kind) ||
        !absl::SimpleAtoi(text.substr(space + 1), &number)) {
      return {};
    }
    return {static_cast<Kind>(kind), number};
  }
};

inline constexpr std::string_view kCausePayload = "sluice/cause";

// Leaves a success as it is.
inline absl::Status WithCause(Cause cause, absl::Status status) {
  if (cause != Cause()) status.SetPayload(kCausePayload, absl::Cord(cause.Encode()));
  return status;
}

inline Cause CauseOf(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kCausePayload);
  return payload ? Cause::Parse(std::string(*payload)) : Cause();
}

}  // namespace sluice
