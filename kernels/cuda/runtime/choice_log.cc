#include "kernels/cuda/runtime/choice_log.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "core/graph/op.h"

namespace sluice::cuda {
namespace {

constexpr char kVariable[] = "SLUICE_CUDA_LOG";

// With one write, so that the lines of ranks which share the file do not mix.
absl::Status Append(std::string_view text) {
  const char* path = std::getenv(kVariable);
  if (path == nullptr || *path == '\0') return absl::OkStatus();
  const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  const bool written = file >= 0 && write(file, text.data(), text.size()) == std::ssize(text);
  const int error = errno;
  if (file >= 0) close(file);
  if (written) return absl::OkStatus();
  return Invalid(kVariable, " is \"", path,
                 "\", but must name a file that can be written: ", std::strerror(error));
}

}  // namespace

absl::Status CheckChoiceLog() { return Append(""); }

void LogChoice(const KernelSpec& spec, std::string_view text) {
  if (std::getenv(kVariable) == nullptr) return;
  const absl::Status status = Append(
      absl::StrCat(getpid(), " ", ToString(spec), ": ", absl::StrReplaceAll(text, {{"\n", " "}}), "\n"));
  if (status.ok()) return;
  LOG_FIRST_N(ERROR, 1) << status.message();
}

}  // namespace sluice::cuda
