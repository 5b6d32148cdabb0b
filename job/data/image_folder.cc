#include "job/data/image_set.h"

namespace sluice {

absl::StatusOr<std::unique_ptr<ImageSet>> OpenImageFolder(const std::string&, const std::vector<std::string>&) { return absl::UnimplementedError("Not built"); }
absl::StatusOr<std::vector<std::string>> ListClasses(const std::string&) { return absl::UnimplementedError("Not built"); }
absl::StatusOr<std::vector<std::string>> ListImages(const std::string&) { return absl::UnimplementedError("Not built"); }
absl::StatusOr<std::unique_ptr<ImageSet>> OpenWebDataset(const std::string&) { return absl::UnimplementedError("Not built"); }

}  // namespace sluice
