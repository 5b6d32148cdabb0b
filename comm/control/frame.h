// Control messages as bytes. The parsers take anything, and touch no socket.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct Frame {
  enum class Type : uint8_t {
    kChallenge,  // From rank 0 to whoever connects: the protocol and a nonce.
    kHello,      // The answer: a proof of the token, then a Hello.
    kRefusal,    // From rank 0: the proof is wrong.
    kWelcome,    // From rank 0: its own proof.
    kStart,      // From rank 0: all have joined. A Roster.
    kMessage,    // A rank's part of an AllGather, after one byte for the channel.
    kFailure,    // A packed status.
    kPing,
    kPong,
    kGoodbye,
    kMessages,  // From rank 0: the channel's byte, and then the Messages that it has held back.
  };

  Type type;
  int rank;  // Where it came from, also when rank 0 passes it on.
  std::string payload;
};

// On the wire, each in 32 bits in network byte order.
struct FrameHeader {
  Frame::Type type;
  int rank;
  size_t payload_bytes;
};

inline constexpr size_t kFrameHeaderBytes = 12;
inline constexpr size_t kMaxPayloadBytes = size_t{256} << 20;
// From one who has not yet proved the token.
inline constexpr size_t kMaxHandshakeBytes = 1024;

std::string Encode(const Frame& frame);
absl::StatusOr<FrameHeader> ParseFrameHeader(std::string_view bytes, size_t max_payload_bytes);
// Removes the first frame from `bytes`, if all of it is there. A bad header is an error at once.
absl::StatusOr<std::optional<Frame>> TakeFrame(std::string& bytes, size_t max_payload_bytes);

// Ranks' parts of one AllGather, by rank. On the wire, neighbours that are equal take the room of one.
using Messages = std::map<int, std::string>;
// Of each, so that all fit one frame.
inline size_t MostHeldBytes(int ranks) { return kMaxPayloadBytes / 2 / ranks; }
std::string Encode(const Messages& messages);
std::optional<Messages> ParseMessages(std::string_view bytes, int ranks);

// The code in one byte, a line for the Cause, and then the message, cut to 64 KiB.
std::string PackStatus(const absl::Status& status);
absl::Status UnpackStatus(std::string_view bytes);
Frame FailureFrame(int rank, const absl::Status& status);

using CoreSet = std::bitset<1024>;  // As many as a cpu_set_t holds.

// What a rank says of itself as it joins. On the wire, a line for each.
struct Hello {
  int rank = 0;
  int size = 0;
  int attempt = 0;
  std::string nonce;
  std::string host;
  std::string node;
  CoreSet cores;  // That it may run on.
};

std::string Encode(const Hello& hello);
std::optional<Hello> ParseHello(std::string_view payload);

// Where the ranks are, as told to one of them.
struct Roster {
  std::string first_host;       // Rank 0's.
  std::vector<int> nodes;       // By rank.
  std::string first_address;    // At which the other hosts have reached rank 0.
  int ranks_sharing_cores = 1;  // With this one, itself included.
};

std::string Encode(const Roster& roster);
std::optional<Roster> ParseRoster(std::string_view payload, int ranks);

}  // namespace sluice
