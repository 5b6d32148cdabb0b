#include "job/io/mapped_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>

#include "core/base/status.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

// Only these may be released: any other memory would lose its content.
class Mappings {
 public:
  static Mappings& All() {
    static auto* const all = new Mappings;
    return *all;
  }

  void Add(char* start, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    sizes_[start] = bytes;
  }
  void Remove(char* start) {
    const std::lock_guard lock(mutex_);
    munmap(start, sizes_.extract(start).mapped());
  }

  void Release(char* first, int64_t bytes) {
    // A read brings in its neighbours too, up to a huge page.
    constexpr int64_t kReach = int64_t{2} << 20;
    const std::lock_guard lock(mutex_);
    const auto after = sizes_.upper_bound(first);
    if (after == sizes_.begin()) return;
    const auto [start, size] = *std::prev(after);
    if (!std::less()(first, start + size)) return;
    const int64_t begin = std::max<int64_t>((first - start) / kReach - 1, 0) * kReach;
    madvise(start + begin, std::min(first - start + bytes + kReach, size) - begin, MADV_DONTNEED);
  }
  void ReleaseAll() {
    const std::lock_guard lock(mutex_);
    for (const auto& [start, size] : sizes_) madvise(start, size, MADV_DONTNEED);
  }

 private:
  std::mutex mutex_;
  std::map<char*, int64_t> sizes_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<void>> InputFile::Map() const {
  void* const bytes = mmap(nullptr, size(), PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (bytes == MAP_FAILED)
    return Invalid("cannot read ", path_, ": ", std::generic_category().message(errno));
  Mappings::All().Add(static_cast<char*>(bytes), size());
  return std::shared_ptr<void>(bytes, [](void* start) { Mappings::All().Remove(static_cast<char*>(start)); });
}

void VisitInPieces(const Tensor& tensor, absl::FunctionRef<void(int64_t, const Tensor&)> visit) {
  constexpr int64_t kPieceBytes = int64_t{2} << 20;
  if (tensor.shape().empty() || tensor.size() == 0) return visit(0, tensor);
  const int64_t rows = tensor.shape()[0];
  const int64_t row_bytes = tensor.bytes() / rows;
  Shape shape = tensor.shape();
  for (int64_t first = 0; first < rows; first += shape[0]) {
    shape[0] = std::clamp<int64_t>(kPieceBytes / row_bytes, 1, rows - first);
    char* const data = static_cast<char*>(tensor.data()) + first * row_bytes;
    visit(first, Tensor(tensor.dtype(), shape, {std::shared_ptr<void>(), data}));
    Mappings::All().Release(data, shape[0] * row_bytes);
  }
}

void ReleaseMappedPages() { Mappings::All().ReleaseAll(); }

}  // namespace sluice
