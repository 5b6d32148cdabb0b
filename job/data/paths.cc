#include "job/data/paths.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>

#include "core/base/status.h"
#include "job/data/braces.h"
#include "job/data/image_names.h"

namespace sluice {
namespace {

// What is no folder counts as a file, so that opening it says what is wrong with it.
absl::Status AddFilesAt(const std::filesystem::path& path, std::vector<std::string>& files) {
  std::error_code error;
  if (!is_directory(path, error)) {
    files.push_back(path);
    return absl::OkStatus();
  }
  const size_t before = files.size();
  std::filesystem::recursive_directory_iterator entry(path, error);
  for (; !error && entry != end(entry); entry.increment(error)) {
    std::error_code unknown;
    if (IsLitter(entry->path().filename().native())) {
      entry.disable_recursion_pending();
    } else if (entry->is_symlink(unknown) || !entry->is_directory(unknown)) {
      files.push_back(entry->path());
    }
  }
  if (error) return Invalid("cannot list ", path.string(), ": ", error.message());
  return files.size() > before ? absl::OkStatus() : Invalid("the folder ", path.string(), " has no files");
}

absl::Status AddMatches(const std::string& pattern, std::vector<std::string>& files) {
  if (pattern.find_first_of("*?[") == std::string::npos) return AddFilesAt(pattern, files);
  glob_t found{};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  const std::vector<std::string> matches(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (matches.empty()) return Invalid("no file matches ", pattern);
  for (const std::string& match : matches) RETURN_IF_ERROR(AddFilesAt(match, files));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListFiles(const std::vector<std::string>& paths) {
  if (paths.empty()) return Invalid("the list of paths is empty");
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    const int64_t first = std::ssize(files);
    // A name may have brackets of its own.
    if (std::error_code error; std::filesystem::exists(path, error)) {
      RETURN_IF_ERROR(AddFilesAt(path, files));
    } else {
      const absl::StatusOr<std::vector<std::string>> patterns = ExpandBraces(path);
      RETURN_IF_ERROR(Annotate(path, patterns.status()));
      for (const std::string& pattern : *patterns) RETURN_IF_ERROR(AddMatches(pattern, files));
    }
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

std::string DescribeFiles(const std::vector<std::string>& files) {
  if (files.size() == 1) return files[0];
  return absl::StrCat(files[0], " and ", files.size() - 1, files.size() == 2 ? " more file" : " more files");
}

}  // namespace sluice
