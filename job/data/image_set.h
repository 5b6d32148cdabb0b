// Where a data set's image files are, and the class of each.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// The samples have one order on every host, whatever order the file system lists them in. Any thread may
// call any method. Errors are Invalid, and name the path.
class ImageSet {
 public:
  virtual ~ImageSet() = default;

  virtual int64_t size() const = 0;
  // A place in classes(), if there are any.
  virtual int64_t Label(int64_t sample) const = 0;
  // Empty if the labels are bare numbers.
  virtual const std::vector<std::string>& classes() const = 0;
  // For messages: "photos/cat/1.jpg" or "shard-07.tar: 0012.jpg".
  virtual std::string Name(int64_t sample) const = 0;
  // Replaces `file` with the sample's bytes. Refuses those that have changed since the set was opened.
  virtual absl::Status Read(int64_t sample, std::string& file) const = 0;
  // Of the names below the root and the labels, in order: it stays the same if the data is moved.
  virtual uint64_t Fingerprint() const = 0;

  // Each sample's mask, in place of its label; or null.
  virtual const ImageSet* masks() const { return nullptr; }

  // Files that are no samples although a user might think so, for a notice; or empty.
  virtual std::string DescribeIgnored() const = 0;
};

// Each folder in `path` is a class, and is searched recursively. With `classes`, such as those of the
// training set, the labels are places in that list, and any other folder is refused.
absl::StatusOr<std::unique_ptr<ImageSet>> OpenImageFolder(const std::string& path,
                                                          const std::vector<std::string>& classes = {});
// The sorted names of its classes, without a look at their files.
absl::StatusOr<std::vector<std::string>> ListClasses(const std::string& path);
// The paths of the images in a folder and below it, sorted, by the same rules. There is at least one.
// `ignored` gets what DescribeIgnored would say.
absl::StatusOr<std::vector<std::string>> ListImages(const std::string& path, std::string* ignored = nullptr);

// Those images, each with the PNG that has its name, but for the extension, in the folder `masks`.
absl::StatusOr<std::unique_ptr<ImageSet>> OpenMaskedImages(const std::string& path, const std::string& masks);
// Those images, with no classes.
absl::StatusOr<std::unique_ptr<ImageSet>> OpenLooseImages(const std::string& path);

// Tar files in which KEY.jpg, or another image, goes with KEY.cls. The pattern may hold {000..127} and {a,b}.
absl::StatusOr<std::unique_ptr<ImageSet>> OpenWebDataset(const std::string& pattern);

}  // namespace sluice
