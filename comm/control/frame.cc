#include "comm/control/frame.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <climits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxStatusBytes = size_t{64} << 10;

using HeaderWords = std::array<uint32_t, 3>;
static_assert(sizeof(HeaderWords) == kFrameHeaderBytes);

// None unless there are just so many.
std::vector<std::string_view> Lines(std::string_view text, int count) {
  if (std::ranges::count(text, '\n') + 1 != count) return {};
  return absl::StrSplit(text, '\n');
}

bool ParseCount(std::string_view text, int& count) { return absl::SimpleAtoi(text, &count) && count >= 0; }

// Four cores to a letter.
std::string EncodeCores(const CoreSet& cores) {
  std::string text(cores.size() / 4, 'a');
  for (size_t core = 0; core < cores.size(); ++core) {
    if (cores[core]) text[core / 4] = static_cast<char>(text[core / 4] + (1 << core % 4));
  }
  return text;
}

bool ParseCores(std::string_view text, CoreSet& cores) {
  if (text.size() != cores.size() / 4) return false;
  for (size_t core = 0; core < cores.size(); ++core)
    cores[core] = ((text[core / 4] - 'a') >> core % 4 & 1) != 0;
  return true;
}

}  // namespace

std::string Encode(const Frame& frame) {
  const HeaderWords words = {htonl(static_cast<uint32_t>(frame.type)), htonl(frame.rank),
                             htonl(frame.payload.size())};
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&words), sizeof words), frame.payload);
}

absl::StatusOr<FrameHeader> ParseFrameHeader(std::string_view bytes, size_t max_payload_bytes) {
  HeaderWords words{};
  if (bytes.copy(reinterpret_cast<char*>(&words), sizeof words) < sizeof words)
    return Failed("a control message's header is cut short");
  for (uint32_t& word : words) word = ntohl(word);
  const auto [type, rank, payload_bytes] = words;
  if (type > static_cast<uint32_t>(Frame::Type::kMessages) || rank > INT_MAX)
    return Failed("a control message cannot have the type ", type, " and the rank ", rank);
  if (payload_bytes > max_payload_bytes)
    return Failed("a control message has ", payload_bytes, " bytes, but the limit is ", max_payload_bytes);
  return FrameHeader{static_cast<Frame::Type>(type), static_cast<int>(rank), payload_bytes};
}

absl::StatusOr<std::optional<Frame>> TakeFrame(std::string& bytes, size_t max_payload_bytes) {
  if (bytes.size() < kFrameHeaderBytes) return std::nullopt;
  ASSIGN_OR_RETURN(const FrameHeader header, ParseFrameHeader(bytes, max_payload_bytes));
  const size_t end = kFrameHeaderBytes + header.payload_bytes;
  if (bytes.size() < end) return std::nullopt;
  // The frame takes the buffer along, so that a long message leaves no memory behind.
  std::string payload = std::exchange(bytes, bytes.substr(end));
  payload.erase(end).erase(0, kFrameHeaderBytes);
  return Frame{header.type, header.rank, std::move(payload)};
}

// Each run is its first rank, its length and its message's size, and then that message.
std::string Encode(const Messages& messages) {
  std::string bytes;
  for (auto first = messages.begin(); first != messages.end();) {
    auto end = first;
    int length = 0;
    while (end != messages.end() && end->first == first->first + length && end->second == first->second)
      ++end, ++length;
    const HeaderWords words = {htonl(first->first), htonl(length), htonl(first->second.size())};
    absl::StrAppend(&bytes, std::string_view(reinterpret_cast<const char*>(&words), sizeof words),
                    first->second);
    first = end;
  }
  return bytes;
}

std::optional<Messages> ParseMessages(std::string_view bytes, int ranks) {
  Messages messages;
  for (int64_t next = 0; !bytes.empty();) {
    HeaderWords words{};
    if (bytes.copy(reinterpret_cast<char*>(&words), sizeof words) < sizeof words) return std::nullopt;
    bytes.remove_prefix(sizeof words);
    const int64_t first = ntohl(words[0]);
    const int64_t end = first + ntohl(words[1]);
    const size_t size = ntohl(words[2]);
    if (first < next || end > ranks || size > std::min(bytes.size(), MostHeldBytes(ranks)))
      return std::nullopt;
    for (next = first; next < end; ++next) messages.emplace_hint(messages.end(), next, bytes.substr(0, size));
    bytes.remove_prefix(size);
  }
  return messages;
}

std::string PackStatus(const absl::Status& status) {
  return absl::StrCat(std::string(1, static_cast<char>(status.code())), CauseOf(status).Encode(), "\n",
                      status.message().substr(0, kMaxStatusBytes));
}

absl::Status UnpackStatus(std::string_view bytes) {
  const size_t end = bytes.find('\n', 1);
  if (end == std::string_view::npos) return Failed("a control message lacks its status");
  return WithCause(Cause::Parse(bytes.substr(1, end - 1)),
                   {static_cast<absl::StatusCode>(static_cast<uint8_t>(bytes[0])),
                    bytes.substr(end + 1, kMaxStatusBytes)});
}

Frame FailureFrame(int rank, const absl::Status& status) {
  return {Frame::Type::kFailure, rank, PackStatus(status)};
}

std::string Encode(const Hello& hello) {
  return absl::StrCat(hello.rank, "\n", hello.size, "\n", hello.attempt, "\n", hello.nonce, "\n", hello.host,
                      "\n", hello.node, "\n", EncodeCores(hello.cores));
}

std::optional<Hello> ParseHello(std::string_view payload) {
  const std::vector<std::string_view> lines = Lines(payload, 7);
  Hello hello;
  if (lines.empty() || !ParseCount(lines[0], hello.rank) || !ParseCount(lines[1], hello.size) ||
      !ParseCount(lines[2], hello.attempt) || hello.rank >= hello.size ||
      !ParseCores(lines[6], hello.cores)) {
    return std::nullopt;
  }
  hello.nonce = lines[3];
  hello.host = lines[4];
  hello.node = lines[5];
  return hello;
}

std::string Encode(const Roster& roster) {
  return absl::StrCat(absl::StrJoin(roster.nodes, "\n"), "\n", roster.ranks_sharing_cores, "\n",
                      roster.first_address, "\n", roster.first_host);
}

std::optional<Roster> ParseRoster(std::string_view payload, int ranks) {
  const std::vector<std::string_view> lines = Lines(payload, ranks + 3);
  if (lines.empty()) return std::nullopt;
  Roster roster{std::string(lines.back()), std::vector<int>(ranks), std::string(lines[ranks + 1])};
  if (!ParseCount(lines[ranks], roster.ranks_sharing_cores) || roster.ranks_sharing_cores < 1)
    return std::nullopt;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!ParseCount(lines[rank], roster.nodes[rank])) return std::nullopt;
  }
  return roster;
}

}  // namespace sluice
