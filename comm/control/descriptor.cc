#include "comm/control/descriptor.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "core/base/status.h"

namespace sluice {

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::Status RequireFreeDescriptors(int count) {
  constexpr rlim_t kSpare = 512;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto raise_to = [&](rlim_t wanted) {
    if (wanted <= limit.rlim_cur || limit.rlim_cur == limit.rlim_max) return false;
    limit.rlim_cur = std::min(wanted, limit.rlim_max);
    return setrlimit(RLIMIT_NOFILE, &limit) == 0;
  };
  std::vector<Descriptor> held;
  while (std::ssize(held) < count) {
    if (Descriptor next(eventfd(0, EFD_CLOEXEC)); next.valid()) {
      held.push_back(std::move(next));
    } else if (const int error = errno; !raise_to(limit.rlim_cur + count)) {
      return Failed(std::strerror(error), ": it needs ", count, " more, and `ulimit -n` is ", limit.rlim_cur);
    }
  }
  if (!held.empty()) raise_to(held.back().get() + kSpare);
  return absl::OkStatus();
}

}  // namespace sluice
