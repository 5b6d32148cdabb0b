#include "job/checkpoint/archive.h"

#include <glog/logging.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <optional>

#include "absl/crc/crc32c.h"
#include "core/base/status.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
// On a checkpoint that is being written or removed.
constexpr std::string_view kDraft = ".tmp";
// On a whole one that makes way for another of its step, since a rename cannot replace a folder.
constexpr std::string_view kAside = ".old";

struct Entry {
  std::string name;
  int64_t step = 0;
  std::string suffix;
};

// Nothing for a name that is not ours.
std::optional<Entry> EntryOf(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  int64_t step = -1;
  std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
  for (const std::string_view suffix : {std::string_view(), kDraft, kAside}) {
    if (step >= 0 && name == absl::StrCat(kPrefix, step, suffix))
      return Entry{name, step, std::string(suffix)};
  }
  return std::nullopt;
}

// Newest first.
absl::StatusOr<std::vector<Entry>> EntriesOf(const std::string& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator each(folder, error); !error && each != fs::directory_iterator();
       each.increment(error)) {
    if (std::optional<Entry> entry = EntryOf(each->path().filename())) entries.push_back(*std::move(entry));
  }
  if (error && error != std::errc::no_such_file_or_directory)
    return Invalid("cannot list the checkpoints in ", folder, ": ", error.message());
  std::ranges::sort(entries, [](const Entry& a, const Entry& b) {
    return std::tie(b.step, a.suffix) < std::tie(a.step, b.suffix);
  });
  return entries;
}

absl::StatusOr<std::unique_ptr<InputFile>> OpenOfSize(const std::string& path, int64_t bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, InputFile::Open(path));
  if (file->size() != bytes)
    return Invalid(path, " has ", file->size(), " bytes, but was saved with ", bytes);
  return file;
}

bool LooksWhole(const std::string& path) {
  const absl::StatusOr<Manifest> manifest = ReadManifest(path);
  return manifest.ok() && CheckSizes(path, *manifest).ok();
}

}  // namespace

std::string ManifestPath(const std::string& path) { return path + "/manifest.txt"; }

std::string FilePath(const std::string& path, int64_t file) {
  return absl::StrCat(path, "/rank-", file, ".safetensors");
}

absl::StatusOr<Manifest> ReadManifest(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(ManifestPath(path), kMaxManifestBytes));
  absl::StatusOr<Manifest> manifest = ParseManifest(text);
  if (!manifest.ok()) {
    if (!MatchesSeal(text)) return Annotate(ManifestPath(path), manifest.status());
    return absl::UnimplementedError(absl::StrCat(
        ManifestPath(path), " is undamaged, but this release cannot read it: ", manifest.status().message()));
  }
  // Under another name it would be taken, or removed, out of turn.
  if (const std::optional<Entry> entry = EntryOf(fs::path(path).filename());
      entry && entry->step != manifest->step) {
    return Invalid(ManifestPath(path), " is of step ", manifest->step, ", not ", entry->step);
  }
  return manifest;
}

absl::Status WriteManifest(const std::string& path, const Manifest& manifest, FileSystem& files) {
  const std::string text = FormatManifest(manifest);
  // One that passes a limit must not push out those that can be read.
  RETURN_IF_ERROR(Annotate(ManifestPath(path), ParseManifest(text).status()));
  // This syncs the folder too, and so the names of all its files.
  return ReplaceFile(ManifestPath(path), text, files);
}

absl::Status CheckSizes(const std::string& path, const Manifest& manifest) {
  for (const auto& [number, file] : manifest.files)
    RETURN_IF_ERROR(OpenOfSize(FilePath(path, number), file.bytes).status());
  return absl::OkStatus();
}

absl::Status CheckContent(const std::string& path, int64_t file, const Manifest::File& expected) {
  constexpr int64_t kChunkBytes = int64_t{1} << 20;
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> input, OpenOfSize(FilePath(path, file), expected.bytes));
  absl::crc32c_t crc{0};
  std::string chunk;
  for (int64_t done = 0; done < expected.bytes; done += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, expected.bytes - done));
    RETURN_IF_ERROR(input->Read(done, std::ssize(chunk), chunk.data()));
    crc = absl::ExtendCrc32c(crc, chunk);
  }
  if (crc != absl::crc32c_t{expected.crc}) return Invalid(input->path(), " does not match its checksum");
  return absl::OkStatus();
}

Archive::Archive(std::string folder, FileSystem& files, std::shared_ptr<Kept> kept)
    : folder_(std::move(folder)), files_(files), kept_(std::move(kept)) {}

std::string Archive::PathOf(const std::string& name) const { return fs::path(folder_) / name; }
std::string Archive::PathOf(int64_t step) const { return PathOf(absl::StrCat(kPrefix, step)); }
std::string Archive::DraftOf(int64_t step) const { return absl::StrCat(PathOf(step), kDraft); }

absl::StatusOr<std::vector<std::string>> Archive::List() const {
  ASSIGN_OR_RETURN(const std::vector<Entry> entries, EntriesOf(folder_));
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (entry.suffix != kDraft) names.push_back(entry.name);
  }
  return names;
}

// Others may remove or damage a checkpoint at any time. So a folder of a few is scanned at each save, and one
// of many as often as that same work allows.
bool Archive::Scans(int64_t step) const {
  constexpr size_t kScannedForEachSave = 8;
  return (kept_->saves_since_scan + 1) * kScannedForEachSave >= kept_->steps.size() ||
         step <= kept_->steps.back();
}

absl::Status Archive::Discard(const std::string& path, int64_t step) const {
  // Renamed first, so that no half of it is ever listed.
  RETURN_IF_ERROR(files_.Rename(path, DraftOf(step)));
  return files_.Remove(DraftOf(step));
}

absl::Status Archive::Begin(int64_t step) const {
  if (!Scans(step)) return files_.CreateFolder(DraftOf(step));
  ASSIGN_OR_RETURN(const std::vector<Entry> entries, EntriesOf(folder_));
  for (const Entry& entry : entries) {
    if (entry.suffix != kDraft) continue;
    const absl::Status removed = files_.Remove(PathOf(entry.name));
    if (entry.step == step) RETURN_IF_ERROR(removed);
    LOG_IF(WARNING, !removed.ok()) << removed.message();
  }
  return files_.CreateFolder(DraftOf(step));
}

absl::Status Archive::Publish(int64_t step) const {
  const std::string path = PathOf(step);
  const std::string aside = absl::StrCat(path, kAside);
  if (!IsListed(path)) return files_.Rename(DraftOf(step), path);
  RETURN_IF_ERROR(files_.Remove(aside));
  absl::Status status = files_.Rename(path, aside);
  if (status.ok()) status = files_.Rename(DraftOf(step), path);
  if (!status.ok()) files_.Rename(aside, path).IgnoreError();
  return status;
}

absl::Status Archive::Prune(int64_t step, int keep, const std::set<std::string>& damaged) const {
  std::deque<int64_t>& kept = kept_->steps;
  absl::Status status;
  if (!Scans(step)) {
    ++kept_->saves_since_scan;
    for (kept.push_back(step); std::ssize(kept) > keep; kept.pop_front())
      status.Update(Discard(PathOf(kept.front()), kept.front()));
    return status;
  }
  *kept_ = {.steps = {step}};
  ASSIGN_OR_RETURN(const std::vector<Entry> entries, EntriesOf(folder_));
  for (const Entry& entry : entries) {
    const std::string path = PathOf(entry.name);
    if (entry.suffix == kDraft || entry.step > step || path == PathOf(step)) continue;
    if (std::ssize(kept) >= keep || entry.step >= kept.front()) {
      status.Update(Discard(path, entry.step));
    } else if (!damaged.contains(path) && LooksWhole(path)) {
      kept.push_front(entry.step);
    }
  }
  return status;
}

}  // namespace sluice::checkpoint
