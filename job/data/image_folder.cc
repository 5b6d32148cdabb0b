// Folders of images with a folder for each class, in the order of torchvision's ImageFolder.
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <map>
#include <set>
#include <system_error>
#include <utility>

#include "core/base/status.h"
#include "job/data/changes.h"
#include "job/data/image_names.h"
#include "job/data/image_set.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

using FolderId = std::pair<dev_t, ino_t>;

std::string Join(std::string_view folder, std::string_view name) {
  return absl::StrCat(folder, folder.empty() || name.empty() || folder.ends_with('/') ? "" : "/", name);
}

std::string LastError() { return std::generic_category().message(errno); }

constexpr std::string_view kDoubtful = "files that may be images, but lack an image's extension";

// What a search passes over, although it might have given samples.
struct Ignored {
  Tally other_formats{"images in formats other than JPEG, PNG, WebP and BMP"};
  Tally doubtful{kDoubtful};
  Tally loose{"images outside the class folders"};
  Tally repeats{"folders that links lead to a second time"};

  std::string Describe() const { return Tally::Describe({{other_formats, doubtful, loose, repeats}}); }
  // To end an error with.
  std::string Aside() const {
    const std::string text = Describe();
    return text.empty() ? "" : absl::StrCat(" (", text, ")");
  }
};

// One open folder.
class Listing {
 public:
  using Visit = std::function<void(std::string_view name)>;

  static absl::StatusOr<Listing> Open(const std::string& path) {
    Listing listing;
    listing.path_ = path;
    listing.stream_.reset(opendir(path.c_str()));
    struct stat about{};
    if (listing.stream_ == nullptr || fstat(dirfd(listing.stream_.get()), &about) != 0) {
      return listing.CannotRead();
    }
    listing.id_ = {about.st_dev, about.st_ino};
    return listing;
  }

  FolderId id() const { return id_; }

  // In the file system's order.
  absl::Status Read(const Visit& folder, const Visit& image, Ignored& ignored) {
    while (true) {
      errno = 0;
      const dirent* entry = readdir(stream_.get());
      if (entry == nullptr) return errno == 0 ? absl::OkStatus() : CannotRead();
      const std::string_view name = entry->d_name;
      if (IsLitter(name)) continue;
      ASSIGN_OR_RETURN(const int type, TypeOf(*entry));
      const size_t dot = name.rfind('.');
      const std::string_view extension = dot == std::string_view::npos ? "" : name.substr(dot + 1);
      if (type == DT_DIR) {
        folder(name);
      } else if (IsImageExtension(extension)) {
        if (type != DT_REG) return Invalid(Join(path_, name), " is a pipe, socket or device, not a file");
        image(name);
      } else if (IsOtherImageExtension(extension)) {
        ignored.other_formats.Add(Join(path_, name));
      } else if (IsDoubtfulExtension(extension)) {
        ignored.doubtful.Add(Join(path_, name));
      }
    }
  }

 private:
  struct Close {
    void operator()(DIR* stream) const { closedir(stream); }
  };

  absl::Status CannotRead() const {
    const std::string error = LastError();
    return Invalid("cannot read the folder ", path_, ": ", error);
  }

  // Only a link costs a system call, unless the file system lists no types. A broken link is refused
  // whatever its name, since it may stand for a folder of images.
  absl::StatusOr<int> TypeOf(const dirent& entry) const {
    if (entry.d_type != DT_LNK && entry.d_type != DT_UNKNOWN) return entry.d_type;
    struct stat about{};
    if (fstatat(dirfd(stream_.get()), entry.d_name, &about, 0) == 0) return IFTODT(about.st_mode);
    const std::string error = LastError();
    return Invalid(entry.d_type == DT_LNK ? "cannot follow the link " : "cannot read ",
                   Join(path_, entry.d_name), ": ", error);
  }

  std::string path_;
  std::unique_ptr<DIR, Close> stream_;
  FolderId id_;
};

struct Root {
  FolderId id;
  std::vector<std::string> classes;
};

absl::StatusOr<Root> ReadRoot(const std::string& path, Ignored& ignored) {
  ASSIGN_OR_RETURN(Listing listing, Listing::Open(path));
  Root root{.id = listing.id()};
  RETURN_IF_ERROR(listing.Read([&](std::string_view name) { root.classes.emplace_back(name); },
                               [&](std::string_view name) { ignored.loose.Add(Join(path, name)); }, ignored));
  if (root.classes.empty()) {
    return Invalid(path, " has no classes: it must hold a folder of images for each", ignored.Aside());
  }
  std::ranges::sort(root.classes);
  ignored.doubtful = Tally(kDoubtful);  // Here they are LICENSE and the like.
  return root;
}

class ImageFolder final : public ImageSet {
 public:
  ImageFolder(std::string root, std::vector<std::string> classes, Ignored ignored)
      : root_(std::move(root)), classes_(std::move(classes)), ignored_(std::move(ignored)) {}

  // Adds the images in `top` and below it, folder by folder in the order of their paths. Each folder is
  // entered once, and not at all if it is among `seen`, so links can make no loop.
  absl::Status Search(const std::string& top, int64_t label, std::set<FolderId> seen) {
    const int64_t before = size();
    for (std::set<std::string> waiting = {top}; !waiting.empty();) {
      const std::string folder = std::move(waiting.extract(waiting.begin()).value());
      ASSIGN_OR_RETURN(Listing listing, Listing::Open(Join(root_, folder)));
      if (!seen.insert(listing.id()).second) {
        ignored_.repeats.Add(Join(root_, folder));
        continue;
      }
      const int64_t first = size();
      RETURN_IF_ERROR(listing.Read([&](std::string_view name) { waiting.insert(Join(folder, name)); },
                                   [&](std::string_view name) { names_.Add(name); }, ignored_));
      names_.SortFrom(first);
      if (size() > first) folders_.push_back({.first = first, .label = label, .path = folder});
    }
    if (size() > before) return absl::OkStatus();
    return Invalid(top.empty() ? "" : "the class folder ", Join(root_, top),
                   " is empty of images: no file in it or below it ends in ", ImageExtensions(),
                   ignored_.Aside());
  }

  // After the last search, and before any read.
  void StartLedger() { ledger_.Resize(size()); }

  int64_t size() const override { return names_.size(); }
  int64_t Label(int64_t sample) const override { return FolderOf(sample).label; }
  const std::vector<std::string>& classes() const override { return classes_; }

  std::string Name(int64_t sample) const override {
    return Join(Join(root_, FolderOf(sample).path), names_[sample]);
  }

  absl::Status Read(int64_t sample, std::string& file) const override {
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> input, InputFile::Open(Name(sample)));
    ASSIGN_OR_RETURN(file, input->ReadAll(kMaxImageFileBytes));
    return ledger_.Accepts(sample, file, *input) ? absl::OkStatus() : ChangedInUse(input->path());
  }

  uint64_t Fingerprint() const override {
    uint64_t hash = 0;
    for (int64_t sample = 0; sample < size(); ++sample) {
      const Folder& folder = FolderOf(sample);
      hash = HashSample(hash, folder.path, names_[sample], folder.label);
    }
    return hash;
  }

  std::string DescribeIgnored() const override { return ignored_.Describe(); }

 private:
  struct Folder {
    int64_t first = 0;  // Of its samples, which follow one another.
    int64_t label = 0;
    std::string path;  // Below the root.
  };

  const Folder& FolderOf(int64_t sample) const {
    return *std::prev(std::ranges::upper_bound(folders_, sample, {}, &Folder::first));
  }

  std::string root_;
  std::vector<std::string> classes_;
  Ignored ignored_;
  std::vector<Folder> folders_;
  NameList names_;
  SampleLedger ledger_;
};

absl::Status UnknownClass(const std::string& path, const std::vector<std::string>& classes) {
  constexpr size_t kShown = 10;
  std::string known = classes[0];
  for (size_t i = 1; i < std::min(classes.size(), kShown); ++i) absl::StrAppend(&known, ", ", classes[i]);
  if (classes.size() > kShown) absl::StrAppend(&known, " and ", classes.size() - kShown, " more");
  return Invalid("the folder ", path, " is not one of the model's classes, which are ", known);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ImageSet>> OpenImageFolder(const std::string& path,
                                                          const std::vector<std::string>& classes) {
  Ignored ignored;
  ASSIGN_OR_RETURN(const Root root, ReadRoot(path, ignored));
  auto set =
      std::make_unique<ImageFolder>(path, classes.empty() ? root.classes : classes, std::move(ignored));
  std::map<std::string_view, int64_t> labels;
  for (int64_t label = 0; const std::string& name : set->classes()) labels.emplace(name, label++);
  for (const std::string& name : root.classes) {
    const auto known = labels.find(name);
    if (known == labels.end()) return UnknownClass(Join(path, name), classes);
    RETURN_IF_ERROR(set->Search(name, known->second, {root.id}));
  }
  set->StartLedger();
  return set;
}

absl::StatusOr<std::vector<std::string>> ListClasses(const std::string& path) {
  Ignored ignored;
  ASSIGN_OR_RETURN(Root root, ReadRoot(path, ignored));
  return std::move(root.classes);
}

absl::StatusOr<std::unique_ptr<ImageSet>> OpenLooseImages(const std::string& path) {
  auto set = std::make_unique<ImageFolder>(path, std::vector<std::string>(), Ignored());
  RETURN_IF_ERROR(set->Search("", 0, {}));
  set->StartLedger();
  return set;
}

absl::StatusOr<std::vector<std::string>> ListImages(const std::string& path, std::string* ignored) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ImageSet> set, OpenLooseImages(path));
  if (ignored != nullptr) *ignored = set->DescribeIgnored();
  std::vector<std::string> paths(set->size());
  for (int64_t sample = 0; sample < set->size(); ++sample) paths[sample] = set->Name(sample);
  std::ranges::sort(paths);
  return paths;
}

}  // namespace sluice
