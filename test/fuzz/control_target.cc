#include <algorithm>

#include "comm/control/frame.h"
#include "core/base/status.h"
#include "test/fuzz/targets.h"

namespace sluice::fuzz {
namespace {

constexpr int kRanks = 3;

// What is read, written and read again must be the same. Any payload may come under any type.
absl::Status CheckPayload(const std::string& payload) {
  if (const std::optional<Hello> hello = ParseHello(payload)) {
    if (hello->rank < 0 || hello->rank >= hello->size) return Failed("a hello has the rank ", hello->rank);
    if (Encode(ParseHello(Encode(*hello)).value()) != Encode(*hello)) return Failed("a hello changed");
  }
  if (const std::optional<Roster> roster = ParseRoster(payload, kRanks)) {
    if (roster->nodes.size() != kRanks || std::ranges::min(roster->nodes) < 0)
      return Failed("a roster is unsound");
    if (Encode(ParseRoster(Encode(*roster), kRanks).value()) != Encode(*roster))
      return Failed("a roster changed");
  }
  if (const std::optional<Messages> messages = ParseMessages(payload, kRanks)) {
    if (!messages->empty() && messages->rbegin()->first >= kRanks) return Failed("a message is of no rank");
    if (ParseMessages(Encode(*messages), kRanks) != messages) return Failed("the messages changed");
  }
  const absl::Status status = UnpackStatus(payload);
  const absl::Status again = UnpackStatus(PackStatus(status));
  if (again.code() == status.code() && again.message() == status.message() &&
      CauseOf(again) == CauseOf(status))
    return absl::OkStatus();
  return Failed("a status changed");
}

// The bytes come a few at a time, as from a socket.
absl::Status ParseStream(const std::string& bytes, size_t max_payload_bytes, size_t at_once) {
  std::string waiting;
  std::string taken;
  for (size_t received = 0; received < bytes.size(); received += at_once) {
    waiting += bytes.substr(received, at_once);
    while (true) {
      const absl::StatusOr<std::optional<Frame>> frame = TakeFrame(waiting, max_payload_bytes);
      // No user is to blame for a bad frame, so its error has another code.
      if (!frame.ok()) return Invalid(frame.status().message());
      if (!frame->has_value()) break;
      RETURN_IF_ERROR(CheckPayload((*frame)->payload));
      taken += Encode(**frame);
    }
    if (waiting.size() >= kFrameHeaderBytes + max_payload_bytes)
      return Failed("it waits for more than the limit");
  }
  if (taken + waiting != bytes) return Failed("its frames are not the bytes that came");
  return waiting.empty() ? absl::OkStatus() : Invalid("the last frame is cut short");
}

absl::Status ParseControl(const std::string& bytes) {
  const absl::Status stranger = ParseStream(bytes, kMaxHandshakeBytes, 7);
  return absl::IsInternal(stranger) ? stranger : ParseStream(bytes, kMaxPayloadBytes, bytes.size());
}

void MutateControl(Mutator& mutator, std::string& bytes) {
  std::string rest = bytes;
  std::optional<Frame> first = TakeFrame(rest, kMaxPayloadBytes).value_or(std::nullopt);
  if (!first || mutator.Below(2) == 0) return mutator.Bytes(bytes);
  mutator.Text(first->payload);
  bytes = Encode(*first) + rest;
}

}  // namespace

Target ControlTarget(const std::string& /*root*/) {
  using enum Frame::Type;
  return {.parse = ParseControl,
          .seeds = {Encode({kHello, 1, Encode(Hello{1, kRanks, 0, "nonce", "host", "node"})}),
                    Encode({kStart, 0, Encode(Roster{"host", {0, 0, 1}})}) + Encode({kPing, 0, ""}),
                    Encode({kMessages, 0, Encode(Messages{{0, "a"}, {1, "a"}, {2, "bc"}})}),
                    Encode(FailureFrame(2, Failed("a failure"))) + Encode({kGoodbye, 2, ""})},
          .mutate = MutateControl};
}

}  // namespace sluice::fuzz
