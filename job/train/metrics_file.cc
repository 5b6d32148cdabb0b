#include "job/train/metrics_file.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <fstream>
#include <system_error>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/train/report.h"

namespace sluice {
namespace {

// A run that was killed a moment ago may not have finished dying.
constexpr double kLockWaitSeconds = 2;
constexpr auto kLockPollInterval = std::chrono::milliseconds(10);

}  // namespace

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path, bool must_be_new) {
  MetricsFile metrics(path, std::fopen(path.c_str(), must_be_new ? "axe" : "ae"));
  if (metrics.file_ == nullptr) return metrics.Cannot("create");
  RETURN_IF_ERROR(metrics.Lock());
  return metrics;
}

absl::Status MetricsFile::Lock() {
  for (const Stopwatch waiting; flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK) {
      // Some cluster file systems are mounted without locks, which is no reason not to train.
      const absl::Status status = Cannot("lock");
      Print(absl::StrCat("warning: ", status.message(), "; nothing keeps a second run out of its folder\n"));
      break;
    }
    if (waiting.seconds() > kLockWaitSeconds)
      return Invalid("another run is writing ", path_,
                     "; wait for it to end, or choose another folder with --out");
    std::this_thread::sleep_for(kLockPollInterval);
  }
  return absl::OkStatus();
}

absl::StatusOr<MetricsFile::Extent> MetricsFile::Measure(int64_t step) {
  std::ifstream rows(path_);
  Extent extent;
  int64_t bytes = 0;
  // A last line without its newline is torn.
  for (std::string line; std::getline(rows, line) && !rows.eof();) {
    bytes += std::ssize(line) + 1;
    std::string_view rest = line;
    int64_t number = 0;
    if (!absl::ConsumePrefix(&rest, "{\"step\":") ||
        !absl::SimpleAtoi(rest.substr(0, rest.find(',')), &number))
      continue;
    if (number > step) return extent;
    if (absl::StrContains(line, "\"eval_loss\"")) {
      extent.evaluation_bytes = bytes - extent.bytes;
    } else {
      extent = {number, bytes};
    }
  }
  if (!rows.eof()) return Cannot("read");
  return extent;
}

absl::StatusOr<bool> MetricsFile::EndsAt(int64_t step, bool evaluated) {
  ASSIGN_OR_RETURN(const Extent extent, Measure(step));
  return extent.step == step && (extent.evaluation_bytes > 0 || !evaluated);
}

absl::Status MetricsFile::KeepUpTo(int64_t step, bool keep_evaluation) {
  ASSIGN_OR_RETURN(const Extent extent, Measure(step));
  const int64_t bytes = extent.bytes + (keep_evaluation ? extent.evaluation_bytes : 0);
  return ftruncate(fileno(file_.get()), bytes) == 0 ? absl::OkStatus() : Cannot("shorten");
}

absl::Status MetricsFile::Append(std::string_view line) {
  const bool written =
      std::fwrite(line.data(), 1, line.size(), file_.get()) == line.size() && std::fflush(file_.get()) == 0;
  return written ? absl::OkStatus() : Cannot("write");
}

absl::Status MetricsFile::Sync() {
  // EINVAL: this kind of file system has nothing to sync.
  return fdatasync(fileno(file_.get())) == 0 || errno == EINVAL ? absl::OkStatus() : Cannot("sync");
}

std::function<absl::Status()> MetricsFile::Ownership() const {
  struct stat own{};
  fstat(fileno(file_.get()), &own);
  return [path = path_, own] {
    struct stat now{};
    if (stat(path.c_str(), &now) == 0 && now.st_dev == own.st_dev && now.st_ino == own.st_ino)
      return absl::OkStatus();
    // Invalid, since a restart must not follow.
    return Invalid(path, " was removed or replaced, so its folder is no longer this run's to write in");
  };
}

absl::Status MetricsFile::Cannot(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  return Failed("cannot ", action, " ", path_, ": ", reason);
}

}  // namespace sluice
