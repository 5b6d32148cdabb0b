#include "job/observe/event_file.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/observe/event.pb.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

using events::Event;

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".sluice";
constexpr size_t kSecondsDigits = 10;
constexpr size_t kBytesPerWrite = 1 << 20;

double Now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The time in the name of one of our files.
std::optional<int64_t> SecondsOf(const std::filesystem::path& path) {
  const std::string name = path.filename();
  std::string_view digits = name;
  int64_t seconds = 0;
  if (absl::ConsumePrefix(&digits, kPrefix) && absl::ConsumeSuffix(&digits, kSuffix) &&
      digits.size() == kSecondsDigits && absl::SimpleAtoi(digits, &seconds)) {
    return seconds;
  }
  return std::nullopt;
}

// ---- A record is a length of eight bytes and then a message, each followed by its checksum.

static_assert(std::endian::native == std::endian::little);

template <typename Number>
std::string BytesOf(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string ChecksumOf(std::string_view bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return BytesOf(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

std::string RecordOf(const Event& event) {
  const std::string message = event.SerializeAsString();
  const std::string length = BytesOf(uint64_t{message.size()});
  return absl::StrCat(length, ChecksumOf(length), message, ChecksumOf(message));
}

std::optional<std::string> ReadChecked(std::istream& file, size_t size) {
  std::string bytes(size + sizeof(uint32_t), '\0');
  if (!file.read(bytes.data(), std::ssize(bytes))) return std::nullopt;
  const std::string checksum = bytes.substr(size);
  bytes.resize(size);
  return checksum == ChecksumOf(bytes) ? std::optional(std::move(bytes)) : std::nullopt;
}

// Nothing at the end of the file, or where it is damaged.
std::optional<Event> ReadRecord(std::istream& file) {
  constexpr uint64_t kLongest = 1 << 16;
  uint64_t size = 0;
  const std::optional<std::string> length = ReadChecked(file, sizeof(size));
  if (!length) return std::nullopt;
  std::memcpy(&size, length->data(), sizeof(size));
  const std::optional<std::string> message = size <= kLongest ? ReadChecked(file, size) : std::nullopt;
  Event event;
  return message && event.ParseFromString(*message) ? std::optional(std::move(event)) : std::nullopt;
}

// ---- Rows.

// Nothing for a line that is no row, which metrics.jsonl keeps if someone put it there.
std::optional<Event> EventOf(std::string_view line) {
  const auto row = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!row.contains("step") || !row["step"].is_number_integer()) return std::nullopt;
  Event event;
  event.set_wall_time(Now());
  event.set_step(row["step"].get<int64_t>());
  for (const auto& [key, value] : row.items()) {
    if (key == "step" || !(value.is_number() || value.is_null())) continue;
    events::Scalar& scalar = *event.mutable_summary()->add_scalars();
    // The one key that both kinds of row have.
    scalar.set_tag(key == "skipped" && row.contains("eval_loss") ? "eval_skipped" : key);
    scalar.set_value(value.is_null() ? NAN : value.get<float>());
  }
  return event;
}

// A step, and whether the row is its evaluation's.
using RowKey = std::pair<int64_t, bool>;

RowKey KeyOf(const Event& event) {
  return {event.step(), std::ranges::count(event.summary().scalars(), "eval_loss", &events::Scalar::tag) > 0};
}

// When each row was first written, which the rows themselves do not say.
std::map<RowKey, double> WallTimesIn(const std::vector<std::string>& paths) {
  std::map<RowKey, double> times;
  for (const std::string& path : paths) {
    std::ifstream file(path, std::ios::binary);
    while (const std::optional<Event> event = ReadRecord(file)) {
      if (event->has_summary()) times[KeyOf(*event)] = event->wall_time();
    }
  }
  return times;
}

std::string Preamble() {
  Event version;
  version.set_wall_time(Now());
  Event start = version;
  version.set_file_version("brain.Event:2");
  // A reader that has seen an earlier file, such as one that a kill left, forgets its steps here.
  start.mutable_session()->set_status(events::Session::START);
  return RecordOf(version) + RecordOf(start);
}

}  // namespace

std::vector<std::string> EventFile::In(const std::string& folder) {
  std::vector<std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (SecondsOf(entry->path())) paths.push_back(entry->path());
  }
  std::ranges::sort(paths);
  return paths;
}

absl::StatusOr<EventFile> EventFile::Start(const std::string& folder, const std::string& metrics_path) {
  FileSystem& files = FileSystem::Local();
  const std::vector<std::string> earlier = In(folder);
  // A running TensorBoard never reads a file again, and goes on only to one with a later name.
  auto seconds = static_cast<int64_t>(Now());
  if (!earlier.empty()) seconds = std::max(seconds, SecondsOf(earlier.back()).value_or(0) + 1);
  const std::string name = absl::StrFormat("%s%0*d%s", kPrefix, kSecondsDigits, seconds, kSuffix);
  ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, files.CreateFile(std::filesystem::path(folder) / name));

  const std::map<RowKey, double> times = WallTimesIn(earlier);
  std::string records = Preamble();
  std::ifstream rows(metrics_path);
  for (std::string row; std::getline(rows, row);) {
    std::optional<Event> event = EventOf(row);
    if (!event) continue;
    if (const auto time = times.find(KeyOf(*event)); time != times.end()) event->set_wall_time(time->second);
    records += RecordOf(*event);
    if (records.size() > kBytesPerWrite) RETURN_IF_ERROR(file->Append(std::exchange(records, "")));
  }
  if (!rows.eof()) return Failed("cannot read ", metrics_path);
  RETURN_IF_ERROR(file->Append(records));
  for (const std::string& path : earlier) RETURN_IF_ERROR(files.Remove(path));
  return EventFile(std::move(file));
}

absl::Status EventFile::Append(std::string_view row) {
  const std::optional<Event> event = EventOf(row);
  return event ? file_->Append(RecordOf(*event)) : absl::OkStatus();
}

}  // namespace sluice
