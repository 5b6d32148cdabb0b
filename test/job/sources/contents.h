#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "job/data/image_set.h"

namespace sluice {

using Lines = std::vector<std::string>;

// "NAME LABEL BYTES" for each sample, with an error's message in place of what it withholds.
inline Lines Contents(const absl::StatusOr<std::unique_ptr<ImageSet>>& set) {
  if (!set.ok()) return {std::string(set.status().message())};
  Lines lines;
  std::string file = "left from before";
  for (int64_t i = 0; i < (*set)->size(); ++i) {
    const absl::Status read = (*set)->Read(i, file);
    lines.push_back(
        absl::StrCat((*set)->Name(i), " ", (*set)->Label(i), " ", read.ok() ? file : read.message()));
  }
  return lines;
}

}  // namespace sluice
