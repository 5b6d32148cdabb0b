// An entry is a file named by its key's hash. It holds a checksum of the rest, the whole key, and the bytes.
// So neither a clash of hashes nor a file that a crash cut short gives wrong bytes, and nothing need be
// synced.
#include "kernels/cuda/runtime/disk_cache.h"

#include <glog/logging.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/cache_folder.h"
#include "core/base/hash.h"

namespace sluice::cuda::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHashDigits = 16;

std::string HashOf(std::string_view text) {
  return absl::StrCat(absl::Hex(StableHash(text), absl::kZeroPad16));
}

fs::path PathOf(const std::string& cache, std::string_view kind, std::string_view key) {
  return fs::path(cache) / kind / HashOf(key);
}

std::string Heading(std::string_view key) { return absl::StrCat("\n", key.size(), "\n", key); }

std::error_code LastError() { return {errno, std::generic_category()}; }

std::error_code WriteAll(int file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(file, text.data(), text.size());
    if (written < 0 && errno != EINTR) return LastError();
    if (written > 0) text.remove_prefix(written);
  }
  return {};
}

std::error_code Replace(const fs::path& path, std::string_view text) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return LastError();
  error = WriteAll(file, text);
  if (close(file) != 0 && !error) error = LastError();
  if (!error) fs::rename(draft, path, error);
  if (error) unlink(draft.c_str());
  return error;
}

void WarnOnce(const std::string& cache, std::string_view problem) {
  static std::mutex mutex;
  static auto* const warned = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (!warned->insert(cache).second) return;
  // The command shows no lower severity.
  LOG(ERROR) << problem << ", so each run prepares its GPU kernels anew; set SLUICE_CACHE to a folder that "
             << "you can write";
}

}  // namespace

std::optional<std::string> Load(std::string_view kind, std::string_view key) {
  const std::optional<std::string> cache = CacheFolder();
  if (!cache) return std::nullopt;
  std::ostringstream content;
  content << std::ifstream(PathOf(*cache, kind, key), std::ios::binary).rdbuf();
  std::string_view rest = content.view();
  const bool whole =
      rest.size() > kHashDigits && absl::ConsumePrefix(&rest, HashOf(rest.substr(kHashDigits)));
  if (!whole || !absl::ConsumePrefix(&rest, Heading(key))) return std::nullopt;
  return std::string(rest);
}

void Store(std::string_view kind, std::string_view key, std::string_view bytes) {
  const std::optional<std::string> cache = CacheFolder();
  if (!cache) return WarnOnce("", "there is no cache folder");
  const fs::path path = PathOf(*cache, kind, key);
  const std::string body = absl::StrCat(Heading(key), bytes);
  if (const std::error_code error = Replace(path, HashOf(body) + body))
    WarnOnce(*cache, absl::StrCat("cannot write in ", path.parent_path().string(), ": ", error.message()));
}

}  // namespace sluice::cuda::disk_cache
