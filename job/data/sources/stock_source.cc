#include "job/data/sources/stock_source.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/base/status.h"
#include "job/config/schema.h"
#include "kernels/cpu/device.h"

namespace sluice {
namespace {

std::map<std::string_view, SourceKind>& SourceKinds() {
  static std::map<std::string_view, SourceKind> kinds;
  return kinds;
}

// A user's.
class OwnSource final : public StockSource {
 public:
  explicit OwnSource(std::shared_ptr<Source> source) : source_(std::move(source)) {}

  int64_t samples() const override { return source_->samples(); }
  Columns columns() const override { return source_->columns(); }
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override {
    // The runtime's threads have no caller that could catch it.
    try {
      return source_->Read(samples, epoch, rows);
    } catch (const std::exception& error) {
      return Failed("the source's Read threw: ", error.what());
    }
  }

 private:
  std::shared_ptr<Source> source_;
};

}  // namespace

bool RegisterSource(const SourceKind& kind) { return SourceKinds().emplace(kind.key, kind).second; }

const SourceKind& SourceKindOf(const config::Source& keys) {
  static constexpr SourceKind kNoFile;
  // A job for inference may have no data.
  if (keys.kind_case() == config::Source::KIND_NOT_SET || keys.has_synthetic()) return kNoFile;
  return SourceKinds().at(config::KindOf(keys).name());
}

std::string PlainLabel(std::string_view setting) {
  return std::string(setting.starts_with("data.") ? setting.substr(setting.rfind('.') + 1) : "");
}

int StockSource::Needs::ReadingThreads() const {
  // Compute threads all wait for one that has lost its core, so on a CPU a short burst on every core costs
  // least. A GPU needs one core that is free to launch its kernels, if that can be spared.
  const int share = AvailableCores() / local_ranks;
  return static_cast<int>(std::clamp<int64_t>(gpu && share > 2 ? share - 1 : share, 1, batch));
}

absl::StatusOr<int64_t> SourceKind::Request::Length(bool given, int64_t own) const {
  if (given || length) return given ? own : *length;
  return Annotate(labels(""), Invalid("missing key \"length\": the model takes sequences of any length"));
}

std::shared_ptr<StockSource> StockSource::Of(std::shared_ptr<Source> source) {
  if (auto stock = std::dynamic_pointer_cast<StockSource>(source)) return stock;
  return std::make_shared<OwnSource>(std::move(source));
}

void StockSource::Share(int64_t items, absl::FunctionRef<void(int64_t item)> work) const {
  for (int64_t item = 0; item < items; ++item) work(item);
}

}  // namespace sluice
