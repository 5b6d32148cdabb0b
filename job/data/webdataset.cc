// WebDataset's tar shards. They are indexed, not streamed, so that ranks share them out sample by sample.
#include <algorithm>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "job/data/braces.h"
#include "job/data/changes.h"
#include "job/data/image_names.h"
#include "job/data/image_set.h"
#include "job/data/tar_reader.h"
#include "job/data/thread_team.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

constexpr std::string_view kStrays = "keys with neither an image nor a .cls";

struct Sample {
  int64_t offset = 0;
  int32_t size = 0;
  int32_t label = 0;
};
static_assert(kMaxImageFileBytes <= std::numeric_limits<int32_t>::max());

struct Shard {
  std::string path;
  int64_t bytes = 0;
  int64_t first = 0;  // The place of its first sample in the whole set.
  std::vector<Sample> samples;
  NameList names;  // Of the images.
  Tally strays{kStrays};
};

std::string_view BaseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// WebDataset keeps what is not samples under names like __this__.
bool IsMetadata(std::string_view name) {
  const std::string_view top = name.substr(0, name.find('/'));
  return top.starts_with("__") && top.substr(2).ends_with("__");
}

// Gathers a shard's members into samples by their keys, which end at the first dot of the base name.
class ShardIndexer {
 public:
  explicit ShardIndexer(const InputFile& file) : file_(file), tar_(file) {}

  absl::Status Index(Shard& shard) {
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<TarMember> member, tar_.Next());
      if (!member) break;
      RETURN_IF_ERROR(Add(*member));
    }
    shard.bytes = file_.size();
    shard.samples.reserve(groups_.size());
    for (const Group& group : groups_) {
      if (group.complete()) {
        shard.samples.push_back(group.sample);
        shard.names.Add(group.image);
      } else if (group.again) {
        return Refuse("the sample ", group.key, " has a second image or .cls, ", group.first_name);
      } else if (!group.image.empty()) {
        return Refuse(group.image, " has no class: the shard lacks ", group.key, ".cls");
      } else if (group.labelled) {
        return Refuse(group.key, ".cls has no image: the shard lacks ", group.key, " with one of ",
                      ImageExtensions());
      } else {
        shard.strays.Add(absl::StrCat(file_.path(), ": ", group.first_name));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Group {
    std::string key;
    std::string first_name;
    bool again = false;  // An earlier sample has the same key.
    std::string image;
    bool labelled = false;
    Sample sample;

    bool complete() const { return labelled && !image.empty(); }
  };

  template <typename... Parts>
  absl::Status Refuse(const Parts&... parts) const {
    return Invalid(file_.path(), ": ", parts...);
  }

  absl::Status Add(const TarMember& member) {
    const std::string_view base = BaseName(member.name);
    const size_t dot = base.find('.');
    if (dot == std::string_view::npos || IsLitter(base) || IsMetadata(member.name)) return absl::OkStatus();
    const std::string_view extension = base.substr(dot + 1);
    const bool image = IsImageExtension(extension);
    const bool label = absl::EqualsIgnoreCase(extension, "cls");
    const std::string key = member.name.substr(0, member.name.size() - extension.size() - 1);

    // A sample's members need not be neighbours, but a key that comes again later begins a new sample.
    const auto [place, added] = places_.try_emplace(key);
    if (added || ((image || label) && key != last_key_ && groups_[place->second].complete())) {
      place->second = groups_.size();
      groups_.push_back({.key = key, .first_name = member.name, .again = !added});
    }
    last_key_ = key;
    if (!image && !label) return absl::OkStatus();
    if (!member.regular) {
      return Refuse(member.name,
                    " is a link or device, not a file; pack with --dereference --hard-dereference");
    }
    Group& group = groups_[place->second];
    return image ? AddImage(member, group) : AddLabel(member, group);
  }

  absl::Status AddImage(const TarMember& member, Group& group) const {
    if (!group.image.empty()) {
      return Refuse("the sample ", group.key, " has two images, ", group.image, " and ", member.name);
    }
    if (member.size > kMaxImageFileBytes) {
      return Refuse(member.name, " has ", member.size, " bytes; an image may have at most ",
                    kMaxImageFileBytes);
    }
    group.image = member.name;
    group.sample.offset = member.offset;
    group.sample.size = static_cast<int32_t>(member.size);
    return absl::OkStatus();
  }

  absl::Status AddLabel(const TarMember& member, Group& group) {
    constexpr int64_t kMaxBytes = 32;
    if (std::exchange(group.labelled, true)) return Refuse("the sample ", group.key, " has two .cls files");
    ASSIGN_OR_RETURN(const std::string_view text, tar_.Peek(member.offset, std::min(member.size, kMaxBytes)));
    if (member.size <= kMaxBytes && absl::SimpleAtoi(text, &group.sample.label) && group.sample.label >= 0) {
      return absl::OkStatus();
    }
    return Refuse(member.name, " holds \"", absl::CHexEscape(text), member.size > kMaxBytes ? "..." : "",
                  "\", but a class must be a whole number from 0 to ", std::numeric_limits<int32_t>::max());
  }

  const InputFile& file_;
  TarReader tar_;
  std::vector<Group> groups_;
  std::map<std::string, size_t> places_;
  std::string last_key_;
};

// For a path that cannot be opened. A job's URL has been taken for a relative path by now, so its scheme
// may be anywhere.
std::string_view Advice(std::string_view path) {
  if (absl::StrContains(path, ":/") || path.starts_with("pipe:") || absl::StrContains(path, "/pipe:")) {
    return "; shards must be local files, not URLs or pipe: commands, so download them first";
  }
  const bool pattern = path.find_first_of("*?[{}") != std::string_view::npos;
  return pattern ? "; only patterns like {000..127} and {a,b} are expanded" : "";
}

absl::Status IndexShard(Shard& shard) {
  const absl::StatusOr<std::unique_ptr<InputFile>> file = InputFile::Open(shard.path);
  if (!file.ok()) return Invalid(file.status().message(), Advice(shard.path));
  return ShardIndexer(**file).Index(shard);
}

// The threads mostly wait for a disk.
absl::Status IndexShards(std::vector<Shard>& shards) {
  constexpr int64_t kMaxThreads = 8;
  ASSIGN_OR_RETURN(const std::unique_ptr<ThreadTeam> team,
                   ThreadTeam::Start(static_cast<int>(std::min(kMaxThreads, std::ssize(shards)))));
  return team->Run(std::ssize(shards), [&](int /*member*/, int64_t i) { return IndexShard(shards[i]); });
}

class WebDataset final : public ImageSet {
 public:
  WebDataset(std::vector<Shard> shards, SampleLedger ledger)
      : shards_(std::move(shards)), ledger_(std::move(ledger)) {
    for (Shard& shard : shards_) {
      shard.first = size_;
      size_ += std::ssize(shard.samples);
    }
    ledger_.Resize(size_);
  }

  int64_t size() const override { return size_; }
  const std::vector<std::string>& classes() const override { return no_classes_; }

  int64_t Label(int64_t sample) const override {
    const Shard& shard = ShardOf(sample);
    return shard.samples[sample - shard.first].label;
  }

  std::string Name(int64_t sample) const override {
    const Shard& shard = ShardOf(sample);
    return absl::StrCat(shard.path, ": ", shard.names[sample - shard.first]);
  }

  // No shard stays open: there may be more of them than descriptors, and opening costs little beside
  // decoding.
  absl::Status Read(int64_t sample, std::string& file) const override {
    const Shard& shard = ShardOf(sample);
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> tar, InputFile::Open(shard.path));
    if (tar->size() != shard.bytes) return ChangedInUse(shard.path);
    const Sample& place = shard.samples[sample - shard.first];
    file.resize(place.size);
    RETURN_IF_ERROR(tar->Read(place.offset, place.size, file.data()));
    return ledger_.Accepts(sample, file, *tar) ? absl::OkStatus() : ChangedInUse(shard.path);
  }

  uint64_t Fingerprint() const override {
    uint64_t hash = 0;
    for (const Shard& shard : shards_) {
      for (int64_t i = 0; i < shard.names.size(); ++i) {
        hash = HashSample(hash, BaseName(shard.path), shard.names[i], shard.samples[i].label);
      }
    }
    return hash;
  }

  std::string DescribeIgnored() const override {
    Tally strays(kStrays);
    for (const Shard& shard : shards_) strays.Add(shard.strays);
    return Tally::Describe({&strays, 1});
  }

 private:
  // An empty shard has the same `first` as the next, so it is never found.
  const Shard& ShardOf(int64_t sample) const {
    return *std::prev(std::ranges::upper_bound(shards_, sample, {}, &Shard::first));
  }

  std::vector<Shard> shards_;
  SampleLedger ledger_;
  int64_t size_ = 0;
  std::vector<std::string> no_classes_;
};

// As much of the pattern's start as names a folder. Its braces are no pattern: it may be the job file's.
std::string FolderOf(const std::string& pattern) {
  std::string folder;
  std::error_code error;
  for (size_t slash = pattern.find('/');
       slash != std::string::npos && std::filesystem::is_directory(pattern.substr(0, slash + 1), error);
       slash = pattern.find('/', slash + 1)) {
    folder = pattern.substr(0, slash + 1);
  }
  return folder;
}

absl::StatusOr<std::vector<Shard>> NameShards(const std::string& pattern) {
  const std::string folder = FolderOf(pattern);
  const absl::StatusOr<std::vector<std::string>> paths = ExpandBraces(pattern.substr(folder.size()));
  if (!paths.ok()) return Annotate(pattern, paths.status());
  std::set<std::string> seen;
  std::vector<Shard> shards;
  shards.reserve(paths->size());
  for (const std::string& name : *paths) {
    const std::string path = folder + name;
    if (!seen.insert(std::filesystem::path(path).lexically_normal()).second) {
      return Invalid(pattern, " names the shard ", path, " twice, which would repeat its samples");
    }
    shards.push_back({.path = path});
  }
  return shards;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ImageSet>> OpenWebDataset(const std::string& pattern) {
  ASSIGN_OR_RETURN(std::vector<Shard> shards, NameShards(pattern));
  SampleLedger ledger;
  RETURN_IF_ERROR(IndexShards(shards));
  auto set = std::make_unique<WebDataset>(std::move(shards), std::move(ledger));
  if (set->size() > 0) return set;
  const std::string ignored = set->DescribeIgnored();
  return Invalid(pattern,
                 " has no samples: each is an image such as KEY.jpg with its class in KEY.cls, and KEY ",
                 "ends at the first dot of a file's name", ignored.empty() ? "" : "; ", ignored);
}

}  // namespace sluice
