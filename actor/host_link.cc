#include "actor/host_link.h"

#include <algorithm>
#include <cstring>

#include "core/base/status.h"

namespace sluice {
namespace {

constexpr int64_t kStagingBytes = int64_t{1} << 20;

}  // namespace

absl::Status HostLink::Reserve() {
  RETURN_IF_ERROR(device_.AttachThread());
  if (staging_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(staging_, device_.Allocate(kStagingBytes, MemoryKind::kHost));
  return absl::OkStatus();
}

absl::Status HostLink::Upload(void* destination, const void* source, int64_t bytes) {
  RETURN_IF_ERROR(Reserve());
  for (int64_t done = 0; done < bytes; done += kStagingBytes) {
    const int64_t piece = std::min(kStagingBytes, bytes - done);
    std::memcpy(staging_.get(), static_cast<const char*>(source) + done, piece);
    RETURN_IF_ERROR(stream_.Copy(static_cast<char*>(destination) + done, staging_.get(), piece));
    RETURN_IF_ERROR(stream_.Synchronize());
  }
  return absl::OkStatus();
}

absl::Status HostLink::Download(void* destination, const void* source, int64_t bytes) {
  RETURN_IF_ERROR(Reserve());
  for (int64_t done = 0; done < bytes; done += kStagingBytes) {
    const int64_t piece = std::min(kStagingBytes, bytes - done);
    RETURN_IF_ERROR(stream_.Copy(staging_.get(), static_cast<const char*>(source) + done, piece));
    RETURN_IF_ERROR(stream_.Synchronize());
    std::memcpy(static_cast<char*>(destination) + done, staging_.get(), piece);
  }
  return absl::OkStatus();
}

}  // namespace sluice
